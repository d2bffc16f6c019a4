"""The `lax` emitter: a kernel as loops over slices, on any device."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ....ir.analysis.summation import is_long_sum, most_plain_terms
from ....ir.expr import Apply, Combiner, Const, Dot, Expr, Index, Read, Ref, is_one_of
from ....ir.ops import DECODINGS
from ....ir.schedule import Assign, Combine, Control, Controller, Kernel, Stage, Store
from ....ir.types import DType, Tensor
from ....ir.walk import postorder
from ...evaluator import Array, Tile, Window, aligned, split_dot
from ..common.quantised import from_format, quantised_float, to_format
from ..common.scalars import OPERATIONS, REDUCERS, rounded
from ..common.stages import JaxEvaluator
from ..common.trips import Number, Stretch, Trips, repeat
from .double import EXACT_OPERATIONS, from_double, in_double, to_double
from .scatter import scattered

_THIN = 16  # XLA adds up a product with fewer rows or columns than this one term after another, and not in blocks


def emit(kernel: Kernel, tensors: Mapping[Tensor, Array], on_cpu: bool, in_order: bool = False) -> dict[Tensor, Array]:
    """Traces the kernel, and returns what it stores. If `in_order`, a scatter's updates meet in a fixed order."""
    is_old_cpu = on_cpu and jax.__version_info__ < (0, 11)
    return _Emitter({tensor: tensors[tensor] for tensor in kernel.reads}, is_old_cpu, on_cpu, in_order).kernel(kernel)


class _Carried(NamedTuple):
    results: dict[str, Array]  # the arrays that the controller stores into, by name
    states: list[Array]
    queues: list[list[Array]]  # for each buffer that is loaded ahead, its filled slots, oldest first


class _Emitter:
    def __init__(self, operands: Mapping[Tensor, Array], is_old_cpu: bool, on_cpu: bool, in_order: bool) -> None:
        self._is_old_cpu = is_old_cpu
        self._in_order = in_order
        self.on_cpu = on_cpu
        self.operands = {tensor: self.packed(array) for tensor, array in operands.items()}

    def kernel(self, kernel: Kernel) -> dict[Tensor, Array]:
        results = {each.name: self.packed(jnp.zeros(each.shape, each.dtype.numpy)) for each in kernel.writes}
        results |= {each.name: self.operands[base].reshape(each.shape) for each, base in kernel.in_place.items()}
        self._controller(kernel.top, {}, {}, results)
        return {tensor: self.unpacked(results[tensor.name], tensor) for tensor in kernel.writes}

    def packed(self, array: Array) -> Array:
        """Before JAX 0.11, the CPU compiler converts a whole bf16 array on every trip to slice it, but not integers.

        It still does so with quantised floats.
        """
        if self.on_cpu and (dtype := quantised_float(array)):
            return lax.bitcast_convert_type(array, jnp.dtype(f"uint{dtype.bits}"))
        return (
            lax.bitcast_convert_type(array, jnp.uint16) if self._is_old_cpu and array.dtype == jnp.bfloat16 else array
        )

    def unpacked(self, array: Array, tensor: Tensor) -> Array:
        is_packed = tensor.dtype.is_float and jnp.issubdtype(array.dtype, jnp.unsignedinteger)
        return lax.bitcast_convert_type(array, tensor.dtype.numpy) if is_packed else array

    def _controller(
        self, controller: Controller, windows: Mapping[Index, Window], refs: dict[Ref, Tile], results: dict[str, Array]
    ) -> None:
        """Adds the controller's final states to `refs`, and its stores to `results`."""
        outside = _Tiles(self, windows, refs)
        trips = Trips(controller, outside, lambda tensor, place: self.operands[tensor][tuple(place)])
        states = [
            outside.held(each.ref, *outside.evaluate([each.initial])) for each in controller.states if each.initial
        ]
        stored = [each.tensor.name for each in controller.stores]
        doubled = [name for name in _long_sums(controller) if results[name].dtype == jnp.float32]
        results.update({name: to_double(results[name]) for name in doubled})
        slots = {buffer.ref: buffer.slots for buffer in controller.buffers}
        ahead = [each for each in _early_loads(controller) if slots[each.target] > 1]

        def load(statement: Assign, trip: Number) -> Array:
            there = _Tiles(self, {**windows, **trips.windows(trip)}, refs)
            with jax.named_scope(next(each.name for each in controller.stages if statement.target in each.produces)):
                return there.held(statement.target, *there.compute([statement.value])).array

        def iteration(stretch: Stretch, trip: Number, carried: _Carried) -> _Carried:
            inner = dict(refs)
            here = _Tiles(self, {**windows, **trips.windows(trip, stretch.is_masked)}, inner, stretch.is_interior)
            for each, array in zip(controller.states, carried.states, strict=True):
                inner[each.ref] = Tile(here.dims(each.ref.indices), array)
            queues = []
            for statement, (oldest, *younger) in zip(ahead, carried.queues, strict=True):
                inner[statement.target] = Tile(here.dims(statement.target.indices), oldest)
                queues.append([*younger, load(statement, trip + len(younger) + 1)])
            written, updates = dict(carried.results), dict[Ref, Array]()
            for child in controller.body:
                if isinstance(child, Controller):
                    self._controller(child, here.windows, inner, written)
                elif not any(statement in ahead for statement in child.statements):
                    with jax.named_scope(child.name):
                        self._stage(child, here, inner, written, updates)
            return _Carried(written, [updates[each.ref] for each in controller.states], queues)

        queues = [[load(each, trips.start + slot) for slot in range(slots[each.target] - 1)] for each in ahead]
        carried = _Carried({name: results[name] for name in stored}, [state.array for state in states], queues)
        for stretch in trips.stretches(split_ragged=False):
            carried = repeat(stretch.start, stretch.stop, functools.partial(iteration, stretch), carried)
        results.update(carried.results | {name: from_double(carried.results[name]) for name in doubled})
        for each, state, array in zip(controller.states, states, carried.states, strict=True):
            refs[each.ref] = Tile(state.dims, array)

    def _stage(
        self, stage: Stage, here: _Tiles, refs: dict[Ref, Tile], results: dict[str, Array], updates: dict[Ref, Array]
    ) -> None:
        for statement, value in zip(stage.statements, here.compute(stage.values), strict=True):
            if isinstance(statement, Combine):
                tensor, dims = statement.tensor, here.dims(statement.indices)
                counts = here.covering(here.node(Const(True), []), statement.indices, Const(False))
                *positions, values, counts = (
                    here.spread(each, dims) for each in (*here.evaluate(statement.positions), value, counts)
                )
                array, values = results[tensor.name], here.narrowed(values, tensor.dtype)
                is_moved = statement.op == "replace"  # which needs no arithmetic, so the array can stay packed
                array, values = (array, self.packed(values)) if is_moved else (self.unpacked(array, tensor), values)
                array = scattered(array, statement.op, positions, values, counts, self._in_order)
                results[tensor.name] = self.packed(array)
            elif isinstance(statement, Store):
                indices, name = statement.indices, statement.tensor.name
                tile = here.narrowed(here.spread(value, here.dims(indices)), statement.tensor.dtype)
                starts = [here.integer(here.window(index).start) for index in indices]
                if self._is_old_cpu and tile.dtype == jnp.float32:
                    tile = rounded(tile)  # that compiler also ignores barriers, and would fuse into the next kernel
                tile = self.packed(tile.reshape(here.shape(indices)))
                if any(here.window(index).valid_start is not None for index in indices):
                    # Under a state, a tile that has slid back has wrong values where it covers its neighbour.
                    counts = here.spread(
                        here.covering(here.node(Const(True), []), indices, Const(False)), here.dims(indices)
                    )
                    old = lax.dynamic_slice(results[name], starts, tile.shape, allow_negative_indices=False)
                    tile = jnp.where(counts.reshape(tile.shape), tile, old)
                results[name] = lax.dynamic_update_slice(results[name], tile, starts, allow_negative_indices=False)
            elif isinstance(statement, Assign):
                refs[statement.target] = here.held(statement.target, value)
            else:
                updates[statement.target] = here.held(statement.target, value).array


def _long_sums(controller: Controller) -> list[str]:
    """The arrays that it only scatters into, with so many terms that they are kept in float64 meanwhile."""
    stores = controller.stores
    return [each.tensor.name for each in stores] if all(map(is_long_sum, stores)) else []


def _early_loads(controller: Controller) -> list[Assign]:
    """The loads of a metapipeline that need nothing from the iteration, and so can run ahead of it."""
    if controller.control is not Control.METAPIPE or any(each.trips == 0 for each in controller.ranges):
        return []
    stages = [child for child in controller.body if isinstance(child, Stage) and not child.consumes]
    statements = [stage.statements[0] for stage in stages if len(stage.statements) == 1]
    return [each for each in statements if isinstance(each, Assign) and isinstance(each.value, Read)]


class _Tiles(JaxEvaluator):
    operations = {**OPERATIONS, **EXACT_OPERATIONS}  # noqa: RUF012

    def __init__(
        self, emitter: _Emitter, windows: Mapping[Index, Window], refs: Mapping[Ref, Tile], interior: bool = False
    ) -> None:
        super().__init__(windows, refs, interior)
        self._emitter = emitter
        self._is_strict = False

    def compute(self, values: list[Expr]) -> list[Tile]:
        """A copy leaves narrow floats as they are: XLA would not see that our conversions cancel."""
        match values:
            case [Read(tensor) as node] if tensor.dtype.is_narrow and not node.is_guarded:
                return [self.read(node, self.evaluate(node.args))]
            case [Ref(stored=dtype) as node] if dtype.is_narrow:
                return [self.refs[node]]
        self._is_strict = any(map(_is_strict_product, postorder(values)))
        return super().compute(values)

    def to_keep_apart(self, values: list[Expr]) -> set[Expr]:
        """XLA regroups products and constant terms, and may compute a value for each reader, fused another way."""
        floats = (node for node in postorder(values) if isinstance(node, Apply) and node.dtype is DType.F32)
        return {
            node
            for node in floats
            if node.op in ("mul", *DECODINGS)
            or (node.op in ("add", "sub") and any(isinstance(arg, Const) for arg in node.args))
        }

    def widen(self, tile: Tile) -> Tile:
        is_slow = self._emitter.on_cpu and quantised_float(tile.array)
        return Tile(tile.dims, rounded(from_format(tile.array))) if is_slow else super().widen(tile)

    def narrowed(self, array: Array, dtype: DType) -> Array:
        if array.dtype == dtype.numpy:
            return array
        array = self.widen(Tile((), array)).array
        if dtype.is_quantised and dtype.is_float:
            return to_format(array, dtype)
        # XLA may drop a conversion along with the one that undoes it.
        return (self.elementwise(f"round_{dtype}", [array]) if dtype.is_narrow else array).astype(dtype.numpy)

    def positions(self, index: Index) -> Array:
        start, shape = self.integer(self.window(index).start), self.shape(self.dims([index]))
        return start + lax.iota(jnp.int32, shape[0]) if shape else start

    def read(self, node: Read, positions: list[Tile]) -> Tile:
        """A slice where the index map allows one, and a gather from that slice for the rest."""
        array, dims = self._emitter.operands[node.tensor], self.dims(node.free)
        if array.size == 0 or 0 in self.shape(dims):
            return Tile(dims, jnp.zeros(self.shape(dims), node.tensor.dtype.numpy))
        starts, extents, remaining, sliced = [], [], [], []
        for arg, position, size in zip(node.args, positions, array.shape, strict=True):
            if not position.dims:
                start, extent = position.array, 1
            elif isinstance(arg, Index) and arg.axis.size <= size:
                start, extent = self.integer(self.window(arg).start), self.window(arg).extent
                remaining.append(Tile(position.dims, lax.iota(jnp.int32, extent)))
                sliced.append(arg)
            else:
                start, extent = self.integer(0), size
                remaining.append(position)
            starts.append(start)
            extents.append(extent)
        tile = lax.dynamic_slice(array, starts, extents, allow_negative_indices=False)
        tile = tile.reshape([extent for extent, position in zip(extents, positions, strict=True) if position.dims])
        if sliced != list(dims) or len(remaining) > len(sliced):
            tile = tile.at[tuple(self.spread(each, dims) for each in remaining)].get(mode="clip")
        return Tile(dims, self._emitter.unpacked(tile, node.tensor))

    def elementwise(self, op: str, arrays: Sequence[Array]) -> Array:
        result = super().elementwise(op, arrays)
        if op in ("exp", "exp2") and self._emitter.on_cpu and jax.__version_info__ < (0, 11, 2):
            # That XLA makes garbage of the exponential of a NaN which it can foresee, as in -inf - -inf.
            return jnp.where(arrays[0] != arrays[0], arrays[0], result)
        return result

    def align(self, tile: Tile, dims: tuple[Index, ...]) -> Array:
        return aligned(tile, dims)

    def spread(self, tile: Tile, dims: tuple[Index, ...]) -> Array:
        return jnp.broadcast_to(aligned(tile, dims), self.shape(dims))

    def reduce(self, combiner: Combiner, arrays: Sequence[Array], axes: tuple[int, ...]) -> list[Array]:
        identity = [self.constant(each) for each in combiner.identity]
        if not combiner.is_predefined and math.prod(arrays[0].shape[axis] for axis in axes) > most_plain_terms(False):
            return self.reduce_in_tree(combiner, arrays, axes, jnp)  # XLA would take the terms in one by one
        if not combiner.is_builtin:
            return list(lax.reduce(list(arrays), identity, functools.partial(self.merge, combiner), axes))
        (array,) = arrays
        result = REDUCERS[combiner.name](array, axis=axes, initial=combiner.identity[0].value)
        if self._emitter.on_cpu and combiner.name in ("max", "min") and array.dtype == jnp.float32:
            # XLA's library for reductions on a CPU can lose a NaN.
            result = jnp.where(jnp.any(array != array, axis=axes), jnp.nan, result)
        return [result]

    def dot(self, precision: DType, left: Tile, right: Tile, over: tuple[Index, ...]) -> Tile:
        batch, rows, columns = split_dot(left, right, over)
        places = tuple(
            tuple([tile.dims.index(index) for index in group] for tile in (left, right)) for group in (over, batch)
        )
        dims, on_cpu = (*batch, *rows, *columns), self._emitter.on_cpu
        multiply = functools.partial(lax.dot_general, dimension_numbers=places, precision=lax.Precision.HIGHEST)  # type: ignore[arg-type]
        height, width, depth = (math.prod(self.shape(group)) for group in (rows, columns, over))
        is_long = min(height, width) < _THIN and depth > most_plain_terms(precision.is_narrow)
        # Tensor cores add up alike at any shape, and as a generated kernel does.
        if precision.is_float and (is_long or (self._is_strict and (on_cpu or not precision.is_narrow))):
            return Tile(dims, in_double(multiply)(left.array, right.array))
        # The operands hold values of their precision already. A CPU multiplies them fastest as they are, in f32.
        operands = (each.array.astype((precision.computed if on_cpu else precision).numpy) for each in (left, right))
        return Tile(dims, multiply(*operands, preferred_element_type=precision.computed.numpy))


def _is_strict_product(node: Expr) -> bool:
    return is_one_of(node, "strict") and isinstance(node.args[0], Dot)
