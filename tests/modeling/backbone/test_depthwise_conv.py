import copy

import pytest
import torch
from timm.layers import Conv2dSame
from torch import nn

from mp_polarmask.modeling.backbone.depthwise_conv import patch_depthwise_convs


def compute_output_and_gradients(conv, features):
    output = conv(features.requires_grad_())
    loss = output.double().square().sum()
    return [output, *torch.autograd.grad(loss, [features, *conv.parameters()])]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
@pytest.mark.parametrize("size", [(1, 1), (2, 7), (12, 9)])
@pytest.mark.parametrize(
    ("conv_class", "out_channels", "options"),
    [
        (nn.Conv2d, 8, {"kernel_size": 5, "padding": 2, "bias": False}),
        (nn.Conv2d, 8, {"kernel_size": 5, "padding": 2, "stride": 2}),
        (nn.Conv2d, 8, {"kernel_size": 5, "padding": 4, "dilation": 2}),
        (nn.Conv2d, 8, {"kernel_size": (1, 7), "padding": (0, 3), "stride": (2, 1)}),
        (nn.Conv2d, 8, {"kernel_size": 3, "padding": 1, "stride": 2}),
        (nn.Conv2d, 16, {"kernel_size": 7, "padding": 3}),
        (Conv2dSame, 8, {"kernel_size": 5, "stride": 2}),
    ],
)
def test_patched_conv_output_and_gradients_match_pytorch(
    conv_class, out_channels, options, size, dtype, tolerance
):
    torch.manual_seed(0)
    conv = conv_class(8, out_channels, groups=8, **options)
    reference_conv = copy.deepcopy(conv).double()
    features = torch.randn(3, *size, 8).permute(0, 3, 1, 2)
    patch_depthwise_convs(conv)
    expected_tensors = compute_output_and_gradients(reference_conv, features.double())
    actual_tensors = compute_output_and_gradients(conv, features.to(dtype))
    for actual, expected in zip(actual_tensors, expected_tensors):
        assert (actual - expected).abs().max() <= tolerance * expected.abs().max()
