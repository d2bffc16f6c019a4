"""Cumulative operations, sorts, linear recurrences and branches: what they become, and that they mean the same."""

import headrace as hr
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import as_tuple

LARGEST, LOWEST = np.finfo("f").max, -(2**31)
FLOATS = np.float32([np.nan, 0, -0.0, np.inf, LARGEST, 1, -np.inf, np.nextafter(1, 2, dtype="f"), 0, -0.0, 1, np.nan])
KEYS = [FLOATS, np.int32([0, LOWEST, 5, -1, ~LOWEST, LOWEST + 1, 5, LOWEST]), np.array([True, False, False, True])]
Q, K, V, G = np.random.default_rng(0).standard_normal((4, 5, 3), np.float32)


def through_text(function, *arguments):
    text = hr.trace(function, *arguments).text()
    return text, as_tuple(hr.jit(hr.parse(text), "numpy")(*arguments))


def assert_identical(ours, theirs):
    for one, other in zip(map(np.asarray, ours), map(np.asarray, theirs), strict=True):
        np.testing.assert_array_equal(one, other)
        np.testing.assert_array_equal(np.signbit(one[one == 0]), np.signbit(other[other == 0]))


@pytest.mark.parametrize("x", KEYS, ids=lambda x: str(x.dtype))
def test_jaxs_order(x):
    def function(x):
        by_two_keys = jnp.lexsort((x[::-1], x))
        return *lax.top_k(x, len(x) - 1), jnp.sort(x), jnp.argsort(x), jnp.argsort(x, descending=True), by_two_keys

    assert_identical(through_text(function, x)[1], jax.jit(function)(x))


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["numpy", "xla", "rdu"])
@pytest.mark.parametrize("x", [*KEYS, FLOATS[1:]], ids=lambda x: str(x.dtype))
def test_pytorchs_order(x, backend):
    torch = pytest.importorskip("torch")

    def sorts(x):
        return *x.sort(stable=True), *x.sort(stable=True, descending=True), x.argsort()

    def extremes(x):
        return *x.cummax(0), *x.cummin(0)

    assert_identical(hr.jit(hr.trace(sorts, torch.tensor(x)), backend)(x), sorts(torch.tensor(x)))
    for ours, theirs in zip(
        hr.jit(hr.trace(extremes, torch.tensor(x)), backend)(x), extremes(torch.tensor(x)), strict=True
    ):
        np.testing.assert_array_equal(ours, theirs)
    if x.dtype != bool:
        smallest = hr.trace(lambda x: x.topk(len(x) - 2, largest=False), torch.tensor(x))
        assert_identical(hr.jit(smallest, backend)(x), [each[:-2] for each in torch.tensor(x).sort(stable=True)])


def test_infinities_in_a_cumulative_logsumexp():
    x = np.float32([-np.inf, -np.inf, 1, 1, 200, np.inf, np.inf, 2, np.nan, 1])
    np.testing.assert_allclose(through_text(lax.cumlogsumexp, x)[1][0], jax.jit(lax.cumlogsumexp)(x), 1e-6)


def linear_attention(q, k, v, g):
    def step(h, given):
        q, k, v, g = given
        h = jax.nn.sigmoid(g)[:, None] * h + jnp.outer(k, v)
        return h, q @ h

    return lax.scan(step, jnp.zeros((3, 3)), (q, k, v, g))[1]


def two_averages(q, k, v, g):
    def step(carried, x):
        slow, fast, count = carried
        fast = fast + jnp.tanh(g[0]) * (x - fast)
        return (-(slow - jnp.sin(fast)) / 2, fast, count + 1), slow * count

    return lax.scan(step, (k[0], v[0], 0), q, reverse=True)


def nested_branches(q, k, v, g):
    def step(h, x):
        arms = [jnp.sin, lambda h: h @ k.T @ v, jnp.ones_like, lambda h: lax.fori_loop(0, 2, lambda _, y: y * x, h)]
        return lax.switch((2 * x[0] + 2).astype(int), arms, h), h

    return lax.scan(step, g[0], q)


FORMS = {
    "cumsum(q, over=rows)": lambda q, k, v, g: jnp.cumsum(q, 0),
    "Scan(mul, q, over=cols, reverse=True)": lambda q, k, v, g: lax.cumprod(q, 1, reverse=True),
    "Scan(min, ": lambda q, k, v, g: lax.cummin(q.ravel()).reshape(3, 5),
    "Scan(logaddexp, ": lambda q, k, v, g: lax.cumlogsumexp(q, 0, reverse=True),
    "into=rank)": lambda q, k, v, g: (lax.top_k(q, 2)[0], lax.top_k(k, 1)[0]),
    "TopK(Map(smallest_first, q)": lambda q, k, v, g: lax.sort((q, k), 0)[1] * q,
    "(h, h_2), over=step, init=(1, 0))\n    return MM(q, running, over=inner)": linear_attention,
    "Scan(affine_step, ": two_averages,
    "Scan(affine_step, (Gather(q": lambda q, k, v, g: lax.scan(lambda h, x: (h * x[0] + 1, h * x), 0.0, q),
    "Scatter(add, ": lambda q, k, v, g: jax.grad(lambda q: (jnp.sort(q) ** 2 * k).sum())(q),
    "for i in step": lambda q, k, v, g: lax.scan(lambda h, x: (h * h / 9 + x, h), k[0], q),
    "if sum(q": lambda q, k, v, g: lax.cond(q.sum() > 0, lambda: (q @ k.T, 1), lambda: (jnp.exp(v @ g.T), 2)),
    "        else:": nested_branches,
}


@pytest.mark.parametrize("words", FORMS)
def test_the_text(words):
    text, results = through_text(FORMS[words], Q, K, V, G)
    assert words in text
    for ours, theirs in zip(results, jax.tree.leaves(jax.jit(FORMS[words])(Q, K, V, G)), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("words", FORMS)
def test_the_gradients(words):
    def gradients(function):
        def loss(*arguments):
            return sum(jnp.vdot(each, jnp.cos(jnp.arange(each.size))) for each in jax.tree.leaves(function(*arguments)))

        return jax.jit(jax.grad(loss, range(4)))(Q, K, V, G)

    np.testing.assert_allclose(gradients(hr.jit(FORMS[words])), gradients(FORMS[words]), 1e-4, 1e-4)


def test_a_loop_that_only_accumulates_stays_one():
    assert "for i in" in hr.trace(lambda q: lax.scan(lambda total, x: (total + x, -x), q[0], q), Q).text()


def test_an_arm_that_is_not_taken_does_not_run():
    def function(x):
        return lax.cond(x > 0, lambda: lax.while_loop(lambda y: y < 9, lambda y: 2 * y, x), lambda: -x)

    fast = hr.jit(function, "numpy")
    assert [fast(each) for each in (-1.0, 3.0)] == [1, 12]
