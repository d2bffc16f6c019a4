"""The mistakes that someone used to NumPy makes. Each gets its place and a repair, and the repair gives NumPy's answer.

A `§` stands just before the text that the caret should mark. In a mended program, the text between `«` and `»` must
be in the message, word for word.
"""

import math
import re
import textwrap

import headrace as hr
import ml_dtypes
import numpy as np
import pytest
from headrace.dsl.advice import RECIPES

AXES = "axis rows = 4, cols = 6, out = 3, twin = rows, flat = rows * cols, part = 3, step = 10, pair = 2, both = 12\n"
PARAMETERS = "x: f32[rows, cols], y: f32[rows, cols], w: f32[cols, out], v: f32[rows], u: f32[twin], ids: i32[out]"
SHAPES = {"x": (4, 6), "y": (4, 6), "w": (6, 3), "v": (4,), "u": (4,)}
ARRAYS = {name: np.random.default_rng(ord(name)).normal(size=shape).astype("f4") for name, shape in SHAPES.items()}
ARRAYS["ids"] = np.array([2, 0, 3], np.int32)


def as_body(text):
    *statements, last = text.split("\n")
    return textwrap.indent("\n".join([*statements, f"return {last}"]), "    ") + "\n"


def program(body, axes):
    return f"{AXES}def f({PARAMETERS}) -> f32[{axes}]:\n{as_body(body)}"


def run(text, **arrays):
    return hr.jit(hr.parse(text), backend="numpy")(**arrays)


def in_numpy(body):
    names = {**vars(np), "np": np, "math": math, "softmax": lambda x, axis: np.exp(x) / np.exp(x).sum(axis)[:, None]}
    names["bfloat16"] = ml_dtypes.bfloat16
    exec(f"def f({', '.join(ARRAYS)}):\n{as_body(body)}", names)
    return names["f"](*(array.copy() for array in ARRAYS.values()))


def repair_of(marked):
    with pytest.raises(hr.Error) as caught:
        hr.parse(marked.replace("§", ""))
    error, before = caught.value, marked.partition("§")[0]
    assert (error.span.line, error.span.column) == (before.count("\n") + 1, len(before) - before.rfind("\n"))
    return error.repair


def following(repair, mended):
    """The mended program, once it is seen to do as the repair says. Advice in prose is quoted in a comment."""
    quoted = re.findall("«(.*?)»", mended)
    assert quoted and all(words in repair for words in quoted), repair
    return re.sub("[«»]", "", mended)


ALL = "rows, cols"

# The mistake, the axes of its result, and the program mended. The mistake itself is run by NumPy, unless a fourth
# item says what was meant.
MISTAKES = {
    "1 module": [
        ("np§.exp(x)", ALL, "«exp(x)»"),
        ("x * math§.pi", ALL, "x * «pi»"),
        ("np§.linalg.norm(x, axis=1)", "rows", "axis = cols\n«sqrt(sum(x * x, over=axis))»"),
    ],
    "2 import": [("§import numpy as np\nx", ALL, "x  # «remove this line»")],
    "3 method": [
        ("x§.sum(1)", "rows", "axis = cols\n«sum(x, over=axis)»"),
        ("x§.mean(axis=0)", "cols", "axis = rows\n«mean(x, over=axis)»"),
        ("x§.copy()", ALL, "x  # «leave it out»"),
    ],
    "4 axis keyword": [
        ("sum(x, §axis=1)", "rows", "sum(x, «over=cols»)"),
        ("softmax(x, §axis=-1)", ALL, "softmax(x, «over=cols»)"),
    ],
    "5 axis by number or not at all": [
        ("mean(x, §0)", "cols", "mean(x, «over=rows»)"),
        ("§sum(v)", "", "sum(v, «over=rows»)"),
        ("§MM(x, w)", "rows, out", "MM(x, w, «over=cols»)", "x @ w"),
        ("sum(x, §[rows, cols])", "", "sum(x, (rows, cols))  # «write a tuple»", "sum(x)"),
    ],
    "6 keepdims": [
        ("x - mean(x, cols, §keepdims=True)", ALL, "x - mean(x, cols)  # «leave it out»", "x - x.mean(1)[:, None]")
    ],
    "7 max as a reduction": [
        ("max(x, §axis=1)", "rows", "axis = cols\n«Reduce(max, x, over=axis)»"),
        ("§min(x)", "", "axis = rows, cols\n«Reduce(min, x, over=axis)»"),
        ("argmax(x, §axis=1)", "rows", "axis = cols\n«Reduce(argmax, x, over=axis)»"),
        ("Reduce(§mean, x, cols)", "rows", "axis = cols\n«mean(x, over=axis)»", "x.mean(1)"),
    ],
    "8 maximum": [
        ("§maximum(x, y)", ALL, "«max(x, y)»"),
        ("§clip(x, 0, 1)", ALL, "low, high = 0, 1\n«min(max(x, low), high)»"),
    ],
    "9 matrix product": [
        ("x §@ w", "rows, out", "y, axis = w, cols\n«MM(x, y, over=axis)»"),
        ("einsum(§'ij,jk->ik', x, w)", "rows, out", "y, axis = w, cols\n«MM(x, y, over=axis)»"),
    ],
    "10 transpose": [
        ("x§.T", "cols, rows", "x  # «leave it out»"),
        ("§MM(x, x, cols)", "rows, twin", "MM(x, «rename(»x«, rows, twin)», cols)", "x @ x.T"),
    ],
    "11 new axis": [
        ("x * v§[:, None]", ALL, "x * v  # «leave it out»"),
        ("v§[:, np.newaxis] - v", "rows, twin", "x, axis = v, rows\nx - «rename(x, axis, twin)»"),
        ("v §+ u", "rows", "v + «rename(»u«, twin, rows)»"),
    ],
    "12 index": [
        ("x§[1]", "cols", "i, axis = 1, rows\n«Gather(x, i, over=axis)»"),
        ("x§[ids]", "out, cols", "i, axis = ids, rows\n«Gather(x, i, over=axis)»"),
        ("x§[1, 2]", "", "i, j = 1, 2\n«Gather(x, (i, j), over=(rows, cols))»"),
        ("x§[:, -2]", "rows", "axis = cols\n«Gather(x, size(axis) - 2, over=axis)»"),
    ],
    "13 slice": [
        ("x§[:, 2:5]", "rows, part", "start, axis = 2, cols\n«Gather(x, start + index(part), over=axis)»"),
        ("x§[::-1]", ALL, "axis = rows\n«Gather(x, size(axis) - 1 - index(axis), over=axis)»"),
    ],
    "14 assignment to elements": [
        ("x§[1] = 7\nx", ALL, "i, updates, axis = 1, 7, rows\n«x = Scatter(replace, x, i, updates, over=axis)»\nx"),
        ("x§[ids] -= 7\nx", ALL, "i, updates, axis = ids, 7, rows\n«x = Scatter(add, x, i, -updates, over=axis)»\nx"),
        (
            "x§[1, 2] /= 4\nx",
            ALL,
            "i, j, updates = 1, 2, 4\n«x = Scatter(mul, x, (i, j), 1 / updates, over=(rows, cols))»\nx",
        ),
        ("x§[:3] += 7\nx", ALL, "axis, value = rows, 7\nmask = «index(axis) < 3»\n«x = where(mask, x + value, x)»\nx"),
    ],
    "15 mask": [
        ("x§[x < 0] = 0\nx", ALL, "mask, value = x < 0, 0\n«x = where(mask, value, x)»\nx"),
        ("sum(x§[x > 0])", "", "mask = x > 0\nsum(«where(mask, x, 0)», (rows, cols))"),
    ],
    "16 shape": [
        ("x / x§.shape[1]", ALL, "axis = cols\nx / «size(axis)»"),
        ("x / §len(x)", ALL, "axis = rows\nx / «size(axis)»"),
        ("x / sqrt(§cols)", ALL, "x / sqrt(«size(cols)»)", "x / sqrt(6)"),
        ("x§.reshape(-1)", "flat", "a, b, c = flat, rows, cols\n«merge(x, (b, c), a)»"),
    ],
    "17 type": [
        ("x§.astype(np.float16)", ALL, "«cast(x, f16)»"),
        ("§int32(x)", ALL, "«cast(x, i32)»"),
        ("§bf16(x)", ALL, "«cast(x, bf16)»", "x.astype(bfloat16).astype('f4')"),
        ("where(x > 0, x, -float(§'inf'))", ALL, "where(x > 0, x, -«inf»)"),
    ],
    "18 making an array": [
        ("§zeros((4, 6))", ALL, "axes = rows, cols\n«full(0.0, over=axes)»"),
        ("full((§4, 6), 2.5)", ALL, "value, axes = 2.5, (rows, cols)\n«full(value, over=axes)»"),
        ("§arange(6)", "cols", "axis = cols\n«index(axis)»"),
        ("§1", ALL, "«full(»1«, over=(rows, cols))»", "ones((4, 6))"),
    ],
    "19 if, and, not": [
        ("x §if x > 0 else y", ALL, "condition, a, b = x > 0, x, y\n«where(condition, a, b)»", "where(x > 0, x, y)"),
        ("x > 0 §and y < 1", ALL, "a, b = x > 0, y < 1\n«(a) & (b)»", "(x > 0) & (y < 1)"),
        ("§not x > 0", ALL, "a = x > 0\n«~(a)»", "x <= 0"),
        ("0 < x §< 1", ALL, "a, b, c = 0, x, 1\n«(a < b) & (b < c)»", "(0 < x) & (x < 1)"),
    ],
    "20 loop": [
        ("for i in §range(10): x = x + i\nx", ALL, "axis = step\n«for i in axis:» x = x + i\nx"),
        (
            "t = 0\nfor row in §x: t = t + row\nt",
            "cols",
            "t, axis = 0, rows\n«for i in axis:» t = t + «Gather(x, i, over=axis)»\nt",
        ),
        ("§[a * 2 for a in x]", ALL, "f = lambda a: a * 2\n«Map(f, x)»"),
    ],
}


@pytest.mark.parametrize("case", [pytest.param(case, id=habit) for habit, cases in MISTAKES.items() for case in cases])
def test_a_mistake_in_a_body(case):
    mistake, axes, mended, *meant = case
    mended = following(repair_of(program(mistake, axes)), mended)
    expected = in_numpy(meant[0] if meant else mistake.replace("§", ""))
    np.testing.assert_allclose(run(program(mended, axes), **ARRAYS), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("mistake", "mended"),
    [
        ("def §f(x):", "axis rows = 4\n«def f(x: f32[rows]) -> f32[rows]:»"),
        ("def f(x: f32[§4]) -> f32[4]:", "«axis rows = 4»\ndef f(x: «f32[rows]») -> f32[rows]:"),
        ("def f(x: f32[§n]) -> f32[n]:", "«axis n = 8»\ndef f(x: f32[n]) -> f32[n]:"),
        ("n = 4\ndef f(x: f32[§n]) -> f32[n]:", "«axis» n = 4\ndef f(x: f32[n]) -> f32[n]:"),
        ("axis n = 4\ndef f(x: np§.ndarray) -> f32[n]:", "axis n = 4\ndef f(x: «f32[»n]) -> f32[n]:"),
        ("axis n = 4\ndef f(x: §float64[n]) -> f32[n]:", "axis n = 4\ndef f(x: «f32»[n]) -> f32[n]:"),
        ("axis n = 4\ndef f(x: f32§(n)) -> f32[n]:", "axis n = 4\ndef f(x: «f32[»n]) -> f32[n]:"),
        ("axis n = 4\ndef f(x: f32[n]) -> f32[n, §1]:", "axis n = 4\ndef f(x: f32[n]) -> f32[n]:  # «leave it out»"),
        ("axis n = 4\ndef f(x: f32[n]) -> tuple[f32§[n]]:", "axis n = 4\ndef f(x: f32[n]) -> «(f32[»n]):"),
    ],
)
def test_a_mistake_in_a_signature(mistake, mended):
    mended = following(repair_of(f"{mistake}\n    return 2 * x\n"), mended)
    assert run(f"{mended}\n    return 2 * x\n", x=[1, 2, 3, 4]).tolist() == [2, 4, 6, 8]


# What the names in a recipe stand for, and what NumPy makes of the same. One name is enough for each recipe.
GIVEN = """axis, axes, twin = cols, (rows, cols), cols2
mask = a = x > 0
b, low, high, value, shift, seed, i, updates = y > 0, -0.5, 0.5, 2, 2, 1, 3, 7
"""
SAME_ON_ONE = "abs exp exp2 log log2 log1p sqrt tanh sin cos floor square absolute sign ceil rint tan log10 tril triu"
SAME_ON_TWO = "maximum minimum add subtract multiply divide mod power"
SAME_ALONG = "sum mean max min argmax argmin prod var std count_nonzero"
MEANINGS = {
    **{name: (ALL, f"np.{name}(x)") for name in f"{SAME_ON_ONE} isnan isinf isfinite zeros_like ones_like".split()},
    **{name: (ALL, f"np.{name}(x, y)") for name in SAME_ON_TWO.split()},
    **{name: ("rows", f"np.{name}(x, 1)") for name in SAME_ALONG.split()},
    **{name: ("rows", f"np.{name}(x > 0, 1)") for name in ("any", "all")},
    **{name: ("", f"np.{name}") for name in ("inf", "nan", "pi", "e")},
    **{name: (ALL, f"np.{name}(x > 0, y > 0)") for name in ("logical_and", "logical_or")},
    **{name: (ALL, f"np.{name}(x, axis=1)") for name in ("cumsum", "cumprod", "flip")},
    "cummax": (ALL, "maximum.accumulate(x, axis=1)"),
    "cummin": (ALL, "minimum.accumulate(x, axis=1)"),
    "logical_not": (ALL, "logical_not(x > 0)"),
    "rsqrt": (ALL, "x ** -0.5"),
    "erf": (ALL, "vectorize(math.erf)(x)"),
    "relu": (ALL, "maximum(x, 0)"),
    "sigmoid": (ALL, "1 / (1 + exp(-x))"),
    "silu": (ALL, "x / (1 + exp(-x))"),
    "gelu": (ALL, "x * (1 + vectorize(math.erf)(x / sqrt(2))) / 2"),
    "softmax": (ALL, "softmax(x, 1)"),
    "log_softmax": (ALL, "log(softmax(x, 1))"),
    "logsumexp": ("rows", "log(exp(x).sum(1))"),
    "where": (ALL, "where(x > 0, x, y)"),
    "full": (ALL, "full((4, 6), 2)"),
    "norm": ("rows", "linalg.norm(x, axis=1)"),
    "einsum": ("rows", "einsum('ij,ij->i', x, y)"),
    "outer": (ALL, "x * y"),
    "clip": (ALL, "clip(x, -0.5, 0.5)"),
    "masked_fill": (ALL, "where(x > 0, 2, x)"),
    "astype": (ALL, "x.astype(float16)"),
    "shape": ("", "x.shape[1]"),
    "size": ("", "x.size"),
    "arange": ("cols", "arange(6)"),
    "linspace": ("cols", "linspace(-0.5, 0.5, 6)"),
    "broadcast_to": (ALL, "broadcast_to(x, (4, 6))"),
    "eye": (ALL, "eye(4, 6)"),
    "flatten": ("flat", "x.flatten()"),
    "take": ("rows", "take(x, 3, axis=1)"),
    "roll": (ALL, "roll(x, 2, axis=1)"),
    "diagonal": ("rows", "diagonal(x)"),
    "concatenate": ("rows, both", "concatenate([x, y], axis=1)"),
    "stack": ("pair, rows, cols", "stack([x, y])"),
    "put": (ALL, "x[:, 3] = 7\nx"),
    "at": (ALL, "x[:, 3] += 7\nx"),
    "bincount": ("cols", "bincount([3], minlength=6)"),
}
RANDOM = {"rand": (0.5, 12**-0.5), "randn": (0, 1)}


@pytest.mark.parametrize("name", MEANINGS)
def test_a_recipe_gives_what_numpy_does(name):
    axes, meaning = MEANINGS[name]
    with np.errstate(invalid="ignore"):
        expected = in_numpy(meaning)
    actual = run("axis cols2 = 6\n" + program(GIVEN + RECIPES[name].code, axes), **ARRAYS)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", RANDOM)
def test_a_random_recipe_has_the_mean_and_the_spread(name):
    drawn = run(f"axis axes = 10_000\ndef f(seed: i32) -> f32[axes]: return {RECIPES[name].code}", seed=1)
    np.testing.assert_allclose((drawn.mean(), drawn.std()), RANDOM[name], atol=0.03)


def test_no_recipe_goes_untried():
    assert {RECIPES[name].code for name in (*MEANINGS, *RANDOM)} == {recipe.code for recipe in RECIPES.values()}
