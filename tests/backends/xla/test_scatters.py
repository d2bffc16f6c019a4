"""Scatters whose updates a GPU's memory combines, in any order."""

import headrace as hr
import numpy as np
import pytest
from generated import HAS_GPU, force_layout, lowers, run_generated, runs
from headrace.backends.reference.interpreter import interpret
from headrace.backends.reference.meaning import evaluate
from headrace.backends.xla.targets import HOPPER
from headrace.driver.measure.agreement import worst_error
from support import assert_agrees, draw_inputs, graph, scheduled

KINDS = [(op, dtype) for op in ("add", "mul", "max", "min", "replace") for dtype in ("f32", "i32", "bf16")]
OTHERS = {
    "two positions": "Scatter(replace, base, (at, at * 3 % 5), sum(x, c), (row, c))",
    "a position for each column": "Scatter(replace, base, at + index(c) % 3, x, row)",
    "none that meet": "Scatter(replace, base, index(c) * 5 % 41, sum(x, token), row)",
    "computed updates": "Scatter(add, 2 * base, at, exp(x) * Gather(x, at, token), row)",
    "a count": "base + Scatter(add, full(0.0, row), at, 1.0, row)",
}


def scatter(formula, dtype="f32", tokens=70, width=20):
    """Some of its positions fall outside, and many meet."""
    return f"""axis token = {tokens}, row = 37, c = {width}
def f(base: {dtype}[row, c], x: {dtype}[token, c], at: i32[token] = index(token) * 7 % 41 - 2) -> {dtype}[row, c]:
    return {formula}
"""


@pytest.fixture(params=[0, -1], ids=["usual", "flat"])
def layout(request, monkeypatch):
    force_layout(monkeypatch, request.param)


def by(op):
    return f"Scatter({op}, base, at, x, row)"


@pytest.mark.parametrize("text", [*(scatter(by(op), dtype) for op, dtype in KINDS), *map(scatter, OTHERS.values())])
def test_the_schedule_keeps_the_meaning(text, layout):
    arrays, schedule = draw_inputs(program := graph(text)), scheduled(graph(text), HOPPER)
    assert all(kernel.top.control.value == "parallel" for kernel in schedule.kernels)
    assert_agrees(interpret(schedule, arrays, HOPPER)[0], program, arrays)


@runs
@pytest.mark.parametrize("case", OTHERS)
def test_other_positions_and_updates(case, layout):
    arrays = draw_inputs(program := graph(text := scatter(OTHERS[case], width=8)))
    assert_agrees(run_generated(text, arrays, may_race=True), program, arrays)


@lowers
@pytest.mark.parametrize(("tokens", "width"), [(300, 1), (700, 20), (90, 1001), (600, 768)])
@pytest.mark.parametrize(("op", "dtype"), KINDS)
def test_each_operation_is_generated(op, dtype, tokens, width, layout):
    text = scatter(by(op), dtype, tokens, width)
    assert {kernel.emitter for kernel in hr.jit(hr.parse(text), target="hopper").lower().kernels} == {"mosaic_gpu"}
    if HAS_GPU:  # the interpreter takes one element at a time
        arrays = draw_inputs(program := graph(text))
        assert_agrees(run_generated(text, arrays), program, arrays)


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
@pytest.mark.parametrize("op", ["max", "min"])
def test_a_nan_stays(op, layout):
    base, x, at = draw_inputs(program := graph(text := scatter(by(op))))
    base[3, 4], base[5, 6], x[8, 8], x[9, 9] = np.nan, -np.nan, np.nan, -np.nan
    np.testing.assert_array_equal(run_generated(text, [base, x, at]), evaluate(program, [base, x, at])[0])


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
@pytest.mark.parametrize(("tokens", "width"), [(2**20, 1), (2**20, 8), (2**15, 512)])
def test_many_like_terms_in_one_place_keep_their_digits(tokens, width, layout):
    text = scatter(by("add"), "f32", tokens, width)
    arrays = [np.zeros((37, width), np.float32), np.full((tokens, width), 0.1, np.float32), np.ones(tokens, np.int32)]
    assert worst_error([np.asarray(run_generated(text, arrays))[1]], [np.full(width, tokens / 10)]) < 1e-4


@lowers
def test_more_terms_than_that_keep_them_by_falling_back():
    lowered = hr.jit(hr.parse(scatter(by("add"), "f32", 2**21, 1)), target="hopper").lower()
    assert any("too many for f32" in remark for remark in lowered.remarks)
