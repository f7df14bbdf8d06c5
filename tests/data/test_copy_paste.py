import numpy as np
import pytest
from helpers import build_targets, make_box_polygon

from mp_polarmask.data.annotations import EdgeAnnotations
from mp_polarmask.data.copy_paste import paste_copies


def build_annotations(segmentations):
    """Give each segmentation its index as its class."""
    return EdgeAnnotations.from_annotations(
        [
            {"segmentation": segmentation, "category_id": index}
            for index, segmentation in enumerate(segmentations)
        ]
    )


@pytest.mark.parametrize("seed", range(10))
def test_paste_copies_keeps_masks_aligned_with_pixels(seed):
    np.random.seed(seed)
    segmentations = [[make_box_polygon(20, 20, 50, 44)], [[60, 60, 95, 65, 70, 95]]]
    image = np.zeros((100, 110, 3), np.uint8)
    gt_masks = build_targets(*segmentations, size=(100, 110))["instances"].gt_masks
    for channel, mask in enumerate(gt_masks):
        image[mask, channel] = 255
    annotations = build_annotations(segmentations)
    for _ in range(3):
        image, annotations = paste_copies(image, annotations)
    masks = np.array(list(annotations.to_masks(100, 110)))
    assert len(masks) > 2
    assert (masks.sum(0) > 1).sum() < 0.01 * masks.sum()
    for class_index in (0, 1):
        actual_mask = masks[annotations.classes == class_index].any(0)
        expected_mask = image[..., class_index] > 127
        assert (actual_mask ^ expected_mask).sum() < 0.08 * expected_mask.sum()


def test_paste_copies_skips_object_that_contains_another():
    annotations = build_annotations(
        [[make_box_polygon(10, 10, 60, 60)], [make_box_polygon(30, 30, 40, 40)]]
    )
    for _ in range(20):
        _, pasted_annotations = paste_copies(np.zeros((200, 200, 3), np.uint8), annotations)
        assert (pasted_annotations.classes == 0).sum() == 1
