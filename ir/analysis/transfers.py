"""The loads and stores of a kernel, as slices of its arrays."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from ..errors import Unsupported
from ..expr import Expr, Index, Read, Ref
from ..graph import Nest
from ..schedule import Buffer, Combine, Control, Engine, Kernel, Stage, Statement, Store
from ..target import Target
from ..types import Tensor
from .crossing import crossing_products
from .positions import Runs, page_length, row_shift
from .summation import estimated_terms, is_long_sum

WARP = 32  # threads that make one access together


@dataclass(frozen=True, eq=False)
class Transfer:
    """One load or store: the buffer, and where its tile lies in the array."""

    ref: Ref
    tensor: Tensor
    positions: tuple[Expr, ...]
    dims: tuple[Index, ...]  # the tile's, in the array's order
    slots: int
    is_store: bool
    is_staged: bool  # whether the schedule puts it in the staging memory
    is_sliced: bool  # if not, each element has an address of its own
    is_ahead: bool  # whether the schedule gives it to a worker that only loads
    alignment_bytes: int
    run: int = 1  # if it is no slice, how many neighbours along its last dimension are neighbours in the array
    repeats: int = 1  # likewise, how many are the same element
    shift: Expr | None = None  # of its rows, if only that keeps it from being a slice
    page: int | None = None  # or else the length of the pages that its rows lie in
    address: Read | None = None  # of a guarded load, with the loads behind its positions written out
    atomic: str | None = None  # a scatter's operation, or "dithered" for a long sum
    terms: Expr | None = None  # of such a sum at each place, if they have been estimated

    @property
    def pitch(self) -> int:
        """The length of the array's contiguous axis."""
        return next((size for size in reversed(self.tensor.shape) if size > 1), 1)

    @property
    def is_contiguous(self) -> bool:
        """Whether the tile's last dimension is the array's, axes of size 1 aside."""
        spanning = [position for position, axis in zip(self.positions, self.tensor.axes, strict=True) if axis.size > 1]
        return bool(self.dims) and spanning[-1] is self.dims[-1]

    @property
    def is_bulk(self) -> bool:
        """Whether the copy engine can move it as one block, to or from the staging memory."""
        is_aligned = self.pitch * self.tensor.dtype.size_bytes % self.alignment_bytes == 0
        is_in_blocks = self.is_sliced or self.shift is not None or self.page is not None
        return self.is_staged and is_in_blocks and self.is_contiguous and is_aligned

    @property
    def leading(self) -> int:
        """How many of the array's axes come before the first that the tile spans."""
        return next(place for place, position in enumerate(self.positions) if set(position.free) & set(self.dims))

    def length(self, index: Index) -> int:
        """Of the array, along one of a block's dimensions."""
        if self.page and index is self.dims[0]:
            return self.page
        return next(size for each, size in zip(self.positions, self.tensor.shape, strict=True) if index in each.free)


def transfers_of(kernel: Kernel, tiles: Mapping[Index, int], target: Target) -> Iterator[Transfer]:
    computing, buffers = {stage.worker for stage in kernel.stages if stage.engine is not Engine.COPY}, kernel.buffers
    runs = Runs(kernel)
    for stage, around in kernel.walk():
        for each in stage.statements if isinstance(stage, Stage) and stage.engine is Engine.COPY else ():
            ref, place = ends_of(each)
            assert isinstance(stage, Stage)
            is_store = isinstance(each, Store)
            is_ahead = not is_store and stage.worker not in computing and around[-1].control is not Control.SEQUENTIAL
            transfer = _transfer(buffers[ref], place, tiles, target, is_store, is_ahead)
            if transfer.dims and not transfer.is_sliced:
                along = transfer.dims[-1]
                shift = row_shift(place, transfer.dims) if transfer.is_staged and not is_store else None
                run, repeats = runs.contiguous(place, along), runs.equal(place.args, along)
                transfer = replace(transfer, run=run, repeats=repeats, shift=shift)
                transfer = replace(transfer, page=page_length(place, transfer.dims, runs))
            if place.is_guarded and not is_store:
                transfer = replace(transfer, address=Read(place.tensor, tuple(map(runs.written_out, place.args))))
            if isinstance(each, Combine) and not (each.is_slice and each.op == "replace"):
                transfer = replace(transfer, atomic=atomic_operation(each, kernel))
                terms = estimated_terms(each, kernel) if transfer.atomic == "dithered" else None
                is_block = transfer.atomic == "add" and ref in crossing_products(kernel)  # the copy engine adds it
                transfer = replace(transfer, is_staged=transfer.is_staged and is_block, terms=terms)
            yield transfer


def ends_of(copy: Statement) -> tuple[Ref, Read]:
    """The buffer of a load or a store, and the place in the array."""
    ref, place = (copy.value, copy.place) if isinstance(copy, Store) else (copy.target, copy.value)
    assert isinstance(ref, Ref) and isinstance(place, Read)
    return ref, place


def scatter_store(nest: Nest) -> Combine:
    """The store that a nest's scatter will be, with its formulas where the buffers will stand."""
    scatter = nest.scatter
    assert scatter
    return Combine(nest.writes[0], scatter.indices, scatter.value, scatter.op, scatter.positions)


def atomic_operation(scatter: Combine, kernel: Kernel) -> str:
    is_narrow = {load.dtype.is_narrow for load in kernel.loads if load.dtype.is_float} == {True}
    return "dithered" if is_long_sum(scatter, kernel, is_narrow) else scatter.op


def _transfer(
    buffer: Buffer, place: Read, tiles: Mapping[Index, int], target: Target, is_store: bool, is_ahead: bool
) -> Transfer:
    tensor, ref = place.tensor, buffer.ref
    dims = tuple(index for index in place.free if tiles[index] > 1)
    if ref.stored is not tensor.dtype or set(dims) != {index for index in ref.indices if tiles[index] > 1}:
        raise Unsupported(f"the copy between '{ref.name}' and '{tensor.name}' converts or broadcasts")
    varying = [(each, size) for each, size in zip(place.args, tensor.shape, strict=True) if set(dims) & set(each.free)]
    is_sliced = tuple(each for each, _ in varying) == dims and all(
        index.axis.size <= size for index, (_, size) in zip(dims, varying, strict=True)
    )
    is_vector = len(dims) == 1 and is_ahead and is_sliced
    is_staged = buffer.space == target.staging.name and (len(dims) == 2 or is_vector)
    alignment = target.staging.row_alignment_bytes
    return Transfer(ref, tensor, place.args, dims, buffer.slots, is_store, is_staged, is_sliced, is_ahead, alignment)
