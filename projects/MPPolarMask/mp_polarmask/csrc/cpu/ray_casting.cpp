#include <ATen/Parallel.h>
#include <torch/library.h>

#include "../arguments.h"

namespace mp_polarmask {
namespace {

std::tuple<at::Tensor, at::Tensor> cast_rays(
    const at::Tensor& edges,
    const at::Tensor& offsets,
    const at::Tensor& instance_indices,
    const at::Tensor& origins,
    const at::Tensor& directions) {
  const RayArguments args(edges, offsets, instance_indices, origins, directions);
  at::parallel_for(0, args.query_count, 8, [&](int64_t begin, int64_t end) {
    for (int64_t query = begin; query < end; ++query) {
      for (int64_t ray = 0; ray < args.caster.ray_count; ++ray) {
        args.caster.cast_ray(query, ray);
      }
    }
  });
  return {args.farthest, args.first_exit};
}

} // namespace

TORCH_LIBRARY_IMPL(mp_polarmask, CPU, m) {
  m.impl("cast_rays", &cast_rays);
}

} // namespace mp_polarmask
