"""A kernel that works row by row and takes the sums down its columns too."""

import dataclasses

import headrace as hr
import pytest
from generated import HAS_GPU, TARGET, run_generated, runs
from headrace.backends.reference.interpreter import interpret
from headrace.backends.xla import emitters
from headrace.backends.xla.targets import HOPPER
from headrace.ir.analysis.counts import program_cost
from headrace.ir.errors import Refusal
from headrace.ir.text.printer import format_program
from headrace.passes.tile.siblings import column_sums
from support import assert_agrees, draw_inputs, graph, scheduled

pytestmark = pytest.mark.sampled


def norm(formula, dtype="bf16", rows="t", **sizes):
    axes = ", ".join(f"{name} = {size}" for name, size in ({"b": 3, "t": 300, "m": 384} | sizes).items())
    array = f"{dtype}[{rows}, m]"
    return f"axis {axes}\ndef f(x: {array}, gain: {dtype}[m], bias: {dtype}[m]) -> {array}:\n    return {formula}\n"


def gradient(text):
    return hr.grad(hr.parse(text)).elaborate()


NORM = "layernorm(x, m) * gain + bias"
FORWARD = "sums that are worked on further"  # the other cases are differentiated
CASES = {
    "a layer norm": norm(NORM),
    "an RMS norm in f32": norm("rmsnorm(x, m) * gain", "f32"),
    "two axes of rows": norm(NORM, rows="b, t"),
    "rows of an odd length": norm(NORM, m=301),
    "the last nest reads what the first stores": norm("max(log_softmax(x * gain, m), log_softmax(x * gain, m) / 10)"),
    "masked rows": norm(f"where(index(t) < 170, {NORM}, 0)"),
    FORWARD: """axis t = 300, m = 384
def f(x: f32[t, m]) -> (f32[t, m], f32[m]):
    return softmax(x, m), sqrt(sum(x * x, t))
""",
}
LARGE = {
    "rows in a cluster": norm(NORM, m=32768),
    "long rows": norm(NORM, t=1200, m=4096),
    "no reduction along the rows": norm("gelu(x * gain + bias)", t=16200, m=1024),
}


def program_of(case):
    return (graph if case == FORWARD else gradient)((CASES | LARGE)[case])


@pytest.fixture
def merging(monkeypatch):
    """Whatever that costs, and however little is read."""
    summed_rows, free_launches = column_sums._summed_rows, dataclasses.replace(HOPPER, launch_seconds=0)
    monkeypatch.setattr(column_sums, "_summed_rows", lambda rows, sums, _: summed_rows(rows, sums, free_launches))
    monkeypatch.setattr(column_sums, "_lengths", lambda *_: [75])
    monkeypatch.setattr(column_sums, "MODEL_ERROR", 0)


@pytest.mark.parametrize("case", CASES)
def test_the_schedule_and_its_portable_code_give_the_meaning(case, merging, monkeypatch):
    monkeypatch.setattr(emitters, "_generate_for_gpu", lambda *_: Refusal("this is a test"))
    arrays = draw_inputs(program := program_of(case))
    text = format_program(scheduled(program, HOPPER))
    assert "sequential t_within" in text
    assert_agrees(interpret(hr.parse(text).program, arrays, HOPPER)[0], program, arrays)
    assert_agrees(hr.jit(hr.parse(text))(*arrays), program, arrays)


@runs
@pytest.mark.parametrize("case", [*CASES, *LARGE] if HAS_GPU else ["an RMS norm in f32"])
def test_and_so_do_the_generated_kernels(case, merging):
    arrays = draw_inputs(program := program_of(case))
    text = format_program(program)
    assert "_within" in hr.jit(hr.parse(text), target=TARGET).lower().ir()
    assert_agrees(run_generated(text, arrays), program, arrays)


@pytest.mark.parametrize("sizes", [{"t": 24000, "m": 3072}, {"rows": "b, t", "b": 8, "t": 2048, "m": 2048}], ids=str)
def test_a_large_norm_reads_its_operands_once(sizes):
    schedule = scheduled(program := gradient(norm(NORM, "f32", **sizes)), HOPPER)
    least = sum(each.size_bytes for each in (*program.inputs, *program.outputs))
    assert program_cost(schedule).dram_bytes < 1.25 * least
    assert schedule.kernels[0].grid.prefetches


def test_a_prime_number_of_rows_keeps_them_apart():
    assert "_within" not in format_program(scheduled(gradient(norm(NORM, t=16381, m=4096)), HOPPER))
