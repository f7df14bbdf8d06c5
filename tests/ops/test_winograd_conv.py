import pytest
import torch
import torch.nn.functional as F

from mp_polarmask.ops import WinogradMode, winograd_conv
from mp_polarmask.ops.winograd_conv import apply_winograd_conv


@pytest.mark.parametrize("size", [(1, 1), (4, 8), (7, 10), (13, 5)])
@pytest.mark.parametrize(("output_count", "has_bias"), [(16, False), (5, True)])
def test_output_and_gradients_match_direct_convolution(size, output_count, has_bias):
    torch.manual_seed(0)
    shapes = [(3, 24, *size), (output_count, 24, 3, 3), (output_count,)]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes[: 2 + has_bias]]
    grad_output = torch.randn(3, output_count, *size)
    actual = apply_winograd_conv(*inputs)
    expected = F.conv2d(*(tensor.double() for tensor in inputs), padding=1).float()
    for actual_tensor, expected_tensor in zip(
        [actual, *torch.autograd.grad(actual, inputs, grad_output)],
        [expected, *torch.autograd.grad(expected, inputs, grad_output)],
    ):
        assert (actual_tensor - expected_tensor).norm() < 1e-5 * expected_tensor.norm()


@pytest.mark.parametrize(
    ("options", "is_replaced"),
    [
        ({}, True),
        ({"stride": 2}, False),
        ({"padding": 0}, False),
        ({"padding": "same"}, False),
        ({"dilation": 2}, False),
        ({"groups": 2}, False),
        ({"kernel_size": 5}, False),
        ({"in_channels": 65}, False),
        ({"dtype": torch.float64}, False),
    ],
)
def test_mode_replaces_only_plain_3x3_convolutions(monkeypatch, options, is_replaced):
    calls = []

    def record_call(*arguments):
        calls.append(arguments)
        return apply_winograd_conv(*arguments)

    monkeypatch.setattr(winograd_conv, "apply_winograd_conv", record_call)
    torch.manual_seed(0)
    defaults = {"in_channels": 64, "out_channels": 64, "kernel_size": 3, "padding": 1}
    conv = torch.nn.Conv2d(**defaults | options)
    features = torch.randn(2, conv.in_channels, 16, 16, dtype=conv.weight.dtype)
    with WinogradMode():
        actual = conv(features)
    assert len(calls) == is_replaced
    torch.testing.assert_close(actual, conv(features), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("shape", "tile_size"), [((1, 4, 4, 7), 6), ((1, 4, 4, 8), 5), ((8,), 4)])
def test_invalid_arguments_raise(shape, tile_size):
    with pytest.raises(ValueError, match="must"):
        torch.ops.mp_polarmask.gather_tiles(torch.zeros(shape), tile_size)
