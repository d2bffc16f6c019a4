"""Results agree with the meaning at any size, tile and depth."""

import headrace as hr
import numpy as np
import pytest
from headrace.ir.ops import OPS
from support import EXAMPLES, LEAST_SIZES, RELATED_SIZES, check, example, graph

pytestmark = pytest.mark.sampled

PRIMES = (7, 5, 11, 3, 13)


@pytest.mark.thorough
@pytest.mark.parametrize("options", [{}, {"fuse": False}], ids=str)
@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_at_prime_sizes(name, options):
    axes = [axis.name for axis in graph(example(name)).axes if (name, axis.name) != ("conjugate_gradient", "col")]
    sizes = RELATED_SIZES.get(name) or dict(zip(axes, PRIMES, strict=False))
    check(example(name), sizes=sizes, tile=dict.fromkeys(axes[1:], 4), **options)


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_with_every_size_1(name):
    check(example(name), sizes={axis.name: 1 for axis in graph(example(name)).axes} | LEAST_SIZES.get(name, {}))


@pytest.mark.parametrize(
    ("tile", "buffers"),
    [
        *(({"kv": 5, "seq": 3}, buffers) for buffers in (1, 2, 3, 5)),
        *(({"kv": 4, "dim": 3, "head": 2}, buffers) for buffers in (1, 3)),
        ({"kv": 1}, 2),
        ({"kv": 1000}, 5),
    ],
    ids=str,
)
def test_attention_at_any_tile_and_depth(tile, buffers):
    sizes = {"head": 3, "seq": 13, "kv": 17, "dim": 7}
    check(
        example("attention"),
        sizes=sizes,
        types=dict.fromkeys(["q", "k", "v", "out0"], "f32"),
        tile=tile,
        buffers=buffers,
    )


@pytest.mark.parametrize("empty", ["batch", "seq", "kv"])
def test_attention_with_an_empty_axis(empty):
    check(example("attention"), sizes={"seq": 3, "kv": 4, "dim": 2, empty: 0})


FLOATS = np.float32([-np.inf, -7.5, -2, -1, -0.0, 0, 1e-4, 0.5, 1, 3, 3e9, np.inf, np.nan])
INTEGERS = np.int32([-(2**31), -7, -2, -1, 0, 1, 2, 5, 2**31 - 1])
UNSPELT = ("neg", "finite", "binade", "rough_tanh")  # the language has no function of these names
FUNCTIONS = [name for name, op in OPS.items() if op.arity == 1 and op.flops and name not in UNSPELT]
FLOAT_FORMULAS = [
    *(f"{name}(x) + 0 * index(b)" for name in FUNCTIONS),
    *(f"x {symbol} y" for symbol in ("+", "-", "*", "/", "//", "%", "**", "<", "!=")),
    "max(x, y)",
    "min(x, y)",
    "cast(x, i32) + 0 * index(b)",
    "cast(x, f16) + cast(y, bf16)",
]
INTEGER_FORMULAS = [*(f"x {symbol} y" for symbol in ("+", "*", "//", "%", "**", "&", "^")), "abs(x) | ~y"]


def elementwise(formula, dtype, values):
    text = f"axis a = 1, b = a\ndef f(x: {dtype}[a], y: {dtype}[b]) -> {dtype}[a, b]:\n    return {formula}\n"
    expected = hr.jit(hr.parse(text), backend="numpy")(values, values)
    return np.asarray(hr.jit(hr.parse(text))(values, values)), expected


@pytest.mark.parametrize("formula", FLOAT_FORMULAS)
def test_float_operations_at_special_values(formula):
    actual, expected = elementwise(formula, "f32", FLOATS)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize("formula", INTEGER_FORMULAS)
def test_integer_operations_at_special_values(formula):
    np.testing.assert_array_equal(*elementwise(formula, "i32", INTEGERS))


@pytest.mark.parametrize("op", ["max", "min"])
def test_a_long_reduction_passes_nan_on(op):
    x = np.ones((2, 2048), np.float32)
    x[0, 77] = np.nan
    check(f"axis r = 2, c = 2048\ndef f(x: f32[r, c]) -> f32[r]:\n    return Reduce({op}, x, over=c)\n", [x])


@pytest.mark.parametrize("formula", ["exp(where(index(a) < 2, x, nan))", "softmax(where(index(a) < 2, x, -inf), c)"])
def test_a_nan_that_the_compiler_can_foresee_stays_nan(formula):
    check(f"axis a = 5, c = 1\ndef f(x: f32[a, c]) -> f32[a, c]:\n    return softmax({formula}, a)\n")


@pytest.mark.parametrize("tile", [1, 2, 4, 12])
def test_views_and_tuples(tile):
    text = """axis n = 12, hi = 3, lo = 4, m = n
def widen(p, q):
    a, b = p
    c, d = q
    return min(a, c), max(b, d)
def f(x: f32[n], at: i32[lo]) -> (f32[lo], f32[m], i32, f32):
    grid = softmax(split(x, n, (hi, lo)), over=hi)
    low, high = Reduce(widen, (x, x), over=n, init=(inf, -inf))
    return Gather(x, at + 5, over=n), merge(grid, (lo, hi), m), Reduce(argmin, x, over=n), high - low
"""
    check(text, tile=dict.fromkeys(["n", "hi", "lo", "m"], tile))


def test_a_masked_row_under_a_peak_that_is_clamped_to_the_lowest_float():
    text = """axis i = 3, j = 8
def f(x: f32[i, j]) -> f32[i]:
    s = where(index(j) < 3 * index(i), x / 8, -inf)
    return sum(exp(s - max(Reduce(max, s, over=j), -3e38)), over=j)
"""
    check(text, tile={"j": 2})


@pytest.mark.parametrize("tile", [2, 4, 5])
def test_a_gather_by_the_index_of_a_longer_axis(tile):
    """With a tile of 4, the whole array has just the shape of a tile, and yet is none."""
    text = """axis r = 3, c = 6, k = 4
def f(y: f32[k], x: f32[r, k]) -> (f32[c], f32[r, c]):
    return Gather(y, index(c), k), Gather(x, index(c), k)
"""
    check(text, tile={"c": tile})
