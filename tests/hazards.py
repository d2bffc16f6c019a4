"""Random programs in which rounding shows: a value meets its own reductions, at any magnitude and at real sizes."""

import random
from dataclasses import dataclass

import ml_dtypes
import numpy as np

# The values that are reduced. `x` and `y` have the axes a and b, `p` and `q` have a or b and d, and `bias` has b.
_VALUES = [
    "x",
    "x * 0.3",
    "x / 3 + bias",
    "x * 0.7 + y * 0.3",
    "abs(x) + abs(y) / 7",
    "x * tanh(v / Reduce(max, abs(v), (a, b)))",
    "MM(p, q, d)",
    "MM(p, q, d)",
    "MM(p, q, d) / 3 + bias",
    "MM(p * 0.3, q, d) * 0.7",
    "sum(p * q, d)",
    "where(index(b) % 5 != index(a) % 7, MM(p, q, d), x)",
]

# Each keeps the axis {w} and reduces {u}. `s` is the value, `again` is its formula once more, and `v` a weight.
_COMPARISONS = [
    "sum(s == Reduce(max, s, {u}), {u})",
    "sum(s <= Reduce(min, s, {u}), {u})",
    "sum((s == Reduce(max, s, {u})) & (s == Reduce(max, s, {w})), {u})",
    "sum(s >= Reduce(max, s, {w}), {u})",
    "sum(s - Reduce(min, s, {w}) == 0, {u})",
    "sum(s * 0.5 == Reduce(max, s, {w}) * 0.5, {u})",
    "sum(({again}) == Reduce(max, s, {w}), {u})",
    "sum(abs(s) / Reduce(max, abs(s), {w}) >= 1, {u})",
    "sum(where(s == Reduce(max, s, (a, b)), index({u}) + 1, 0), {u})",
    "sum(s == Gather(s, Reduce(argmax, s, {w}), {w}), {u})",
    "sum(s == Gather(s, 1, {u}), {u})",
    "sum(where(s == Reduce(max, s, {w}), v, 0), {u})",
    "sum(abs(s) / sum(abs(s), {w}) > 1, {u})",
    "sum(s % Reduce(max, s, {w}) == 0, {u})",
    "sum(abs(s) // Reduce(max, abs(s), {w}), {u})",
]
_DIFFERENCES = [
    "sum(softmax(s, {w}), {u})",
    "sum(softmax(s, {w}) * softmax(s, {u}), {u})",
    "sum(exp(s - logsumexp(s, {w})), {u})",
    "sum(exp(-Reduce(max, s, {w}) + s), {u})",
    "sum(exp2(Reduce(min, s, {w}) - s) * v, {u})",
    "sum(softmax({again}, {w}) * exp(s - Reduce(max, s, {w})), {u})",
    "MM(softmax(s, {u}), v, {u})",
    "sum(sqrt(Reduce(max, s, {w}) - s), {u})",
    "Reduce(max, s - Reduce(max, s, {w}), {u})",
    "sum(s - Reduce(max, s, {u}) * k, {u})",
    "sum((s - Reduce(min, s, {u}) * k) * abs(v), {u})",
    "sum(exp(-Gather(s, Reduce(argmax, s, {w}), {w}) + s), {u})",
    "sum(exp(s + -Reduce(lambda i, j: where(i > j, i, j), s, {w}, init=-inf)), {u})",
    "variance(s, {u})",
    "sqrt(variance(s, {u}))",
    "sum(abs(v) * (s - mean(s, {u})) ** 2, {u})",
    "sum(where(index({u}) % 3 > 0, (s - mean(s, {u})) ** 2, 0), {u})",
    "sum(layernorm(s - 0.5 * mean(s, {w}), {w}) ** 2, {u})",
    "mean(abs(s - mean(s, {w})), {u})",
    "sum(layernorm(s, {w}) ** 2, {u})",
    "mean(((s - mean(s, {u})) / Reduce(max, abs(s), {u})) ** 2, {u})",
]
_ALGEBRA = [
    "sum(abs(s) / sum(abs(s), {u}) * abs(v), {u})",
    "MM(s / Reduce(max, abs(s), {u}), s * 0 + abs(v), {u})",
    "MM(rmsnorm(s, {u}), v, {u})",
    "sum(abs(s) * (1 / mean(abs(s), {u})) * abs(v), {u})",
    "sum((s / Reduce(max, abs(s), {u})) ** 4, {u})",
    "sum(s / Reduce(max, abs(s), {u}) * (v / Reduce(max, abs(v), {u})), {u})",
    "mean(Map(lambda r: r * log(r), abs(s) / mean(abs(s), {u})), {u})",
    "sum(Map(lambda r: r * log(r), abs(s) / sum(abs(s), {u})), {u})",
    "sum(Map(lambda r: r * log(r * size({u})), softmax(s, {u})), {u})",
    "sum(Zip(lambda r, t: r * log(r / t), softmax(s, {u}), softmax(s * 1.1, {u})), {u})",
    "sum(softmax(s, {u}) * (log_softmax(s, {u}) - log_softmax(s * 0.9, {u})), {u})",
    "sum(sum(abs(s), {u}) / abs(s) * abs(v), {u})",
    "sum(exp(s - Reduce(max, s, {u}) * k) * (s < mean(s, (a, b))), {u})",
    "mean(abs(s), {u})",
    "Reduce(lambda i, j: i + j, cast(abs(s), f32), {u}, init=0.0)",
    "MM(abs(s), full(0.1, {u}), {u})",
    "Scatter(add, full(0.0, {w}), rename(index({w}), {w}, {w}2) // 2, rename(abs(s), {w}, {w}2), {w})",
    "spread(s, {u})",
]

# The same through a loop, which carries an extreme in the value's own type.
_LOOPS = [
    "m = Reduce(min, s, {u})\n    for i in step:\n        m = max(m, Reduce(max, s, {u}))\n    r = sum(s == m, {u})",
    "m = Reduce(max, s, {w})\n    r = full(0, {w})\n    for i in step:\n        r += sum(s == m, {u})",
    "m = Reduce(max, s, {w})\n    r = full(0.0, {w})\n    for i in step:\n        r += sum(exp(s - m), {u})",
    "r = full(0.0, {w})\n    for i in step:\n        r += sum(softmax(({again}) * (i + 1), {w}), {u})",
]

_WELFORD = """def chan(one, other):
    (n, m, s), (n2, m2, s2) = one, other
    return n + n2, m + (m2 - m) * (n2 / (n + n2)), s + s2 + (m2 - m) * (m2 - m) * (n * n2 / (n + n2))

def spread(x, over):
    n, m, s = Reduce(chan, (full(1.0, over), cast(x, f32), full(0.0, over)), over=over, init=(0.0, 0.0, 0.0))
    return s / n
"""

# With the sizes of a and b, and a weight. All but the first two are large enough for the default schedule to cut them.
_SHAPES = {(7, 13): 3, (50, 23): 3, (300, 530): 2, (1100, 1300): 6, (3, 200_000): 3, (3000, 2): 1}
_TYPES = {"f32": np.float32, "bf16": ml_dtypes.bfloat16, "f16": np.float16}


@dataclass(frozen=True)
class Hazard:
    text: str
    arrays: list
    options: dict


def hazard(seed):
    draw = random.Random(seed)
    (a, b), dtype = (
        draw.choices(list(_SHAPES), list(_SHAPES.values()))[0],
        draw.choice(["f32", "f32", "bf16", "bf16", "f16"]),
    )
    sizes = {"a": a, "b": b, "d": draw.choice([3, 8, 40] if a * b < 10**5 else [3, 8])}
    value, (u, w) = draw.choice(_VALUES), draw.sample("ab", 2)
    forms = draw.choices([_COMPARISONS, _DIFFERENCES, _ALGEBRA, _LOOPS], [3, 3, 3, 1])[0]
    use = draw.choice(forms).format(u=u, w=w, again=value)
    shapes = {"x": "ab", "y": "ab", "v": "ab", "p": "ad", "q": "bd", "bias": "b"}
    parameters = ", ".join(f"{name}: {dtype}[{', '.join(axes)}]" for name, axes in shapes.items())
    text = f"""axis a = {a}, b = {b}, d = {sizes["d"]}, a2 = a, b2 = b, step = 2
{_WELFORD if "spread" in use else ""}
def f({parameters}, k: f32) -> f32[{w}]:
    s = {value}
    {use if forms is _LOOPS else f"r = {use}"}
    return r
"""
    size, weight = (_magnitude(draw, dtype) for _ in range(2))
    scales = {"x": size, "y": size, "bias": size, "p": size**0.5, "q": size**0.5, "v": weight}
    kind, generator = draw.choice(["plain", "plain", "plain", "offset", "ramp", "level"]), np.random.default_rng(seed)
    arrays = [
        (scales[name] * _data(generator, kind, [sizes[axis] for axis in axes])).astype(_TYPES[dtype])
        for name, axes in shapes.items()
    ]
    return Hazard(text, [*arrays, np.float32(draw.choice([0, 0.5, 1]))], _options(draw, sizes))


def _magnitude(draw, dtype):
    widest = 1 if dtype == "f16" else draw.choice([1, 4, 30, 30])
    return 10 ** draw.uniform(-widest, widest)


def _data(generator, kind, shape):
    """About 0, about a large mean, rising all the way, or the same throughout."""
    noise = generator.standard_normal(shape)
    if kind == "ramp":
        return 1 + sum(np.indices(shape, float)[axis] / size for axis, size in enumerate(shape)) + 1e-3 * noise
    return {"plain": noise, "offset": 1 + 0.03 * noise, "level": np.full(shape, 1 + generator.random())}[kind]


def _options(draw, sizes):
    """Tiles that leave a few hundred trips at most, since the emulator takes its time."""
    options = {}
    if draw.random() < (0.7 if sizes["a"] * sizes["b"] < 10**4 else 0.25):
        cut = draw.sample("ab", draw.choice([1, 2]))
        options["tile"] = {
            axis: -(-sizes[axis] // draw.choice([2, 5, 17] if len(cut) > 1 else [3, 40, 600])) for axis in cut
        }
    if draw.random() < 0.15:
        options["shard"] = {draw.choice("ab"): draw.choice([2, 3, 4])}
    return options
