"""Checks for PyTorch and Detectron2. setup.py runs this file, so it has no relative imports."""

from importlib.util import find_spec

MIN_TORCH_VERSION = "2.7"
CUDA_PACKAGES = "cuda-nvcc cuda-libraries-dev cxx-compiler"  # on conda-forge


def check_torch() -> None:
    """Raise `ImportError` if PyTorch is older than `MIN_TORCH_VERSION`."""
    import torch

    if torch.__version__ < MIN_TORCH_VERSION:  # `TorchVersion` compares by version, not as text.
        raise ImportError(
            f"MP-PolarMask needs PyTorch {MIN_TORCH_VERSION} or later, not {torch.__version__}."
        )


def check_detectron2() -> None:
    """Raise `ImportError` if Detectron2 is not installed."""
    if find_spec("detectron2") is None:
        raise ImportError(
            "MP-PolarMask needs Detectron2, which is not on PyPI. Run `make setup` in a checkout, "
            "build Detectron2 from source, or on Python 3.12 or 3.13 install conda-forge's."
        )
