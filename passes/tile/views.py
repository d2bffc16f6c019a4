"""Other shapes for a nest's operands, under which its loads are plain slices with long contiguous rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ...ir.errors import Span
from ...ir.expr import Dot, Expr, Index, Read, Reduce
from ...ir.program import View
from ...ir.types import Axis, Names, Tensor
from ...ir.walk import postorder, reads_in, replace
from ..simplify.reshaping import Parts, sliced

MergedAxis = Callable[[Parts], Axis | None]  # the one axis that stands for several, if they may be merged


class Views:
    def __init__(self, names: Names, merged_axis: MergedAxis, span: Span | None) -> None:
        self._names = names
        self._merged_axis = merged_axis
        self._span = span
        self._views: dict[tuple[Tensor, Parts], Tensor] = {}
        self._sources: dict[Tensor, Tensor] = {}

    def used_by(self, roots: Iterable[Expr]) -> list[View]:
        tensors = dict.fromkeys(read.tensor for read in reads_in(roots))
        return [View(each, self._sources[each], self._span) for each in tensors if each in self._sources]

    def split(self, node: Expr) -> Expr:
        """x[s, h * 64 + d] = x_split[s, h, d]"""
        if not isinstance(node, Read) or (found := sliced(node)) is None:
            return node
        return Read(self._view(node.tensor, found[0], "split"), found[1])

    def merged(self, node: Expr) -> Expr:
        """dot(a[s, h, d], w[m, h, d] over h, d) = dot(a_merged[s, h_d], w_merged[m, h_d] over h_d)"""
        if not isinstance(node, Dot) or len(node.over) < 2:
            return node
        varying = list(postorder(node.args, skip=lambda each: set(node.over).isdisjoint(each.free)))
        reads = [each for each in varying if isinstance(each, Read)]
        others = [arg for each in (node, *varying) if not isinstance(each, Read) for arg in each.args]
        if not reads or any(isinstance(each, Reduce | Dot) for each in varying) or set(others) & set(node.over):
            return node
        run = tuple(index for index in reads[0].free if index in node.over)
        starts = {read: start for read in reads if (start := _start_of(run, read)) is not None}
        if len(run) < len(node.over) or len(starts) < len(reads):
            return node
        if (axis := self._merged_axis(tuple(index.axis for index in run))) is None:
            return node
        flat: dict[Expr, Expr] = {}
        for read, start in starts.items():
            axes, stop = read.tensor.axes, start + len(run)
            tensor = self._view(read.tensor, (*axes[:start], axis, *axes[stop:]), "merged")
            flat[read] = Read(tensor, (*read.args[:start], Index(axis, 0), *read.args[stop:]))
        new = replace(node.args, flat)
        return Dot(node.precision, (Index(axis, 0),), tuple(new[arg] for arg in node.args))

    def _view(self, tensor: Tensor, axes: Parts, suffix: str) -> Tensor:
        source = self._sources.get(tensor, tensor)
        if (source, axes) not in self._views:
            view = self._views[source, axes] = Tensor(self._names.fresh(f"{source.name}_{suffix}"), source.dtype, axes)
            self._sources[view] = source
        return self._views[source, axes]


def _start_of(run: tuple[Index, ...], read: Read) -> int | None:
    """Where a read has these indices side by side, over the whole of their axes, if it has them nowhere else."""
    places = [place for place, position in enumerate(read.args) if not set(run).isdisjoint(position.free)]
    are_whole = [(read.args[place], read.tensor.shape[place]) for place in places] == [(i, i.axis.size) for i in run]
    return places[0] if are_whole and places[-1] - places[0] == len(run) - 1 else None
