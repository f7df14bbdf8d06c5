"""Lays out and draws one caption per object, without overlaps, in time linear in their count."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, product

import cv2
import numpy as np
from PIL import Image, ImageDraw

from .fonts import load_font

Point = tuple[int, int]  # x, y
Color = tuple[int, ...]

_MIN_FONT_SIZE = 9
_MARGIN = 2  # pixels
_MAX_HIDDEN_FRACTION = 0.15  # of an object's area
_MAX_INLINE_WIDTH = 1.25  # times the longest edge of the object's box
_MAX_SPARSE_COUNT = 15  # objects, above which an image is crowded
_MAX_CROWD_TAG_WIDTH = 2  # times that edge. A wider tag could belong to any neighbor.
# Offsets from the anchor, in text heights, nearest first.
_SEARCH_OFFSETS = sorted(product(range(-12, 13), repeat=2), key=lambda offset: math.hypot(*offset))
# The offsets to try for all objects of an image together, which bounds the time for dense images.
_SEARCH_BUDGET = 100_000
_MIN_SEARCH_COUNT = 25
# Bits of the occupancy map:
_SMALL_OBJECT = 1
_CAPTION = 2


@dataclass
class CaptionTarget:
    texts: Sequence[str]  # alternatives, from the full caption to the shortest
    identifier: str  # shown where none of them fits; may be empty
    box: Sequence[int]  # XYXY
    contours: Sequence[np.ndarray]  # as from `cv2.findContours`
    area: int
    anchor: Point  # inside the mask
    color: Color

    @property
    def longest_edge(self) -> int:
        return max(self.box[2] - self.box[0], self.box[3] - self.box[1])


@dataclass
class Caption:
    text: str
    left: int
    top: int
    alpha: np.ndarray  # (h, w) uint8: the rendered text
    is_tag: bool = False  # on a filled rectangle beside the object, not outlined on top of it

    @property
    def window(self) -> tuple[slice, slice]:
        height, width = self.alpha.shape
        return slice(self.top, self.top + height), slice(self.left, self.left + width)


def find_anchor(mask: np.ndarray, left: int, top: int) -> Point:
    """Return the point farthest from the boundary of a uint8 `mask` at offset `left`, `top`."""
    padded = cv2.copyMakeBorder(mask, 1, 1, 1, 1, cv2.BORDER_CONSTANT)
    x, y = cv2.minMaxLoc(cv2.distanceTransform(padded, cv2.DIST_L2, 3))[3]
    return left + x - 1, top + y - 1


def draw_captions(image: np.ndarray, targets: Sequence[CaptionTarget], font_size: int) -> None:
    """Draw on an `(H, W, 3)` uint8 image in place. Earlier `targets` have priority."""
    captions = compute_caption_layout(targets, image.shape[:2], font_size)
    pairs = [(target, caption) for target, caption in zip(targets, captions) if caption]
    for target, caption in pairs:
        _draw_leader_line(image, target, caption)
    for target, caption in pairs:
        region = image[caption.window]
        alpha = np.ascontiguousarray(caption.alpha[: region.shape[0], : region.shape[1]])
        opacity = alpha[..., None] / np.float32(255)
        if caption.is_tag:
            region[:] = (1 - opacity) * target.color
        else:
            outline = cv2.dilate(alpha, np.ones((3, 3), np.uint8))[..., None] / np.float32(255)
            text_color = _compute_text_color(target)
            region[:] = region * ((1 - outline) * (1 - opacity)) + opacity * text_color


def compute_caption_layout(
    targets: Sequence[CaptionTarget], image_size: Sequence[int], font_size: int
) -> list[Caption | None]:
    """Reserve space for every target's identifier, then replace those by longer texts in order.

    Returns:
        A caption per target; None if no text fits and no position near its anchor is free.
    """
    layout = _Layout(targets, image_size, font_size)
    captions = [layout.allocate_caption(layout.generate_identifiers(target)) for target in targets]
    for index, (target, identifier) in enumerate(zip(targets, captions)):
        if identifier:
            layout.occupancy[identifier.window] &= _SMALL_OBJECT
        candidates = chain(
            layout.generate_tags(target),
            layout.generate_inline_texts(target),
            [identifier] if identifier else [],
        )
        captions[index] = layout.allocate_caption(candidates)
    return captions


class _Layout:
    def __init__(
        self, targets: Sequence[CaptionTarget], image_size: Sequence[int], font_size: int
    ) -> None:
        self.tag_font_size = font_size
        self.inline_font_size = max(_MIN_FONT_SIZE, font_size * 3 // 4)
        self.is_crowded = len(targets) > _MAX_SPARSE_COUNT
        search_count = max(_SEARCH_BUDGET // len(targets), _MIN_SEARCH_COUNT)
        self.search_offsets = _SEARCH_OFFSETS[:search_count]
        self.occupancy = np.zeros(image_size, np.uint8)
        tag_area = _render_text(targets[0].texts[0], font_size).size
        for target in targets:
            if _MAX_HIDDEN_FRACTION * target.area < tag_area:
                cv2.fillPoly(self.occupancy, target.contours, (_SMALL_OBJECT,))

    def allocate_caption(self, candidates: Iterator[Caption]) -> Caption | None:
        """Reserve the first candidate that overlaps no caption and, if a tag, no small object."""
        for caption in candidates:
            region = self.occupancy[caption.window]
            if region.max() >= _CAPTION:
                continue
            if not caption.is_tag or np.count_nonzero(region) <= _MAX_HIDDEN_FRACTION * region.size:
                region |= _CAPTION
                return caption
        return None

    def generate_identifiers(self, target: CaptionTarget) -> Iterator[Caption]:
        if target.identifier:
            alpha = _render_text(target.identifier, self.inline_font_size)
            step = alpha.shape[0]
            x, y = target.anchor
            for column, row in self.search_offsets:
                yield self._create_centered_caption(
                    target.identifier, alpha, x + column * step, y + row * step
                )

    def generate_tags(self, target: CaptionTarget) -> Iterator[Caption]:
        """Yield the full text, touching the mask's top or bottom."""
        text = target.texts[0]
        max_width = _MAX_CROWD_TAG_WIDTH * target.longest_edge if self.is_crowded else math.inf
        if (alpha := _render_if_narrower(text, self.tag_font_size, max_width)) is None:
            return
        height, width = alpha.shape
        points = np.concatenate(target.contours)[:, 0]
        for y, y_offset in [(points[:, 1].min(), -height), (points[:, 1].max(), 1)]:
            x = int(points[points[:, 1] == y, 0].mean())
            for left in (x - width // 2, x - 2, x + 2 - width):
                yield self._clip_caption(Caption(text, left, int(y) + y_offset, alpha, is_tag=True))

    def generate_inline_texts(self, target: CaptionTarget) -> Iterator[Caption]:
        max_width = _MAX_INLINE_WIDTH * target.longest_edge
        for text in target.texts:
            if (alpha := _render_if_narrower(text, self.inline_font_size, max_width)) is not None:
                yield self._create_centered_caption(text, alpha, *target.anchor)

    def _create_centered_caption(self, text: str, alpha: np.ndarray, x: int, y: int) -> Caption:
        height, width = alpha.shape
        return self._clip_caption(Caption(text, x - width // 2, y - height // 2, alpha))

    def _clip_caption(self, caption: Caption) -> Caption:
        """Move `caption` into the image."""
        caption.top = max(min(caption.top, self.occupancy.shape[0] - caption.alpha.shape[0]), 0)
        caption.left = max(min(caption.left, self.occupancy.shape[1] - caption.alpha.shape[1]), 0)
        return caption


def _draw_leader_line(image: np.ndarray, target: CaptionTarget, caption: Caption) -> None:
    """Join an identifier that was moved off its anchor to that anchor."""
    rows, columns = caption.window
    x, y = target.anchor
    start = min(max(x, columns.start), columns.stop - 1), min(max(y, rows.start), rows.stop - 1)
    if not caption.is_tag and start != target.anchor:
        cv2.line(image, start, target.anchor, _compute_text_color(target))


def _compute_text_color(target: CaptionTarget) -> Color:
    """Blend the target's color with two parts of white."""
    return tuple((value + 2 * 255) // 3 for value in target.color)


def _render_if_narrower(text: str, font_size: int, max_width: float) -> np.ndarray | None:
    # Rendering is the slow step, and text is hardly ever narrower than this estimate.
    if len(text) * font_size / 3 > max_width:
        return None
    alpha = _render_text(text, font_size)
    return alpha if alpha.shape[1] <= max_width else None


@lru_cache(4096)
def _render_text(text: str, font_size: int) -> np.ndarray:
    """Return the `(h, w)` uint8 coverage of `text`, with `_MARGIN` pixels left and right."""
    height = font_size * 5 // 4
    if len(text) > 1 and text.removeprefix("#").isdecimal():  # Unique per object: reuse the glyphs.
        glyphs = [_render_text(character, font_size)[:, _MARGIN:-_MARGIN] for character in text]
        margin = np.zeros((height, _MARGIN), np.uint8)
        return np.hstack([margin, *glyphs, margin])
    text, font = load_font(text, font_size)
    image = Image.new("L", (round(font.getlength(text)) + 2 * _MARGIN, height))
    ImageDraw.Draw(image).text((_MARGIN, height * 4 // 5), text, 255, font, "ls")
    return np.asarray(image)
