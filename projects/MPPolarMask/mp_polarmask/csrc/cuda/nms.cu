#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include "../arguments.h"

namespace mp_polarmask {
namespace {

constexpr int kThreadsPerBlock = 512;

// Each block processes one image. After a barrier, only candidates after `index` are written, so
// all threads read the same `is_valid[index]` and all reach the next barrier.
__global__ void nms_kernel(
    NmsCandidates candidates,
    int64_t candidate_count,
    int64_t max_detections,
    bool* is_valid,
    int64_t* kept_indices) {
  const int64_t begin = blockIdx.x * candidate_count, end = begin + candidate_count;
  for (int64_t index = begin, kept_count = 0; index < end && kept_count < max_detections; ++index) {
    if (!is_valid[index]) {
      continue;
    }
    if (threadIdx.x == 0) {
      kept_indices[blockIdx.x * max_detections + kept_count] = index - begin;
    }
    ++kept_count;
    for (int64_t other = index + 1 + threadIdx.x; other < end; other += blockDim.x) {
      if (candidates.is_duplicate(index, other)) {
        is_valid[other] = false;
      }
    }
    __syncthreads();
  }
}

at::Tensor apply_batched_nms(
    const at::Tensor& boxes,
    const at::Tensor& classes,
    const at::Tensor& is_valid,
    double iou_threshold,
    int64_t max_detections) {
  const c10::cuda::CUDAGuard guard(boxes.device());
  const NmsArguments args(boxes, classes, is_valid, iou_threshold, max_detections);
  if (args.is_valid.numel() > 0) {
    nms_kernel<<<args.batch_size, kThreadsPerBlock, 0, c10::cuda::getCurrentCUDAStream()>>>(
        args.candidates, args.candidate_count, max_detections, args.is_valid.data_ptr<bool>(),
        args.kept_indices.data_ptr<int64_t>());
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  }
  return args.kept_indices;
}

} // namespace

TORCH_LIBRARY_IMPL(mp_polarmask, CUDA, m) {
  m.impl("apply_batched_nms", &apply_batched_nms);
}

} // namespace mp_polarmask
