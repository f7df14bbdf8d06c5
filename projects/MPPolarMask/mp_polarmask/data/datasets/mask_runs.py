"""A mask image as runs of equal values, from which regions are built without reading it again."""

from dataclasses import dataclass

import numpy as np

from .geometry import encode_runs
from .parsed import Rle


@dataclass(frozen=True)
class Region:
    value: int
    runs: np.ndarray  # (R, 2): start and end indices in column-major order, sorted


@dataclass(frozen=True)
class MaskSummary:
    """Runs in column-major order, each within one column, and statistics of the V values."""

    height: int
    width: int
    run_starts: np.ndarray  # (R,)
    run_value_indices: np.ndarray  # (R,), into `values`
    values: np.ndarray  # (V,), sorted
    areas: np.ndarray  # (V,)
    border_areas: np.ndarray  # (V,): pixels on the image border
    transition_areas: np.ndarray  # (V,): see `find_transitions`

    @classmethod
    def from_array(cls, mask: np.ndarray) -> "MaskSummary":
        """Summarize an integer array of shape (H, W)."""
        height, width = mask.shape
        flat = mask.ravel("F")
        is_start = np.r_[True, flat[1:] != flat[:-1]]
        is_start[::height] = True
        starts = np.flatnonzero(is_start)
        values, indices = np.unique(flat[starts], return_inverse=True)
        areas = np.bincount(indices, np.diff(starts, append=flat.size)).astype(np.int64)
        border = np.r_[mask[0], mask[-1], mask[1:-1, 0], mask[1:-1, -1]]
        border_areas, transition_areas = (
            np.bincount(np.searchsorted(values, pixels), minlength=len(values))
            for pixels in (border, mask[find_transitions(mask)])
        )
        return cls(
            height,
            width,
            starts.astype(np.uint32),
            indices.astype(np.min_scalar_type(len(values))),
            values.astype(np.int64),
            areas,
            border_areas,
            transition_areas,
        )

    def decode_indices(self) -> np.ndarray:
        """Return each pixel's index into `values`, flattened in column-major order."""
        lengths = np.diff(self.run_starts, append=self.height * self.width)
        return np.repeat(self.run_value_indices, lengths)

    def replace_values(self, new_values: np.ndarray) -> "MaskSummary":
        """Return the summary of the mask in which `values[i]` has become `new_values[i]`."""
        flat = new_values[self.decode_indices()]
        return self.from_array(flat.reshape(self.height, self.width, order="F"))

    def build_regions(self, is_selected: np.ndarray, *, connected: bool) -> list[Region]:
        """Return a region for each selected value, or for each of its 8-connected components.

        Args:
            is_selected: Booleans of shape (V,).
            connected: Whether to split values into components.
        """
        runs, indices = self._select_runs(is_selected)
        order = np.argsort(indices, kind="stable")
        runs, indices = runs[order], indices[order]
        labels = self._label_components(runs, indices) if connected else indices
        order = np.argsort(labels, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1) if len(runs) else []
        return [Region(int(self.values[indices[group[0]]]), runs[group]) for group in groups]

    def encode_union(self, is_selected: np.ndarray) -> Rle:
        """Return the mask of all pixels whose value is selected."""
        return encode_runs(self._select_runs(is_selected)[0], self.height, self.width)

    def encode_region(self, region: Region) -> Rle:
        return encode_runs(region.runs, self.height, self.width)

    def _select_runs(self, is_selected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        bounds = np.append(self.run_starts.astype(np.int64), self.height * self.width)
        kept = np.flatnonzero(is_selected[self.run_value_indices])
        return np.c_[bounds[kept], bounds[kept + 1]], self.run_value_indices[kept].astype(np.int64)

    def _label_components(self, runs: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Return the first run of each run's component. `runs` are sorted by value, then start."""
        # Padding between columns and between values lets one search find all adjacent runs.
        stride = self.height + 2
        offsets = 2 * (runs[:, 0] // self.height) + indices * stride * (self.width + 1)
        starts, ends = (runs + offsets[:, None]).T
        first = np.searchsorted(ends, starts + stride, "left")
        counts = np.searchsorted(starts, ends + stride, "right") - first
        left = np.repeat(np.arange(len(runs)), counts)
        right = np.arange(len(left)) + np.repeat(first - np.cumsum(counts) + counts, counts)
        roots = np.arange(len(runs))
        while len(left):  # Union-find over all edges at once.
            np.minimum.at(roots, np.maximum(left, right), np.minimum(left, right))
            while (roots != (next_roots := roots[roots])).any():
                roots = next_roots
            is_unmerged = roots[left] != roots[right]
            left, right = roots[left[is_unmerged]], roots[right[is_unmerged]]
        return roots


def count_parts(summary: MaskSummary, is_selected: np.ndarray) -> list[int]:
    """Count each selected value's components that have at least 5% of its largest one's area."""
    areas: dict[int, list[int]] = {}
    for region in summary.build_regions(is_selected, connected=True):
        areas.setdefault(region.value, []).append(int(np.diff(region.runs).sum()))
    return [int((np.array(parts) >= 0.05 * max(parts)).sum()) for parts in areas.values()]


def find_transitions(mask: np.ndarray) -> np.ndarray:
    """Mark the pixels in the middle of three different values, along a row or a column.

    Anti-aliasing, blur and interpolation produce such pixels. Exact masks have almost none.
    """
    is_transition = np.zeros(mask.shape, bool)
    for pixels, output in ((mask, is_transition), (mask.T, is_transition.T)):
        differs = pixels[1:] != pixels[:-1]
        output[1:-1] |= differs[1:] & differs[:-1] & (pixels[2:] != pixels[:-2])
    return is_transition
