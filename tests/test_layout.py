"""The package's shape: what is shipped, and which way imports run."""

import ast
import tomllib
from importlib.metadata import EntryPoint, EntryPoints
from pathlib import Path

import headrace as hr
import pytest
from headrace.backends import registry

ROOT = Path(__file__).parent.parent
MAY_IMPORT = {
    "ir": set(),
    "dsl": {"ir"},
    "passes": {"ir"},
    "backends": {"ir"},
    "driver": {"ir", "dsl", "passes", "backends"},
}


def test_every_package_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {path.parent for top in (*MAY_IMPORT, "examples") for path in (ROOT / top).rglob("*.py")}
    assert set(listed) == {"headrace", *(".".join(("headrace", *each.relative_to(ROOT).parts)) for each in folders)}


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_run_one_way(layer):
    imported = set()
    for path in (ROOT / layer).rglob("*.py"):
        depth = len(path.relative_to(ROOT).parts)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level in (0, depth):
                imported.update([node.module.split(".")[0]] if node.module else (each.name for each in node.names))
            elif isinstance(node, ast.Import):
                imported.update(each.name.split(".")[0] for each in node.names)
    assert imported & {*MAY_IMPORT, "headrace"} <= MAY_IMPORT[layer]
    assert layer in ("backends", "driver") or "jax" not in imported


def test_a_back_end_can_come_from_an_entry_point(monkeypatch):
    theirs = EntryPoints([EntryPoint("theirs", "headrace.backends.reference:Reference", registry.ENTRY_POINT_GROUP)])
    monkeypatch.setattr(registry, "entry_points", theirs.select)
    assert "theirs" in registry.backend_names()
    assert hr.jit(hr.load("softmax"), backend="theirs")([[0.0, 0.0]]).tolist() == [[0.5, 0.5]]
