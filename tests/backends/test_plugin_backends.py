"""The example back end, found through its entry point, and the conformance test."""

import ast
import re
import shlex
import tomllib
from importlib.metadata import EntryPoint, EntryPoints
from pathlib import Path

import headrace as hr
import numpy as np
import pytest
from headrace import plugin
from headrace.backends import registry
from headrace.conformance import CASES, failures
from headrace.conformance.__main__ import app as conformance
from headrace.driver.cli import app as headrace
from typer.testing import CliRunner

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "scratchpad-backend"
MANUAL = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")


@pytest.fixture(autouse=True)
def scratchpad(monkeypatch):
    """The example's module, with the entry points that pip would have recorded."""
    groups = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"]
    entries = [EntryPoint(name, value, group) for group in groups for name, value in groups[group].items()]
    monkeypatch.setattr(registry, "entry_points", EntryPoints(entries).select)
    monkeypatch.syspath_prepend(EXAMPLE)
    yield __import__("scratchpad")
    registry.get_backend.cache_clear()


@pytest.mark.parametrize("backend", [*registry._BUILT_IN, "scratchpad"])
def test_a_back_end_conforms(backend):
    assert {case: found for case in CASES if (found := failures(backend, case))} == {}


def skipping_the_last_tile(visited):
    return lambda self, loop: visited(self, loop)[:-1]


def forgetting_states(fire):
    return lambda self, stage, next_states: fire(self, stage, {})


def spoiling_inputs(run):
    def spoil(self, loop):
        run(self, loop)
        for array in (array for tensor, array in self.memory.items() if tensor.name == "ids"):
            array[0] = -1

    return spoil


@pytest.mark.parametrize(
    ("method", "fault", "case", "failure"),
    [
        ("visited", skipping_the_last_tile, "elementwise", "out0 has wrong values"),
        ("fire", forgetting_states, "product", "out0 has wrong values"),
        ("run", spoiling_inputs, "gather", "it changed an input"),
        ("merge", lambda _: lambda *_: 1 / 0, "reductions", "it raised ZeroDivisionError: division by zero"),
    ],
)
def test_a_wrong_back_end_fails(scratchpad, monkeypatch, method, fault, case, failure):
    monkeypatch.setattr(scratchpad.Processor, method, fault(getattr(scratchpad.Processor, method)))
    assert failure in failures("scratchpad", case)


def test_a_failure_comes_with_a_command_that_shows_it(scratchpad, monkeypatch):
    monkeypatch.setattr("headrace.conformance.__main__.CASES", ("product", "empty"))
    assert CliRunner().invoke(conformance, ["scratchpad"]).exit_code == 0
    assert CliRunner().invoke(conformance, ["scratchpat"]).exit_code == 2
    monkeypatch.setattr(scratchpad.Processor, "fire", forgetting_states(scratchpad.Processor.fire))
    result = CliRunner().invoke(conformance, ["scratchpad"])
    assert result.exit_code == 1 and "1 of 2 cases passed" in result.output
    shown = CliRunner().invoke(headrace, shlex.split(re.search("try: headrace (.*)", result.output)[1]))
    assert "first wrong on the back end 'scratchpad'" in shown.output


def test_the_example_executes_the_schedule_that_it_is_given():
    """Without its first tile, the row's sum is that of the other two."""
    total = hr.jit(hr.parse("axis n = 6\ndef f(x: f32[n]) -> f32: return sum(x, over=n)"), "scratchpad", tile={"n": 2})
    edited = hr.parse(total.lower().ir().replace("n by 2", "n by 2 visit (2, 6)"))
    assert hr.jit(edited, "scratchpad")(np.arange(6.0)) == 2 + 3 + 4 + 5


def test_what_a_plug_in_back_end_refuses():
    with pytest.raises(hr.Error, match="cannot run a schedule for 'hopper'"):
        hr.jit(hr.load("softmax"), "scratchpad", target="hopper").lower()
    with pytest.raises(hr.Error, match="'sram' holds 65,536"):
        hr.jit(hr.load("softmax"), "scratchpad", tile={"rows": 64, "cols": 1024}).lower()


def test_a_back_end_that_cannot_be_loaded_is_an_error(scratchpad, monkeypatch):
    monkeypatch.delattr(scratchpad, "Scratchpad")
    with pytest.raises(hr.Error, match="cannot load the back end 'scratchpad' from 'scratchpad:Scratchpad'"):
        hr.jit(hr.load("softmax"), "scratchpad")


def test_the_example_uses_only_the_documented_surface():
    nodes = list(ast.walk(ast.parse((EXAMPLE / "scratchpad.py").read_text())))
    imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    assert [line for line in imports if "headrace" in line] == ["from headrace import plugin as ir"]
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "ir"}
    assert used <= set(plugin.__all__)
    assert [name for name in plugin.__all__ if not re.search(rf"`@?{name}\b", MANUAL)] == []


def test_a_back_end_needs_no_more_for_quantised_types():
    text = """axis n = 3, half = 2
def f(x: u8[n], y: i4[n], scale: f8e8m0) -> (f4e2m1[n, half], i8[n]):
    return unpack(x, f4e2m1, half) / scale, x + x * y
"""
    halved, mixed = hr.jit(hr.parse(text), "scratchpad")([0x8F, 0x42, 200], [-8, 0, 7], 2.0)
    assert (halved.tolist(), mixed.tolist()) == ([[-3, 0], [0.5, 1], [0, -1]], [-128, 66, 127])
