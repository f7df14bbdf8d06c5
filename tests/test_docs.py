"""Checks the Markdown files against each other and against the code."""

import argparse
import re
from functools import cache
from importlib import import_module

import pytest
from detectron2.config import get_cfg
from generate_reference import PAGE_RENDERERS, PUBLIC_NAMES, build_default_config, read_config_keys
from helpers import ROOT

import mp_polarmask
from mp_polarmask.cli import COMMANDS

PACKAGE_DIRECTORY = ROOT / "projects/MPPolarMask/mp_polarmask"
# CHANGELOG.md is not among them, because it also names flags and keys that were removed.
MANUAL_PATHS = [
    ROOT / "README.md",
    ROOT / "datasets/README.md",
    PACKAGE_DIRECTORY / "starter/README.md",
    *sorted(ROOT.glob("docs/*.md")),
]
SCRIPT_DIRECTORIES = ["benchmarks", "datasets", "examples", "tools"]
CODE_BLOCK_PATTERN = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)
FLAG_PATTERN = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*")
# Uppercase words joined by dots or underscores, unless they are part of a path.
KEY_PATTERN = re.compile(r"(?<![\w./$])[A-Z][A-Z0-9]+(?:[._][A-Z][A-Z0-9]*)+(?![\w/]|\.\w)")
THIRD_PARTY_FLAGS = {"--no-build-isolation", "--nproc-per-node", "--standalone"}
NON_KEY_NAMES = {
    # Environment variables
    *("FORCE_CUDA", "HF_HOME", "THP_MEM_ALLOC_ENABLE", "TORCH_CUDA_ARCH_LIST", "XDG_CACHE_HOME"),
    # Constants and metrics
    *("AP_L", "AP_M", "AP_S", "INFERENCE_PRECISION_HINT", "POLAR_HEAD_REGISTRY"),
    # Placeholders in commands
    *("ACCURACY_OUTPUT", "COCO_IMAGES", "FIRST_MACHINE", "NUCLEI_RUN", "OTHER_CHECKOUT"),
}


def read_text(path):
    return path.read_text(encoding="utf-8")


def read_prose(path):
    return CODE_BLOCK_PATTERN.sub("", read_text(path))


@cache
def list_anchors(path):
    """Return the anchors that GitHub generates from a page's headings."""
    headings = re.findall(r"^#+ (.+)", read_prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@cache
def list_command_flags(command):
    parser = argparse.ArgumentParser()
    import_module(f"mp_polarmask.cli.{command}").add_arguments(parser)
    return set(parser._option_string_actions)


@cache
def list_script_flags(path):
    return set(re.findall(r'"(--[a-z][a-z0-9-]*)"', read_text(path)))


def iterate_keys(node, prefix=""):
    """Yield the dotted name of every key and section."""
    for name, value in node.items():
        yield prefix + name
        if isinstance(value, dict):
            yield from iterate_keys(value, f"{prefix}{name}.")


@pytest.mark.parametrize("file_name", PAGE_RENDERERS)
def test_generated_page_is_current(file_name):
    is_current = read_text(ROOT / "docs" / file_name) == PAGE_RENDERERS[file_name]()
    assert is_current, "Run `python docs/generate_reference.py`."


def test_config_reference_has_every_added_key():
    added_keys = set(iterate_keys(build_default_config())) - set(iterate_keys(get_cfg()))
    sections = {key.rpartition(".")[0] for key in added_keys}
    assert {key.name for key in read_config_keys()} == added_keys - sections


def test_api_reference_has_every_top_level_name():
    names = {name for section in PUBLIC_NAMES.values() for name in section.get("mp_polarmask", [])}
    assert names >= set(mp_polarmask.__all__)


def test_relative_links_and_anchors_resolve():
    broken_links = []
    for path in [*MANUAL_PATHS, ROOT / "CHANGELOG.md"]:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_prose(path)):
            relative_path, _, anchor = link.partition("#")
            target = path.parent / relative_path if relative_path else path
            if not target.exists() or (anchor and anchor not in list_anchors(target.resolve())):
                broken_links.append((path.name, link))
    assert not broken_links


def test_named_flags_exist():
    scripts = [path for name in SCRIPT_DIRECTORIES for path in ROOT.glob(f"{name}/*.py")]
    known_flags = THIRD_PARTY_FLAGS.union(
        *map(list_command_flags, COMMANDS), *map(list_script_flags, scripts)
    )
    unknown_flags = [
        (path.name, flag)
        for path in MANUAL_PATHS
        for flag in FLAG_PATTERN.findall(read_text(path))
        if flag not in known_flags
    ]
    assert not unknown_flags


def test_command_examples_use_flags_of_their_command():
    pattern = re.compile(
        rf"(?:`|mp.polarmask )({'|'.join(COMMANDS)}) ([^`\n]*)|python (\S+\.py)([^`\n]*)"
    )
    unknown_flags = []
    for path in MANUAL_PATHS:
        for match in pattern.finditer(read_text(path).replace("\\\n", "")):
            command, command_arguments, script, script_arguments = match.groups(default="")
            flags = list_command_flags(command) if command else list_script_flags(ROOT / script)
            used_flags = FLAG_PATTERN.findall(command_arguments + script_arguments)
            unknown_flags += [(path.name, match[0]) for flag in used_flags if flag not in flags]
    assert not unknown_flags


def test_named_config_keys_exist():
    """A page may omit a key's leading sections, as in `CARVING.ENABLED`."""
    split_keys = [key.split(".") for key in iterate_keys(build_default_config())]
    known_names = {".".join(parts[start:]) for parts in split_keys for start in range(len(parts))}
    known_names |= NON_KEY_NAMES
    unknown_keys = [
        (path.name, key)
        for path in MANUAL_PATHS
        for key in KEY_PATTERN.findall(read_text(path))
        if key not in known_names
    ]
    assert not unknown_keys


def test_code_map_names_existing_files():
    paths = [*PACKAGE_DIRECTORY.rglob("*"), *ROOT.glob("tests/*"), *ROOT.glob("tools/*")]
    all_paths = [path.as_posix() for path in [*paths, *ROOT.glob("docs/*")]]
    names = re.findall(r"`([\w/]+\.(?:py|cpp|h))`", read_text(ROOT / "docs/code-map.md"))
    assert not [name for name in names if not any(p.endswith(f"/{name}") for p in all_paths)]
