import torch

from mp_polarmask.modeling.packed_rois import compute_mask_boxes, list_roi_locations, pack_rois

BOXES = torch.tensor([[2, 1, 4, 3], [0, 5, 1, 6], [7, 0, 10, 1]])


def test_list_roi_locations_is_row_major():
    roi_indices, x, y = list_roi_locations(pack_rois(BOXES))
    assert roi_indices.tolist() == [0, 0, 0, 0, 1, 2, 2, 2]
    assert x.tolist() == [2, 3, 2, 3, 0, 7, 8, 9]
    assert y.tolist() == [1, 1, 2, 2, 5, 0, 0, 0]


def test_mask_boxes_enclose_positive_logits():
    boxes = compute_mask_boxes(torch.tensor([-1.0, 1, -1, 1, -1, 1, -1, 1]), pack_rois(BOXES))
    assert boxes[::2].tolist() == [[3, 1, 4, 3], [7, 0, 10, 1]]
    assert boxes[1, 2] < boxes[1, 0]
