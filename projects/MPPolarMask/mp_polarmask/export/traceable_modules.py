"""The stages of an exported graph, from a uint8 image to detections in the image's pixels.

Each stage returns its outputs by their tensor names in the ONNX file. Sizes are `(width, height)`.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from torch import Tensor, nn

from ..data.resizing import compute_resized_size
from ..modeling.candidate_selection import TopKLimits
from ..modeling.feature_tensors import (
    compute_locations,
    flatten_features,
    round_up,
    unflatten_features,
)
from ..modeling.meta_arch import MPPolarMask
from ..modeling.packed_rois import compute_mask_boxes
from ..modeling.polar_contours import compute_bounding_boxes

NamedTensors = dict[str, Tensor]

# The outputs of `DetectionStage`, and the axis of each that has a dynamic length.
DETECTION_AXES = {
    "found/scores": 1,
    "found/classes": 1,
    "found/polygons": 1,
    "found/logits": 0,
    "found/windows": 1,
}


class ResizeStage(nn.Module):
    def __init__(self, cfg: CfgNode) -> None:
        super().__init__()
        self.input_cfg = cfg.INPUT

    def forward(self, image: Tensor) -> NamedTensors:
        """Resize an `(H, W, 3)` uint8 RGB image to the test size.

        Returns:
            pixels: `(h, w, 3)` in the channel order of INPUT.FORMAT. It is float32, because
                TensorRT supports uint8 only for a graph's input.
            image_size: `(2,)`, the size of `image`.
            zoom: `(2,)`, the size of `image` divided by that of `pixels`.
        """
        input_cfg = self.input_cfg
        size = _get_size_tensor(image)
        new_size = compute_resized_size(size, input_cfg.MIN_SIZE_TEST, input_cfg.MAX_SIZE_TEST)
        if input_cfg.CROP_ZOOM > 0:
            new_size = (size.float() * input_cfg.CROP_ZOOM + 0.5).long().clamp(min=1)
        # Gathering rows is faster than gathering columns, so the second pass runs on the transpose.
        pixels = _resize_height(image.float(), size[1], new_size[1]).transpose(0, 1)
        pixels = _resize_height(pixels, size[0], new_size[0]).transpose(0, 1).round()
        pixels = pixels.flip(2) if input_cfg.FORMAT == "BGR" else pixels
        return {
            "pixels": pixels,
            "image_size": size.float(),
            "zoom": size.float() / new_size.float(),
        }


def _resize_height(pixels: Tensor, height: Tensor, new_height: Tensor) -> Tensor:
    """Resize `(height, W, 3)` to `(new_height, W, 3)` with an antialiased bilinear filter.

    It avoids ONNX's `Resize`: TensorRT has no antialiasing, and OpenVINO's uses another filter.
    """
    step = height.float() / new_height.float()
    radius = step.clamp(min=1)
    row_count = new_height.item()
    tap_count = torch.where(height == new_height, 1, (2 * radius).ceil().long()).item()
    torch._check(row_count >= 1)
    torch._check(tap_count >= 1)
    centers = (torch.arange(row_count)[:, None] + 0.5) * step - 0.5
    rows = (centers - radius).floor() + 1 + torch.arange(tap_count)  # (row_count, tap_count)
    weights = (1 - (rows - centers).abs() / radius).relu() * ((rows >= 0) & (rows < height))
    row_indices = rows.long().clamp(min=0).minimum(height - 1).flatten()
    taps = pixels.flatten(1).index_select(0, row_indices).unflatten(0, (row_count, tap_count))
    resized = (weights / weights.sum(1, keepdim=True))[:, None] @ taps
    return resized.reshape(row_count, pixels.shape[1], 3)


class PaddingStage(nn.Module):
    def __init__(self, model: MPPolarMask) -> None:
        super().__init__()
        self.mean = model.pixel_mean.flatten()
        self.std = model.pixel_std.flatten()
        self.size_divisibility = model.size_multiple

    def forward(self, pixels: Tensor) -> NamedTensors:
        """Normalize and pad `(h, w, 3)` pixels, to an NCHW `batch` of one image."""
        bottom, right = (
            round_up(length, self.size_divisibility) - length for length in pixels.shape[:2]
        )
        centered = pixels[None].permute(0, 3, 1, 2) - self.mean[:, None, None]
        return {"batch": F.pad(centered, (0, right, 0, bottom)) / self.std[:, None, None]}


class DenseStage(nn.Module):
    def __init__(self, model: MPPolarMask) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Tensor) -> NamedTensors:
        """Run the backbone and the dense heads. The outputs have names in `FEATURE_NAMES`."""
        return flatten_features(self.model.extract_features(batch))


class DetectionStage(nn.Module):
    def __init__(
        self, model: MPPolarMask, limits: TopKLimits, feature_names: Iterable[str]
    ) -> None:
        super().__init__()
        self.model = model
        # Without a limit on the candidates, only `SelectionStage` limits the detections.
        self.limits = limits if limits.max_candidates else TopKLimits()
        self.feature_names = list(feature_names)

    def forward(self, pixels: Tensor, threshold: Tensor, *tensors: Tensor) -> NamedTensors:
        """Decode the outputs of `DenseStage` to padded detections in the coordinates of `pixels`.

        Only the shape of `pixels` is read.
        """
        model = self.model
        locations = compute_locations(pixels.shape[:2], model.size_multiple, model.head.strides)
        features = unflatten_features(dict(zip(self.feature_names, tensors)), locations)
        limits = replace(self.limits, score_threshold=threshold)
        detections = model.instance_decoder.decode_instances(
            features, _get_size_tensor(pixels)[None], limits
        )
        outputs = {
            "found/scores": detections.scores,
            "found/classes": detections.classes,
            "found/polygons": detections.polygons,
        }
        if mask_logits := detections.mask_logits:
            outputs |= {"found/logits": mask_logits.logits, "found/windows": mask_logits.rois}
        return outputs


class SelectionStage(nn.Module):
    def __init__(self, max_detections: int | None, mask_stride: int) -> None:
        super().__init__()
        self.max_detections = max_detections
        self.mask_stride = mask_stride

    def forward(
        self,
        image_size: Tensor,
        pixel_size: Tensor,
        threshold: Tensor,
        scores: Tensor,
        classes: Tensor,
        polygons: Tensor,
        logits: Tensor | None = None,
        rois: Tensor | None = None,
    ) -> NamedTensors:
        """Scale the detections to the original image, sort them by score, and filter them.

        `pixel_size` is the `zoom` output of `ResizeStage`. docs/export.md describes the outputs.
        """
        polygons = polygons[0] * pixel_size
        boxes = compute_bounding_boxes(polygons.flatten(1, 2))
        if logits is not None and rois is not None:
            boxes = compute_mask_boxes(logits, rois[0]) * (self.mask_stride * pixel_size).repeat(2)
        boxes = torch.minimum(boxes.clamp(min=0), image_size.repeat(2))
        scores, order = scores[0].sort(descending=True)
        # A box that contains no pixel centre has an empty mask.
        pixel_boxes = (boxes[order] - 0.5).ceil()
        is_kept = (scores > threshold) & (pixel_boxes[:, 2:] > pixel_boxes[:, :2]).all(1)
        if self.max_detections:
            is_kept = is_kept & (is_kept.cumsum(0) <= self.max_detections)
        keep = order[is_kept]
        outputs = {
            "scores": scores[is_kept],
            "classes": classes[0, keep],
            "boxes": boxes[keep],
            "polygons": polygons[keep],
        }
        if logits is not None and rois is not None:
            cell_size = self.mask_stride * pixel_size
            # Adding 0 makes the output a new tensor, which can have another name than the input.
            outputs |= {"windows": rois[0, keep], "logits": logits + 0, "cell_size": cell_size}
        return outputs


def _get_size_tensor(image: Tensor) -> Tensor:
    """Return the width and height of an `(H, W, C)` image, as int64."""
    lengths = [torch.full((), image.shape[axis], dtype=torch.float32) for axis in (1, 0)]
    return torch.stack(lengths).long()
