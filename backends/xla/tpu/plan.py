"""Maps a kernel onto a TPU's core, or says why it has no place there."""

from __future__ import annotations

from collections import Counter

from ....ir.errors import Unsupported
from ....ir.expr import Index, free_in
from ....ir.schedule import Control, Engine, Kernel, Range
from ....ir.types import LARGEST_SIZE
from ....ir.walk import postorder
from .transfers import Form, loads_of, round_up, sides_of, stages_of, stores_of


class Plan:
    def __init__(self, kernel: Kernel) -> None:
        self.top = kernel.top
        self.kernel = kernel
        self.cells = self.top.trips if self.has_grid else 1
        if self.cells > LARGEST_SIZE:
            raise Unsupported(f"its grid has {self.cells:,} cells")
        self.loads, self.stores = list(loads_of(kernel)), list(stores_of(kernel))
        self.transfers = [*self.loads, *self.stores]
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


def _upright(kernel: Kernel) -> set[Index]:
    """The indices that are the rows of most operations on two-sided tiles. As columns, they broadcast into those."""
    votes: Counter[Index] = Counter()
    for stage, around in stages_of(kernel):
        for node in postorder(stage.values if stage.engine is not Engine.COPY else ()):
            sides = sides_of(free_in(sorted(node.args, key=lambda arg: -len(arg.free))), around)
            if len(sides) == 2:
                votes.update({sides[0]: 1, sides[1]: -1})
    return {index for index, count in votes.items() if count > 0}
