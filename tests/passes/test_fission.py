"""Nests that `fuse` parts, once it has tiled them on trial."""

import dataclasses

import pytest
from headrace.backends.reference.interpreter import interpret
from headrace.backends.reference.meaning import evaluate
from headrace.backends.xla.targets import HOPPER, TPU
from headrace.driver.measure.agreement import worst_error
from headrace.ir.analysis.counts import program_cost
from headrace.ir.analysis.limits import beyond_limits
from headrace.passes.fuse import transposition
from support import assert_agrees, draw_inputs, example, graph, scheduled

pytestmark = pytest.mark.sampled

UNPARTED = dataclasses.replace(HOPPER, limits=None)

PROGRAMS = """axis t = 512, m = 576, h = 768, d = 16
def block(x: bf16[t, m], gate: bf16[h, m], up: bf16[h, m], down: bf16[m, h]) -> bf16[t, m]:
    y = rmsnorm(x, m) / 24
    hidden = silu(MM(y, gate, m)) * MM(y, up, m)
    return x + MM(hidden, down, h)

def residual(x: bf16[h], r: bf16[m], w: bf16[m, h]) -> bf16[m]:
    y = r + MM(x, w, h)
    return rmsnorm(y, m)

def loss(x: bf16[t, m], w: bf16[h, m]) -> f32:
    each = cast(logsumexp(MM(x, w, m) / 24, h), f32)
    return mean(each, t)

def projected(q: bf16[t, d], y: bf16[h, m], w: bf16[d, m]) -> bf16[t, d]:
    k = MM(y, w, m) / 24
    return MM(softmax(MM(q, k, d) / 4, h), k, h)

def overflowing(x: f16[t, m], w: f16[h, m]) -> f32:
    y = MM(x, w, m)
    return mean(sum(y * y, h), t)

def total(x: bf16[t, m], w: bf16[h, m]) -> f32:
    return sum(relu(MM(x, w, m)), (t, h))

def spread(x: bf16[t, m], w: bf16[h, m]) -> f32:
    return variance(logsumexp(MM(x, w, m) / 240, h), t)

def cached(cache: bf16[d, t, m], at: i32, x: bf16[t, m], up: bf16[h, m], down: bf16[m, h]) -> bf16[d, t, m]:
    return Scatter(replace, cache, at, MM(gelu(MM(x, up, m)), down, h), d)
"""
SMALL_LLAMAS = [
    {"model": 576, "hidden": 1536, "head": 3, "group": 3, "dim": 64},
    {"model": 2048, "hidden": 5632, "head": 4, "group": 8, "dim": 64},
]


@pytest.mark.parametrize(
    ("entry", "reason"),
    [("block", "times as long"), ("residual", "times as long"), ("loss", "times as long"), ("projected", "fall back")],
)
def test_a_parted_nest_says_why_and_keeps_its_meaning(entry, reason):
    program = graph(PROGRAMS, entry)
    parted = scheduled(program, HOPPER)
    assert any(
        "goes off chip: computed where it is read" in each.text and reason in each.text for each in parted.remarks
    )
    assert len(parted.kernels) <= 3
    arrays = draw_inputs(program)
    assert_agrees(interpret(parted, arrays, HOPPER)[0], program, arrays)


@pytest.mark.parametrize("entry", ["overflowing", "spread"])
def test_a_cut_rounds_nothing_that_was_exact(entry):
    program = graph(PROGRAMS, entry, {"t": 512, "m": 256, "h": 2048})
    parted = scheduled(program, HOPPER)
    assert any("computed where it is read" in each.text for each in parted.remarks)
    arrays = draw_inputs(program)
    assert worst_error(interpret(parted, arrays, HOPPER)[0], evaluate(program, arrays)) < 1e-3


def test_a_small_cut_is_preferred_to_a_somewhat_faster_large_one():
    program = graph(PROGRAMS, "loss", {"t": 8192, "m": 4096, "h": 128256})
    assert 0 < program_cost(scheduled(program, HOPPER)).temporary_bytes < 2**20


def test_the_updates_of_a_scatter_are_parted_too():
    program = graph(PROGRAMS, "cached", {"t": 4096, "m": 768, "h": 3072})
    parted, whole = (program_cost(scheduled(program, target)) for target in (HOPPER, UNPARTED))
    assert parted.flops < 0.6 * whole.flops


def test_a_nest_that_would_fall_back_anyway_stays_whole():
    assert len(scheduled(graph(PROGRAMS, "overflowing"), TPU).kernels) == 1  # a TPU has no f16


def test_the_cut_follows_the_elementwise_work_and_gives_both_kernels_a_grid():
    program = graph(PROGRAMS, "block")
    first, second = scheduled(program, HOPPER).kernels
    assert [(each.name, str(each.dtype)) for each in first.writes] == [("hidden", "bf16")]  # a product would round it
    assert min(first.top.trips, second.top.trips) > scheduled(program, UNPARTED).kernels[0].top.trips


def test_the_mean_of_a_loss_is_within_the_limits_of_a_tpu():
    kernels = scheduled(graph(PROGRAMS, "loss", {"t": 4096}), TPU).kernels
    assert [beyond_limits(each, TPU) for each in kernels] == [None]


def test_the_total_of_a_product_is_taken_by_rows_first():
    program = graph(PROGRAMS, "total", {"t": 16384, "h": 8192})
    assert [each.shape for each in scheduled(program, HOPPER).kernels[0].writes] == [(16384,)]
    arrays = draw_inputs(program := graph(PROGRAMS, "total"))
    assert_agrees(interpret(scheduled(program, HOPPER), arrays, HOPPER)[0], program, arrays)


def test_tiles_and_buffers_do_not_move_the_cuts():
    program = graph(PROGRAMS, "block")
    choices = {}, {"tile": {"h": 64, "t": 128}}, {"pipeline": False}
    assert {len(scheduled(program, HOPPER, **options).kernels) for options in choices} == {2}


@pytest.mark.parametrize("dim", [128, 512])
def test_scores_that_dwarf_their_sources_are_never_stored(dim):
    program = graph(example("attention"), "full", {"head": 1, "seq": 32768, "dim": dim})
    assert program_cost(scheduled(program, HOPPER)).temporary_bytes == 0


@pytest.mark.parametrize("kv", [36, 1000])
@pytest.mark.parametrize("sizes", SMALL_LLAMAS)
@pytest.mark.thorough
def test_a_small_llama_spreads_every_projection_over_the_gpu(sizes, kv):
    kernels = scheduled(graph(example("llama"), sizes=sizes | {"kv": kv}), HOPPER).kernels
    weights = {"wq_blocks", "wo", "wo_merged", "gate", "down"}
    projections = [kernel for kernel in kernels if weights & {each.name for each in kernel.reads}]
    assert len(projections) == 4
    assert all(kernel.top.trips >= HOPPER.parallel_units for kernel in projections)


MIXING = """axis b = 64, p = 196, m = 768, n = 384
def f(x: bf16[b, p, m], up: bf16[p, n], down: bf16[n, p]) -> bf16[b, p, m]:
    return layernorm(x + MM(gelu(MM(x, up, p)), down, n), m)
"""


@pytest.mark.thorough
def test_a_transposed_value_keeps_its_meaning(monkeypatch):
    monkeypatch.setattr(transposition, "MODEL_ERROR", 0)
    arrays = draw_inputs(program := graph(MIXING, sizes={"b": 2, "p": 300, "m": 640, "n": 8}))
    schedule = scheduled(program, HOPPER)
    assert any("is stored as" in each.text for each in schedule.remarks)
    assert_agrees(interpret(schedule, arrays, HOPPER)[0], program, arrays)


@pytest.mark.parametrize(
    "body",
    [
        "s = MM(x, y, d)\n    return MM(softmax(s, t), y, t), logsumexp(s, t)",
        "scale = rsqrt(mean(x * x, d))\n    return x * scale, scale",
    ],
)
@pytest.mark.parametrize("width", [128, 256])
def test_a_statistic_of_each_row_is_stored_by_the_kernel_of_those_rows(body, width):
    head = "def f(x: bf16[s, d], y: bf16[t, d]) -> (bf16[s, d], f32[s]):"
    text = f"axis s = 32768, t = 4096, d = {width}\n{head}\n    {body}\n"
    assert len(scheduled(graph(text), HOPPER).kernels) == 1


def test_weights_that_a_scatter_repeats_along_its_rows_are_stored():
    program = graph("""axis n = 20000, d = 50, c = 80, cell = 30000
def splat(x: f32[n, c], logits: f32[d, n], at: i32[d, n]) -> f32[cell, c]:
    return Scatter(add, full(0.0, over=(cell, c)), at, softmax(logits, over=d) * x, over=cell)
""")
    assert any(each.shape == (50, 20000) for kernel in scheduled(program, HOPPER).kernels for each in kernel.writes)
