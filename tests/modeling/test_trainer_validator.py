import pytest
import torch
from detectron2.modeling import build_model
from detectron2.solver import build_optimizer as build_detectron2_optimizer
from helpers import build_targets, make_box_polygon

from mp_polarmask import build_optimizer, get_config


@pytest.mark.parametrize(
    ("builder", "expected_count"), [(build_detectron2_optimizer, 1), (build_optimizer, 0)]
)
def test_solver_keys_warning_is_logged_once_and_only_for_another_optimizer(
    shapes_directory, caplog, builder, expected_count
):
    cfg = get_config(
        shapes_directory / "tiny.yaml", ["MODEL.DEVICE", "cpu", "SOLVER.WARMUP_ITERS", 0]
    )
    model = build_model(cfg)
    optimizer = builder(cfg, model)
    inputs = {
        "image": torch.zeros(3, 64, 64),
        **build_targets([make_box_polygon(4, 6, 50, 40)], size=(64, 64)),
    }
    for _ in range(2):
        sum(model([inputs]).values()).backward()
        optimizer.step()
    assert caplog.text.count("ignores SOLVER.OPTIMIZER") == expected_count
