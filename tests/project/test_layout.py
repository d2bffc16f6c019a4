"""The package's shape: what is shipped, and which way imports run."""

import ast
import tomllib
from importlib.metadata import EntryPoint, EntryPoints
from pathlib import Path

import headrace as hr
import networkx as nx
import pytest
from headrace.backends import registry

ROOT = Path(__file__).parents[2]
MAY_IMPORT = {
    "ir": set(),
    "dsl": {"ir"},
    "passes": {"ir"},
    "backends": {"ir"},
    "importing": {"ir", "dsl"},
    "driver": {"ir", "dsl", "importing", "passes", "backends"},
    "conformance": {"ir", "backends", "driver"},
    "plugin": {"ir", "passes", "backends"},
    "lessons": {"ir", "dsl", "passes", "backends", "driver", "plugin"},
}
SETUPTOOLS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]


def modules_in(top):
    """A folder whose name cannot be imported, such as a lesson's, is data."""
    paths = (ROOT / top).rglob("*.py")
    return [path for path in paths if all(map(str.isidentifier, path.parent.relative_to(ROOT).parts))]


def test_every_lesson_and_the_example_back_end_are_shipped_whole():
    for top, folders in {"lessons": "[0-9]*", "examples": "*-backend"}.items():
        shipped = {path for each in SETUPTOOLS["package-data"][f"headrace.{top}"] for path in (ROOT / top).glob(each)}
        files = {path for path in (ROOT / top).glob(f"{folders}/[!.]*") if path.is_file()}
        assert files and files <= shipped


def test_every_package_is_listed():
    folders = {path.parent for top in (*MAY_IMPORT, "examples") for path in modules_in(top)}
    listed = SETUPTOOLS["packages"]
    assert set(listed) == {"headrace", *(".".join(("headrace", *each.relative_to(ROOT).parts)) for each in folders)}


def imported_by(path):
    """The layers and the other packages that a module imports."""
    imported, depth = set(), len(path.relative_to(ROOT).parts)
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level in (0, depth):
            imported.update([node.module.split(".")[0]] if node.module else (each.name for each in node.names))
        elif isinstance(node, ast.Import):
            imported.update(each.name.split(".")[0] for each in node.names)
    return imported


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_run_one_way(layer):
    imported = {name for path in modules_in(layer) for name in imported_by(path)}
    assert imported & {*MAY_IMPORT, "headrace"} <= MAY_IMPORT[layer]


def modules_imported_by(path):
    """Wherever the statement stands: in a function, or under `TYPE_CHECKING`."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for name in node.names:
                places = (base / name.name / "__init__.py", base / f"{name.name}.py", base / "__init__.py")
                yield next((each for each in places if each.exists()), base.with_suffix(".py"))


def test_no_imports_form_a_circle():
    modules = [*ROOT.glob("*.py"), *(path for layer in MAY_IMPORT for path in modules_in(layer))]
    imports = nx.DiGraph((path, other) for path in modules for other in modules_imported_by(path))
    assert len(imports) > 250 and all(path.exists() for path in imports)
    assert [group for group in nx.strongly_connected_components(imports) if len(group) > 1] == []


def test_no_folder_of_source_holds_more_than_20_files():
    folders = {path.parent for layer in MAY_IMPORT for path in modules_in(layer)}
    assert [folder for folder in folders if sum(each.is_file() for each in folder.iterdir()) > 20] == []


def test_no_private_part_of_jax_is_used():
    sources = (path for layer in MAY_IMPORT for path in modules_in(layer))
    assert [path for path in sources if "jax._src" in path.read_text(encoding="utf-8")] == []


def test_only_the_xla_back_end_and_the_importer_import_jax():
    importers = [path for layer in MAY_IMPORT for path in modules_in(layer) if imported_by(path) & {"jax", "jaxlib"}]
    homes = ROOT / "backends/xla", ROOT / "importing/from_jax"
    assert importers and [path for path in importers if not any(map(path.is_relative_to, homes))] == []


def test_a_back_end_can_come_from_an_entry_point(monkeypatch):
    theirs = EntryPoints([EntryPoint("theirs", "headrace.backends.reference:Reference", registry.ENTRY_POINT_GROUP)])
    monkeypatch.setattr(registry, "entry_points", theirs.select)
    assert "theirs" in registry.backend_names()
    assert hr.jit(hr.load("softmax"), backend="theirs")([[0.0, 0.0]]).tolist() == [[0.5, 0.5]]
