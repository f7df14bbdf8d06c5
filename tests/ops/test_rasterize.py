import numpy as np
import pycocotools.mask as mask_utils
import pytest
import shapely
import torch
import torch.nn.functional as F
from helpers import DEVICES, generate_random_polygon, needs_gpu
from torchvision.ops import masks_to_boxes

from mp_polarmask.ops import (
    PackedEdges,
    RoIMaskLogits,
    compute_mask_boxes,
    convert_polygons_to_rle,
    get_ray_directions,
    rasterize_polygons,
    trace_rle,
)

HEIGHT = 37
WIDTH = 53
Y, X = np.mgrid[:HEIGHT, :WIDTH] + 0.5


def compute_winding_numbers(polygon):
    """Sum the angles around each pixel center, a method independent of the scanline algorithm."""
    vectors = (polygon[:, 0, None, None] - X) + 1j * (polygon[:, 1, None, None] - Y)
    return np.rint(np.angle(np.roll(vectors, -1, 0) / vectors).sum(0) / (2 * np.pi))


def generate_polygons(seed, shape=(20, 3, 9, 2)):
    """Return random self-intersecting polygons that extend beyond the image."""
    return torch.from_numpy(np.random.default_rng(seed).uniform(-15, 70, shape)).float()


def assert_boxes_bound_masks(boxes, masks):
    is_nonempty = masks.flatten(1).any(1)
    expected = masks_to_boxes(masks[is_nonempty]) + torch.tensor([0, 0, 1, 1])
    assert torch.equal(boxes[is_nonempty], expected)
    assert not boxes[~is_nonempty].any()


@pytest.mark.parametrize("device", DEVICES)
def test_rasterize_polygons_matches_shapely_for_simple_polygons(device):
    rng = np.random.default_rng(0)
    polygons = np.stack(
        [
            generate_random_polygon(rng, rng.uniform(0, 50, 2), rng.uniform(1, 40))
            for _ in range(100)
        ]
    )
    masks = rasterize_polygons(torch.from_numpy(polygons).to(device), HEIGHT, WIDTH).cpu()
    for polygon, mask in zip(polygons, masks):
        assert np.array_equal(mask, shapely.contains_xy(shapely.Polygon(polygon), X, Y))


@pytest.mark.parametrize("device", DEVICES)
def test_rasterize_polygons_gives_union_of_parts_by_nonzero_winding(device):
    polygons = generate_polygons(1)
    masks = rasterize_polygons(polygons.to(device), HEIGHT, WIDTH).cpu()
    windings = np.array(
        [[compute_winding_numbers(part) for part in parts] for parts in polygons.numpy()]
    )
    assert abs(windings).max() > 1
    assert np.array_equal(masks, (windings != 0).any(1))


@pytest.mark.parametrize("size", [(HEIGHT, WIDTH), (1, 1), (1, 60), (60, 1), (900, 1000)])
def test_rle_and_boxes_match_rasterized_masks(size):
    triangle = torch.tensor([[-9, -9], [5000, -9], [-9, 5000]])
    covering = triangle.repeat_interleave(3, 0).expand(1, 3, 9, 2)
    on_pixel_centers = generate_polygons(3).round() + 0.5
    polygons = torch.cat([generate_polygons(2), on_pixel_centers, covering, covering - 9000])
    masks = rasterize_polygons(polygons, *size)
    expected = mask_utils.encode(np.asfortranarray(masks.permute(1, 2, 0).numpy()))
    assert [rle["counts"] for rle in convert_polygons_to_rle(polygons, *size)] == [
        rle["counts"].decode() for rle in expected
    ]
    assert_boxes_bound_masks(compute_mask_boxes(polygons, *size), masks)
    assert masks[-2].any()
    assert not masks[-1].any()


@pytest.mark.parametrize("device", DEVICES)
def test_rasterize_polygons_handles_degenerate_and_nonfinite_input(device):
    square = torch.tensor([[2.0, 2], [6, 2], [6, 5], [2, 5]], device=device)
    expected = torch.zeros(8, 9, dtype=torch.bool, device=device)
    expected[2:5, 2:6] = True

    def rasterize_polygon(polygon):
        return rasterize_polygons(polygon[None], 8, 9)[0]

    assert torch.equal(rasterize_polygon(square.repeat_interleave(3, 0)), expected)
    assert torch.equal(rasterize_polygon(square.T.contiguous().T), expected)
    assert torch.equal(rasterize_polygon(square.long()), expected)
    assert rasterize_polygon((square - 4) * 1e30).all()
    assert not rasterize_polygon(square + 1e20).any()
    assert not rasterize_polygon(square[:0]).any()
    for value in (torch.nan, torch.inf, -torch.inf):
        parts = square.repeat(2, 1, 1)
        parts[1, 2, 0] = value
        assert not rasterize_polygon(parts).any()
    assert rasterize_polygons(square[None][:0], 8, 9).shape == (0, 8, 9)
    assert rasterize_polygons(square[None], 0, 9).shape == (1, 0, 9)


@pytest.mark.parametrize("shape", [(4, 2), (1, 4, 3), (1, 1, 1, 4, 2)])
def test_rasterize_polygons_error_names_invalid_shape(shape):
    with pytest.raises(ValueError, match=str(list(shape))[1:-1]):
        rasterize_polygons(torch.zeros(shape), 8, 8)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("height", "width"), [(40, 56), (7, 9), (15, 19), (333, 517)])
def test_mask_logits_keep_pixels_with_positive_interpolated_logit(device, height, width):
    logits = torch.randn(10, 14, generator=torch.Generator().manual_seed(0))
    polygons = (generate_polygons(4) * torch.tensor([width / 56, height / 40])).to(device)
    rois = torch.tensor([[0, 0, 0, 14, 10]] * len(polygons), device=device)
    mask_logits = RoIMaskLogits(logits.flatten().to(device), rois, width / 14, height / 10)
    is_positive = F.interpolate(logits[None, None], (height, width), mode="bilinear")[0, 0] > 0
    masks = rasterize_polygons(polygons, height, width, mask_logits).cpu()
    assert masks.any()
    assert torch.equal(masks, rasterize_polygons(polygons, height, width).cpu() & is_positive)
    rles = convert_polygons_to_rle(polygons, height, width, mask_logits)
    assert np.array_equal(mask_utils.decode(rles), masks.permute(1, 2, 0))


@pytest.mark.parametrize("density", [0, 0.1, 0.5, 0.9, 1])
def test_trace_rle_preserves_pixels_and_signed_area(density):
    mask = np.random.default_rng(5).random((HEIGHT, WIDTH)) < density
    edges = trace_rle(mask_utils.encode(np.asfortranarray(mask))["counts"].decode(), HEIGHT, WIDTH)
    packed_edges = PackedEdges(edges, torch.tensor([0, len(edges)]))
    boxes = torch.tensor([[0.0, 0, WIDTH, HEIGHT]])
    assert np.array_equal(
        packed_edges.rasterize_rois(torch.tensor([0]), boxes, HEIGHT, WIDTH)[0], mask
    )
    assert (edges[:, 0] * edges[:, 3] - edges[:, 1] * edges[:, 2]).sum() / 2 == mask.sum()


@pytest.mark.parametrize("counts", ["", "5", "~~", "oooooooooooooooo0", "0O"])
def test_trace_rle_rejects_malformed_counts(counts):
    with pytest.raises(ValueError, match="RLE"):
        trace_rle(counts, 4, 4)


@needs_gpu
def test_cuda_masks_and_boxes_equal_cpu():
    polygons = torch.cat(
        [
            generate_polygons(6, (30, 5, 70, 2)) * 9,
            generate_polygons(7, (30, 5, 70, 2)).round() + 0.5,
        ]
    )
    for operator in (rasterize_polygons, compute_mask_boxes):
        assert torch.equal(operator(polygons.cuda(), 500, 611).cpu(), operator(polygons, 500, 611))


def test_mask_allocation_clears_reused_memory_and_preserves_live_masks():
    def rasterize_square(size):
        square = torch.tensor([[[0, 0], [size, 0], [size, size], [0, size]]])
        return rasterize_polygons(square, 1100, 1100)

    live_masks = rasterize_square(50)
    freed_masks = rasterize_square(900)
    freed_address = freed_masks.data_ptr()
    del freed_masks
    new_masks = rasterize_square(10)
    assert new_masks.data_ptr() == freed_address
    assert new_masks.sum() == 100
    assert live_masks.sum() == 2500


@pytest.mark.parametrize("has_mask_logits", [False, True])
def test_mask_boxes_ignore_spikes_thinner_than_a_pixel(has_mask_logits):
    torch.manual_seed(0)
    rays = 25 * torch.rand(2000, 2, 40) ** 6
    polygons = torch.rand(2000, 2, 1, 2) * 70 - 10 + rays[..., None] * get_ray_directions(40)
    polygons[::2] = polygons[::2].round() + 0.5
    rois = torch.tensor([0, 0, 0, 14, 10]).repeat(2000, 1)
    mask_logits = RoIMaskLogits(torch.randn(140), rois, 4, 4) if has_mask_logits else None
    masks = rasterize_polygons(polygons, HEIGHT, WIDTH, mask_logits)
    assert_boxes_bound_masks(compute_mask_boxes(polygons, HEIGHT, WIDTH, mask_logits), masks)
    assert 0 < masks.flatten(1).any(1).sum() < len(masks)
