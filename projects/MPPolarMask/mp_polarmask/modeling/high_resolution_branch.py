"""The mask head's high-resolution branch, which reads the input pixels."""

from collections.abc import Sequence
from statistics import fmean

import torch.nn.functional as F
from torch import Tensor, nn

HIGH_RESOLUTION_STRIDE = 2
_PIXEL_UNIT = 64  # gray levels
_RESIDUAL_GAIN = 4  # Lets a short schedule train the zero-initialized last layer.


class HighResolutionBranch(nn.Module):
    """Upsamples a coarse map to stride 2, and adds a residual that it predicts from the pixels.

    Backbone features blur thin gaps that are distinct in color.
    """

    def __init__(
        self, width: int, out_channels: int, pixel_std: Sequence[float], is_guided: bool = False
    ) -> None:
        """
        Args:
            width: the channel count of the coarse features and of the hidden layers.
            out_channels: the channel count of the coarse map.
            pixel_std: the values by which the input pixels were divided.
            is_guided: fuse the coarse features with the pixel features.
        """
        super().__init__()
        # The normalized pixels of a Caffe2 backbone are 57 times as large as torchvision's.
        self.pixel_scale = fmean(pixel_std) / _PIXEL_UNIT
        self.pixel_conv = nn.Conv2d(
            3,
            width,
            2 * HIGH_RESOLUTION_STRIDE,
            stride=HIGH_RESOLUTION_STRIDE,
            padding=HIGH_RESOLUTION_STRIDE // 2,
        )
        self.residual_conv = nn.Conv2d(width, out_channels, 1, bias=False)
        nn.init.zeros_(self.residual_conv.weight)
        self.guidance_conv = nn.Conv2d(width, width, 1, bias=False) if is_guided else None
        self.fusion_conv = nn.Conv2d(width, width, 3, padding=1) if is_guided else None

    def forward(self, coarse_map: Tensor, coarse_features: Tensor, pixels: Tensor) -> Tensor:
        """Return `(B, out_channels, H / 2, W / 2)` for `(B, 3, H, W)` normalized pixels."""
        features = self.pixel_conv(pixels * self.pixel_scale)
        if self.guidance_conv is not None and self.fusion_conv is not None:
            guidance = resize_like(self.guidance_conv(coarse_features), features)
            features = self.fusion_conv(features.add_(guidance).relu_())
        residual = self.residual_conv(features.relu_())
        return resize_like(coarse_map, residual).add(residual, alpha=_RESIDUAL_GAIN)


def resize_like(source: Tensor, reference: Tensor) -> Tensor:
    """Resize `(B, C, H, W)` maps bilinearly to the height and width of `reference`."""
    return F.interpolate(source, reference.shape[-2:], mode="bilinear")
