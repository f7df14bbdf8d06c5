"""Sliding-window inference on an image that is too large for one pass at its scale factor."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np
import torch
from detectron2.structures import Instances

from ..data.transforms import ScaleTranslateTransform
from ..errors import UserError
from ..modeling.candidate_selection import TopKLimits, validate_detection_count
from ..modeling.postprocessing import ImageSize, ModelInput, Placement
from ..progress import ProgressBar
from ..structures import LazyMasks
from .threads import run_in_thread_pool
from .tile_merging import TileDetections, merge_scales, merge_tiles
from .training_scale import TrainingScale

# Takes the network's inputs, their limits, and a mask format.
PredictFunction = Callable[[list[ModelInput], TopKLimits, str], list[dict[str, Instances]]]

SIZE_DIVISIBILITY = 32  # Tiles start and end on multiples of it, and so need no padding.
_MIN_TILE_SIZE = 128
_MAX_TILE_SIZE = 1536
_INPUTS_PER_LARGE_TILE = 5  # along its edge
_SMALL_INPUT_SIZE = 256  # Below it, every location in training was near a border.
_MIN_OVERLAP = 64
_OBJECTS_PER_OVERLAP = 1.5  # of the median size
_PYRAMID_STEP = 4  # the ratio of the scale factors of two pyramid levels
_MAX_OBJECT_SIZE_RATIO = 2  # of the objects that one level detects, to the largest trained ones
_BATCH_PIXELS = {"cpu": 200_000, "cuda": 1 << 23}
_MAX_SCALED_PIXELS = 1 << 32
_MAX_DENSE_MASK_BYTES = 1 << 29  # Larger masks are rasterized on demand.


@dataclass(frozen=True)
class Tile:
    """A rectangle in the pixels of a scaled image."""

    left: int
    top: int
    right: int
    bottom: int


@dataclass(frozen=True)
class ScaledImage:
    """An image at a scale factor. Only the tiles that are read are resampled."""

    pixels: np.ndarray  # (H, W, 3) uint8
    reverses_channels: bool  # whether the network takes the channels in reverse order
    scale_factor: float = 1.0

    @property
    def size(self) -> ImageSize:
        height, width = (max(round(edge * self.scale_factor), 1) for edge in self.pixels.shape[:2])
        return height, width

    def build_input(self, tile: Tile) -> ModelInput:
        image_size = self.pixels.shape[:2]
        corner = np.array([tile.left, tile.top])
        tile_size = [tile.right, tile.bottom] - corner
        transform = ScaleTranslateTransform(image_size[::-1], self.size[::-1], -corner, tile_size)
        image = torch.from_numpy(transform.apply_image(self.pixels)).permute(2, 0, 1)
        return {
            "image": image.flip(0) if self.reverses_channels else image,
            "placement": Placement(image_size, self.size, tile.left, tile.top),
        }

    def locate_detections(self, tile: Tile, instances: Instances) -> TileDetections:
        pixel_size = np.divide(self.pixels.shape[1::-1], self.size[::-1])
        box = np.array([tile.left, tile.top, tile.right, tile.bottom]) * np.tile(pixel_size, 2)
        return TileDetections(instances.to("cpu"), box, 1 / self.scale_factor)


@dataclass
class TileBatch:
    image: ScaledImage
    tiles: Sequence[Tile]  # of one size
    limits: TopKLimits


@dataclass
class Tiler:
    training_scale: TrainingScale
    predict: PredictFunction
    device: torch.device

    def __call__(
        self, image: ScaledImage, limits: TopKLimits, mask_format: str = "rle"
    ) -> Instances:
        """Return the image's detections, with `pred_masks` for "bitmask", else `pred_rles`."""
        height, width = image.size
        if height * width > _MAX_SCALED_PIXELS:
            raise UserError(
                f"The network would see {width} x {height} pixels, and the limit is "
                f"{_MAX_SCALED_PIXELS:,}. Give --tile a larger size, or cut the image into parts."
            )
        instances = self._predict_pyramid(image, limits)[: limits.max_detections]
        validate_detection_count(len(instances))
        if mask_format == "bitmask":
            masks = LazyMasks(instances.pred_rles, instances.image_size, self.device)
            instances.remove("pred_rles")
            is_lazy = masks.shape.numel() > _MAX_DENSE_MASK_BYTES
            instances.pred_masks = masks if is_lazy else masks.to_dense()
        return instances.to(self.device)

    def predict_tiles(
        self, batches: Sequence[TileBatch], mask_format: str
    ) -> Generator[TileDetections, None, None]:
        """Yield the detections of each tile of each batch, in order."""
        jobs = []
        for batch in batches:
            first = batch.tiles[0]
            tile_area = (first.right - first.left) * (first.bottom - first.top)
            batch_size = max(_BATCH_PIXELS.get(self.device.type, 0) // tile_area, 1)
            for start in range(0, len(batch.tiles), batch_size):
                chunk = replace(batch, tiles=batch.tiles[start : start + batch_size])
                jobs.append(partial(self._predict_batch, chunk, mask_format))
        with closing(run_in_thread_pool(jobs, self.device)) as results:
            for detections in results:
                yield from detections

    def _predict_batch(self, batch: TileBatch, mask_format: str) -> list[TileDetections]:
        inputs = list(map(batch.image.build_input, batch.tiles))
        outputs = self.predict(inputs, batch.limits, mask_format)
        return [
            batch.image.locate_detections(tile, output["instances"])
            for tile, output in zip(batch.tiles, outputs)
        ]

    def _predict_pyramid(self, image: ScaledImage, limits: TopKLimits) -> Instances:
        """Each coarser level adds the objects that are too large for the previous one."""
        max_object_size = _MAX_OBJECT_SIZE_RATIO * self.training_scale.max_object_size
        coarse_limits = replace(limits, min_size=max_object_size / _PYRAMID_STEP / 2)
        batches = [
            TileBatch(
                level, self._compute_tiles(level), limits if level is image else coarse_limits
            )
            for level in self._iterate_levels(image, max_object_size)
        ]
        tile_count = sum(len(batch.tiles) for batch in batches)
        with closing(self.predict_tiles(batches, "rle")) as results:
            progress = iter(
                ProgressBar(results, "Tiles", tile_count, unit="tile", leave=False, delay=2)
            )
            instances, *coarse_levels = [
                merge_tiles(list(islice(progress, len(batch.tiles)))) for batch in batches
            ]
        for finer, coarse in zip(batches, coarse_levels):
            instances = merge_scales(instances, coarse, max_object_size / finer.image.scale_factor)
        return instances

    def _iterate_levels(self, image: ScaledImage, max_size: float) -> Iterator[ScaledImage]:
        """Yield `image`, and smaller copies until one has at most `max_size` pixels per edge."""
        yield image
        while max(image.size) > max(max_size, SIZE_DIVISIBILITY * _PYRAMID_STEP):
            image = replace(image, scale_factor=image.scale_factor / _PYRAMID_STEP)
            yield image

    def _compute_tiles(self, image: ScaledImage) -> list[Tile]:
        """Return a grid of tiles that overlap so far that most objects are complete in one."""
        scale = self.training_scale
        overlap = min(scale.max_object_size, _OBJECTS_PER_OVERLAP * scale.median_object_size)
        overlap = max(overlap, _MIN_OVERLAP)
        # Scores depend on the input's size, so the threshold holds only at that of validation.
        # A larger input also has several attention windows, whose borders split large objects.
        size = SIZE_DIVISIBILITY * math.ceil(scale.tile_size / SIZE_DIVISIBILITY)
        if scale.has_large_images and scale.input_size >= _SMALL_INPUT_SIZE:
            # Validation is tiled too, and large tiles spend less on their overlap.
            size = _INPUTS_PER_LARGE_TILE * scale.input_size
        size = int(np.clip(size, _MIN_TILE_SIZE, _MAX_TILE_SIZE))
        overlap = min(overlap, size / 3)
        rows, columns = (_compute_intervals(length, size, overlap) for length in image.size)
        return [Tile(left, top, right, bottom) for top, bottom in rows for left, right in columns]


def _compute_intervals(length: int, max_size: int, overlap: float) -> list[tuple[int, int]]:
    """Return evenly spaced intervals of one size that cover `length` pixels."""
    unit = SIZE_DIVISIBILITY
    unit_count = math.ceil(length / unit)
    overlap_units = round(overlap / unit)
    count = max(math.ceil((unit_count - overlap_units) / (max_size // unit - overlap_units)), 1)
    size = math.ceil((unit_count + (count - 1) * overlap_units) / count)
    starts = np.linspace(0, unit_count - size, count).round().astype(int).tolist()
    return [(start * unit, min((start + size) * unit, length)) for start in starts]
