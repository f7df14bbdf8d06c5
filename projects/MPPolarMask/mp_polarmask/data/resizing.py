"""The input sizes that training, inference and export have in common."""

from detectron2.config import CfgNode
from torch import Tensor

_DEFAULT_CROP_SIZE = 256


def compute_resized_size(size: Tensor, min_size: int, max_size: int) -> Tensor:
    """Return the output size of Detectron2's `ResizeShortestEdge`, but at least 1 pixel.

    The arithmetic is branchless and in integers, so that it can be traced, and every ONNX runtime
    rounds it identically.

    Args:
        size: `(2,)` int64, the height and width in either order.
        min_size: the target of the shortest edge. 0 disables resizing.
        max_size: the limit on the longest edge.
    """
    if not min_size:
        return size
    shortest_edge, longest_edge = size.min(), size.max()
    is_within_limit = (min_size * longest_edge <= max_size * shortest_edge).long()
    target_length = max_size + is_within_limit * (min_size - max_size)
    source_length = longest_edge + is_within_limit * (shortest_edge - longest_edge)
    return ((2 * size * target_length + source_length) // (2 * source_length)).clamp(min=1)


def get_crop_size(cfg: CfgNode) -> int:
    """Return the edge length, in input pixels, of a square crop after the training resize."""
    max_size = cfg.INPUT.MAX_SIZE_TRAIN or _DEFAULT_CROP_SIZE
    return min(max(cfg.INPUT.MIN_SIZE_TRAIN, default=max_size), max_size)
