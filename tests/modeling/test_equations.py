"""The paper's equations, on cases small enough to calculate manually."""

import math

import numpy as np
import pytest
import shapely
import torch
from helpers import build_ground_truth, generate_random_polygon, make_box_polygon

from mp_polarmask.modeling.assembly import assemble_sequence
from mp_polarmask.modeling.feature_locations import generate_box_points
from mp_polarmask.modeling.losses import compute_center_loss, compute_polar_iou_loss
from mp_polarmask.modeling.polar_contours import ContourDistanceField, PolarContours
from mp_polarmask.modeling.targets import (
    Quadrants,
    compute_polar_centerness,
    compute_structure_centerness,
)
from mp_polarmask.ops import rasterize_polygons

GT_INDICES = torch.tensor([0])


def split_quadrants(ground_truth, x, y):
    return Quadrants.from_ground_truth(
        ground_truth, GT_INDICES, torch.tensor([[x, y]], dtype=torch.float32)
    )


def test_eq_9_polar_iou_loss():
    loss = compute_polar_iou_loss(torch.tensor([1.0, 4, 2, 2]), torch.tensor([2.0, 2, 2, 3]))
    assert loss == pytest.approx(math.log((2 + 4 + 2 + 3) / (1 + 2 + 2 + 2)))


def test_eq_10_polar_centerness():
    assert compute_polar_centerness(torch.tensor([4.0, 9, 16, 5])) == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("origin", "ray_count", "expected"),
    [
        ((20, 20), 8, 1),  # Eight rays reach each square quadrant's corners.
        ((20, 20), 4, 0.5),  # Four form a rhombus, if they stop at the axes.
        ((0, 0), 8, 0.25),  # Three quadrants are empty.
    ],
)
def test_eq_11_structure_centerness(origin, ray_count, expected):
    ground_truth = build_ground_truth([make_box_polygon(0, 0, 40, 40)])
    value = compute_structure_centerness(
        ground_truth.masks, GT_INDICES, split_quadrants(ground_truth, *origin), ray_count
    )
    assert value.item() == pytest.approx(expected, abs=0.02)


def test_eq_12_quadrant_centers_of_l_shape():
    quadrants = split_quadrants(
        build_ground_truth([[0, 0, 32, 0, 32, 8, 8, 8, 8, 32, 0, 32]]), 16, 16
    )
    # The third quadrant is also an L: (16 * 8 * 4 + 8 * 8 * 12) / 192.
    assert np.allclose(quadrants.centers[0], [[16, 16], [4, 24], [20 / 3, 20 / 3], [24, 4]])
    assert quadrants.is_nonempty[0].tolist() == [False, True, True, True]


def test_eq_13_to_15_center_loss():
    loss = compute_center_loss(
        torch.tensor([[0.3, 0.4], [3, 4], [0, 0]]), torch.zeros(3, 2), beta=1
    )
    assert loss.tolist() == pytest.approx([0.5 * 0.5**2, 5 - 0.5, 0])


def build_symmetric_contours(aux_distance, aux_ray, n):
    centers = torch.tensor([[[0.0, 0], [1, 1], [-1, 1], [-1, -1], [1, -1]]]) * aux_distance
    return PolarContours(
        centers, torch.tensor([10.0] + [aux_ray] * 4)[None, :, None].repeat(1, 1, n)
    )


def get_unique_vertices(polygons):
    return polygons[0, 0].unique_consecutive(dim=0).numpy()


def test_algorithm_1_fills_gaps_with_main_points():
    # From (4, 4), the arc from (10, 0) to (0, 10) holds the rays at 0 and 90 degrees.
    expected = [
        *[(6, 4), (4, 6), (0, 10), (-4, 6), (-6, 4), (-10, 0)],
        *[(-6, -4), (-4, -6), (0, -10), (4, -6), (6, -4), (10, 0)],
    ]
    polygons = assemble_sequence(build_symmetric_contours(4, 2, n=4))
    assert polygons.shape == (1, 1, 32, 2)
    assert np.allclose(get_unique_vertices(polygons), expected)


def test_algorithm_1_has_no_gap_where_quadrants_overlap():
    # From (6, 6) the arc runs from -56 to 146 degrees. The rays at its ends cross both axes.
    points = get_unique_vertices(
        assemble_sequence(build_symmetric_contours(6, 8 * math.sqrt(2), n=8))
    )
    extent = 6 + 8 * math.sqrt(2)
    assert len(points) == 20
    assert np.allclose(
        points[:6], [(14, -2), (extent, 6), (14, 14), (6, extent), (-2, 14), (2, 14)]
    )


@pytest.mark.parametrize("n", [4, 8, 36])
def test_algorithm_1_without_quadrants_returns_main_contour(n):
    contours = build_symmetric_contours(4, 2, n)
    points = get_unique_vertices(assemble_sequence(contours, torch.zeros(1, 4, dtype=torch.bool)))
    main_vertices = contours.compute_vertices()[0, 0].numpy()
    start = np.linalg.norm(main_vertices - points[0], axis=1).argmin()
    assert np.allclose(points, np.roll(main_vertices, -start, 0))


def test_centers_of_mass_match_shapely():
    rng = np.random.default_rng(0)
    polygons = [generate_random_polygon(rng, 100, 80) for _ in range(20)]
    centers = build_ground_truth(*([polygon.ravel()] for polygon in polygons)).centers
    expected = [shapely.Polygon(polygon).centroid.coords[0] for polygon in polygons]
    assert np.allclose(centers, expected, atol=0.6)


def test_signed_distance_matches_rasterized_union_and_has_gradients():
    torch.manual_seed(0)
    contours = PolarContours(
        torch.rand(6, 5, 2) * 30 + 17, (torch.rand(6, 5, 12) * 15 + 1).requires_grad_()
    )
    points = generate_box_points(torch.tensor([[0.0, 0, 64, 64]]).expand(6, 4), 64)
    field = ContourDistanceField(contours.centers, points, 12)
    distance = field.compute_signed_distance(contours.rays)
    assert torch.equal(
        distance.view(6, 64, 64) > 0, rasterize_polygons(contours.compute_vertices(), 64, 64)
    )
    assert torch.allclose(
        distance, field.compute_signed_distance(contours.rays.detach()), atol=1e-4
    )
    distance.sigmoid().sum().backward()
    assert (contours.rays.grad >= -1e-5).all()
    assert contours.rays.grad.sum() > 0
