"""Replaces the boxes in dataset dicts by SAM's masks.

Such an annotation has `predicted_iou` instead of `is_box`, and its `bbox` is still the true box.
"""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils import comm

from ..annotation.cache import MaskCache
from ..annotation.sam import Sam
from ..annotation.segmenter import BoxImage, BoxMask, segment_images
from ..formatting import format_count
from ..progress import ProgressBar
from .bit_depth import IntensityNormalizer
from .dataset_dicts import DatasetDict
from .input_images import read_image

CACHE_DIRECTORY_NAME = "box_masks"  # in a run directory

logger = logging.getLogger(__name__)


def segment_boxes(
    records: Sequence[DatasetDict], cfg: CfgNode, cache_directory: Path | None = None
) -> int:
    """Segment the boxes of `records` in place, and return their number. Processes share the work.

    A box in which SAM finds nothing keeps its rectangle, with a `predicted_iou` of 0.

    Args:
        cfg: has DATASETS.SAM_MODEL, MODEL.DEVICE and the intensity normalization.
        cache_directory: defaults to that of the run in OUTPUT_DIR. That of the run of MODEL.WEIGHTS
            is read too.
    """
    records = [record for record in records if _list_boxes(record)]
    if not records:
        return 0
    weights = cfg.MODEL.WEIGHTS
    cache = MaskCache(
        cache_directory or Path(cfg.OUTPUT_DIR, CACHE_DIRECTORY_NAME),
        [Path(weights).parent / CACHE_DIRECTORY_NAME] if weights else [],
        comm.get_rank(),
    )
    process_count = comm.get_world_size()
    shard_masks = _compute_masks(records[comm.get_rank() :: process_count], cfg, cache)
    box_count = 0
    for rank, image_masks in enumerate(comm.all_gather(shard_masks)):
        for record, masks in zip(records[rank::process_count], image_masks):
            for annotation, mask in zip(_list_boxes(record), masks, strict=True):
                del annotation["is_box"]
                annotation["segmentation"] = mask.polygons or annotation["segmentation"]
                annotation["predicted_iou"] = mask.predicted_iou
                box_count += 1
    return box_count


def list_model_labelled(records: Iterable[DatasetDict]) -> list[DatasetDict]:
    """Return the annotations whose masks SAM made, now or in an earlier `annotate`."""
    return [item for record in records for item in record["annotations"] if "predicted_iou" in item]


def ignore_poor_masks(annotations: Iterable[DatasetDict], min_iou: float) -> int:
    """Make an ignore region of each box whose `predicted_iou` is under `min_iou`. Count those."""
    poor_annotations = [item for item in annotations if item["predicted_iou"] < min_iou]
    for item in poor_annotations:
        x, y, width, height = item["bbox"]
        rectangle = np.array([x, y, x + width, y, x + width, y + height, x, y + height], float)
        item |= {"iscrowd": 1, "segmentation": [rectangle]}
    return len(poor_annotations)


def _list_boxes(record: DatasetDict) -> list[DatasetDict]:
    return [annotation for annotation in record["annotations"] if "is_box" in annotation]


def _compute_masks(
    records: Sequence[DatasetDict], cfg: CfgNode, cache: MaskCache
) -> list[list[BoxMask]]:
    """Return the masks of each record. SAM is loaded only if `cache` lacks some."""
    model_name = cfg.DATASETS.SAM_MODEL
    normalizer = IntensityNormalizer.from_config(cfg)
    keys = []
    missing_images = {}
    for record in records:
        boxes = np.array([annotation["bbox"] for annotation in _list_boxes(record)], float)
        boxes[:, 2:] += boxes[:, :2]
        boxes = boxes.clip(0, [record["width"], record["height"]] * 2)
        is_oriented = not record.get("ignore_exif")
        inputs = [model_name, normalizer, _identify_image(record), is_oriented, boxes.tolist()]
        keys.append(key := hashlib.sha256(ascii(inputs).encode()).hexdigest()[:32])
        if not cache.find_masks(key):
            read_pixels = partial(read_image, record["file_name"], normalizer, is_oriented)
            missing_images[key] = BoxImage(read_pixels, boxes)
    if cached_count := sum(key not in missing_images for key in keys):
        images = format_count(cached_count, "image")
        logger.info("Reusing the model-labelled masks of %s in %s.", images, cache.path.parent)
    if missing_images:
        sam = Sam(model_name, cfg.MODEL.DEVICE)
        images = format_count(len(missing_images), "image")
        logger.info("Segmenting the boxes of %s with %s, on %s.", images, model_name, sam.device)
        missing_keys = list(missing_images)
        results = segment_images(sam, list(missing_images.values()))
        for index, masks in ProgressBar(
            results, "Segmenting", len(missing_keys), unit="image", disable=comm.get_rank() > 0
        ):
            cache.add_masks(missing_keys[index], masks)
    return [cache.find_masks(key) or [] for key in keys]


def _identify_image(record: DatasetDict) -> object:
    """Return the digest of the pixels or, in a data set too large to decode, the file's status."""
    if "digest" in record:
        return record["digest"]
    path = Path(record["file_name"])
    status = path.stat()
    return path.name, status.st_size, status.st_mtime_ns
