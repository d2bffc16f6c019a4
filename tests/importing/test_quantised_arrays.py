"""Narrow integers wrap in JAX and PyTorch, and so they do when imported, although the language's own casts clamp."""

import headrace as hr
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from support import as_tuple

FLOATS = np.float32([-300, -129, -8.5, -2.5, -0.7, 0, 0.25, 0.75, 1.5, 2.5, 5, 7.9, 16, 127.5, 255.9, 1e4])
ON_INTEGERS = {
    "arithmetic": lambda x, y: (x + y, x - y, x * y, -x, x * x + y, jnp.maximum(x, y), jnp.where(x < y, x, 3)),
    "bits": lambda x, y: (x & y, x | y, x ^ y, ~x, x << (y & 3), x >> (y & 3), (x >> 1) & 3),
    "shifts": lambda x, y: (lax.shift_left(x, y), lax.shift_right_logical(x, y), lax.shift_right_arithmetic(x, y)),
    "division": lambda x, y: (lax.div(x, y | 1), lax.rem(x, y | 1), x // (y | 1), x % (y | 1), jnp.abs(x), x**3),
    "conversions": lambda x, y: (
        *(x.astype(each) for each in ("int8", "uint8", "int4", "uint4", "int32", "bfloat16", bool)),
        (x.astype("int32") * 1000 + 7).astype(x.dtype),
        (x.astype("float32") * 3.3).astype(x.dtype),
    ),
    "reductions": lambda x, y: (x.sum(dtype=x.dtype), x.max(), x.min(), jnp.argmax(y), lax.cumsum(x), jnp.sort(y)),
    "products": lambda x, y: (x @ y, jnp.dot(x, y, preferred_element_type="int32"), jnp.outer(x[:5], y[:3])),
    "positions": lambda x, y: (
        jnp.take(jnp.arange(300.0) ** 2, y, mode="clip"),
        lax.dynamic_slice(jnp.arange(300.0) ** 2, [x[127]], [5]),
        x.at[jnp.arange(256) // 7].add(y),
        jnp.concatenate([x[3:], jnp.pad(y, 1, constant_values=5)]),
    ),
    "control": lambda x, y: (
        lax.fori_loop(0, 3, lambda i, z: z.at[i].max(y[i]) * y, x),
        lax.fori_loop(0, 3, lambda i, z: lax.cond(z > 2, lambda: jnp.ones_like(z), lambda: z + y[i]), x[1]),
        lax.scan(lambda z, each: (jnp.ones_like(z), z - each), x[0], y)[1],
    ),
}


def assert_imported(function, *arguments):
    wanted = as_tuple(jax.jit(function)(*arguments))
    written = hr.parse(hr.trace(function, *arguments).text())
    for ours, theirs in zip(as_tuple(hr.jit(written, "numpy")(*arguments)), wanted, strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_array_equal(np.asarray(ours).astype(float), np.asarray(theirs).astype(float))


def operands(kind):
    every = np.arange(256)
    return [each.astype(kind) for each in (every, np.random.default_rng(0).permutation(every))]


@pytest.mark.parametrize("kind", [np.uint8, pytest.param(np.int8, marks=pytest.mark.thorough)])
@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[pytest.mark.thorough] * (each != "shifts")) for each in ON_INTEGERS]
)
def test_eight_bit_integers(name, kind):
    assert_imported(ON_INTEGERS[name], *operands(kind))


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize("name", ["arithmetic", "conversions"])
def test_four_bit_integers(name, kind):
    assert_imported(ON_INTEGERS[name], *operands(kind))


@pytest.mark.thorough
def test_conversions_of_floats_and_captured_arrays():
    kinds = "float4_e2m1fn", "float8_e8m0fnu", "int4", "uint8"
    assert_imported(lambda x: tuple(x.astype(each) for each in kinds), FLOATS)
    for kind in kinds:
        table = np.float32([1, 4, 2, 2] * 4).astype(kind)
        assert_imported(
            lambda x, table=table: x * jnp.asarray(table).astype("float32") + table[::-1].astype("f"), FLOATS
        )


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("packed", "kind"),
    [
        *(("uint8", each) for each in ("float4_e2m1fn", "int4", "int8", "float8_e8m0fnu", "float8_e4m3fn")),
        *(("int32", each) for each in ("uint4", "int8", "bfloat16")),
    ],
)
def test_a_bit_cast_unpacks(packed, kind):
    bits = (np.arange(1, 255).reshape(2, 127) * 0x00810201).astype(packed)
    assert_imported(lambda x: lax.bitcast_convert_type(x, jnp.dtype(kind)).reshape(2, -1), bits)


def test_the_text_wraps_only_what_may_not_fit():
    def decoded(x, scale):
        return ((x >> 4).astype("int8") - 8).astype("float32") * jnp.round(scale), x + x

    text = hr.trace(decoded, np.uint8([1, 2]), np.float32([1, 2])).text()
    assert "x: u8[" in text and "x >> 4" in text and "round(scale)" in text
    assert text.count("& 255") == 1 and "<<" not in text


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["int8", "uint8"])
def test_pytorch(name):
    torch = pytest.importorskip("torch")

    def function(x, y, z):
        arithmetic = x + y, x * y, 3 - x, -x, x.abs(), x // (y | 1), x % 7, x.clamp(2, 100), torch.maximum(x, y)
        bits = x & 15, x >> 4, x << 3, x << (y & 15), x >> y, ~x, x.int() << y.int(), x > 100, x == y
        converted = x.to(torch.int8), x.to(torch.uint8), (x.int() * 77).to(x.dtype), z.to(torch.uint8), x * z[3]
        scales = z.to(torch.float8_e8m0fnu).float(), z.round()
        square = x.reshape(16, 16).to(torch.int8)
        return (
            *arithmetic,
            *bits,
            *converted,
            *scales,
            x.amax(),
            x.sum(),
            x[y.long() & 63],
            torch._int_mm(square, square),
        )

    arguments = [*map(torch.from_numpy, (*operands(name), FLOATS))]
    torch.compiler.reset()
    compiled = torch.compile(function, backend="headrace")(*arguments)
    assert not hr.torch_graphs()[-1].in_pytorch
    written = hr.jit(hr.parse(hr.trace(function, *arguments).text()), "numpy")(*arguments)
    for one, other, wanted in zip(compiled, written, function(*arguments), strict=True):
        torch.testing.assert_close(one, wanted, rtol=0, atol=0)
        np.testing.assert_array_equal(other, wanted)
