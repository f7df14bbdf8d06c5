import subprocess
import sys

import pytest
import torch
from detectron2.modeling import build_model
from helpers import build_targets, make_box_polygon

from mp_polarmask import get_config
from mp_polarmask.modeling.training_batch import TrainingBatch

# As in the manual: no `if __name__ == "__main__"`, so a worker that imported it would train again.
SCRIPT = """
import multiprocessing
from mp_polarmask import get_config
from mp_polarmask.engine.training import train

multiprocessing.set_start_method("forkserver", force=True)
print("started")
overrides = ["DATASETS.TRAIN_JSON", "{shapes}/train.json"]
overrides += ["DATASETS.VAL_JSON", "{shapes}/val.json"]
overrides += ["SOLVER.MAX_ITER", 2, "DATALOADER.NUM_WORKERS", 1, "OUTPUT_DIR", "run"]
assert "segm" in train(get_config("{shapes}/tiny.yaml", overrides))
"""


def test_workers_run_from_unguarded_script_under_forkserver(shapes_directory, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT.format(shapes=shapes_directory))
    process = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("started") == 1 and "Traceback" not in process.stderr


def make_inputs():
    torch.manual_seed(0)
    return [
        {"image": torch.randint(256, (3, *size), dtype=torch.uint8)}
        | build_targets(
            [make_box_polygon(4, 6, 30, 40)], crowds=[[make_box_polygon(0, 0, 9, 9)]], size=size
        )
        for size in [(64, 90), (70, 40)]
    ]


def compute_losses(cfg, inputs):
    torch.manual_seed(0)
    return {name: loss.item() for name, loss in build_model(cfg)(inputs).items()}


def test_collated_batch_and_input_list_give_equal_losses(shapes_directory):
    cfg = get_config(shapes_directory / "tiny.yaml", ["MODEL.DEVICE", "cpu"])
    inputs = make_inputs()
    assert compute_losses(cfg, TrainingBatch.from_inputs(inputs)) == compute_losses(cfg, inputs)


def test_class_weight_scales_only_classification_loss(shapes_directory):
    cfg = get_config(shapes_directory / "tiny.yaml", ["MODEL.DEVICE", "cpu"])
    expected = compute_losses(cfg, make_inputs())
    expected["loss_cls"] *= 2
    cfg.MODEL.MP_POLARMASK.LOSS.CLASS_WEIGHT = 2.0
    assert compute_losses(cfg, make_inputs()) == pytest.approx(expected)


def test_compiled_training_traces_one_graph_with_equal_losses(shapes_directory):
    graphs = []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    cfg = get_config(shapes_directory / "tiny.yaml", ["MODEL.DEVICE", "cpu"])
    expected = compute_losses(cfg, make_inputs())
    cfg.SOLVER.COMPILE = True
    with torch.compiler.set_stance(force_backend=record_graph):
        assert compute_losses(cfg, make_inputs()) == pytest.approx(expected, rel=1e-4)
    assert len(graphs) == 1
