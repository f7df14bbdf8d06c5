import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances
from helpers import make_box_rle

from mp_polarmask.outputs import captions
from mp_polarmask.outputs.visualizer import draw_instances
from mp_polarmask.structures import RleList


def draw_rectangles(monkeypatch, boxes, image_size, is_tracked=False):
    """Return the captions that `draw_instances` lays out, after checking that each is drawn."""
    instances = Instances(
        image_size,
        pred_boxes=Boxes(torch.tensor(boxes)),
        pred_rles=RleList([make_box_rle(*corners, size=image_size) for corners in boxes]),
        pred_classes=torch.zeros(len(boxes), dtype=torch.long),
        scores=torch.full((len(boxes),), 0.9),
    )
    if is_tracked:
        instances.track_ids = torch.arange(len(boxes)) + 101
    layout = []
    compute_caption_layout = captions.compute_caption_layout

    def record_layout(*arguments):
        layout.extend(compute_caption_layout(*arguments))
        return layout

    monkeypatch.setattr(captions, "compute_caption_layout", record_layout)
    image = np.full((*image_size, 3), 128, np.uint8)
    with_captions = draw_instances(image, instances, ["pedestrian"])
    is_changed = (with_captions != draw_instances(image, instances, ["a"], captions=False)).any(2)
    assert all(is_changed[caption.window].any() for caption in layout)
    return layout


@pytest.mark.parametrize("is_tracked", [False, True])
@pytest.mark.parametrize(("spacing", "size"), [(10, 9), (20, 30), (45, 44)])
def test_crowded_objects_all_have_disjoint_captions(monkeypatch, spacing, size, is_tracked):
    corners = [(60 + spacing * x, 60 + spacing * y) for y, x in np.ndindex(5, 9)]
    boxes = [(x, y, x + size, y + size) for x, y in corners]
    layout = draw_rectangles(monkeypatch, boxes, (360, 480), is_tracked)
    coverage = np.zeros((360, 480), int)
    for index, caption in enumerate(layout):
        coverage[caption.window] += 1
        if is_tracked:
            assert caption.text.split()[0] == f"#{index + 101}"
        else:
            assert caption.text in ("pedestrian 90%", "pedestrian", str(index + 1))
    assert len(layout) == 45 and coverage.max() == 1


def test_separate_objects_have_full_captions(monkeypatch):
    layout = draw_rectangles(monkeypatch, [(0, 0, 12, 12), (200, 100, 300, 200)], (200, 300), True)
    assert [caption.text for caption in layout] == ["#101 pedestrian 90%", "#102 pedestrian 90%"]


def test_caption_is_cropped_to_small_image(monkeypatch):
    assert len(draw_rectangles(monkeypatch, [(1, 1, 7, 7)], (8, 8))) == 1
