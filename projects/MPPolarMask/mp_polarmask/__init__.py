"""Instance segmentation by multi-point polar contours, for Detectron2."""

from . import requirements

requirements.check_detectron2()
requirements.check_torch()

from .compatibility import install_jit_script_shim

install_jit_script_shim()

from importlib import import_module
from typing import TYPE_CHECKING

from detectron2.utils.file_io import PathManager

from . import data, modeling  # noqa: F401 (populates Detectron2's registries)
from .checkpoint.model_loading import get_config
from .config import add_mp_polarmask_config
from .data.input_images import read_pages
from .engine.auto_config import fit_config
from .errors import ResultError, UserError
from .inference.prediction import Prediction
from .inference.predictor import Predictor
from .solver.build import build_optimizer
from .structures.mask_crop import outlines

# The module in api/ of each name. They load libraries that `Predictor` does not need.
_LAZY_MODULES = {
    "annotate_boxes": "annotation",
    "evaluate_model": "evaluation",
    "export_model": "export",
    "inspect_dataset": "inspection",
    "predict_files": "prediction",
    "train_model": "training",
}

if TYPE_CHECKING:
    from .api.annotation import annotate_boxes
    from .api.evaluation import evaluate_model
    from .api.export import export_model
    from .api.inspection import inspect_dataset
    from .api.prediction import predict_files
    from .api.training import train_model
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.api.{_LAZY_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *_LAZY_MODULES]


PathManager.set_logging(False)  # iopath's telemetry prints a traceback on first use.

__all__ = [
    "Prediction",
    "Predictor",
    "ResultError",
    "UserError",
    "add_mp_polarmask_config",
    "annotate_boxes",
    "build_optimizer",
    "evaluate_model",
    "export_model",
    "fit_config",
    "get_config",
    "inspect_dataset",
    "outlines",
    "predict_files",
    "read_pages",
    "train_model",
]
