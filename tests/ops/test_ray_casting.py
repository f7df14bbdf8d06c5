import numpy as np
import pytest
import shapely
import torch
from helpers import DEVICES, build_ground_truth, generate_random_polygon, make_box_polygon

from mp_polarmask.ops import MIN_RAY_LENGTH, RayHits, get_ray_directions


def cast_rays(segmentation, origin, ray_count=4, device="cpu"):
    """Return the hits of one origin against one instance, with shape `(ray_count,)` on the CPU."""
    packed_edges = build_ground_truth(segmentation).masks.to(torch.device(device))
    origins = torch.tensor([origin], dtype=torch.float32, device=device)
    instance_indices = torch.zeros(1, dtype=torch.long, device=device)
    hits = packed_edges.cast_rays(instance_indices, origins, ray_count)
    return RayHits(hits.farthest[0].cpu(), hits.first_exit[0].cpu())


def cast_reference_ray(region, origin, direction):
    """Return the distances to the farthest crossing and to the first exit, using Shapely."""
    ray = shapely.LineString([origin, origin + 500 * direction])
    spans = [
        np.linalg.norm(shapely.get_coordinates(segment) - origin, axis=1)
        for segment in shapely.get_parts(shapely.line_merge(region & ray))
        if segment.length
    ]
    farthest = max((span.max() for span in spans), default=0)
    first_exit = max((span.max() for span in spans if span.min() < 1e-6), default=0)
    return max(farthest, MIN_RAY_LENGTH), max(first_exit, MIN_RAY_LENGTH)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(25))
def test_cast_rays_matches_shapely_for_overlapping_parts(seed, device):
    rng = np.random.default_rng(seed)
    parts = [
        generate_random_polygon(rng, rng.uniform(30, 70, 2), 40)[:: rng.choice([1, -1])]
        for _ in range(1 + seed % 3)
    ]
    region = shapely.union_all([shapely.Polygon(part) for part in parts])
    angles = np.arange(12) * np.pi / 6
    directions = np.c_[np.cos(angles), np.sin(angles)]
    for origin in rng.uniform(30, 70, (3, 2)).astype(np.float32):
        hits = cast_rays([part.ravel() for part in parts], origin.tolist(), 12, device)
        expected = [cast_reference_ray(region, origin, direction) for direction in directions]
        assert np.allclose(np.c_[hits.farthest, hits.first_exit], expected, atol=2e-3)
        assert bool(hits.is_inside) == region.contains(shapely.Point(origin))


def test_ray_directions_rotate_from_x_towards_y():
    assert get_ray_directions(4).tolist() == [[1, 0], [0, 1], [-1, 0], [0, -1]]
    assert cast_rays([make_box_polygon(0, 0, 10, 20)], (3, 5)).farthest.tolist() == [7, 15, 3, 5]


def test_cast_rays_hole_shortens_first_exit_but_not_farthest():
    mask = np.ones((10, 10), np.uint8)
    mask[4:6, 4:6] = 0
    hits = cast_rays(mask, (1.5, 4.5))
    assert hits.farthest.tolist() == [8.5, 5.5, 1.5, 4.5]
    assert hits.first_exit.tolist() == [2.5, 5.5, 1.5, 4.5]
    assert hits.is_inside
    assert not cast_rays(mask, (5, 5)).is_inside


def test_cast_rays_does_not_exit_between_touching_parts():
    hits = cast_rays([make_box_polygon(0, 0, 10, 10), make_box_polygon(10, 2, 30, 8)], (5, 5))
    assert hits.first_exit.tolist() == [25, 5, 5, 5]


def test_cast_rays_through_vertices():
    hits = cast_rays([[5, 0, 10, 5, 5, 10, 0, 5]], (5, 5))
    assert hits.farthest.tolist() == hits.first_exit.tolist() == [5] * 4


def test_cast_rays_from_origin_on_edge():
    hits = cast_rays([make_box_polygon(0, 0, 10, 10)], (0, 5))
    assert hits.is_inside
    assert hits.first_exit[0] == 10
    assert hits.first_exit[2].item() == pytest.approx(MIN_RAY_LENGTH)
