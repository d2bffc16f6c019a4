"""How many of a GPU's instructions the arithmetic of a stage takes, and how many of its values are held at once."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence

from ...ir.analysis.bit_fields import bit_field
from ...ir.analysis.positions import range_of
from ...ir.analysis.precision import is_logistic
from ...ir.analysis.streaming import passes_over_tile
from ...ir.expr import Apply, Combiner, Const, Dot, Expr, is_one_of
from ...ir.ops import COMPARISONS, DECODINGS
from ...ir.schedule import Statement
from ...ir.types import DType
from ...ir.walk import postorder, replace

# The unit for special functions has an eighth of the lanes, but works beside the others. Anything else takes one.
_INSTRUCTIONS: dict[str, float] = {
    **dict.fromkeys(("neg", "abs", "round_f32", "edge"), 0),
    "mul": 0.5,  # it often joins an addition
    **dict.fromkeys((*COMPARISONS, "max", "min", "where", "round_bf16", "round_f16"), 2),  # on half as many lanes
    **dict.fromkeys(("finite", "exp", "exp2", "rsqrt", "sqrt", "floor", "to_i32", "to_f32", "unit", "binade"), 4),
    **dict.fromkeys(("rough_tanh", "ordinal", "round", *DECODINGS), 4),
    "round_f8e8m0": 8,
    "mix": 10,
    "div": 12,
    **dict.fromkeys(("tanh", "floordiv", "mod"), 16),
    **dict.fromkeys(("log", "log2", "round_f8e4m3", "round_f8e5m2", "round_f4e2m1"), 20),
    **dict.fromkeys(("sin", "cos"), 24),
    **dict.fromkeys(("erf", "log1p"), 30),
    "pow": 60,
}
_IF_ROUGH = {"erf": 20, "tanh": _INSTRUCTIONS["rough_tanh"]}
_BESIDE_ITS_SINE = 8  # a cosine
_HIDDEN_DIVISION = 5  # whose last bits narrow results hide
_BY_A_RECIPROCAL = {True: 1, False: 8}  # a division, by whether they do
_WITH_A_POSITION = 4  # to take an element into an argmax


def instructions(nodes: Collection[Expr], is_narrow: bool, is_rough: bool) -> dict[Expr, float]:
    """For each element of each node. Reductions are counted apart, by `merging`."""
    counts: dict[Expr, float] = {}
    for node in nodes:
        match node:
            case Apply("div", (_, Const(float(divisor)))) if abs(math.frexp(divisor)[0]) == 0.5:
                counts[node] = _INSTRUCTIONS["mul"]
            case Apply("div", (_, divisor)) if len(divisor.free) < len(node.free):
                counts[node] = _BY_A_RECIPROCAL[is_narrow]
            case Apply("div") if is_narrow or is_logistic(node):
                counts[node] = _HIDDEN_DIVISION
            case Apply("add", (_, Dot())) | Apply("strict", (Dot(),)):
                pass  # the matrix engine adds into its accumulator, and has only one way to do so
            case Apply("mul", (_, Const())) if node.dtype is DType.F32:
                pass  # it joins an addition, or the scaling of an exponent
            case Apply("floordiv" | "mod", (_, Const(int()))):
                counts[node] = addressing(node)
            case Apply("to_f32", (whole,)) if bit_field(whole):
                pass
            case Apply("shr" | "shl", (_, count)) if range_of(count):  # a thread's elements have only a few counts
                counts |= dict.fromkeys(counts.keys() & postorder([count]), 0) | {node: 1}
            case Apply("cos", angle) if Apply("sin", angle) in nodes:
                counts[node] = _BESIDE_ITS_SINE
            case Apply(op) if is_rough and op in _IF_ROUGH:
                counts[node] = _IF_ROUGH[op]
            case Apply(op):
                counts[node] = _INSTRUCTIONS.get(op, 1)
    return counts


def unmasked_nodes(values: Iterable[Expr]) -> list[Expr]:
    """Their nodes without the masks, since most tiles that run need none."""
    values = list(values)
    edges = (node for node in postorder(values) if is_one_of(node, "edge"))
    unmasked = replace(values, dict.fromkeys(edges, Const(True)))
    return list(postorder(unmasked[each] for each in values))


def merging(combiner: Combiner, is_narrow: bool) -> float:
    """For one step of a reduction."""
    if combiner.is_predefined:
        return _INSTRUCTIONS.get(combiner.name, 1) if combiner.is_builtin else _WITH_A_POSITION
    counts = instructions([*postorder(combiner.merged)], is_narrow, is_rough=False)
    return sum(counts.values()) / len(combiner.merged)  # each part has a node


def addressing(node: Expr) -> float:
    """For one step of the arithmetic on positions. A constant divides by a shift, or by a multiplication."""
    match node:
        case Apply("floordiv" | "mod", (_, Const(int(divisor)))):
            return 4 if divisor & (divisor - 1) else 1
    return _INSTRUCTIONS.get(node.op, 1) if isinstance(node, Apply) else 1


def has_subroutine(value: Expr) -> bool:
    """Whether it needs a function that the hardware has no instruction for."""
    return any(
        isinstance(node, Apply) and node.dtype.is_float and _INSTRUCTIONS.get(node.op, 1) >= _INSTRUCTIONS["tanh"]
        for node in postorder([value])
    )


def opaque_among(nodes: Iterable[Expr]) -> set[Expr]:
    """Those that come of lines of PTX, in which the compiler does not see that neighbours have the same operands."""
    found = set[Expr]()
    for node in nodes:
        if not found.isdisjoint(node.args) or is_one_of(node, "sin", "cos", "div"):
            found.add(node)
    return found


def narrowing(dtype: DType) -> float:
    """For an element that goes into a buffer of this type."""
    return _INSTRUCTIONS.get(f"round_{dtype}", 0) if dtype.is_quantised else 0.5 * dtype.is_narrow


def held_values(statements: Sequence[Statement]) -> list[list[Expr]]:
    """For each reduction that a stage waits for, the values that it computes before and needs again afterwards."""
    passes = passes_over_tile(statements)
    last_read: dict[Expr, int] = {}
    for node, (number, _) in passes.items():
        last_read |= {arg: max(last_read.get(arg, 0), number) for arg in node.args}
    waits = range(max(last_read.values(), default=0))
    return [[node for node, last in last_read.items() if passes[node].number <= wait < last] for wait in waits]
