"""Applies the scales of quantised operands to partial sums, so that the product itself can stay narrow.

before:  y[m, n] = dot(a[m, b, k] * sa[m, b], w[n, b, k] * sw[n, b] over b, k)
after:   partial[m, n, b] = dot(a[m, b, k], w[n, b, k] over k)
         y[m, n] = reduce add(partial[m, n, b] * sa[m, b] * sw[n, b] over b)
Legal since no scale varies with `k`. A scale at `k // 128` first cuts `k` into such blocks.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...ir.decisions import Decision, times_as_long
from ...ir.expr import Apply, Const, Dot, Expr, Index, Read, apply, is_one_of, positions_in, reduce
from ...ir.graph import Definition
from ...ir.program import Step, is_plain_nest
from ...ir.target import Target
from ...ir.types import LARGEST_SIZE, DType
from ...ir.walk import postorder, replace
from ..cost import MODEL_ERROR
from ..tape import Tape, moved
from ..tile.quantised import can_be_eight_bit
from ..tile.split_products import operand_pairs
from .chunks import Chunks
from .formulas import Factors, Patterns, with_first_body

_LONGEST_EXACT_SUM = LARGEST_SIZE // 128**2  # of products of i8


class _Scaled(NamedTuple):
    partial: Dot
    scales: list[Expr]
    blocks: tuple[Index, ...]


def with_scales_outside(steps: Sequence[Step], tape: Tape, target: Target, tiles: Mapping[str, int]) -> list[Decision]:
    """Adds the steps to the tape. A sum along an axis that has a tile keeps that axis whole."""
    patterns, decisions = Patterns(steps), []
    for step in steps:
        home = step.definitions[0] if is_plain_nest(step) and target.limits else None
        if home and isinstance(dot := home.body, Dot) and dot.is_matrix:
            found = _scaled(dot, patterns, trial := Tape(tape.names, [*tape.axes]), target, tiles)
            if found and (gain := _gain(dot, found, target)):
                tape.axes[:] = trial.axes
                step = with_first_body(step, _summed(home, found, tape))
                choice = f"the scales of '{home.tensor.name}' go on sums of {positions_in(found.partial.over)} terms"
                decisions.append(Decision(choice, f"on the operands, it would take {gain}", home.span))
        tape.steps.append(step)
    return decisions


def _scaled(dot: Dot, patterns: Patterns, tape: Tape, target: Target, tiles: Mapping[str, int]) -> _Scaled | None:
    operands, scales = list[Expr](), list[Expr]()
    for arg in dot.args:
        formula = patterns.written_out(arg, lambda read, own: not (own.reduces or read.tensor.dtype.is_quantised))
        factors = Factors.of(formula)
        values = next((each for each in factors.values if _quantised(each) and {*arg.free} == {*each.free}), None)
        if values is None or not (read := _quantised(values)):
            return None
        factors.values.remove(values)
        operands.append(read)
        scales += [factors.times()] if factors.values or factors.masks else []
    if not scales:
        return None
    inner = tuple(index for index in dot.over if all(index not in each.free for each in scales))
    blocks = tuple(index for index in dot.over if index not in inner)
    if not inner and (length := _block_length(blocks[-1], scales)) and blocks[-1].axis.name not in tiles:
        chunks, block = Chunks.of(blocks[-1], length, tape), apply("floordiv", blocks[-1], Const(length))
        operands = [moved(each, blocks[-1:], [chunks.position()]) for each in operands]
        scales = [replace([each], {block: chunks.number})[each] for each in scales]
        inner, blocks = (chunks.within,), (*blocks[:-1], chunks.number)
    if not inner:
        return None
    are_integers = not any(each.dtype.is_float for each in operands) and positions_in(inner) <= _LONGEST_EXACT_SUM
    if are_integers and can_be_eight_bit(partial := Dot(DType.I32, inner, tuple(operands)), target):
        return _Scaled(partial, scales, blocks)
    floats = tuple(each if each.dtype.is_float else apply("to_f32", each) for each in operands)
    return _Scaled(Dot(DType.BF16, inner, floats), scales, blocks)


def _quantised(factor: Expr) -> Read | None:
    read = factor.args[0] if is_one_of(factor, "to_f32") else factor
    return read if isinstance(read, Read) and read.tensor.dtype.is_quantised else None


def _block_length(index: Index, scales: list[Expr]) -> int | None:
    """If `index // length` is all that the scales make of the index, and its blocks are whole."""
    match [node for node in postorder(scales) if index in node.args]:
        case [Apply("floordiv", (_, Const(int(length))))] if length > 0 == index.axis.size % length:
            return length
    return None


def _gain(dot: Dot, scaled: _Scaled, target: Target) -> str | None:
    """By the engines' rates. Each scale takes an operation for each partial sum, and so does adding that."""
    multiplying = 2 * positions_in(dot.over) / target.matrix_flops_per_second
    before = multiplying * (len(operand_pairs(dot)) if dot.precision is DType.F32 else 1)
    after = multiplying / (target.speed_up(scaled.partial) if can_be_eight_bit(scaled.partial, target) else 1)
    after += positions_in(scaled.blocks) * (len(scaled.scales) + 1) / target.vector_flops_per_second
    return times_as_long(before, after) if MODEL_ERROR * after < before else None


def _summed(home: Definition, scaled: _Scaled, tape: Tape) -> Expr:
    name, order = home.tensor.name, (*home.indices, *scaled.blocks)
    terms = tape.pattern(f"{name}_partial", scaled.partial.dtype, scaled.partial, order, home.span)
    terms = terms if terms.dtype.is_float else apply("to_f32", terms)
    for scale in scaled.scales:
        kept = tape.pattern(f"{name}_scale", DType.F32, scale, order, home.span)
        terms = Factors(Factors.of(scale).masks).times(terms, kept)  # a masked block may hold NaN
    if not scaled.blocks:
        return terms
    return reduce("add", scaled.blocks, tape.pattern(f"{name}_scaled", DType.F32, terms, order, home.span))
