"""Dataset dicts, serialized so that loader workers share their memory."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, DatasetFromList, get_detection_dataset_dicts
from detectron2.structures import BoxMode

from ..config import TRAIN_DATASET_NAME

# One image and its annotations, in Detectron2's standard dataset format.
DatasetDict = dict[str, Any]


class SerializedDataset(DatasetFromList):
    """Pickled dataset dicts. Each access returns a new copy.

    Attributes:
        image_sizes: `(N, 2)`, each image's height and width, or 0 where a record has none. Samplers
            read it instead of unpickling the records.
    """

    def __init__(self, records: Sequence[DatasetDict]) -> None:
        # Detectron2 cannot serialize an empty list.
        super().__init__(records, copy=False, serialize=len(records) > 0)
        sizes = [(record.get("height") or 0, record.get("width") or 0) for record in records]
        self.image_sizes = np.array(sizes).reshape(-1, 2)

    def __iter__(self) -> Iterator[DatasetDict]:
        return map(self.__getitem__, range(len(self)))


def load_training_records(cfg: CfgNode) -> SerializedDataset:
    """Return the dataset dicts of all datasets in DATASETS.TRAIN."""
    if tuple(cfg.DATASETS.TRAIN) == (TRAIN_DATASET_NAME,):
        return DatasetCatalog.get(TRAIN_DATASET_NAME)
    filter_empty = cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS
    return SerializedDataset(get_detection_dataset_dicts(cfg.DATASETS.TRAIN, filter_empty))


def list_box_sizes(record: DatasetDict) -> list[list[float]]:
    """Return the width and height of each object's box in pixels, without crowd regions."""
    return [
        BoxMode.convert(list(item["bbox"]), BoxMode(item["bbox_mode"]), BoxMode.XYWH_ABS)[2:]
        for item in record.get("annotations", [])
        if not item.get("iscrowd")
    ]
