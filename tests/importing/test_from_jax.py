"""Functions of JAX's arrays give JAX's results and gradients, directly and through their text."""

import dataclasses
import functools

import headrace as hr
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy_functions import generated
from support import as_tuple

pytestmark = pytest.mark.sampled

X = np.random.default_rng(0).standard_normal((4, 6), np.float32)
BORROWED = "sign ceil trunc round expm1 cbrt sinh cosh arcsinh arccosh arctanh arctan arcsin arccos tan"
ODD = np.array(
    [-np.inf, -40, -7, -2.5, -1, -0.5, -1e-5, -0.0, 0, 1e-5, 0.5, 1, 1.5, 2.5, 3, 8, 88.9, 1e20, np.inf, np.nan], "f"
)
ON_TILES = [
    ("numpy", None),
    ("xla", None),
    *(pytest.param(*each, marks=pytest.mark.thorough) for each in (("xla", 1), ("xla", 2), ("rdu", 3), ("rdu", None))),
]


def assert_same(ours, theirs, tolerance=2e-4):
    """To a share of the largest element, as sums in another order differ."""
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for one, other in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        one, other = np.asarray(one, np.float64), np.asarray(other, np.float64)
        np.testing.assert_allclose(one, other, 0, tolerance * np.abs(other[np.isfinite(other)]).max(initial=1))


def weighed(function):
    def loss(*arguments):
        results = jax.tree.leaves(function(*arguments))
        return sum(jnp.vdot(each, jnp.cos(jnp.arange(each.size))) for each in results)

    return loss


@pytest.mark.parametrize(
    "seed", [pytest.param(each, marks=[pytest.mark.thorough] * (each >= 6)) for each in range(500)]
)
def test_generated_functions(seed):
    source, function, arguments = generated(seed)
    print(source)
    wanted = jax.jit(function)(*arguments)
    assert_same(hr.jit(function)(*arguments), wanted)
    written = hr.parse(hr.trace(function, *arguments).text())
    assert_same(as_tuple(hr.jit(written, backend="rdu" if seed % 10 == 9 else "numpy")(*arguments)), wanted)
    if seed % 10 == 7 and "while_loop" not in source:
        assert_same(*(jax.jit(jax.grad(weighed(each), (0, 1)))(*arguments) for each in (hr.jit(function), function)))
        jax.clear_caches()


PITFALLS = {
    "round": (lambda x: (jnp.round(x), lax.round(x)), [np.float32([0.5, 1.5, 2.5])], [[0, 2, 2], [1, 2, 3]]),
    "division": (
        lambda a, b: (lax.div(a, b), a // b, lax.rem(a, b), a % b),
        np.int32([[-7], [2]]),
        [[-3], [-4], [-1], [1]],
    ),
    "indexing": (
        lambda x, i: (x[-1], x[i], jnp.take(x, i), x.at[i].set(0.0), lax.dynamic_slice(x, i[:1], [2])),
        [np.float32([1, 2, 3]), np.int32([7, -2, -9])],
        [3, [3, 2, 1], [np.nan, 2, np.nan], [1, 0, 3], [2, 3]],
    ),
    "a block that does not fit is dropped whole": (
        lambda x, i: lax.scatter_add(x, i, jnp.ones((2, 2)), lax.ScatterDimensionNumbers((1,), (), (0,)), mode="drop"),
        [np.zeros(4, "f"), np.int32([[3], [0]])],
        [[1, 1, 0, 0]],
    ),
    "a cast rounds": (lambda x: x.astype("bfloat16").astype("float32"), [np.float32([1.001])], [[1]]),
    "a row that is all masked": (
        lambda x: jax.nn.softmax(jnp.where(jnp.tri(2, k=-1, dtype=bool), x, -1e30)),
        [np.float32([[1, 2], [3, 4]])],
        [[[0.5, 0.5], [1, 0]]],
    ),
    "a second mask": (
        lambda q, keep: jax.nn.softmax(jnp.where(jnp.tri(2, dtype=bool), jnp.where(keep, q @ q.T, -1e30), -1e30)),
        [np.zeros((2, 2), "f"), np.array([False, True])],
        [[[0.5, 0.5], [0, 1]]],
    ),
    "shifts": (
        lambda x, n: (x << n, x >> n, lax.shift_right_logical(x, n), 2 ** (n % 8)),
        [np.int32([-8, -8, -8, 5]), np.int32([0, 1, 31, 32])],
        [[-8, -16, 0, 0], [-8, -4, -1, 0], [-8, 2**31 - 4, 1, 0], [1, 2, 128, 1]],
    ),
    "bytes": (lambda x: x.reshape(2, 1).T.astype("float32"), [np.uint8([255, 1])], [[[255, 1]]]),
    "a captured -0": (lambda x: x / np.float32([0, -0.0] * 3), [np.ones(6, "f")], [[np.inf, -np.inf] * 3]),
    "a square's transpose": (lambda x: x @ x - x.T, [np.float32([[1, 2], [3, 4]])], [[[6, 7], [13, 18]]]),
    "empty": (lambda x: (x[:0].sum(), jnp.concatenate([x[:0], x]), x[2:]), [np.float32([1, 2])], [0, [1, 2], []]),
}


@pytest.mark.parametrize(("backend", "tile"), ON_TILES)
@pytest.mark.parametrize("name", PITFALLS)
def test_pitfalls(name, backend, tile):
    function, arguments, wanted = PITFALLS[name]
    program = hr.trace(function, *arguments)
    tiles = {each.name: tile for each in program.program.axes if tile}
    for ours, theirs in zip(as_tuple(hr.jit(program, backend, tile=tiles)(*arguments)), wanted, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("name", BORROWED.split())
def test_borrowed_functions_keep_their_digits(name):
    x = ODD[np.abs(ODD) != 1e20] if name == "tan" else ODD
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(
            hr.jit(getattr(jnp, name), "numpy")(x), getattr(np, name)(x.astype(float)).astype("f"), 1e-6
        )


@pytest.mark.thorough
def test_borrowed_functions_in_f32_and_their_slopes():
    smooth = jnp.expm1, jnp.sinh, jnp.cosh, jnp.arcsinh, jnp.arctanh, jnp.arctan, jnp.arcsin, jnp.arccos, jnp.tan
    x = np.float32([-0.9, -1e-4, 0, 1e-4, 0.3, 0.7])
    for function in (*smooth, lambda x: lax.erfc(10 * x), lambda x: jnp.arctan2(x, x[::-1] - 0.2)):
        np.testing.assert_allclose(hr.jit(function)(x), function(x), 2e-5)
        assert_same(*(jax.grad(weighed(each))(x) for each in (hr.jit(function), function)))
    for function in (jnp.arctan2, lax.rem):
        np.testing.assert_allclose(hr.jit(function)(*(pairs := np.meshgrid(ODD, ODD))), function(*pairs), 1e-5, 1e-30)


@pytest.mark.thorough
@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("steps", [((2, 2), "VALID", None, None), ((2, 1), ((1, 2), (0, -1)), (1, 2), (2, 1))])
def test_convolutions_and_pools_with_the_gradients_that_jax_takes(groups, steps):
    def network(x, kernel):
        y = lax.conv_general_dilated(x, kernel, *steps, ("NHWC", "HWIO", "NHWC"), groups)
        pooled = lax.reduce_window(y, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 1, 1), "SAME")
        return pooled, lax.reduce_window(y, 0.0, lax.add, (1, 2, 1, 1), (1, 1, 1, 1), "VALID")

    numbers = np.random.default_rng(0)
    arguments = [numbers.standard_normal(each, "f") for each in ((2, 6, 4, 4), (2, 2, 4 // groups, 8))]
    both = jax.value_and_grad(weighed(network), (0, 1))
    assert_same(hr.jit(both)(*arguments), both(*arguments))
    assert_same(jax.grad(weighed(hr.jit(network)), (0, 1))(*arguments), both(*arguments)[1])


def test_pytrees_names_and_numbers():
    def layer(params, x, *, scale, activation):
        return {"y": activation(x @ params["w"] + params["b"][0]) * scale, "count": (x > 0).sum(), "none": None}

    params, named = {"w": X.T, "b": [X[0, :4]]}, {"scale": 2.0, "activation": jnp.tanh}
    assert_same(hr.jit(layer)(params, X, **named), layer(params, jnp.asarray(X), **named))
    names = [each.name for each in hr.trace(layer, params, X, **named).parameters]
    assert names == ["params_b_0", "params_w", "x", "scale"]
    assert hr.jit(lambda x, gain: x * gain)(X.astype(jnp.bfloat16), 2.0).dtype == jnp.bfloat16


def test_it_is_traced_once_for_each_set_of_shapes():
    seen = []
    double = hr.jit(lambda x: seen.append(x.shape) or 2 * x, "numpy")
    assert [double(each).sum() for each in (np.ones(2), np.ones(3), np.zeros(2))] == [4, 6, 0]
    assert seen == [(2,), (3,)]


def test_nothing_goes_stale_or_changes_unseen():
    captured, config = X.copy(), dataclasses.make_dataclass("Config", ["gain"])(1.0)
    scaled = hr.jit(lambda x: x * captured)
    scaled(X)
    captured += 1
    assert_same(scaled(X), X * X)
    with pytest.raises(hr.Error, match="'config' is a Config"):
        hr.jit(lambda x, config: x * config.gain)(X, config)


def test_a_method_and_an_unused_key():
    class Model:
        @hr.jit
        def apply(self, x, key):
            return -x

    jax.tree_util.register_static(Model)
    assert_same(Model().apply(X, jax.random.key(0)), -X)


@pytest.mark.thorough
def test_ties_bounds_and_constants_have_jaxs_gradients():
    def function(x):
        pooled = lax.reduce_window(x, -jnp.inf, lax.max, (2,), (2,), "VALID")
        return pooled, lax.clamp(0.0, x, 1.0), jnp.sinc(x), jnp.nonzero(x, size=2)[0] * x[0]

    def with_a_constant(x):
        return jax.nn.relu6(jax.jit(lambda x: x @ X)(x))

    for each in (function, with_a_constant):
        assert_same(*(jax.grad(weighed(one))(jnp.array([1.0, 1.0, 0.5, 0.0])) for one in (hr.jit(each), each)))


def test_a_captured_tracer_has_its_gradient():
    assert_same(jax.grad(lambda w: hr.jit(lambda x: (x * w).sum())(X))(X + 1), X)


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.clip(cotangent, -1, 1),))


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), *tangents))


def test_custom_derivatives_are_followed():
    def function(x):
        return (clip_gradient(x) * straight_through(3 * x) * X).sum()

    wanted = jax.grad(function)(X)
    assert_same(jax.grad(hr.jit(function))(X), wanted)
    assert_same(hr.jit(hr.grad(hr.trace(function, X)), "numpy")(X, d_out0=1.0), wanted)


def test_a_branch_that_is_not_taken_spoils_no_gradient():
    def function(x):
        return lax.cond(x[0] > 0, lambda x: jnp.sqrt(x @ x * x[0]), lambda x: x.sum(), x)

    assert jax.grad(hr.jit(function))(jnp.array([-1.0, 2.0])).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: lax.lgamma(x) + 1, "cannot import 'lgamma'"),
        (lambda x: x + jax.random.normal(jax.random.key(0), x.shape), "draw the numbers outside"),
        (lambda x: jnp.fft.fft(x).real, "cannot import"),
        (lambda x: x.astype("uint16"), "of type uint16"),
        (lambda x: x if x[0, 0] > 0 else -x, "JAX cannot trace this"),
        (lambda x: x[x > 0], "JAX cannot trace this"),
        (lambda x: x.reshape((x > 0).sum(), -1), "JAX cannot trace this"),
        (lambda x: jax.debug.print("{}", x) or x, "cannot import 'debug_"),
    ],
)
def test_an_error_names_the_operation_and_the_users_line(function, words):
    with pytest.raises(hr.Error, match=words) as caught:
        hr.jit(function)(X)
    assert f"test_from_jax.py:{function.__code__.co_firstlineno}:" in str(caught.value)


def test_what_no_result_needs_may_be_anything():
    assert_same(hr.jit(lambda x: jax.jit(lambda x: (lax.lgamma(x), -x))(x)[1], "numpy")(X), -X)


def test_a_trace_has_fixed_sizes():
    program = hr.trace(jnp.exp, X)
    with pytest.raises(hr.Error, match="trace it again"):
        hr.jit(program)(X[:2])
    with pytest.raises(hr.Error, match="unknown option"):
        hr.jit(jnp.exp, tiles={})


def test_lower_profile_and_compare():
    fast = hr.jit(jax.nn.softmax, backend="rdu")
    assert fast.lower(jax.ShapeDtypeStruct((64, 64), "float32")).kernel_calls == 1
    assert (report := fast.profile(X, check=True)).cycles > 0 and report.error < 2e-4
    rows = hr.compare(functools.partial(jax.nn.softmax, axis=0), "rdu", inputs={"x": X})
    assert [each.kernel_calls for each in rows] == [4, 1, 1]
    assert_same(rows[-1].outputs[0], jax.nn.softmax(X, 0))


@pytest.mark.thorough
def test_flax():
    linen, nnx = pytest.importorskip("flax.linen"), pytest.importorskip("flax.nnx")

    class Block(linen.Module):
        @linen.compact
        def __call__(self, ids):
            x = linen.Conv(8, (3,))(linen.Embed(10, 8)(ids))
            x += linen.MultiHeadDotProductAttention(2)(linen.LayerNorm()(x), mask=linen.make_causal_mask(ids))
            return linen.RNN(linen.GRUCell(4))(linen.gelu(linen.Dense(8)(x)))

    ids = np.arange(10, dtype=np.int32).reshape(2, 5)
    params = Block().init(jax.random.key(0), ids)
    assert_same(*(jax.value_and_grad(weighed(each))(params, ids) for each in (hr.jit(Block().apply), Block().apply)))

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(6, 3, rngs=rngs), nnx.Dropout(0.5, deterministic=True, rngs=rngs), nnx.relu)
    fast = hr.jit(model)
    assert_same(fast(X), model(X))
    model.layers[0].bias[...] += 1
    assert_same(fast(X), model(X))
    with pytest.raises(hr.Error, match="changes 'mean' in place"):
        hr.jit(nnx.BatchNorm(6, rngs=rngs))(X)
    listed = linen.Sequential([linen.Dense(2), linen.relu])
    assert_same(hr.jit(listed.apply)(params := listed.init(jax.random.key(0), X), X), listed.apply(params, X))
    assert [each.name for each in hr.trace(model, X).parameters][1:] == ["layers_0_bias", "layers_0_kernel"]


@pytest.mark.thorough
def test_equinox():
    eqx = pytest.importorskip("equinox")
    attention = eqx.nn.MultiheadAttention(2, 6, key=jax.random.key(0))
    model = attention, eqx.nn.MLP(6, 3, 8, 2, key=jax.random.key(1)), eqx.nn.RMSNorm(6)

    def apply(model, x):
        return jax.vmap(model[1])(jax.vmap(model[2])(model[0](x, x, x)))

    assert_same(*(eqx.filter_value_and_grad(weighed(each))(model, X) for each in (hr.jit(apply), apply)))
    assert_same(hr.jit(hr.trace(attention, X, X, X))(X, X, X), attention(X, X, X))
