"""Migrates the configs, checkpoints and ONNX settings of earlier format versions.

Migration happens in memory, during loading. The stored files are not modified.
"""

import json
import logging
import random
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from detectron2.config import CfgNode, get_cfg

from ..config import FORMAT_VERSION, add_mp_polarmask_config, read_config
from ..config.auto_values import (
    DETECTIONS_PER_IMAGE,
    FLIP,
    NORMALIZATION,
    SCORE_THRESH_PREDICT,
    TEST_SIZES,
    TOPK_CANDIDATES,
    TRAIN_SIZES,
    mark_auto_selected,
    set_auto_value,
    set_config_value,
)
from ..config.node import flatten_settings
from ..config.unsupported import RCNN_DEFAULTS, REQUIRED_VALUES
from ..data.datasets import ReaderOptions, read_labels
from ..data.image_io import open_image
from ..data.split import SplitAssignment, compute_name_key
from ..errors import UserError
from .run_directory import RunDirectory
from .serialization import Checkpoint, read_checkpoint

# Version 1 ignored these keys, and behaved as if they had these values.
_VERSION_1_EFFECTIVE_VALUES = {
    **REQUIRED_VALUES["model"],
    **REQUIRED_VALUES["trainer"],
    "DATALOADER.FILTER_EMPTY_ANNOTATIONS": False,
    "INPUT.MASK_FORMAT": "polygon",
    "SOLVER.BIAS_LR_FACTOR": 1.0,
    "SOLVER.CLIP_GRADIENTS.ENABLED": False,
    "SOLVER.REFERENCE_WORLD_SIZE": 0,
    "SOLVER.WEIGHT_DECAY_BIAS": 0.0,
    "SOLVER.WEIGHT_DECAY_NORM": 0.0,
}
# A version 1 ONNX file stores no settings. Its graph takes RGB pixels, and resizes and thresholds.
VERSION_1_EXPORT_SETTINGS = {
    "INPUT.FORMAT": "RGB",
    "INPUT.MIN_SIZE_TEST": 0,
    "MODEL.MP_POLARMASK.SCORE_THRESH_TEST": 0.0,
}
_TIMM_BACKBONE = "build_timm_fpn_backbone"
_POLAR_FPN_BACKBONES = ("build_polar_resnet_fpn_backbone", _TIMM_BACKBONE)

logger = logging.getLogger(__name__)


def migrate_config(cfg: CfgNode, path: Path) -> None:
    """Bring `cfg`, which was read from `path`, to the current format version."""
    tree = _read_run_config_tree(path)
    is_version_1 = bool(tree) and "FORMAT_VERSION" not in tree
    if tree and "BOXES" not in tree.get("DATASETS", {}):  # The run predates that key.
        cfg.DATASETS.BOXES = "ignore"
    if is_version_1:
        _migrate_version_1_config(cfg, path)
    if is_version_1 or cfg.FORMAT_VERSION == 2:
        set_auto_value(cfg, NORMALIZATION, "legacy")
    if cfg.FORMAT_VERSION == 2 and not is_version_1:  # Version 1 read only single COCO files.
        cfg.DATASETS.LEGACY_READING = bool(cfg.DATASETS.TRAIN_JSON)
    cfg.FORMAT_VERSION = FORMAT_VERSION


def migrate_export_settings(settings: dict[str, Any], version: int) -> dict[str, Any]:
    """Return an exported file's settings, by dotted config key, in the current format version.

    A key that was added after `version` takes its default, as it does in a run's config, except
    that the file keeps its intensity normalization.
    """
    if version == FORMAT_VERSION:
        return settings
    defaults = get_cfg()
    add_mp_polarmask_config(defaults)
    return dict(flatten_settings(defaults)) | {NORMALIZATION: "legacy"} | settings


def _migrate_version_1_config(cfg: CfgNode, path: Path) -> None:
    run_directory = RunDirectory(path.parent)
    _reset_ignored_keys(cfg)
    _infer_high_resolution_branch(cfg.MODEL.MP_POLARMASK, run_directory)
    set_auto_value(cfg, "INPUT.TRAINED_RANGE", _infer_trained_range(run_directory))
    _infer_auto_selected_keys(cfg, run_directory)


def _reset_ignored_keys(cfg: CfgNode) -> None:
    """Set the keys that version 1 ignored to the values that reproduce its behavior."""
    for key, value in _VERSION_1_EFFECTIVE_VALUES.items():
        if cfg.DATASETS.TRAIN_JSON or not key.startswith("DATALOADER"):
            set_config_value(cfg, key, value)
    backbone_cfg = cfg.MODEL.BACKBONE
    if backbone_cfg.NAME in _POLAR_FPN_BACKBONES:
        cfg.MODEL.FPN.FUSE_TYPE = "sum"
        cfg.MODEL.ROI_HEADS.update(RCNN_DEFAULTS)
    if backbone_cfg.NAME == _TIMM_BACKBONE and backbone_cfg.FREEZE_AT not in range(2, 6):
        backbone_cfg.FREEZE_AT = 0


def _infer_high_resolution_branch(model_cfg: CfgNode, run_directory: RunDirectory) -> None:
    """Set CARVING.DETAIL according to whether the run's weights contain that branch."""
    if model_cfg.CARVING.ENABLED and (
        paths := run_directory.list_checkpoints()
    ):  # Release 0.1 had no detail.
        branch_key = "mask_head.high_resolution_branch.pixel_conv.weight"
        model_cfg.CARVING.DETAIL = branch_key in read_checkpoint(paths[0])["model"]


def _infer_auto_selected_keys(cfg: CfgNode, run_directory: RunDirectory) -> None:
    """Mark the keys that version 1 selected automatically. It stored only their values."""
    model_cfg = cfg.MODEL.MP_POLARMASK
    input_cfg = cfg.INPUT
    max_detections = cfg.TEST.DETECTIONS_PER_IMAGE
    is_coco = any(name.startswith("coco_20") for name in cfg.DATASETS.TRAIN)
    thresholds = {0.4, *(entry.get("best_f1/threshold") for entry in run_directory.read_metrics())}
    has_metrics = run_directory.metrics.exists()
    test_sizes = (input_cfg.MIN_SIZE_TEST, input_cfg.MAX_SIZE_TEST)
    is_auto_selected_by_keys = {
        (DETECTIONS_PER_IMAGE,): max_detections >= 100 and not is_coco,
        (TOPK_CANDIDATES,): max(1000, 10 * max_detections) == model_cfg.TOPK_CANDIDATES
        and not is_coco,
        (SCORE_THRESH_PREDICT,): model_cfg.SCORE_THRESH_PREDICT in thresholds or not has_metrics,
        TRAIN_SIZES: tuple(input_cfg.MIN_SIZE_TRAIN) == (input_cfg.MAX_SIZE_TRAIN,),
        TEST_SIZES: test_sizes == (max(input_cfg.MIN_SIZE_TRAIN), input_cfg.MAX_SIZE_TRAIN),
        (FLIP,): input_cfg.RANDOM_FLIP == "horizontal",
        ("SOLVER.MAX_ITER",): True,  # This has an effect only if SOLVER.EPOCHS is set later.
    }
    for keys, is_auto_selected in is_auto_selected_by_keys.items():
        if is_auto_selected:
            mark_auto_selected(cfg, *keys)


def migrate_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Bring `checkpoint`, which was read from `path`, to the current format version."""
    version = checkpoint.get("format_version")
    if version == 1:
        _migrate_version_1_checkpoint(checkpoint, path)
    if version in (1, 2):
        checkpoint.setdefault("settings", {})[NORMALIZATION] = "legacy"


def _migrate_version_1_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Add the checkpoint's score threshold.

    Version 1 stored one threshold per run, but metrics.json has that of each validation.
    """
    run_directory = RunDirectory(path.parent)
    metrics = run_directory.read_metrics()
    validations = [entry for entry in metrics if "segm/AP" in entry]
    threshold = None
    if "iteration" in checkpoint:
        checkpoint["is_finished"] = True  # The last step was saved after its validation.
        entries = (entry for entry in validations if entry["iteration"] == checkpoint["iteration"])
        threshold = next(entries, {}).get("best_f1/threshold")
    elif path == run_directory.best:
        if validations:
            best_validation = max(validations, key=lambda entry: entry["segm/AP"])
            threshold = best_validation.get("best_f1/threshold")
    elif _is_version_1_config(run_directory.config):
        cfg = read_config(run_directory.config)
        threshold = cfg.MODEL.MP_POLARMASK.SCORE_THRESH_PREDICT
        is_unfinished = bool(metrics) and metrics[-1]["iteration"] + 1 < cfg.SOLVER.MAX_ITER
        if path == run_directory.final and is_unfinished:
            logger.warning("%s is from before the run was extended, which is unfinished.", path)
    checkpoint["settings"] = {} if threshold is None else {SCORE_THRESH_PREDICT: threshold}


def recover_version_1_split(path: Path) -> SplitAssignment:
    """Reconstruct the split of the version 1 checkpoint at `path` from its run's files."""
    run_directory = RunDirectory(path.parent)
    if not run_directory.config.is_file():
        return SplitAssignment()
    val_keys = set(map(compute_name_key, _read_validation_image_paths(run_directory)))
    return _build_version_1_split(read_config(run_directory.config).DATASETS, val_keys)


def _build_version_1_split(datasets_cfg: CfgNode, val_keys: set[int]) -> SplitAssignment:
    """Combine the run's annotation file, if readable, with the keys of its validation images."""
    records = []
    with suppress(UserError):
        options = ReaderOptions(crowd_masks="crowds", require_images=False)
        records = read_labels(datasets_cfg.TRAIN_JSON, options).annotation_sets[0].records
    listed = {compute_name_key(record["file_name"]) for record in records}
    if datasets_cfg.VAL_JSON:
        return SplitAssignment(listed, val_keys, has_train_keys=bool(listed))
    # In version 1, evaluating another dataset replaced ground_truth.json, the source of `val_keys`.
    if not val_keys or (listed and val_keys.isdisjoint(listed)):
        val_keys = _select_version_1_val_keys(records, datasets_cfg.VAL_FRACTION)
    return SplitAssignment(listed - val_keys, val_keys, has_train_keys=bool(listed))


def _read_validation_image_paths(run_directory: RunDirectory) -> list[str]:
    ground_truth_path = run_directory.inference / "ground_truth.json"
    with suppress(OSError, ValueError):
        images = json.loads(ground_truth_path.read_bytes())["images"]
        return [image["file_name"] for image in images]
    return []


def _infer_trained_range(run_directory: RunDirectory) -> tuple[int, ...]:
    """Return the intensity range of a run's high-bit-depth images, or () if there are none.

    Version 1 read such a grayscale image as 8, 12 or 16 bits, according to its maximum. It did not
    record this, so the result is the median over up to five validation images that still exist.
    """
    range_maxima = []
    for path in _read_validation_image_paths(run_directory)[:5]:
        with suppress(UserError), open_image(path) as file:
            pixels = file.read_page(min_size=1).pixels
            if pixels.dtype != np.uint8:
                max_value = pixels.max() if pixels.shape[2] == 1 else 2**16
                bit_depth = 8 if max_value < 2**8 else 12 if max_value < 2**12 else 16
                range_maxima.append(255 << (bit_depth - 8))
    return (0, sorted(range_maxima)[len(range_maxima) // 2]) if range_maxima else ()


def _select_version_1_val_keys(records: list[dict[str, Any]], fraction: float) -> set[int]:
    """Repeat version 1's seeded split, which kept an image of every class for training."""
    records = sorted(records, key=lambda record: str(record["image_id"]))
    random.Random(0).shuffle(records)
    val_count = max(1, round(fraction * len(records))) if fraction > 0 else 0
    train_classes: set[Any] = set()
    val_keys: set[int] = set()
    for record in records:
        classes = {
            annotation["category_id"]
            for annotation in record["annotations"]
            if not annotation["iscrowd"]
        }
        if len(val_keys) < val_count and classes <= train_classes and (classes or val_keys):
            val_keys.add(compute_name_key(record["file_name"]))
        else:
            train_classes |= classes
    return val_keys


def _is_version_1_config(path: Path) -> bool:
    """Whether version 1 training wrote `path`: it dumped every key, but had no FORMAT_VERSION."""
    tree = _read_run_config_tree(path)
    return bool(tree) and "FORMAT_VERSION" not in tree


def _read_run_config_tree(path: Path) -> dict[str, Any]:
    """Return the YAML content of `path` if training wrote it, and otherwise an empty dict."""
    if not path.is_file():
        return {}
    try:
        tree = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError:
        return {}
    match tree:
        case {"MODEL": {"INITIAL_WEIGHTS": _}} if "_BASE_" not in tree:
            return tree
    return {}
