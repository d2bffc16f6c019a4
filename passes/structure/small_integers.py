"""Multiplies small integers as floats, where the matrix engine does not take them as they are.

before:  y[m, n] = dot i32(a[m, k], w[n, k] over k)                          of u8 and i4, say
after:   partial[m, n, c] = dot bf16(a[m, c, j], w[n, c, j] over j)
         y[m, n] = reduce add(to_i32(partial[m, n, c]) over c)
It is exact: bf16 has every integer up to 256, and a chunk is so short that its sum stays among those that f32 has.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ...ir.analysis.positions import MONOTONIC
from ...ir.decisions import Decision, times_as_long
from ...ir.expr import Apply, Const, Dot, Expr, Read, apply, positions_in, reduce
from ...ir.graph import Definition
from ...ir.program import Step, is_plain_nest
from ...ir.target import Role, Target
from ...ir.types import DType
from ...ir.walk import postorder
from ..cost import MODEL_ERROR
from ..tape import Tape
from ..tile.quantised import can_be_eight_bit
from .chunks import Chunks
from .formulas import Patterns, with_first_body

_LARGEST_OPERAND, _LARGEST_SUM = 2**8, 2**24
_ANY = -(2**31), 2**31 - 1


def with_integers_as_floats(
    steps: Sequence[Step], tape: Tape, target: Target, tiles: Mapping[str, int]
) -> list[Decision]:
    """Adds the steps to the tape. A sum along an axis that has a tile is not cut into chunks."""
    patterns, decisions = Patterns(steps), []
    for step in steps:
        home = step.definitions[0] if is_plain_nest(step) and target.limits else None
        if home and isinstance(dot := home.body, Dot) and (terms := _exact_terms(dot, patterns, target)):
            before = 2 * terms / target.vector_flops_per_second
            after = 2 * terms / target.matrix_flops_per_second + 2 / target.vector_flops_per_second
            is_free = terms >= dot.over[-1].axis.size or dot.over[-1].axis.name not in tiles
            if is_free and MODEL_ERROR * after < before:
                step = with_first_body(step, _summed(home, dot, terms, tape, target))
                choice = f"the integers of '{home.tensor.name}' are multiplied as bf16, exactly"
                reason = f"without the matrix engine, it would take {times_as_long(before, after)}"
                decisions.append(Decision(choice, reason, home.span))
        tape.steps.append(step)
    return decisions


def _exact_terms(dot: Dot, patterns: Patterns, target: Target) -> int:
    """How many of its terms a sum in floats can have; 0 if it is no product of small integers that needs them."""
    if not (dot.precision is DType.I32 and dot.is_matrix):
        return 0
    formulas = (patterns.written_out(each, lambda _, own: not own.reduces) for each in dot.args)
    one, other = (max(1, *map(abs, _bounds(each))) for each in formulas)
    is_wanted = max(one, other) <= _LARGEST_OPERAND and not can_be_eight_bit(dot, target)
    return min(_LARGEST_SUM // (one * other), positions_in(dot.over)) if is_wanted else 0


def _bounds(root: Expr) -> tuple[int, int]:
    found: dict[Expr, tuple[int, int]] = {}
    for node in postorder([root]):
        match node:
            case Const(int(value)):
                ends = [value]
            case Read(tensor) if tensor.dtype.is_quantised and not tensor.dtype.is_float:
                ends = [int(tensor.dtype.limits.min), int(tensor.dtype.limits.max)]
            case Apply("to_i32", (flag,)) if flag.dtype is DType.BOOL:
                ends = [0, 1]
            case Apply("and", (_, Const(int(mask)))) if mask >= 0:
                ends = [0, mask]
            case Apply("shr", (word, Const(int(count)))) if count >= 0:
                ends = [end >> count for end in found[word]]
            case Apply("where", (_, one, other)):
                ends = [*found[one], *found[other]]
            case Apply(op, (left, right)) if op in MONOTONIC and (op != "floordiv" or found[right][0] > 0):
                ends = [MONOTONIC[op](one, other) for one in found[left] for other in found[right]]
            case _:
                ends = [*_ANY]
        found[node] = (min(ends), max(ends)) if _ANY[0] <= min(ends) and max(ends) <= _ANY[1] else _ANY
    return found[root]


def _summed(home: Definition, dot: Dot, terms: int, tape: Tape, target: Target) -> Expr:
    operands, inner, outer = list(dot.args), dot.over, dot.over[:0]
    if terms < positions_in(inner):
        outer, inner = inner[:-1], inner[-1:]
    if terms < (size := inner[-1].axis.size):
        lengths = range(terms - terms % (step := target.rule(Role.DEPTH).multiple), 0, -step)
        chunks = Chunks.of(inner[-1], min(lengths, key=lambda each: -(-size // each) * each), tape)
        operands = [chunks.of_value(each, inner[-1], Const(0)) for each in operands]
        outer, inner = (*outer, chunks.number), (chunks.within,)
    name, order = home.tensor.name, (*home.indices, *outer)
    floats = (
        tape.pattern(f"{name}_operand", DType.BF16, apply("to_f32", each), each.free, home.span) for each in operands
    )
    partial = tape.pattern(f"{name}_partial", DType.F32, Dot(DType.BF16, inner, tuple(floats)), order, home.span)
    if not outer:
        return apply("to_i32", partial)
    return reduce("add", outer, tape.pattern(f"{name}_whole", DType.I32, apply("to_i32", partial), order, home.span))
