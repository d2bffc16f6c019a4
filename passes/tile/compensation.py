"""Keeps a sum over many tiles as accurate as one over a single tile, by Kahan's compensation.

before:  next total = total + tile
after:   term = tile + residue;  next total = total + term;  next residue = term - (next total - total)

Each addition to a running total rounds, and with like terms all round the same way. The residue holds what was lost.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from ...ir.analysis.summation import most_plain_terms
from ...ir.expr import Const, Dot, Expr, Index, Reduction, apply, apply_all, combiner_of, positions_in
from ...ir.types import Axis, DType
from ...ir.walk import postorder
from ..cost.kernel_time import Tiles
from .inlining import Formulas

_FEW_TERMS = 64  # one after another, they round little more than in a tree


@dataclass(frozen=True)
class Lengths:
    """The sweeps, by their axes, that have too many trips to add up plainly."""

    long: frozenset[frozenset[Axis]] = frozenset()  # for any sum
    deep: frozenset[frozenset[Axis]] = frozenset()  # for one of the vector engine, where compensation costs little

    @staticmethod
    def of(formulas: Formulas, tiles: Tiles) -> Lengths:
        long, deep = set(), set()
        for node in filter(_is_float_sum, formulas.reductions):
            is_narrow = all(each.tensor.dtype.is_narrow for each in formulas.results) or any(
                isinstance(each, Dot) and each.precision.is_narrow for each in postorder([node])
            )
            cut = [index for index in node.over if tiles[index.axis] < index.axis.size]
            trips = math.prod(-(-index.axis.size // tiles[index.axis]) for index in cut)
            if trips > most_plain_terms(is_narrow):
                long.add(_axes(cut))
            elif not (is_narrow or isinstance(node, Dot)) and trips > _most_trips(positions_in(node.over)):
                deep.add(_axes(cut))
        return Lengths(frozenset(long), frozenset(deep))

    def is_long(self, over: Iterable[Index]) -> bool:
        return _axes(over) in self.long

    def compensates(self, takes: Reduction, over: Iterable[Index]) -> bool:
        axes = _axes(over)
        return _is_float_sum(takes) and (axes in self.long or (axes in self.deep and not isinstance(takes, Dot)))


def compensated(total: Expr, residue: Expr, terms: Iterable[Expr]) -> tuple[Expr, Expr]:
    """The next total and residue. An infinite total has none."""
    term = apply_all("add", [*terms, residue])
    new = apply("add", total, term)
    lost = apply("sub", term, apply("sub", new, total))
    return new, apply("where", apply("lt", apply("abs", lost), Const(math.inf)), lost, Const(0.0))


def _most_trips(terms: int) -> float:
    """Beyond them, a tree over the whole axis would round clearly less."""
    return terms if terms <= _FEW_TERMS else math.log2(terms)


def _is_float_sum(node: Reduction) -> bool:
    return node.dtype is DType.F32 and combiner_of(node).name == "add"


def _axes(indices: Iterable[Index]) -> frozenset[Axis]:
    return frozenset(index.axis for index in indices)
