"""Nests of a gradient that share a table of pairs, merged into one kernel with sums that cross its blocks.

HEADRACE_PROGRAMS sets how many random ones.
"""

import dataclasses
import os
import random

import headrace as hr
import pytest
from attention_variants import variant
from headrace.backends.reference.interpreter import interpret
from headrace.backends.xla.targets import HOPPER
from headrace.driver.measure.agreement import worst_error
from headrace.ir.analysis.counts import program_cost
from headrace.ir.text.printer import format_program
from headrace.passes.fuse import fission
from headrace.passes.grad.checkpoints import Checkpoints
from headrace.passes.tile.estimates import estimate
from headrace.passes.tile.siblings import choice
from support import draw_inputs, scheduled

pytestmark = pytest.mark.sampled

COUNT = int(os.environ.get("HEADRACE_PROGRAMS", "24"))
CHANGES = [
    "x * sigmoid(row)",
    "x * sigmoid(column)",
    "x + pair",
    "x * sigmoid(scalar)",
    "3 * tanh(x / 3)",
    "where(index(t) <= index(s) + 3, x, -2)",
    "x + MM(p, k, d) / 8",
]
RESULTS = [
    ("MM(softmax(x, t), v, t)", "s, e"),
    ("MM(softmax(where(abs(index(s) - index(t)) < 150, x, -inf), t), v, t)", "s, e"),
    ("MM(where(index(t) > index(s) - 9, sigmoid(x), 0), v, t)", "s, e"),
    ("logsumexp(x, t)", "s"),
    ("sum(sigmoid(x) ** 2, s)", "t"),
]


def pairwise(seed):
    draw = random.Random(seed)
    sizes = {
        "b": draw.choice([1, 2]),
        "h": draw.choice([1, 3]),
        "s": draw.choice([130, 256]),
        "t": draw.choice([200, 257]),
    }
    sizes |= {"d": draw.choice([16, 24]), "e": draw.choice([8, 16])}
    own, (result, axes) = draw.choice(["b, h, ", "b, ", ""]), draw.choice(RESULTS)
    steps = "".join(f"    x = {each}\n" for each in draw.sample(CHANGES, draw.randrange(3)))
    return f"""axis {", ".join(f"{name} = {size}" for name, size in sizes.items())}
def f(q: bf16[b, h, s, d], p: bf16[b, h, s, d], k: bf16[{own}t, d], v: bf16[{own}t, e], row: f32[h, s],
      column: bf16[b, t], pair: bf16[h, s, t], scalar: f32) -> f32[b, h, {axes}]:
    x = MM(q, k, d) / 4
{steps}    return {result}
"""


def force_merging(monkeypatch, number):
    every = choice._mergers

    def one(table, nests):
        found = [each for each in every(table, nests) if not estimate(each.main, HOPPER).falls_back]
        return found[number % len(found) :][:1] if found else []

    monkeypatch.setattr(choice, "_mergers", one)
    monkeypatch.setattr(choice, "MODEL_ERROR", 0)
    monkeypatch.setattr(fission.Fission, "cuts", lambda *_: {})  # at these sizes it would store the table


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.thorough] * (n >= 3)) for n in range(COUNT)])
def test_any_merger_keeps_the_meaning(seed, monkeypatch):
    """That of the kernels apart: a scalar's gradient cancels too much to be compared with float64."""
    force_merging(monkeypatch, seed)
    arrays = draw_inputs(program := hr.grad(hr.parse(pairwise(seed))).elaborate())
    apart, _ = interpret(scheduled(dataclasses.replace(program, is_gradient=False), HOPPER), arrays)
    schedule = hr.parse(text := format_program(scheduled(program, HOPPER))).program
    assert format_program(schedule) == text
    outputs, counts = interpret(schedule, arrays, HOPPER)
    assert worst_error(outputs, apart) < 2**-8  # the rounding of bf16
    assert (counts.dram_bytes, counts.flops) == (program_cost(schedule).dram_bytes, program_cost(schedule).flops)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "body",
    [
        "merge(attend(heads(q), heads(k), heads(v)), (h, d), m)",
        "merge(attend(rmsnorm(heads(q), d), rmsnorm(heads(k), d), heads(v)), (h, d), m)",
    ],
    ids=["views", "norms"],
)
def test_the_steps_between_siblings_make_way(body):
    text = f"""axis s = 4096, t = s, h = 32, d = 128, m = h * d
def heads(x):
    return split(x, m, (h, d))
def attend(q, k, v):
    return MM(softmax(MM(q, k, d) / 11, t), v, t)
def f(q: bf16[s, m], k: bf16[t, m], v: bf16[t, m]) -> bf16[s, m]:
    return {body}
"""
    assert any(each.accumulates for each in scheduled(hr.grad(hr.parse(text)).elaborate(), HOPPER).kernels)


@pytest.fixture(scope="module")
def merged():
    return hr.jit(hr.grad(hr.parse(variant("causal", 4096, 4096, 128, 128, heads=32))), target="hopper").lower()


def test_it_is_remarked_on_and_planned(merged):
    assert any("blocks add to it in any order" in each for each in merged.remarks)
    assert "from all warpgroups" in merged.plan() and "in the room of d_q" in merged.plan()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("scatter add", "scatter max", "must be f32, and have one `scatter add`"),
        (
            "k_tile over t)\n      matrix d_k",
            "k_tile over t) * 2.0\n      matrix d_k",
            "in a loop over an axis it lacks",
        ),
        ("state d_v: f32[g, e, t] @registers = 0.0", "state d_v: f32[g, e, t] @registers = 1.0", "starts at 0"),
        ("matrix d_v @compute async", "matrix d_v @compute late", "none `early` or `late`"),
    ],
)
def test_a_broken_rule_is_reported(merged, old, new, message):
    assert merged.ir().count(old) == 1
    with pytest.raises(hr.Error, match=message):
        hr.parse(merged.ir().replace(old, new))


@pytest.mark.thorough
def test_a_merger_that_has_no_room_for_the_given_tiles_is_not_made():
    backward = hr.grad(hr.parse(variant("causal", 4096, 4096, 128, 128, heads=32)))
    assert "d_q_unscaled_sum" not in hr.jit(backward, target="hopper", tile={"s": 128, "t": 128}).lower().ir()


@pytest.mark.thorough
def test_no_sibling_is_parted_for_a_merger_that_gains_less_than_that_costs():
    sizes = {"batch": 4, "head": 16, "seq": 4096, "dim": 128}
    program = hr.load("window_cap").elaborate(sizes)
    backward = scheduled(Checkpoints(program, program.inputs, HOPPER).backward(program.outputs), HOPPER)
    assert not any(len(each.writes) == 1 and each.writes[0].name == "d_v" for each in backward.kernels)
