"""The backward passes of attention, as generated GPU kernels."""

import headrace as hr
import jax
import jax.numpy as jnp
import pytest
from attention_variants import VARIANTS, variant
from generated import HAS_GPU, lowers, run_generated, runs
from headrace.backends.reference.interpreter import interpret
from headrace.backends.reference.meaning import evaluate
from headrace.backends.xla import emitters
from headrace.backends.xla.targets import HOPPER
from headrace.driver.measure.agreement import relative_error
from headrace.ir.errors import Refusal
from headrace.ir.schedule import Engine
from headrace.ir.text.printer import format_program
from headrace.passes.grad import differentiate
from headrace.passes.grad.checkpoints import Checkpoints
from headrace.passes.tile.estimates import estimate
from headrace.passes.tile.siblings import choice
from support import as_tuple, assert_agrees, draw_inputs, graph, scheduled

pytestmark = pytest.mark.sampled

RAGGED = {"queries": 250, "keys": 1025, "depth": 24, "width": 40}
REAL = {"queries": 4096, "keys": 4096, "depth": 128, "width": 128, "heads": 32}
SIZES = [{}, RAGGED, {"queries": 840, "keys": 777, "depth": 128, "width": 128}, {"depth": 96, "width": 80}]


@pytest.fixture(params=["apart", "by keys", "by queries"])
def merging(request, monkeypatch):
    """The largest group of siblings is merged, whatever that costs."""
    every = choice._mergers

    def chosen(table, nests):
        rows = {"by keys": "t", "by queries": "s"}.get(request.param)
        found = (each for each in every(table, nests) if each.grid[-1].axis.name == rows)
        return [each for each in found if not estimate(each.main, HOPPER).falls_back][:1]

    monkeypatch.setattr(choice, "_mergers", chosen)
    monkeypatch.setattr(choice, "MODEL_ERROR", 0)
    return request.param


def passes_of(text):
    """The forward pass, the places of what it saves, the backward pass, and both as one program."""
    program = graph(text)
    floats = [each for each in program.inputs if each.dtype.is_float]
    chosen = Checkpoints(program, floats, HOPPER)
    return chosen.forward, chosen.kept, chosen.backward(program.outputs), differentiate(program, floats)


def assert_gives_the_gradients(text, run):
    forward, kept, backward, whole = passes_of(text)
    *inputs, cotangent = arrays = draw_inputs(whole)
    outputs = as_tuple(run(forward, inputs))
    assert_agrees(run(backward, [*inputs, *(outputs[each] for each in kept), cotangent]), whole, arrays)


def interpreted(program, arrays):
    """By way of the schedule's text."""
    schedule = hr.parse(format_program(scheduled(program, HOPPER))).program
    return interpret(schedule, arrays, HOPPER)[0]


@pytest.mark.parametrize("name", [*VARIANTS][1::3])
def test_the_schedule_gives_the_gradients(name, merging):
    assert_gives_the_gradients(variant(name, 150, 201, 24, 40), interpreted)


@pytest.mark.thorough
@pytest.mark.parametrize("sizes", SIZES[:2], ids=str)
@pytest.mark.parametrize("name", VARIANTS)
def test_and_so_it_does_for_every_variant(name, sizes, merging):
    assert_gives_the_gradients(variant(name, **sizes), interpreted)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["causal", pytest.param("grouped heads", marks=pytest.mark.thorough)])
def test_a_merged_kernel_can_fall_back(name, merging, monkeypatch):
    monkeypatch.setattr(emitters, "_generate_for_gpu", lambda *_: Refusal("this is a test"))

    def run(program, arrays):
        return hr.jit(hr.parse(format_program(program)), target="hopper", tile={"s": 64, "t": 64})(*arrays)

    assert_gives_the_gradients(variant(name, 150, 201, 24, 40), run)


@lowers
@runs
@pytest.mark.thorough
@pytest.mark.parametrize("sizes", SIZES if HAS_GPU else SIZES[:1], ids=str)
@pytest.mark.parametrize("name", VARIANTS if HAS_GPU else ["full", "window and cap", "sinks"])
def test_both_passes_are_generated_and_give_the_gradients(name, sizes, merging):
    def run(program, arrays):
        return run_generated(format_program(program), arrays, may_race=merging != "apart")

    assert_gives_the_gradients(variant(name, **sizes), run)


@lowers
@runs
@pytest.mark.thorough
@pytest.mark.parametrize("merging", ["by keys"], indirect=True)
def test_and_without_pipelining(merging):
    def run(program, arrays):
        return run_generated(format_program(program), arrays, may_race=True, pipeline=False)

    assert_gives_the_gradients(variant("causal"), run)


@pytest.mark.parametrize("merging", ["by keys"], indirect=True)
@pytest.mark.parametrize("name", ["full", "causal"])
def test_the_errors_are_within_twice_those_of_the_plain_formula_in_bf16(name, merging):
    forward, kept, backward, whole = passes_of(variant(name))
    *inputs, cotangent = arrays = draw_inputs(whole)

    def run(program, arrays):
        return run_generated(format_program(program), arrays) if HAS_GPU else interpreted(program, arrays)

    def plain(q, k, v):
        scores = jnp.where(jnp.tri(256, dtype=bool) | (name == "full"), q @ k.mT / 8, -jnp.inf)
        return jax.nn.softmax(scores) @ v

    outputs = run(forward, inputs)
    ours = run(backward, [*inputs, *(outputs[each] for each in kept), cotangent])
    theirs = jax.vjp(plain, *map(jnp.asarray, inputs))[1](jnp.asarray(cotangent))
    for one, other, exact in zip(ours, theirs, evaluate(whole, arrays), strict=True):
        assert relative_error(one, exact) <= 2 * relative_error(other, exact)


def products_in(schedule):
    return sum(stage.engine is Engine.MATRIX for kernel in schedule.kernels for stage in kernel.stages)


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.thorough] * (n != "causal")) for n in VARIANTS])
def test_at_real_sizes_one_kernel_takes_five_products(name):
    schedule = scheduled(passes_of(variant(name, **REAL).replace("< 70", "< 1024"))[2], HOPPER)
    assert products_in(schedule) == 5 and sum(bool(each.accumulates) for each in schedule.kernels) == 1


@pytest.mark.thorough
def test_deterministic_forbids_sums_that_cross_blocks():
    text = format_program(passes_of(variant("sinks", **REAL))[2])
    schedule = hr.parse(hr.jit(hr.parse(text), target="hopper", deterministic=True).lower().ir()).program
    assert products_in(schedule) == 7 and not any(each.accumulates for each in schedule.kernels)


def test_and_so_does_a_forward_program():
    text = format_program(passes_of(variant("causal", **REAL))[2]).replace("\ngradient\n", "\n")
    assert not any(each.accumulates for each in scheduled(hr.parse(text).program, HOPPER).kernels)
