"""The cotangent of a scatter's result goes back to its base, and through a gather to its updates."""

from __future__ import annotations

import dataclasses

from ...ir.expr import Const, Expr, Index, Read, apply, apply_all, indices_of
from ...ir.graph import Nest
from ...ir.packing import pack
from ...ir.types import DType
from ..tape import moved, whole
from .cotangents import ZERO, Cotangent, cotangent_type
from .sweep import Sweep

_ONE = Const(1.0)


def through_scatter(sweep: Sweep, nest: Nest) -> None:
    (start,), scatter, tape = nest.definitions, nest.scatter, sweep.tape
    assert scatter
    result, usual, span = start.tensor, indices_of(start.tensor.axes), start.span
    base, updates = moved(start.body, start.indices, usual), scatter.value
    given = whole(sweep.stored_total(result, cotangent_type(result.dtype), span))

    def at_update(element: Expr) -> Expr:
        return moved(element, usual, scatter.positions)

    def scattered(role: str, op: str, first: Expr, each: Expr, *, dtype: DType | None = None) -> Read:
        """Another scatter to the same places."""
        tensor = tape.tensor(f"{result.name}_{role}", dtype or first.dtype, result.axes)
        each = tape.pattern(f"{tensor.name}_updates", each.dtype, each, scatter.indices, span)
        return whole(tape.store(tensor, first, span, dataclasses.replace(scatter, op=op, value=each)))

    to_base, to_updates = Cotangent(given), Cotangent(at_update(given))
    if scatter.op == "replace" and nest.scatters_a_slice:
        to_base = Cotangent(scattered("kept", "replace", given, ZERO, dtype=given.tensor.dtype))
    elif scatter.op == "replace":
        turn = pack([index for index in scatter.indices if index not in scatter.positions])
        last = scattered("last", "max", Const(-1), turn)
        to_base, to_updates = (
            to_base.only(apply("lt", last, Const(0))),
            to_updates.only(apply("eq", at_update(last), turn)),
        )
    elif scatter.op == "mul":
        zeros = scattered("zeros", "add", *(apply("to_i32", apply("eq", each, ZERO)) for each in (base, updates)))
        product = scattered("others", "mul", _or_one(base), _or_one(updates))
        to_base = _to_a_factor(base, given, zeros, product)
        to_updates = _to_a_factor(updates, *map(at_update, (given, zeros, product)))
    elif scatter.op != "add":
        # A narrow result is rounded, and might then equal none of its updates.
        best = scattered("best", scatter.op, base, updates) if result.dtype.is_narrow else whole(result)
        base_wins, update_wins = apply("eq", base, best), apply("eq", updates, at_update(best))
        ties = scattered("ties", "add", *(apply("to_i32", each) for each in (base_wins, update_wins)))
        share = apply("div", given, apply("to_f32", ties))
        to_base, to_updates = Cotangent(share, base_wins), Cotangent(at_update(share), update_wins)

    sweep.through_expression(base, to_base, usual, span)
    sweep.through_expression(updates, to_updates.only(_lands(scatter.positions, result.shape)), scatter.indices, span)


def _to_a_factor(factor: Expr, given: Expr, zeros: Expr, product: Expr) -> Cotangent:
    """It gets the product of the other factors, which is 0 if any of those is. `product` leaves all the zeros out."""
    is_alone = apply("eq", zeros, apply("to_i32", apply("eq", factor, ZERO)))
    return Cotangent(apply("mul", given, apply("div", product, _or_one(factor))), is_alone)


def _or_one(factor: Expr) -> Expr:
    return apply("where", apply("eq", factor, ZERO), _ONE, factor)


def _lands(positions: tuple[Expr, ...], shape: tuple[int, ...]) -> Expr:
    pairs = zip(positions, shape, strict=True)
    open_ = [(each, size) for each, size in pairs if not (isinstance(each, Index) and each.axis.size <= size)]
    tests = (apply("and", apply("ge", each, Const(0)), apply("lt", each, Const(size))) for each, size in open_)
    return apply_all("and", [Const(True), *tests])
