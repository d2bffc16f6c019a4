"""Other shapes for a nest's operands, under which its loads are plain slices with long contiguous rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from ...ir.analysis.positions import range_of
from ...ir.errors import Span
from ...ir.expr import Apply, Const, Dot, Expr, Index, Read, Reduce, positions_in
from ...ir.packing import packed_indices
from ...ir.program import View
from ...ir.types import Axis, Names, Tensor
from ...ir.walk import postorder, reads_in, rebuild_reduction, replace
from ..simplify.reshaping import Parts, sliced

MergedAxis = Callable[[Parts], Axis | None]  # the one axis that stands for several, if they may be merged


class Views:
    def __init__(self, names: Names, merged_axis: MergedAxis, span: Span | None, most_whole: float) -> None:
        self._most_whole = most_whole  # a plain reduction of up to so many elements may stay in its tile, and its shape
        self._names = names
        self.merged_axis = merged_axis
        self._span = span
        self._views: dict[tuple[Tensor, Parts], Tensor] = {}
        self._sources: dict[Tensor, Tensor] = {}

    def used_by(self, roots: Iterable[Expr]) -> list[View]:
        tensors = dict.fromkeys(read.tensor for read in reads_in(roots))
        return [View(each, self._sources[each], self._span) for each in tensors if each in self._sources]

    def split(self, node: Expr) -> Expr:
        """x[s, h * 64 + d] = x_split[s, h, d]"""
        if not isinstance(node, Read) or (found := sliced(node := self._by_blocks(node))) is None:
            return node
        return Read(self.view(node.tensor, found[0], "split"), found[1])

    def _by_blocks(self, read: Read) -> Read:
        """x[s, 2 * 768 + i] = x_blocks[s, 2, i], as where one product has made the queries, the keys and the values."""
        for place, (position, axis) in enumerate(zip(read.args, read.tensor.axes, strict=True)):
            if shifted := self._by_shifted_blocks(read, place):
                return self._by_blocks(shifted)
            start, within = _offset(position)
            parts = packed_indices(within)
            length = positions_in(parts)
            is_block = 1 < length < axis.size and start % length == axis.size % length == 0 and 0 <= start < axis.size
            outer = (Axis(f"{axis.name}_block", axis.size // max(length, 1)),)
            if is_block and not isinstance(position, Index) and (blocks := self.merged_axis(outer)):
                axes = (
                    *read.tensor.axes[:place],
                    blocks,
                    *(each.axis for each in parts),
                    *read.tensor.axes[place + 1 :],
                )
                positions = (*read.args[:place], Const(start // length), *parts, *read.args[place + 1 :])
                return self._by_blocks(Read(self.view(read.tensor, axes, "blocks"), positions))
        return read

    def _by_shifted_blocks(self, read: Read, place: int) -> Read | None:
        """x[(c - 1) * 64 + p] = x_blocks[c - 1, p]"""
        axes = read.tensor.axes
        match read.args[place]:
            case Apply("add", (Apply("mul", (Apply() as block, Const(int(length)))), Index(axis) as within)):
                is_block = 1 < length == axis.size and axes[place].size % length == 0 and within not in block.free
                outer = Axis(f"{axes[place].name}_block", axes[place].size // max(length, 1))
                if is_block and range_of(read.args[place]) and (blocks := self.merged_axis((outer,))):
                    view = self.view(read.tensor, (*axes[:place], blocks, axis, *axes[place + 1 :]), "blocks")
                    return Read(view, (*read.args[:place], block, within, *read.args[place + 1 :]))
        return None

    def merged(self, node: Expr) -> Expr:
        """dot(a[s, h, d], w[m, h, d] over h, d) = dot(a_merged[s, h_d], w_merged[m, h_d] over h_d)"""
        if not isinstance(node, Dot | Reduce) or len(node.over) < 2:
            return node
        if isinstance(node, Reduce) and positions_in(node.over) <= self._most_whole:
            return node
        varying = list(postorder(node.args, skip=lambda each: set(node.over).isdisjoint(each.free)))
        reads = [each for each in varying if isinstance(each, Read)]
        others = [arg for each in (node, *varying) if not isinstance(each, Read) for arg in each.args]
        if any(isinstance(each, Reduce | Dot) for each in varying):
            return self._nested(node)
        if not reads or set(others) & set(node.over):
            return node
        run = tuple(index for index in reads[0].free if index in node.over)
        starts = {read: start for read in reads if (start := _start_of(run, read)) is not None}
        if len(run) < len(node.over) or len(starts) < len(reads):
            return node
        if (axis := self.merged_axis(tuple(index.axis for index in run))) is None:
            return node
        flat = {arg: arg for each in (node, *varying) for arg in each.args if set(node.over).isdisjoint(arg.free)}
        for read, start in starts.items():
            axes, stop = read.tensor.axes, start + len(run)
            tensor = self.view(read.tensor, (*axes[:start], axis, *axes[stop:]), "merged")
            flat[read] = Read(tensor, (*read.args[:start], Index(axis, 0), *read.args[stop:]))
        new = replace(node.args, flat)  # what does not vary stays: it may have a reduction over the same indices
        return rebuild_reduction(node, (Index(axis, 0),), (new[arg] for arg in node.args))

    def _nested(self, node: Dot | Reduce) -> Expr:
        """sum(x over i, j) = sum(sum(x over j) over i). With no grid, only a sweep over one index can be split."""
        is_total = isinstance(node, Reduce) and node.combiner.is_builtin and positions_in(node.free) == 1
        if not is_total or self._most_whole == math.inf:
            return node
        return rebuild_reduction(node, node.over[:1], [rebuild_reduction(node, node.over[1:], node.args)])

    def view(self, tensor: Tensor, axes: Parts, suffix: str) -> Tensor:
        source = self._sources.get(tensor, tensor)
        if (source, axes) not in self._views:
            view = self._views[source, axes] = Tensor(self._names.fresh(f"{source.name}_{suffix}"), source.dtype, axes)
            self._sources[view] = source
        return self._views[source, axes]


def _offset(position: Expr) -> tuple[int, Expr]:
    match position:
        case Apply("add", (Const(int(start)), rest) | (rest, Const(int(start)))):
            return start, rest
    return 0, position


def _start_of(run: tuple[Index, ...], read: Read) -> int | None:
    """Where a read has these indices side by side, over the whole of their axes, if it has them nowhere else."""
    places = [place for place, position in enumerate(read.args) if not set(run).isdisjoint(position.free)]
    are_whole = [(read.args[place], read.tensor.shape[place]) for place in places] == [(i, i.axis.size) for i in run]
    return places[0] if are_whole and places[-1] - places[0] == len(run) - 1 else None
