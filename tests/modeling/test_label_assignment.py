import pytest
import torch
from helpers import build_ground_truth, make_box_polygon

from mp_polarmask.modeling.feature_locations import FeatureLocations
from mp_polarmask.modeling.label_assignment import ASSIGNERS, assign_covering
from mp_polarmask.modeling.polar_head import DenseMaps


def build_zero_maps(size=256, strides=(8, 16, 32)):
    features = [torch.zeros(1, 1, size // stride, size // stride) for stride in strides]
    locations = FeatureLocations.from_features(features, strides)
    zeros = torch.zeros(1, len(locations.points), 8)
    return DenseMaps(locations, zeros[..., :1], zeros[..., 0], zeros, zeros, zeros, zeros)


def assign_boxes(assigner_name, *boxes):
    """Return the instance index, point and stride of each valid positive."""
    maps = build_zero_maps()
    positives = ASSIGNERS[assigner_name](
        maps, build_ground_truth(*([make_box_polygon(*corners)] for corners in boxes))
    )
    indices = positives.location_indices[positives.is_valid]
    assert len(indices.unique()) == len(indices)
    gt_indices = positives.gt_indices[positives.is_valid]
    return gt_indices, maps.locations.points[indices], maps.locations.strides[indices]


@pytest.mark.parametrize(("radius", "stride"), [(30, 8), (90, 16)])
def test_static_assigner_selects_level_by_size(radius, stride):
    low, high = 125 - radius, 125 + radius
    _, points, strides = assign_boxes("static", (low, low, high, high))
    assert (strides == stride).sum() == 9
    assert ((points - 125).abs() <= 1.5 * strides[:, None]).all()


def test_static_assigner_gives_shared_location_to_smaller_box():
    gt_indices, points, _ = assign_boxes("static", (60, 60, 140, 140), (88, 80, 128, 120))
    assert set(points[gt_indices == 1, 0].tolist()) == {100, 108, 116}
    assert set(points[gt_indices == 0, 0].tolist()) == {92}


def test_dynamic_assigner_prefers_level_with_matching_rays():
    # Untrained rays are two strides long.
    _, _, strides = assign_boxes("dynamic", (48, 48, 176, 176))
    assert strides.tolist() == [32] * 9


@pytest.mark.parametrize("assigner_name", ASSIGNERS)
def test_assigner_gives_one_pixel_instance_nearest_location(assigner_name):
    _, points, _ = assign_boxes(assigner_name, (17, 9, 18, 10))
    assert points.tolist() == [[20, 12]]


def test_dynamic_assigner_matches_both_instances_with_same_center():
    gt_indices, _, _ = assign_boxes("dynamic", (60, 60, 140, 140), (60, 60, 140, 140))
    assert set(gt_indices.tolist()) == {0, 1}


def test_covering_assigner_prefers_thin_instance_inside_large_one():
    thin, large, subpixel = (
        make_box_polygon(0, 26, 64, 29),
        make_box_polygon(0, 0, 64, 48),
        make_box_polygon(60.1, 60.1, 60.4, 60.4),
    )
    positives = assign_covering(
        build_zero_maps(64, [8]), build_ground_truth([thin], [large], [subpixel])
    )
    gt_indices = torch.where(positives.is_valid, positives.gt_indices, -1).view(8, 8)
    assert gt_indices[:, 0].tolist() == [1, 1, 1, 0, 1, 1, -1, -1]
    assert gt_indices[7, 7] == 2


def test_sample_maps_reads_level_of_each_location():
    locations = build_zero_maps().locations
    maps = torch.cat([locations.strides[:, None], locations.points], 1)[None]
    batch_indices = torch.zeros(3, dtype=torch.long)
    location_indices = torch.tensor([5, 1030, 1300])
    points = torch.full((3, 1, 2), 77.0)
    actual = locations.sample_maps(maps, batch_indices, location_indices, points)
    assert torch.allclose(actual[:, 0], torch.tensor([[8.0, 77, 77], [16, 77, 77], [32, 77, 77]]))
