"""A DCT hash that recognizes an image after it was compressed or resized."""

from collections.abc import Collection, Sequence

import cv2
import numpy as np

from .image_io import apply_exif_orientation

_THUMBNAIL_SIZE, _FREQUENCY_COUNT = 64, 16  # along each axis
HASH_BYTES = _FREQUENCY_COUNT**2 // 8
_MAX_HAMMING_DISTANCE = 20  # bits, of 256; unrelated images differ in about 128
_CHUNK_SIZE = 256  # hashes that are compared with all references at once


def compute_perceptual_hash(pixels: np.ndarray, orientation: int = 1) -> bytes | None:
    """Hash `pixels` of shape (H, W, C), after applying the EXIF `orientation`.

    Returns None if most frequencies are absent, as in a uniform image: such hashes would collide.
    """
    if pixels.dtype not in (np.uint8, np.uint16):
        pixels = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
    size = (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE)
    channels = np.ascontiguousarray(pixels[..., :3])
    thumbnail = np.atleast_3d(cv2.resize(channels, size, interpolation=cv2.INTER_AREA))
    gray = apply_exif_orientation(thumbnail, orientation).mean(2, dtype=np.float64)
    coefficients = cv2.dct(np.ascontiguousarray(gray))[:_FREQUENCY_COUNT, :_FREQUENCY_COUNT]
    if np.median(np.abs(coefficients)) <= 1e-9 * np.abs(coefficients).max():
        return None
    return np.packbits(coefficients > 0).tobytes()


def match_hashes(hashes: Sequence[bytes | None], references: Collection[bytes]) -> list[bool]:
    """Return, for each of `hashes`, whether one of `references` is the hash of the same image."""
    is_matched = np.zeros(len(hashes), bool)
    known_hashes = {index: value for index, value in enumerate(hashes) if value}
    if known_hashes and references:
        indices, signs = list(known_hashes), _unpack_signs(known_hashes.values())
        reference_signs = _unpack_signs(references)
        for start in range(0, len(indices), _CHUNK_SIZE):
            chunk = slice(start, start + _CHUNK_SIZE)
            min_distances = (8 * HASH_BYTES - (signs[chunk] @ reference_signs.T).max(1)) / 2
            is_matched[indices[chunk]] = min_distances <= _MAX_HAMMING_DISTANCE
    return is_matched.tolist()


def _unpack_signs(hashes: Collection[bytes]) -> np.ndarray:
    """Return the bits as -1 and 1, in shape (len(hashes), 256)."""
    bits = np.unpackbits(np.frombuffer(b"".join(hashes), np.uint8))
    return 2 * bits.reshape(len(hashes), -1).astype(np.float32) - 1
