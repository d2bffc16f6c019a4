"""The cost model, and the schedules that it chooses for a GPU."""

from pathlib import Path

import headrace as hr
import numpy as np
import pytest
from generated import force_layout
from headrace.backends.reference.interpreter import interpret
from headrace.backends.reference.meaning import evaluate
from headrace.backends.xla.targets import HOPPER
from headrace.driver.measure.agreement import worst_error
from headrace.driver.output.layout import BYTES, scaled
from headrace.ir.analysis.counts import program_cost, tiles_of
from headrace.ir.analysis.limits import beyond_limits
from headrace.ir.schedule import Engine
from headrace.passes.cost import predicted_seconds
from headrace.passes.cost.roofline import floor_of
from support import assert_agrees, draw_inputs, example, graph, scheduled

pytestmark = pytest.mark.sampled

CORPUS = {path.stem: path for path in sorted((Path(__file__).parents[2] / "benchmarks" / "corpus").glob("*/*.hr"))}
PRODUCT = "axis m = 64, k = 64, n = 64\ndef f(a: f32[m, k], b: f32[k, n]) -> f32[m, n]:\n    return MM(a, b, k)\n"


def planned(name, **sizes):
    return scheduled(graph(CORPUS[name].read_text(encoding="utf-8"), sizes=sizes), HOPPER)


@pytest.mark.thorough
@pytest.mark.parametrize("name", CORPUS)
def test_the_corpus_is_within_the_limits_and_above_its_bounds(name):
    program = planned(name)
    assert not any(beyond_limits(kernel, HOPPER) for kernel in program.kernels)
    assert all(0 <= floor_of(each, HOPPER).seconds <= predicted_seconds(each, HOPPER) for each in program.launches)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name", ["clip_gradient", "layernorm_columns", "softmax_few_rows", "bias_gradient", "pairwise_sigmoid_loss"]
)
def test_a_reduction_with_few_results_fills_the_card(name):
    first, *_ = planned(name).kernels
    assert first.top.trips > HOPPER.parallel_units / 2


@pytest.mark.parametrize("name", ["global_norm", "ridge_loss", "two_towers", "masked_mean"])
def test_unlike_sweeps_each_run_at_about_the_speed_of_the_memory(name):
    program = planned(name)
    reading = sum(each.size_bytes for each in program.inputs) / HOPPER.dram_bytes_per_second
    assert sum(predicted_seconds(each, HOPPER) for each in program.launches) < 1.3 * reading


def test_results_are_parted_if_one_sweep_would_hold_up_another():
    text = """axis a = 8192, b = 4096, c = 3000
def f(x: f32[a, b], y: f32[c, b]) -> (f32, f32[b]):
    return Reduce(max, abs(x), (a, b)), sum(x, a) * sum(y, c)"""
    program = scheduled(graph(text), HOPPER)
    sweeping = [each for each in program.kernels if not set(program.inputs).isdisjoint(each.reads)]
    assert len(sweeping) > 1 and all(each.top.trips > HOPPER.parallel_units / 4 for each in sweeping)


def test_sums_of_the_same_data_are_parted_from_their_reader_together():
    text = """axis r = 8, c = 2000000
def f(x: f32[r, c], y: f32[r, c]) -> f32[r]:
    return sum(abs(x - y * sum(x * y, c) / sum(y * y, c)), c)"""
    program = scheduled(graph(text), HOPPER)
    assert program_cost(program).dram_bytes < 2.1 * sum(each.size_bytes for each in program.inputs)


def test_a_sum_of_all_of_a_product_keeps_its_meaning():
    program = graph(CORPUS["pairwise_sigmoid_loss"].read_text(encoding="utf-8"), sizes={"image": 700, "dim": 64})
    arrays = draw_inputs(program)
    assert_agrees(interpret(scheduled(program, HOPPER), arrays, HOPPER)[0], program, arrays)


def test_a_product_is_not_fused_into_a_gather():
    assert program_cost(planned("unsort")).dram_bytes < 3e9


@pytest.mark.thorough
def test_keys_are_rotated_once():
    *packs, attention = planned("rope_attention").kernels
    assert packs and all(each.dtype.is_narrow for each in attention.reads)


def test_a_sine_is_not_taken_again_for_each_head():
    *tables, _ = planned("rotary").kernels
    assert [each.size_bytes for table in tables for each in table.writes] == [8192 * 64 * 4] * 2


def test_attention_in_base_two_with_a_scale_from_the_caller_is_one_sweep():
    (kernel,) = planned("base2_attention").kernels
    assert len(kernel.controllers) == 2 and tiles_of(kernel)["N"] == 128


@pytest.mark.parametrize("scale", [0.25, -0.05, 0, 40])
def test_whatever_that_scale_is(scale):
    sizes = {"Z": 1, "H": 1, "M": 8, "N": 200, "D": 16}
    program = graph(CORPUS["base2_attention"].read_text(encoding="utf-8"), sizes=sizes)
    arrays = [*draw_inputs(program)[:3], np.float32(scale)]
    assert_agrees(interpret(scheduled(program, HOPPER, tile={"N": 64}), arrays, HOPPER)[0], program, arrays)


@pytest.mark.parametrize("magnitude", [1e-15, 1, 1e15])
def test_a_product_of_f32_keeps_its_digits_on_the_tensor_cores(magnitude):
    program = graph(PRODUCT, sizes={"k": 512})
    schedule, arrays = scheduled(program, HOPPER, tile={"m": 64}), [magnitude * x for x in draw_inputs(program)]
    assert not any(beyond_limits(kernel, HOPPER) for kernel in schedule.kernels)
    assert worst_error(interpret(schedule, arrays, HOPPER)[0], evaluate(program, arrays)) < 1e-6


@pytest.mark.parametrize("right", ["f32", "bf16"])
@pytest.mark.parametrize("side", [0, 1])
def test_and_its_infinities(right, side):
    program = graph(PRODUCT.replace("b: f32", f"b: {right}").replace("MM(a, b", "MM(a, cast(b, f32)"))
    arrays = draw_inputs(program)
    arrays[side][3, 5], arrays[side][7, 9] = np.inf, -np.inf
    assert_agrees(interpret(scheduled(program, HOPPER, tile={"m": 64}), arrays, HOPPER)[0], program, arrays)


@pytest.mark.parametrize("side", [0, 1])
def test_and_values_beyond_the_largest_bf16(side):
    program = graph(PRODUCT)
    arrays = [each / 100 for each in draw_inputs(program)]
    arrays[side][3, 5], arrays[side][7, 9] = np.finfo(np.float32).min, 3.39e38
    (result,), _ = interpret(scheduled(program, HOPPER, tile={"m": 64}), arrays, HOPPER)
    np.testing.assert_allclose(result, evaluate(program, arrays)[0], rtol=1e-5, atol=1e-8)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("spelling", "usual", "sizes"),
    [
        ("sum(a * b, k)", "MM(a, b, k)", {"m": 4096, "k": 1001, "n": 2003}),
        ("relu(sum(b * a / 8, k))", "relu(MM(b, a, k) / 8)", {"m": 4096, "k": 1024, "n": 3000}),
    ],
)
def test_a_sum_of_products_is_scheduled_as_the_product(spelling, usual, sizes):
    def seconds(formula):
        program = scheduled(graph(PRODUCT.replace("MM(a, b, k)", formula), sizes=sizes), HOPPER)
        return [predicted_seconds(each, HOPPER) for each in program.launches]

    assert seconds(spelling) == pytest.approx(seconds(usual))
    arrays = draw_inputs(program := graph(PRODUCT.replace("MM(a, b, k)", spelling)))
    assert_agrees(interpret(scheduled(program, HOPPER), arrays, HOPPER)[0], program, arrays)


def test_a_product_of_bools_is_counted_exactly_on_the_tensor_cores():
    text = PRODUCT.replace("MM(a, b, k)", "MM(a > 0, b > 0, k)").replace("-> f32", "-> i32")
    arrays, schedule = draw_inputs(program := graph(text)), scheduled(graph(text), HOPPER)
    assert any(stage.engine is Engine.MATRIX for stage in schedule.kernels[-1].stages)
    assert not any(beyond_limits(kernel, HOPPER) for kernel in schedule.kernels)
    np.testing.assert_array_equal(interpret(schedule, arrays, HOPPER)[0][0], evaluate(program, arrays)[0])


def test_a_histogram_is_privatised():
    program = planned("histogram")
    assert any("copies first" in each.text for each in program.remarks)


def test_explain_counts_what_runs_where_the_schedule_is_set_aside():
    lowered = hr.jit(hr.load(CORPUS["product_deep"]), target="hopper").lower()
    (kernel,), text = lowered.kernels, lowered.explain()
    assert f"{scaled(kernel.dram_bytes, BYTES)}" in " ".join(text.split("\n\n")[0].split()) and "Buffers" not in text


def test_a_lone_product_of_an_odd_size_goes_to_the_library_from_a_file_too():
    program = hr.load(CORPUS["product_odd"])
    function = hr.jit(program, target="hopper", sizes={"m": 393, "k": 393, "n": 393})
    (kernel,), remarks = function.lower().kernels, function.lower().remarks
    assert kernel.emitter == "library" and any("XLA's library" in each for each in remarks)
    saved = hr.jit(hr.parse(function.lower().ir()))
    arrays = draw_inputs(meaning := program.elaborate({"m": 393, "k": 393, "n": 393}))
    assert saved.lower().kernels[0].emitter == "library"
    assert_agrees(saved(*arrays), meaning, arrays)


@pytest.mark.parametrize(("result", "options"), [("relu(MM(a, b, k))", {}), ("MM(a, b, k)", {"tile": {"m": 128}})])
def test_nothing_fused_or_tiled_by_hand_goes_to_the_library(result, options):
    text = PRODUCT.replace("f32", "bf16").replace("64", "1793").replace("MM(a, b, k)", result)
    assert not any(kernel.grid.is_library for kernel in scheduled(graph(text), HOPPER, **options).kernels)


def test_the_roofline_counts_each_array_once():
    sizes = {"m": 8192, "k": 4096, "n": 8192}
    lowered = hr.jit(hr.parse(example("linear_gelu")), target="hopper", sizes=sizes).lower()
    (kernel,) = lowered.kernels
    assert "compute-bound" in lowered.explain()
    assert kernel.bound_seconds == pytest.approx(2 * 8192 * 4096 * 8192 / HOPPER.peaks.matrix_flops_per_second)
    assert kernel.bound_seconds < kernel.predicted_seconds


@pytest.mark.parametrize("width", [2, 3, 4])
def test_a_reduction_of_a_short_axis_costs_no_less_than_nothing(width):
    meaning = graph(
        f"axis a = 3000, b = {width}, d = 8\n"
        "def f(p: f16[a, d], q: f16[b, d], bias: f16[b]) -> f32[b]:\n"
        "    s = MM(p, q, d) / 3 + bias\n"
        "    return sum(exp(s - Reduce(lambda i, j: where(i > j, i, j), s, b, init=-inf)), a)\n"
    )
    program, arrays = scheduled(meaning, HOPPER), draw_inputs(meaning)
    assert all(floor_of(each, HOPPER).seconds <= predicted_seconds(each, HOPPER) for each in program.launches)
    assert_agrees(interpret(program, arrays, HOPPER)[0], meaning, arrays)


def test_explain_knows_why_a_flattened_value_is_stored(monkeypatch):
    force_layout(monkeypatch, -1)
    text = """axis edge = 5000, node = 300, head = 8
def f(score: f32[edge, head], to: i32[edge]) -> f32[edge, head]:
    e = exp(score - Gather(Scatter(max, full(-inf, (node, head)), to, score, node), to, node))
    return e / Gather(Scatter(add, full(0.0, (node, head)), to, e, node), to, node)"""
    explained = " ".join(hr.jit(hr.parse(text), target="hopper").lower().explain().split())
    assert "_start_flat' goes off chip: the scatter into" in explained and "gave no reason" not in explained


@pytest.mark.thorough
def test_a_product_is_stored_in_its_readers_order():
    assert any("is stored as [image, patch, model]" in each.text for each in planned("mixer_block").remarks)
