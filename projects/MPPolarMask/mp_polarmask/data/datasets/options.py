"""The options that tell the readers how to interpret ambiguous labels."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from detectron2.config import CfgNode

from ...config import get_option

SHAPE_MODES = ("auto", "as-drawn", "connected")
BOX_MODES = ("auto", "segment", "ignore")
UNPAIRED_MODES = ("auto", "background", "skip")
# The fields that have a command line flag. Each has a DATASETS key of its upper-case name.
FLAG_FIELDS = ("shapes", "unpaired", "mask_values", "class_attribute", "boxes")
# The fields that describe one data set, and that are reset when a run is given another.
DATA_FIELDS = (*FLAG_FIELDS, "legacy_reading")


@dataclass(frozen=True)
class ReaderOptions:
    image_directory: Path | None = None  # if the images are not among the labels
    shapes: str = "auto"
    unpaired: str = "auto"
    mask_values: str = ""
    class_attribute: str = ""
    boxes: str = "auto"
    crowd_masks: str = "auto"
    legacy_reading: bool = False  # see the module `legacy`
    require_images: bool = True  # If False, a single COCO file is read without its images.
    keeps_entries: bool = False  # see `validation.validate_document`

    def __post_init__(self) -> None:
        get_option("--shapes", self.shapes, dict.fromkeys(SHAPE_MODES))
        get_option("--unpaired", self.unpaired, dict.fromkeys(UNPAIRED_MODES))
        get_option("--boxes", self.boxes, dict.fromkeys(BOX_MODES))
        crowd_modes = dict.fromkeys(["auto", "objects", "crowds"])
        get_option("DATASETS.CROWD_MASKS", self.crowd_masks, crowd_modes)

    @classmethod
    def from_config(
        cls, datasets_cfg: CfgNode, image_directory: str | PathLike[str] | None
    ) -> "ReaderOptions":
        values = {name: datasets_cfg[name.upper()] for name in (*DATA_FIELDS, "crowd_masks")}
        return cls(Path(image_directory) if image_directory else None, **values)
