"""Sorts the reductions that need a loop into as few sweeps as the algebra allows."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from ...ir.expr import Dot, Expr, Index, Read, Reduce, Reduction
from ...ir.walk import postorder, rebuild_reduction, unused_indices
from ..algebra.expansion import join
from ..algebra.fold import Fold
from .inlining import Formulas


@dataclass
class Sweep:
    fold: Fold
    reads: set[Read] = field(default_factory=set)  # the operands that change from one tile to the next


@dataclass(frozen=True)
class SecondSweep:
    """`reduction` could not join the sweep of `moving`, because of `obstacle`."""

    reduction: Reduction
    moving: Expr
    obstacle: Expr


class Planner:
    def __init__(
        self,
        formulas: Formulas,
        is_cut: Callable[[Index], bool],
        name_for: Callable[[Expr, str], str],
        is_long: Callable[[tuple[Index, ...]], bool] = lambda _: False,
    ) -> None:
        self._is_long = is_long
        self._formulas = formulas
        self._is_cut = is_cut
        self._name_for = name_for
        self.second_sweeps: list[SecondSweep] = []

    def plan(self, roots: Iterable[Expr], looped: Collection[Index], is_done: Callable[[Expr], bool]) -> list[Fold]:
        """The folds, in order, for all that `roots` need and that can run inside loops over just `looped`."""
        sweeps: list[Sweep] = []
        places: dict[Expr, int] = {}
        for reduction in self._ready(roots, looped, is_done):
            needed = [node for node in postorder(reduction.args, skip=is_done) if node in places]
            earliest = max((places[node] for node in needed), default=0)
            for place in range(earliest, len(sweeps)):
                if self._join(sweeps[place], reduction, [node for node in needed if places[node] == place]):
                    break
            else:
                place = len(sweeps)
                over = unused_indices(filter(self._is_cut, reduction.over), taken=looped)
                sweeps.append(Sweep(Fold(over, self._name_for, self._is_long(over))))
                self._join(sweeps[place], reduction, [])
            places[reduction] = place
        return [sweep.fold for sweep in sweeps]

    def _join(self, sweep: Sweep, reduction: Reduction, moving: list[Expr]) -> bool:
        """A reduction joins a sweep of the same length that reads some of its data, whatever the axes are called.

        It also joins one over the same axes, if it needs that sweep or has the shape of something in it.
        """
        over = sweep.fold.over
        own = list(filter(self._is_cut, reduction.over))
        has_same_axes = sorted(index.axis.name for index in own) == sorted(index.axis.name for index in over)
        if has_same_axes:  # an axis may come twice
            own = [own.pop([index.axis.name for index in own].index(each.axis.name)) for each in over]
        if [index.axis.size for index in own] != [index.axis.size for index in over]:
            return False
        mapping = dict(zip(own, over, strict=True))
        whole = [index for index in reduction.over if index not in mapping]
        args = [self._formulas.substitute(arg, mapping) for arg in reduction.args]
        varying = postorder(args, skip=lambda node: set(over).isdisjoint(node.free))
        reads = {node for node in varying if isinstance(node, Read)}
        is_alike = has_same_axes and (
            moving or any(set(each.free) == set(reduction.free) for each in sweep.fold.finish)
        )
        if sweep.fold.finish and sweep.reads.isdisjoint(reads) and not is_alike:
            return False
        obstacle = join(sweep.fold, reduction, rebuild_reduction(reduction, (*over, *whole), args))
        if obstacle is not None:
            self.second_sweeps.append(SecondSweep(reduction, (moving or list(sweep.fold.finish))[-1], obstacle))
            return False
        sweep.reads |= reads
        return True

    def _ready(
        self, roots: Iterable[Expr], looped: Collection[Index], is_done: Callable[[Expr], bool]
    ) -> list[Reduction]:
        """The reductions over a cut axis that vary with no loop but those in `looped`, operands first."""
        roots = list(roots)
        ready: set[Expr] = set()
        # Under a reduction, an index that it binds is not the loop that happens to have the same name.
        pending: list[tuple[Expr, frozenset[Index]]] = [(root, frozenset()) for root in roots]
        seen = set(pending)
        while pending:
            node, bound = pending.pop()
            if not bound and is_done(node):
                continue
            if isinstance(node, Reduce | Dot):
                is_closed = not bound and all(index in looped for index in filter(self._is_cut, node.free))
                if is_closed and any(map(self._is_cut, node.over)):
                    ready.add(node)
                bound = bound.union(filter(self._is_cut, node.over))
            unseen = {(arg, bound.intersection(arg.free)) for arg in node.args} - seen
            seen |= unseen
            pending += unseen
        return [node for node in postorder(roots) if isinstance(node, Reduce | Dot) and node in ready]
