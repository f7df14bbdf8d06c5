"""Installs the Python files of conda-forge's Detectron2 for a Python that it has no build for.

MP-PolarMask uses none of Detectron2's compiled operators, so `detectron2._C` is left out.
"""

import re
import shutil
import tempfile
from pathlib import Path

# Only the Python files of this build are used, so its platform and Python version do not matter.
PACKAGE_SPEC = "detectron2 ==0.6 cpu_py312*"

_JIT_SCRIPT_SHIM = """\
import torch

# Detectron2 and fvcore call torch.jit.script on import.
if not hasattr(torch.jit, "script"):
    torch.jit.script = lambda function: function

"""
_MISSING_OPERATORS = '''\
"""Replaces detectron2._C in the modules that import it unconditionally."""


def __getattr__(name):
    raise AttributeError(
        f"detectron2._C.{name} is unavailable: this Detectron2 has no compiled operators. "
        "Build Detectron2 from source to use them."
    )
'''
_FAST_EVAL_API = "from pycocotools.cocoeval import COCOeval as COCOeval_opt\n"


def replace_pattern(path: Path, pattern: str, replacement: str) -> None:
    text, match_count = re.subn(pattern, replacement, path.read_text("utf-8"), flags=re.MULTILINE)
    if not match_count:
        raise ValueError(f"Cannot patch {path}: it has no match for {pattern!r}.")
    path.write_text(text, "utf-8")


def patch_package(package: Path) -> None:
    for extension in package.glob("_C.*.so"):
        extension.unlink()
    replace_pattern(package / "__init__.py", r"^(?=from \.utils\.env )", _JIT_SCRIPT_SHIM)
    (package / "_missing_operators.py").write_text(_MISSING_OPERATORS)
    for module_name in ("deform_conv", "roi_align_rotated", "rotated_boxes"):
        replace_pattern(
            package / f"layers/{module_name}.py",
            r"^from detectron2 import _C$",
            "from detectron2 import _missing_operators as _C",
        )
    (package / "evaluation/fast_eval_api.py").write_text(_FAST_EVAL_API)


async def install_detectron2(site_packages: Path) -> None:
    from rattler import Client, Gateway
    from rattler.package_streaming import download_and_extract

    results = await Gateway().query(["conda-forge"], ["linux-64"], [PACKAGE_SPEC], recursive=False)
    record = max((r for records in results for r in records), key=lambda r: r.build_number)
    with tempfile.TemporaryDirectory() as directory:
        await download_and_extract(Client(), record.url, Path(directory), record.sha256)
        (package,) = Path(directory).glob("lib/python3.12/site-packages/detectron2")
        (metadata,) = package.parent.glob("detectron2-*.dist-info")
        patch_package(package)
        # Its version limits date from 2021. pyproject.toml's `detectron2` group replaces them.
        replace_pattern(metadata / "METADATA", r"^Requires-Dist: .*\n", "")
        for source in (package, metadata):
            shutil.rmtree(site_packages / source.name, ignore_errors=True)
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(source, site_packages / source.name, ignore=ignore)
