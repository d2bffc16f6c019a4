"""What the cost model finds out about a block's layout, loads and stores."""

import pytest
from headrace.backends.reference.interpreter import interpret
from headrace.backends.xla.mosaic.plan import Plan
from headrace.backends.xla.targets import HOPPER
from headrace.ir.analysis.positions import Runs, range_of
from headrace.ir.analysis.precision import may_use_rough_functions
from headrace.ir.expr import Const, Index, apply
from headrace.ir.types import Axis
from headrace.passes.cost import predicted_seconds, tiles_in
from headrace.passes.cost.accesses import accesses_of
from headrace.passes.cost.block import Block
from headrace.passes.cost.block_time import BlockModel
from support import assert_agrees, draw_inputs, graph, scheduled
from test_cost import planned

pytestmark = pytest.mark.sampled


def footprints(formula):
    """Of the loads from x by a tile of 256 lanes, with one element to a thread at a time."""
    text = f"axis n = 65536, c = 4096\ndef f(x: f32[n], at: i32[c]) -> f32[c]:\n    return {formula}"
    (kernel,) = scheduled(graph(text), HOPPER, tile={"c": 256}).kernels
    loads = (each for each in accesses_of(kernel, Runs(kernel), HOPPER) if each.place.tensor.name == "x")
    return [each.footprint(tiles_in(kernel), rows=None, held=1) for each in loads]


@pytest.mark.parametrize(
    ("position", "sectors", "lookups"),
    [("index(c)", 32, 8), ("4 * index(c)", 128, 32), ("index(c) // 8", 4, 8), ("16 * index(c)", 256, 128)],
)
def test_a_stride_costs_sectors_and_lookups(position, sectors, lookups):
    (footprint,) = footprints(f"Gather(x, {position}, n)")
    assert (footprint.sector_bytes, footprint.lookups) == (32 * sectors, lookups)


def test_positions_from_data_are_random_but_for_those_that_share_it():
    (each_its_own,), (in_fours,) = (footprints(f"Gather(x, {at}, n)") for at in ("at", "Gather(at, index(c) // 4, c)"))
    assert 240 <= each_its_own.sector_bytes / 32 <= 256 and 58 <= in_fours.sector_bytes / 32 <= 64


def test_a_load_finds_the_sectors_of_its_neighbour():
    first, second = footprints("Gather(x, 2 * index(c), n) + Gather(x, 2 * index(c) + 1, n)")
    assert (first.fresh_bytes, second.fresh_bytes) == (2048, 0)


@pytest.mark.parametrize("name", ["transpose", "odd_transpose", "chamfer", "grouped_dequantise", "layernorm_columns"])
def test_the_model_expects_the_layout_that_the_plan_takes(name):
    for kernel in planned(name).kernels:
        block = Block(BlockModel(kernel, HOPPER)._census, tiles_in(kernel), lambda _: 1, HOPPER.timings, cache_bytes=0)
        layout, plan = block.layout, Plan(kernel, HOPPER)
        assert (layout.rows, layout.warpgroups) == (plan.shapes.rows and plan.shapes.rows.axis, plan.workers)


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "passes"), [("spectral_elements", 8), ("transposed_conv", 10)])
def test_a_small_product_stays_near_the_speed_of_the_memory(name, passes):
    """Neither by reading an operand again for each of the result's outer rows, nor by storing parts of sectors."""
    program = planned(name)
    once = sum(each.size_bytes for each in (*program.inputs, *program.outputs)) / HOPPER.dram_bytes_per_second
    assert sum(predicted_seconds(each, HOPPER) for each in program.launches) < passes * once


def test_an_array_may_have_more_elements_than_i32_can_count():
    program = scheduled(graph("axis a = 65536, b = a\ndef f(x: bf16[a, b]) -> f32:\n    return sum(x, (a, b))"), HOPPER)
    assert sum(predicted_seconds(each, HOPPER) for each in program.launches) > 2**33 / HOPPER.dram_bytes_per_second


@pytest.mark.parametrize(
    ("formula", "dtype", "result", "is_rough"),
    [
        ("MM(tanh(x), w, k)", "bf16", "f32[m, n]", True),
        ("MM(tanh(x), w, k)", "f16", "f32[m, n]", False),
        ("tanh(MM(x, w, k))", "bf16", "f32[m, n]", False),
        ("x + gelu_tanh(x)", "f32", "bf16[m, k]", True),
        ("softmax(30 * tanh(x / 30), k)", "f32", "bf16[m, k]", True),
        ("x - tanh(x)", "f32", "bf16[m, k]", False),
        ("2 * tanh(x / 2) - x", "f32", "bf16[m, k]", False),
        ("where(tanh(x) > 0.5, 1.0, 0.0)", "f32", "bf16[m, k]", False),
    ],
)
def test_tanh_is_rough_only_where_a_narrow_type_hides_it(formula, dtype, result, is_rough):
    text = f"axis m = 64, k = 64, n = 64\ndef f(x: {dtype}[m, k], w: {dtype}[k, n]) -> {result}:\n    return {formula}"
    (kernel,) = scheduled(graph(text), HOPPER).kernels
    assert may_use_rough_functions(kernel) == is_rough


@pytest.mark.parametrize(("shift", "ends"), [(0, (0, 4)), (-1, (0, 7)), (6, (0, 7))])
def test_a_remainder_is_no_more_than_a_natural_dividend(shift, ends):
    assert range_of(apply("mod", apply("add", Index(Axis("c", 5), 0), Const(shift)), Const(8))) == ends


@pytest.mark.parametrize(("first", "second", "loads"), [(-1, 1, 3), (-2, -1, 4), (299, 2, 4), (-301, 1, 3)])
def test_a_periodic_stencil_of_a_stencil_reads_each_neighbour_once(first, second, loads):
    program = graph(f"""axis row = 3, cell = 300
def f(u: f32[row, cell]) -> f32[row, cell]:
    a = u * Gather(u, (index(cell) + {first}) % 300, over=cell)
    return a - Gather(a, ({second} + index(cell)) % 300, over=cell)
""")
    schedule, arrays = scheduled(program, HOPPER), draw_inputs(program)
    assert sum(stage.name.startswith("load") for each in schedule.kernels for stage in each.stages) == loads
    assert_agrees(interpret(schedule, arrays)[0], program, arrays)
