"""Reverse mode: the gradient of every form of the language."""

import math

import headrace as hr
import numpy as np
import pytest
from headrace.backends.xla.targets import HOPPER
from headrace.ir.analysis.counts import program_cost
from judge import judged
from support import (
    EXAMPLES,
    RELATED_SIZES,
    TINY_LLAMA,
    as_tuple,
    assert_agrees,
    draw_inputs,
    example,
    llama_inputs,
    scheduled,
)

pytestmark = pytest.mark.sampled

everywhere = pytest.mark.parametrize("backend", ["numpy", "xla", "rdu"])
inf = math.inf

_HEAD = """axis r = 3, c = 6, two = 2, three = 3, k = 4, all = 18, none = 0
def chan(one, other):
    (n, m, s), (n2, m2, s2) = one, other
    return n + n2, m + (m2 - m) * n2 / (n + n2), s + s2 + (m2 - m) ** 2 * n * n2 / (n + n2)
def logaddexp(a, b):
    m = stop_gradient(max(a, b))
    return m + log(exp(a - m) + exp(b - m))
def f(x: f32[r, c], y: f32[c], at: i32[k] = index(k) * 5 % 7 - 1, n: i32 = 2) -> f32[{result}]:
    {body}
"""
FORMS = {
    **{f"{each}(x)": "r, c" for each in ("exp", "exp2", "tanh", "erf", "sin", "cos", "abs", "relu", "sigmoid", "silu")},
    **{f"{each}(x * x + 1)": "r, c" for each in ("log", "log2", "log1p", "sqrt", "rsqrt")},
    **{f"{each}(x * y, c)": "r, c" for each in ("softmax", "log_softmax", "rmsnorm", "layernorm")},
    **{f"{each}(x * y, c)": "r" for each in ("sum", "mean", "variance", "logsumexp")},
    "gelu(x) - gelu_tanh(y)": "r, c",
    "abs(x) ** y + x ** 3 + 2 ** y": "r, c",
    "x % (abs(y) + 1) + floor(x) * y + x // 2": "r, c",
    "max(x, y) / min(x * x + 1, 2)": "r, c",
    "cast(x, bf16) * cast(y, f16) + cast(x > 0, f32)": "r, c",
    "dropout(x, 0.5, n, (r, c)) * normal(1, c)": "r, c",
    "masked_softmax(x, index(c) < 2 * index(r), c)": "r, c",
    "Reduce(max, x, c) * Reduce(min, x * y, (r, c))": "r",
    "Reduce(mul, x + y, (c, r))": "",
    "Reduce(max, abs(x), c, init=0)": "r",
    "Reduce(logaddexp, x * y, c, init=-inf)": "r",
    "a, b, s = Reduce(chan, (abs(y) + 0 * x, x, 0 * x), c, init=(0, 0, 0))\n    return s / a + b": "r",
    "Gather(x * y, Reduce(argmax, x, c), c)": "r",
    "sum(full(x, two), (two, c)) + sum(full(y, none), (none, c))": "r",
    "MM(x, y, c)": "r",
    "MM(x, rename(x, r, three), c)": "three, r",
    "MM(x, full(sum(y, c), r), r)": "c",
    "MM(Gather(x, index(k) + index(three), c), Gather(y, 2 - index(three), c), three)": "r, k",
    "split(x * y, c, (two, three)) * index(two)": "three, r, two",
    "merge(x, (c, r), all) * index(all)": "all",
    "split(merge(x, (r, c), all), all, (c, three)) * y": "c, three",
    "Gather(x, at, c) * Gather(y, n, c) + Gather(y, 1, c) + Gather(y, 9, c)": "r, k",
    "Gather(y, index(c) - index(r), c) * Gather(x, index(c) // 2, c)": "r, c",
    "Gather(x, (index(three), index(three)), (r, c))": "three",
    **{
        f"Scatter({op}, x, at % 3 - 1, Gather(x * y, at + 1, c) + 0.5, c)": "r, c"
        for op in ("add", "mul", "max", "min")
    },
    "Scatter(replace, x, at % 3, Gather(y, index(k), c), c)": "r, c",
    "Scatter(replace, x, n, y * y, r) + Scatter(add, x, n + 1, y, r)": "r, c",
    "h = y\n    for i in r:\n        h = tanh(h * Gather(x, i, r) + y)\n    return h": "c",
    "a, b = y, y * y\n    for i in k:\n        a, b = b, sin(a) * b + i\n    return a": "c",
    "h = 0.0\n    for i in r:\n        for j in two:\n            h = h * y + Gather(x, i + j, r)\n    return h": "c",
    "for i in r:\n        x = Scatter(replace, x, i, Gather(x, i - 1, r) * y + sum(x, r), r)\n    return x": "r, c",
    "for i in none:\n        y = y * y\n    return y": "c",
    "m = 0\n    while m < n:\n        m += 1\n    return x * m": "r, c",
}


# The examples that have a `while`, are constant, or take only 8-bit floats.
NO_SLOPE = ("conjugate_gradient", "refinement", "pythagoras", "fp8_attention")


def form(body):
    return hr.parse(
        _HEAD.format(result=FORMS[body], body=body if "return" in body else f"return {body}").replace("f32[]", "f32")
    )


def gradient(formula, x, backend="numpy", result="f32", cotangent=1.0):
    text = f"axis n = 1, two = 2, half = n // 2\ndef f(x: f32[n]) -> {result}:\n    return {formula}\n"
    return np.asarray(hr.jit(hr.grad(hr.parse(text)), backend)(x, cotangent))


@pytest.mark.parametrize("body", FORMS)
def test_a_form_has_the_slope_of_its_meaning(body):
    assert judged(form(body)) == 2


@pytest.mark.parametrize("body", [each for each in FORMS if "stop_gradient" not in each and "logaddexp" not in each])
def test_and_so_has_its_gradient(body):
    assert judged(hr.grad(form(body))) == 3


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["xla", "rdu"])
@pytest.mark.parametrize("options", [{}, {"tile": {"c": 4, "r": 2}}, {"shard": {"c": 2}}], ids=str)
@pytest.mark.parametrize("body", FORMS)
def test_a_gradient_runs_like_any_program(body, options, backend):
    arrays = draw_inputs(program := (backward := hr.grad(form(body))).elaborate())
    assert_agrees(hr.jit(backward, backend, **options)(*arrays), program, arrays)


@pytest.mark.parametrize(
    "backend", ["numpy", *(pytest.param(each, marks=pytest.mark.thorough) for each in ("xla", "rdu"))]
)
@pytest.mark.parametrize("name", [each for each in EXAMPLES if each not in NO_SLOPE])
def test_an_example(name, backend):
    loaded = hr.load(name)
    sizes = RELATED_SIZES.get(name) or {each.name: min(each.size, 40) for each in loaded.elaborate().axes}
    if backend == "numpy":
        assert judged(loaded, sizes=sizes)
    else:
        arrays = draw_inputs(program := hr.grad(loaded).elaborate(sizes))
        assert_agrees(hr.jit(hr.grad(loaded), backend, sizes=sizes)(*arrays), program, arrays)


@everywhere
def test_a_constant_has_no_slope(backend):
    x = np.linspace(-3, 3, 40)
    np.testing.assert_allclose(hr.jit(hr.grad(hr.load("pythagoras")), backend)(x, np.ones(40)), 0, atol=2e-7)


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["xla", "rdu"])
def test_llama(backend):
    backward = hr.grad(loaded := hr.parse(example("llama")))
    program, arrays = backward.elaborate(TINY_LLAMA), llama_inputs(TINY_LLAMA)
    arrays += draw_inputs(program)[len(arrays) :]
    assert judged(loaded, arrays, sizes=TINY_LLAMA) >= 12
    assert_agrees(hr.jit(backward, backend, sizes=TINY_LLAMA)(*arrays), program, arrays)


@everywhere
@pytest.mark.parametrize(
    ("formula", "x", "expected"),
    [
        ("sum(where(x > 0, sqrt(x), 0), n)", [-1, 0, 4], [0, 0, 0.25]),
        ("sum(where(x > 0, 2 * log(3 * x) / x, 0), n)", [-1, 0, 1 / 3], [0, 0, 18]),
        ("Reduce(max, x, n)", [1, 2, 2], [0, 0.5, 0.5]),
        ("sum(max(x, 0) + log1p(exp(-abs(x))), n)", [0], [0.5]),
        ("sum(relu(x) + abs(x), n)", [-1, 0, 1], [-1, 0, 2]),
        ("Reduce(mul, x, n)", [0, 2, 3], [6, 0, 0]),
        ("Reduce(mul, x, n)", [0, 0, 3], [0, 0, 0]),
        ("logsumexp(logsumexp(split(x, n, (half, two)), two), half)", [-inf, -inf, 2, -inf], [0, 0, 1, 0]),
        ("sum(sigmoid(x) + silu(x) + 1 / (1 + exp(-x)), n)", [-200, 200], [0, 1]),
        ("sigmoid(Reduce(max, x, n)) + 0 * sum(silu(x - Reduce(max, x, n)), n)", [-200, -400], [0, 0]),
        ("sum(where(index(two) < x - 1, rsqrt(x), 0), (n, two))", [0, 4], [0, -0.125]),
        ("sum(x ** 0.5 * index(n) + 0 * rsqrt(x + index(n)), n)", [0, 4], [0, 0.25]),
        (
            "sum(cast(Scatter(max, full(cast(0, bf16), two), index(n) // 2, x, two), f32), two)",
            [1.1, 0.3, 2.7],
            [1, 0, 1],
        ),
        ("sum(x * stop_gradient(x), n)", [2, 3], [2, 3]),
        ("sum(x ** 0 + 0 ** (x + 1), n)", [0, 1], [0, 0]),
        ("sum(Scatter(mul, full(2.0, two), index(n) // 2, x, two), two)", [0, 3, 0, 0], [6, 0, 0, 0]),
        ("sum(Scatter(max, full(2.0, two), index(n) // 2, x, two), two)", [2, 1, 3, 3], [0.5, 0, 0.5, 0.5]),
    ],
)
def test_at_a_delicate_point(formula, x, expected, backend):
    np.testing.assert_allclose(gradient(formula, x, backend), expected, rtol=1e-6, atol=1e-30)


_ATTENTION = """axis s = 2, t = 3, d = 1
def f(q: f32[s, d], k: f32[t, d], v: f32[t, d], ahead: i32) -> (f32[s, d], f32[s]):
    scores, visible = MM(q, k, d), index(t) <= index(s) + ahead
    return MM(masked_softmax(scores, visible, t), v, t), logsumexp(scores, t)
"""


@everywhere
def test_a_row_with_no_visible_key_adds_nothing(backend):
    backward, ones = hr.jit(hr.grad(hr.parse(_ATTENTION)), backend), np.ones((3, 1))
    dq, dk, dv = backward(ones[:2], ones, ones, -1, ones[:2], [0, 0])
    assert not np.any(dq) and not np.any(dk) and np.ravel(dv).tolist() == [1, 0, 0]
    np.testing.assert_allclose(
        np.ravel(backward(ones[:2], ones, ones, 1, ones[:2], [0, 0])[2]), [5 / 6, 5 / 6, 1 / 3], 1e-6
    )


@everywhere
def test_a_second_result_counts_with_its_own_weights(backend):
    backward = hr.jit(hr.grad(hr.parse(_ATTENTION), "k"), backend)
    dk = backward([[1], [1]], [[0], [math.log(3)]], [[1], [1]], 5, [[0], [0]], [0, -2])
    np.testing.assert_allclose(np.ravel(dk), [-0.5, -1.5], rtol=1e-6)


@pytest.mark.parametrize(
    ("formula", "has_gradient"),
    [
        ("softmax(x, c)", False),
        ("log_softmax(x, c) + logsumexp(x, r)", False),
        ("exp2((x - peak) * 3) / sum(exp2((x - peak) * 3), c)", False),
        ("exp((x - peak) * Gather(y, 0, c)) / MM(exp((x - peak) * Gather(y, 0, c)), y, c)", False),
        ("exp((x - peak) * y) / sum(exp((x - peak) * y), c)", True),
        ("exp(x - peak) / (1 + sum(exp(x - peak), c))", True),
        ("exp(x - peak) / sum(exp(x - peak), r)", True),
        ("exp(x - 2 * peak) / sum(exp(x - peak), c)", True),
    ],
)
def test_a_peak_that_cancels_gets_no_gradient(formula, has_gradient):
    loaded = hr.parse(_HEAD.format(result="r, c", body=f"peak = Reduce(max, x, c)\n    return {formula}"))
    assert any("ties" in each.name for each in hr.grad(loaded).elaborate().nests) == has_gradient
    assert judged(loaded) == 2


@pytest.mark.parametrize(
    "body", [each for each in FORMS if "split" in each or "merge" in each or "MM(G" in each][:-1:2]
)
def test_a_reshaping_or_a_window_needs_no_scatter(body):
    assert not any(each.scatter for each in hr.grad(form(body)).elaborate().nests)


def test_the_signature():
    text = "axis n = 2\ndef f(a: bf16[n], i: i32, d_out1: f16) -> (i32, f32[n]):\n    return i, a * d_out1\n"
    first = hr.grad(hr.parse(text), ("d_out1", "a"))
    assert [each.name for each in hr.grad(first).parameters] == ["a", "i", "d_out1", "d_d_out1", "d_out0", "d_d_d_out1"]
    results = as_tuple(hr.jit(first)([1, 2], 0, 3, d_d_out1=[1, 10]))
    assert [(each.dtype.name, each.tolist()) for each in results] == [("float16", 21), ("bfloat16", [3, 30])]


def test_saved_ir_has_gradients_until_a_pass_has_run():
    lowered = hr.jit(form("softmax(x * y, c)")).lower()
    assert judged(hr.parse(lowered.ir("parse")), sizes={}, constants={}, types={}) == 2
    with pytest.raises(hr.Error, match="has been through 'simplify'"):
        hr.grad(hr.parse(lowered.ir("simplify")))


@pytest.mark.parametrize(
    ("name", "wrt", "message"),
    [
        ("conjugate_gradient", None, r"(?s)conjugate_gradient.hr:\d+.*a `while` loop has no gradient"),
        ("softmax", "xx", "has no parameter 'xx'"),
        ("softmax", ("x", "x"), "names 'x' twice"),
        ("softmax", 0, "wrt must be names"),
        ("linear_cross_entropy", "label", "only a float has a gradient"),
    ],
)
def test_what_has_no_gradient_is_an_error(name, wrt, message):
    with pytest.raises(hr.Error, match=message):
        hr.jit(hr.grad(hr.load(name), wrt)).lower()


@pytest.mark.parametrize("name", ["attention", "dropout_attention"])
def test_on_a_gpu_attention_stores_no_scores(name):
    schedule = scheduled(hr.grad(hr.load(name)).elaborate({"seq": 65536}), HOPPER)
    own_bytes = sum(each.size_bytes for each in (*schedule.inputs, *schedule.outputs))
    assert program_cost(schedule).temporary_bytes < own_bytes


@pytest.mark.thorough
def test_a_backward_pass_that_outgrows_the_chip_is_fused_less():
    text = """axis a = 5, b = 5, c = 5
def f(x: f32[a, b, c]) -> f32[b]:
    y = tanh(MM(softmax(x, a), x, a))
    return logsumexp(MM(softmax(erf(tanh(max(MM(x, y, (c, b)), y)) * cos(x)), c) ** 3, y, c), a)
"""
    arrays = draw_inputs(program := (backward := hr.grad(hr.parse(text))).elaborate())
    function = hr.jit(backward, "rdu", tile={"a": 2, "b": 1, "c": 2}, buffers=3)
    assert any("a kernel is given at most" in each for each in function.lower().remarks)
    assert_agrees(function(*arrays), program, arrays)
