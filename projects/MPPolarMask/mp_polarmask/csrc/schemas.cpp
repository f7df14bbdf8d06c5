// The operator schemas. Their Python wrappers in ops/ document the shapes and units.
#include <torch/library.h>

#include <string>

TORCH_LIBRARY(mp_polarmask, m) {
  m.set_python_module("mp_polarmask.ops.fake_kernels");

  const std::string polygon_arguments =
      "(Tensor polygons, int height, int width, Tensor? logits=None, Tensor? rois=None,"
      " float x_stride=1., float y_stride=1.)";
  m.def(("rasterize_polygons" + polygon_arguments + " -> Tensor").c_str());
  m.def(("compute_mask_boxes" + polygon_arguments + " -> Tensor").c_str());
  m.def(("convert_polygons_to_rle" + polygon_arguments + " -> str[]").c_str());
  m.def("trace_rle(str counts, int height, int width) -> Tensor");

  m.def(
      "rasterize_rois(Tensor edges, Tensor offsets, Tensor instance_indices, Tensor boxes,"
      " int height, int width) -> Tensor");
  m.def(
      "cast_rays(Tensor edges, Tensor offsets, Tensor instance_indices, Tensor origins,"
      " Tensor directions) -> (Tensor, Tensor)");

  m.def(
      "apply_batched_nms(Tensor boxes, Tensor classes, Tensor is_valid, float iou_threshold,"
      " int max_detections) -> Tensor");

  m.def(
      "sample_points(Tensor features, Tensor batch_indices, Tensor points, bool use_bfloat16)"
      " -> Tensor");
  m.def(
      "sample_points_backward(Tensor grad_output, Tensor batch_indices, Tensor points,"
      " SymInt[] feature_shape) -> Tensor");

  m.def("gather_tiles(Tensor maps, int tile_size) -> Tensor");
  m.def("scatter_tiles(Tensor tiles, int tile_size, int[] shape) -> Tensor");

  m.def("release_openmp_threads() -> ()");
}
