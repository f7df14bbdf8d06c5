#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>

#include "../arguments.h"
#include "mask_allocation.h"
#include "rle.h"

namespace mp_polarmask {
namespace {

// Calls callback(instance, rasterizer) for every instance, in parallel.
template <typename Callback>
void for_each_instance(int64_t instance_count, Callback callback) {
  // Instance sizes vary widely, so the threads are scheduled dynamically.
  std::atomic<int64_t> next_index{0};
  at::parallel_for(0, instance_count, 1, [&](int64_t, int64_t) {
    SpanRasterizer rasterizer;
    for (int64_t instance = next_index++; instance < instance_count; instance = next_index++) {
      callback(instance, rasterizer);
    }
  });
}

template <typename Source>
at::Tensor rasterize_masks(
    const Source& source,
    int64_t instance_count,
    int height,
    int width,
    const RoiMaskLogits& mask_logits) {
  at::Tensor masks = allocate_masks(instance_count, height, width);
  bool* const pixels = masks.data_ptr<bool>();
  for_each_instance(instance_count, [&](int64_t instance, SpanRasterizer& rasterizer) {
    rasterizer.compute_spans(source, instance, height, width, mask_logits);
    bool* mask = pixels + instance * height * width;
    rasterizer.for_each_span([&](int64_t y, int begin, int end) {
      std::memset(mask + y * width + begin, true, end - begin);
    });
  });
  return masks;
}

at::Tensor rasterize_polygons(const PolygonArguments& args, const at::Tensor&) {
  return rasterize_masks(
      args.source, args.instance_count, args.height, args.width, args.mask_logits);
}

at::Tensor compute_mask_boxes(const PolygonArguments& args, const at::Tensor& polygons) {
  at::Tensor boxes = polygons.new_empty({args.instance_count, 4});
  float* coordinates = boxes.data_ptr<float>();
  for_each_instance(args.instance_count, [&](int64_t instance, SpanRasterizer& rasterizer) {
    const Box box =
        rasterizer.compute_box(args.source, instance, args.height, args.width, args.mask_logits);
    std::copy(box.begin(), box.end(), coordinates + 4 * instance);
  });
  return boxes;
}

std::vector<std::string> convert_polygons_to_rle(const PolygonArguments& args, const at::Tensor&) {
  std::vector<std::string> counts(args.instance_count);
  for_each_instance(args.instance_count, [&](int64_t instance, SpanRasterizer& rasterizer) {
    rasterizer.compute_spans(args.source, instance, args.height, args.width, args.mask_logits);
    counts[instance] = encode_runs(convert_spans_to_runs(rasterizer, args.height, args.width));
  });
  return counts;
}

at::Tensor rasterize_rois(
    const at::Tensor& edges,
    const at::Tensor& offsets,
    const at::Tensor& instance_indices,
    const at::Tensor& boxes,
    int64_t height,
    int64_t width) {
  const RoiArguments args(edges, offsets, instance_indices, boxes, height, width);
  return rasterize_masks(args.source, args.query_count, height, width, RoiMaskLogits{});
}

at::Tensor trace_rle(std::string counts, int64_t height, int64_t width) {
  check_image_size(height, width);
  const std::vector<float> coordinates =
      convert_runs_to_edges(decode_runs(counts, height * width), height);
  at::Tensor edges = at::empty({static_cast<int64_t>(coordinates.size() / 4), 4}, at::kFloat);
  std::copy(coordinates.begin(), coordinates.end(), edges.data_ptr<float>());
  return edges;
}

} // namespace

TORCH_LIBRARY_IMPL(mp_polarmask, CPU, m) {
  m.impl("rasterize_polygons", &run_polygon_kernel<rasterize_polygons>);
  m.impl("compute_mask_boxes", &run_polygon_kernel<compute_mask_boxes>);
  m.impl("convert_polygons_to_rle", &run_polygon_kernel<convert_polygons_to_rle>);
  m.impl("rasterize_rois", &rasterize_rois);
}

// trace_rle has no tensor argument to dispatch on.
TORCH_LIBRARY_IMPL(mp_polarmask, CompositeExplicitAutograd, m) {
  m.impl("trace_rle", &trace_rle);
}

} // namespace mp_polarmask
