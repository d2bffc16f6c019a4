"""Passes and a back end that were written against `headrace.plugin` of 0.1.0."""

import json
import os
import runpy
import subprocess
import sys
import tomllib

import headrace as hr
import numpy as np
import pytest
from headrace import plugin
from v0_1_commands import headrace
from v0_1_formulas import FOLDER, PROGRAMS, assert_agree, assert_right, inputs_of

WHAT_IF, ABACUS = FOLDER / "plugins" / "what_if.py", FOLDER / "plugins" / "abacus"
PROBE = PROGRAMS / "probe.hr"
X = inputs_of("probe")["x"]

NAMES = """Apply Assign Backend Combine Const Controller Dot Expr Index Kernel Options Program Range Read Reduce Ref
Stage Store Target Tensor TileEnd Update apply meaning rewrite"""


@pytest.fixture(scope="module")
def passes():
    return runpy.run_path(str(WHAT_IF))


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs Python where `abacus` is registered, by the record that pip would make of its `pyproject.toml`."""
    project = tomllib.loads((ABACUS / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    site = tmp_path_factory.mktemp("site")
    record = site / f"{project['name'].replace('-', '_')}-{project['version']}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n")
    with (record / "entry_points.txt").open("w") as file:
        for group, entries in project["entry-points"].items():
            print(f"[{group}]", *(f"{name} = {value}" for name, value in entries.items()), sep="\n", file=file)
    paths = filter(None, (str(site), str(ABACUS), str(FOLDER), os.environ.get("PYTHONPATH")))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "JAX_PLATFORMS": "cpu"}  # a GPU is the parent's

    def run(*arguments):
        command = [sys.executable, "-P", "-m", *map(str, arguments)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_the_names():
    assert set(NAMES.split()) <= set(plugin.__all__) <= set(dir(plugin))
    assert issubclass(plugin.Combine, plugin.Store)


def test_making_expressions():
    assert plugin.Const(2.0) is plugin.Const(2.0) is not plugin.Const(2)
    assert plugin.apply("mul", plugin.Const(2.0), plugin.Const(4.0)) is plugin.Const(8.0)
    assert [np.dtype(plugin.Const(each).dtype.numpy) for each in (True, 1, 1.0)] == [np.bool_, np.int32, np.float32]
    np.testing.assert_array_equal(plugin.meaning("max", np.float32([1, 5]), np.float32(3)), [3, 5])


def test_what_a_pass_is_given():
    calls, nodes = [], []

    def look(program, target, options):
        calls.append((program, target, options))
        return plugin.rewrite(program, nodes.append)

    hr.jit(hr.load(PROBE), target="cpu", passes=[look]).lower()
    program, target, options = calls[0]
    assert isinstance(program, plugin.Program) and isinstance(options, plugin.Options)
    assert isinstance(target, plugin.Target) and target.name == "cpu"
    for place, node in enumerate(nodes):
        assert isinstance(node, plugin.Expr)
        assert all(any(arg is earlier for earlier in nodes[:place]) for arg in node.args)

    product = next(node for node in nodes if isinstance(node, plugin.Dot))
    assert [(index.axis.name, index.axis.size) for index in (*product.free, *product.over)] == [("row", 5), ("col", 12)]
    assert np.dtype(product.dtype.numpy) == np.float32
    assert {read.tensor.name: tuple(read.tensor.shape) for read in product.args} == {"x": (5, 12), "w": (12,)}


@pytest.mark.parametrize(("name", "x"), [("mirror", X[:, ::-1]), ("magnitudes", abs(X)), ("reciprocals", X)])
def test_a_pass_from_python(passes, name, x):
    function = hr.jit(hr.load(PROBE), "rdu", passes=[passes[name]])
    assert_right(function(X), "probe", {"x": x})
    lowered = function.lower()
    assert_right(hr.jit(hr.parse(lowered.ir(after=name)), "numpy")(X), "probe", {"x": x})
    assert name in lowered.diff(after=name)


def test_a_whole_pipeline_from_python(passes):
    pipeline = ["simplify", "fuse", passes["magnitudes"], "tile"]
    assert_right(hr.jit(hr.load(PROBE), target="cpu", passes=pipeline)(X), "probe", {"x": abs(X)})


def test_a_pass_on_stored_ir(passes):
    lowered = hr.jit(hr.load(PROGRAMS / "summary.fuse.cpu.hrir"), passes=[passes["magnitudes"]]).lower()
    inputs = inputs_of("summary")
    *_, gram = hr.jit(hr.parse(lowered.ir()), "numpy")(**inputs)
    assert_agree(gram, abs(inputs["input"]) @ abs(inputs["input"]).T)


def test_a_pass_that_fails_is_named():
    def careless(program, target, options):
        raise ValueError

    with pytest.raises(hr.Error, match="careless"):
        hr.jit(hr.load(PROBE), "rdu", passes=[careless]).lower()


@pytest.mark.parametrize(
    ("flags", "x"), [("", abs(X[:, ::-1])), ("--passes simplify,fuse,mirror,tile", X[:, ::-1])], ids=["all", "listed"]
)
def test_passes_from_the_command_line(tmp_path, flags, x):
    np.save(tmp_path / "x.npy", X)
    files = "--input", f"x={tmp_path / 'x.npy'}", "--output", tmp_path / "out.npz", "--plugin", WHAT_IF
    headrace("run", PROBE, f"--backend rdu {flags}", *files)
    with np.load(tmp_path / "out.npz") as saved:
        assert_right((saved["out0"], saved["out1"]), "probe", {"x": x})


def test_the_check_names_a_pass_that_changes_the_values():
    headrace("run", PROBE, "--backend rdu --check --passes simplify,reciprocals,tile --plugin", WHAT_IF)
    flags = "--backend rdu --check --passes simplify,reciprocals,magnitudes,tile --plugin"
    assert "magnitudes" in headrace("run", PROBE, flags, WHAT_IF, status=1)


@pytest.mark.thorough
def test_the_back_end_from_python(python):
    assert python("v0_1_abacus_script").endswith("all is well\n")


@pytest.mark.thorough
def test_the_back_end_from_the_command_line(python):
    report = json.loads(python("headrace", "run", PROBE, "--backend", "abacus", "--check", "--json"))
    assert report["backend"] == "abacus" and report["error"] <= 2e-4


@pytest.mark.thorough
def test_the_back_end_passes_the_conformance_command(python):
    assert python("headrace.conformance", "abacus")
