import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICES

from mp_polarmask.ops import sample_points


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize(("channels", "height", "width"), [(3, 5, 7), (32, 2, 3), (40, 1, 1)])
def test_sample_points_values_and_gradients_match_grid_sample(
    device, dtype, tolerance, channels, height, width
):
    torch.manual_seed(0)
    features = torch.randn(2, channels, height, width, device=device, requires_grad=True)
    batch_indices = torch.tensor([1, 0, 1], device=device)
    grid = torch.rand(3, 70, 2, device=device) * 3 - 1.5
    points = ((grid + 1) / 2 * torch.tensor([width, height], device=device)).permute(2, 0, 1)
    expected = F.grid_sample(features[batch_indices], grid[:, None], "bilinear", "border", False)
    expected = expected[:, :, 0].mT
    actual = sample_points(features, batch_indices, points, dtype)
    assert actual.dtype == dtype
    assert torch.allclose(actual.float(), expected, atol=tolerance)

    weights = torch.randn_like(expected)
    (actual_gradient,) = torch.autograd.grad((actual * weights).sum(), features)
    (expected_gradient,) = torch.autograd.grad((expected * weights).sum(), features)
    assert torch.allclose(actual_gradient, expected_gradient, atol=tolerance)


def test_sample_points_never_reads_out_of_bounds():
    features = torch.ones(1, 2, 3, 3)
    points = torch.tensor([[[torch.nan, -torch.inf]], [[1e30, 2]]])
    assert (sample_points(features, torch.tensor([0]), points, torch.float32) == 1).all()
    with pytest.raises(IndexError, match="batch index 1"):
        sample_points(features, torch.tensor([1]), points, torch.float32)


def test_sample_points_passes_opcheck():
    features = torch.rand(2, 3, 4, 5, requires_grad=True)
    points = torch.rand(2, 2, 6) * 4
    arguments = features, torch.arange(2), points, False
    results = torch.library.opcheck(torch.ops.mp_polarmask.sample_points, arguments)
    assert set(results.values()) == {"SUCCESS"}
