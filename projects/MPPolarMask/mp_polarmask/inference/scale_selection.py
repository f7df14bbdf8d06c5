"""Selects, for each image, between a resized pass and tiles at the training scale factor."""

import logging
from dataclasses import dataclass, field, replace
from statistics import median

from detectron2.structures import Instances

from ..errors import UserError
from ..modeling.postprocessing import ImageSize
from .scale_probe import is_crowd, probe_field_of_view
from .tiling import ScaledImage, Tiler

TileOption = str | int  # "auto", "off", or the edge of a tile in image pixels
_MIN_TILE_SIZE = 16

logger = logging.getLogger(__name__)


def parse_tile_option(tile: TileOption) -> TileOption:
    if tile in ("auto", "off"):
        return tile
    if not str(tile).isdecimal() or int(tile) < _MIN_TILE_SIZE:
        raise UserError(f"tile takes auto, off, or {_MIN_TILE_SIZE} pixels or more, not {tile!r}.")
    return int(tile)


@dataclass(frozen=True)
class ScaleDecision:
    scale_factor: float | None = None  # of the tiles. None: a single pass.
    is_provisional: bool = False  # The probe detected no object.
    needs_review: bool = False  # `review_scale` must see the detections of the single pass.


@dataclass
class ScaleSelector:
    tiler: Tiler
    tile: TileOption = "auto"
    _logged_decisions: set[bool] = field(default_factory=set)

    def select_scale(
        self, image: ScaledImage, name: str = "", object_sizes: list[float] | None = None
    ) -> ScaleDecision:
        """Apply the rule in docs/large-images.md.

        Args:
            image: at any scale factor.
            name: of the image, for the log.
            object_sizes: the longest edge of each annotation's box, in image pixels. They replace
                the probe, so that the decision does not depend on the weights.
        """
        scale = self.tiler.training_scale
        image_size = image.pixels.shape[:2]
        if isinstance(self.tile, int):
            return ScaleDecision(scale.tile_size / self.tile)
        if self.tile == "off":
            return ScaleDecision()
        if not scale.is_ambiguous(image_size):
            is_tiled = scale.is_too_large_for_one_pass(image_size)
            return ScaleDecision(scale.scale_factor if is_tiled else None)
        if max(image_size) <= scale.max_unprobed_size:
            if object_sizes is None:
                return ScaleDecision(needs_review=True)
            is_field = scale.is_field_of_objects(object_sizes)
            return ScaleDecision(scale.scale_factor if is_field else None)

        image = replace(image, scale_factor=scale.scale_factor)
        if object_sizes is None:
            outcome = probe_field_of_view(self.tiler, image)
        elif object_sizes:
            is_trained_size = median(object_sizes) * scale.scale_factor <= scale.max_object_size
            has_enough_objects = not scale.has_close_ups or is_crowd(
                image, scale, len(object_sizes)
            )
            outcome = is_trained_size and has_enough_objects
        else:
            outcome = None
        is_field = not scale.has_close_ups if outcome is None else outcome
        if object_sizes is None:
            self._log_decision(is_field, name, image_size, logging.WARNING)
        # A single pass of a model that was trained on crops keeps the training scale factor.
        resize_factor = scale.compute_resize_factor(image_size) if scale.is_cropped else None
        return ScaleDecision(scale.scale_factor if is_field else resize_factor, outcome is None)

    def review_scale(self, instances: Instances, name: str = "") -> ScaleDecision:
        """Complete a decision that `needs_review`, from the detections in the resized image."""
        scale = self.tiler.training_scale
        boxes = instances.pred_boxes.tensor[instances.scores >= scale.score_threshold]
        is_field = scale.is_field_of_objects((boxes[:, 2:] - boxes[:, :2]).amax(1).tolist())
        level = logging.WARNING if is_field else logging.INFO
        self._log_decision(is_field, name, instances.image_size, level)
        return ScaleDecision(scale.scale_factor if is_field else None, needs_review=not len(boxes))

    def _log_decision(self, is_field: bool, name: str, image_size: ImageSize, level: int) -> None:
        """Log each of the two decisions the first time that it is made."""
        if is_field in self._logged_decisions:
            return
        self._logged_decisions.add(is_field)
        scale = self.tiler.training_scale
        if is_field:
            action = "is tiled at the training magnification, as a larger field of view"
            alternative = "resize such images"
            tile_size = round(scale.tile_size / scale.compute_resize_factor(image_size))
            option = tile_size if scale.is_cropped else "off"
        else:
            action = "is resized, as a higher resolution of the same field of view"
            alternative = "tile such images"
            option = round(scale.tile_size / scale.scale_factor)
        height, width = image_size
        logger.log(
            level,
            f"{name or 'An image'} ({width} x {height} pixels) is larger than the training images, "
            f"and {action}. To {alternative}, use --tile {option}.",
        )
