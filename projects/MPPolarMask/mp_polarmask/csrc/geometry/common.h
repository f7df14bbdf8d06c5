#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__ __forceinline__
#else
#define HOST_DEVICE inline
#endif

namespace mp_polarmask {

// Unlike std::min and std::max, these compile for the device, and return `b` if either argument is
// NaN.
template <typename T>
HOST_DEVICE T scalar_min(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
HOST_DEVICE T scalar_max(T a, T b) {
  return a > b ? a : b;
}

// A NaN `value` becomes `low`, so the result is always safe to use as an index.
template <typename T>
HOST_DEVICE T scalar_clamp(T value, T low, T high) {
  return scalar_min(scalar_max(value, low), high);
}

// The directed edges of G instances, and the instance that each of M queries refers to.
struct PackedEdges {
  const float* edges; // (E, 4): x0, y0, x1, y1
  const int64_t* offsets; // (G + 1,): each instance's first edge, then E
  const int64_t* instance_indices; // (M,)

  HOST_DEVICE const float* get_edges(int64_t query) const {
    return edges + 4 * offsets[instance_indices[query]];
  }
  HOST_DEVICE int64_t count_edges(int64_t query) const {
    return offsets[instance_indices[query] + 1] - offsets[instance_indices[query]];
  }
};

} // namespace mp_polarmask
