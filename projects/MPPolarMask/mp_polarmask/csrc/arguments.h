// Validates each operator's arguments and holds contiguous tensors for its CPU or CUDA kernel.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "geometry/nms.h"
#include "geometry/ray_casting.h"
#include "geometry/scanline.h"

namespace mp_polarmask {

constexpr int64_t kAnySize = -1;
constexpr int64_t kMaxImageSize = 1 << 20; // pixels per dimension

// Checks the shape, the dtype, and that the device is `reference`'s. Returns a contiguous tensor.
inline at::Tensor validate_tensor(
    const at::Tensor& tensor,
    const char* name,
    at::IntArrayRef shape,
    at::ScalarType dtype,
    const at::Tensor& reference) {
  bool has_shape = tensor.dim() == static_cast<int64_t>(shape.size());
  for (size_t axis = 0; has_shape && axis < shape.size(); ++axis) {
    has_shape = shape[axis] == kAnySize || shape[axis] == tensor.size(axis);
  }
  TORCH_CHECK_VALUE(
      has_shape, name, " must have shape ", shape, " (-1: any size), got ", tensor.sizes());
  TORCH_CHECK_TYPE(
      tensor.scalar_type() == dtype, name, " must be ", dtype, ", got ", tensor.scalar_type());
  TORCH_CHECK_VALUE(
      tensor.device() == reference.device(),
      name, " must be on ", reference.device(), ", got ", tensor.device());
  return tensor.contiguous();
}

inline void check_image_size(int64_t height, int64_t width) {
  TORCH_CHECK_VALUE(
      height >= 0 && width >= 0 && height <= kMaxImageSize && width <= kMaxImageSize,
      "height and width must be between 0 and ", kMaxImageSize, ", got ", height, " and ", width);
}

class PackedEdgeArguments {
 public:
  PackedEdgeArguments(
      const at::Tensor& edges, const at::Tensor& offsets, const at::Tensor& instance_indices)
      : edges_(validate_tensor(edges, "edges", {kAnySize, 4}, at::kFloat, edges)),
        offsets_(validate_tensor(offsets, "offsets", {kAnySize}, at::kLong, edges)),
        instance_indices_(
            validate_tensor(instance_indices, "instance_indices", {kAnySize}, at::kLong, edges)) {
    packed_edges = {
        edges_.const_data_ptr<float>(),
        offsets_.const_data_ptr<int64_t>(),
        instance_indices_.const_data_ptr<int64_t>()};
    query_count = instance_indices_.size(0);
    if (edges.is_cpu()) { // Reading the indices from a GPU would synchronize.
      check_indices();
    }
  }

  PackedEdges packed_edges;
  int64_t query_count;

 private:
  void check_indices() const {
    for (int64_t query = 0; query < query_count; ++query) {
      const int64_t instance = packed_edges.instance_indices[query];
      TORCH_CHECK_INDEX(
          instance >= 0 && instance + 1 < offsets_.size(0),
          "instance index ", instance, " is out of range for ", offsets_.size(0) - 1, " instances");
      const int64_t begin = packed_edges.offsets[instance];
      const int64_t end = packed_edges.offsets[instance + 1];
      TORCH_CHECK_INDEX(
          0 <= begin && begin <= end && end <= edges_.size(0),
          "offsets ", begin, " to ", end, " are out of range for ", edges_.size(0), " edges");
    }
  }

  at::Tensor edges_, offsets_, instance_indices_;
};

struct RoiArguments : PackedEdgeArguments {
  RoiArguments(
      const at::Tensor& edges,
      const at::Tensor& offsets,
      const at::Tensor& instance_indices,
      const at::Tensor& roi_boxes,
      int64_t height,
      int64_t width)
      : PackedEdgeArguments(edges, offsets, instance_indices),
        boxes(validate_tensor(roi_boxes, "boxes", {query_count, 4}, at::kFloat, edges)) {
    check_image_size(height, width);
    source = {
        packed_edges,
        boxes.const_data_ptr<float>(),
        static_cast<int>(height),
        static_cast<int>(width)};
  }

  at::Tensor boxes;
  RoiEdgeSource source;
};

// Also allocates the outputs, `farthest` and `first_exit`.
struct RayArguments : PackedEdgeArguments {
  RayArguments(
      const at::Tensor& edges,
      const at::Tensor& offsets,
      const at::Tensor& instance_indices,
      const at::Tensor& ray_origins,
      const at::Tensor& ray_directions)
      : PackedEdgeArguments(edges, offsets, instance_indices),
        origins(validate_tensor(ray_origins, "origins", {query_count, 2}, at::kFloat, edges)),
        directions(validate_tensor(ray_directions, "directions", {kAnySize, 2}, at::kFloat, edges)),
        farthest(edges.new_empty({query_count, directions.size(0)})),
        first_exit(edges.new_empty({query_count, directions.size(0)})),
        caster{
            packed_edges,
            origins.const_data_ptr<float>(),
            directions.const_data_ptr<float>(),
            directions.size(0),
            farthest.data_ptr<float>(),
            first_exit.data_ptr<float>()} {}

  at::Tensor origins, directions, farthest, first_exit;
  RayCaster caster;
};

class PolygonArguments {
 public:
  PolygonArguments(
      const at::Tensor& polygons,
      int64_t image_height,
      int64_t image_width,
      const std::optional<at::Tensor>& logits,
      const std::optional<at::Tensor>& rois,
      double x_stride,
      double y_stride)
      : polygons_(validate_tensor(
            polygons, "polygons", {kAnySize, kAnySize, kAnySize, 2}, at::kFloat, polygons)) {
    check_image_size(image_height, image_width);
    source = {polygons_.const_data_ptr<float>(), polygons_.size(1), polygons_.size(2)};
    instance_count = polygons_.size(0);
    height = static_cast<int>(image_height);
    width = static_cast<int>(image_width);
    if (logits && rois) {
      logits_ = validate_tensor(*logits, "logits", {kAnySize}, at::kFloat, polygons);
      rois_ = validate_tensor(*rois, "rois", {instance_count, 5}, at::kLong, polygons);
      mask_logits = {
          logits_.const_data_ptr<float>(),
          rois_.const_data_ptr<int64_t>(),
          static_cast<float>(1 / x_stride),
          static_cast<float>(1 / y_stride)};
      if (polygons.is_cpu()) {
        check_rois();
      }
    }
  }

  PolygonSource source;
  RoiMaskLogits mask_logits;
  int64_t instance_count;
  int height, width;

 private:
  void check_rois() const {
    for (int64_t instance = 0; instance < instance_count; ++instance) {
      const at::IntArrayRef roi(mask_logits.rois + 5 * instance, 5);
      check_image_size(roi[4], roi[3]);
      const int64_t logit_count = roi[3] * roi[4];
      TORCH_CHECK_INDEX(
          roi[0] >= 0 && logit_count > 0 && roi[0] <= logits_.size(0) - logit_count,
          "RoI ", roi, " is empty or out of range for ", logits_.size(0), " logits");
    }
  }

  at::Tensor polygons_, logits_, rois_;
};

// Also allocates the output, `kept_indices`. The kernel clears `is_valid`, which is a copy, for
// each suppressed candidate.
struct NmsArguments {
  NmsArguments(
      const at::Tensor& input_boxes,
      const at::Tensor& input_classes,
      const at::Tensor& input_is_valid,
      double iou_threshold,
      int64_t max_detections)
      : boxes(validate_tensor(
            input_boxes, "boxes", {kAnySize, kAnySize, 4}, at::kFloat, input_boxes)),
        batch_size(boxes.size(0)),
        candidate_count(boxes.size(1)),
        classes(validate_tensor(
            input_classes, "classes", {batch_size, candidate_count}, at::kLong, boxes)),
        is_valid(
            validate_tensor(input_is_valid, "is_valid", classes.sizes(), at::kBool, boxes).clone()),
        kept_indices(classes.new_full({batch_size, max_detections}, -1)),
        candidates{
            boxes.const_data_ptr<float>(),
            classes.const_data_ptr<int64_t>(),
            static_cast<float>(iou_threshold)} {}

  at::Tensor boxes;
  int64_t batch_size;
  int64_t candidate_count; // per image
  at::Tensor classes, is_valid, kept_indices;
  NmsCandidates candidates;
};

// Adapts `kernel` to the schema that the three polygon operators share.
template <auto kernel>
auto run_polygon_kernel(
    const at::Tensor& polygons,
    int64_t height,
    int64_t width,
    const std::optional<at::Tensor>& logits,
    const std::optional<at::Tensor>& rois,
    double x_stride,
    double y_stride) {
  return kernel(
      PolygonArguments(polygons, height, width, logits, rois, x_stride, y_stride), polygons);
}

} // namespace mp_polarmask
