"""The stored programs' inputs, and what they mean, in plain NumPy."""

import inspect
import math
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2

FOLDER = Path(__file__).parent
PROGRAMS = FOLDER / "programs"

_WITH_NARROW_FLOATS = {"window", "narrow", "pair", "twice", "deep"}


def inputs_of(program):
    """New arrays at each call, by parameter. A parameter with a sample has none."""
    random = np.random.RandomState(1)  # unlike a Generator's, its stream never changes

    def normal(*shape, dtype=np.float32, scale=1.0):
        return (scale * random.standard_normal(shape)).astype(dtype)

    def narrow(*shape, scale=1.0):
        return normal(*shape, dtype=bfloat16, scale=scale)

    def digits(count):
        return random.randint(0, 10, count).astype(np.int32)

    arrays = {
        "band": lambda: (normal(3, 62), np.array(41, np.int32)),
        "deep": lambda: (narrow(64, 64, scale=0.4), narrow(2048, 64, scale=0.3)),  # scores that a bf16 holds well
        "loops": lambda: (normal(5, 8, scale=3), normal(8), normal(3, 8, 8, scale=0.5), digits(11) - 2),
        "mesh": lambda: (normal(6, 7), normal(7, 10)),
        "narrow": lambda: (normal(8, 24), normal(8, 24, dtype=float8_e4m3fn), normal(24, dtype=np.float16)),
        "pair": lambda: (narrow(1024), narrow(64, 1024), narrow(32, 1024), narrow(1024)),
        "probe": lambda: (normal(5, 12),),
        "scalars": lambda: (normal(37), digits(37), digits(37) < 5),
        "scatters": lambda: (normal(5, 4), digits(13), normal(13, 4)),
        "strips": lambda: (normal(40, 32), normal(32, 24)),
        "summary": lambda: (normal(6, 20), normal(20)),
        "sweep": lambda: (normal(500_000) + np.linspace(0, 3, 500_000, dtype=np.float32),),  # no two parts are alike
        "twice": lambda: (narrow(64, 16, scale=0.5), narrow(2048, 16, scale=0.5)),
        "window": lambda: (narrow(300, 16), narrow(300, 16), narrow(300, 16)),
    }[program]()
    return dict(zip(inspect.signature(_FORMULAS[program]).parameters, arrays, strict=False))


def assert_right(outputs, program, inputs=None, **constants):
    """Compares results with the program's formula, by default on `inputs_of(program)`."""
    arrays = {name: _widened(array) for name, array in (inputs or inputs_of(program)).items()}
    expected = _FORMULAS[program](**arrays, **constants)
    assert_agree(outputs, expected, 3e-2 if program in _WITH_NARROW_FLOATS else 2e-4)


def assert_agree(outputs, expected, tolerance=2e-4):
    """The manual's agreement. A result that is expected as float64 must be an `f32`."""
    outputs, expected = (each if isinstance(each, tuple) else (each,) for each in (outputs, expected))
    assert len(outputs) == len(expected)
    for number, (output, wanted) in enumerate(zip(map(np.asarray, outputs), map(np.asarray, expected), strict=True)):
        dtype = np.dtype(np.float32) if wanted.dtype == np.float64 else wanted.dtype
        assert (output.dtype, output.shape) == (dtype, wanted.shape), f"out{number} is {output.dtype}{output.shape}"
        output, wanted = _widened(output), _widened(wanted)
        is_exact = ~np.isfinite(wanted) | (dtype.kind in "ib")
        np.testing.assert_array_equal(output[is_exact], wanted[is_exact], err_msg=f"out{number}")
        output, wanted = (each[~is_exact].astype(np.float64) for each in (output, wanted))
        error = np.linalg.norm(output - wanted) / (np.linalg.norm(wanted) or 1)
        assert error <= tolerance, f"out{number} has the error {error:.2g}"


def _widened(array):
    return array if array.dtype.kind in "ib" else array.astype(np.float64)


def _rounded(x, dtype):
    return x.astype(np.float32).astype(dtype).astype(np.float64)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def _uniform(seed, count):
    def mix(bits):
        bits = (bits ^ bits >> 16) * 0x85EBCA6B % 2**32
        bits = (bits ^ bits >> 13) * 0xC2B2AE35 % 2**32
        return bits ^ bits >> 16

    start = mix(mix(seed + 0x9E3779B9))
    return np.array([mix(start ^ mix(position + 0x9E3779B9)) >> 8 for position in range(count)]) / 2**24


def _band(x, stop):
    return x[:, 7:13].sum(1) + x[:, 31:stop].sum(1), x.sum(1)


def _column_sums(q, k):
    return softmax(q @ k.T).sum(0)


def _loops(cache, x, w, ids):
    for layer, matrix in enumerate(w):
        x = cache[layer + 1] = np.tanh(matrix @ x)
    total, count = cache[ids[(ids >= 0) & (ids < len(cache))]].sum(0), 0
    while abs(total).max() > 1:
        total, count = total / 2, count + 1
    return cache, total, np.int32(count)


def _mesh(a, b):
    return a @ b, b.max(0), np.log(np.exp(a).sum(1)), a.sum()


def _narrow(x, w, h):
    errors = x - _rounded(x, bfloat16) + 8 * (x - _rounded(x, np.float16)) + (x - _rounded(x, float8_e4m3fn)) / 16
    return (2 * w).ravel().astype(float8_e5m2), errors, (w * x).sum(1).astype(bfloat16), (x @ h).astype(np.float16)


def _pair(x, wq, wk, y):
    return (wq @ x).astype(bfloat16), (wk @ y).astype(bfloat16)


def _probe(x, w=None, divisor=3.0):
    return x @ (1.0 + np.arange(x.shape[1]) if w is None else w), x.max(1) / divisor


def _scalars(x, k, flag):
    y, erf = abs(x) + 0.5, np.vectorize(math.erf)
    smooth = np.exp(-x) + 2**x * np.log(y) - np.log2(y) + np.log1p(y) / np.sqrt(y) + y**-0.5 + y**x
    waves = np.tanh(x) + 2 * erf(x) + 3 * np.sin(x) + 4 * np.cos(x) + np.floor(x) + x // 0.25 + x % 0.5
    whole = (k - 5) // 3 + (k - 5) % 4 + (k & 6) * (k | 1) - (k ^ 3) + ~k + k ** (k & 3) + np.minimum(k, 3)
    truth = ((x > 0) & flag | (k >= 7)) ^ ~((k == 2) | (x < -1) & (k != 4) & (k <= 5))
    odd = np.where(flag, np.maximum(x, 1e-5), np.where(k > 4, np.nan, -np.inf))
    return smooth, waves + _uniform(7, len(x)), whole + (4 * x).astype(np.int32), truth, odd


def _scatters(base, ids, x):
    def scatter(combine, array, positions, updates):
        for position, update in zip(positions, updates, strict=True):
            if 0 <= position < len(array):
                array[position] = combine(array[position], update)
        return array

    scatter(np.add, base, ids - 2, x)
    scatter(np.maximum, base, ids - 1, x)
    scatter(np.minimum, base, ids - 3, x + 1)
    return scatter(np.multiply, base, ids, x), scatter(lambda _, new: new, np.zeros_like(base), ids - 2, x)


def _strips(a, b):
    return np.maximum(a @ b, -0.5)


def _summary(input, größe):
    first, least = (input * (1 + np.arange(20) / 8)).argmax(1).astype(np.int32), input.argmin(0).astype(np.int32)
    return np.ptp(input, axis=1), first, least, input.prod(0) + input.min(0) * größe, input @ input.T


def _sweep(x):
    return np.log(np.exp(x).sum()), x.var()


def _window(q, k, v, reach=24):
    seq, kv = np.ogrid[: len(q), : len(k)]
    is_visible = (kv <= seq) & ((seq - kv < reach) | (kv < 4))
    return (softmax(np.where(is_visible, q @ k.T / math.sqrt(q.shape[1]), -np.inf)) @ v).astype(bfloat16)


_FORMULAS = {
    "band": _band,
    "deep": _column_sums,
    "loops": _loops,
    "mesh": _mesh,
    "narrow": _narrow,
    "pair": _pair,
    "probe": _probe,
    "scalars": _scalars,
    "scatters": _scatters,
    "strips": _strips,
    "summary": _summary,
    "sweep": _sweep,
    "twice": _column_sums,
    "window": _window,
}
