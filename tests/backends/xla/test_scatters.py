"""Scatters whose updates a GPU's memory combines, in any order."""

import dataclasses
import math
from collections import Counter

import headrace as hr
import jax.numpy as jnp
import numpy as np
import pytest
from generated import HAS_GPU, force_layout, lowers, run_generated, runs
from headrace.backends.reference.interpreter import interpret
from headrace.backends.reference.meaning import evaluate
from headrace.backends.xla.portable.scatter import scattered
from headrace.backends.xla.targets import HOPPER
from headrace.driver.measure.agreement import worst_error
from headrace.ir.analysis.summation import terms_of
from headrace.ir.expr import Const, Index, apply
from headrace.ir.schedule import Combine
from headrace.ir.text.printer import format_program
from headrace.ir.types import Axis, DType, Tensor
from headrace.passes.fuse import privatisation
from headrace.passes.tile import scatters, sizer
from headrace.passes.tile.estimates import Estimate
from support import assert_agrees, draw_inputs, graph, scheduled

pytestmark = pytest.mark.sampled

KINDS = [(op, dtype) for op in ("add", "mul", "max", "min", "replace") for dtype in ("f32", "i32", "bf16")]
OTHERS = {
    "two positions": "Scatter(replace, base, (at, at * 3 % 5), sum(x, c), (row, c))",
    "a position for each column": "Scatter(replace, base, at + index(c) % 3, x, row)",
    "none that meet": "Scatter(replace, base, index(c) * 5 % 41, sum(x, token), row)",
    "computed updates": "Scatter(add, 2 * base, at, exp(x) * Gather(x, at, token), row)",
    "positions from floats": "Scatter(add, base, cast(abs(x) * 20, i32) - 3, x, row)",
    "shifted rows": "Scatter(add, base, index(token) - 5, x, row)",
    "a count": "base + Scatter(add, full(0.0, row), at, 1.0, row)",
}
AT_INDICES = {
    "a longer axis": "Scatter(add, base, index(token), x, row)",
    "a shorter axis": "Scatter(replace, base, index(c), sum(x, token), row)",
    "a diagonal": "Scatter(max, base, (index(token), index(token)), sum(x, c), (row, c))",
    "the last of many": "Scatter(replace, base, index(c) + 0 * index(token), x * sum(x, c), row)",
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


@pytest.mark.parametrize(
    "text", [*(scatter(by(op), dtype) for op, dtype in KINDS), *map(scatter, (OTHERS | AT_INDICES).values())]
)
def test_the_schedule_keeps_the_meaning(text, layout):
    arrays, schedule = draw_inputs(program := graph(text)), scheduled(graph(text), HOPPER)
    assert all(kernel.top.control.value == "parallel" for kernel in schedule.kernels)
    assert_agrees(interpret(schedule, arrays, HOPPER)[0], program, arrays)


@runs
@pytest.mark.parametrize("case", OTHERS | AT_INDICES)
def test_other_positions_and_updates(case, layout):
    arrays = draw_inputs(program := graph(text := scatter((OTHERS | AT_INDICES)[case], width=8)))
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


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
@pytest.mark.parametrize("tile", [128, 512, 2048])
@pytest.mark.parametrize("width", [1, 4, 16, 64])
@pytest.mark.parametrize("tokens", [2**16, 2**18, 2**20])
def test_and_so_they_do_without_copies_when_all_arrive_at_once(tokens, width, tile, monkeypatch):
    """The sum then grows a thousandfold while what was lost from its first terms is still on its way."""
    force_layout(monkeypatch, -1)
    monkeypatch.setattr(privatisation, "MODEL_ERROR", math.inf)
    monkeypatch.setattr(sizer, "descend", lambda sizes, _: {a: min(tile, max(each)) for a, each in sizes.items()})
    text = scatter(by("add"), "f32", tokens, width)
    arrays = [np.zeros((37, width), np.float32), np.full((tokens, width), 0.1, np.float32), np.ones(tokens, np.int32)]
    np.testing.assert_allclose(np.asarray(run_generated(text, arrays))[1], tokens / 10, rtol=tokens**0.5 * 2**-23)


@pytest.mark.parametrize("formula", [by("add"), OTHERS["positions from floats"], OTHERS["computed updates"]])
def test_a_census_keeps_the_meaning(formula, layout, monkeypatch):
    def cost(nest, target):
        waits = nest.scatter and nest.writes[0].dtype.is_float and "among" not in map(op_of, nest.scatter.positions)
        return Estimate(falls_back=False, seconds=9 if waits else 1)

    def op_of(position):
        return getattr(position, "op", None)

    monkeypatch.setattr(scatters, "estimate", cost)
    monkeypatch.setattr(privatisation, "MODEL_ERROR", math.inf)
    arrays = draw_inputs(program := graph(scatter(formula, tokens=600)))
    schedule = scheduled(program, HOPPER)
    assert "among(" in format_program(schedule)
    assert_agrees(interpret(schedule, arrays, HOPPER)[0], program, arrays)


@lowers
@pytest.mark.parametrize("crowded", [2**10, 2**14, 2**16, 2**20])
def test_it_finds_a_crowded_place_among_many(crowded):
    text = scatter(by("add"), "f32", 2**20, 64).replace("row = 37", "row = 100000")
    assert "among(" in hr.jit(hr.parse(text), target="hopper").lower().ir()
    if HAS_GPU:
        at = np.concatenate([np.zeros(crowded, np.int32), np.arange(2**20 - crowded, dtype=np.int32) % 99999 + 1])
        found = run_generated(text, [jnp.zeros((100000, 64)), jnp.full((2**20, 64), 0.37), at])
        expected = np.bincount(at, minlength=100000) * float(np.float32(0.37))
        np.testing.assert_allclose(np.asarray(found)[:, 5], expected, rtol=max(crowded**0.5 * 2**-23, 2**9 * 2**-25))


@lowers
@pytest.mark.parametrize(("rows", "width"), [(37, 1), (200_000, 64)])
def test_more_terms_than_that_go_to_several_copies(rows, width):
    function = hr.jit(hr.parse(scatter(by("add"), "f32", 3 * 2**20 + 5, width)), sizes={"row": rows}, target="hopper")
    lowered = function.lower()
    assert {kernel.emitter for kernel in lowered.kernels} == {"mosaic_gpu"}
    assert any("copies first: one array would take too many terms" in remark for remark in lowered.remarks)


@lowers
def test_unfused_they_keep_their_digits_by_falling_back():
    lowered = hr.jit(hr.parse(scatter(by("add"), "f32", 2**21, 1)), target="hopper", fuse=False).lower()
    assert any("too many for f32" in remark for remark in lowered.remarks)


@pytest.fixture(params=[2**30, 0], ids=["round", "in turn"])
def in_copies(request, monkeypatch):
    """A target on which even a small scatter is privatised."""
    monkeypatch.setattr(privatisation, "MODEL_ERROR", 0)
    return dataclasses.replace(HOPPER, ordering=dataclasses.replace(HOPPER.ordering, cache_bytes=request.param))


@pytest.mark.parametrize("formula", [*map(by, ("add", "mul", "max", "min")), *OTHERS.values()][::2])
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_copies_keep_the_meaning(formula, dtype, in_copies):
    arrays = draw_inputs(program := graph(text := scatter(formula, dtype, tokens=301, width=3)))
    schedule = scheduled(graph(text), in_copies)
    assert any(axis.name == "copy" for axis in schedule.axes) == ("replace" not in formula)
    assert_agrees(interpret(schedule, arrays, in_copies)[0], program, arrays)


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
@pytest.mark.parametrize(("rows", "width"), [(37, 1), (200_000, 64)])
def test_the_copies_keep_their_digits(rows, width):
    tokens = 3 * 2**20 + 5
    text = scatter(by("add"), "f32", tokens, width).replace("row = 37", f"row = {rows}")
    arrays = [np.ones((rows, width), np.float32), np.full((tokens, width), 0.1, np.float32), np.ones(tokens, np.int32)]
    expected = np.ones((3, width)) + np.array([[0], [tokens / 10], [0]])
    np.testing.assert_allclose(np.asarray(run_generated(text, arrays))[:3], expected, rtol=1e-4)


@pytest.mark.parametrize("size", [96, 101])
@pytest.mark.parametrize(
    "digits", [[(1, 4)], [(4, 3), (1, 4)], [(24, 99), (1, 4)], [(4, 6), (6, 2)], [(1, 4), (1, 101)]]
)
def test_the_terms_that_can_meet_are_never_undercounted(size, digits):
    index = Index(Axis("n", size), 0)
    positions = [apply("mod", apply("floordiv", index, Const(stride)), Const(radix)) for stride, radix in digits]
    tensor = Tensor("y", DType.F32, tuple(Axis(f"a{place}", radix) for place, (_, radix) in enumerate(digits)))
    most = max(Counter(tuple(n // stride % radix for stride, radix in digits) for n in range(size)).values())
    assert most <= terms_of(Combine(tensor, (index,), Const(1.0), "add", tuple(positions))) <= 2 * most


@pytest.mark.parametrize(
    ("positions", "most"),
    [
        ("Gather(at, index(i), i) + index(j), 0", 12),
        ("index(j) - Gather(at, index(i), i), 0", 12),
        ("index(i) + index(j), 0", 5),
        ("Gather(at, index(i), i) + index(j), Gather(at, index(j), i) + index(i)", 5),
        ("Gather(at, index(i), i) + index(i), 0", 60),
    ],
)
def test_an_offset_keeps_terms_apart_only_if_what_it_is_added_to_is_known(positions, most):
    text = f"""axis i = 12, j = 5, y = 30, x = 30
def f(v: f32[i, j], at: i32[i]) -> f32[y, x]:
    return Scatter(add, full(0.0, (y, x)), ({positions}), v, (y, x))"""
    kernel = scheduled(graph(text), HOPPER).kernels[-1]
    assert terms_of(*kernel.top.stores, kernel) == most


def test_a_splat_needs_no_copies_for_its_corners():
    text = """axis n = 1000000, y = 1024, x = 1024, dy = 2, dx = 2
def f(mass: f32[n], py: i32[n], px: i32[n]) -> f32[y, x]:
    return Scatter(add, full(0.0, (y, x)), (py + index(dy), px + index(dx)), mass * (index(dy) + index(dx)), (y, x))"""
    assert all(axis.name != "copy" for axis in scheduled(graph(text), HOPPER).axes)
    arrays = draw_inputs(program := graph(text, sizes={"n": 600, "y": 12, "x": 12}))
    assert_agrees(interpret(scheduled(program, HOPPER), arrays, HOPPER)[0], program, arrays)


def test_positions_are_computed_where_they_are_used():
    schedule = scheduled(graph(scatter(OTHERS["positions from floats"], tokens=500)), HOPPER)
    assert not any(tensor.dtype is DType.I32 for kernel in schedule.kernels for tensor in kernel.writes)


@pytest.mark.parametrize(
    ("op", "dtype", "is_kept_in_order"),
    [("add", "f32", True), ("mul", "bf16", True), ("add", "i32", False), ("max", "f32", False)],
)
def test_deterministic_keeps_only_rounded_updates_in_order(op, dtype, is_kept_in_order):
    text = scatter(f"Scatter({op}, base, at, x, row)", dtype)
    schedule = hr.jit(hr.parse(text), target="hopper", deterministic=True).lower().ir()
    assert (schedule != hr.jit(hr.parse(text), target="hopper").lower().ir()) == is_kept_in_order


@pytest.mark.thorough
@pytest.mark.parametrize(("op", "merge"), [("add", np.add), ("mul", np.multiply)])
@pytest.mark.parametrize("count", [1, 300])
def test_updates_that_are_merged_in_order_all_arrive(op, merge, count):
    random = np.random.default_rng(0)
    rows, columns = random.integers(-1, 5, (2, count), np.int32)
    base, values = (random.uniform(0.5, 1.5, shape).astype(np.float32) for shape in ((4, 4), count))
    counts = np.arange(count) % 7 != 3
    found = scattered(jnp.asarray(base), op, jnp.array([rows, columns]), values, jnp.asarray(counts), in_order=True)
    kept = counts & (rows >= 0) & (rows < 4) & (columns >= 0) & (columns < 4)
    merge.at(base, (rows[kept], columns[kept]), values[kept])
    np.testing.assert_allclose(found, base, rtol=1e-5)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_a_deterministic_gradient_of_a_gather_repeats_its_bits(dtype):
    text = f"""axis word = 50, token = 20000, c = 96
def f(table: {dtype}[word, c], ids: i32[token]) -> {dtype}[token, c]:
    return Gather(table, ids, word)"""
    random, backward = np.random.default_rng(0), hr.jit(hr.grad(hr.parse(text)), deterministic=True)
    ids, cotangent = random.integers(0, 50, 20000), jnp.asarray(random.standard_normal((20000, 96)), DType(dtype).numpy)
    first, *others = (np.asarray(backward(np.zeros((50, 96)), ids, cotangent), np.float64) for _ in range(4))
    assert all(np.array_equal(first, each) for each in others)
    np.add.at(expected := np.zeros((50, 96)), ids, np.asarray(cotangent, np.float64))
    assert np.linalg.norm(first - expected) < {"f32": 1e-6, "bf16": 4e-3}[dtype] * np.linalg.norm(expected)


@runs
@pytest.mark.parametrize(("op", "dtype"), [("add", "f32"), ("mul", "i32"), ("max", "f32"), ("add", "bf16")])
@pytest.mark.parametrize(("at", "update"), [("at", "y"), ("at + index(one)", "3"), ("at - 9 + index(one)", "y")])
def test_a_lone_update_is_combined_once_or_dropped(op, dtype, at, update):
    text = f"""axis n = 5, one = 1
def f(x: {dtype}[n], at: i32 = 3, y: {dtype} = 7) -> {dtype}[n]:
    return Scatter({op}, x, {at}, {update}, n)
"""
    arrays = draw_inputs(program := graph(text))
    assert_agrees(run_generated(text, arrays), program, arrays)
