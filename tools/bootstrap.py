"""Selects or creates a Python environment with Detectron2, and builds MP-PolarMask into it.

It writes `.bootstrap/python`, which runs that Python. It needs only the standard library and pip.
"""

import asyncio
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from install_detectron2 import install_detectron2

ROOT = Path(__file__).resolve().parents[1]
STATE = ROOT / ".bootstrap"
VENV = ROOT / ".venv"
INSTALLERS = STATE / "installers"
PACKAGE = ROOT / "projects/MPPolarMask/mp_polarmask"
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
VENV_PYTHON = VENV / "bin/python"
SITE_PACKAGES = VENV / f"lib/python{PYTHON_VERSION}/site-packages"


def has_gpu() -> bool:
    smi = shutil.which("nvidia-smi")
    return smi is not None and subprocess.run([smi, "-L"], capture_output=True).returncode == 0


def run_if_changed(step_name: str, inputs: list[object], step: Callable[[], None]) -> None:
    """Run `step`, unless its last successful run had the same `inputs`."""
    stamp = STATE / f"{step_name}.sha256"
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()
    if not stamp.exists() or stamp.read_text() != digest:
        stamp.unlink(missing_ok=True)
        step()
        stamp.write_text(digest)


def run_quietly(*command: str | Path) -> str:
    """Return the command's output. If it fails, exit with that output."""
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        sys.exit(result.stdout)
    return result.stdout


async def install_python() -> None:
    from rattler import VirtualPackage, install, solve

    # The build string excludes the free-threaded interpreter.
    specs = [f"python {PYTHON_VERSION}.* *_cp{PYTHON_VERSION.replace('.', '')}"]
    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(records, VENV, show_progress=False)


def install_environment(groups: list[str]) -> None:
    """Install Python and Detectron2 from conda-forge, and all other libraries from PyPI."""
    print(f"Installing Python {PYTHON_VERSION} and the libraries into {VENV} ...", flush=True)
    pip = [sys.executable, "-m", "pip", "install"]
    run_quietly(*pip, "--upgrade", "--target", INSTALLERS, "py-rattler", "uv")
    sys.path.insert(0, str(INSTALLERS))
    if not VENV_PYTHON.exists():
        asyncio.run(install_python())
    uv = [str(INSTALLERS / "bin/uv"), "pip", "install", f"--python={VENV_PYTHON}"]
    if sys.dont_write_bytecode:  # Otherwise every start would compile PyTorch again.
        uv.append("--compile-bytecode")
    run_quietly(*uv, "-r", "pyproject.toml", "--extra=test", *(f"--group={g}" for g in groups))
    asyncio.run(install_detectron2(SITE_PACKAGES))


def prepare_python() -> Path:
    """Return the active Python if it has the user's Detectron2, else that of an up-to-date VENV."""
    if find_spec("detectron2") and Path(sys.prefix).resolve() != VENV.resolve():
        return Path(sys.executable)
    if any(VENV.glob("conda-meta/detectron2-*")):
        print(f"{VENV} is from an earlier release. Delete it to move to Python {PYTHON_VERSION}.")
        return VENV_PYTHON
    if not VENV_PYTHON.exists():
        for stamp in STATE.glob("*.sha256"):
            stamp.unlink()
    elif not SITE_PACKAGES.exists():
        sys.exit(
            f"{VENV} is not a Python {PYTHON_VERSION} environment. Delete it, or activate an "
            "environment that has Detectron2."
        )
    needs_nvcc = has_gpu() or os.environ.get("FORCE_CUDA") == "1"
    groups = ["build", "detectron2", *(["cuda"] if needs_nvcc else [])]
    sources = [ROOT / "pyproject.toml", ROOT / "tools/install_detectron2.py"]
    inputs: list[object] = [groups, *map(Path.read_bytes, sources)]
    run_if_changed("environment", inputs, lambda: install_environment(groups))
    return VENV_PYTHON


def write_runner(python: Path) -> Path:
    lines = ["#!/bin/sh", f'export PATH={shlex.quote(str(python.parent))}:"$PATH"']
    nvcc = next(SITE_PACKAGES.glob("nvidia/cu*/bin/nvcc"), None)
    if nvcc and python == VENV_PYTHON:
        lines.append(f"export CUDA_HOME={shlex.quote(str(nvcc.parents[1]))}")
        # The wheel has only the versioned file name, which the linker's -lcudart does not find.
        library = next(nvcc.parents[1].glob("lib/libcudart.so.*"))
        if not (link := library.with_name("libcudart.so")).exists():
            link.symlink_to(library.name)
    runner = STATE / "python"
    runner.write_text("\n".join([*lines, f'exec {shlex.quote(str(python))} "$@"', ""]))
    runner.chmod(0o755)
    return runner


def install_package(runner: Path) -> None:
    print("Compiling the extension, about a minute ...", flush=True)
    pip = [str(runner), "-m", "pip", "install"]
    output = run_quietly(*pip, "-v", "--no-build-isolation", "-e", f"{ROOT}[test]")
    messages = {line.strip() for line in output.splitlines() if "MP-PolarMask: build" in line}
    print(*sorted(messages), sep="\n")


def build_extension(runner: Path) -> None:
    sources = [runner, ROOT / "setup.py", ROOT / "pyproject.toml"]
    sources += sorted(PACKAGE.glob("csrc/**/*.*"))
    inputs: list[object] = [
        run_quietly(runner, "-c", "import importlib.metadata as m; print(m.version('torch'))"),
        has_gpu(),
        shutil.which("nvcc"),
        *map(os.environ.get, ["CUDA_HOME", "FORCE_CUDA", "TORCH_CUDA_ARCH_LIST"]),
        *map(Path.read_bytes, sources),
    ]
    if not (PACKAGE / "_C.so").exists():
        (STATE / "extension.sha256").unlink(missing_ok=True)
    run_if_changed("extension", inputs, lambda: install_package(runner))


if __name__ == "__main__":
    os.chdir(ROOT)
    STATE.mkdir(exist_ok=True)
    build_extension(write_runner(prepare_python()))
