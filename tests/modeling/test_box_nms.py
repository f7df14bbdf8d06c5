import numpy as np
import pytest
import torch
from helpers import DEVICES, build_ground_truth
from shapely import affinity, box

from mp_polarmask.modeling.box_nms import apply_axis_aligned_nms, apply_rotated_nms
from mp_polarmask.modeling.polar_contours import compute_ray_ends


def compute_contour_vertices(polygons):
    """Return the `(1, K, 36, 2)` ground-truth polar contours of Shapely polygons."""
    ground_truth = build_ground_truth(
        *([np.ravel(polygon.exterior.coords).tolist()] for polygon in polygons)
    )
    centers = ground_truth.centers
    rays = ground_truth.masks.cast_rays(torch.arange(len(centers)), centers, 36).farthest
    return compute_ray_ends(centers, rays)[None]


def find_kept_indices(apply_nms, vertices, limit=20):
    classes = torch.zeros(vertices.shape[:2], dtype=torch.long, device=vertices.device)
    indices = apply_nms(vertices, classes, classes == 0, 0.5, limit)[0].tolist()
    assert len(indices) == limit
    return [index for index in indices if index >= 0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("angle", [0, 8, 20, 37, 45, 67, 100, 135])
def test_rotated_nms_keeps_parallel_bars_and_removes_duplicates(device, angle):
    bars = [box(200, 200 + 9 * index, 310, 206 + 9 * index) for index in range(4)]
    bars += [affinity.translate(bar, 4, 0.7) for bar in bars]
    bars = [affinity.rotate(bar, angle, (250, 250)) for bar in bars]
    vertices = compute_contour_vertices(bars).to(device)
    assert find_kept_indices(apply_rotated_nms, vertices) == [0, 1, 2, 3]
    assert find_kept_indices(apply_rotated_nms, vertices, limit=2) == [0, 1]
    if angle == 45:
        assert len(find_kept_indices(apply_axis_aligned_nms, vertices)) < 4


def test_rotated_nms_keeps_crossing_bars():
    bars = [affinity.rotate(box(200, 200, 310, 210), angle) for angle in (45, -45)]
    assert find_kept_indices(apply_rotated_nms, compute_contour_vertices(bars)) == [0, 1]


def test_rotated_nms_equals_axis_aligned_nms_on_circles():
    torch.manual_seed(0)
    centers = torch.rand(1, 200, 2) * 100
    radii = torch.rand(1, 200, 1) * 10 + 8
    vertices = compute_ray_ends(centers, radii.expand(-1, -1, 36))
    expected = find_kept_indices(apply_axis_aligned_nms, vertices, 200)
    assert find_kept_indices(apply_rotated_nms, vertices, 200) == expected
