"""The sines and cosines of generated GPU kernels."""

import headrace as hr
import numpy as np
import pytest
from generated import HAS_GPU, force_layout, lowers, run_generated, runs
from support import assert_agrees, draw_inputs, graph

BOTH = "axis n = {}\ndef f(x: f32[n]) -> (f32[n], f32[n]):\n    return sin(x), cos(x)\n"
PLACES = {
    "a tile": "sum(sin(x) * cos(x) + cos(3 * x), c)",
    "a row's statistic": "sum(x * sin(sum(x, c)), c)",
    "a column's position": "sum(x * cos(0.3 * index(c)), c)",
    "a scalar": "sum(x, c) * sin(gain)",
    "a combiner": "Reduce(lambda a, b: max(a, b) + 0 * sin(a) * cos(b), x, c, init=-100.0)",
    "a mask": "sum(softmax(where((index(c) <= index(r)) & (sin(gain) < 2), x, -inf), c) * cos(gain) * x, c)",
}
on_a_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


def program(place):
    return f"axis r = 150, c = 200\ndef f(x: f32[r, c], gain: f32) -> f32[r]:\n    return {PLACES[place]}\n"


def both(x):
    return np.array(run_generated(BOTH.format(len(x)), [x]))


def angles(least, most):
    random = np.random.default_rng(0)
    return (np.exp2(random.uniform(least, most, 2**18)) * random.choice([-1, 1], 2**18)).astype(np.float32)


@lowers
@pytest.mark.parametrize("layout", [0, -1])
@pytest.mark.parametrize("place", PLACES)
def test_they_are_generated_anywhere(place, layout, monkeypatch):
    force_layout(monkeypatch, layout)
    assert {each.emitter for each in hr.jit(hr.parse(program(place)), target="hopper").lower().kernels} == {
        "mosaic_gpu"
    }


@runs
@pytest.mark.parametrize("layout", [0, -1] if HAS_GPU else [-1])
@pytest.mark.parametrize("place", PLACES)
def test_they_are_right_anywhere(place, layout, monkeypatch):
    force_layout(monkeypatch, layout)
    arrays = draw_inputs(parsed := graph(program(place)))
    assert_agrees(run_generated(program(place), arrays), parsed, arrays)


@on_a_gpu
def test_they_keep_their_last_digits_even_beside_a_root():
    x = np.concatenate([angles(-100, 0), angles(-2, 19.99), (np.arange(2**19) * (np.pi / 2)).astype(np.float32)])
    exact = np.array([np.sin(x, dtype=np.float64), np.cos(x, dtype=np.float64)])
    assert np.max(np.abs(both(x) - exact) / np.spacing(np.abs(exact).astype(np.float32))) < 2.5


@on_a_gpu
def test_a_huge_angle_is_right_and_leaves_its_neighbours_alone():
    x, huge = angles(-2, 19), angles(20, 127.99)
    mixed = np.where(is_huge := np.arange(len(x)) % 3 == 0, huge, x)
    exact = np.array([np.sin(mixed, dtype=np.float64), np.cos(mixed, dtype=np.float64)])
    np.testing.assert_allclose(found := both(mixed), exact, rtol=0, atol=3e-7)
    np.testing.assert_array_equal(found[:, ~is_huge], both(x)[:, ~is_huge])


@on_a_gpu
def test_zeros_are_exact_and_infinities_have_none():
    sine, cosine = both(np.resize(np.array([0, -0.0, np.inf, -np.inf, np.nan], np.float32), 1000))[:, :5]
    np.testing.assert_array_equal([sine, cosine], [[0, 0, *[np.nan] * 3], [1, 1, *[np.nan] * 3]])
    assert np.signbit(sine[:2]).tolist() == [False, True]
