"""`Scan` and `cumsum`, against loops in NumPy."""

import headrace as hr
import numpy as np
import pytest
from generated import run_generated, runs
from headrace.backends.reference.interpreter import interpret
from headrace.backends.xla.targets import HOPPER
from judge import judged
from support import assert_agrees, check, draw_inputs, graph, on_every_back_end, scheduled

pytestmark = pytest.mark.sampled

AFFINE = "def step(p, q):\n    (a, b), (c, d) = p, q\n    return a * c, c * b + d\n"
MATRICES = """def times(p, q):
    (a, b, c, d), (e, f, g, h) = p, q
    return a * e + b * g, a * f + b * h, c * e + d * g, c * f + d * h
"""


def program(body, sizes="r = 3, n = 11", result="f32[r, n]"):
    return f"axis {sizes}\n{AFFINE}{MATRICES}def f(x: f32[r, n], y: f32[r, n]) -> {result}:\n    {body}\n"


def recurrence(a, b):
    h, found = 0, []
    for gate, addend in zip(a.T, b.T, strict=True):
        found.append(h := gate * h + addend)
    return np.stack(found, axis=1)


def backward(function, *arrays):
    return function(*(each[:, ::-1] for each in arrays))[:, ::-1]


def sums(x):
    return np.cumsum(x, axis=1)


LINEAR = "a, h = Scan(step, (tanh(x), y), over=n, init=(1.0, 0.0){})\n    return h"
CASES = {
    "return cumsum(x, n)": lambda x, y: sums(x),
    "return cumsum(x, r)": lambda x, y: np.cumsum(x, axis=0),
    "return Scan(add, x, n, reverse=True)": lambda x, y: backward(sums, x),
    "return Scan(mul, 1 + x / 9, n) * y": lambda x, y: np.cumprod(1 + x / 9, axis=1) * y,
    "return Scan(max, x, n) - Scan(min, y, n)": lambda x, y: np.maximum.accumulate(x, 1) - np.minimum.accumulate(y, 1),
    "return Scan(max, x > 1, n) + cumsum(y > 0, n)": lambda x, y: np.maximum.accumulate(x > 1, 1) + sums(y > 0),
    "return cumsum(cumsum(x, n), r)": lambda x, y: np.cumsum(sums(x), axis=0),
    "return cumsum(x, n) + Scan(add, y, n, reverse=True)": lambda x, y: sums(x) + backward(sums, y),
    "return cumsum(exp(x) / sum(exp(x), n), n)": lambda x, y: sums(np.exp(x)) / np.exp(x).sum(1, keepdims=True),
    "return y * sum(cumsum(x, n) * y, n)": lambda x, y: y * (sums(x) * y).sum(1, keepdims=True),
    "return y * sum(Scan(add, x, n, reverse=True) * y, r)": lambda x, y: y * (backward(sums, x) * y).sum(0),
    "return (cumsum(x > 0, n) != 1) * y": lambda x, y: (sums(x > 0) != 1) * y,
    "p = cumsum(x > 1, n)\n    return Gather(y, p, n) + p": lambda x, y: (
        np.take_along_axis(y, sums(x > 1), 1) + sums(x > 1)
    ),
    "return Gather(cumsum(x, n), index(n) - 1, n)": lambda x, y: sums(x) - x,
    "return Scan(lambda p, q: where(q > 0, q, p), relu(x), n, init=0.0)": lambda x, y: recurrence(x <= 0, x * (x > 0)),
    LINEAR.format(""): lambda x, y: recurrence(np.tanh(x), y),
    LINEAR.format(", reverse=True"): lambda x, y: backward(recurrence, np.tanh(x), y),
}


@pytest.mark.parametrize("body", CASES)
@pytest.mark.parametrize("tile", [None, 1, 3])
def test_a_scan_is_the_loop_that_it_stands_for(body, tile):
    arrays = draw_inputs(graph(program(body)))
    for found in on_every_back_end(program(body), arrays, tile={"n": tile, "r": 2} if tile else {}):
        np.testing.assert_allclose(found, CASES[body](*map(np.float64, arrays)), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("tile", [1, 2, 3])
def test_padding_stays_out_and_the_operands_keep_their_order(tile):
    arrays, options = [np.float32([[2, 3, 4]]), np.float32([[1, 1, 1]])], {"tile": {"n": tile}}
    text = program("return Scan(add, x - 1, n, reverse=True)", "r = 1, n = 3")
    assert all(each.tolist() == [[6, 5, 3]] for each in on_every_back_end(text, arrays, **options))
    text = program("a, h = Scan(step, (x, y), n, init=(1.0, 0.0))\n    return h", "r = 1, n = 3")
    assert all(each.tolist() == [[1, 4, 17]] for each in on_every_back_end(text, arrays, **options))


def test_the_identity_never_meets_an_element():
    arrays = [np.float32([[np.inf, 2, 2, 2, 2]]), np.ones((1, 5), np.float32)]
    text = program("a, h = Scan(step, (x, y), n, init=(1.0, 0.0))\n    return h", "r = 1, n = 5")
    assert all(each.tolist() == [[1, 3, 7, 15, 31]] for each in on_every_back_end(text, arrays, tile={"n": 2}))


@pytest.mark.parametrize("body", ["return cumsum(exp(x), n) * y", "return y * sum(cumsum(softmax(x, n), n) < 0.9, n)"])
def test_it_shares_a_kernel_with_its_producers_and_consumers(body):
    assert len(check(program(body, "r = 4, n = 3000")).kernels) == 1
    assert len(scheduled(graph(program(body, "r = 4096, n = 3000")), HOPPER).kernels) == 1


@pytest.mark.parametrize("body", ["return cumsum(x, n)", LINEAR.format(", reverse=True")])
def test_a_long_scan_runs_in_parallel_chunks_on_a_gpu(body):
    source = graph(program(body, "r = 1, n = 300001"))
    schedule = scheduled(source, HOPPER)
    assert any("runs in chunks" in each.choice for each in schedule.remarks)
    arrays = draw_inputs(source)
    assert_agrees(interpret(schedule, arrays)[0], source, arrays)


@pytest.mark.parametrize(
    "body",
    [*CASES, "a, b, c, d = Scan(times, (cos(x), y / 3, sin(x), cos(y)), n, init=(1.0, 0, 0, 1.0))\n    return b"],
)
def test_gradients_agree_with_differences(body):
    assert judged(hr.parse(program(body))) == 2


def test_a_product_with_zeros_and_tied_maxima_have_their_gradients():
    def gradient(op, x):
        backward = hr.grad(hr.parse(program(f"return Scan({op}, x, n)", "r = 1, n = 3")), wrt=("x",))
        return np.asarray(hr.jit(backward)(np.float32([x]), np.float32([x]), np.float32([[0, 0, 1]])))[0]

    np.testing.assert_array_equal(gradient("mul", [0, 2, 3]), [6, 0, 0])
    np.testing.assert_allclose(gradient("max", [2, 2, 2]), [1 / 3] * 3)


@runs
@pytest.mark.parametrize("body", ["return cumsum(x, n)", LINEAR.format(", reverse=True")])
@pytest.mark.parametrize(
    ("sizes", "tile"), [("r = 2, n = 1024", {}), ("r = 2, n = 700", {"n": 256}), ("r = 70, n = 20", {})]
)
def test_generated_kernels_scan(body, sizes, tile):
    arrays = draw_inputs(source := graph(text := program(body, sizes)))
    assert_agrees(run_generated(text, arrays, tile=tile), source, arrays)


def test_two_lambdas_are_two_combiners_in_the_text():
    body = "return Scan(lambda a, b: a + b + a * b, x, n, 0.0) * Reduce(lambda a, b: sqrt(a * a + b * b), y, n, 0.0)"
    lowered, arrays = check(program(body), tile={"n": 4}), draw_inputs(source := graph(program(body)))
    for after in ("parse", "storage"):
        assert_agrees(hr.jit(hr.parse(lowered.ir(after)))(*arrays), source, arrays)


def test_a_scan_along_a_sharded_axis_may_be_a_result_and_be_read_again():
    text = """axis c = 7
def f(x: f32[c]) -> (f32[c], f32):
    y = cumsum(x, c, reverse=True)
    return y, sum(y * y, c)"""
    x = np.arange(7, dtype=np.float32)
    expected = np.cumsum(x[::-1])[::-1]
    y, total = hr.jit(hr.parse(text), "rdu", shard={"c": 2})(x)
    np.testing.assert_array_equal(y, expected)
    assert total == (expected**2).sum()
