"""The paths, config and metrics in a training run's output directory."""

import json
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from ..atomic_write import write_bytes_atomically
from ..config import clone_mutable_config
from ..errors import UserError


class RunDirectory:
    """The paths of the files in a run directory. None of them needs to exist."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.json"
        self.last = self.path / "model_last.pth"  # includes the optimizer state
        self.best = self.path / "model_best.pth"
        self.final = self.path / "model_final.pth"
        self.earlier = self.path / "model_earlier.pth"  # the final weights before an extension
        self.inference = self.path / "inference"
        self.report = self.path / "report"
        self.curves = self.path / "curves.png"
        self.training_batch = self.path / "training_batch.jpg"
        self.validation = self.path / "validation.jpg"

    @classmethod
    def find_by_config(cls, config_file: str | Path | None) -> "RunDirectory | None":
        """Return the run directory whose training wrote `config_file`, or None."""
        config_path = Path(config_file or "")
        run_directory = cls(config_path.parent)
        if config_path == run_directory.config and run_directory._has_training_outputs():
            return run_directory
        return None

    @classmethod
    def from_path(cls, path: Path) -> "RunDirectory":
        """Return the run directory that is `path`, or that contains the file `path`."""
        reject_onnx_path(path)
        run_directory = cls(path.parent if path.is_file() else path)
        if not run_directory.config.is_file():
            raise UserError(f"{run_directory.path} is not a run directory: it has no config.yaml.")
        return run_directory

    def list_checkpoints(self) -> list[Path]:
        return sorted([*self.path.glob("model_*.pth"), *self.path.glob("model_*.safetensors")])

    def has_run_files(self) -> bool:
        """Whether the directory contains a config, metrics or a checkpoint."""
        return self.config.exists() or self._has_training_outputs()

    def find_final_weights(self) -> Path:
        """Return the path of the final weights. Raise `UserError` if the run is unfinished."""
        for path in (self.final, self.path / "model_final.safetensors"):
            if path.is_file():
                return path
        raise UserError(
            f"The run in {self.path} is unfinished: it has no {self.final.name}. Finish it with "
            "`train --resume`, or name a checkpoint: "
            f"{', '.join(map(str, self.list_checkpoints()))}"
        )

    def write_config(self, cfg: CfgNode) -> None:
        """Write config.yaml without MODEL.DEVICE.

        MODEL.WEIGHTS is stored as MODEL.INITIAL_WEIGHTS, so that loading the config never
        mistakes the initial weights for the trained ones.
        """
        stored_cfg = clone_mutable_config(cfg)
        stored_cfg.MODEL.INITIAL_WEIGHTS = cfg.MODEL.WEIGHTS
        stored_cfg.MODEL.WEIGHTS = ""
        del stored_cfg.MODEL["DEVICE"]
        write_bytes_atomically(self.config, stored_cfg.dump(allow_unicode=True).encode())

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return the entries of metrics.json, except a last line that a crash has truncated."""
        lines = self.metrics.read_text().split("\n")[:-1] if self.metrics.exists() else []
        return [json.loads(line) for line in lines]

    def trim_metrics(self, step: int) -> None:
        """Delete the entries from iteration `step` on, which a resumed run repeats."""
        entries = (entry for entry in self.read_metrics() if entry["iteration"] < step)
        write_bytes_atomically(
            self.metrics, "".join(f"{json.dumps(entry)}\n" for entry in entries).encode()
        )

    def _has_training_outputs(self) -> bool:
        return self.metrics.exists() or bool(self.list_checkpoints())


def reject_onnx_path(path: str | Path) -> None:
    """Raise `UserError` if `path` is an ONNX file, for operations that need PyTorch weights."""
    if Path(path).suffix.lower() == ".onnx":
        raise UserError(f"{path} is an exported file. This operation needs its run directory.")
