"""`TopK`, against Python's sort."""

import math

import headrace as hr
import numpy as np
import pytest
from generated import run_generated, runs
from headrace.passes.structure import top_k
from judge import judged
from support import on_every_back_end

pytestmark = pytest.mark.sampled


def program(n, k, dtype="f32", rows=2):
    head = f"def f(x: {dtype}[r, n]) -> ({dtype}[r, k], i32[r, k]):"
    return f"axis r = {rows}, n = {n}, k = {k}\n{head}\n    return TopK(x, over=n, into=k)\n"


def expected(x, k):
    def order(row):
        return sorted(range(len(row)), key=lambda at: (0, 0) if math.isnan(row[at]) else (1, -row[at]))[:k]

    positions = np.int32([order(each) for each in x.tolist()]).reshape(len(x), k)
    return np.take_along_axis(x, positions, axis=1), positions


def awkward(n, rows=2):
    x = np.round(np.random.default_rng(n).standard_normal((rows, n)) * 4).astype(np.float32)
    x[0, ::7], x[0, 1::5], x[0, 2::11], x[1, 1:] = np.nan, -0.0, np.inf, -np.inf
    return x


def assert_sorted(text, x, k, **options):
    for found in on_every_back_end(text, [x], **options):
        for ours, theirs in zip(found, expected(x, k), strict=True):
            np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("tile", [1, 2, 3])
@pytest.mark.parametrize(("x", "positions"), [([1, 5, np.nan, 5], [2, 1, 3]), ([-np.inf, 0, -np.inf], [1, 0, 2])])
def test_ties_nan_and_masked_elements(x, positions, tile):
    for _, found in on_every_back_end(program(len(x), 3, rows=1), [np.float32([x])], tile={"n": tile, "k": tile}):
        assert found.tolist() == [positions]


@pytest.mark.parametrize(("n", "k"), [(1, 1), (5, 0), (37, 37), (300, 7), (3001, 20), (601, 601)])
def test_it_agrees_with_a_stable_sort(n, k):
    assert_sorted(program(n, k), awkward(n), k)


@pytest.mark.parametrize("method", ["the maxima of blocks", "merging sorted runs"])
@pytest.mark.parametrize(("n", "k"), [(23, 2), pytest.param(41, 5, marks=pytest.mark.thorough)])
def test_every_method_is_right_at_any_depth(monkeypatch, method, n, k):
    ways = top_k._Planner._ways

    def preferred(*arguments):
        return (
            each._replace(seconds=each.length * 1e-12) if each.method == method else each for each in ways(*arguments)
        )

    monkeypatch.setattr(top_k._Planner, "_ways", preferred)
    assert_sorted(program(n, k), awkward(n), k)
    lowest = np.int32(np.where(np.isfinite(awkward(n)), awkward(n), -(2**31)))
    assert_sorted(program(n, k, "i32"), lowest, k)


def test_an_axis_can_be_sorted_into_itself():
    text = "axis n = 4\ndef f(x: bool[n]) -> (bool[n], i32[n]):\n    return TopK(x, n, n)\n"
    for values, positions in on_every_back_end(text, [np.array([False, True, False, True])]):
        assert (values.tolist(), positions.tolist()) == ([True, True, False, False], [1, 3, 0, 2])


def test_the_values_have_a_gradient():
    assert judged(hr.parse(program(9, 4).replace("TopK(x,", "TopK(x * x,"))) == 1


def test_more_ranks_than_elements_are_refused():
    with pytest.raises(hr.Error, match=r"3:33: error: 'n' has 3 elements, fewer than the 4 of 'k'"):
        hr.jit(hr.parse(program(3, 4))).lower()


@runs
@pytest.mark.parametrize(("n", "k"), [(100, 5), (3001, 4)])
def test_generated_kernels_select(n, k):
    found = run_generated(program(n, k), [awkward(n)])
    np.testing.assert_array_equal(found[1], expected(awkward(n), k)[1])
