"""Pages of a cache, and matrices of experts, which the copy engine of a GPU gathers."""

import headrace as hr
import numpy as np
import pytest
from generated import HAS_MOSAIC, run_generated, runs
from headrace.backends.reference.interpreter import interpret
from headrace.backends.xla.mosaic.plan import plans_for
from headrace.backends.xla.targets import HOPPER
from headrace.ir.text.printer import format_program
from support import assert_agrees, draw_inputs, example, graph, scheduled

pytestmark = pytest.mark.sampled


def paged(slot, page):
    """A page that is used twice, and -1 for those past the length. What no sequence holds is NaN."""
    sizes = {"batch": 2, "head": 1, "group": 4, "dim": 64, "pool": 5, "slot": slot, "page": page}
    q, kp, vp, table, _ = draw_inputs(source := graph(example("paged_decode"), sizes=sizes))
    kp[0], vp[0], kp[4], vp[4] = np.nan, np.nan, np.nan, np.nan
    table = np.int32([np.arange(page) % 3 + 1, [3, 5, *[-1] * (page - 2)]])
    return "paged_decode", sizes, source, [q, kp, vp, table, np.int32([slot * page - 3, 2 * slot])]


def grouped():
    sizes = {"block": 4, "row": 64, "model": 256, "hidden": 64, "expert": 3}
    x, w, _ = draw_inputs(source := graph(example("grouped_matmul"), sizes=sizes))
    w[0], w[2] = np.nan, np.nan
    return "grouped_matmul", sizes, source, [x, w, np.int32([1, -1, 3, 1])]


CASES = {"small pages": lambda: paged(16, 21), "large pages": lambda: paged(256, 3), "experts": grouped}


@pytest.mark.thorough
@pytest.mark.parametrize("case", CASES)
def test_a_block_that_is_out_of_range_reads_zeros(case):
    name, sizes, source, arrays = CASES[case]()
    schedule = scheduled(source, HOPPER)
    assert "or_zero" in format_program(schedule)
    assert_agrees(interpret(schedule, arrays)[0], source, arrays)
    if not HAS_MOSAIC:  # it then falls back to loops
        assert_agrees(hr.jit(hr.load(name), target="hopper", sizes=sizes)(*arrays), source, arrays)


@pytest.mark.thorough
def test_the_loader_brings_several_pages_to_a_tile():
    sizes = {"batch": 32, "head": 8, "group": 4, "dim": 128, "pool": 999, "slot": 16, "page": 200}
    (plan,) = plans_for(scheduled(graph(example("paged_decode"), sizes=sizes), HOPPER).kernels[0], HOPPER)
    assert not [*plan.departures()] and sum(each.pieces > 1 for each in plan.forms.values()) == 2


@runs
@pytest.mark.parametrize("case", CASES)
def test_generated_kernels_gather_blocks(case):
    name, sizes, source, arrays = CASES[case]()
    assert_agrees(run_generated(example(name), arrays, sizes=sizes), source, arrays)
