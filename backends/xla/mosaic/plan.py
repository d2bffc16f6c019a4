"""Maps a kernel onto a thread block, or says why it has no place there.

A tile in registers takes one of two forms. If none has more than one dimension, a single warpgroup spreads each over
its 128 threads. Otherwise every two-dimensional tile must share one index, the *rows*, and takes the tensor cores'
layout. One or two compute warpgroups then divide the rows between them, and each runs the same stages.
Fewer than 64 rows are padded to 64.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping

from ....ir.expr import Apply, Dot, Expr, Index, Reduce, Ref, free_in
from ....ir.schedule import Assign, Control, Controller, Engine, Kernel, Stage, Store, extents_under
from ....ir.types import DType
from ....ir.walk import postorder, refs_in
from .transfers import Transfer, Unsupported, loads_of, stores_of

THREADS = 128  # in a warpgroup
MATRIX_ROWS = 64  # of one tensor-core instruction
_WIDEST_PRODUCT = 256
_WIDEST_ACCESS_BYTES = 16

_TOO_INEXACT = {"sin", "cos", "log1p", "pow"}  # with `approx_math`, for any result
_INEXACT = {"tanh", "log", "log2"}  # with `approx_math`, for an f32 result


class Plan:
    def __init__(self, kernel: Kernel, lengths: Mapping[Index, int]) -> None:
        self.lengths = lengths  # along the indices that `padding.py` has lengthened, the positions that count
        (self.top,) = kernel.nests
        self.kernel = kernel
        if any(0 in tensor.shape for tensor in (*kernel.reads, *kernel.writes)):
            raise Unsupported("it has an empty array")
        if self.top.scatters:
            raise Unsupported("it scatters")
        if any(tensor.dtype is DType.BOOL for tensor in kernel.writes):
            raise Unsupported("it stores bools")
        if len({stage.worker for stage in kernel.stages if stage.engine is not Engine.COPY}) > 1:
            raise Unsupported("its vector and matrix stages have different workers")
        self.extents = _extents(kernel)
        self.loads = {each.ref: each for each in loads_of(kernel, self.extents)}
        self.stores = {each.tensor: each for each in stores_of(kernel, self.extents)}

        values = self._in_registers()
        self.in_registers = set(values)
        self.rows = self._rows(values)
        height = self.extents[self.rows] if self.rows else 0
        self.is_padded = 0 < height < MATRIX_ROWS
        self.loads = {ref: self._routed(each) for ref, each in self.loads.items()}
        self.stores = {tensor: self._routed(each) for tensor, each in self.stores.items()}
        self.has_loader = any(load.is_early for load in self.loads.values())
        self.addressing = self._addressing()

        # Warps combine their parts of a reduction through one scratch area, which two warpgroups cannot share.
        reductions = (node for node in values if isinstance(node, Reduce | Dot) and self.wide(node.over))
        crosses_warps = any(self.rows in node.over or not self.wide(node.free) for node in reductions)
        self.workers = 2 if height and height % (2 * MATRIX_ROWS) == 0 and not crosses_warps else 1
        for node in values:
            self._check(node)

        operations = {node.op for node in values if isinstance(node, Apply)}
        self.is_narrow = all(tensor.dtype.is_narrow for tensor in kernel.writes)
        self.may_approximate = operations.isdisjoint(_TOO_INEXACT) and (
            self.is_narrow or operations.isdisjoint(_INEXACT)
        )

    def wide(self, indices: tuple[Index, ...]) -> tuple[Index, ...]:
        return tuple(index for index in indices if self.extents[index] > 1)

    def uses_tensor_cores(self, dot: Dot) -> bool:
        """A product whose operands span no more than two dimensions between them is a multiplication and a sum."""
        return len(self.wide(free_in([*dot.args, *dot.over]))) > 2

    def turns(self, loop: Controller) -> dict[Stage, Engine]:
        """The stages at whose end the two compute warpgroups swap engines, if they do in this loop.

        Left alone, they would run in step: both wait for the tensor cores, then both leave them idle. Half an
        iteration apart, one's vector stages overlap the other's matrix stages.
        """
        stages = [child for child in loop.body if isinstance(child, Stage)]
        computing = [stage for stage in stages if stage.engine is not Engine.COPY]
        copies = [statement for stage in stages if stage.engine is Engine.COPY for statement in stage.statements]
        are_early = all(isinstance(each, Assign) and self.loads[each.target].is_early for each in copies)
        if self.workers != 2 or loop.control is not Control.METAPIPE or len(stages) < len(loop.body) or not are_early:
            return {}
        following = [*computing[1:], *computing[:1]]
        ends = {
            stage: stage.engine
            for stage, after in zip(computing, following, strict=True)
            if stage.engine is not after.engine
        }
        products = [
            [node for node in postorder(stage.values) if isinstance(node, Dot)]
            for stage in ends
            if ends[stage] is Engine.MATRIX
        ]
        is_regular = all(len(dots) == 1 and self.uses_tensor_cores(dots[0]) for dots in products)
        return ends if is_regular and len(ends) == 2 and computing[0].engine is Engine.MATRIX else {}

    def vector_width(self, index: Index) -> int:
        """How many neighbours along a one-dimensional tile a thread holds, so that it moves them in one access."""
        transfers = [each for each in (*self.loads.values(), *self.stores.values()) if index in each.dims]
        transfers = [each for each in transfers if each.is_sliced]
        if not all(each.is_contiguous for each in transfers):
            return 1
        widest = _WIDEST_ACCESS_BYTES // max((each.tensor.dtype.size_bytes for each in transfers), default=4)
        return math.gcd(widest, self.extents[index] // THREADS, index.axis.size, *(each.pitch for each in transfers))

    def _routed(self, transfer: Transfer) -> Transfer:
        """Padded rows are made in registers, and odd ones are read there one by one: neither passes shared memory."""
        is_direct = self.rows in transfer.dims and (self.is_padded or not transfer.has_aligned_pairs)
        return dataclasses.replace(transfer, is_shared=False, is_early=False) if is_direct else transfer

    def _addressing(self) -> set[Ref]:
        """The scalars behind addresses and bounds, which the loading warpgroup computes for itself."""
        assigned = {
            each.target: each.value
            for stage in self.kernel.stages
            for each in stage.statements
            if isinstance(each, Assign)
        }
        bounds = [bound for controller in self.kernel.controllers for bound in controller.bounds]
        pending = refs_in(
            [*bounds, *(each for load in self.loads.values() if load.is_early for each in load.positions)]
        )
        needed = set()
        while pending:
            needed.add(ref := pending.pop())
            if ref not in assigned or any(self.wide(node.free) for node in postorder([assigned[ref]])):
                raise Unsupported(f"an address or a bound needs '{ref.name}', which is not computed from scalars")
            pending += [each for each in refs_in([assigned[ref]]) if each not in needed]
        return needed

    def _in_registers(self) -> list[Expr]:
        """Every value that threads hold: all but the shared tiles that only the tensor cores read."""
        computed = [value for stage in self.kernel.stages if stage.engine is not Engine.COPY for value in stage.values]
        nodes = list(postorder(computed))
        fed = (node for node in nodes if not (isinstance(node, Dot) and self.uses_tensor_cores(node)))
        read = {*computed, *(arg for node in fed for arg in node.args), *(each.ref for each in self.stores.values())}
        is_staged = {ref for ref, load in self.loads.items() if load.is_shared and ref not in read}
        nodes += postorder(each for load in self.loads.values() if not load.is_sliced for each in load.positions)
        return [node for node in dict.fromkeys([*nodes, *self.kernel.buffers]) if node not in is_staged]

    def _rows(self, values: list[Expr]) -> Index | None:
        spans = [
            self.wide(free_in([*node.args, *node.over]) if isinstance(node, Reduce) else node.free) for node in values
        ]
        if any(len(dims) > 2 for dims in spans):
            raise Unsupported("it has a tile of more than two dimensions")
        matrices = [dims for dims in spans if len(dims) == 2]
        if not matrices:
            if any(load.is_shared for load in self.loads.values()):
                raise Unsupported("a tensor-core product needs at least 64 rows")
            for index in {index for dims in spans for index in dims if self.extents[index] % THREADS}:
                raise Unsupported(
                    f"its tile along '{index}' has {self.extents[index]} positions, not a multiple of {THREADS}"
                )
            return None

        common = [index for index in matrices[0] if all(index in dims for dims in matrices)]
        if not common:
            raise Unsupported("its two-dimensional tiles have no index in common")
        reduced = {index for node in values if isinstance(node, Reduce | Dot) for index in node.over}
        products = [node for node in values if isinstance(node, Dot) and self.uses_tensor_cores(node)]
        columns = {each.dims[-1] for each in (*self.stores.values(), *self.loads.values()) if len(each.dims) == 2}

        def merit(index: Index) -> tuple[bool, ...]:
            is_in_computed = all(index in arg.free or arg in self.loads for dot in products for arg in dot.args)
            is_outer = all(index is not each.dims[-1] for each in self.stores.values() if len(each.dims) == 2)
            others = (self.extents[each] for dims in spans for each in dims if each is not index)
            return (
                all(extent % 8 == 0 for extent in others),
                index not in reduced,
                is_in_computed,
                self.extents[index] % MATRIX_ROWS == 0,
                is_outer,
                index not in columns,
            )

        rows = max(common, key=merit)
        if self.extents[rows] % MATRIX_ROWS and self.extents[rows] > MATRIX_ROWS:
            raise Unsupported(f"its tile along '{rows}' has {self.extents[rows]} rows, not a multiple of {MATRIX_ROWS}")
        for index in {index for dims in spans for index in dims if index is not rows and self.extents[index] % 8}:
            raise Unsupported(f"its tile along '{index}' has {self.extents[index]} columns, not a multiple of 8")
        return rows

    def _check(self, node: Expr) -> None:
        if isinstance(node, Reduce) and not node.combiner.is_builtin and self.wide(node.over):
            raise Unsupported(f"'{node.combiner.name}' is not one of add, mul, max and min")
        if isinstance(node, Dot) and self.uses_tensor_cores(node):
            self._check_product(node)

    def _check_product(self, dot: Dot) -> None:
        if dot.precision not in (DType.BF16, DType.F16):
            raise Unsupported(f"the tensor cores do not multiply {dot.precision} at full precision")
        left, right = sorted(dot.args, key=lambda arg: self.rows not in arg.free)
        depth = self.wide(dot.over)
        if len(depth) != 1 or any(len(self.wide(arg.free)) != 2 or depth[0] not in arg.free for arg in dot.args):
            raise Unsupported("a product is not one matrix by another")
        if self.rows not in left.free or self.rows in right.free:
            raise Unsupported("its products do not share their rows")
        if not (isinstance(right, Ref) and right in self.loads and self.loads[right].is_shared):
            raise Unsupported("the right operand of a product must be loaded into shared memory, not computed")
        if self.extents[depth[0]] % 16:
            raise Unsupported(f"a product sums {self.extents[depth[0]]} positions at a time, not a multiple of 16")
        if max(self.extents[index] for index in self.wide(right.free) if index not in depth) > _WIDEST_PRODUCT:
            raise Unsupported(f"a product is more than {_WIDEST_PRODUCT} columns wide")


def _extents(kernel: Kernel) -> Mapping[Index, int]:
    """The tile along each index, which must be the same wherever the index appears."""
    extents: dict[Index, int] = {}
    for node, around in kernel.walk():
        if isinstance(node, Controller):
            bound, indices = extents_under((*around, node)), [each.index for each in node.ranges]
            indices += [index for buffer in (*node.states, *node.buffers) for index in buffer.ref.indices]
        else:
            bound, values = extents_under(around), list(postorder(node.values))
            indices = [index for value in values for index in (*value.free, *getattr(value, "over", ()))]
            indices += [index for each in node.statements if isinstance(each, Store) for index in each.indices]
        for index in indices:
            if extents.setdefault(index, extent := bound.get(index, index.axis.size)) != extent:
                raise Unsupported(f"it cuts '{index}' into tiles of two different sizes")
    return extents
