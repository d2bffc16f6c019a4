"""Numbers the positions of several short axes with one index, so that a tile's one long side can run along them all.

before:  out[b, d] = sum(table[ids[b, i], d] over i)                     a tile is a row of d, however short
after:   out_flat[n] = sum(table[ids[n // 48, i], n % 48] over i)        `out` is a view of `out_flat`

Each thread then works out addresses of its own, which costs instructions but suits any shape and any index map.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from ...ir.expr import Const, Dot, Expr, Index, Read, Reduce, apply, positions_in
from ...ir.packing import pack
from ...ir.types import Tensor
from ...ir.walk import rebuild_reduction, with_args
from .views import Views


@dataclass(frozen=True)
class Flattening:
    parts: tuple[Index, ...]
    flat: Index
    views: Views
    reread: Collection[Tensor]  # these keep their shapes, so that the model sees that the reads share the cache

    def node(self, old: Expr, args: list[Expr]) -> Expr:
        """What a node becomes, given its new operands."""
        if old in self.parts:
            return self._digit(self.parts.index(old), 1)
        if old is pack(self.parts):
            return self.flat
        if isinstance(old, Read) and old.tensor not in self.reread:
            return self._read(old, args)
        if isinstance(old, Reduce | Dot) and set(old.over) == set(self.parts):
            return rebuild_reduction(old, (self.flat,), args)
        return with_args(old, args)

    def _read(self, read: Read, args: list[Expr]) -> Read:
        """Axes that the parts run over whole, side by side and in order, are one axis of a view."""
        axes, positions = [], []
        for places in self._groups(read):
            merged = places[1:] and self.views.merged_axis(tuple(read.tensor.axes[each] for each in places))
            axes += [merged] if merged else [read.tensor.axes[each] for each in places]
            first = self.parts.index(read.args[places[0]]) if merged else 0
            positions += [self._digit(first, len(places))] if merged else [args[each] for each in places]
        is_same = len(axes) == len(args)
        return Read(read.tensor if is_same else self.views.view(read.tensor, tuple(axes), "flat"), tuple(positions))

    def _groups(self, read: Read) -> Iterator[list[int]]:
        def shift(place: int) -> object:
            position = read.args[place]
            is_whole = position in self.parts and positions_in(position.free) == read.tensor.shape[place]
            return self.parts.index(position) - place if is_whole else object()

        return (list(group) for _, group in itertools.groupby(range(len(read.args)), key=shift))

    def _digit(self, first: int, count: int) -> Expr:
        """The row-major position along some neighbouring parts."""
        sizes = [each.axis.size for each in self.parts]
        size, stride = math.prod(sizes[first : first + count]), math.prod(sizes[first + count :])
        digit = apply("floordiv", self.flat, Const(stride)) if stride > 1 else self.flat
        is_outermost = size * stride == self.flat.axis.size
        return Const(0) if size == 1 else digit if is_outermost else apply("mod", digit, Const(size))
