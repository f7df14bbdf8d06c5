"""Loads the compiled kernels. Without CUDA kernels, CUDA tensors fall back to the CPU kernels."""

import logging
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..requirements import CUDA_PACKAGES

_REBUILD_COMMAND = (
    "pip install --no-build-isolation --no-deps --force-reinstall <MP-PolarMask's source>"
)
_CUDA_OPERATOR_NAMES = (
    "apply_batched_nms",
    "cast_rays",
    "compute_mask_boxes",
    "rasterize_polygons",
    "rasterize_rois",
)

try:
    torch.ops.load_library(str(Path(__file__).parents[1] / "_C.so"))
except OSError as error:
    raise ImportError(
        "MP-PolarMask's extension is missing, or was built for a PyTorch version other than "
        f"{torch.__version__}. Rebuild it: {_REBUILD_COMMAND}"
    ) from error

native = torch.ops.mp_polarmask
HAS_CUDA_KERNELS = torch._C._dispatch_has_kernel_for_dispatch_key("mp_polarmask::cast_rays", "CUDA")


def move_tensors_to_cpu(arguments: Iterable[Any]) -> list[Any]:
    """Return an operator's arguments with every tensor on the CPU."""
    return [value.cpu() if isinstance(value, Tensor) else value for value in arguments]


def _run_on_cpu(operator: Any, *arguments: Any) -> Tensor | tuple[Tensor, ...]:
    """Run the CPU kernel, and copy its outputs to the device of the first argument."""
    _warn_about_cpu_fallback()
    outputs = operator(*move_tensors_to_cpu(arguments))
    device = arguments[0].device
    if isinstance(outputs, Tensor):
        return outputs.to(device)
    return tuple(output.to(device) for output in outputs)


@cache  # Warns once per process.
def _warn_about_cpu_fallback() -> None:
    logging.getLogger(__name__).warning(
        "MP-PolarMask was built without CUDA kernels. The network runs on the GPU, but NMS, masks "
        "and training targets are computed on the CPU, and each of them synchronizes the GPU. "
        "For full speed, run `make setup` in a checkout. Or, in a conda environment: "
        "conda install -c conda-forge %s cuda-version=%s; then FORCE_CUDA=1 %s",
        CUDA_PACKAGES,
        torch.version.cuda,
        _REBUILD_COMMAND,
    )


if not HAS_CUDA_KERNELS:
    for _name in _CUDA_OPERATOR_NAMES:
        _operator = getattr(native, _name).default
        torch.library.impl(f"mp_polarmask::{_name}", "CUDA", partial(_run_on_cpu, _operator))
