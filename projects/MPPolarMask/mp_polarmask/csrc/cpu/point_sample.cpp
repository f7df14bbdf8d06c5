// Bilinear point sampling of channels-last feature maps. On a CPU, PyTorch's grid_sample processes
// one channel at a time, which is several times slower. CUDA tensors use grid_sample.
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include <algorithm>
#include <climits>

#include "../arguments.h"
#include "simd.h"

namespace mp_polarmask {
namespace {

constexpr int kChunkSize = 64; // points whose corners are computed in one vectorized loop

// The four feature locations around each point of a chunk, and their bilinear weights.
struct Corners {
  int indices[4][kChunkSize]; // y * W + x, within one image
  float weights[4][kChunkSize];
};

// The validated points of M instances, K for each.
class SamplePoints {
 public:
  // `feature_shape` is (B, H, W, C).
  SamplePoints(
      at::IntArrayRef feature_shape, const at::Tensor& batch_indices, const at::Tensor& points)
      : batch_indices_(
            validate_tensor(batch_indices, "batch_indices", {kAnySize}, at::kLong, batch_indices)),
        points_(validate_tensor(
            points, "points", {2, batch_indices.size(0), kAnySize}, at::kFloat, batch_indices)),
        batch_index_data_(batch_indices_.const_data_ptr<int64_t>()),
        point_data_(points_.const_data_ptr<float>()) {
    TORCH_CHECK_VALUE(
        feature_shape.size() == 4 && feature_shape[1] > 0 && feature_shape[2] > 0 &&
            feature_shape[1] <= kMaxImageSize && feature_shape[2] <= kMaxImageSize &&
            feature_shape[1] * feature_shape[2] <= INT_MAX,
        "features must have shape [B, H, W, C] with 0 < H * W < 2^31, got ", feature_shape);
    height_ = feature_shape[1];
    width_ = feature_shape[2];
    channel_count = feature_shape[3];
    instance_count = points.size(1);
    points_per_instance = points.size(2);
    for (int64_t instance = 0; instance < instance_count; ++instance) {
      const int64_t batch_index = get_batch_index(instance);
      TORCH_CHECK_INDEX(
          batch_index >= 0 && batch_index < feature_shape[0],
          "batch index ", batch_index, " is out of range for ", feature_shape[0], " images");
    }
  }

  int64_t get_batch_index(int64_t instance) const {
    return batch_index_data_[instance];
  }

  // Returns the offset, in elements, of the feature map of the instance's image.
  int64_t get_feature_offset(int64_t instance) const {
    return get_batch_index(instance) * height_ * width_ * channel_count;
  }

  SIMD_TARGET_CLONES void compute_corners(
      int64_t first_point, int point_count, Corners* __restrict__ corners) const {
    const float* xs = point_data_ + first_point;
    const float* ys = xs + instance_count * points_per_instance;
    const int height = height_, width = width_;
    for (int k = 0; k < point_count; ++k) {
      const float x = to_clamped_index(xs[k], width), y = to_clamped_index(ys[k], height);
      const int left = x, top = y;
      const int index = top * width + left;
      const int x_step = left + 1 < width, y_step = top + 1 < height ? width : 0;
      const float x_fraction = x - left, y_fraction = y - top;
      auto& [indices, weights] = *corners;
      indices[0][k] = index;
      weights[0][k] = (1 - x_fraction) * (1 - y_fraction);
      indices[1][k] = index + x_step;
      weights[1][k] = x_fraction * (1 - y_fraction);
      indices[2][k] = index + y_step;
      weights[2][k] = (1 - x_fraction) * y_fraction;
      indices[3][k] = index + y_step + x_step;
      weights[3][k] = x_fraction * y_fraction;
    }
  }

  // Calls callback(first_point, point_count, corners) for each chunk of an instance's points.
  template <typename Callback>
  void for_each_chunk(int64_t instance, Callback callback) const {
    Corners corners;
    for (int64_t offset = 0; offset < points_per_instance; offset += kChunkSize) {
      const int64_t first_point = instance * points_per_instance + offset;
      const int point_count = std::min<int64_t>(kChunkSize, points_per_instance - offset);
      compute_corners(first_point, point_count, &corners);
      callback(first_point, point_count, corners);
    }
  }

  int64_t instance_count, points_per_instance, channel_count;

 private:
  // Converts a coordinate to a fractional index in [0, size - 1]. NaN gives 0.
  static float to_clamped_index(float coordinate, int size) {
    return scalar_clamp<float>(coordinate - 0.5f, 0, size - 1);
  }

  at::Tensor batch_indices_, points_;
  const int64_t* batch_index_data_;
  const float* point_data_;
  int64_t height_, width_;
};

// The innermost loop has the constant length kVectorSize, so it compiles to vector instructions
// without a loop around them. `channel_count` must be a multiple of it.
template <int kVectorSize, typename T>
SIMD_TARGET_CLONES void sample_chunk(
    const Corners& corners,
    int point_count,
    int64_t channel_count,
    const float* features,
    T* __restrict__ output) {
  for (int k = 0; k < point_count; ++k) {
    for (int64_t offset = 0; offset < channel_count; offset += kVectorSize, output += kVectorSize) {
      const auto get_term = [&](int corner, int c) {
        return corners.weights[corner][k] *
            features[corners.indices[corner][k] * channel_count + offset + c];
      };
#pragma GCC unroll 1 // GCC would otherwise unroll the loop and then fail to vectorize it.
      for (int c = 0; c < kVectorSize; ++c) {
        output[c] = get_term(0, c) + get_term(1, c) + get_term(2, c) + get_term(3, c);
      }
    }
  }
}

template <typename T>
void sample_instance(
    const SamplePoints& points, int64_t instance, const float* features, T* output) {
  const int64_t channel_count = points.channel_count;
  const float* image_features = features + points.get_feature_offset(instance);
  points.for_each_chunk(instance, [&](int64_t first_point, int count, const Corners& corners) {
    T* chunk_output = output + first_point * channel_count;
    if (channel_count % 16 == 0) {
      sample_chunk<16>(corners, count, channel_count, image_features, chunk_output);
    } else {
      sample_chunk<1>(corners, count, channel_count, image_features, chunk_output);
    }
  });
}

template <typename T>
SIMD_TARGET_CLONES void accumulate_chunk_gradient(
    const Corners& corners,
    int point_count,
    int64_t channel_count,
    const T* grad_output,
    float* grad_features) {
  for (int k = 0; k < point_count; ++k, grad_output += channel_count) {
    for (int corner = 0; corner < 4; ++corner) {
      float* __restrict__ grad_corner = grad_features + corners.indices[corner][k] * channel_count;
      const float weight = corners.weights[corner][k];
      for (int64_t c = 0; c < channel_count; ++c) {
        grad_corner[c] += weight * static_cast<float>(grad_output[c]);
      }
    }
  }
}

template <typename T>
void accumulate_instance_gradient(
    const SamplePoints& points, int64_t instance, const T* grad_output, float* grad_features) {
  const int64_t channel_count = points.channel_count;
  float* grad_image = grad_features + points.get_feature_offset(instance);
  points.for_each_chunk(instance, [&](int64_t first_point, int count, const Corners& corners) {
    accumulate_chunk_gradient(
        corners, count, channel_count, grad_output + first_point * channel_count, grad_image);
  });
}

at::Tensor sample_points(
    const at::Tensor& input_features,
    const at::Tensor& batch_indices,
    const at::Tensor& input_points,
    bool use_bfloat16) {
  const SamplePoints points(input_features.sizes(), batch_indices, input_points);
  const at::Tensor features = validate_tensor(
      input_features, "features", input_features.sizes(), at::kFloat, batch_indices);
  at::Tensor output = at::empty(
      {points.instance_count, points.points_per_instance, points.channel_count},
      use_bfloat16 ? at::kBFloat16 : at::kFloat);
  const float* feature_data = features.const_data_ptr<float>();
  at::parallel_for(0, points.instance_count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t instance = begin; instance < end; ++instance) {
      if (use_bfloat16) {
        sample_instance(points, instance, feature_data, output.data_ptr<at::BFloat16>());
      } else {
        sample_instance(points, instance, feature_data, output.data_ptr<float>());
      }
    }
  });
  return output;
}

at::Tensor sample_points_backward(
    const at::Tensor& input_grad_output,
    const at::Tensor& batch_indices,
    const at::Tensor& input_points,
    at::IntArrayRef feature_shape) {
  const SamplePoints points(feature_shape, batch_indices, input_points);
  const bool is_bfloat16 = input_grad_output.scalar_type() == at::kBFloat16;
  const at::Tensor grad_output = validate_tensor(
      input_grad_output, "grad_output",
      {points.instance_count, points.points_per_instance, points.channel_count},
      is_bfloat16 ? at::kBFloat16 : at::kFloat, batch_indices);
  at::Tensor grad_features = at::zeros(feature_shape, at::kFloat);
  float* grad_data = grad_features.data_ptr<float>();
  // Each image is written by one thread, so the sums need no atomics and are deterministic.
  at::parallel_for(0, feature_shape[0], 1, [&](int64_t first_image, int64_t end_image) {
    for (int64_t instance = 0; instance < points.instance_count; ++instance) {
      const int64_t image = points.get_batch_index(instance);
      if (image < first_image || image >= end_image) {
        continue;
      }
      if (is_bfloat16) {
        accumulate_instance_gradient(
            points, instance, grad_output.const_data_ptr<at::BFloat16>(), grad_data);
      } else {
        accumulate_instance_gradient(
            points, instance, grad_output.const_data_ptr<float>(), grad_data);
      }
    }
  });
  return grad_features;
}

} // namespace

TORCH_LIBRARY_IMPL(mp_polarmask, CPU, m) {
  m.impl("sample_points", &sample_points);
  m.impl("sample_points_backward", &sample_points_backward);
}

} // namespace mp_polarmask
