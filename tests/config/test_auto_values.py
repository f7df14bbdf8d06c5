"""A config keeps user-set values apart from auto-selected ones, however they are set."""

import pickle
from functools import reduce

import pytest
import yaml
from detectron2.config import CfgNode, get_cfg
from helpers import MODEL, ROOT, create_coco_dataset, save_json
from make_shapes import write_split

from mp_polarmask import UserError, add_mp_polarmask_config, fit_config, get_config
from mp_polarmask.checkpoint.model_loading import load_model_artifact
from mp_polarmask.config import AUTO
from mp_polarmask.config.auto_values import (
    DETECTIONS_PER_IMAGE,
    FLIP,
    MASK_HEAD_ENABLED,
    SCORE_THRESH_PREDICT,
    get_config_value,
    is_auto_selected,
)
from mp_polarmask.config.node import flatten_settings

STORED_RUN = ROOT / "tests/runs/version_2/plain"
MERGE_METHODS = [
    "file",
    "base_file",
    "overrides",
    "merge_from_list",
    "merge_from_file",
    "merge_from_other_cfg",
    "attribute",
    "detectron2_cfg",
]


def load_with_settings(base, settings, method, directory):
    """Return the config file `base` with `settings`, by dotted key, applied through `method`."""
    overrides = [item for pair in settings.items() for item in pair]
    tree = {}
    for key, value in settings.items():
        *sections, name = key.split(".")
        reduce(lambda node, section: node.setdefault(section, {}), sections, tree)[name] = value
    (directory / "settings.yaml").write_text(yaml.safe_dump(tree))
    (directory / "child.yaml").write_text(yaml.safe_dump(tree | {"_BASE_": str(base)}))
    (directory / "grandchild.yaml").write_text("_BASE_: child.yaml")
    if method in ("file", "base_file"):
        return get_config(directory / ("child.yaml" if method == "file" else "grandchild.yaml"))
    if method == "detectron2_cfg":
        cfg = get_cfg()
        add_mp_polarmask_config(cfg)
        cfg.merge_from_file(str(directory / "grandchild.yaml"))
        return cfg
    cfg = get_config(base, overrides if method == "overrides" else [])
    if method == "merge_from_list":
        cfg.merge_from_list(overrides)
    elif method == "merge_from_file":
        cfg.merge_from_file(str(directory / "settings.yaml"))
    elif method == "merge_from_other_cfg":
        cfg.merge_from_other_cfg(CfgNode(tree))
    elif method == "attribute":
        for key, value in settings.items():
            section, _, name = key.rpartition(".")
            setattr(get_config_value(cfg, section), name, value)
    return cfg


@pytest.fixture(scope="module")
def thin_labels(tmp_path_factory):
    directory = tmp_path_factory.mktemp("thin")
    write_split(directory, "train", "worms", count=4, size=160, seed=0)
    return str(directory / "train.json")


@pytest.fixture
def box_labels(tmp_path):
    return save_json(tmp_path / "boxes.json", create_coco_dataset(tmp_path))


@pytest.mark.parametrize("method", MERGE_METHODS)
def test_user_set_values_equal_to_defaults_are_kept(thin_labels, tmp_path, method):
    base = ROOT / "configs/finetune.yaml"
    data = {"DATASETS.TRAIN_JSON": thin_labels}
    settings = {
        "INPUT.MOSAIC": 0.5,
        "INPUT.SCALE_JITTER": (0.6, 1.25),
        f"{MODEL}.NMS_THRESH": 0.5,
        FLIP: "horizontal",
    }
    cfg = fit_config(load_with_settings(base, data | settings, method, tmp_path))
    assert {key: get_config_value(cfg, key) for key in settings} == settings
    assert cfg.MODEL.MP_POLARMASK.ASSEMBLY == "envelope"

    cfg = fit_config(load_with_settings(base, data | {MASK_HEAD_ENABLED: False}, method, tmp_path))
    assert (
        get_config_value(cfg, MASK_HEAD_ENABLED) is False
        and cfg.MODEL.MP_POLARMASK.ASSEMBLY == "union"
    )


@pytest.mark.parametrize("method", MERGE_METHODS)
def test_user_set_value_equal_to_auto_selected_value_is_kept(tmp_path, method):
    settings = {DETECTIONS_PER_IMAGE: 100, "MODEL.WEIGHTS": str(STORED_RUN / "model_final.pth")}
    cfg = load_model_artifact(
        load_with_settings(STORED_RUN / "config.yaml", settings, method, tmp_path)
    ).cfg
    assert cfg.TEST.DETECTIONS_PER_IMAGE == 100
    assert cfg.MODEL.MP_POLARMASK.TOPK_CANDIDATES == -1  # Its auto-selected limit is removed.


@pytest.mark.parametrize("method", MERGE_METHODS)
def test_user_set_epochs_replace_an_auto_selected_schedule(box_labels, tmp_path, method):
    settings = ["DATASETS.TRAIN_JSON", box_labels, "SOLVER.ITER_RANGE", (1, 1000)]
    settings += ["DATASETS.VAL_FRACTION", 0, "SOLVER.IMS_PER_BATCH", 3, "INPUT.CROP_ZOOM", 0]
    (tmp_path / "run.yaml").write_text(fit_config(get_config("finetune_R_18", settings)).dump())
    cfg = load_with_settings(tmp_path / "run.yaml", {"SOLVER.EPOCHS": 10}, method, tmp_path)
    solver_cfg = fit_config(cfg).SOLVER
    assert (solver_cfg.MAX_ITER, solver_cfg.WARMUP_ITERS) == (10, 2)


def test_auto_selected_marks_survive_clone_pickle_and_dump(tmp_path):
    cfg = get_config(STORED_RUN / "config.yaml")
    cfg.TEST.DETECTIONS_PER_IMAGE = 100
    (tmp_path / "dumped.yaml").write_text(cfg.dump())
    copies = [cfg.clone(), pickle.loads(pickle.dumps(cfg)), get_config(tmp_path / "dumped.yaml")]
    for copied_cfg in copies:
        assert copied_cfg == cfg
        assert is_auto_selected(copied_cfg, SCORE_THRESH_PREDICT)
        assert not is_auto_selected(copied_cfg, DETECTIONS_PER_IMAGE)


def test_merging_checks_types_and_accepts_user_added_sections():
    cfg = get_config("finetune")
    cfg.MODEL.CUSTOM = CfgNode({"WIDTH": 1})
    cfg.merge_from_other_cfg(CfgNode({"MODEL": {"CUSTOM": {"WIDTH": 2}}}))
    cfg.SOLVER.merge_from_list(["MAX_ITER", "7"])
    assert (cfg.MODEL.CUSTOM.WIDTH, cfg.SOLVER.MAX_ITER) == (2, 7)
    for key, value in [("SOLVER.BASE_LR", "high"), ("SOLVER.IMS_PER_BATCH", AUTO)]:
        with pytest.raises(ValueError, match="Type mismatch"):
            cfg.merge_from_list([key, value])


@pytest.mark.parametrize("name", ["finetune_dino", "finetune_R_18", "finetune_R_18_semiconv"])
def test_default_config_is_auto_wherever_a_fine_tuning_config_differs(name):
    expected = dict(flatten_settings(get_config(name)))
    for key, value in flatten_settings(get_config("finetune")):
        assert value in (AUTO, expected[key]), key


def test_get_config_names_full_key_of_partial_key():
    with pytest.raises(UserError, match=r"Use MODEL\.MP_POLARMASK\.CARVING\.ENABLED"):
        get_config("finetune", ["CARVING.ENABLED", True])
