"""`Scatter`: the nest that it becomes, and its values against NumPy."""

import numpy as np
import pytest
from headrace.ir.graph import Nest
from headrace.ir.program import View
from headrace.ir.types import DType
from programs_for_dsl import close, graph, randn, values

UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
PLACES = np.array([4, 0, -1, 4, 5, 2, 0])
IN_RANGE = (PLACES >= 0) & (PLACES < 5)


def into_rows(op, dtype="f32", result=None):
    return f"""
    def f(x: {dtype}[m, n], i: i32[k], u: {dtype}[k, m]) -> {result or f"{dtype}[m, n]"}:
        return Scatter({op}, x, i, u, over=n)
    """


def test_the_kept_axes_come_first_and_the_looped_ones_as_declared():
    program = graph("""
    def f(x: f32[flat, n], i: i32[k, m]) -> f32[flat, n]:
        return Scatter(add, x, i, 1, over=n)
    """)
    (nest,) = program.nests
    assert [str(index) for index in nest.scatter.indices] == ["flat", "m", "k"]
    assert nest.scatter.positions[0] is nest.scatter.indices[0]
    assert nest.scatter.value.dtype is DType.F32


@pytest.mark.parametrize(
    ("text", "stored", "last_step"),
    [
        (into_rows("add"), DType.F32, View),
        (into_rows("max", "bf16"), DType.BF16, View),
        (into_rows("add", "bf16"), DType.F32, Nest),
        (into_rows("add", result="f32[n, m]"), DType.F32, Nest),
        (into_rows("replace", "bool"), DType.BOOL, View),
    ],
)
def test_a_result_is_copied_only_to_convert_or_transpose_it(text, stored, last_step):
    scatter, last = graph(text).body
    assert [tensor.dtype for tensor in scatter.writes] == [stored]
    assert isinstance(last, last_step)


@pytest.mark.parametrize("op", UFUNCS)
def test_duplicates_combine_and_what_is_out_of_range_is_dropped(op):
    x, u = randn(3, 5), randn(7, 3)
    expected = x.copy()
    UFUNCS[op].at(expected.T, PLACES[IN_RANGE], u[IN_RANGE])
    close(values(into_rows(op), x, PLACES, u), expected)


@pytest.mark.parametrize("op", ["max", "min"])
def test_bools(op):
    x, u = randn(3, 5) > 0, randn(7, 3) > 0
    expected = x.copy()
    UFUNCS[op].at(expected.T, PLACES[IN_RANGE], u[IN_RANGE])
    np.testing.assert_array_equal(values(into_rows(op, "bool"), x, PLACES, u), expected)


def test_the_last_duplicate_counts_by_declaration_and_not_by_layout():
    text = """
    def f(i: i32[k, m], u: f32[k, m]) -> f32[n]:
        return Scatter(replace, full(0.0, n), i, u, over=n)
    """
    i, u = np.arange(21).reshape(7, 3) % 4, randn(7, 3)
    expected = np.zeros(5)
    for place, update in zip(i.T.flat, u.T.flat, strict=True):
        expected[place] = update
    close(values(text, i, u), expected)


def test_several_axes_and_constant_positions():
    text = """
    def f(x: f32[m, n]) -> (f32[m, n], f32[m, n]):
        return Scatter(add, x, (index(k), index(k)), 1, (m, n)), Scatter(replace, x, 2 ** 40, 1, n)
    """
    x = randn(3, 5)
    diagonal, untouched = values(text, x)
    close(diagonal, x + np.eye(3, 5))
    close(untouched, x)


@pytest.mark.parametrize(("update", "expected"), [("2.9", 2), ("inf", 2**31 - 1), ("nan", 0), ("True", 1)])
def test_updates_take_the_type_of_the_base(update, expected):
    text = f"def f(x: i32[m]) -> i32[m]:\n    return Scatter(replace, x, 1, {update}, m)"
    assert values(text, [7, 7, 7]).tolist() == [7, expected, 7]


def test_a_loop_carries_it_without_a_copy():
    program = graph("""
    def f(x: f32[n]) -> f32[n]:
        for t in m:
            x = Scatter(replace, x, t, t, over=n)
        return x
    """)
    assert len(program.body[0].body) == 1
    close(values(program, [9] * 5), [0, 1, 2, 9, 9])


@pytest.mark.parametrize("op", [*UFUNCS, "replace"])
@pytest.mark.parametrize("arguments", ["index(k) * index(m) % 7 - 1, index(k) - index(m)", "2, 3"])
def test_a_sample_may_scatter(op, arguments):
    scatter = f"Scatter({op}, index(n) + 0.5, {arguments}, over=n)"
    sampled, computed = values(f"def f(x: f32[n] = {scatter}) -> (f32[n], f32[n]):\n    return x, {scatter}")
    close(sampled, computed)
