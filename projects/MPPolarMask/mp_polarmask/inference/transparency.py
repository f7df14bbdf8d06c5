"""Removes detections of an image's transparent regions."""

import numpy as np
import torch
from detectron2.structures import Instances

from ..structures.mask_crop import convert_to_rle_instances, iterate_mask_crops


def remove_transparent_instances(
    instances: Instances, is_transparent: np.ndarray | None
) -> Instances:
    """Drop each instance of which over half the mask lies in `is_transparent`, of shape `[H, W]`.

    The network never sees those pixels, but it can detect the silhouette of their fill.
    """
    if is_transparent is None or not len(instances):
        return instances
    with_masks = instances if instances.has("pred_masks") else convert_to_rle_instances(instances)
    is_visible = [
        2 * np.count_nonzero(is_transparent[crop.window] & crop.pixels) <= crop.area
        for crop in iterate_mask_crops(with_masks)
    ]
    return instances[torch.tensor(is_visible, device=instances.scores.device)]
