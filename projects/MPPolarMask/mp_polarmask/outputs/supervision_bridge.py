"""Converts predictions for the optional supervision library."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from detectron2.structures import Instances

from ..errors import UserError
from ..structures.mask_crop import convert_to_rle_instances, iterate_mask_crops

if TYPE_CHECKING:
    import supervision as sv


def import_supervision() -> Any:
    try:
        import supervision
    except ModuleNotFoundError as error:
        raise UserError("This feature needs supervision: `pip install supervision`.") from error
    return supervision


def convert_to_detections(
    instances: Instances, class_names: Sequence[str], includes_masks: bool
) -> "sv.Detections":
    """Takes instances with any mask format, on any device."""
    supervision = import_supervision()
    instances = instances.to("cpu")
    masks = None
    if includes_masks and instances.has("pred_masks"):
        masks = instances.pred_masks.numpy()
    elif includes_masks:
        masks = np.zeros((len(instances), *instances.image_size), bool)
        for mask, crop in zip(masks, iterate_mask_crops(convert_to_rle_instances(instances))):
            mask[crop.window] = crop.pixels
    class_indices = instances.pred_classes.numpy()
    return supervision.Detections(
        xyxy=instances.pred_boxes.tensor.numpy(),
        mask=masks,
        confidence=instances.scores.numpy(),
        class_id=class_indices,
        tracker_id=instances.track_ids.numpy() if instances.has("track_ids") else None,
        data={"class_name": np.array(class_names)[class_indices]},
    )
