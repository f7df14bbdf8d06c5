"""Compares the detections and the latency of an ONNX model with those of its PyTorch model."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import onnx
import pycocotools.mask as mask_utils
import torch
from detectron2.structures import Instances

from ..checkpoint.model_loading import ModelArtifact
from ..checkpoint.onnx_metadata import read_onnx_metadata
from ..inference.onnx_runtimes import NamedArrays, create_runtime, list_installed_runtimes
from ..inference.predictor import Predictor
from ..ops import RoIMaskLogits, convert_polygons_to_rle

_MIN_MATCH_IOU = 0.5
_SCORE_MARGIN = 0.05  # Rounding may move a score that is this close across the threshold.


@dataclass
class VerificationResult:
    """The result of `verify_export`.

    Attributes:
        ious: for each object that either model detects, the mask IoU with the other's best match.
        milliseconds: the median latency per image, for "PyTorch" and for each runtime.
    """

    ious: list[float]
    latencies_ms: dict[str, float]

    @property
    def match_count(self) -> int:
        return sum(iou >= _MIN_MATCH_IOU for iou in self.ious)


def verify_export(
    artifact: ModelArtifact, onnx_model: onnx.ModelProto, images: Sequence[np.ndarray]
) -> VerificationResult:
    """Run the full graph, as other programs do, and compare it with PyTorch, both in float32.

    Args:
        artifact: the model that `onnx_model` was exported from.
        onnx_model: it runs in each installed runtime.
        images: `(H, W, 3)` uint8 RGB.

    Returns:
        The IoUs of the runtime that agrees worst, and `Predictor`'s latencies at its default
        precision.
    """
    reference = Predictor(artifact, masks="rle", tile="off", device="cpu", precision="float32")
    min_score = artifact.cfg.MODEL.MP_POLARMASK.SCORE_THRESH_TEST + _SCORE_MARGIN
    bgr_images = [cv2.cvtColor(image, cv2.COLOR_RGB2BGR) for image in images]
    predictions = reference(bgr_images)
    onnx_artifact = ModelArtifact(*read_onnx_metadata(onnx_model, Path("The new file")))
    latencies = {"PyTorch": _measure_latency(artifact, None, bgr_images)}
    ious_by_runtime = []
    for runtime in list_installed_runtimes():
        run_graph = create_runtime(runtime).compile_model(onnx_model.SerializeToString(), "float32")
        ious = []
        for image, prediction in zip(images, predictions):
            ious += _compute_ious(prediction["instances"], run_graph({"image": image}), min_score)
        ious_by_runtime.append(ious)
        latencies[runtime] = _measure_latency(onnx_artifact, runtime, bgr_images)
    worst_ious = max(ious_by_runtime, key=lambda ious: len(ious) - sum(ious))
    return VerificationResult(worst_ious, latencies)


def _compute_ious(expected: Instances, outputs: NamedArrays, min_score: float) -> list[float]:
    """Return the best same-class mask IoU of each expected instance and each unmatched output.

    Detections whose score is at most `min_score` can be matched, but are not listed.
    """
    rles = _encode_masks(outputs, *expected.image_size)
    is_crowd = [0] * len(rles)
    ious = mask_utils.iou(list(expected.pred_rles), rles, is_crowd)
    ious = np.reshape(ious, (len(expected), len(rles)))
    ious *= expected.pred_classes.numpy()[:, None] == outputs["classes"]
    expected_ious = ious.max(1, initial=0)[expected.scores.numpy() > min_score]
    output_ious = ious.max(0, initial=0)[outputs["scores"] > min_score]
    return [*expected_ious, *output_ious[output_ious < _MIN_MATCH_IOU]]


def _encode_masks(outputs: NamedArrays, height: int, width: int) -> list[dict]:
    """Rasterize the graph's outputs to one COCO RLE per detection."""
    mask_logits = None
    if "logits" in outputs:
        cell_width, cell_height = outputs["cell_size"].tolist()
        logits = torch.tensor(outputs["logits"])
        mask_logits = RoIMaskLogits(
            logits, torch.tensor(outputs["windows"]), cell_width, cell_height
        )
    return convert_polygons_to_rle(torch.tensor(outputs["polygons"]), height, width, mask_logits)


def _measure_latency(
    artifact: ModelArtifact, runtime: str | None, bgr_images: Sequence[np.ndarray]
) -> float:
    """Return `Predictor`'s median time per image, in milliseconds."""
    predictor = Predictor(artifact, masks="rle", tile="off", device="cpu", runtime=runtime)
    latencies = []
    for image in bgr_images:
        predictor(image)  # Warm-up: the first call with each size is slow.
        start = time.perf_counter()
        predictor(image)
        latencies.append(1000 * (time.perf_counter() - start))
    return statistics.median(latencies)
