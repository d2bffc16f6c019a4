"""Maps a kernel onto a thread block, or says why it has no place there. It needs no JAX, and `listing.py` prints it.

Up to three compute warpgroups divide the rows between them, and each runs the same stages. One more only loads.
Before Hopper that would take as many registers as they do, so each loop starts its own loads some trips ahead.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator

from .....ir.analysis.capacity import buffer_bytes, held_together
from .....ir.analysis.horizontal_fusion import horizontal_refusal
from .....ir.analysis.limits import beyond_limits
from .....ir.analysis.transfers import Transfer
from .....ir.analysis.vectors import with_vectors_apart
from .....ir.errors import Refusal, Unsupported
from .....ir.expr import Dot, Expr, Index, Ref
from .....ir.program import Launch, SpatialKernel, nests_of
from .....ir.schedule import Assign, Control, Controller, Engine, Kernel, Stage, Statement, Timing, Update
from .....ir.target import Target
from .....ir.types import LARGEST_SIZE, DType, Tensor
from .....ir.walk import refs_in
from ...targets import CODED
from .addressing import Recipes, recipes, without_unknown_bounds
from .barriers import Barriers
from .crossing import crossing
from .grid import Shares, Way
from .padding import MATRIX_ROWS, THREADS, PaddedShapes
from .routes import routes
from .shared import SharedForm, bulk_form, relay_for
from .shortcuts import Shortcuts

# A multiprocessor has 512 registers for each thread of a warpgroup. The loader hands most of its share to the others.
_REGISTERS = {2: (40, 232), 3: (32, 160)}  # by the number of compute warpgroups: the loader's, and each of theirs
_MOST_REGISTERS = 24, 240  # for two, at the price of a slower loader
_WIDEST_PRODUCT = {1: 256, 2: 256, 3: 192}  # likewise
_WIDEST_ACCESS_BYTES = 16


def plans_for(launch: Launch, target: Target) -> list[Plan] | Refusal:
    """One for each nest."""
    refusals = [horizontal_refusal(launch, target)] if isinstance(launch, SpatialKernel) else []
    if refusal := next(filter(None, [*refusals, *(beyond_limits(nest, target) for nest in nests_of(launch))]), None):
        return refusal
    try:
        return [Plan(nest, target) for nest in nests_of(launch)]
    except Unsupported as reason:
        return Refusal(str(reason))


def _array_bytes(transfers: Iterable[Transfer]) -> int:
    return sum(each.tensor.size_bytes for each in transfers)


def _can_be_sent_by_threads(store: Transfer) -> bool:
    return not store.atomic or (store.atomic, store.tensor.dtype) == ("add", DType.F32)


def is_truncating(dot: Dot) -> bool:
    """For fp8 the tensor cores keep about 14 bits of a sum, so they are given one tile's terms at a time."""
    return dot.is_eight_bit and dot.dtype.is_float


def _is_timed(loop: Controller) -> bool:
    return bool(loop.timed(Timing.LATE) or loop.timed(Timing.ASYNC))


class Plan:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.has_free_engines = target.has_free_engines
        if len({stage.worker for stage in kernel.stages if stage.engine is not Engine.COPY}) > 1:
            raise Unsupported("its vector and matrix stages have different workers")
        self.shapes = shapes = PaddedShapes(kernel, target)
        self.kernel, vectors = with_vectors_apart(without_unknown_bounds(kernel, shapes), shapes)
        self.loads = {each.ref: each for each in shapes.transfers if not each.is_store}
        self.stores = {each.tensor: each for each in shapes.transfers if each.is_store}

        self.forms, self.prepared, self._unloaded = routes(self.kernel, shapes, vectors)
        delivered = self.loads.keys() - self._unloaded.keys()
        self.inbound = [ref for ref in self.forms if ref in delivered]
        self.exchanged = [ref for ref in self.forms if ref not in delivered and ref not in self.prepared]
        self.has_loader = self.has_free_engines and any(self.loads[ref].is_ahead for ref in self.inbound)
        self.addressing = self._addressing()
        self.in_registers = self._in_registers()
        self.prepared = {ref: each for ref, each in self.prepared.items() if each.depths or ref in self.in_registers}
        self.workers = shapes.row_workers(self.in_registers.difference(shapes.crossing.values()))
        self.registers = self._registers() if self.has_loader else None
        across = (each for each in self.stores.values() if each.ref in shapes.crossing)
        self.crossings = {each.ref: crossing(shapes.crossing[each.ref], each, shapes, self.workers) for each in across}
        self.outbound = self._outbound(self.stores.values())
        self.borrowed: dict[Tensor, Tensor] = {}
        for tensor, form, lender in self._borrowed():
            self.outbound[tensor], self.borrowed[tensor] = form, lender
        direct = (each for each in self.stores.values() if each.tensor not in self.outbound and not each.atomic)
        self.relays = {each.tensor: relay for each in direct if (relay := relay_for(each, shapes, self.workers))}
        self._check_tiles()
        for transfer in shapes.transfers:
            self._check_transfer(transfer)

        self.kernel = self.kernel.rebuilt(self._pipelined_if_ready)
        self.barriers = Barriers(self.kernel.controllers, self.inbound, self.reads)
        self.shares = Shares(shapes)
        self.hoisted = shapes.invariant_stages if self.shares.are_several_to_a_block else []
        self.first_loads = [stage for stage in self.hoisted if stage.engine is Engine.COPY and not stage.consumes]
        stalling = (each for loop in self.kernel.controllers for each in shapes.stalling_loads(loop))
        self.prefetched = list(filter(self._can_prefetch, [*(shapes.varying_loads if self.hoisted else ()), *stalling]))
        self.gathered_at_once = self._gathered_at_once()
        self.shortcuts = Shortcuts(self.kernel, shapes.products)
        dots = (node for node in self.in_registers if isinstance(node, Dot) and not shapes.is_matrix_product(node))
        self.vector_operands = {arg for dot in dots for arg in dot.args}

    @property
    def converted(self) -> list[Tensor]:
        """The arrays that are passed with a byte for each element.

        Mosaic takes bools for bits, though threads that work out their own addresses can move them all the same. Those
        can also load any half of a byte, but store only whole ones.
        """
        kernel, transfers = self.shapes.kernel, self.shapes.transfers

        def is_in_bytes(each: Transfer) -> bool:
            dtype, count = each.tensor.dtype, math.prod(each.tensor.shape)
            if dtype is DType.BOOL:
                return each.is_staged or not each.dims or bool(kernel.overwrites) or count > LARGEST_SIZE
            is_in_pairs = bool(each.dims) and (self.run_length(each, self.shapes.rows) or 1) % 2 == 0
            is_plain = not each.is_store or (is_in_pairs and not each.atomic and not kernel.overwrites)
            return dtype.bits < 8 and not (is_plain and count % 2 == 0)

        found = {each.tensor for each in transfers if is_in_bytes(each)}
        found |= {base for each, base in kernel.in_place.items() if each in found}
        return [each for each in (*kernel.reads, *kernel.writes) if each in found]

    def departures(self) -> Iterator[tuple[str, str]]:
        """Where the generated kernel does other than its schedule shows, and why."""
        scheduled = self.shapes.kernel
        for tensor in self.converted:
            kind = "bools" if tensor.dtype is DType.BOOL else tensor.dtype
            yield "takes one more launch", f"'{tensor.name}' is converted between {kind} and bytes"
        for load in (
            self.loads[ref] for ref in self._unloaded if self.loads[ref].is_ahead and self.loads[ref].is_staged
        ):
            yield f"does not load '{load.tensor.name}' ahead", f"the copy engine {self._unloaded[load.ref]}"
        for loop, run in zip(scheduled.controllers, self.kernel.controllers, strict=True):
            if loop.bounds and not run.bounds:
                yield f"runs every tile of '{run.ranges[0].index}'", "the loader cannot work out its bounds"
            if _is_timed(loop) and not _is_timed(run):
                yield f"runs the stages over '{run.ranges[0].index}' in turn", str(self._why_not_pipelined(loop))
        for each, way in self.shares.ways.items():
            if each.index is scheduled.grid.paired and way is not Way.PAIRED:
                yield f"does not pair the tiles of '{each.index}'", way.value
        if scheduled.grid.prefetches and not self.prefetched:
            yield "prefetches nothing", "that takes aligned rows, in a sweep or in blocks that share a stage"

    def prefetched_in(self, loop: Controller) -> list[Transfer]:
        return [load for load in self.prefetched if any(load.ref is each.ref for each in loop.buffers)]

    def reads(self, child: Stage | Controller) -> list[Ref]:
        """What a stage or a loop consumes, the sources of the operands that it prepares included."""
        stages = [child] if isinstance(child, Stage) else child.stages
        prepared = (self.prepared[ref] for stage in stages for ref in stage.produces if ref in self.prepared)
        return [*child.consumes, *(ref for each in prepared for ref in each.consumes)]

    def started_ahead(self, loop: Controller) -> list[Ref]:
        """The loads that a loop starts for its later trips, where there is no loader."""
        own = (self.loads[each.ref] for each in loop.buffers if each.ref in self.inbound and each.slots > 1)
        return [] if self.has_free_engines or loop.control is Control.PARALLEL else [e.ref for e in own if e.is_ahead]

    def is_read_by_threads(self, ref: Ref) -> bool:
        return ref in self.in_registers or any(ref in each.consumes for each in self.prepared.values())

    def is_computed(self, statement: Statement) -> bool:
        """Whether the compute warpgroups run it on their own rows."""
        if not isinstance(statement, Assign):
            return True
        ref = statement.target
        return ref in self.in_registers and ref not in self.crossings and not self._comes_through_shared(ref)

    def vector_width(self, index: Index) -> int:
        """How many neighbours along a one-dimensional tile a thread holds, so that it moves them in one access."""
        shapes, along = self.shapes, [each for each in self.shapes.transfers if index in each.dims]
        slices = [each for each in along if each.is_sliced]
        # Where most data lies at a stride or an offset, a warp's access is densest if its threads hold neighbours.
        strided = [each for each in along if not each.is_sliced and each.run == each.repeats == 1]
        if not all(each.is_contiguous for each in slices) or _array_bytes(strided) > _array_bytes(slices):
            return 1
        in_runs = [*slices, *(each for each in along if each.run > 1)]
        widest = _WIDEST_ACCESS_BYTES // max((each.tensor.dtype.bytes_for(1) for each in in_runs), default=4)
        share = shapes.extents[index] // (THREADS * (shapes.blocks if index in shapes.spread else 1))
        return math.gcd(widest, share, shapes.tiles[index], index.axis.size, *(each.pitch for each in slices))

    def run_length(self, transfer: Transfer, rows: Index | None) -> int | None:
        """How many neighbours a thread holds together, if it can move them in one access."""
        dims = transfer.dims
        if not transfer.is_sliced:
            return self.held_among(transfer.run, dims[-1], rows)
        if rows is None and dims and transfer.is_store and not transfer.is_contiguous:
            return None  # Pallas stores only along an array's last axis
        if rows is None:
            return self.vector_width(dims[0]) if dims else 1
        if all(index is rows for index in dims):
            return 1
        is_even = math.gcd(transfer.pitch, dims[-1].axis.size, self.shapes.tiles[dims[-1]]) % 2 == 0  # pairs align
        return 2 if transfer.is_contiguous and dims[-1] is not rows and is_even else None

    def held_together(self, index: Index, rows: Index | None) -> int:
        """How many neighbours along an index lie in one of a thread's registers."""
        return self.vector_width(index) if rows is None else 1 if index is rows else 2

    def held_among(self, run: int, index: Index, rows: Index | None) -> int | None:
        """As many, if they always lie within one run of this length."""
        held = self.held_together(index, rows)
        return None if math.gcd(run, index.axis.size, self.shapes.tiles[index]) % held else held

    def _can_prefetch(self, load: Transfer) -> bool:
        """Only a row that starts and ends on the copy engine's alignment, and whose address plain loads give."""
        run = math.gcd(load.pitch, *(size for each in load.dims for size in (each.axis.size, self.shapes.tiles[each])))
        is_aligned = load.is_sliced and load.is_contiguous
        is_aligned &= run * load.tensor.dtype.size_bytes % load.alignment_bytes == 0
        is_aligned &= load.tensor.dtype not in (DType.BOOL, *CODED)
        is_known = {ref for stage in self.first_loads for ref in stage.produces}.issuperset(refs_in(load.positions))
        return (
            self.kernel.grid.prefetches
            and is_aligned
            and is_known
            and not any(map(self.shapes.may_overhang, load.dims))
        )

    def _gathered_at_once(self) -> list[Ref]:
        """The two-sided tiles that threads gather, if the registers have room for them all."""
        refs = [ref for ref, each in self.loads.items() if len(each.dims) == 2 and not each.is_sliced]
        words = sum(math.prod(self.shapes.extents[index] for index in self.loads[ref].dims) for ref in refs)
        return refs if words <= _REGISTERS[3][1] * THREADS * self.workers else []

    def _registers(self) -> tuple[int, int] | None:
        """Beside its tiles, a compute warpgroup needs as many for addresses as the loader does."""
        if self.workers != 2:
            return _REGISTERS.get(self.workers)
        sizes, (loading, computing) = buffer_bytes(self.shapes.kernel), _REGISTERS[2]
        held = (
            sum(sizes[each] for each in group) for group in held_together(self.shapes.kernel, self.shapes.target.local)
        )
        return _MOST_REGISTERS if max(held) / (4 * 2 * THREADS) + loading >= computing else _REGISTERS[2]

    def _comes_through_shared(self, node: Expr) -> bool:
        return (node in self.forms and node not in self.exchanged) or node in self.prepared

    def _borrowed(self) -> Iterator[tuple[Tensor, SharedForm, Tensor]]:
        """The results that leave through the room of a sum across the rows, once its sweep is over, with that sum."""
        sums = {tensor: form for tensor, form in self.outbound.items() if self.stores[tensor].ref in self.crossings}
        others = (each for each in self.stores.values() if len(each.dims) == 2 and not (each.is_staged or each.atomic))
        staged = [dataclasses.replace(each, is_staged=True) for each in others if sums]
        for tensor, form in self._outbound(staged).items():
            if lender := next((each for each, room in sums.items() if room.size_bytes % form.size_bytes == 0), None):
                yield tensor, form, lender

    def _outbound(self, stores: Iterable[Transfer]) -> dict[Tensor, SharedForm]:
        """Each warpgroup sends its own rows. What the copy engine cannot move, its threads store."""
        forms = {}
        for store in (each for each in stores if self.has_free_engines or _can_be_sent_by_threads(each)):
            if isinstance(form := bulk_form(store, self.shapes), SharedForm):
                across = self.crossings.get(store.ref)
                divided, parts = (across.divided, across.parts) if across else (self.shapes.rows, self.workers)
                shares = (parts if index is divided else 1 for index in form.dims)
                shape = tuple(side // share for side, share in zip(form.shape, shares, strict=True))
                forms[store.tensor] = dataclasses.replace(form, shape=shape)
        return forms

    def _addressing(self) -> Recipes:
        if self.shapes.rows is None:
            return {}
        early = (self.loads[ref] for ref in self.inbound if self.loads[ref].is_ahead)
        early = (each for each in early if not each.address)  # it loads those positions again, for itself
        values = [*self.kernel.bounds, *(position for load in early for position in load.positions)]
        if (found := recipes(values, self.kernel, self.shapes)) is None:
            raise Unsupported("the loader cannot work out one of its addresses")
        return found

    def _in_registers(self) -> set[Expr]:
        """Every value that threads hold, apart from those behind prepared operands and addresses."""
        shapes = self.shapes
        statements = [each for stage in self.kernel.stages for each in stage.statements]
        assigned = self.kernel.assignments
        pending = [each.value for each in statements if not isinstance(each, Assign)]
        pending += self.kernel.bounds
        pending += refs_in(position for store in self.stores.values() for position in store.positions)
        pending += [ref for each in self.prepared.values() for ref in each.consumes if not shapes.span(ref)]
        pending += refs_in(
            at for ref in self.inbound if not self.loads[ref].address for at in self.loads[ref].positions
        )
        held: set[Expr] = set()
        while pending:
            if (node := pending.pop()) in held or node in self.addressing:
                continue
            held.add(node)
            if isinstance(node, Dot) and shapes.is_matrix_product(node):
                pending += [arg for arg in node.args if arg not in self.forms or arg in self.exchanged]
            else:
                pending += [assigned[node]] if node in assigned and not self._comes_through_shared(node) else node.args
        return held

    def _check_tiles(self) -> None:
        shapes, widest = self.shapes, _WIDEST_PRODUCT[self.workers]
        for dot in (each for each in shapes.products if each.is_eight_bit):
            if not all(each in self.inbound and self.forms[each].dims[-1] in dot.over for each in shapes.operands(dot)):
                raise Unsupported("the operands of an 8-bit product are not loaded with its depth last")
        for node in self.in_registers.difference(shapes.crossing, shapes.crossing.values()):
            shapes.require_rows(shapes.span(node), shapes.rows)
        if any(
            shapes.extents[each] > widest
            for dot in shapes.products
            for each in shapes.span(dot)
            if each is not shapes.rows
        ):
            raise Unsupported(f"a product is more than {widest} columns wide")

    def _check_transfer(self, transfer: Transfer) -> None:
        shapes, ref, tensor = self.shapes, transfer.ref, transfer.tensor
        form = self.outbound.get(tensor) if transfer.is_store else self.forms[ref] if ref in self.inbound else None
        if form and transfer.address and refs_in(transfer.address.args):
            raise Unsupported(f"the loader cannot work out which block of '{tensor.name}' to gather")
        if form:
            # Threads transpose 64 rows at a time. Hopper's tensor cores and a store take all of a warpgroup's at once.
            heights = {each.dims[0]: MATRIX_ROWS for each in self.prepared.values() if ref in each.consumes}
            is_multiplied = self.has_free_engines and any(ref in dot.args for dot in shapes.products)
            if shapes.rows and (transfer.is_store or is_multiplied):
                heights[shapes.rows] = shapes.extents[shapes.rows] // self.workers
            if form.slab_columns % heights.get(form.dims[-1], 1):
                raise Unsupported(f"it can transpose a tile of '{tensor.name}' only if its sizes are multiples of 64")
        elif transfer.dims:
            users = (each for each in self.prepared.values() if any(ref is one.target for one in each.statements))
            runs = [self.run_length(transfer, rows) for rows in (shapes.rows, *(each.dims[0] for each in users))]
            parts = tensor.shape[: transfer.leading], tensor.shape[transfer.leading :]
            is_plain = transfer.is_sliced and None not in runs and not any(map(shapes.may_overhang, transfer.dims))
            is_relayed = transfer.is_store and tensor in self.relays
            is_plain &= tensor.dtype not in CODED
            if (transfer.atomic or is_relayed or not is_plain) and max(map(math.prod, parts)) > LARGEST_SIZE:
                raise Unsupported(f"'{tensor.name}' is too large to be addressed element by element")

    def _pipelined_if_ready(self, loop: Controller) -> Controller:
        if not _is_timed(loop) or not self._why_not_pipelined(loop):
            return loop
        return dataclasses.replace(
            loop, body=tuple(dataclasses.replace(each, timing=Timing.IN_TURN) for each in loop.stages)
        )

    def _why_not_pipelined(self, loop: Controller) -> str | None:
        """Two trips' tiles are held at once, so the loader must be able to run ahead with each."""
        if not self.has_free_engines:
            return "a warp waits for each of its products"
        summed = (each.value for stage in loop.stages for each in stage.statements if isinstance(each, Update))
        if any(found and is_truncating(found[0]) for found in map(self.shapes.product_in, summed)):
            return "a sum of products in fp8 is added up outside the tensor cores"
        if not (early := loop.timed(Timing.EARLY)):
            return None
        for stage in (
            each for each in (*early, *loop.timed(Timing.LATE)) if not self.shapes.product_in(each.values[0])
        ):
            return f"'{stage.name}' is no work for the tensor cores"
        afterwards = {ref for child in loop.body[loop.body.index(early[0]) :] for ref in child.produces}
        for each in loop.buffers:
            is_needed = each.ref in self.forms or any(
                each.ref in afterwards.intersection(one.consumes) for one in early
            )
            if is_needed and not (each.ref in self.inbound and self.loads[each.ref].is_ahead and each.slots > 1):
                return f"the loader does not run ahead with '{each.ref.name}'"
        return None
