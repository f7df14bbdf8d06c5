// Intersects edges with pixel rows. The arithmetic is in double precision without fused
// multiply-add, so that every device sets the same pixels.
#pragma once

#include "common.h"

namespace mp_polarmask {

struct Edge {
  double x0, y0, x1, y1;

  // The coordinates come from floats, so their sum cannot overflow.
  HOST_DEVICE bool is_finite() const {
    return (x0 + y0 + x1 + y1) * 0.0 == 0.0;
  }
};

// Returns the first pixel, in [0, size], whose center is at or after `coordinate`.
HOST_DEVICE int find_first_pixel(double coordinate, int size) {
  const double position = scalar_clamp(coordinate - 0.5, 0.0, static_cast<double>(size));
  const int pixel = static_cast<int>(position);
  return pixel + (pixel < position);
}

// An edge that crosses the rows [first_row, end_row). It is always stored top to bottom, so that
// an edge and its reverse cancel exactly.
struct ScanEdge {
  double x, y; // the top vertex
  double slope; // dx / dy
  int first_row, end_row;
  int winding; // 1 if the edge points down, otherwise -1

  HOST_DEVICE ScanEdge(const Edge& edge, int height) {
    const bool is_downward = edge.y0 < edge.y1;
    x = is_downward ? edge.x0 : edge.x1;
    y = is_downward ? edge.y0 : edge.y1;
    first_row = find_first_pixel(y, height);
    end_row = find_first_pixel(is_downward ? edge.y1 : edge.y0, height);
    slope = first_row < end_row ? (edge.x1 - edge.x0) / (edge.y1 - edge.y0) : 0.0;
    winding = is_downward ? 1 : -1;
  }

  // Returns the first pixel of `row` whose center is on the edge or to its right.
  HOST_DEVICE int find_column(int row, int width) const {
    return find_first_pixel(x + (row + 0.5 - y) * slope, width);
  }
};

// The rasterizers take an edge source: a type with `part_count`, `count_edges` and `get_edge`.

struct PolygonSource {
  const float* vertices; // (N, part_count, vertex_count, 2)
  int64_t part_count, vertex_count;

  HOST_DEVICE int64_t count_edges(int64_t) const {
    return vertex_count;
  }
  HOST_DEVICE Edge get_edge(int64_t instance, int64_t part, int64_t index) const {
    const float* ring = vertices + (instance * part_count + part) * vertex_count * 2;
    const float* start = ring + 2 * index;
    const float* end = index + 1 < vertex_count ? start + 2 : ring;
    return {start[0], start[1], end[0], end[1]};
  }
};

// Packed edges, transformed so that each query's box spans a grid of height x width pixels.
struct RoiEdgeSource {
  PackedEdges packed_edges;
  const float* boxes; // (M, 4), XYXY
  int height, width;
  static constexpr int64_t part_count = 1;

  HOST_DEVICE int64_t count_edges(int64_t query) const {
    return packed_edges.count_edges(query);
  }
  HOST_DEVICE Edge get_edge(int64_t query, int64_t, int64_t index) const {
    const float* edge = packed_edges.get_edges(query) + 4 * index;
    const float* box = boxes + 4 * query;
    const double left = box[0], top = box[1];
    // An empty box makes a scale infinite, which gives an empty mask.
    const double x_scale = width / scalar_max(box[2] - left, 0.0);
    const double y_scale = height / scalar_max(box[3] - top, 0.0);
    return {
        (edge[0] - left) * x_scale,
        (edge[1] - top) * y_scale,
        (edge[2] - left) * x_scale,
        (edge[3] - top) * y_scale};
  }
};

// The two rows of an RoI's logits that one row of pixels is interpolated from.
struct LogitRow {
  const float *upper_logits, *lower_logits;
  int64_t left, width; // of the RoI, in logits
  float lower_weight;
  float x_scale; // logits per pixel

  // Returns a pixel center's x coordinate in logits, where 0 is the center of the RoI's first.
  HOST_DEVICE float to_logit_x(int column) const {
    return scalar_clamp((column + 0.5f) * x_scale - 0.5f - left, 0.f, width - 1.f);
  }
  HOST_DEVICE bool is_positive(int column) const {
    const float x = to_logit_x(column);
    const int64_t x0 = static_cast<int64_t>(x);
    const int64_t x1 = scalar_min(x0 + 1, width - 1);
    const float upper = upper_logits[x0] + (upper_logits[x1] - upper_logits[x0]) * (x - x0);
    const float lower = lower_logits[x0] + (lower_logits[x1] - lower_logits[x0]) * (x - x0);
    return upper + (lower - upper) * lower_weight > 0;
  }
};

// Optional low-resolution logits in each instance's RoI. A pixel is removed from the mask unless
// its bilinearly interpolated logit is positive.
struct RoiMaskLogits {
  const float* logits = nullptr;
  const int64_t* rois = nullptr; // (N, 5): offset into `logits`, left, top, width, height
  float x_scale = 0, y_scale = 0; // logits per pixel

  HOST_DEVICE bool is_enabled() const {
    return rois != nullptr;
  }
  HOST_DEVICE LogitRow get_row(int64_t instance, int pixel_row) const {
    const int64_t* roi = rois + 5 * instance;
    const int64_t width = roi[3], height = roi[4];
    const float y = scalar_clamp((pixel_row + 0.5f) * y_scale - 0.5f - roi[2], 0.f, height - 1.f);
    const int64_t y0 = static_cast<int64_t>(y);
    const float* upper_logits = logits + roi[0] + y0 * width;
    const float* lower_logits = y0 + 1 < height ? upper_logits + width : upper_logits;
    return {upper_logits, lower_logits, roi[1], width, y - y0, x_scale};
  }
};

} // namespace mp_polarmask
