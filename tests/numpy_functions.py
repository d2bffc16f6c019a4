"""Seeded functions of `jax.numpy`, as people write them. Each is Python source, so a failure shows what it was."""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def forms(text):
    return [each.strip() for each in text.split(";")[:-1]]


SIZES = (1, 2, 3, 4, 5, 6, 8)
NAMES = {"jax": jax, "jnp": jnp, "lax": lax, "np": np, "nn": jax.nn}
UNARY = forms("""
    jnp.tanh({0}); jnp.sin({0}); jnp.exp(jnp.tanh({0})); -{0}; jnp.abs({0}); nn.relu({0}); nn.gelu({0}); nn.silu({0});
    nn.sigmoid({0}); nn.softplus({0}); nn.elu({0}); nn.gelu({0}, False); jnp.clip({0}, -1, 1); {0}**2; {0}*0.5+1;
    jnp.arctan({0}); jnp.sqrt(1+{0}*{0}); jnp.log1p(jnp.abs({0})); nn.leaky_relu({0}); jnp.expm1(jnp.cos({0}));
    jnp.arcsinh({0}); 1/(2+jnp.sin({0})); jax.jit(jnp.cos)({0}); jax.checkpoint(jnp.sin)({0}); nn.hard_swish({0});
    jnp.where({0}>0, {0}, {0}*{0}); {0}.T;
""")
BINARY = forms("""
    {0}+{1}; {0}-{1}; {0}*{1}; {0}/(1+{1}*{1}); jnp.maximum({0}, {1}); jnp.logaddexp({0}, {1}); jnp.hypot({0}, 1+{1});
    lax.cond({0}.size%2+({1}*0).sum()>0.5, jnp.add, jnp.subtract, {0}, {1});
    lax.switch(ids[0]%4, [jnp.add, lambda a, b:jnp.sin(a)*b, lambda a, b:jnp.ones_like(a*b)], {0}, {1});
""")
ALONG = forms("""
    nn.softmax({0}, {a}); nn.log_softmax({0}, {a}); jnp.cumsum({0}, {a}); jnp.flip({0}, {a}); jnp.roll({0}, {k}, {a});
    nn.logsumexp({0}, {a}, keepdims={keep}); {0}.sum({a}, keepdims={keep}); {0}.mean({a}, keepdims={keep});
    lax.cummax({0}, {p}); {0}.max({a}, keepdims={keep}); {0}.min({a}); {0}.var({a}, keepdims={keep});
    jnp.tanh({0}).prod({a}); jnp.repeat({0}, 2, {a}); jnp.expand_dims({0}, {a}); jnp.moveaxis({0}, {a}, 0);
    jnp.concatenate([{0}, 2*{0}], {a}); jnp.stack([{0}, -{0}], {a}); {0}-{0}.mean({a}, keepdims=True);
    {0}*lax.rsqrt(({0}**2).mean({a}, keepdims=True)+0.1); jnp.diff({0}, axis={a}, prepend=0.0);
    jnp.take({0}, ids, {a}, mode='clip'); jnp.take({0}, ids, {a}, fill_value=2.0);
    jnp.take({0}, np.array([0, -1, 0, 0, -1]), {a});
    jnp.take_along_axis({0}, jnp.argmax({0}, {a}, keepdims=True), {a}); jnp.array_split({0}, 2, {a})[0];
    lax.dynamic_slice_in_dim({0}, ids[0], ({n}+1)//2, {p}); jnp.linalg.norm(1+{0}, axis={a});
    lax.dynamic_update_slice_in_dim({0}, lax.slice_in_dim({0}, 0, 1, axis={p})*3, ids[1], {p}); {0}[{skip}ids];
    {0}[{skip}-1]; {0}[{skip}::2]; {0}[{skip}::-1]; {0}[{skip}{n}//2:]; {0}[{skip}None]; {0}[{skip}ids[2]];
    {0}.at[{skip}ids].add(1.5); {0}.at[{skip}0].set(0.25); {0}.at[{skip}1::2].multiply(2); {0}.at[{skip}ids].max(0.5);
    {0}.at[{skip}ids[0]].set({0}[{skip}0]); jax.vmap(jnp.sin, {p}, 0)({0});
    lax.cumprod(jnp.tanh({0}), {p}, {keep}); lax.cummin({0}, {p}, {keep}); lax.cumlogsumexp({0}, {p}, {keep});
    jnp.sort({0}, {a}, descending={keep}); lax.top_k({0}, ({n}+1)//2, axis={p})[0];
    jnp.take({0}, jnp.argsort(ids//4, descending={keep}), {a}, mode='clip');
""")
LAST = forms("""
    {0}*jnp.arange({n}); {0}+np.linspace(0, 1, {n}, dtype='f'); {0}@np.tril(np.ones(({n}, {n}), 'f'));
    jnp.tile({0}, 2); {0}@jnp.swapaxes(jnp.atleast_2d({0}), -1, -2); jnp.tril({0}[..., None]*{0}[..., None, :]);
    {0}*nn.one_hot(ids[0]%{n}, {n}); {0}*(jnp.arange({n})%3==ids[1]%3);
    jnp.convolve({0}.ravel(), np.array([1, -2, 0.5], 'f'), 'same'); {0}+(ids//2).sum();
    lax.scan(lambda c, x:(jnp.tanh(c+x), c*x), {0}[0]*0, {0}, reverse={keep})[{keep}];
    lax.scan(lambda c, x:(h:=jnp.cos(x)*c+x, h*x), {0}[0], {0}, reverse={keep})[1];
    lax.scan(lambda c, x:(c-x/2, c.sum()*x), jnp.zeros_like({0}[0]), {0})[{keep}];
    lax.cond(ids[1]>0, lambda x:x[::-1].reshape(-1), lambda x:jnp.cumsum(x.T), {0});
    jnp.diagonal(jnp.outer({0}, {0}[..., 0])); lax.fori_loop(0, 3, lambda i, x:jnp.sin(x)+i, {0});
    lax.while_loop(lambda s:s[0]<ids[0], lambda s:(s[0]+1, s[1]*0.9), (-2, {0}))[1];
    lax.reduce_window({0}, -jnp.inf, lax.max, (2,)*{0}.ndim, (2,)*{0}.ndim, 'SAME');
    jnp.einsum('...i, ...j->...ij', {0}, {0});
    nn.softmax(jnp.where(jnp.tri({n}, dtype=bool), {0}[..., None]*{0}[..., None, :], -1e30))@{0}.reshape(-1, {n}).T;
""")
MOST_ELEMENTS = 600


def generated(seed):
    """The source, the function, and its arguments."""
    chance, numbers = random.Random(seed), np.random.default_rng(seed)
    shapes = {name: tuple(chance.choices(SIZES, k=chance.randint(1, 3))) for name in "xy"}
    arguments = [
        *(numbers.standard_normal(shape, np.float32) for shape in shapes.values()),
        numbers.integers(-9, 9, 3, np.int32),
    ]
    lines = []
    for step in range(chance.randint(3, 8)):
        while (
            not (shape := _shape_of(expression := _expression(chance, shapes), shapes))
            or math.prod(shape[0]) > MOST_ELEMENTS
        ):
            pass
        shapes[f"t{step}"] = shape[0]
        lines.append(f"    t{step} = {expression}\n")
    unread = [name for name in list(shapes)[2:] if not any(name in line.partition("=")[2] for line in lines)]
    source = f"def f(x, y, ids):\n{''.join(lines)}    return ({', '.join(unread)},)\n"
    exec(source, scope := dict(NAMES))
    return source, scope["f"], arguments


def _shape_of(expression, shapes):
    """In a list, or None where JAX refuses the expression."""
    arrays = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
    arrays["ids"] = jax.ShapeDtypeStruct((3,), np.int32)
    try:
        return [jax.eval_shape(lambda given: eval(expression, NAMES | given), arrays).shape]
    except (TypeError, ValueError, IndexError):
        return None


def _expression(chance, shapes):
    names = list(shapes)
    x, y = chance.choice([names[-1], *names[-3:]]), chance.choice(names)
    shape, other = shapes[x], shapes[y]
    kind = chance.random()
    if not shape or not all(shape) or kind < 0.15:
        return chance.choice(UNARY).format(x)
    axis = chance.randrange(len(shape))
    if kind < 0.3:
        return chance.choice(BINARY).format(
            x, chance.choice([y, f"{y}.T", f"{y}[..., None]", f"jnp.resize({y}, {shape})"])
        )
    if kind < 0.42:
        return f"{x}.reshape({_factors(chance, math.prod(shape))})"
    if kind < 0.52:
        pairs = [(i, j) for i, size in enumerate(shape) for j, theirs in enumerate(other) if size == theirs]
        return f"jnp.tensordot({x}, {y}, {chance.choice(pairs) if pairs else 0})"
    if kind < 0.57:
        widths = [(chance.randint(0, 2), chance.randint(0, 2)) for _ in shape]
        how = chance.choice(["constant_values=1.5", "'constant'", "'edge'", "'reflect'", "'wrap'"])
        return f"jnp.pad({x}, {widths}, {how})"
    if kind < 0.61:
        return f"jnp.concatenate([{x}, {y}.ravel()[:{chance.randint(1, 4)}]], axis=None)"
    axis = axis if kind < 0.87 else len(shape) - 1
    fields = {"a": axis - len(shape) * chance.randint(0, 1), "p": axis, "n": shape[axis], "skip": ":," * axis}
    form = chance.choice(ALONG if kind < 0.87 else LAST)
    return form.format(x, **fields, k=chance.randint(-3, 3), keep=chance.random() < 0.5)


def _factors(chance, count):
    factors = []
    for _ in range(chance.randint(0, 3)):
        factors.append(chance.choice([each for each in range(1, count + 1) if count % each == 0]))
        count //= factors[-1]
    return (*factors, -1)
