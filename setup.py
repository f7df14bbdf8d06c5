"""Builds the extension and puts the configs in the wheel. The metadata is in pyproject.toml."""

import os
import runpy
import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup

try:
    import torch
    from torch.utils import cpp_extension
except ImportError:
    sys.exit(
        "MP-PolarMask is compiled against your PyTorch. Install Detectron2 first (see "
        "docs/deployment.md), then run: pip install --no-build-isolation ."
    )

PROJECT_DIRECTORY = Path("projects/MPPolarMask")
SOURCE_DIRECTORY = PROJECT_DIRECTORY / "mp_polarmask/csrc"
REQUIREMENTS = runpy.run_path(str(PROJECT_DIRECTORY / "mp_polarmask/requirements.py"))
try:
    REQUIREMENTS["check_torch"]()
except ImportError as error:
    sys.exit(str(error))


def create_extension() -> Extension:
    """Describe `mp_polarmask._C`. It includes the CUDA kernels if FORCE_CUDA is 1, or if there is a
    CUDA toolkit, a CUDA build of PyTorch, and either a GPU or TORCH_CUDA_ARCH_LIST."""
    # PyTorch's conda packages include nvcc, but not the CUDA headers.
    cuda_home = cpp_extension.CUDA_HOME
    has_headers = cuda_home and any(
        any(Path(cuda_home).glob(f"{directory}/cuda_runtime.h"))
        for directory in ("include", "targets/*/include")
    )
    can_build_cuda = has_headers and torch.version.cuda is not None
    with_cuda = os.environ.get("FORCE_CUDA") == "1" or (
        can_build_cuda and (torch.cuda.is_available() or "TORCH_CUDA_ARCH_LIST" in os.environ)
    )
    print(f"MP-PolarMask: building {'CPU and CUDA' if with_cuda else 'CPU'} kernels")
    if torch.cuda.is_available() and not has_headers:
        print(f"MP-PolarMask: the CUDA kernels require {REQUIREMENTS['CUDA_PACKAGES']}")
    sources = list(SOURCE_DIRECTORY.rglob("*.cpp"))
    if with_cuda:
        sources += SOURCE_DIRECTORY.rglob("*.cu")
    # at::parallel_for is defined in a header, and without -fopenmp it runs on one thread.
    has_openmp = sys.platform == "linux" and torch.backends.openmp.is_available()
    openmp_flags = ["-fopenmp"] if has_openmp else []
    extension_class = cpp_extension.CUDAExtension if with_cuda else cpp_extension.CppExtension
    return extension_class(
        "mp_polarmask._C",
        sorted(map(str, sources)),
        depends=sorted(map(str, SOURCE_DIRECTORY.rglob("*.h"))),
        # Fused multiply-add would make the CPU and CUDA kernels round differently.
        extra_compile_args={
            "cxx": ["-O3", "-g0", "-ffp-contract=off", "-fno-trapping-math", *openmp_flags],
            "nvcc": ["-O3", "--fmad=false"],
        },
        extra_link_args=openmp_flags,
    )


setup(
    packages=[*find_packages(str(PROJECT_DIRECTORY)), "mp_polarmask.configs"],
    package_dir={"": str(PROJECT_DIRECTORY), "mp_polarmask.configs": "configs"},
    package_data={
        "mp_polarmask.configs": ["*.yaml"],
        "mp_polarmask": ["py.typed", "starter/*", "evaluation/report/*.html"],
    },
    include_package_data=False,
    ext_modules=[create_extension()],
    cmdclass={"build_ext": cpp_extension.BuildExtension.with_options(no_python_abi_suffix=True)},
)
