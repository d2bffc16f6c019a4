"""Both spellings of linear attention are chunked, and mean what they did."""

import headrace as hr
import numpy as np
import pytest
from headrace.backends.xla.targets import HOPPER
from headrace.ir.analysis.counts import program_cost
from judge import judged
from support import assert_agrees, check, draw_inputs, graph, on_every_back_end, scheduled

pytestmark = pytest.mark.sampled

STEP = "def step(p, q):\n    (a, b), (c, d) = p, q\n    return a * c, d + b * c\n"
PARAMETERS = "q: {0}[h, t, d], k: {0}[h, t, d], v: {0}[h, t, e], x: f32[h, t, d]"


def program(body, sizes="t = 11, d = 3, e = 2", dtype="f32", result="f32[h, t, e]"):
    lines = "".join(f"    {each}\n" for each in body.split("; "))
    twins = "    kj, vj, back = rename(k, t, j), rename(v, t, j), index(t) - index(j)\n    s = MM(q, kj, d)\n"
    return f"axis h = 2, {sizes}, j = t\n{STEP}def f({PARAMETERS.format(dtype)}) -> {result}:\n{twins}{lines}"


def scanned(gate, more=""):
    return f"a, S = Scan(step, ({gate}, k * v), t, init=(1.0, 0.0){more}); return sum(q * S, d)"


CHUNKED = [
    "return MM(where(back >= 0, s, 0), vj, j)",
    "return MM(where(back >= 0, s * exp((index(h) - 2) * 0.3 * back), 0), vj, j)",
    "return MM(s / 2 * (index(j) < index(t)) * 0.8 ** back, vj, j)",
    "c = cumsum(-abs(sum(x, d)), t); return MM(s * exp(where(back >= 0, c - rename(c, t, j), -inf)), vj, j)",
    "return sum(where(back > 0, 0, s * exp(back / 4) * sum(x, d)) * vj, j)",
    "return MM(where((back >= 0) & (index(j) < 9), s, 0), vj, j)",
    "w = where(back >= 0, MM(exp(q), exp(kj), d), 0); return MM(w, vj, j) / sum(w, j)",
    "return MM(where(back > 0, s * exp(-90 * (back - 1)), 0), vj, j)",
    "return MM(where(back >= 0, s * exp(-0.1 * back) * exp(where(index(j) % 4 == 3, -1e9, 0)), 0), vj, j)",
    "return MM(where(back >= 0, s * exp(index(j) * 0.5 - 0.5 * index(t)), 0), vj, j)",
    "return MM(q / 2, cumsum(k * v, t), d)",
    scanned("tanh(x)"),
    scanned("tanh(x)", ", reverse=True"),
    scanned("sigmoid(sum(x, d))"),
    scanned("0.9"),
    scanned("tanh(x)") + " + sum(Gather(S, size(t) - 1, t) ** 2, d)",
]
REFUSED = {
    "return MM(where(back >= 0, sigmoid(s), 0), vj, j)": "varies with both 't' and 'j', and is no decay",
    "return MM(where((back >= 0) & (back < 4), s, 0), vj, j)": "varies with both 't' and 'j', and is no decay",
    "return MM(where(back >= 0, s * exp(-0.1 * back + sum(kj, d)), 0), vj, j)": "is not f[t] - f[j]",
    "return MM(where(back >= 0, s * exp(-0.1 * back - sum(q, d)), 0), vj, j)": "is not f[t] - f[j]",
    "return MM(where(index(t) // 2 >= index(j) // 2, s, 0), vj, j)": "is no causal mask",
    scanned("tanh(x * v)"): "its gate varies along 'e'",
    "return sum(q * Scan(max, k * v, t), d)": "'max' is not of the form",
    "return sum(q * cumsum(tanh(k * v), t), d)": "no outer product",
    "return sum(where(index(d) < 2, q * cumsum(k * v, t), 0), d)": "shuts out a part of its state",
    "return sum(q * cumsum(where(x > 0, k * v, 0), t), d)": "shuts out a part of its state",
}


def decisions(text, **options):
    return " ".join(each.text for each in scheduled(graph(text), **options).decisions)


@pytest.mark.parametrize(
    "body", [pytest.param(each, marks=[pytest.mark.thorough] * (number % 2)) for number, each in enumerate(CHUNKED)]
)
@pytest.mark.parametrize(
    "length", [4, pytest.param(1, marks=pytest.mark.thorough), pytest.param(2, marks=pytest.mark.thorough)]
)
def test_chunks_give_what_the_formula_does(body, length):
    text = program(body, f"t = {11 if length > 2 else 6}, d = 3, e = 2")
    assert f"runs in chunks of {length}" in decisions(text, tile={"t": length})
    meaning, *others = on_every_back_end(text, draw_inputs(graph(text)), tile={"t": length})
    for found in others:
        np.testing.assert_allclose(found, meaning, rtol=1e-5, atol=1e-5 * abs(meaning).max())


def test_weights_may_be_cast_to_the_type_of_their_product():
    text = program("return MM(cast(where(back >= 0, s, 0), bf16), vj, j)", dtype="bf16", result="bf16[h, t, e]")
    assert "runs in chunks of 4" in decisions(text, tile={"t": 4})
    check(text, tile={"t": 4})


@pytest.mark.parametrize("body", REFUSED)
def test_it_says_why_another_is_not_chunked(body):
    assert REFUSED[body] in decisions(program(body), tile={"t": 4})


@pytest.mark.parametrize("gate", [0, np.exp(-30)])
def test_it_stays_finite_where_the_recurrence_does(gate):
    q, k, v, x = draw_inputs(graph(text := program(scanned("x"), "t = 16, d = 3, e = 2")))
    x[:, 3:13], v[:, 14:], k[:, 15:], x[:, 14:] = gate, np.nan, np.inf, np.nan
    meaning, *others = on_every_back_end(text, [q, k, v, np.minimum(x, 1)], tile={"t": 4})
    assert np.isfinite(meaning[:, :14]).all()
    for found in others:
        np.testing.assert_allclose(found, meaning, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("body", [CHUNKED[3], CHUNKED[6], scanned("tanh(x)"), CHUNKED[-1]])
def test_gradients_go_through_the_chunks(body):
    loaded = hr.parse(program(body, "t = 21, d = 3, e = 40" if "Scan" in body else "t = 21, d = 3, e = 2"))
    assert "t_chunk" in [each.name for each in hr.grad(loaded).elaborate().axes]
    assert judged(loaded) == 4


@pytest.mark.parametrize("body", [CHUNKED[1], scanned("tanh(x)")])
def test_work_and_memory_grow_with_the_length(body):
    short, long = (
        program_cost(scheduled(graph(program(body, f"t = {each}, d = 128, e = 128", "bf16")), HOPPER))
        for each in (32768, 327680)
    )
    assert long.flops < 11 * short.flops and long.temporary_bytes < 11 * short.temporary_bytes


def test_a_masked_position_adds_nothing_whatever_it_holds():
    text = program("return sum(q * cumsum(where(index(t) % 4 != 1, k * v, 0), t), d)")
    _, k, v, _ = arrays = draw_inputs(graph(text))
    k[:, 1::4], v[:, 5] = np.nan, np.inf
    assert "runs in chunks" in decisions(text, tile={"t": 3})
    meaning, *others = on_every_back_end(text, arrays, tile={"t": 3})
    for found in others:
        np.testing.assert_allclose(found, meaning, atol=1e-5, equal_nan=False)


def test_nor_does_the_padding_of_a_sharded_depth():
    text = program(scanned("tanh(x)"))
    arrays = draw_inputs(source := graph(text))
    assert_agrees(hr.jit(hr.parse(text), "rdu", tile={"t": 3}, shard={"d": 2})(*arrays), source, arrays)
