"""The prelude against NumPy, on ordinary data and on the data that breaks careless versions."""

import dataclasses

import numpy as np
import pytest
from headrace.ir.expr import apply
from headrace.ir.program import map_steps
from programs_for_dsl import close, graph, randn, values
from scipy import special

X = randn(3, 5).astype(np.float64)
NAN, INF = np.nan, np.inf

# A call, whether it keeps the axis n, and its meaning.
FUNCTIONS = [
    ("sum(x, n)", False, lambda x: x.sum(1)),
    ("mean(x, n)", False, lambda x: x.mean(1)),
    ("variance(x, (n,))", False, lambda x: x.var(1)),
    ("logsumexp(x, n)", False, lambda x: special.logsumexp(x, 1)),
    ("softmax(x, (m, n))", True, special.softmax),
    ("log_softmax(x, n)", True, lambda x: special.log_softmax(x, 1)),
    ("masked_softmax(x, index(n) > 0, n)", True, lambda x: np.pad(special.softmax(x[:, 1:], 1), ((0, 0), (1, 0)))),
    ("rmsnorm(x, n)", True, lambda x: x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6)),
    ("layernorm(x, n, eps=0.5)", True, lambda x: (x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + 0.5)),
    ("relu(x)", True, lambda x: x * (x > 0)),
    ("sigmoid(x)", True, special.expit),
    ("silu(x)", True, lambda x: x * special.expit(x)),
    ("gelu(x)", True, lambda x: x * special.ndtr(x)),
    ("gelu_tanh(x)", True, lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))),
    ("dropout(x, 0, 1, (m, n))", True, lambda x: x),
]


@pytest.mark.parametrize(("call", "keeps_axis", "meaning"), FUNCTIONS, ids=[row[0] for row in FUNCTIONS])
def test_values_and_types(call, keeps_axis, meaning):
    text = f"def f(x: f32[m, n]) -> f32[m{', n' * keeps_axis}]: y = {call}; return y * 1"
    close(values(text, X), meaning(X))
    whole = np.round(X * 3)
    close(values(graph(text, types={"x": "i32"}), whole), meaning(whole))
    for dtype in ("bf16", "f16"):
        assert str(graph(text, types={"x": dtype}).nests[-1].writes[0].dtype) == dtype


def on_a_row(call, row, keeps_axis=True, dtype="f32"):
    text = f"def f(x: {dtype}[n]) -> f32{'[n]' * keeps_axis}: return {call}"
    return values(stored_after_each_pattern(graph(text, sizes={"n": len(row)})), row)


def stored_after_each_pattern(program):
    """The program as it runs unfused, where every intermediate is rounded to its type."""

    def rounded(definition):
        dtype = definition.tensor.dtype
        return dataclasses.replace(definition, body=apply(f"round_{dtype}", definition.body))

    def change(nest):
        definitions = tuple(rounded(each) if each.tensor.dtype.is_float else each for each in nest.definitions)
        return dataclasses.replace(nest, definitions=definitions)

    return program.with_body(map_steps(program.body, change))


@pytest.mark.parametrize(
    ("call", "row", "expected"),
    [
        ("softmax(x, n)", [-INF, -INF, 0, 0], [0, 0, 0.5, 0.5]),
        ("softmax(x, n)", [-INF, -INF], [NAN, NAN]),
        ("softmax(x, n)", [-3.39e38] * 2, [0.5, 0.5]),
        ("softmax(0.3 * x, n)", [1e12, 2e12], [0, 1]),
        ("masked_softmax(x, x > 5, n)", [1, 2], [0, 0]),
        ("masked_softmax(x, True, n)", [-INF, -INF], [0, 0]),
        ("masked_softmax(x, x == x, n)", [NAN, 3], [0, 1]),
        ("log_softmax(x, n)", [1e30, 1e30], [-np.log(2)] * 2),
        ("logsumexp(x, n)", [-INF, -INF], -INF),
        ("logsumexp(x, n)", [INF, 0], INF),
        ("logsumexp(x, n)", [NAN, 0], NAN),
        ("logsumexp(x, n)", [], -INF),
        ("variance(x, n)", [2, 2, 2], 0),
        ("variance(x, n)", [10000, 10001, 10002], 2 / 3),
        ("sigmoid(x)", [-INF, INF, NAN], [0, 1, NAN]),
        *((f"{name}(x)", [-INF, -1e30, INF, NAN], [0, 0, INF, NAN]) for name in ("silu", "gelu", "gelu_tanh", "relu")),
        ("dropout(x, 1, 0, n)", [1, 2], [0, 0]),
    ],
)
def test_hard_rows(call, row, expected):
    close(on_a_row(call, row, keeps_axis=np.ndim(expected)), expected)


@pytest.mark.parametrize(
    ("call", "row", "expected"),
    [
        ("mean(x, n)", [60000] * 4, 60000),
        ("variance(x, n)", [400, -400] + [0] * 6, 40000),
        ("rmsnorm(x, n)", [1000, -1000], [1, -1]),
        ("layernorm(x, n)", [60000, 20000], [1, -1]),
        ("softmax(x, n)", [0] * 2**17, [2**-17] * 2**17),
        ("logsumexp(x, n)", [0] * 2**17, np.float16(np.log(2**17))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_f16_does_not_overflow_between_patterns(call, row, expected):
    close(on_a_row(call, row, np.ndim(expected), "f16"), expected)


def test_random_numbers():
    text = """
    def f(seed: i32) -> (f32[n], f32[n], f32[n], f32[n]):
        return normal(seed, n), normal(4, over=n), uniform(seed, n), dropout(full(3.0, n), 0.25, seed, n)
    """
    first, second, uniform, dropped = values(graph(text, sizes={"n": 20000}), 3)
    assert abs(first.mean()) < 0.03 and abs(first.std() - 1) < 0.03
    assert np.abs(np.corrcoef([first, second, uniform, abs(first)]) - np.eye(4)).max() < 0.03
    close(dropped, np.where(uniform < 0.25, 0, 4))


def test_the_prelude_sees_only_itself():
    text = "def sum(x, over): return 0\nexp = 3\ndef f(x: f32[m, n]) -> f32[m, n]: return softmax(x, n)"
    close(values(text, X), special.softmax(X, 1))
