"""What is exact stays so, however it is spelt."""

import headrace as hr
import numpy as np
import pytest
from headrace.backends.reference.meaning import evaluate
from headrace.driver.measure.agreement import worst_error
from support import as_tuple, attention_over, draw_inputs, graph

pytestmark = pytest.mark.sampled

on_both = pytest.mark.parametrize("backend", ["xla", pytest.param("rdu", marks=pytest.mark.thorough)])


def error(text, backend, arrays=None, **options):
    program = graph(text)
    arrays = arrays or draw_inputs(program)
    return worst_error(as_tuple(hr.jit(hr.parse(text), backend, **options)(*arrays)), evaluate(program, arrays))


def on_scores(formula, scale=1):
    return f"""axis r = 1100, c = 1200, d = 8
def f(p: bf16[r, d] = {scale} * normal(0, (r, d)), q: bf16[c, d] = normal(1, (c, d))) -> f32[c]:
    s = MM(p, q, d)
    return sum(cast({formula}, f32), r)
"""


@on_both
@pytest.mark.parametrize(
    ("formula", "scale"),
    [
        ("exp(s) / sum(exp(s), c) > 1", 4),
        ("sqrt(1 - exp(s) / sum(exp(s), c))", 4),
        ("exp(-Gather(s, Reduce(argmax, s, c), c) + s)", 1e9),
        ("exp(s + -Reduce(lambda a, b: where(a > b, a, b), s, c, init=-inf))", 1e9),
        ("s % Reduce(max, s, c) == 0", 1),
        ("s // Reduce(max, s, c) == 1", 1),
    ],
)
def test_relatives_that_meet_agree(formula, scale, backend):
    assert error(on_scores(formula, scale), backend) < 1e-5


@on_both
def test_a_value_that_a_product_picks_is_found_again(backend):
    program = hr.parse(on_scores("s == MM(cast(index(c) == Reduce(argmax, s, c), bf16), s, c)"))
    np.testing.assert_array_equal(hr.jit(program, backend)(), hr.jit(program, backend, fuse=False)())


@on_both
@pytest.mark.parametrize(
    "formula",
    [
        "0 * x + sqrt(variance(x, n))",
        "sum(layernorm(x * z, n), k)",
        "layernorm(x - 0.5 * mean(x, n), n)",
        "x - sum(x, n) * (1 / size(n))",
    ],
)
def test_a_constant_row_has_no_spread(formula, backend):
    text = f"axis r = 3, n = 1001, k = 2\ndef f(x: f32[r, n], z: f32[k, n]) -> f32[r, n]:\n    return {formula}\n"
    x = np.float32([[0.1], [12345.678], [1e15]]).repeat(1001, axis=1)
    assert not np.asarray(hr.jit(hr.parse(text), backend, tile={"n": 64})(x, np.full((2, 1001), 0.3, "f"))).any()


RAMP = np.linspace(0, 100, 2000, dtype=np.float32)


@on_both
@pytest.mark.parametrize(
    ("term", "x", "y"),
    [
        ("sum(x, n) / x * y", 1e25 + 0 * RAMP, 1e-20 + 0 * RAMP),
        ("exp(x - Reduce(max, x, n) / 2) * y", RAMP, np.float32(RAMP < 5)),
        ("exp(x - Reduce(max, x, n) + 60) * y", RAMP, np.float32(RAMP < 5)),
        ("exp(x - Reduce(min, x, n)) * y", 0.8 * RAMP, 1e-20 * np.float32(RAMP < 5)),
    ],
    ids=["a reciprocal", "half the peak", "an offset", "the minimum"],
)
def test_a_fold_loses_no_term_that_the_formula_keeps(term, x, y, backend):
    text = f"axis n = 2000\ndef f(x: f32[n], y: f32[n]) -> f32:\n    return sum({term}, n)\n"
    assert error(text, backend, [x, y], tile={"n": 256}) < 1e-5


@pytest.mark.parametrize(
    "exponent",
    [
        "scores - max(peak, w)",
        "scores - max(-1e30, peak)",
        "scores - peak + 5.5",
        "(scores - peak) / w",
        "scores - where(peak > -inf, peak, 0)",
        "scores - where(-inf == peak, 0, peak)",
        "scores - (peak + log(sum(exp(scores - peak), t)))",
        "-(peak - scores)",
    ],
)
def test_attention_takes_one_sweep_however_its_peak_is_taken_off(exponent):
    weights = f"exp({exponent.replace('peak', 'Reduce(max, scores, t)')})"
    text = attention_over("b = 2, s = 16, t = 64, d = 8", "w: f32", weights)
    assert not [each for each in hr.jit(hr.parse(text), tile={"t": 16}).lower().remarks if "second sweep" in each]


@on_both
@pytest.mark.parametrize("merge", ["a + b", "max(a, b) + log1p(exp(-abs(a - b)))"])
def test_a_long_reduction_by_a_function_is_accurate(merge, backend):
    init = "0.0" if merge == "a + b" else "-inf"
    text = f"axis n = 1000000\ndef f(x: f32[n]) -> f32:\n    return Reduce(lambda a, b: {merge}, x, n, init={init})\n"
    assert error(text, backend, [np.full(10**6, 0.1, np.float32)]) < 1e-5


@pytest.mark.parametrize("weight", ["index(c) == y", "0.9 * (index(c) == y) + 0.1 / size(c)"])
def test_a_loss_over_all_classes_stores_no_logits(weight):
    text = f"""axis t = 8192, c = 32768, d = 1024
def f(x: bf16[t, d], w: bf16[c, d], y: i32[t]) -> f32:
    return -mean(sum(({weight}) * log_softmax(MM(x, w, d), c), c), t)
"""
    assert hr.jit(hr.parse(text), target="hopper").lower().temporary_bytes < 2**20
