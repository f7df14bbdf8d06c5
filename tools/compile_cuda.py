"""Compiles the CUDA sources against the headers of any PyTorch build. It needs nvcc, but no GPU."""

import subprocess
import tempfile
from pathlib import Path

from torch.utils.cpp_extension import COMMON_NVCC_FLAGS, include_paths

SOURCE_DIRECTORY = Path(__file__).parents[1] / "projects/MPPolarMask/mp_polarmask/csrc/cuda"

if __name__ == "__main__":
    flags = ["-std=c++20", "--fmad=false", "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE", *COMMON_NVCC_FLAGS]
    flags += [f"-I{path}" for path in include_paths()]
    with tempfile.TemporaryDirectory() as directory:
        for source in sorted(SOURCE_DIRECTORY.glob("*.cu")):
            subprocess.run(
                ["nvcc", *flags, "-c", source, "-o", f"{directory}/kernel.o"], check=True
            )
            print(f"Compiled {source.name}")
