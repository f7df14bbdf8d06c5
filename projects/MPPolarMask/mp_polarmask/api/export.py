"""`export_model`, the function behind `mp-polarmask export`."""

import re
import statistics
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from detectron2.data import DatasetCatalog

from ..checkpoint.model_loading import ModelArtifact, load_split_assignment
from ..checkpoint.onnx_metadata import set_static_input_size
from ..config import clone_mutable_config
from ..data import register_data
from ..data.bit_depth import IntensityNormalizer
from ..data.input_images import read_image
from ..errors import ResultError, UserError
from ..export.onnx_export import export_onnx_model
from ..export.quantization import quantize_model
from ..export.verification import VerificationResult, verify_export
from ..inference.inputs import find_inputs
from ..inference.onnx_runtimes import list_installed_runtimes
from ..outputs.output_files import OutputFiles
from .options import Overrides, PathLike, Paths, list_paths, load_model
from .process_state import isolate_process_state

_VERIFICATION_IMAGE_COUNT = 6
_CALIBRATION_IMAGE_COUNT = 32
_MAX_SCALED_CROP_SIZE = 1024  # in pixels, after scaling by INPUT.CROP_ZOOM
_MIN_MATCH_FRACTION = 0.9


@dataclass(frozen=True)
class ExportResult:
    """The result of `export_model`. `print` shows its summary.

    Attributes:
        output_path: the ONNX file.
        verification: the `ious` of its objects with PyTorch's, their `match_count`, and the
            `latencies_ms` by runtime. None if no runtime is installed, or there are no images.
    """

    output_path: Path
    verification: VerificationResult | None

    def __str__(self) -> str:
        return f"Wrote {self.output_path}.\n{_format_verification(self.verification)}"


@isolate_process_state()
def export_model(
    model: PathLike | None,
    output_path: PathLike,
    *,
    threshold: float | None = None,
    image_size: int | None = None,
    size: str | tuple[int, int] | None = None,
    int8: bool = False,
    images: Paths | None = None,
    overrides: Overrides = (),
    overwrite: bool = False,
) -> ExportResult:
    """Write a model as an ONNX file and verify it against PyTorch, as `mp-polarmask export` does.

    Args:
        output_path: an .onnx file.
        size: a fixed `(width, height)` of the graph's input. By default it takes any size.
        int8: quantize the convolutions.
        images: for verification and calibration. The default is the run's training images.
        model, threshold, image_size, overrides, overwrite: as for `predict_files`.

    Raises:
        UserError: if the model or an argument is invalid.
        ResultError: if the file was written, but its detections differ from PyTorch's.
    """
    output_path = Path(output_path)
    if output_path.suffix != ".onnx":
        raise UserError(f"--output takes an .onnx file, not {output_path}.")
    input_size = None if size is None else _parse_size(size)
    with OutputFiles("model", overwrite).write_atomically(output_path) as temporary_path:
        artifact = load_model(model, threshold, image_size, None, overrides)
        image_count = _CALIBRATION_IMAGE_COUNT if int8 else _VERIFICATION_IMAGE_COUNT
        samples = _load_sample_images(artifact, list_paths(images), image_count)
        if int8 and not samples:
            raise UserError(
                "--int8 needs calibration images, and the run's training images are not "
                "available. Give --images."
            )
        onnx_model = export_onnx_model(artifact)
        if int8:
            onnx_model = quantize_model(onnx_model, samples)
        verification = None
        if samples and list_installed_runtimes():
            verification = verify_export(artifact, onnx_model, samples[:_VERIFICATION_IMAGE_COUNT])
        if input_size:
            set_static_input_size(onnx_model, *input_size)
        temporary_path.write_bytes(onnx_model.SerializeToString())
    result = ExportResult(output_path, verification)
    if verification and verification.match_count < _MIN_MATCH_FRACTION * len(verification.ious):
        raise ResultError(
            f"The file disagrees with its model: under {_MIN_MATCH_FRACTION:.0%} of the objects "
            "match. Do not deploy it.",
            result,
        )
    return result


def _parse_size(size: str | tuple[int, int]) -> tuple[int, int]:
    """Return the (width, height) of a pair, or of the text "WIDTHxHEIGHT"."""
    text = "x".join(map(str, size)) if isinstance(size, (tuple, list)) else str(size)
    if not (match := re.fullmatch(r"\s*([1-9]\d{0,4})\s*[xX\u00d7]\s*([1-9]\d{0,4})\s*", text)):
        raise UserError(f"--size takes a width and a height, such as 640x480, not {text!r}.")
    return int(match[1]), int(match[2])


def _load_sample_images(
    artifact: ModelArtifact, patterns: list[str], max_count: int
) -> list[np.ndarray]:
    """Load evenly spaced RGB images from `patterns`, or else from the model's training set."""
    if patterns:
        paths = [str(source.origin) for source in find_inputs(patterns) if not source.is_video]
    else:
        paths = _list_training_images(artifact)
    scale_factor = artifact.cfg.INPUT.CROP_ZOOM
    images = []
    for path in paths[:: max(len(paths) // max_count, 1)][:max_count]:
        image = read_image(path, IntensityNormalizer.from_config(artifact.cfg))
        if scale_factor > 0:  # The ONNX graph does not tile, so take a center crop.
            crop_size = max(round(_MAX_SCALED_CROP_SIZE / scale_factor), 1)
            top, left = (max(size - crop_size, 0) // 2 for size in image.shape[:2])
            image = image[top : top + crop_size, left : left + crop_size]
        images.append(np.ascontiguousarray(image))
    return images


def _list_training_images(artifact: ModelArtifact) -> list[str]:
    """Return the paths of the training images, or an empty list if the dataset is unavailable."""
    cfg = clone_mutable_config(artifact.cfg)
    with suppress(UserError):
        assignment = load_split_assignment(artifact.checkpoint, cfg.MODEL.WEIGHTS)
        register_data(cfg, True, assignment, needs_masks=False)
        return [record["file_name"] for record in DatasetCatalog.get(cfg.DATASETS.TRAIN[0])]
    return []


def _format_verification(verification: VerificationResult | None) -> str:
    if verification is None:
        has_runtime = list_installed_runtimes()
        requirement = "images: give --images" if has_runtime else "`pip install onnxruntime`"
        return f"It was not checked against PyTorch, which needs {requirement}."
    if ious := verification.ious:
        matches = (
            f"{verification.match_count} of {len(ious)} objects match PyTorch's, with a mean mask "
            f"IoU of {statistics.fmean(ious):.3f}."
        )
    else:
        matches = "Neither the ONNX file nor PyTorch detects objects to compare in these images."
    latencies = ", ".join(
        f"{latency_ms:.0f} ms in {runtime}"
        for runtime, latency_ms in verification.latencies_ms.items()
    )
    return f"{matches}\nAn image takes {latencies}."
