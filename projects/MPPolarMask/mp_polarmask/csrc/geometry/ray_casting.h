// Intersects rays with directed edges. Distances are in pixels.
#pragma once

#include "common.h"

namespace mp_polarmask {

// Crossings within this distance count as one, as on the shared boundary of two touching parts.
constexpr float kCrossingTolerance = 1e-3f;

// A summary of the points where a ray crosses edges. The distances are 0 if there are none.
struct RayCrossings {
  float nearest_distance = 0;
  float farthest_distance = 0;
  int nearest_winding = 0; // the sum over the crossings at `nearest_distance`
  int total_winding = 0;
};

// Summarizes the crossings that are farther than `min_distance` from `origin`.
HOST_DEVICE RayCrossings find_crossings(
    const float* edges,
    int64_t edge_count,
    const float* origin,
    const float* direction,
    float min_distance) {
  const float x = origin[0], y = origin[1];
  const float dx = direction[0], dy = direction[1];
  RayCrossings crossings;
  for (const float* edge = edges; edge != edges + 4 * edge_count; edge += 4) {
    const float ax = edge[0] - x, ay = edge[1] - y;
    const float bx = edge[2] - x, by = edge[3] - y;
    const float cross_a = dx * ay - dy * ax, cross_b = dx * by - dy * bx;
    // The test is half-open, so that a ray through a vertex crosses exactly one of its two edges.
    if ((cross_a > 0) == (cross_b > 0)) {
      continue;
    }
    const float dot_a = dx * ax + dy * ay, dot_b = dx * bx + dy * by;
    const float distance = dot_a + (dot_b - dot_a) * (cross_a / (cross_a - cross_b));
    if (!(distance > min_distance)) {
      continue;
    }
    const int winding = cross_b > 0 ? 1 : -1;
    if (crossings.farthest_distance == 0 ||
        distance < crossings.nearest_distance - kCrossingTolerance) {
      crossings.nearest_distance = distance;
      crossings.nearest_winding = winding;
    } else if (distance <= crossings.nearest_distance + kCrossingTolerance) {
      crossings.nearest_winding += winding;
    }
    crossings.farthest_distance = scalar_max(crossings.farthest_distance, distance);
    crossings.total_winding += winding;
  }
  return crossings;
}

struct RayCaster {
  PackedEdges packed_edges;
  const float* origins; // (M, 2)
  const float* directions; // (R, 2), unit vectors
  int64_t ray_count;
  float* farthest; // output (M, R): distance to the last crossing, 0 if there is none
  float* first_exit; // output (M, R): distance to the first exit, 0 if the ray starts outside

  HOST_DEVICE void cast_ray(int64_t query, int64_t ray) const {
    const float* edges = packed_edges.get_edges(query);
    const int64_t edge_count = packed_edges.count_edges(query);
    const float* origin = origins + 2 * query;
    const float* direction = directions + 2 * ray;
    RayCrossings crossings =
        find_crossings(edges, edge_count, origin, direction, kCrossingTolerance);
    farthest[query * ray_count + ray] = crossings.farthest_distance;

    // The windings of the crossings beyond a point sum to its winding number. Only an interior
    // edge, where parts touch or overlap, needs another iteration.
    float exit_distance = 0;
    while (crossings.total_winding != 0) {
      exit_distance = crossings.nearest_distance;
      if (crossings.total_winding == crossings.nearest_winding) {
        break;
      }
      crossings =
          find_crossings(edges, edge_count, origin, direction, exit_distance + kCrossingTolerance);
    }
    first_exit[query * ray_count + ray] = exit_distance;
  }
};

} // namespace mp_polarmask
