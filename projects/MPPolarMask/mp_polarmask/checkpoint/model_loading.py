"""Loads configs and checkpoints, and resolves a model's weights and score threshold."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.modeling import build_model

from ..config import apply_overrides, clone_mutable_config, list_builtin_configs, read_config
from ..config.auto_values import (
    DETECTIONS_PER_IMAGE,
    SCORE_THRESH_PREDICT,
    SCORE_THRESH_TEST,
    TEST_SIZES,
    TOPK_CANDIDATES,
    is_auto,
    reset_auto_values,
    set_auto_test_sizes,
    set_auto_value,
    set_fallback_values,
)
from ..config.finetuning import (
    has_envelope_weights,
    has_vit_weights,
    resolve_backbone_keys,
    resolve_mask_keys,
)
from ..data.split import SplitAssignment
from ..errors import UserError
from ..modeling.backbone.pretrained import download_state_dict
from .migrations import migrate_checkpoint, migrate_config, recover_version_1_split
from .run_directory import RunDirectory, reject_onnx_path
from .serialization import Checkpoint, deserialize_split, load_weights_strictly, read_checkpoint

BUNDLED_MODEL_DIRECTORY = Path(__file__).parents[1] / "starter"
_DEFAULT_TEST_SIZE = 512

logger = logging.getLogger(__name__)


def get_config(config: str | Path, overrides: Sequence[Any] = ()) -> CfgNode:
    """Load a config, and migrate it to the current format version.

    Args:
        config: the path of a YAML file, or the name of a built-in config, such as "finetune".
        overrides: `KEY, VALUE, ...` pairs, which are applied last.
    """
    cfg = read_config(config)
    migrate_config(cfg, Path(config))
    apply_overrides(cfg, overrides)
    return cfg


def load_checkpoint(name: str | Path) -> Checkpoint:
    """Read the checkpoint at the path or URL `name`, and migrate it to the current format."""
    reject_onnx_path(name)
    checkpoint = read_checkpoint(name)
    migrate_checkpoint(checkpoint, Path(name))
    if vit_name := checkpoint.get("frozen_vit"):
        checkpoint["model"] = _download_frozen_vit(vit_name) | checkpoint["model"]
    return checkpoint


def load_split_assignment(checkpoint: Checkpoint, name: str | Path) -> SplitAssignment:
    """Return the split assignment of `checkpoint`, read from `name`. It is empty if unknown."""
    if "history" in checkpoint:
        return deserialize_split(checkpoint["history"])
    is_run_checkpoint = "format_version" in checkpoint and "graph" not in checkpoint
    return recover_version_1_split(Path(name)) if is_run_checkpoint else SplitAssignment()


@dataclass
class ModelArtifact:
    """Weights, and a config in which every key that prediction reads is resolved."""

    cfg: CfgNode
    checkpoint: Checkpoint

    @property
    def class_names(self) -> list[str]:
        model_cfg = self.cfg.MODEL.MP_POLARMASK
        return [str(name) for name in model_cfg.CLASS_NAMES or range(model_cfg.NUM_CLASSES)]

    @property
    def category_ids(self) -> list[int]:
        model_cfg = self.cfg.MODEL.MP_POLARMASK
        return list(model_cfg.CATEGORY_IDS or range(model_cfg.NUM_CLASSES))

    @property
    def is_exported(self) -> bool:
        return "graph" in self.checkpoint

    @property
    def is_version_1_export(self) -> bool:
        """Such a file outputs only the final polygons: no dense maps, centers or rays."""
        return self.is_exported and self.checkpoint["format_version"] == 1

    def build_model(self) -> Any:
        """Build the PyTorch model in evaluation mode, and load the weights."""
        reject_onnx_path(self.cfg.MODEL.WEIGHTS)
        model = build_model(self.cfg).eval()
        load_weights_strictly(model, self.checkpoint, self.cfg.MODEL.WEIGHTS)
        return model


def load_model_artifact(
    source: str | Path | CfgNode | None,
    threshold: float | None = None,
    overrides: Sequence[Any] = (),
) -> ModelArtifact:
    """Load a model's config and weights, and resolve its score threshold.

    Args:
        source: a run directory, a checkpoint in one, a config (path, name or `CfgNode`), an ONNX
            file, or None for the bundled pretrained model.
        threshold: the value for SCORE_THRESH_TEST. If None, an ONNX file and a `CfgNode` keep
            their value, and the other sources use SCORE_THRESH_PREDICT.
        overrides: `KEY, VALUE, ...` config overrides. Ignored if `source` is a `CfgNode`.
    """
    validate_threshold(threshold)
    if source is None:
        logger.warning("No model was named: using the bundled model, which detects only people.")
    is_config = isinstance(source, CfgNode)
    if not is_config and Path(source or "").suffix.lower() == ".onnx":
        return _load_onnx_artifact(Path(str(source)), threshold, overrides)
    cfg = (
        clone_mutable_config(source)
        if is_config
        else _load_source_config(Path(source or BUNDLED_MODEL_DIRECTORY), overrides)
    )
    if not cfg.MODEL.WEIGHTS:
        raise UserError(
            "No weights. Set MODEL.WEIGHTS to a trained model, such as model_final.pth."
        )
    checkpoint = load_checkpoint(cfg.MODEL.WEIGHTS)
    model_cfg = cfg.MODEL.MP_POLARMASK
    resolve_mask_keys(cfg, prefers_mask_head=has_envelope_weights(checkpoint["model"]))
    resolve_backbone_keys(cfg, prefers_vit=has_vit_weights(checkpoint["model"]))
    _apply_checkpoint_metadata(cfg, checkpoint)
    has_threshold = not is_auto(cfg, SCORE_THRESH_PREDICT)
    set_fallback_values(cfg)
    if threshold is None and not is_config and SCORE_THRESH_TEST not in overrides[::2]:
        threshold = model_cfg.SCORE_THRESH_PREDICT
        if not has_threshold:
            logger.warning("These weights were not validated: using threshold %s.", threshold)
    if threshold is not None:
        model_cfg.SCORE_THRESH_TEST = threshold
    return ModelArtifact(cfg, checkpoint)


def validate_threshold(threshold: float | None) -> None:
    if threshold is not None and not 0 <= threshold <= 1:
        raise UserError(f"The threshold must be between 0 and 1, not {threshold}.")


def _load_source_config(path: Path, overrides: Sequence[Any]) -> CfgNode:
    """Load the config of a run directory, checkpoint or config `path`, with MODEL.WEIGHTS set."""
    if path.suffix in (".yaml", ".yml") or (
        str(path) in list_builtin_configs() and not path.exists()
    ):
        cfg = get_config(path, overrides)
        run_directory = RunDirectory.find_by_config(path)
    else:
        run_directory = RunDirectory.from_path(path)
        if path.is_file():
            return get_config(run_directory.config, ["MODEL.WEIGHTS", path, *overrides])
        cfg = get_config(run_directory.config, overrides)
    if run_directory and "MODEL.WEIGHTS" not in overrides[::2]:
        cfg.MODEL.WEIGHTS = str(run_directory.find_final_weights())
    return cfg


def _load_onnx_artifact(
    path: Path, threshold: float | None, overrides: Sequence[Any]
) -> ModelArtifact:
    from .onnx_metadata import read_onnx_metadata, read_onnx_model  # Defers the import of onnx.

    cfg, checkpoint = read_onnx_metadata(read_onnx_model(path), path, overrides)
    if threshold is not None:
        cfg.MODEL.MP_POLARMASK.SCORE_THRESH_TEST = threshold
    return ModelArtifact(cfg, checkpoint)


def _download_frozen_vit(name: str) -> dict[str, Any]:
    """Download the frozen ViT weights that a packed model, such as the bundled one, lacks."""
    try:
        return {
            f"backbone.bottom_up.vit.{key}": tensor
            for key, tensor in download_state_dict(name).items()
        }
    except UserError as error:
        raise UserError(
            f"The model needs {name} (88 MB) from the Hugging Face hub, once. Connect, or "
            f"copy the hub's cache (HF_HOME). {error.__cause__}"
        ) from error


def _apply_checkpoint_metadata(cfg: CfgNode, checkpoint: Checkpoint) -> None:
    """Copy the checkpoint's classes and settings to the config keys that are not user-set."""
    model_cfg = cfg.MODEL.MP_POLARMASK
    if class_names := checkpoint.get("class_names"):
        if model_cfg.CLASS_NAMES not in ([], class_names):
            raise UserError(
                f"{cfg.MODEL.WEIGHTS} knows the classes {class_names}, not {model_cfg.CLASS_NAMES}."
            )
        if not model_cfg.CLASS_NAMES:
            model_cfg.CLASS_NAMES, model_cfg.NUM_CLASSES = class_names, len(class_names)
        model_cfg.CATEGORY_IDS = model_cfg.CATEGORY_IDS or checkpoint.get("category_ids", [])
    settings = dict(checkpoint.get("settings", {}))
    checkpoint_keys = [SCORE_THRESH_PREDICT, *settings] if "settings" in checkpoint else []
    reset_auto_values(cfg, TOPK_CANDIDATES, DETECTIONS_PER_IMAGE, *checkpoint_keys)
    set_auto_test_sizes(cfg, *(settings.pop(key, _DEFAULT_TEST_SIZE) for key in TEST_SIZES))
    for key, value in settings.items():
        set_auto_value(cfg, key, value)
