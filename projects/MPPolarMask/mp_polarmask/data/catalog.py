"""Registers the user's data sets in Detectron2's catalogs."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.build import filter_images_with_only_crowd_annotations

from ..config import TRAIN_DATASET_NAME, VAL_DATASET_NAME
from ..config.auto_values import is_auto_selected
from ..errors import UserError
from ..formatting import format_count
from .box_masks import ignore_poor_masks, list_model_labelled, segment_boxes
from .dataset_dicts import DatasetDict, SerializedDataset
from .datasets import ReaderOptions, read_labels
from .datasets.boxes import resolve_boxes, select_box_mode
from .datasets.diagnostics import Diagnostics, Problem
from .datasets.naming import normalize_class_name
from .datasets.validation import AnnotationSet
from .split import MAX_VAL_FRACTION, SplitAssignment, report_overlap, split_records

logger = logging.getLogger(__name__)


def register_data(
    cfg: CfgNode,
    training: bool,
    split_assignment: SplitAssignment | None = None,
    allows_new_classes: bool = False,
    needs_masks: bool = True,
) -> SplitAssignment:
    """Read and register the config's annotation files, and match their classes by name.

    Args:
        cfg: modified in place: DATASETS.TRAIN, TEST and BOXES, and the model's classes.
        training: if True, the classes are those of the data. Otherwise the model's are kept.
        split_assignment: the images on which the weights were trained and validated.
        allows_new_classes: in evaluation, append classes that the model lacks, instead of raising.
        needs_masks: if False, boxes that SAM would segment stay rectangles.

    Returns:
        `split_assignment`, extended by the images that were read.
    """
    datasets_cfg = cfg.DATASETS
    model_cfg = cfg.MODEL.MP_POLARMASK
    split_assignment = split_assignment or SplitAssignment()
    if not (datasets_cfg.TRAIN_JSON or datasets_cfg.VAL_JSON):
        _load_registered_classes(cfg, training)
        return split_assignment
    if training and not datasets_cfg.TRAIN_JSON:
        raise UserError("Training needs --data.")
    datasets_cfg.BOXES = select_box_mode(datasets_cfg.BOXES)
    train_set, val_set = _read_splits(cfg, training, split_assignment)
    # A stored model's names may differ from the data's normalized ones.
    model_names = {normalize_class_name(name): name for name in model_cfg.CLASS_NAMES}
    for labels in filter(None, (train_set, val_set)):
        labels.categories = {
            key: model_names.get(name, name) for key, name in labels.categories.items()
        }

    if training or not model_cfg.CLASS_NAMES:
        category_ids = _assign_category_ids(train_set or val_set, val_set)
        if category_ids.keys() == set(model_cfg.CLASS_NAMES):  # A resumed run keeps its order.
            category_ids = {name: category_ids[name] for name in model_cfg.CLASS_NAMES}
        model_cfg.CLASS_NAMES = list(category_ids)
        model_cfg.CATEGORY_IDS = list(category_ids.values())
    else:
        _append_new_classes(model_cfg, val_set, allows_new_classes)
    model_cfg.NUM_CLASSES = len(model_cfg.CLASS_NAMES)
    model_cfg.CATEGORY_IDS = model_cfg.CATEGORY_IDS or list(range(model_cfg.NUM_CLASSES))

    if needs_masks:
        _resolve_masks(cfg, train_set.records if training and train_set else [], val_set.records)
    if train_set and cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS:
        train_set.records = filter_images_with_only_crowd_annotations(train_set.records)
    datasets_cfg.TRAIN = datasets_cfg.TEST = ()
    if training and train_set:
        _register_dataset(TRAIN_DATASET_NAME, train_set, model_cfg)
        datasets_cfg.TRAIN = (TRAIN_DATASET_NAME,)
    if val_set.records:
        _register_dataset(VAL_DATASET_NAME, val_set, model_cfg)
        datasets_cfg.TEST = (VAL_DATASET_NAME,)
    return split_assignment.merge_records(train_set.records if train_set else [], val_set.records)


def _resolve_masks(
    cfg: CfgNode, train_records: list[DatasetDict], val_records: list[DatasetDict]
) -> None:
    """Segment the boxes, and make ignore regions of the poor model-labelled masks."""
    if cfg.DATASETS.BOX_SUPERVISION:
        _ignore_validation_boxes(val_records)
    else:
        segment_boxes(train_records + val_records, cfg)
    min_iou = cfg.DATASETS.SAM_MIN_IOU
    for name, records in {"training": train_records, "validation": val_records}.items():
        if annotations := list_model_labelled(records):
            poor_count = ignore_poor_masks(annotations, min_iou)
            logger.info(
                f"Model-labelled {name} masks: {len(annotations)}. Ignore regions among them, with "
                f"a predicted IoU under DATASETS.SAM_MIN_IOU ({min_iou}): {poor_count}."
            )
            items = (item for record in records for item in record["annotations"])
            if name == "training" and all(item["iscrowd"] for item in items):
                raise UserError(
                    "All training masks are poor. Lower DATASETS.SAM_MIN_IOU, or set another "
                    "DATASETS.SAM_MODEL."
                )


def _append_new_classes(model_cfg: CfgNode, val_set: AnnotationSet, is_allowed: bool) -> None:
    """Append the classes that only `val_set` has. It must have one of the model's classes too."""
    val_names = set(val_set.categories.values())
    new_names = sorted(val_names - set(model_cfg.CLASS_NAMES))
    if not new_names:
        return
    message = f"{val_set.diagnostics.name} has classes that the model does not know: {new_names}."
    if not is_allowed or val_names.isdisjoint(model_cfg.CLASS_NAMES):
        raise UserError(f"{message} It knows {model_cfg.CLASS_NAMES}.")
    logger.warning("%s Their objects count as missed.", message)
    category_ids = model_cfg.CATEGORY_IDS or range(len(model_cfg.CLASS_NAMES))
    first_id = max(category_ids) + 1
    model_cfg.CATEGORY_IDS = [*category_ids, *range(first_id, first_id + len(new_names))]
    model_cfg.CLASS_NAMES = [*model_cfg.CLASS_NAMES, *new_names]


def validate_objects(records: Iterable[DatasetDict], class_names: Sequence[str]) -> None:
    """Raise if the training records have no objects, and warn of classes that have none."""
    class_counts: Counter[int] = Counter()
    crowd_count = 0
    for record in records:
        for annotation in record.get("annotations", []):
            if "segmentation" not in annotation:
                raise UserError(f"{record['file_name']} has an object without a segmentation.")
            if annotation.get("iscrowd"):
                crowd_count += 1
            else:
                class_counts[annotation["category_id"]] += 1
    if not class_counts:
        raise UserError(
            f"The training data has no objects, and {format_count(crowd_count, 'crowd region')}. "
            "If those are brush masks, give the file as --data, which reads them as objects."
        )
    if empty := [name for index, name in enumerate(class_names) if not class_counts[index]]:
        logger.warning("These classes have no training objects, and cannot be learnt: %s.", empty)
    if crowd_count:
        logger.info("Objects: %d. Ignored crowd regions: %d.", class_counts.total(), crowd_count)


def _assign_category_ids(train_set: AnnotationSet, val_set: AnnotationSet) -> dict[str, int]:
    """Return each class's category id: the files' ids if distinct integers, else 1 to N."""
    category_ids: dict[str, Any] = {}
    for key, name in (*train_set.categories.items(), *val_set.categories.items()):
        category_ids.setdefault(name, key)
    if len({key for key in category_ids.values() if isinstance(key, int)}) == len(category_ids):
        return category_ids
    return {name: number for number, name in enumerate(category_ids, 1)}


def _read_splits(
    cfg: CfgNode, training: bool, split_assignment: SplitAssignment
) -> tuple[AnnotationSet | None, AnnotationSet]:
    """Return the training set, if it was read, and the validation set.

    The validation set is DATASETS.VAL_JSON if that is set. Otherwise each training source
    contributes its validation split, or held-out images if it has no splits.
    """
    datasets_cfg = cfg.DATASETS
    needs_train_sources = training or not datasets_cfg.VAL_JSON
    source_sets = _read_sources(datasets_cfg, "TRAIN") if needs_train_sources else []
    train_sets, val_sets, unsplit_sets = (
        [labels for labels in source_sets if labels.split == split]
        for split in ("train", "val", None)
    )
    if training and is_auto_selected(cfg, "DATASETS.VAL_JSON"):
        explicit_sets = _read_inherited_val(datasets_cfg, train_sets + unsplit_sets)
    else:
        explicit_sets = _read_sources(datasets_cfg, "VAL") if datasets_cfg.VAL_JSON else []
    if explicit_sets:
        if val_sets:
            logger.info("%s replaces the training data's validation split.", datasets_cfg.VAL_JSON)
        val_sets = [labels for labels in explicit_sets if labels.split != "train"] or explicit_sets
        train_sets += unsplit_sets
        unsplit_sets = []
    if val_sets:
        train_records = _list_records(train_sets + unsplit_sets)
        report_overlap(train_records, _list_records(val_sets), split_assignment)
    if unsplit_sets:
        merged_set = merge_annotation_sets(unsplit_sets)
        fraction = datasets_cfg.VAL_FRACTION
        is_default = is_auto_selected(cfg, "DATASETS.VAL_FRACTION")
        max_fraction = MAX_VAL_FRACTION if is_default else fraction
        train_records, val_records = split_records(
            merged_set.records, fraction, split_assignment, max_fraction
        )
        train_sets.append(replace(merged_set, records=train_records))
        val_sets.append(replace(merged_set, records=val_records))
    train_set = merge_annotation_sets(train_sets) if train_sets else None
    return train_set, merge_annotation_sets(val_sets)


def _ignore_validation_boxes(records: list[DatasetDict]) -> None:
    """Make ignore regions of the boxes that DATASETS.BOX_SUPERVISION kept, as they are no masks."""
    boxes = [item for record in records for item in record["annotations"] if "is_box" in item]
    for item in boxes:
        del item["is_box"]
        item["iscrowd"] = 1
    if boxes:
        logger.warning("Validation ignores the objects that have only a box: %d.", len(boxes))


def _list_records(annotation_sets: list[AnnotationSet]) -> list[DatasetDict]:
    return [record for labels in annotation_sets for record in labels.records]


def _read_inherited_val(
    datasets_cfg: CfgNode, train_sets: list[AnnotationSet]
) -> list[AnnotationSet]:
    """Read the validation data that `train --from` inherits from its run.

    If it is unreadable, or has a class that `train_sets` lack, clear it and return an empty list.
    """
    train_classes = {name for labels in train_sets for name in labels.categories.values()}
    try:
        val_sets = _read_sources(datasets_cfg, "VAL")
        val_classes = {name for labels in val_sets for name in labels.categories.values()}
        if dropped_classes := sorted(val_classes - train_classes):
            raise UserError(f"The new training data lacks its classes {dropped_classes}.")
    except UserError as error:
        logger.warning("Not validating on the earlier run's %s. %s", datasets_cfg.VAL_JSON, error)
        set_sources(datasets_cfg, "VAL", [["", ""]])
        return []
    logger.info(
        "Validating on the earlier run's %s. --val-data replaces it.", datasets_cfg.VAL_JSON
    )
    if new_classes := sorted(train_classes - val_classes):
        logger.warning("It has no objects of %s. Add some with --val-data.", new_classes)
    return val_sets


def set_sources(datasets_cfg: CfgNode, split: str, sources: list[list[str]]) -> None:
    """Store `[annotation path, image directory]` pairs as the sources of "TRAIN" or "VAL"."""
    datasets_cfg[f"{split}_JSON"], datasets_cfg[f"{split}_IMAGES"] = sources[0]
    datasets_cfg[f"MORE_{split}"] = sources[1:]


def _read_sources(datasets_cfg: CfgNode, split: str) -> list[AnnotationSet]:
    """Read the sources of `split`, "TRAIN" or "VAL", and store their absolute paths."""
    first_source = [datasets_cfg[f"{split}_JSON"], datasets_cfg[f"{split}_IMAGES"]]
    train_parent = Path(datasets_cfg.TRAIN_JSON).absolute().parent
    sources = []
    for name, directory in (first_source, *datasets_cfg[f"MORE_{split}"]):
        path = Path(name).absolute()
        if not directory and path.parent == train_parent and path.is_file():
            directory = datasets_cfg.TRAIN_IMAGES
        sources.append([str(path), str(Path(directory).absolute()) if directory else ""])
    set_sources(datasets_cfg, split, sources)
    datasets = [
        read_labels(path, ReaderOptions.from_config(datasets_cfg, directory))
        for path, directory in sources
    ]
    annotation_sets = [labels for dataset in datasets for labels in dataset.annotation_sets]
    options = ReaderOptions.from_config(datasets_cfg, None)
    finalize_annotation_sets(annotation_sets, options, datasets_cfg.BOX_SUPERVISION)
    report_diagnostics(item for dataset in datasets for item in dataset.diagnostics)
    return annotation_sets


def report_diagnostics(all_diagnostics: Iterable[Diagnostics]) -> None:
    """Raise `UserError` for a fatal problem, and log the notes and the other problems."""
    for diagnostics in all_diagnostics:
        diagnostics.raise_if_fatal()
        for note in diagnostics.notes:
            logger.info("%s", note)
        for problem in diagnostics.build_report():
            logger.warning("%s", problem["message"])


def finalize_annotation_sets(
    annotation_sets: list[AnnotationSet], options: ReaderOptions, keeps_boxes: bool = False
) -> None:
    """Resolve boxes, and accept a set without objects as background if another has some."""
    resolve_boxes(annotation_sets, options, keeps_boxes)
    labelled_count = sum(bool(labels.categories) for labels in annotation_sets)
    for labels in annotation_sets:
        if labelled_count > bool(labels.categories):
            del labels.diagnostics.counts[Problem.NO_OBJECTS]


def merge_annotation_sets(annotation_sets: list[AnnotationSet]) -> AnnotationSet:
    """Merge by class name. An image in several sets gets the union of their annotations."""
    if len(annotation_sets) == 1:
        return annotation_sets[0]
    category_ids: dict[str, Any] = {}
    records: dict[str, DatasetDict] = {}
    for labels in annotation_sets:
        for key, name in labels.categories.items():
            if name not in category_ids:
                used_ids = category_ids.values()
                unused_id = 1 + max((i for i in used_ids if isinstance(i, int)), default=0)
                category_ids[name] = unused_id if key in used_ids else key
        for record in labels.records:
            empty_record = record | {"image_id": len(records) + 1, "annotations": []}
            annotations = records.setdefault(record["file_name"], empty_record)["annotations"]
            existing_boxes = {(item["category_id"], *item["bbox"]) for item in annotations}
            for item in record["annotations"]:
                item["category_id"] = category_ids[labels.categories[item["category_id"]]]
                if (item["category_id"], *item["bbox"]) not in existing_boxes:
                    annotations.append(item)
    if duplicate_count := sum(len(labels.records) for labels in annotation_sets) - len(records):
        logger.warning(
            "Images in several files: %d. Their annotations are merged.", duplicate_count
        )
    categories = {key: name for name, key in category_ids.items()}
    return replace(annotation_sets[0], records=list(records.values()), categories=categories)


def _register_dataset(name: str, labels: AnnotationSet, model_cfg: CfgNode) -> None:
    """Register `labels` as `name`, after replacing its category ids by class indices."""
    class_names = model_cfg.CLASS_NAMES
    class_indices = {key: class_names.index(value) for key, value in labels.categories.items()}
    has_integer_ids = all(isinstance(record["image_id"], int) for record in labels.records)
    for index, record in enumerate(labels.records):
        if not has_integer_ids:
            record["image_id"] = index
        for annotation in record["annotations"]:
            annotation["category_id"] = class_indices[annotation["category_id"]]
    dataset = SerializedDataset(labels.records)
    DatasetCatalog.pop(name, None)
    MetadataCatalog.pop(name, None)
    DatasetCatalog.register(name, lambda: dataset)
    # Results use the file's category ids if it has an integer id for every class.
    file_ids = {value: key for key, value in labels.categories.items() if isinstance(key, int)}
    category_ids = [file_ids[class_name] for class_name in class_names if class_name in file_ids]
    if len(category_ids) != model_cfg.NUM_CLASSES:
        category_ids = model_cfg.CATEGORY_IDS
    set_class_metadata(name, class_names, category_ids)


def set_class_metadata(name: str, class_names: Sequence[str], category_ids: Sequence[int]) -> None:
    """Store the name and category id of each class index in the metadata of data set `name`."""
    MetadataCatalog.get(name).set(
        thing_classes=list(class_names),
        thing_dataset_id_to_contiguous_id={key: i for i, key in enumerate(category_ids)},
    )


def _load_registered_classes(cfg: CfgNode, training: bool) -> None:
    """Set the model's classes from the first registered data set that `cfg` names."""
    names = (*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST) if training else cfg.DATASETS.TEST
    if not names or (training and not cfg.DATASETS.TRAIN):
        raise UserError(f"No data. Give {'--data' if training else '--val-data'}.")
    for name in names:
        if name not in DatasetCatalog:
            raise UserError(f"No data set is registered as {name!r}.")
        metadata = MetadataCatalog.get(name)
        path = metadata.get("json_file") or metadata.get("source_json")
        if path and "://" not in path and not Path(path).is_file():
            raise UserError(f"{name} needs {path}. See datasets/README.md, or give --data.")
    metadata = MetadataCatalog.get(names[0])
    model_cfg = cfg.MODEL.MP_POLARMASK
    if metadata.get("thing_classes") is None:
        DatasetCatalog.get(names[0])  # Loading a COCO-format data set sets its class metadata.
    class_names = list(metadata.get("thing_classes") or map(str, range(model_cfg.NUM_CLASSES)))
    if not training and model_cfg.CLASS_NAMES not in ([], class_names):
        raise UserError(
            f"{names[0]} has other classes than the model, which knows {model_cfg.CLASS_NAMES}."
        )
    class_indices = metadata.get("thing_dataset_id_to_contiguous_id") or {
        index: index for index in range(len(class_names))
    }
    model_cfg.CLASS_NAMES = class_names
    model_cfg.NUM_CLASSES = len(class_names)
    model_cfg.CATEGORY_IDS = sorted(class_indices, key=class_indices.__getitem__)
