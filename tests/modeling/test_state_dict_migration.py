"""Weights with the keys of earlier releases load through every entry point.

The tests of the other migrations cover prediction, resuming and exported files of the same runs.
"""

import pytest
import safetensors.torch
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.modeling import build_model
from helpers import MODEL, ROOT

from mp_polarmask import get_config
from mp_polarmask.checkpoint.model_loading import BUNDLED_MODEL_DIRECTORY
from mp_polarmask.checkpoint.serialization import read_checkpoint
from mp_polarmask.engine.initial_weights import load_initial_weights
from mp_polarmask.modeling.state_dict_migration import migrate_state_dict

RUNS = ROOT / "tests/runs"
STORED_RUNS = ["version_1/plain", "version_1/carving", "version_2/plain", "version_2/carving"]


def build_stored_model(run_name, *overrides):
    """Return a stored run's config, and its model before any weights are loaded."""
    weights = ["MODEL.WEIGHTS", RUNS / run_name / "model_final.pth", "MODEL.DEVICE", "cpu"]
    cfg = get_config(RUNS / run_name / "config.yaml", [*weights, *overrides])
    return cfg, build_model(cfg)


def assert_has_stored_weights(model, path):
    """Compare by position, so that the order of parameters, which optimizers use, is tested too."""
    expected = torch.load(path)["model"]
    actual = model.state_dict()
    assert expected.keys() != actual.keys()
    for expected_tensor, actual_tensor in zip(expected.values(), actual.values(), strict=True):
        assert torch.equal(actual_tensor, expected_tensor)


@pytest.mark.parametrize("run_name", STORED_RUNS)
def test_detectron2_checkpointer_loads_old_keys(run_name):
    cfg, model = build_stored_model(run_name)
    DetectionCheckpointer(model).load(cfg.MODEL.WEIGHTS)
    assert_has_stored_weights(model, cfg.MODEL.WEIGHTS)


@pytest.mark.parametrize("run_name", STORED_RUNS)
def test_fine_tuning_loads_old_keys(run_name):
    cfg, model = build_stored_model(run_name)
    load_initial_weights(model, cfg, read_checkpoint(cfg.MODEL.WEIGHTS))
    assert_has_stored_weights(model, cfg.MODEL.WEIGHTS)


def test_wrapped_model_loads_old_keys_without_modifying_argument():
    cfg, model = build_stored_model("version_2/carving")
    stored = torch.load(cfg.MODEL.WEIGHTS)["model"]
    state_dict = {f"module.{key}": tensor for key, tensor in stored.items()}
    torch.nn.ModuleDict({"module": model}).load_state_dict(state_dict)
    assert_has_stored_weights(model, cfg.MODEL.WEIGHTS)
    assert "module.carver.steer.weight" in state_dict


def test_detectron2_checkpointer_skips_old_key_with_wrong_shape():
    cfg, model = build_stored_model("version_2/carving", f"{MODEL}.CARVING.DIMENSIONS", 4)
    DetectionCheckpointer(model).load(cfg.MODEL.WEIGHTS)
    expected = torch.load(cfg.MODEL.WEIGHTS)["model"]["carver.embed.0.weight"]
    assert torch.equal(model.mask_head.embedding_convs[0].weight, expected)


def test_bundled_model_keys_match_model():
    overrides = [
        "MODEL.WEIGHTS",
        BUNDLED_MODEL_DIRECTORY / "model_final.safetensors",
        "MODEL.DEVICE",
        "cpu",
    ]
    model = build_model(get_config(BUNDLED_MODEL_DIRECTORY / "config.yaml", overrides))
    weights = read_checkpoint(BUNDLED_MODEL_DIRECTORY / "model_final.safetensors")["model"]
    missing_keys, unexpected_keys = model.load_state_dict(weights, strict=False)
    assert not unexpected_keys
    assert all(".vit." in key for key in missing_keys)  # The frozen ViT blocks are downloaded.


def test_migrate_state_dict_is_idempotent():
    migrated = migrate_state_dict(
        safetensors.torch.load_file(BUNDLED_MODEL_DIRECTORY / "model_final.safetensors")
    )
    assert list(migrate_state_dict(migrated)) == list(migrated)
