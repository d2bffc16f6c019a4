"""Products of small integers go through a GPU's tensor cores as floats, and stay exact."""

import numpy as np
import pytest
from generated import run_generated, runs
from headrace.backends.reference.interpreter import interpret
from headrace.backends.reference.meaning import evaluate
from headrace.backends.xla.targets import HOPPER
from support import draw_inputs, graph, scheduled

pytestmark = pytest.mark.sampled

CASES = {  # the types, the sum's length, and the product
    "unsigned by signed": ("u8", "i8", 1024, "MM(x, w, k)"),
    "both unsigned, in ragged chunks": ("u8", "u8", 1000, "MM(x, w, k)"),
    "a depth of 80": ("i8", "i8", 80, "MM(x, w, k)"),
    "zero points": ("u8", "u8", 640, "MM(x - 3, 255 - w, k)"),
    "unpacked": ("i8", "u8", 64, "MM(full(x, two), unpack(w, i4, two), (k, two))"),
    "clamped": ("i32", "i4", 96, "MM(min(max(40 * x, -256), 256), w, k)"),
}


def program_for(x, w, depth, product):
    return f"""axis m = 64, n = 64, k = {depth}, two = 2
def f(x: {x}[m, k], w: {w}[n, k]) -> i32[m, n]:
    return {product}
"""


def inputs_for(program):
    """The first rows have the greatest magnitudes, but for one odd term."""
    arrays = draw_inputs(program)
    for array, tensor in zip(arrays, program.inputs, strict=True):
        limits = tensor.dtype.limits
        array[0] = (limits.min or limits.max) if tensor.dtype.is_quantised else 9
        array[0, 0] = 1
    return arrays


def is_in_floats(schedule):
    return any("multiplied as bf16" in each.choice for each in schedule.decisions)


@pytest.mark.parametrize("case", CASES)
def test_the_schedule_is_exact(case):
    arrays = inputs_for(program := graph(program_for(*CASES[case])))
    schedule = scheduled(program, HOPPER)
    assert is_in_floats(schedule)
    np.testing.assert_array_equal(interpret(schedule, arrays, HOPPER)[0], evaluate(program, arrays))


@runs
@pytest.mark.parametrize("case", CASES)
def test_and_so_are_the_tensor_cores(case):
    arrays = inputs_for(program := graph(text := program_for(*CASES[case])))
    found = run_generated(text, arrays, tile={"m": 64})
    np.testing.assert_array_equal(found, evaluate(program, arrays)[0])


@pytest.mark.parametrize(
    ("x", "w", "product"), [("i8", "i8", "MM(x, w, k)"), ("i32", "i8", "MM(x, w, k)"), ("u8", "i8", "MM(x + 2, w, k)")]
)
def test_others_stay_integers(x, w, product):
    assert not is_in_floats(scheduled(graph(program_for(x, w, 128, product)), HOPPER))
