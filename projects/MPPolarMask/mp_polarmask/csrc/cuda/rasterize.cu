#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include <climits>

#include "../arguments.h"

namespace mp_polarmask {
namespace {

constexpr int kWarpSize = 32;
constexpr int kWarpsPerBlock = 8;
constexpr int kRowsPerBlock = 64;
constexpr unsigned kFullWarpMask = 0xffffffff;

__device__ int reduce_warp_min(int value) {
  for (int lane_mask = kWarpSize / 2; lane_mask > 0; lane_mask /= 2) {
    value = min(value, __shfl_xor_sync(kFullWarpMask, value, lane_mask));
  }
  return value;
}

__device__ int reduce_warp_sum(int value) {
  for (int lane_mask = kWarpSize / 2; lane_mask > 0; lane_mask /= 2) {
    value += __shfl_xor_sync(kFullWarpMask, value, lane_mask);
  }
  return value;
}

// Each block processes kRowsPerBlock rows of one part, and each warp scans a row from crossing to
// crossing. Pixels are set but never cleared, which gives the union of the parts. Either output may
// be null. `extents` receives the minimum of x, y, -(x + 1) and -(y + 1) over each mask's pixels.
template <typename Source>
__global__ void rasterize_kernel(
    Source source, RoiMaskLogits mask_logits, int height, int width, bool* masks, int* extents) {
  const int64_t instance = blockIdx.x / source.part_count;
  const int64_t part = blockIdx.x % source.part_count;
  const int64_t edge_count = source.count_edges(instance);
  const int first_row = blockIdx.y * kRowsPerBlock;
  const int end_row = min(first_row + kRowsPerBlock, height);

  bool has_nonfinite_edge = false;
  bool has_crossing = false;
  for (int64_t i = threadIdx.x; i < source.part_count * edge_count; i += blockDim.x) {
    const Edge endpoints = source.get_edge(instance, i / edge_count, i % edge_count);
    const ScanEdge edge(endpoints, height);
    has_nonfinite_edge |= !endpoints.is_finite();
    has_crossing |= i / edge_count == part && edge.first_row < end_row && edge.end_row > first_row;
  }
  if (__syncthreads_or(has_nonfinite_edge) || !__syncthreads_or(has_crossing)) {
    return;
  }

  const int lane = threadIdx.x % kWarpSize;
  int extent[] = {INT_MAX, INT_MAX, INT_MAX, INT_MAX};
  for (int row = first_row + threadIdx.x / kWarpSize; row < end_row; row += kWarpsPerBlock) {
    for (int begin = -1, winding = 0;;) {
      int next_column = INT_MAX;
      int winding_change = 0;
      for (int64_t i = lane; i < edge_count; i += kWarpSize) {
        const ScanEdge edge(source.get_edge(instance, part, i), height);
        if (row < edge.first_row || row >= edge.end_row) {
          continue;
        }
        const int column = edge.find_column(row, width);
        if (column > begin && column <= next_column) {
          winding_change = (column == next_column ? winding_change : 0) + edge.winding;
          next_column = column;
        }
      }
      const int end = reduce_warp_min(next_column);
      if (end == INT_MAX) {
        break;
      }
      for (int x = begin + lane; winding != 0 && x < end; x += kWarpSize) {
        if (mask_logits.is_enabled() && !mask_logits.get_row(instance, row).is_positive(x)) {
          continue;
        }
        if (masks != nullptr) {
          masks[(instance * height + row) * width + x] = true;
        }
        extent[0] = min(extent[0], x);
        extent[1] = min(extent[1], row);
        extent[2] = min(extent[2], -x - 1);
        extent[3] = -row - 1;
      }
      winding += reduce_warp_sum(next_column == end ? winding_change : 0);
      begin = end;
    }
  }
  for (int coordinate = 0; extents != nullptr && coordinate < 4; ++coordinate) {
    const int warp_min = reduce_warp_min(extent[coordinate]);
    if (lane == 0) {
      atomicMin(extents + 4 * instance + coordinate, warp_min);
    }
  }
}

template <typename Source>
void launch_rasterize_kernel(
    const Source& source,
    const RoiMaskLogits& mask_logits,
    int64_t instance_count,
    int height,
    int width,
    bool* masks,
    int* extents) {
  if (instance_count == 0 || source.part_count == 0 || height == 0 || width == 0) {
    return;
  }
  const dim3 grid(instance_count * source.part_count, (height + kRowsPerBlock - 1) / kRowsPerBlock);
  rasterize_kernel<<<grid, kWarpsPerBlock * kWarpSize, 0, c10::cuda::getCurrentCUDAStream()>>>(
      source, mask_logits, height, width, masks, extents);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

at::Tensor rasterize_polygons(const PolygonArguments& args, const at::Tensor& polygons) {
  const c10::cuda::CUDAGuard guard(polygons.device());
  at::Tensor masks = polygons.new_zeros({args.instance_count, args.height, args.width}, at::kBool);
  launch_rasterize_kernel(
      args.source, args.mask_logits, args.instance_count, args.height, args.width,
      masks.data_ptr<bool>(), nullptr);
  return masks;
}

at::Tensor compute_mask_boxes(const PolygonArguments& args, const at::Tensor& polygons) {
  const c10::cuda::CUDAGuard guard(polygons.device());
  at::Tensor extents = polygons.new_full({args.instance_count, 4}, INT_MAX, at::kInt);
  launch_rasterize_kernel(
      args.source, args.mask_logits, args.instance_count, args.height, args.width, nullptr,
      extents.data_ptr<int>());
  return extents.masked_fill(extents.eq(INT_MAX), 0).abs().to(at::kFloat);
}

at::Tensor rasterize_rois(
    const at::Tensor& edges,
    const at::Tensor& offsets,
    const at::Tensor& instance_indices,
    const at::Tensor& boxes,
    int64_t height,
    int64_t width) {
  const c10::cuda::CUDAGuard guard(edges.device());
  const RoiArguments args(edges, offsets, instance_indices, boxes, height, width);
  at::Tensor masks = edges.new_zeros({args.query_count, height, width}, at::kBool);
  launch_rasterize_kernel(
      args.source, RoiMaskLogits{}, args.query_count, height, width, masks.data_ptr<bool>(),
      nullptr);
  return masks;
}

} // namespace

TORCH_LIBRARY_IMPL(mp_polarmask, CUDA, m) {
  m.impl("rasterize_polygons", &run_polygon_kernel<rasterize_polygons>);
  m.impl("compute_mask_boxes", &run_polygon_kernel<compute_mask_boxes>);
  m.impl("rasterize_rois", &rasterize_rois);
}

} // namespace mp_polarmask
