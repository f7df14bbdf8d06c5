"""Runs a model that is being trained on validation images, through `Predictor`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import nn

from ..checkpoint.model_loading import ModelArtifact
from ..config import clone_mutable_config
from ..config.auto_values import DETECTIONS_PER_IMAGE, TOPK_CANDIDATES, reset_auto_values
from ..data import PolarDatasetMapper
from ..data.dataset_dicts import DatasetDict, list_box_sizes
from ..inference.predictor import Predictor
from ..modeling import MPPolarMask
from ..modeling.candidate_selection import MAX_DETECTIONS, TopKLimits

# Takes a list of mapper outputs, and returns one {"instances": Instances} for each.
InferenceFunction = Callable[[list[DatasetDict]], list[dict[str, Any]]]


def get_detection_limit(cfg: CfgNode) -> int:
    """Return the user's TEST.DETECTIONS_PER_IMAGE, or else `MAX_DETECTIONS`. An auto-selected
    value is ignored: it only serves Detectron2's tools."""
    cfg = clone_mutable_config(cfg)
    reset_auto_values(cfg, DETECTIONS_PER_IMAGE)
    return TopKLimits.from_config(cfg).max_detections or MAX_DETECTIONS


def build_validation_inference(
    cfg: CfgNode, model: nn.Module | ModelArtifact
) -> tuple[Callable[[DatasetDict], DatasetDict], InferenceFunction]:
    """Return a test mapper, and the function that segments its outputs with the current weights of
    `model`. For an `MPPolarMask`, the results are those that `Predictor` gives once the weights are
    stored: the same resizing, tiling and precision. The scale is selected from the annotations
    instead of from detections, so that all evaluations of a run use the same scale."""
    if not isinstance(model, (MPPolarMask, ModelArtifact)):
        return PolarDatasetMapper(cfg, False), model
    weights = model.checkpoint["model"] if isinstance(model, ModelArtifact) else model.state_dict()
    cfg = clone_mutable_config(cfg)
    reset_auto_values(cfg, TOPK_CANDIDATES)
    # An early model has many low-score detections, which must not fail the validation.
    cfg.TEST.DETECTIONS_PER_IMAGE = get_detection_limit(cfg)
    # Any value prevents a download of the backbone.
    cfg.MODEL.WEIGHTS = cfg.MODEL.WEIGHTS or "the model in training"
    with torch.random.fork_rng(devices=[]):  # Building a model consumes random numbers.
        predictor = Predictor(ModelArtifact(cfg, {"model": weights}), masks="rle")

    def predict_inputs(batched_inputs: list[DatasetDict]) -> list[dict[str, Any]]:
        return [
            predictor.predict_labelled_image(
                inputs["image"].permute(1, 2, 0).numpy(), inputs["object_sizes"]
            )
            for inputs in batched_inputs
        ]

    mapper = PolarDatasetMapper(cfg, False, augmentations=[], image_format="BGR")
    return partial(_map_with_object_sizes, mapper), predict_inputs


def _map_with_object_sizes(mapper: PolarDatasetMapper, record: DatasetDict) -> DatasetDict:
    """Add `object_sizes`: the longest edge of each object's box, or None without annotations."""
    sizes = [max(box_size) for box_size in list_box_sizes(record)]
    return mapper(record) | {"object_sizes": sizes if "annotations" in record else None}
