import cv2
import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances
from helpers import make_box_rle
from skimage.measure import regionprops

from mp_polarmask.errors import UserError
from mp_polarmask.outputs.measures import LENGTHS, measure_intensities, measure_shape
from mp_polarmask.outputs.visualizer import draw_masks
from mp_polarmask.structures import LazyMasks, RleList
from mp_polarmask.structures.mask_crop import (
    MaskCrop,
    compute_mask_areas,
    remove_overlaps,
    render_label_image,
)


def make_box_instances(*boxes):
    rles = RleList(make_box_rle(*box) for box in boxes)
    return Instances((30, 40), pred_rles=rles, pred_boxes=Boxes(torch.tensor(boxes)))


def test_shape_and_intensity_measures_match_regionprops():
    rng = np.random.default_rng(0)
    masks = [np.ones((1, 1)), np.ones((1, 9)), np.ones((4, 4)), np.eye(5), np.eye(5)[::-1]]
    for _ in range(150):  # blobs, with holes and several parts
        noise = cv2.blur(rng.random(rng.integers(2, 40, 2)), rng.integers(1, 12, 2).tolist())
        masks.append(noise >= np.quantile(noise, rng.uniform(0.2, 0.98)))
    pixels = rng.integers(4096, size=(41, 41, 3), dtype=np.uint16)
    for mask in masks:
        labels = np.zeros((41, 41), int)
        labels[2 : 2 + len(mask), 2 : 2 + mask.shape[1]] = mask
        (region,) = regionprops(labels, pixels)
        crop = MaskCrop(region.bbox[1], region.bbox[0], region.image)
        measures = measure_shape(crop, 41, 41)
        for name in (*LENGTHS, "solidity"):
            assert measures[name] == pytest.approx(getattr(region, name), abs=1e-5), name
        if region.eccentricity > 1e-3:
            assert np.sin(measures["orientation"] - region.orientation) == pytest.approx(
                0, abs=1e-6
            )
        assert measures["touches_border"] == (41 in region.bbox)
        means = list(measure_intensities(crop, pixels).values())
        assert means == pytest.approx(region.intensity_mean)


def test_remove_overlaps_drops_small_remainders():
    top_scoring = (0, 0, 20, 20)
    duplicate = (1, 1, 22, 20)
    neighbor = (18, 0, 30, 10)
    small_isolated = (35, 25, 37, 27)
    small_overlapped = (19, 19, 22, 22)
    instances = make_box_instances(
        top_scoring, duplicate, neighbor, small_isolated, small_overlapped
    )
    exclusive = remove_overlaps(instances)
    assert exclusive.pred_boxes.tensor.tolist() == [
        list(top_scoring),
        [20, 0, 30, 10],
        list(small_isolated),
    ]
    assert compute_mask_areas(remove_overlaps(instances, min_area=101)).tolist() == [400]


def test_label_image_keeps_nested_instance():
    labels = render_label_image(make_box_instances((0, 0, 20, 20), (5, 5, 9, 9)))
    assert np.bincount(labels.ravel()).tolist() == [800, 384, 16]


def test_label_image_uses_uint32_above_65535_instances():
    instances = make_box_instances((0, 0, 2, 2), (5, 5, 6, 6))[[0] * 65535 + [1]]
    labels = render_label_image(instances)
    assert labels.dtype == np.uint32 and labels[5, 5] == 65536


def test_lazy_masks_indexing_matches_tensor():
    rles = make_box_instances((0, 0, 20, 20), (5, 5, 9, 9), (30, 3, 40, 30)).pred_rles
    lazy = LazyMasks(rles, (30, 40), torch.device("cpu"))
    dense = torch.zeros(3, 30, 40).bool()
    dense[0, :20, :20] = dense[1, 5:9, 5:9] = dense[2, 3:, 30:] = True
    flags = torch.tensor([True, False, True])
    window = (slice(4, -2), slice(8, None))
    for index in (1, -1, torch.tensor(2), (1, *window), (0, 3), flags, [2, 0], (slice(1, 3), 6)):
        assert np.array_equal(lazy[index], dense[index])
    assert torch.equal(torch.stack(list(LazyMasks.cat([lazy, lazy[:0]]))), dense)
    with pytest.raises(UserError, match="one by one"):
        LazyMasks(RleList(rles * 100), (8000, 8000), lazy.device).numpy()


def test_draw_masks_omits_captions_of_dense_instances():
    background = np.full((200, 200, 3), 128, np.uint8)
    square = np.ones((12, 12), bool)
    dense_crops = [MaskCrop(14 * column, 14 * row, square) for row, column in np.ndindex(14, 14)]
    for crops, is_captioned in [(dense_crops, False), (dense_crops[50:51], True)]:
        captioned = draw_masks(background, crops, ["nucleus 90%"] * len(crops))
        assert (captioned != draw_masks(background, crops, [])).any() == is_captioned
