"""Reads TIFF with tifffile, and maps a file's axes to pages and channels."""

import math
import operator
import struct
from bisect import bisect_right
from itertools import accumulate
from typing import Any

import cv2
import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from .image_types import (
    MAX_PIXELS,
    MAX_TRAILING_CHANNELS,
    ImageHeader,
    StoredImage,
    check_pixel_count,
)

# tifffile's axis codes: channel, sample and wavelength.
_CHANNEL_AXES = "CSE"
_UNNAMED_AXIS = "Q"
_MAX_PAGE_VALUES = 4 * MAX_PIXELS
_PREVIEW_SERIES = ("Thumbnail", "Label", "Macro", "Overview")  # of slide scanners
_JPEG_COMPRESSIONS = (COMPRESSION.JPEG, COMPRESSION.OJPEG)  # tifffile converts these to RGB
_LAB_PHOTOMETRICS = (PHOTOMETRIC.CIELAB, PHOTOMETRIC.ICCLAB, PHOTOMETRIC.ITULAB)


class TiffDecoder:
    """A page is one index along all axes other than height, width and channels, in any series."""

    def __init__(self, path: str) -> None:
        # Each file of a multi-file OME data set is a separate input.
        self._file = tifffile.TiffFile(path, _multifile=False)
        try:
            self._stacks = [_Stack(series) for series in _list_series(self._file)]
            self._starts = [0, *accumulate(stack.page_count for stack in self._stacks)]
            first = self._stacks[0]
            self.header = ImageHeader(
                first.width,
                first.height,
                int(first.keyframe.tags.valueof("Orientation", 1)),
                self._starts[-1],
                has_unnamed_axis=_UNNAMED_AXIS in first.axes,
            )
        except BaseException:
            self._file.close()
            raise

    def read_page(self, page_index: int, min_size: int = 0) -> StoredImage:
        stack_index = bisect_right(self._starts, page_index) - 1
        stack = self._stacks[stack_index]
        values = stack.read_page(page_index - self._starts[stack_index])
        return _build_stored_image(values, stack.keyframe, self._file)

    def close(self) -> None:
        self._file.close()


class _Stack:
    """One tifffile series: an array in C order, stored as equal chunks, one per TIFF directory."""

    def __init__(self, series: Any) -> None:
        self._series = series
        self.keyframe = series.keyframe
        self.shape: tuple[int, ...] = series.shape
        self.axes = _resolve_axes(series.axes, self.shape)
        self.height = self.shape[self.axes.index("Y")]
        self.width = self.shape[self.axes.index("X")]
        self._page_axes = [
            index for index, axis in enumerate(self.axes) if axis not in f"YX{_CHANNEL_AXES}"
        ]
        self._page_shape = [self.shape[index] for index in self._page_axes]
        self.page_count = math.prod(self._page_shape)
        # The leading axes select chunks. The others span complete chunks, and include Y and X.
        self._leading_count = min(self.axes.index("Y"), self.axes.index("X"))
        while math.prod(self.shape[self._leading_count :]) % self.keyframe.size:
            if not self._leading_count:
                raise ValueError(f"its pages do not match its declared shape {self.shape}")
            self._leading_count -= 1

    def read_page(self, page_index: int) -> np.ndarray:
        """Return `[H, W, C]` values. Only the chunks of this page are decoded."""
        check_pixel_count(self.width, self.height)
        channel_count = math.prod(self.shape) // (self.page_count * self.height * self.width)
        if self.width * self.height * channel_count > _MAX_PAGE_VALUES:
            raise ValueError(
                f"{channel_count} channels of {self.width} x {self.height} pixels are over the "
                f"limit of {_MAX_PAGE_VALUES:,} values"
            )
        selection: list[Any] = [slice(None)] * len(self.shape)
        for axis_index, index in zip(
            self._page_axes, np.unravel_index(page_index, self._page_shape)
        ):
            selection[axis_index] = index
        leading_shape = self.shape[: self._leading_count]
        block_shape = self.shape[self._leading_count :]
        chunks_per_block = math.prod(block_shape) // self.keyframe.size
        block_indices = np.zeros((), np.int64)
        for length, selected in zip(leading_shape, selection):
            indices = np.arange(length) if isinstance(selected, slice) else selected
            block_indices = np.add.outer(block_indices * length, indices)
        chunk_indices = np.add.outer(block_indices * chunks_per_block, np.arange(chunks_per_block))
        chunks = [self._read_chunk(index) for index in chunk_indices.ravel().tolist()]
        array = chunks[0] if len(chunks) == 1 else np.stack(chunks)
        array = array.reshape(*block_indices.shape, *block_shape)
        array = array[(..., *selection[self._leading_count :])]
        axes = [axis for index, axis in enumerate(self.axes) if index not in self._page_axes]
        array = np.moveaxis(array, (axes.index("Y"), axes.index("X")), (0, 1))
        return array.reshape(self.height, self.width, channel_count)

    def _read_chunk(self, chunk_index: int) -> np.ndarray:
        series = self._series
        if series.is_truncated:  # One directory for all chunks, as ImageJ stores large stacks.
            series.parent.filehandle.seek(series.dataoffset + chunk_index * self.keyframe.nbytes)
            dtype = series.parent.byteorder + series.dtype.char
            return series.parent.filehandle.read_array(dtype, self.keyframe.size)
        chunk = series[chunk_index]
        if chunk is None:
            raise ValueError(f"plane {chunk_index} of its axes {self.axes} is missing")
        data_end = max(map(operator.add, chunk.dataoffsets, chunk.databytecounts), default=0)
        if data_end > series.parent.filehandle.size:  # tifffile would pad a tile with zeros.
            raise ValueError(f"it is truncated within plane {chunk_index}")
        return chunk.asarray(maxworkers=1)


def _list_series(file: Any) -> list[Any]:
    """Return the full-resolution series in file order. Raise if the file is truncated."""
    directory_count = len(file.pages)
    if not directory_count:
        raise ValueError("it is truncated or corrupt: it has no pages")
    # tifffile only logs a directory chain that ends early.
    file.filehandle.seek(file.pages.next_page_offset)
    offset_bytes = file.filehandle.read(file.tiff.offsetsize)
    next_offset = struct.unpack(file.tiff.offsetformat, offset_bytes)[0]
    is_single_directory_stack = directory_count == 1 and file.series[0].is_truncated
    if next_offset and not is_single_directory_stack:
        raise ValueError(f"it is truncated or corrupt after page {directory_count}")
    all_series = file.series
    if all_series[0].kind in ("generic", "uniform"):
        declared_count = (file.imagej_metadata or {}).get("images", 1)
        # A page that another program extracted from a stack keeps the stack's metadata.
        is_extracted = directory_count == 1 and file.filehandle.size < 2 * file.pages[0].nbytes
        if declared_count > directory_count and not is_extracted:
            raise ValueError(
                f"it is truncated: its ImageJ metadata declares {declared_count} images"
            )
        # tifffile would group these by size, and take a smaller page for a pyramid level.
        all_series = [tifffile.TiffPageSeries([page.aspage()]) for page in file.pages]
    full_series = [
        series
        for series in all_series
        if not (series.keyframe.is_reduced or series.keyframe.is_mask)
        and series.name not in _PREVIEW_SERIES
    ]
    return full_series or all_series[:1]


def _resolve_axes(axes: str, shape: tuple[int, ...]) -> str:
    """Name the axes of an `[..., H, W, C]` array that was stored as H pages of W x C pixels."""
    is_unnamed = axes.endswith(f"{_UNNAMED_AXIS}YX")
    if is_unnamed and shape[-1] <= MAX_TRAILING_CHANNELS and shape[-1] < min(shape[-3:-1]):
        return f"{axes[:-3]}YXC"
    if "Y" not in axes or "X" not in axes:
        raise ValueError(f"its axes {axes} of shape {shape} do not include Y and X")
    return axes


def _build_stored_image(values: np.ndarray, keyframe: Any, file: Any) -> StoredImage:
    photometric = keyframe.photometric
    if photometric in _LAB_PHOTOMETRICS or values.dtype.kind == "c":
        raise ValueError("it has Lab or complex pixels. Save it as RGB or grayscale")
    alpha = None
    alpha_kinds = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
    has_alpha = keyframe.extrasamples and keyframe.extrasamples[-1] in alpha_kinds
    if has_alpha and values.shape[2] == keyframe.samplesperpixel:
        alpha = values[..., -1]
        values = values[..., :-1]
    if photometric == PHOTOMETRIC.SEPARATED and values.shape[2] == 4 and values.dtype.kind == "u":
        white_level = np.iinfo(values.dtype).max
        transmission = 1 - values.astype(np.float32) / white_level
        rgb = white_level * transmission[..., :3] * transmission[..., 3:]
        values = np.rint(rgb).astype(values.dtype)
    elif photometric == PHOTOMETRIC.YCBCR and keyframe.compression not in _JPEG_COMPRESSIONS:
        values = cv2.cvtColor(np.ascontiguousarray(values[..., [0, 2, 1]]), cv2.COLOR_YCrCb2RGB)
    palette = None
    if photometric == PHOTOMETRIC.PALETTE and keyframe.colormap is not None:
        colormap = keyframe.colormap.T
        # Entries have 16 bits by the specification, but some writers store 8.
        palette = (colormap >> 8 if colormap.max() > 255 else colormap).astype(np.uint8)
    bit_count = keyframe.bitspersample
    return StoredImage(
        values,
        alpha,
        palette,
        is_min_white=photometric == PHOTOMETRIC.MINISWHITE,
        white_level=2**bit_count - 1 if bit_count in range(2, 8) else 255,
        is_measurement=file.is_imagej or file.is_ome,
        is_alpha_ambiguous=file.is_shaped or values.dtype != np.uint8,
    )
