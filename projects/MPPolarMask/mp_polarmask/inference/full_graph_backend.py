"""Runs an ONNX file of format version 1, which runs only as one graph, from pixels to polygons."""

import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor

from ..checkpoint.model_loading import ModelArtifact
from ..config import get_option
from ..errors import UserError
from ..modeling.candidate_selection import TopKLimits
from ..modeling.postprocessing import ImageSize, ModelInput
from ..ops import compute_mask_boxes, convert_polygons_to_rle, rasterize_polygons
from ..structures import RleList
from .backend import ModelOutput
from .onnx_runtimes import create_runtime


class FullGraphBackend:
    """An `InferenceBackend` whose graph resizes, and applies its export's threshold and limits."""

    def __init__(self, artifact: ModelArtifact, runtime: str | None, precision: str | None) -> None:
        self.device = torch.device("cpu")
        self.precision = precision or "float32"
        get_option("For a file of format version 1, precision", self.precision, {"float32": None})
        # OpenVINO resizes with another filter than the antialiased one that these graphs specify.
        runtime = runtime or "onnxruntime"
        get_option("For a file of format version 1, runtime", runtime, {"onnxruntime": None})
        serialized_model = artifact.checkpoint["graph"].SerializeToString()
        self._run_graph = create_runtime(runtime).compile_model(serialized_model, self.precision)
        self._score_threshold = artifact.cfg.MODEL.MP_POLARMASK.SCORE_THRESH_TEST

    def predict(
        self, batch: list[ModelInput], limits: TopKLimits, mask_format: str
    ) -> list[ModelOutput]:
        threshold = limits.score_threshold
        threshold = self._score_threshold if threshold is None else threshold
        return [
            {"instances": self._predict_instances(model_input, mask_format, threshold)}
            for model_input in batch
        ]

    def compute_embedding_map(self, model_input: ModelInput) -> Tensor:
        raise UserError("A file of format version 1 has no embedding. Export its run again.")

    def get_padded_size(self, model_input: ModelInput) -> ImageSize:
        return model_input["image"].shape[1:]

    def _predict_instances(
        self, model_input: ModelInput, mask_format: str, threshold: float
    ) -> Instances:
        if "placement" in model_input:
            raise UserError("A file of format version 1 cannot be tiled. Export its run again.")
        pixels = np.ascontiguousarray(model_input["image"].permute(1, 2, 0).numpy())
        outputs = self._run_graph({"image": pixels})
        size = model_input["height"], model_input["width"]
        polygons = torch.from_numpy(outputs["polygons"])
        instances = Instances(
            size,
            pred_boxes=Boxes(compute_mask_boxes(polygons, *size)),
            scores=torch.from_numpy(outputs["scores"]),
            pred_classes=torch.from_numpy(outputs["classes"]),
            pred_polygons=polygons,
        )
        is_kept = instances.pred_boxes.nonempty() & (instances.scores > threshold)
        instances = instances[is_kept]
        if mask_format == "bitmask":
            instances.pred_masks = rasterize_polygons(instances.pred_polygons, *size)
        elif mask_format == "rle":
            instances.pred_rles = RleList(convert_polygons_to_rle(instances.pred_polygons, *size))
        return instances
