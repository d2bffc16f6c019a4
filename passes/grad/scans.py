"""The cotangents of a scan's elements. They follow a linear recurrence, which is a scan in the other direction.

forward:   y[t] = f(y[t - 1], x[t])
backward:  g[t] = d_y[t] + (df/dy at t + 1) * g[t + 1];   d_x[t] = (df/dx at t) * g[t]

Nothing is divided, so a product may have zeros in it. Where `f` takes tuples, its slopes are matrices.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from ...ir.expr import Apply, Combiner, Const, Expr, Read, Scan, apply, apply_all, recurrence, side
from ...ir.graph import Definition
from ...ir.types import DType
from ...ir.walk import postorder, replace, rewrite
from ..simplify.identities import simplified
from ..tape import Tape, moved
from .activity import is_flat
from .cotangents import ZERO, Cotangent, added
from .derivatives import operand_cotangents

_ONE = Const(1.0)


def element_cotangents(tape: Tape, scan: Scan, given: Expr, home: Definition) -> dict[int, Cotangent]:
    """By the part of an element. `given` is the cotangent of the part of the result that `home` holds."""
    return _Backward(tape, scan, home).cotangents(given)


class _Backward:
    def __init__(self, tape: Tape, scan: Scan, home: Definition) -> None:
        self._tape, self._scan, self._home = tape, scan, home
        self._step = -1 if scan.is_backward else 1
        ends = Const(0), Const(scan.along.axis.size - 1)
        self._is_first, self._is_last = (apply("eq", scan.along, each) for each in ends[:: self._step])

    def cotangents(self, given: Expr) -> dict[int, Cotangent]:
        scan, own = self._scan, Read(self._home.tensor, self._home.indices)
        if scan.combiner.operation(scan.part) in ("max", "min"):
            return {scan.part: self._among_ties(given, own)}
        slopes = [_slopes(each) for each in scan.combiner.merged]
        count, parts = len(slopes), [scan.part]
        lefts, rights = scan.combiner.parameters[:count], scan.combiner.parameters[count:]
        for part in parts:  # the others that it comes from, through earlier positions
            parts += [other for other in range(count) if lefts[other] in slopes[part] and other not in parts]

        results = [own if each is scan else self._pattern("other", each) for each in scan.parts]
        operands = dict[Expr, Expr](zip(lefts, (self._shifted(each, -1) for each in results), strict=True))
        operands |= zip(rights, scan.elements, strict=True)

        def slope(of: int, by: Expr) -> Expr:
            """At each position but the first."""
            return replace([formula := slopes[of].get(by, ZERO)], operands)[formula]

        gates = [[self._next(slope(of, lefts[by])) for of in parts] for by in parts]
        totals = self._recurrence(gates, [given, *[ZERO] * len(parts[1:])])
        found = {}
        for by in (each for each in range(count) if rights[each].dtype.is_float):
            through = [(slope(of, rights[by]), total) for of, total in zip(parts, totals, strict=True)]
            terms = [
                total if each is _ONE else apply("mul", each, total) for each, total in through if each is not ZERO
            ]
            later, first = apply_all("add", terms or [ZERO]), totals[parts.index(by)] if by in parts else ZERO
            found[by] = Cotangent(first if later is first else apply("where", self._is_first, first, later))
        return {part: each for part, each in found.items() if each.value is not ZERO}

    def _among_ties(self, given: Expr, extreme: Expr) -> Cotangent:
        """All the elements so far that equal the extreme share its cotangent."""
        scan, element = self._scan, self._scan.elements[self._scan.part]
        is_tied = apply("or", apply("eq", element, extreme), apply("ne", element, element))
        stays = apply("to_f32", apply("eq", extreme, self._shifted(extreme, -1)))
        stays = self._pattern("stays", apply("where", self._is_first, ZERO, stays))
        ties = self._pattern("ties", recurrence(stays, apply("to_f32", is_tied), scan.along, scan.is_backward))
        (total,) = self._recurrence([[self._next(stays)]], [apply("div", given, apply("max", ties, _ONE))])
        return Cotangent(total).only(is_tied)

    def _recurrence(self, gates: Sequence[Sequence[Expr]], addends: Sequence[Expr]) -> list[Expr]:
        """g = gates @ g + addends, against the scan's direction."""
        along, is_backward, count = self._scan.along, not self._scan.is_backward, len(addends)
        if count == 1:
            return [self._pattern("cotangent", recurrence(gates[0][0], addends[0], along, is_backward))]
        whole = Scan(_matrix_combiner(count), (*itertools.chain(*gates), *addends, along), 0, is_backward)
        return [self._pattern("cotangent", each) for each in whole.parts[-count:]]

    def _next(self, gate: Expr) -> Expr:
        if isinstance(gate, Const):
            return gate
        return self._pattern("gate", apply("where", self._is_last, ZERO, self._shifted(gate, 1)))

    def _shifted(self, value: Expr, steps: int) -> Expr:
        """Undefined past the ends."""
        along = self._scan.along
        return moved(value, [along], [apply("add", along, Const(steps * self._step))])

    def _pattern(self, name: str, body: Expr) -> Expr:
        home = self._home
        return self._tape.pattern(f"{home.tensor.name}_{name}", body.dtype, body, home.indices, home.span)


def _slopes(root: Expr) -> Mapping[Expr, Expr]:
    """Of one part of a combiner, by each of its parameters."""
    parts, found = defaultdict[Expr, list[Cotangent]](list, {root: [Cotangent(_ONE)]}), dict[Expr, Expr]()
    for node in reversed(list(postorder([root], skip=is_flat))):
        if isinstance(node, Apply):
            for arg, part in operand_cotangents(node, node, added(parts[node]), may_overflow=True):
                parts[arg].append(part)
        elif not isinstance(node, Const):
            found[node] = rewrite([slope := added(parts[node]).zeroed], simplified)[slope]
    return found


def _matrix_combiner(count: int) -> Combiner:
    """Composes the maps g -> matrix @ g + vector. A tuple has the matrix, row by row, and then the vector."""

    def entry(which: int, row: int, column: int) -> Expr:
        return side(which, row * count + column if column < count else count * count + row, DType.F32)

    def composed(row: int, column: int) -> Expr:
        terms = [apply("mul", entry(1, row, each), entry(0, each, column)) for each in range(count)]
        return apply_all("add", [*terms, entry(1, row, column)] if column == count else terms)

    places = [*itertools.product(range(count), repeat=2), *((row, count) for row in range(count))]
    identity = tuple(Const(float(row == column)) for row, column in places)
    return Combiner(f"recurrence_of_{count}", identity, tuple(composed(*each) for each in places))
