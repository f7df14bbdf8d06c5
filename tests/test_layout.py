import ast
import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest
import torch
from helpers import ROOT

from mp_polarmask import requirements
from mp_polarmask.compatibility import install_jit_script_shim

PROJECT = ROOT / "projects/MPPolarMask"
LAYERS = ["cli", "api", "engine", "solver", "export", "evaluation", "inference", "outputs"]
LAYERS += ["checkpoint", "data", "annotation", "modeling", "structures", "config", "ops"]
LAYERS += ["manifest", "atomic_write", "logger"]
LAYERS += ["garbage_collection", "huge_pages", "progress", "formatting", "errors", "requirements"]
MEDIA_LIBRARIES = {"av", "cv2", "imagecodecs", "imageio", "matplotlib", "OpenImageIO", "PIL"}
MEDIA_LIBRARIES |= {"pillow_heif", "skimage", "tifffile"}
IMPORT_SCRIPT = """
import json, os, sys
import detectron2.data, detectron2.engine, detectron2.evaluation, detectron2.modeling
modules = set(sys.modules)
environment = set(os.environ.items())
import mp_polarmask
changed_variables = [name for name, _ in environment ^ set(os.environ.items())]
print(json.dumps([sorted(set(sys.modules) - modules), changed_variables]))
"""


@pytest.fixture(scope="module")
def imports():
    """Each relative import as (importer, imported module), in name parts below `mp_polarmask`."""
    pairs = []
    for path in PROJECT.glob("mp_polarmask/*/**/*.py"):
        parts = path.relative_to(PROJECT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                name = resolve_name("." * node.level + (node.module or ""), ".".join(parts[:-1]))
                for alias in node.names:
                    target = name.split(".")
                    target_path = PROJECT.joinpath(*target)
                    if target_path.is_dir():
                        is_submodule = alias.name in {child.stem for child in target_path.iterdir()}
                        target.append(alias.name if is_submodule else "__init__")
                    pairs.append((parts[1:], tuple(target[1:])))
    return pairs


def test_packages_import_only_lower_layers(imports):
    assert not [
        (source, target)
        for source, target in imports
        if LAYERS.index(target[0]) < LAYERS.index(source[0])
    ]


def test_subpackages_form_no_cycle_with_parent_modules(imports):
    """A subpackage is one node: none of its modules may import a module that depends on it."""
    dependencies = defaultdict(set)
    for source, target in imports:
        if source[:2] != target[:2]:
            dependencies[source[:2]].add(target[:2])
    assert ("data", "datasets") in dependencies["data", "catalog"]
    TopologicalSorter(dependencies).prepare()  # Raises `CycleError`.


def test_import_loads_no_media_library_and_keeps_environment():
    # This process has imported the package, so its variables must not be inherited.
    environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    output = subprocess.check_output([sys.executable, "-c", IMPORT_SCRIPT], env=environment)
    new_modules, changed_variables = json.loads(output.splitlines()[-1])
    assert "mp_polarmask" in new_modules
    assert not MEDIA_LIBRARIES.intersection(new_modules)
    assert not changed_variables


def test_check_torch_names_unsupported_version(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.6.0+cu124"))
    with pytest.raises(ImportError, match=r"2\.7 or later, not 2\.6"):
        requirements.check_torch()


def test_jit_script_shim_replaces_only_a_missing_function(monkeypatch):
    monkeypatch.setattr(torch.jit, "script", repr)
    install_jit_script_shim()
    assert torch.jit.script is repr
    monkeypatch.delattr(torch.jit, "script")
    install_jit_script_shim()
    assert torch.jit.script(len) is len


@pytest.mark.parametrize("library", ["av", "imagecodecs", "pillow_heif", "tifffile"])
def test_codec_libraries_are_imported_only_where_used(library):
    """`tiff_decoder` is itself imported on first use."""
    pattern = re.compile(rf"^(import|from) ({library}\b|\S*tiff_decoder)", re.MULTILINE)
    paths = PROJECT.glob("mp_polarmask/**/*.py")
    assert {path.stem for path in paths if pattern.search(path.read_text())} <= {"tiff_decoder"}
