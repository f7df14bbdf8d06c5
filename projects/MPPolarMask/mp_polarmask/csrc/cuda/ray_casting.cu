#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include "../arguments.h"

namespace mp_polarmask {
namespace {

constexpr int kThreadsPerBlock = 128;

__global__ void cast_rays_kernel(RayCaster caster, int64_t total_ray_count) {
  const int64_t index = static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index < total_ray_count) {
    caster.cast_ray(index / caster.ray_count, index % caster.ray_count);
  }
}

std::tuple<at::Tensor, at::Tensor> cast_rays(
    const at::Tensor& edges,
    const at::Tensor& offsets,
    const at::Tensor& instance_indices,
    const at::Tensor& origins,
    const at::Tensor& directions) {
  const c10::cuda::CUDAGuard guard(edges.device());
  const RayArguments args(edges, offsets, instance_indices, origins, directions);
  const int64_t total_ray_count = args.farthest.numel();
  if (total_ray_count > 0) {
    const int64_t block_count = (total_ray_count + kThreadsPerBlock - 1) / kThreadsPerBlock;
    cast_rays_kernel<<<block_count, kThreadsPerBlock, 0, c10::cuda::getCurrentCUDAStream()>>>(
        args.caster, total_ray_count);
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  }
  return {args.farthest, args.first_exit};
}

} // namespace

TORCH_LIBRARY_IMPL(mp_polarmask, CUDA, m) {
  m.impl("cast_rays", &cast_rays);
}

} // namespace mp_polarmask
