"""The food subset of COCO 2017."""

from functools import partial

from detectron2.data import DatasetCatalog, MetadataCatalog

from .catalog import set_class_metadata
from .dataset_dicts import DatasetDict

FOOD_CATEGORY_IDS = range(52, 62)


def register_coco_food() -> None:
    """Register `coco_2017_food_{train,val}`: the images with food, and only its annotations."""
    for split in ("train", "val"):
        source_name = f"coco_2017_{split}"
        name = f"coco_2017_food_{split}"
        metadata = MetadataCatalog.get(source_name)
        class_ids = [metadata.thing_dataset_id_to_contiguous_id[key] for key in FOOD_CATEGORY_IDS]
        DatasetCatalog.register(name, partial(_load_class_subset, source_name, class_ids))
        set_class_metadata(
            name, [metadata.thing_classes[index] for index in class_ids], FOOD_CATEGORY_IDS
        )
        MetadataCatalog.get(name).source_json = metadata.json_file


def _load_class_subset(source_name: str, class_ids: list[int]) -> list[DatasetDict]:
    """Keep the annotations of `class_ids`, renumbered from 0, and the images that have any."""
    records = DatasetCatalog.get(source_name)
    for record in records:
        record["annotations"] = [
            annotation | {"category_id": class_ids.index(annotation["category_id"])}
            for annotation in record["annotations"]
            if annotation["category_id"] in class_ids
        ]
    return [record for record in records if record["annotations"]]
