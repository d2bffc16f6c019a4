"""What to write instead of the functions, methods and keywords that people bring from NumPy."""

from __future__ import annotations

from typing import NamedTuple, TypeVar

from ..ir.types import DType

Entry = TypeVar("Entry")

BY_NAME = "operands line up by axis name, so leave it out"
NO_NEW_AXIS = f"{BY_NAME}; to pair each element with every other, give one side rename(x, axis, twin)"
NO_MODULES = "there are no Python modules: exp, sqrt, softmax and the rest are always in scope"
NO_IMPORT = f"remove this line, since {NO_MODULES}"
FOR_LOOP = "write 'for i in axis:', after declaring an axis such as 'axis step = 10'; Gather(x, i, over=axis) is x[i]"


def table(*rows: tuple[str, Entry]) -> dict[str, Entry]:
    """Each row gives one entry to several words."""
    return {word: entry for words, entry in rows for word in words.split()}


class Recipe(NamedTuple):
    """An expression of the language that does what a NumPy function does. The tests run every one against NumPy."""

    code: str
    remark: str = ""

    def __str__(self) -> str:
        return f"write {self.code}" + (f", {self.remark}" if self.remark else "")


_SCALAR_FUNCTIONS = "abs exp exp2 log log2 log1p sqrt rsqrt tanh erf sin cos floor relu sigmoid silu gelu"
_ALONG_AN_AXIS = "sum cumsum mean softmax log_softmax logsumexp"
_REDUCTIONS = ("max", "min", "argmax", "argmin")

RECIPES = table(
    # These have the same name here, and come up as `np.exp(x)` or `x.sum()`.
    *((name, Recipe(f"{name}(x)")) for name in _SCALAR_FUNCTIONS.split()),
    *((name, Recipe(f"{name}(x, over=axis)")) for name in _ALONG_AN_AXIS.split()),
    *((name, Recipe(name)) for name in ("inf", "nan", "pi")),
    ("where", Recipe("where(mask, x, y)")),
    ("full full_like", Recipe("full(value, over=axes)")),
    # Reductions and products
    *((name, Recipe(f"Reduce({name}, x, over=axis)")) for name in _REDUCTIONS),
    ("amax", Recipe("Reduce(max, x, over=axis)")),
    ("amin", Recipe("Reduce(min, x, over=axis)")),
    ("any", Recipe("Reduce(max, mask, over=axis)")),
    ("all", Recipe("Reduce(min, mask, over=axis)")),
    ("prod", Recipe("Reduce(mul, x, over=axis)")),
    ("average", Recipe("mean(x, over=axis)")),
    ("var", Recipe("variance(x, over=axis)")),
    ("std", Recipe("sqrt(variance(x, over=axis))")),
    ("norm", Recipe("sqrt(sum(x * x, over=axis))")),
    ("count_nonzero", Recipe("sum(x != 0, over=axis)")),
    ("dot matmul einsum mm bmm tensordot inner", Recipe("MM(x, y, over=axis)", "with the axis to sum along")),
    ("outer", Recipe("x * y", "whose result has the axes of both")),
    ("cumprod", Recipe("Scan(mul, x, over=axis)")),
    ("cummax", Recipe("Scan(max, x, over=axis)")),
    ("cummin", Recipe("Scan(min, x, over=axis)")),
    # Elements
    ("maximum", Recipe("max(x, y)")),
    ("minimum", Recipe("min(x, y)")),
    ("clip clamp", Recipe("min(max(x, low), high)")),
    ("add", Recipe("x + y")),
    ("subtract", Recipe("x - y")),
    ("multiply", Recipe("x * y")),
    ("divide", Recipe("x / y")),
    ("mod remainder", Recipe("x % y")),
    ("pow power", Recipe("x ** y")),
    ("square", Recipe("x ** 2")),
    ("absolute fabs", Recipe("abs(x)")),
    ("sign", Recipe("(x > 0) - (x < 0)")),
    ("ceil", Recipe("-floor(-x)")),
    ("rint", Recipe("round(x)")),
    ("tan", Recipe("sin(x) / cos(x)")),
    ("log10", Recipe("log(x) / log(10)")),
    ("e", Recipe("exp(1)", "if you mean Euler's number")),
    ("isnan", Recipe("x != x")),
    ("isinf", Recipe("abs(x) == inf")),
    ("isfinite", Recipe("abs(x) < inf")),
    ("logical_and", Recipe("(a) & (b)")),
    ("logical_or", Recipe("(a) | (b)")),
    ("logical_not", Recipe("~(a)")),
    ("masked_fill", Recipe("where(mask, value, x)")),
    ("astype to dtype", Recipe("cast(x, f16)", "with the type that you want")),
    # Making arrays
    ("shape len", Recipe("size(axis)")),
    ("size numel", Recipe("size(axes)")),
    ("arange", Recipe("index(axis)")),
    ("linspace", Recipe("low + (high - low) * index(axis) / (size(axis) - 1)")),
    ("zeros zeros_like empty empty_like", Recipe("full(0.0, over=axes)")),
    ("ones ones_like", Recipe("full(1.0, over=axes)")),
    ("broadcast_to tile repeat", Recipe("full(x, over=axes)", "which repeats x along the axes that it lacks")),
    ("eye identity", Recipe("cast(index(rows) == index(cols), f32)")),
    ("tril", Recipe("where(index(cols) <= index(rows), x, 0)")),
    ("triu", Recipe("where(index(cols) >= index(rows), x, 0)")),
    ("rand random uniform", Recipe("uniform(seed, over=axes)")),
    ("randn normal standard_normal", Recipe("normal(seed, over=axes)")),
    # Moving elements
    ("flatten ravel", Recipe("merge(x, (rows, cols), flat)", "after declaring 'axis flat = rows * cols'")),
    ("take take_along_axis gather", Recipe("Gather(x, i, over=axis)")),
    ("flip", Recipe("Gather(x, size(axis) - 1 - index(axis), over=axis)")),
    ("roll", Recipe("Gather(x, (index(axis) - shift) % size(axis), over=axis)")),
    ("diag diagonal", Recipe("Gather(x, index(rows), over=cols)")),
    (
        "concatenate concat cat hstack vstack",
        Recipe(
            "Gather(x, index(both), over=axis) + Gather(y, index(both) - size(axis), over=axis)",
            "where both is declared as long as the two together",
        ),
    ),
    ("stack", Recipe("where(index(pair) == 0, x, y)", "after declaring 'axis pair = 2'")),
    ("put scatter", Recipe("Scatter(replace, x, i, updates, over=axis)")),
    ("at scatter_add index_add", Recipe("Scatter(add, x, i, updates, over=axis)", "or replace in the place of add")),
    ("bincount", Recipe("Scatter(add, full(0, over=axis), i, 1, over=axis)")),
)

TYPES = table(
    ("float float32 float64 f64 double", DType.F32),
    ("int int32 int64 i64 long", DType.I32),
    ("bfloat16", DType.BF16),
    ("float16 half", DType.F16),
    ("bool bool_", DType.BOOL),
    ("float8_e4m3fn f8e4m3fn e4m3", DType.F8E4M3),
    ("float8_e5m2 e5m2", DType.F8E5M2),
    ("float8_e8m0fnu e8m0", DType.F8E8M0),
    ("float4_e2m1fn e2m1 fp4", DType.F4E2M1),
    ("int8", DType.I8),
    ("uint8", DType.U8),
    ("int4", DType.I4),
    ("uint4", DType.U4),
)

_MODULES = "numpy jax torch math scipy typing __future__"
_NAMES = {name: str(recipe) for name, recipe in RECIPES.items()} | table(
    *((name, f"write {dtype}, as in cast(x, {dtype})") for name, dtype in TYPES.items()),
    (f"np jnp F nn {_MODULES}", NO_MODULES),
    ("T mT transpose permute swapaxes moveaxis", f"{BY_NAME}; rename(x, a, b) gives an axis another name"),
    ("expand_dims unsqueeze newaxis", NO_NEW_AXIS),
    ("squeeze", "a reduction leaves no axis behind, so leave it out; Gather(x, 0, over=axis) drops one of size 1"),
    ("reshape view", "declare the new axes, and write split(x, a, (b, c)) or merge(x, (b, c), a)"),
    ("copy clone contiguous item", "a value never changes, so leave it out"),
    ("array asarray tensor load loadtxt", "arrays come in as parameters of the entry"),
    ("ndarray Array Tensor", "write the type of the elements and the axes, as in f32[rows, cols]"),
    ("range enumerate", FOR_LOOP),
    (
        "sort sorted argsort median topk top_k unique",
        "values, positions = TopK(x, over=axis, into=axis) sorts, downwards",
    ),
    ("nonzero argwhere", "shapes are fixed, so keep the mask, and write where(mask, x, 0)"),
    ("print", "a program only computes: return the value to see it"),
    ("true", "write True"),
    ("false", "write False"),
)

AXIS_KEYWORDS = ("axis", "axes", "dim", "dims")
_KEYWORDS = table(
    ("keepdims keepdim", BY_NAME),
    ("dtype", "leave it out, and write cast(x, f16) with the type that you want"),
    ("out", "a value never changes, so leave it out, and assign the result to a name"),
)


def for_name(name: str) -> str | None:
    return _NAMES.get(name)


def for_module(name: str) -> str | None:
    return NO_IMPORT if name in _MODULES.split() else None


def for_keyword(keyword: str) -> str | None:
    return _KEYWORDS.get(keyword)


def for_misused(function: str) -> str | None:
    """For `max(x)` and `argmax(x, over=a)`, which mean a reduction."""
    return _NAMES[function] if function in _REDUCTIONS else None
