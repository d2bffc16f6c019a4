"""Places where compilers of this kind are known to go wrong, each at tiles of 1, 2, 3 and the chosen ones."""

import dataclasses

import headrace as hr
import numpy as np
import pytest
from headrace.backends.rdu.target import target_for
from headrace.backends.reference.interpreter import interpret
from headrace.backends.xla.targets import CPU
from headrace.ir.text.printer import format_program
from support import as_tuple, graph, scheduled

pytestmark = pytest.mark.sampled

INF, NAN = np.inf, np.nan


def along(formula, result="f32[j]", dtype="f32"):
    return f"axis j = 1\ndef f(x: {dtype}[j]) -> {result}:\n    return {formula}\n"


def mixing(weights):
    return f"axis i = 1, j = 1\ndef f(s: f32[i, j], v: f32[j]) -> f32[i]:\n    return MM({weights}, v, over=j)\n"


PLAIN = mixing("softmax(s, over=j)")
CASES = {
    "first tile all masked": (along("softmax(x, over=j)"), [[-INF, -INF, 0, 0]], [0, 0, 0.5, 0.5]),
    "first tile all masked, then far below zero": (PLAIN, [[[-INF, -INF, -900, -900]], [9, 9, 1, 2]], [1.5]),
    "masked row, softmax": (along("softmax(x, over=j)"), [[-INF] * 4], [NAN] * 4),
    "masked row, attention": (PLAIN, [[[-INF] * 4], [1] * 4], [NAN]),
    "masked row, masked_softmax": (mixing("masked_softmax(s, index(j) < 0, over=j)"), [[[1] * 4], [1] * 4], [0]),
    "masked row, logsumexp": (along("logsumexp(x, over=j)", "f32"), [[-INF] * 4], -INF),
    "masked row, masked again afterwards": (
        mixing("where(s > -inf, softmax(s, over=j), 0)"),
        [[[-INF] * 4, [-INF, 0, 0, -INF]], [1, 2, 3, 4]],
        [0, 2.5],
    ),
    "an infinite score, logsumexp": (along("logsumexp(x, over=j)", "f32"), [[0, INF, 1, 2]], INF),
    "an infinite score, attention": (PLAIN, [[[0, INF, 1, 2]], [1] * 4], [NAN]),
    "a finite mask is no identity": (
        mixing("softmax(where(index(j) < 0, s, -1e9), over=j)"),
        [[[5, 1, 2, 3]], [1, 2, 3, 6]],
        [3],
    ),
    "scores near the lowest float": (mixing("softmax(s * 0.99, over=j)"), [[[-3.39e38] * 4], [1, 2, 3, 6]], [3]),
    "no keys": (PLAIN, [np.zeros((2, 0)), []], [0, 0]),
    "a ragged tile": (PLAIN, [np.linspace(-2, 2, 14).reshape(2, 7), [1] * 7], [1, 1]),
    "an infinite value in a ragged tile": (PLAIN, [[[0] * 5], [1, 1, INF, INF, 1]], [INF]),
    "padding in a dependent reduction": (along("variance(x, over=j)", "f32"), [[2, 2, 2, 2, 2]], 0),
    "variance with a large mean": (along("variance(x, over=j)", "f32"), [[10000, 10001, 10002]], 2 / 3),
    "a narrow accumulator": (along("sum(x, over=j)", "f16", "f16"), [[32000] * 4 + [-32000] * 4], 0),
    "a score rounded twice": (along("softmax(0.3 * x, over=j)"), [[1.1e12, 1.7e12, 1.3e12, 1e12]], [0, 1, 0, 0]),
    "a product rounded twice": (mixing("softmax(s * v, over=j)"), [[[1.1e12, 1.7e12, 1.3e12]], [0.3, 0.7, 0.1]], [0.7]),
    "unequal lengths under a causal mask": (
        mixing("softmax(where(index(j) <= index(i) + 3, s, -inf), over=j)"),
        [np.zeros((2, 5)), [0, 1, 2, 3, 4]],
        [1.5, 2],
    ),
    "a divisor that keeps a power in range": (
        along("sum((x / Reduce(max, x, over=j)) ** 8, over=j)", "f32"),
        [[1e-6, 2e-6, 2e-6, 1e-6]],
        2 + 2 / 256,
    ),
    "a masked-out score far above the peak": (
        mixing("exp(s - Reduce(max, where(index(j) > 0, s, -inf), over=j)) * (index(j) > 0)"),
        [[[88, 0, 0, 0]], [1, 1, 1, 1]],
        [3],
    ),
    "a gather after a scatter": (
        "axis j = 3, bin = 1\ndef f(x: f32[j]) -> f32[j]:\n"
        "    return Gather(Scatter(add, full(0.0, over=bin), 0 * index(j), x, over=bin), 0 * index(j), over=bin)\n",
        [[1, 2, 3]],
        [6, 6, 6],
    ),
    "a buffer reused while it is still read": (
        "axis j = 4, u = j\ndef f(x: f32[j]) -> f32[j]:\n"
        "    doubled = Scatter(add, x, index(u), rename(x, j, u), over=j)\n"
        "    return doubled + Gather(doubled, 3 - index(j), over=j)\n",
        [[1, 2, 3, 4]],
        [10, 10, 10, 10],
    ),
    "the last duplicate wins, over two axes": (
        "axis i = 2, j = 5, bin = 3\ndef f(x: f32[j, i]) -> f32[bin]:\n"
        "    return Scatter(replace, full(9.0, over=bin), (index(j) + 3 * index(i)) // 2 - 1, x, over=bin)\n",
        [np.arange(10).reshape(5, 2)],
        [1, 5, 9],
    ),
    "a fusion cycle": (
        "axis j = 3, u = j\ndef f(x: f32[j]) -> f32[j]:\n"
        "    a = exp(x)\n    return a + Scatter(add, a, index(u), rename(a, j, u), over=j)\n",
        [[0, 0, 0]],
        [3, 3, 3],
    ),
    "a weighted moment, with outliers that do not count": (
        along("sum((abs(x) < 9) * (x - mean(x, over=j)) ** 2, over=j)", "f32"),
        [[3e4, 1, 2, -3e4]],
        1.625,
    ),
    "a masked moment about the mean of all": (
        along("sum(where(abs(x) < 9, (x - mean(x, over=j)) ** 2, 0), over=j)", "f32"),
        [[3e4, 1, 2, -3e4]],
        1.625,
    ),
    "an infinite distance from the peak": (
        along("sum((x - Reduce(max, x, over=j)) ** 2, over=j)", "f32"),
        [[-INF, 0, 1, 1]],
        INF,
    ),
    "ties across tiles": (along("Reduce(argmax, x, over=j)", "i32"), [[1, 4, 4, 4]], 1),
    "signed division": (along("x // 4 * 10 + x % 4", "i32[j]", "i32"), [[-1]], [-7]),
    "axes of size 1": (
        "axis j = 3, a = 1, b = 1\ndef f(x: f32[j, a, b]) -> f32[j, a, b]:\n    return softmax(x, over=(j, a))\n",
        [[[[0]], [[1]], [[2]]]],
        [[[0.0900306]], [[0.2447285]], [[0.665241]]],
    ),
    "an axis of size 0": (
        "axis i = 5, j = 0\ndef f(x: f32[i, j]) -> f32[i]:\n    return sum(x, over=j)\n",
        [np.zeros((5, 0))],
        [0] * 5,
    ),
    "dropout at any tiling": (
        along("dropout(x, 0.5, 7, over=j)"),
        [[1, 1, 1]],
        [0, 2, 0],  # seed 7 begins 0.488, 0.668, 0.123
    ),
}


@pytest.mark.parametrize("tile", [None, 2, *(pytest.param(each, marks=pytest.mark.thorough) for each in (1, 3))])
@pytest.mark.parametrize("case", CASES)
def test_pitfall(case, tile):
    text, inputs, expected = CASES[case]
    options = {"tile": {"j": tile}} if tile else {}
    declared = graph(text).inputs
    arrays = [np.asarray(each, tensor.dtype.numpy) for each, tensor in zip(inputs, declared, strict=True)]
    sizes = {
        axis.name: size
        for tensor, array in zip(declared, arrays, strict=True)
        for axis, size in zip(tensor.axes, array.shape, strict=True)
    }
    results = {
        "numpy": hr.jit(hr.parse(text), backend="numpy")(*arrays),
        "xla": hr.jit(hr.parse(text), **options)(*arrays),
        "rdu": hr.jit(hr.parse(text), backend="rdu", **options)(*arrays),
        "interpreter": interpret(scheduled(graph(text, sizes=sizes), **options), arrays)[0],
    }
    if tile is None:
        results["xla, unfused"] = hr.jit(hr.parse(text), fuse=False)(*arrays)
    for name, outputs in results.items():
        np.testing.assert_allclose(np.float64(as_tuple(outputs)[0]), expected, rtol=1e-5, err_msg=name)


SPLIT_CASES = {
    "an empty part": (
        "axis j = 1\ndef f(s: f32[j], v: f32[j]) -> f32:\n    return MM(masked_softmax(s, v > 0, over=j), v, over=j)\n",
        [np.zeros(32, np.float32), np.float32([0] * 31 + [7])],
        7,
    ),
    "a narrow partial state": (along("sum(x, over=j)", "f16", "f16"), [np.float16([32000] * 16 + [-32000] * 16)], 0),
    "variance with a large mean": (along("variance(x, over=j)", "f32"), [np.float32(10000 + np.arange(33) % 3)], 2 / 3),
    "ties across parts": (along("Reduce(argmax, x, over=j)", "i32"), [np.float32([1] + [4] * 31)], 1),
}


@pytest.mark.parametrize("tile", [1, 2])
@pytest.mark.parametrize("backend", ["numpy", "xla", "rdu"])
@pytest.mark.parametrize("case", SPLIT_CASES)
def test_pitfall_in_a_split_sweep(case, backend, tile):
    """Only a target with idle units splits, so the schedule is made for one, and then run as text."""
    text, arrays, expected = SPLIT_CASES[case]
    own = target_for(hr.load_chip("plasticine")) if backend == "rdu" else CPU
    roomy = dataclasses.replace(own, parallel_units=4, launch_seconds=0)
    program = scheduled(graph(text, sizes={"j": len(arrays[0])}), roomy, tile={"j": tile})
    assert len(program.kernels) == 2
    result = hr.jit(hr.parse(format_program(program)), backend)(*arrays)
    np.testing.assert_allclose(np.float64(result), expected, rtol=1e-5)
