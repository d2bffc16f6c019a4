"""Results that rounding could spoil: one value has one rounding, and what can be exact is."""

import dataclasses
from pathlib import Path

import headrace as hr
import jax
import ml_dtypes
import numpy as np
import pytest
from generated import HAS_GPU
from headrace.backends.reference.interpreter import interpret
from headrace.backends.reference.meaning import evaluate
from headrace.backends.xla.targets import CPU, HOPPER
from headrace.driver.measure.agreement import worst_error
from headrace.dsl import make_source
from headrace.ir.text.parser import parse_program
from headrace.ir.verify import Invalid, verify_rounding
from support import as_tuple, assert_agrees, draw_inputs, example, graph, scheduled

pytestmark = pytest.mark.sampled

on_both = pytest.mark.parametrize("backend", ["xla", "rdu"])
slow = pytest.mark.thorough


def delicate(name):
    return (Path(__file__).parent / "delicate" / f"{name}.hr").read_text()


def compiled(text, backend, **options):
    if backend == "xla" and "shard" in options and jax.device_count() < 4:
        pytest.skip("needs 4 devices")
    return hr.jit(hr.parse(text), backend, **options)


def run(text, backend, *arrays, **options):
    return np.asarray(compiled(text, backend, **options)(*arrays))


def error(text, backend, arrays=None, **options):
    program = graph(text)
    arrays = arrays or draw_inputs(program)
    return worst_error(as_tuple(compiled(text, backend, **options)(*arrays)), evaluate(program, arrays))


def on_rows(formula, result="f32[r]", sizes="r = 1, c = 1", dtype="f32", more=""):
    return f"axis {sizes}\ndef f(x: {dtype}[r, c]{more}) -> {result}:\n    return {formula}\n"


@on_both
@pytest.mark.parametrize(
    ("name", "tile", "allowed"),
    [
        ("column_mass", {}, 1e-5),
        ("constant_row", {}, 0),
        ("long_mean", {}, 0),
        pytest.param("long_mean", {"n": 64}, 0, marks=slow),
        pytest.param("mutual_max", {}, 0, marks=slow),
        ("pow10", {}, 0),
        ("scaled_peak", {}, 2e-4),
        ("scaled_peak", {"c": 256}, 2e-4),
        pytest.param("theil", {}, 2e-4, marks=slow),
        pytest.param("theil", {"n": 4096}, 2e-4, marks=slow),
        pytest.param("underflow", {}, 1e-5, marks=slow),
        ("welford", {}, 1e-5),
        ("welford", {"n": 16}, 1e-5),
    ],
    ids=str,
)
def test_a_delicate_program_gives_its_meaning(name, tile, allowed, backend):
    assert error(delicate(name), backend, tile=tile) <= allowed


# One value, one rounding

SCORES = """axis t = 1100, e = 1200, m = 8, step = 2
def f(a: {dtype}[t, m] = {scale} * normal(0, (t, m)), b: {dtype}[e, m] = normal(1, (e, m))) -> f32[e]:
    s = {value}
    {body}
"""
MUTUAL = "return sum((s == Reduce(max, s, e)) & (s == Reduce(max, s, t)), t)"
MASS = "return sum(softmax(s, e), t)"


def scores(body, value="MM(a, b, m)", dtype="bf16", scale=1):
    return SCORES.format(body=body, value=value, dtype=dtype, scale=scale)


@on_both
@pytest.mark.parametrize("dtype", ["bf16", pytest.param("f16", marks=slow), pytest.param("f32", marks=slow)])
def test_a_maximum_is_found_again_in_another_kernel(dtype, backend):
    assert error(scores(MUTUAL, dtype=dtype), backend) == 0


@on_both
@pytest.mark.parametrize(
    ("value", "dtype", "tile"),
    [
        ("MM(a, b, m) / 3 + index(e)", "bf16", {}),
        pytest.param("MM(a, b, m)", "f32", {}, marks=slow),
        pytest.param("MM(a, b, m)", "f32", {"m": 3}, marks=slow),
        pytest.param("1e12 * sin(MM(a, b, m) / 1e14)", "f32", {}, marks=slow),
    ],
    ids=str,
)
def test_weights_add_up_to_one_however_large_the_scores(value, dtype, tile, backend):
    text = scores(MASS, value, dtype, scale=1e12)
    assert run(text, backend, tile=tile).sum() == pytest.approx(1100, rel=1e-5)


def test_scores_are_computed_twice_for_a_difference_but_stored_for_a_comparison():
    weights, matches = (hr.jit(hr.parse(scores(body)), target="cpu").lower() for body in (MASS, MUTUAL))
    assert weights.ir("fuse").count("strict(dot") == 2 and weights.temporary_bytes < 1100 * 1200
    assert matches.ir("fuse").count("dot") == 1 and "s: f32[t, e]" in matches.ir("fuse")


def test_a_formula_that_is_written_twice_is_one_value_where_the_two_meet():
    lowered = hr.jit(hr.parse(scores("return sum(MM(a, b, m) == Reduce(max, s, e), t)"))).lower()
    assert lowered.ir("fuse").count("dot") == 1


@on_both
@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize(
    "body",
    [
        "top = Reduce(min, s, t)\n    for i in step:\n        top = max(top, Reduce(max, s, t))",
        "top = Gather(Scatter(max, full(cast(-inf, bf16), (step, e)), 0 * index(t), s, step), 0, step)",
    ],
    ids=["a loop", "a scatter"],
)
def test_an_extreme_that_memory_rounds_is_found_again(body, fuse, backend):
    text = scores(f"{body}\n    return sum(s == top, t)", value="MM(a, b, m) * 0.3")
    assert run(text, backend, fuse=fuse, sizes={"t": 9, "e": 11}).min() >= 1


@on_both
def test_a_loop_that_runs_until_nothing_changes_ends(backend):
    text = """axis n = 5
def f(a: bf16[n] = 2 + index(n)) -> i32:
    x, moving, steps = a, True, 0
    while moving & (steps < 50):
        y = x - (x - a / x) / 16 * 4
        moving = Reduce(max, y != x, n)
        x = y
        steps += 1
    return steps
"""
    assert run(text, backend) == run(text, backend, fuse=False) < 50


@on_both
def test_a_value_that_a_product_rounds_is_rounded_for_what_it_is_set_against(backend):
    text = """axis i = 9, j = i, d = 4
def f(a: bf16[i, d] = normal(0, (i, d))) -> f32[j, d]:
    x = a * 0.3
    return MM(cast(index(i) == index(j), bf16), x, i) - rename(x, i, j)
"""
    assert not run(text, backend).any()


@on_both
@pytest.mark.parametrize("fuse", [True, False])
def test_a_result_is_the_value_that_the_other_results_saw(fuse, backend):
    text = """axis r = 3, c = 7
def f(x: bf16[r, c]) -> (f32[r, c], f32[r]):
    s = x * 0.3
    return s, Reduce(max, s, c)
"""
    values, top = compiled(text, backend, fuse=fuse)(*draw_inputs(graph(text)))
    np.testing.assert_array_equal(np.max(values, axis=1), top)


@on_both
@pytest.mark.parametrize("shard", [{"t": 4}, {"e": 3}, {"t": 2, "e": 2}], ids=str)
def test_a_maximum_is_found_again_on_another_device(shard, backend):
    text = scores(MUTUAL).replace("t = 1100, e = 1200", "t = 21, e = 26")
    assert error(text, backend, shard=shard) == 0


SAVED = """hrir 1
program f after fuse target cpu
axis t = 40, e = 50, m = 8
input a: bf16[t, m]
input b: bf16[e, m]
output out0: i32[t]

nest peak:
  {first}
  peak: {peak}[t] = reduce max(s[t, e] over e)

nest out0:
  {second}
  out0: i32[t] = reduce add(to_i32(s[t, e] == peak[t]) over e)
"""
PRODUCT = "s: bf16[t, e] = dot bf16(a[t, m], b[e, m] over m)"
SCALED = "local s: {}[t, e] = a[t, 0] * b[e, 0] / 3.0"
BREACHES = {
    "it is stored rounded": SAVED.format(first=PRODUCT, second="", peak="f32"),
    "those of 'peak', which is": SAVED.format(
        first="local s: bf16[t, e] = a[t, 0] + b[e, 0]", second="local s: bf16[t, e] = a[t, 0] + b[e, 0]", peak="bf16"
    ),
    "twice, and not alike": SAVED.format(first=f"local {PRODUCT}", second=f"local {PRODUCT}", peak="f32"),
    "twice, without `strict`": SAVED.format(first=SCALED.format("f32"), second=SCALED.format("f32"), peak="f32"),
}


@pytest.mark.parametrize("reason", BREACHES)
def test_the_verifier_names_a_value_that_is_seen_in_two_ways(reason):
    with pytest.raises(Invalid, match=f"'s' has two values: .*{reason}"):
        verify_rounding(parse_program(make_source("saved.hrir", BREACHES[reason])))


@pytest.mark.parametrize("reason", BREACHES)
def test_a_saved_graph_that_breaks_those_rules_is_repaired(reason):
    function = hr.jit(hr.parse(BREACHES[reason]))
    assert np.min(function.profile().outputs[0]) >= 1
    verify_rounding(parse_program(make_source("repaired.hrir", function.lower().ir("overwrite"))))


@pytest.mark.thorough
def test_a_narrow_value_that_no_meeting_sees_is_stored_narrow():
    lowered = hr.jit(hr.load("llama"), target="hopper", donate=("keys", "values")).lower()
    assert "strict" not in lowered.ir("fuse") and not any("is rounded to" in remark for remark in lowered.remarks)


# Exact where the answer can be


@on_both
@pytest.mark.parametrize("divisor", ["7", "0.1", "y", "Gather(y, 0, c)", "Gather(Gather(y, 0, c), 0, r)"])
def test_division_is_correctly_rounded(divisor, backend):
    generator = np.random.default_rng(0)
    x, y = np.float32(generator.standard_normal((2, 8, 256)) * 10 ** generator.uniform(-15, 15, (2, 8, 256)))
    expected = {"y": y, "Gather(y, 0, c)": y[:, :1], "Gather(Gather(y, 0, c), 0, r)": y[0, 0]}.get(divisor)
    result = run(on_rows(f"x / {divisor}", "f32[r, c]", more=", y: f32[r, c]"), backend, x, y)
    np.testing.assert_array_equal(result, x / (np.float32(divisor) if expected is None else expected))


@pytest.mark.skipif(not HAS_GPU, reason="a CPU has no subnormals")
@pytest.mark.parametrize("spread", [3, 60, 150])
def test_and_so_it_is_over_the_whole_range(spread):
    random, ends = np.random.default_rng(0), np.array([0, -0.0, np.inf, -np.inf, np.nan, 1, -3, 1e-45, 1e-38, 3e38])
    with np.errstate(all="ignore"):
        x, y = (random.normal(size=(2, 2**22)) * np.exp2(random.uniform(-spread, spread, (2, 2**22)))).astype("f4")
        x[::7], x[:100_000:1000], y[:100_000:1000] = 0, np.repeat(ends, 10), np.tile(ends, 10)
        expected = x / y
    found = run(f"axis n = {2**22}\ndef f(x: f32[n], y: f32[n]) -> f32[n]:\n    return x / y", "xla", x, y)
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(np.signbit(found)[expected == 0], np.signbit(expected)[expected == 0])


@on_both
def test_a_narrow_result_does_not_hide_a_quotient_that_is_floored(backend):
    x = np.float32(41 * np.arange(6)[:, None] + np.zeros(128)).astype(ml_dtypes.bfloat16)
    result = run(on_rows("floor(x / 41)", "bf16[r, c]", dtype="bf16"), backend, x)
    np.testing.assert_array_equal(result[:, 0].astype(int), range(6))


@on_both
@pytest.mark.parametrize(
    ("formula", "x", "expected"),
    [
        ("3 ** x", range(16), 3 ** np.arange(16)),
        ("0.25 ** x", np.arange(-8, 8) / 2, 2.0 ** np.arange(8, -8, -1)),
        ("2 ** x", range(-120, 120), 2.0 ** np.arange(-120, 120)),
        ("log2(x)", 2.0 ** np.arange(-120, 120), range(-120, 120)),
        ("x ** 9", range(-6, 7), np.arange(-6, 7) ** 9),
        ("x ** (x * 0 + 2)", range(-99, 99), np.arange(-99, 99) ** 2),
        ("x ** 1.5", np.arange(99) ** 2, np.arange(99) ** 3),
        ("x ** -2", 2.0 ** np.arange(-9, 9), 4.0 ** np.arange(9, -9, -1)),
        ("x / 2.0**90 / 2.0**90 * 2.0**90 * 2.0**90", [2.0**100], [2.0**100]),
        ("x + 12582912 - 12582912", [0.4, 0.6, 7.5], [0, 1, 8]),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_result_that_is_representable_is_exact(formula, x, expected, backend):
    np.testing.assert_array_equal(run(on_rows(formula, "f32[r, c]"), backend, np.float32([x]))[0], expected)


LEVELS = np.float32([0.1, 12345.678, -1 / 3, 1e-30, 7e18, 3e30, 1.9999999])


@on_both
@pytest.mark.parametrize("options", [{}, {"fuse": False}, {"tile": {"c": 4}}, {"shard": {"c": 4}}], ids=str)
@pytest.mark.parametrize("columns", [7, pytest.param(1001, marks=slow)])
def test_a_constant_row_has_its_own_value_as_its_mean(columns, options, backend):
    text = on_rows("sum(x, c) / size(c), variance(x, c), layernorm(x, c)", "(f32[r], f32[r], f32[r, c])")
    mean, spread, normalised = compiled(text, backend, **options)(np.repeat(LEVELS[:, None], columns, 1))
    np.testing.assert_array_equal(mean, LEVELS)
    assert not np.any(spread) and not np.any(normalised)


DEVIATIONS = [
    "variance(z, c)",
    "sum(abs(layernorm(z, c)), c)",
    "mean((z - mean(z, c)) ** 3, c)",
    "mean((z - mean(z, c)) * (w - mean(w, c)), c)",
    "sum(w * (z - mean(z, c)) ** 2, c)",
    "sum(softmax(w, c) * (z - mean(z, c)) ** 2, c)",
    "sum(where(w > 0, (z - mean(z, c)) ** 2, 0), c)",
    "sum(((z - mean(z, c)) / 3) ** 2, c)",
    "sum((z * 3 - mean(z, c) * 3) ** 2, c)",
]


@pytest.mark.parametrize("backend", ["xla", "numpy", pytest.param("rdu", marks=slow)])
@pytest.mark.parametrize("options", [{"tile": {"c": 48}}, pytest.param({"shard": {"c": 3}}, marks=slow)], ids=str)
@pytest.mark.parametrize(
    "value", ["x * 1.3 / 7", *(pytest.param(each, marks=slow) for each in ("x", "1.3 * x", "x / -7"))]
)
@pytest.mark.parametrize("formula", DEVIATIONS)
def test_a_constant_row_deviates_from_its_mean_by_nothing(formula, value, options, backend):
    text = on_rows(formula, more=", w: f32[r, c]").replace("    return", f"    z = {value}\n    return")
    levels = np.concatenate([LEVELS, np.geomspace(1e20, 1e33, 25, dtype=np.float32)])
    weights = np.random.default_rng(0).standard_normal((len(levels), 301), np.float32)
    assert not np.any(compiled(text, backend, **options)(np.repeat(levels[:, None], 301, 1), weights))


@pytest.mark.parametrize("formula", ["x * 3 - y * 3", "1.3 * x + -1.3 * y", "x * w - w * y", "-(x / 7) + y / 7"])
def test_equal_values_that_are_scaled_alike_cancel(formula):
    x, w = np.random.default_rng(0).standard_normal((2, 8, 256), np.float32)
    assert not np.any(compiled(on_rows(formula, "f32[r, c]", more=", y: f32[r, c], w: f32[r, c]"), "xla")(x, x, w))


def test_a_mean_of_squares_costs_no_extremes():
    assert "reduce min" not in hr.jit(hr.parse(example("rmsnorm_mm"))).lower().ir()


# The algebra keeps accuracy and range


@on_both
@pytest.mark.parametrize(("size", "weight"), [(1e-30, 1e-12), (1e18, 1e25), (1e-18, 1e30)])
@pytest.mark.parametrize(
    "formula",
    [
        "sum(x / sum(x, c) * y, c)",
        "MM(x * (1 / Reduce(max, x, c)), y, c)",
        "sum(x / sum(x, c) * (y / sum(y, c)), c)",
        "sum(softmax(x * 0, c) * x / sum(x, c) * y, c)",
    ],
)
def test_a_factor_that_is_put_off_keeps_the_sum_in_range(formula, size, weight, backend):
    x, y = np.float32(np.random.default_rng(0).uniform(1, 9, (2, 2, 11)) * [[[size]], [[weight]]])
    text = on_rows(formula, sizes="r = 2, c = 11", more=", y: f32[r, c]")
    assert error(text, backend, [x, y], tile={"c": 4}) < 1e-6
    assert hr.jit(hr.parse(text), tile={"c": 4}).lower().dram_bytes == 4 * (2 * 22 + 2)


@pytest.mark.parametrize(
    ("formula", "sweeps"),
    [
        ("sum((x - Reduce(max, x, c)) / k, c)", 1),
        ("sum(x / 3 - logsumexp(x / 3, c), c)", 1),
        ("sum(x - Reduce(max, x, c) * k, c)", 2),
        ("sum(x - abs(Reduce(max, x, c)), c)", 2),
        ("sum(x - max(Reduce(max, x, c), 0), c)", 1),
        ("sum(x - min(Reduce(max, x, c), 0), c)", 2),
        ("sum(x - Reduce(max, x, c) + 1e4, c)", 2),
        ("sum(x - (Reduce(max, x, c) - k), c)", 2),
        ("sum(x / sum(x, c) * log(x / sum(x, c)), c)", 1),
        ("sum(x * log(x / mean(x, c)), c)", 2),
    ],
)
def test_a_pivot_is_used_only_where_the_expression_proves_it_safe(formula, sweeps):
    program = scheduled(graph(on_rows(formula, sizes="r = 2, c = 11", more=", k: f32")), tile={"c": 4})
    assert sum(bool(loop.states) for loop in program.kernels[0].controllers) == sweeps


@pytest.mark.parametrize("terms", ["log(p / q)", "(log(p) - log(q))", "log(p * size(c))"])
def test_a_small_divergence_is_as_accurate_as_unfused(terms):
    text = f"""axis r = 16, c = 20000
def f(x: f32[r, c] = 300 + 0.1 * normal(0, (r, c)), y: f32[r, c] = 0.1 * normal(1, (r, c))) -> f32[r]:
    p, q = softmax(x, c), softmax(y, c)
    return sum(p * {terms}, c)
"""
    assert error(text, "xla", tile={"c": 512}) < 3e-5


@on_both
@pytest.mark.parametrize(
    "formula", ["sum(x, c)", "MM(x, x, c)", "logsumexp(x, c)", "variance(x, c)", "sum(softmax(x, c) * index(c), c)"]
)
def test_a_sum_over_thousands_of_tiles_loses_nothing(formula, backend):
    x = np.float32([0.1 + 1e-6 * np.arange(8192), np.where(np.arange(8192) % 2, 0.1, 0.3)])
    assert error(on_rows(formula, sizes="r = 2, c = 8192"), backend, [x], tile={"c": 8}) < 5e-7


@on_both
def test_a_long_sum_passes_an_infinity_on(backend):
    x = np.float32([[1] * 50 + [np.inf] + [1] * 49])
    assert run(on_rows("sum(x, c)"), backend, x, tile={"c": 2}) == [np.inf]


@on_both
@pytest.mark.parametrize("formula", ["sum(x, r)", "MM(full(1.0, r), x, r)"])
def test_a_long_tile_is_added_up_accurately_down_its_columns(formula, backend):
    x = np.full((2**16, 3), 0.1, np.float32)
    assert error(on_rows(formula, "f32[c]", f"r = {2**16}, c = 3"), backend, [x]) < 1e-6


@on_both
@pytest.mark.parametrize("options", [{}, {"tile": {"n": 256}}, {"donate": ("base",)}], ids=str)
def test_a_scatter_of_many_terms_into_one_element_loses_nothing(options, backend, request):
    if HAS_GPU and backend == "xla":
        request.applymarker(pytest.mark.xfail(reason="a GPU adds the terms in f32, and ends a few last places off"))
    text = f"""axis n = {2**16}, bin = 3
def f(base: f32[bin], x: f32[n] = 0.1, at: i32[n] = 1) -> f32[bin]:
    return Scatter(add, base, at, x, bin)
"""
    result = run(text, backend, np.float32([1, 2, np.inf]), **options)
    np.testing.assert_allclose(result, [1, 2 + 2**16 * float(np.float32(0.1)), np.inf], rtol=2e-7)


@on_both
@pytest.mark.parametrize("options", [{}, {"tile": {"n": 2}}, {"shard": {"n": 4}}], ids=str)
def test_the_identity_never_reaches_a_combiner(options, backend):
    """Merged with the identity, a mean of 1e20 would give inf * 0. Of the four devices, one has nothing."""
    x = np.float32([[1, 2, 3, 4, 5], [1e20] * 5])
    np.testing.assert_allclose(run(delicate("welford"), backend, x, **options), [2, 0], rtol=1e-6)


def test_nor_does_an_empty_part():
    program = graph(delicate("welford"), sizes={"r": 1, "n": 17})
    split = scheduled(program, dataclasses.replace(CPU, parallel_units=4, launch_seconds=0), tile={"n": 1})
    arrays = draw_inputs(program)
    assert len(split.kernels) == 2
    assert_agrees(interpret(split, arrays)[0], program, arrays)


def test_compensation_and_scaling_leave_masked_tiles_skipped():
    formula = "MM(where(index(c) <= index(r), abs(x), 0) / sum(where(index(c) <= index(r), abs(x), 0), c), x, c)"
    for target in (CPU, HOPPER):
        program = graph(on_rows(formula, sizes="r = 2048, c = 2048"))
        (kernel,) = scheduled(program, target, tile={"c": 2, "r": 1}).kernels
        assert any("residue" in ref.name for ref in kernel.buffers) and kernel.controllers[-1].ranges[0].visited


@on_both
def test_the_ends_of_the_range_are_as_the_manual_says(backend):
    x = np.float32([[1e-30, 1e30]])
    tiny, huge = run(on_rows("x * where(index(c) == 0, 1e-10, 1e10)", "f32[r, c]"), backend, x)[0]
    is_flushed = backend == "xla" and jax.default_backend() == "cpu"
    assert (tiny, huge) == (0 if is_flushed else x[0, 0] * np.float32(1e-10), np.inf)
