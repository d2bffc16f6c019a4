"""Maps a kernel onto a TPU's core, or says why it has no place there."""

from __future__ import annotations

import math
from collections import Counter

from ....ir.expr import Apply, Index, free_in
from ....ir.schedule import Control, Engine, Kernel, Range
from ....ir.types import DType
from ....ir.walk import postorder
from ..refusals import Unsupported
from .transfers import Form, loads_of, round_up, sides_of, stages_of, stores_of

_MOST_SCALARS = 2**15  # an eighth of a v5e's SMEM


class Plan:
    def __init__(self, kernel: Kernel) -> None:
        self.top = kernel.top
        self.kernel = kernel
        _check(kernel)
        self.loads, self.stores = list(loads_of(kernel)), list(stores_of(kernel))
        self.transfers = [*self.loads, *self.stores]
        if sum(math.prod(each.tensor.shape) for each in self.transfers if not each.sides) > _MOST_SCALARS:
            raise Unsupported(f"it takes more than {_MOST_SCALARS:,} numbers one at a time")
        self.granules = self._granules()
        lengths = {cut: round_up(cut.index.axis.size, granule) for cut, granule in self.granules.items()}
        self.forms = {each: Form(each, lengths) for each in self.transfers}
        self._upright = _upright(kernel)

    @property
    def has_grid(self) -> bool:
        return self.top.control is Control.PARALLEL

    @property
    def has_independent_cells(self) -> bool:
        """Whether two cores may share the grid: no cell loads for the next, or stores where another does."""
        shares_stores = any(each.is_ragged for each in self.top.ranges) or not all(each.sides for each in self.stores)
        own = {buffer.ref for buffer in self.top.buffers}
        return not shares_stores and not any(load.slots > 1 and load.ref in own for load in self.loads)

    def register_shape(self, extents: dict[Index, int]) -> tuple[int, ...]:
        """Vector registers have two dimensions, so a tile with one side is a column or a row."""
        shape = tuple(extents.values())
        if len(shape) > 2:
            raise Unsupported("it has a tile of more than two dimensions")
        if len(shape) != 1:
            return shape
        return (*shape, 1) if self._upright.issuperset(extents) else (1, *shape)

    def _granules(self) -> dict[Range, int]:
        """For each loop that cuts the side of a transfer, what its tiles must start at a multiple of."""
        granules: dict[Range, int] = {}
        for transfer in self.transfers:
            for side, length in transfer.block.items():
                if cut := transfer.cuts.get(side):
                    if cut.tile % length:
                        name = transfer.tensor.name
                        raise Unsupported(
                            f"a DMA cuts '{name}' along '{side}' at multiples of {length}, not {cut.tile}"
                        )
                    granules[cut] = max(granules.get(cut, 1), length)
        return granules


def _check(kernel: Kernel) -> None:
    tensors = (*kernel.reads, *kernel.writes)
    if any(0 in each.shape for each in tensors) or any(each.trips == 0 for each in kernel.controllers):
        raise Unsupported("it has an empty axis")
    if kernel.top.scatters:
        raise Unsupported("it scatters")
    values = list(postorder(value for stage in kernel.stages for value in stage.values))
    operations = {(node.op, node.dtype) for node in values if isinstance(node, Apply)}
    types = {*(each.dtype for each in tensors), *(ref.stored for ref in kernel.buffers)}
    if DType.F16 in types or ("round_f16", DType.F32) in operations:
        raise Unsupported("a TPU has no f16")
    if not operations.isdisjoint({("mod", DType.F32), ("floordiv", DType.F32)}):
        raise Unsupported("it takes `%` or `//` of floats")


def _upright(kernel: Kernel) -> set[Index]:
    """The indices that are the rows of most operations on two-sided tiles. As columns, they broadcast into those."""
    votes: Counter[Index] = Counter()
    for stage, around in stages_of(kernel):
        for node in postorder(stage.values if stage.engine is not Engine.COPY else ()):
            sides = sides_of(free_in(sorted(node.args, key=lambda arg: -len(arg.free))), around)
            if len(sides) == 2:
                votes.update({sides[0]: 1, sides[1]: -1})
    return {index for index, count in votes.items() if count > 0}
