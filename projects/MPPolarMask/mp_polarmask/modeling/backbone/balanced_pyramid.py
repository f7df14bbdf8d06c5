"""The balanced feature pyramid (BFP) of Libra R-CNN."""

import torch.nn.functional as F
from torch import Tensor, nn

_REFINE_LEVEL = 1  # P4, in a pyramid that starts at P3


class BalancedPyramid(nn.Module):
    """Averages all levels at the size of P4, refines the mean with a non-local block, and adds the
    result to every level."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.query_key_value = nn.Conv2d(channels, 3 * channels, 1)
        self.project = nn.Conv2d(channels, channels, 1)
        nn.init.zeros_(self.project.weight)

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        """Return tensors of the same `(B, C, H, W)` shapes as `levels`, which go fine to coarse."""
        reference = levels[_REFINE_LEVEL]
        resized_levels = (
            _resize_level(level, _REFINE_LEVEL - index, reference)
            for index, level in enumerate(levels)
        )
        mean = sum(resized_levels, reference.new_zeros(())) / len(levels)
        tokens = self.query_key_value(mean).flatten(2).transpose(1, 2)[:, None]  # (B, 1, HW, 3C)
        context = F.scaled_dot_product_attention(*tokens.chunk(3, -1))
        refined = mean + self.project(context[:, 0].transpose(1, 2).reshape(mean.shape))
        return [
            level + _resize_level(refined, index - _REFINE_LEVEL, level)
            for index, level in enumerate(levels)
        ]


def _resize_level(features: Tensor, level_offset: int, reference: Tensor) -> Tensor:
    """Resize `features` to the size of `reference`, which is `level_offset` levels coarser: by max
    pooling if that is positive, otherwise by nearest-neighbor interpolation."""
    if level_offset > 0:
        return F.max_pool2d(features, 2**level_offset, ceil_mode=True)
    return F.interpolate(features, reference.shape[-2:])
