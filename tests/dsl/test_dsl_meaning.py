"""Each form of the language against NumPy."""

import numpy as np
import pytest
from programs_for_dsl import close, graph, randn, values

X, W = randn(3, 5), randn(5, 7)
NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("expression", "result", "expected"),
    [
        ("x", "f32[n, m]", X.T),
        ("-x ** 2 + 1 / x % 3 - x // .5", "f32[m, n]", -(X**2) + 1 / X.astype(float) % 3 - X // 0.5),
        ("Map(exp, x)", "f32[m, n]", np.exp(X)),
        ("Map(gelu, x) - gelu(x)", "f32[m, n]", 0 * X),
        ("Map(lambda a: 2, x)", "i32[m, n]", np.full((3, 5), 2)),
        ("Map(lambda a: a * w + index(k), x)", "f32[m, n, k]", X[:, :, None] * W + np.arange(7)),
        ("Zip(max, w, x)", "f32[m, n, k]", np.maximum(X[:, :, None], W)),
        ("where((x > 0) & ~(x > 1), x, -inf)", "f32[m, n]", np.where((X > 0) & (X <= 1), X, -INF)),
        ("Reduce(mul, x, m)", "f32[n]", X.prod(0)),
        ("Reduce(min, x, over=(n, m))", "f32", X.min()),
        ("Reduce(add, x > 0, over=n)", "i32[m]", (X > 0).sum(1)),
        ("Reduce(max, x > 1, over=n)", "bool[m]", (X > 1).any(1)),
        ("Reduce(max, full(True, none), none)", "bool", False),
        ("Reduce(min, full(False, none), none)", "bool", True),
        ("Reduce(max, full(x, none), over=(none, n))", "f32[m]", [-INF] * 3),
        ("Reduce(add, full(2, k), k)", "i32", 14),
        ("Reduce(max, abs(x), n, init=0)", "f32[m]", abs(X).max(1)),
        ("Reduce(lambda a, b: a + b, x > 0, n, init=False)", "i32[m]", (X > 0).sum(1)),
        ("Reduce(lambda a, b: sqrt(a * a + b * b), x, n, 0)", "f32[m]", np.linalg.norm(X, axis=1)),
        ("Reduce(argmin, x, over=m)", "i32[n]", X.argmin(0)),
        ("MM(x, w, over=n)", "f32[k, m]", (X @ W).T),
        ("MM(x, x, n)", "f32[m]", (X * X).sum(1)),
        ("MM(x, rename(x, n, twin), m)", "f32[n, twin]", X.T @ X),
        ("MM(x > 0, index(n), n)", "i32[m]", (X > 0) @ np.arange(5)),
        ("merge(x, (n, m), flat)", "f32[flat]", X.T.ravel()),
        ("split(merge(x, (m, n), flat), flat, (n, m))", "f32[n, m]", X.reshape(5, 3)),
        ("Gather(x, 1, over=m)", "f32[n]", X[1]),
        ("Gather(x, -1, m) + Gather(x, 3, m) + Gather(x, 2 ** 40, m)", "f32[n]", np.zeros(5)),
        ("Gather(x, index(n) - 1, n)", "f32[m, n]", np.pad(X, ((0, 0), (1, 0)))[:, :5]),
        ("Gather(x, index(k), n)", "f32[m, k]", np.pad(X, ((0, 0), (0, 2)))),
        ("Gather(x, Reduce(argmax, x, n), n)", "f32[m]", X.max(1)),
        ("Gather(x, (index(k), 2), (m, n))", "f32[k]", np.pad(X[:, 2], (0, 4))),
        ("Gather(full(x, none), index(k), none)", "f32[m, n, k]", np.zeros((3, 5, 7))),
        ("uniform(7, over=m) * 2 ** 24", "f32[m]", [8188146, 11202700, 2069925]),
        ("uniform(7 + 2 ** 32, over=m) * 2 ** 24", "f32[m]", [8188146, 11202700, 2069925]),
        ("cast(x, f16)", "f32[m, n]", X.astype(np.float16)),
        ("cast(x * 3, i32)", "i32[m, n]", np.trunc(X * 3)),
        ("index(m) * 2654435761", "i32[m]", (np.arange(3) * 2654435761).astype(np.int32)),
        ("x * 10 ** 12", "f32[m, n]", X * 1e12),
    ],
)
def test_an_expression(expression, result, expected):
    close(values(f"def f(x: f32[m, n], w: f32[n, k]) -> {result}: return {expression}", X, W), expected)


@pytest.mark.parametrize("known", [True, False], ids=["folded", "at run time"])
@pytest.mark.parametrize(
    ("a", "op", "b", "expected"),
    [
        (-1, "//", 4, -1),
        (-1, "%", 4, 3),
        (5, "//", 0, 0),
        (5, "%", 0, 0),
        (2, "**", -1, 0),
        (-3, "**", 3, -27),
        (1, "/", 0, INF),
        (7, "/", 2, 3.5),
        (6, "^", 3, 5),
    ],
)
def test_integer_arithmetic(a, op, b, expected, known):
    expression = f"({a}) {op} ({b})" if known else f"a {op} b"
    assert values(f"def f(a: i32, b: i32) -> f32: return {expression}", a, b) == expected


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("cast(1e30, i32)", 2**31 - 1),
        ("cast(-2 ** 40, i32)", -(2**31)),
        ("cast(nan, i32)", 0),
        ("cast(-2.7, i32)", -2),
        ("True + True", 2),
        ("~True", 0),
        ("2 ** 62 // 2 ** 60", 4),
        ("(-1) ** 10 ** 10", 1),
        ("where(size(m) > 2, 0x10, 1_0)", 16),
        ("size((m, n))", 15),
    ],
)
def test_constants_fold(expression, expected):
    program = graph(f"def f() -> i32: return {expression}")
    assert (values(program), len(program.nests)) == (expected, 1)


@pytest.mark.parametrize(
    "row", [[1, 4, 4, 4, 0], [1, NAN, INF, NAN, 0], [-INF] * 5, [INF] * 5, [NAN] * 5, [3, 0, 2, 0, 1]]
)
def test_the_first_extreme_wins(row):
    found = values("def f(x: f32[n]) -> (i32, i32): return Reduce(argmax, x, n), Reduce(argmin, x, n)", row)
    assert found == (np.argmax(row), np.argmin(row))


def test_a_reduction_of_tuples():
    text = """
    def welford(a, b):
        (na, ma, sa), (nb, mb, sb) = a, b
        share, delta = nb / max(na + nb, 1), mb - ma
        return na + nb, ma + delta * share, sa + sb + delta * delta * na * share

    def f(x: f32[m, n]) -> (f32[m], f32[m]):
        count, centre, spread = Reduce(welford, (1, x, 0), over=n, init=(0, 0, 0))
        return centre, spread / count
    """
    close(values(text, X), (X.mean(1), X.var(1)))
    assert [tensor.name for tensor in graph(text).nests[0].writes] == ["count", "centre", "spread", "out0"]


def test_functions_are_values():
    text = """
    def twice(g, x): return g(g(x))
    def scaled(by=2): return lambda a: a * by

    def f(x: f32[m, n]) -> f32[m, n]:
        step = 1
        shift = lambda a, step=step: a + step
        step = 100
        def inner(a): return twice(scaled(), a)
        return shift(twice(inner, x=x))
    """
    close(values(text, X), X * 16 + 1)


def test_a_for_loop():
    text = """
    def f(x: f32[m, n]) -> (f32[n], f32[n], i32, f32):
        total, before, trips, scale = 0, 0, 0, 1
        for i in m:
            before = total
            total += Gather(x, i, over=m)
            for j in k:
                trips += 1
            scale *= 0.5
        return total, before, trips, scale
    """
    for actual, expected in zip(values(text, X), (X.sum(0), X[:2].sum(0), 21, 0.125), strict=True):
        close(actual, expected)


def test_a_loop_swaps_and_carries_tuples():
    text = """
    def f() -> (i32, i32, i32):
        pair, i = (0, 1), 40
        for i in k:
            a, b = pair
            pair = b, a + b
        low, high = pair
        return low, high, i
    """
    assert values(text) == (13, 21, 40)


def test_a_loop_with_no_trips_keeps_the_start():
    close(values("def f(x: f32[n]) -> f32[n]:\n y = 2\n for i in none: y = y * x\n return y", X[0]), [2] * 5)


@pytest.mark.parametrize(("start", "expected"), [(27, 111), (1, 0)])
def test_a_while_loop(start, expected):
    text = """
    def collatz(x: i32) -> i32:
        steps = 0
        while x != 1:
            x = where(x % 2 == 0, x // 2, 3 * x + 1)
            steps += 1
        return steps
    """
    assert values(text, start) == expected


def test_samples():
    text = """
    def f(a: f32[m, n] = softmax(index(n) * 0, n), b: i32[k] = 3, c: bool[m] = index(m) > 0
          ) -> (f32[m, n], i32[k], bool[m]):
        return a, b, c
    """
    a, b, c = values(text)
    close(a, np.full((3, 5), 0.2))
    assert (b.tolist(), c.tolist()) == ([3] * 7, [False, True, True])
    assert not any(definition.reads for definition in graph(text).samples)
