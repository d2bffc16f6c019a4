"""Maps a kernel onto a thread block, or says why it has no place there.

Up to three compute warpgroups divide the rows between them, and each runs the same stages. One more only loads.
"""

from __future__ import annotations

import dataclasses
import functools
import math

from ....ir.expr import Dot, Expr, Index, Reduce, Ref
from ....ir.schedule import Assign, Combine, Control, Controller, Engine, Kernel, Stage, Statement
from ....ir.types import DType, Tensor
from ....ir.walk import postorder, refs_in
from ..refusals import Unsupported
from .addressing import Recipes, recipes, without_unknown_bounds
from .routes import routes
from .shared import SharedForm, bulk_form
from .shortcuts import Shortcuts
from .sides import MATRIX_ROWS, THREADS, Sides, require_rows
from .vectors import with_vectors_apart

_WIDEST_PRODUCT = {1: 256, 2: 256, 3: 192}  # by the number of compute warpgroups, which share the registers
_WIDEST_ACCESS_BYTES = 16


class Plan:
    def __init__(self, kernel: Kernel) -> None:
        if any(0 in tensor.shape for tensor in (*kernel.reads, *kernel.writes)):
            raise Unsupported("it has an empty array")
        if scatters := [store for store in kernel.top.stores if isinstance(store, Combine)]:
            if not all(each.is_slice and each.op == "replace" for each in scatters):
                raise Unsupported("it scatters, and not just by replacing a slice")
            if not kernel.overwrites:
                raise Unsupported("it scatters into a copy")
        if len({stage.worker for stage in kernel.stages if stage.engine is not Engine.COPY}) > 1:
            raise Unsupported("its vector and matrix stages have different workers")
        self.sides = sides = Sides(kernel)
        kernel, vectors = with_vectors_apart(without_unknown_bounds(kernel, sides), sides)
        self.kernel = kernel
        self.top = kernel.top
        for dot in sides.products:
            self._check_product(dot)
        self.loads = {each.ref: each for each in sides.transfers if not each.is_store}
        self.stores = {each.tensor: each for each in sides.transfers if each.is_store}

        found = routes(kernel, sides, vectors)
        self.forms, self.prepared = found.forms, found.prepared
        self.inbound = [ref for ref in self.forms if ref not in self.prepared]
        self.has_loader = any(self.loads[ref].is_early for ref in self.inbound)
        self.addressing = self._addressing()
        self.in_registers = self._in_registers()
        self.prepared = {ref: each for ref, each in self.prepared.items() if each.depth or ref in self.in_registers}
        for node in self.in_registers:
            self._check(node)
        self.workers = self._workers()
        columns = (index for dot in sides.products for index in sides.span(dot) if index is not sides.rows)
        if any(sides.extents[index] > _WIDEST_PRODUCT[self.workers] for index in columns):
            raise Unsupported(f"a product is more than {_WIDEST_PRODUCT[self.workers]} columns wide")
        self.outbound = self._outbound()

        self.shortcuts = Shortcuts(kernel, sides.products)
        dots = (node for node in self.in_registers if isinstance(node, Dot) and node not in sides.products)
        self.vector_operands = {arg for dot in dots for arg in dot.args}

    @functools.cached_property
    def common(self) -> list[Stage]:
        """The stages that every iteration of a grid of one-sided tiles repeats, if there is real work in them."""
        if self.sides.rows or self.sides.spread or self.top.control is not Control.PARALLEL:
            return []
        varying, stages = {each.index for each in self.top.ranges if each.trips > 1}, list[Stage]()
        for stage in (child for child in self.top.body if isinstance(child, Stage) and child.produces):
            known = {ref for each in stages for ref in each.produces}
            if known.issuperset(stage.consumes) and all(varying.isdisjoint(ref.indices) for ref in stage.produces):
                stages.append(stage)
        computed = postorder(value for stage in stages if stage.engine is not Engine.COPY for value in stage.values)
        return stages if any(map(self.sides.span, computed)) else []

    def reads(self, child: Stage | Controller) -> list[Ref]:
        """What a stage or a loop consumes, the sources of the operands that it prepares included."""
        stages = [child] if isinstance(child, Stage) else child.stages
        prepared = (self.prepared[ref] for stage in stages for ref in stage.produces if ref in self.prepared)
        return [*child.consumes, *(ref for each in prepared for ref in each.consumes)]

    def is_read_by_threads(self, ref: Ref) -> bool:
        return ref in self.in_registers or any(ref in each.consumes for each in self.prepared.values())

    def is_computed(self, statement: Statement) -> bool:
        """Whether the compute warpgroups run it on their own rows."""
        if not isinstance(statement, Assign):
            return True
        return statement.target in self.in_registers and not self._comes_through_shared(statement.target)

    def vector_width(self, index: Index) -> int:
        """How many neighbours along a one-dimensional tile a thread holds, so that it moves them in one access."""
        transfers = [each for each in self.sides.transfers if index in each.dims and each.is_sliced]
        if not all(each.is_contiguous for each in transfers):
            return 1
        widest = _WIDEST_ACCESS_BYTES // max((each.tensor.dtype.size_bytes for each in transfers), default=4)
        sides = self.sides
        share = sides.extents[index] // (THREADS * (sides.blocks if index in sides.spread else 1))
        return math.gcd(widest, share, sides.tiles[index], index.axis.size, *(each.pitch for each in transfers))

    def _comes_through_shared(self, node: Expr) -> bool:
        return node in self.forms or node in self.prepared

    def _outbound(self) -> dict[Tensor, SharedForm]:
        """Each warpgroup sends its own rows. What the copy engine cannot move goes straight from the registers."""
        forms = {}
        for tensor, store in self.stores.items():
            if form := bulk_form(store, self.sides):
                shares = (self.workers if index is self.sides.rows else 1 for index in form.dims)
                shape = tuple(side // share for side, share in zip(form.shape, shares, strict=True))
                forms[tensor] = dataclasses.replace(form, shape=shape)
        return forms

    def _workers(self) -> int:
        """Warps combine their parts of a reduction through one scratch area, which warpgroups cannot share."""
        sides = self.sides
        reductions = (node for node in self.in_registers if isinstance(node, Reduce | Dot) and sides.wide(node.over))
        if sides.rows is None or any(sides.rows in node.over or not sides.wide(node.free) for node in reductions):
            return 1
        groups = sides.extents[sides.rows] // MATRIX_ROWS
        return next(count for count in (3, 2, 1) if groups % count == 0)

    def _addressing(self) -> Recipes:
        if self.sides.rows is None:
            return {}
        early = (self.loads[ref] for ref in self.inbound if self.loads[ref].is_early)
        values = [*self.kernel.bounds, *(position for load in early for position in load.positions)]
        if (found := recipes(values, self.kernel, self.sides)) is None:
            raise Unsupported("the loader cannot work out one of its addresses")
        return found

    def _in_registers(self) -> set[Expr]:
        """Every value that threads hold, apart from those behind prepared operands and addresses."""
        sides = self.sides
        statements = [each for stage in self.kernel.stages for each in stage.statements]
        assigned: dict[Expr, Expr] = {each.target: each.value for each in statements if isinstance(each, Assign)}
        pending = [each.value for each in statements if not isinstance(each, Assign)]
        pending += self.kernel.bounds
        pending += refs_in(position for store in self.stores.values() for position in store.positions)
        pending += [ref for each in self.prepared.values() for ref in each.consumes if not sides.span(ref)]
        pending += refs_in(position for ref in self.inbound for position in self.loads[ref].positions)
        held: set[Expr] = set()
        while pending:
            if (node := pending.pop()) in held or node in self.addressing:
                continue
            held.add(node)
            if isinstance(node, Dot) and sides.uses_tensor_cores(node):
                pending += [arg for arg in node.args if arg not in self.forms]
            else:
                pending += [assigned[node]] if node in assigned and not self._comes_through_shared(node) else node.args
        return held

    def _check(self, node: Expr) -> None:
        require_rows(self.sides.span(node), self.sides.rows)
        if isinstance(node, Reduce) and not node.combiner.is_predefined and self.sides.wide(node.over):
            raise Unsupported(f"threads cannot reduce a tile by '{node.combiner.name}'")

    def _check_product(self, dot: Dot) -> None:
        sides = self.sides
        if dot.precision not in (DType.BF16, DType.F16):
            raise Unsupported(f"the tensor cores do not multiply {dot.precision} at full precision")
        depth = sides.wide(dot.over)
        if len(depth) != 1 or any(len(sides.span(arg)) != 2 or depth[0] not in arg.free for arg in dot.args):
            raise Unsupported("a product is not one matrix by another")
