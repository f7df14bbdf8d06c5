"""Reads mask files as one integer a pixel, whatever their type, palette or channels."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from ...errors import UserError
from ..image_io import read_stored_values
from .class_lists import COLOR_FLAG
from .mask_runs import MaskSummary, find_transitions

LOSSLESS_SUFFIXES = (".png", ".tif", ".tiff", ".btf", ".bmp", ".gif", ".pgm", ".pbm", ".ppm")
_OPAQUE_BLACK = COLOR_FLAG  # differs from 0, which transparent pixels get
_MAX_UNCHECKED_RUN_COUNT = 10_000


def summarize_mask_files(paths: Sequence[Path]) -> dict[Path, MaskSummary]:
    """Read each file once. Palette indices are the values, unless the palettes are reordered."""
    if lossy := next((p for p in paths if p.suffix.lower() not in LOSSLESS_SUFFIXES), None):
        raise UserError(f"{lossy} is a mask in a format that may change values. Use PNG or TIFF.")
    pool = ThreadPoolExecutor(4)
    try:
        results = dict(zip(paths, pool.map(_summarize_mask_file, paths)))
    finally:
        pool.shutdown(cancel_futures=True)
    is_reordered = _has_reordered_palettes(list(results.values()))
    return {
        path: summary.replace_values(colors) if is_reordered and colors is not None else summary
        for path, (summary, colors) in results.items()
    }


def _has_reordered_palettes(results: Sequence[tuple[MaskSummary, np.ndarray | None]]) -> bool:
    """Whether colours, not indices, identify values, as PNG optimizers and GIF writers leave them.

    They do if each file's colours are distinct, and one colour has different indices in two files.
    """
    pairs: set[tuple[int, int]] = set()
    for summary, colors in results:
        file_colors = (summary.values if colors is None else colors).tolist()
        if len(set(file_colors)) < len(file_colors):
            return False
        pairs.update(zip(file_colors, summary.values.tolist()))
    return len({color for color, _ in pairs}) < len(pairs)


def _summarize_mask_file(path: Path) -> tuple[MaskSummary, np.ndarray | None]:
    """Return the summary and, for a palette image, the colour of each of its values."""
    stored, header = read_stored_values(path)
    if header.page_count > 1:
        raise UserError(f"The mask {path} has several pages. Save each as a separate file.")
    mask = _pack_channels(_convert_to_integers(stored.values, path), path)
    if stored.alpha is not None and stored.palette is None:
        mask = _apply_alpha(mask, stored.alpha)
    summary = MaskSummary.from_array(mask)
    if len(summary.run_starts) > max(mask.size / 2, _MAX_UNCHECKED_RUN_COUNT):
        raise UserError(
            f"{path} is named as a mask, but most of its pixels differ from their neighbours, as "
            "in a photograph. Move it out of the masks' directory, or rename it."
        )
    if stored.palette is None or stored.is_measurement or summary.values[-1] >= len(stored.palette):
        return summary, None
    return summary, _pack_channels(stored.palette[summary.values], path)


def _convert_to_integers(pixels: np.ndarray, path: Path) -> np.ndarray:
    if pixels.dtype.kind != "f":
        return pixels.view(np.uint8) if pixels.dtype == bool else pixels
    if np.isfinite(pixels).all() and (pixels == pixels.round()).all():
        return pixels.astype(np.int64)
    if ((pixels >= 0) & (pixels <= 1)).all():
        return (pixels.astype(np.float32) * 65535).round().astype(np.uint16)
    raise UserError(
        f"The mask {path} has values that are neither integers nor between 0 and 1. "
        "Save an integer for each object."
    )


def _pack_channels(pixels: np.ndarray, path: Path) -> np.ndarray:
    """Reduce the last axis, as `class_lists.pack_color` does for one colour."""
    if pixels.shape[-1] == 1 or (is_grey := (pixels == pixels[..., :1]).all(-1)).all():
        return pixels[..., 0]
    if pixels.shape[-1] != 3 or pixels.min() < 0 or pixels.max() > 65535:
        raise UserError(
            f"The mask {path} has {pixels.shape[-1]} channels of {pixels.dtype}, which are not "
            "RGB. Save the channel with the instance ids as a separate file."
        )
    packed = pixels[..., 0].astype(np.int64) << 32 | COLOR_FLAG
    packed |= pixels[..., 1].astype(np.int64) << 16 | pixels[..., 2].astype(np.int64)
    return np.where(is_grey, pixels[..., 0].astype(np.int64), packed)


def _apply_alpha(mask: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Set pixels under half the largest alpha to 0, unless the alpha channel holds the ids."""
    max_alpha = alpha.max()
    if alpha.min() == max_alpha:
        return mask if max_alpha or np.ptp(mask) else np.zeros_like(mask)
    is_partial = (alpha > 0) & (alpha < max_alpha)
    has_solid_levels = is_partial.any() and find_transitions(alpha)[is_partial].mean() < 0.25
    if has_solid_levels and not np.ptp(mask[alpha > 0]):
        return alpha
    is_visible = alpha > (0 if has_solid_levels else max_alpha / 2)
    return np.where(is_visible, np.where(mask == 0, _OPAQUE_BLACK, mask.astype(np.int64)), 0)
