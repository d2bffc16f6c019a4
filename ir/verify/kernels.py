"""The rules inside a kernel: of its controllers, buffers, stages and stores."""

from __future__ import annotations

from collections.abc import Iterable

from ..analysis.crossing import summed_indices
from ..errors import Span
from ..expr import Dot, Index, Ranked, Read, Reduce, Ref, TileEnd, is_one_of
from ..schedule import Assign, Combine, Control, Controller, Engine, Kernel, Send, Stage, Store, Update, engine_for
from ..types import DType, Tensor
from ..walk import postorder
from .checks import (
    Invalid,
    are_alike,
    are_distinct,
    check_collective,
    check_fills,
    check_operand,
    check_scatter,
    check_written,
    require,
)
from .order import grid_fault, pipeline_fault

_BACKWARD = "only a loop with one range, and a state, can run backward"


class KernelVerifier:
    def __init__(self, tensors: set[Tensor]) -> None:
        self._tensors = tensors
        self._stage_names: set[str] = set()
        self._stored: dict[Tensor, tuple[Controller, ...]] = {}  # and the controllers around each store
        self._names: set[str] = set()
        self._is_in_place = False
        self._summed: dict[Tensor, tuple[Index, ...]] = {}  # what it accumulates, and what each addend sums over

    def kernel(self, kernel: Kernel) -> None:
        require(kernel.writes, f"kernel '{kernel.name}' stores nothing", kernel.span)
        for tensor, source in kernel.in_place.items():
            require(source in self._tensors, f"'{source.name}' is not available here", kernel.span)
            require(are_alike(tensor, source), f"'{tensor.name}' cannot take the place of '{source.name}'", kernel.span)
        if kernel.overwrites:
            is_lone = [type(store) for store in kernel.top.stores] == [Combine] and not kernel.accumulates
            require(is_lone, "a kernel that overwrites has one scatter, and no other store", kernel.span)
            self._is_in_place = True
        for tensor in kernel.accumulates:
            match [store for store in kernel.top.stores if store.tensor == tensor]:
                case [Combine(op="add", value=addend)] if tensor.dtype is DType.F32:
                    self._summed[tensor] = summed_indices(kernel.assignments.get(addend, addend))
                case _:
                    raise Invalid(f"'{tensor.name}' must be f32, and have one `scatter add`", kernel.span)
        self._controller(kernel.top, (), filled=set())
        if fault := grid_fault(kernel):
            raise Invalid(fault, kernel.span)
        for stage, reason in filter(None, map(pipeline_fault, kernel.controllers)):
            raise Invalid(reason, stage.span)

    def _controller(self, controller: Controller, outer: tuple[Controller, ...], filled: set[Ref]) -> None:
        span = controller.span
        around = (*outer, controller)
        require(are_distinct(_bound_by(around)), "an index is bound by two loops; write the inner one as i'", span)
        require(all(each.tile >= 1 for each in controller.ranges), "a tile has at least one position", span)
        if controller.control is Control.PARALLEL:
            require(not controller.states, "a parallel controller cannot carry a state", span)
        for part in (each.part for each in controller.ranges if each.part):
            is_dealt = any(each.index is part and each.tile == 1 for loop in outer for each in loop.ranges)
            require(is_dealt, f"'{part}' must be bound further out, one position at a time", span)
            require(len(controller.ranges) == 1 and not controller.stores, "only a plain sweep can have parts", span)
        if any(each.listed or each.is_backward for each in controller.ranges):
            self._order(controller, outer)
        skips = any(each.skips for each in controller.ranges)
        stores = any(store.tensor not in self._summed for store in controller.stores)
        require(not (stores and skips), "a loop that stores must visit every tile", span)
        if controller.bounds:
            self._bounds(controller, _bound_by(outer), filled)
        for buffer in (*controller.states, *controller.buffers):
            name = buffer.ref.name
            require(name not in self._names, f"two buffers are called '{name}'", buffer.span)
            require(buffer.slots >= 1, f"'{name}' needs at least one slot", buffer.span)
            require(are_distinct(buffer.ref.indices), f"'{name}' has an index twice", buffer.span)
            self._names.add(name)
        for state in controller.states:
            name = state.ref.name
            require(state.initial and state.initial.dtype is state.ref.stored, f"'{name}' starts amiss", state.span)
            varying = set(state.ref.indices) & set(_bound_by([controller]))
            require(not varying, f"the state '{name}' has an index of its own loop", state.span)

        inside = filled | {state.ref for state in controller.states}
        unwritten = {buffer.ref: buffer for buffer in (*controller.states, *controller.buffers)}
        for child in controller.body:
            if isinstance(child, Controller):
                self._controller(child, around, set(inside))
                inside.update(state.ref for state in child.states)
                continue
            self._stage(child, around, inside)
            for statement in child.statements:
                if not isinstance(statement, Store):
                    name, declared = statement.target.name, unwritten.pop(statement.target, None)
                    require(declared, f"'{name}' must be written once, by a stage of its own controller", child.span)
                    is_state = declared is not None and declared.initial is not None
                    require(is_state == isinstance(statement, Update), "`next` is for states, and only them", span)
            inside.update(child.produces)
        for ref, buffer in unwritten.items():
            raise Invalid(f"no stage writes '{ref.name}'", buffer.span)

    def _order(self, controller: Controller, outer: tuple[Controller, ...]) -> None:
        span, trips = controller.span, {each.index: each.trips for loop in outer for each in loop.ranges}
        is_plain = not controller.bounds and not any(each.part for each in controller.ranges)
        require(is_plain, "a loop that is listed, or runs backward, has no bounds and no parts", span)
        for each, listed in ((each, each.listed) for each in controller.ranges if each.listed):
            require(not each.is_backward, "a list gives the order of its tiles", span)
            require(not listed.counts or len(controller.ranges) == 1, "only a lone range can have counts", span)
            require(trips.keys() >= set(listed.per), "a list has a row for each tile of outer loops only", span)
            for tensor, length in zip(listed.tensors, (each.trips, 2), strict=False):
                shape = (*map(trips.__getitem__, listed.per), length)
                require(tensor in self._tensors, f"'{tensor.name}' is not available here", span)
                message = f"for these tiles, '{tensor.name}' must be i32 of the shape {list(shape)}"
                require((tensor.dtype, tensor.shape) == (DType.I32, shape), message, span)
        is_alone = len(controller.ranges) == 1 or not any(each.is_backward for each in controller.ranges)
        require(is_alone and (controller.states or not controller.ranges[0].is_backward), _BACKWARD, span)

    def _bounds(self, controller: Controller, outer: list[Index], filled: set[Ref]) -> None:
        span = controller.span
        skips = any(each.visited for each in controller.ranges)
        require(len(controller.ranges) == 1, "only a controller with one range can have bounds", span)
        require(skips or not controller.ranges[0].gap, "a gap lies within a range that is visited", span)
        for bound in controller.bounds:
            require(bound.dtype is DType.I32 and not bound.free, "a bound is an i32 scalar", span)
        for node in postorder(controller.bounds):
            require(not isinstance(node, Read | Reduce | Dot | Index), "a bound cannot load or reduce", span)
            require(not isinstance(node, TileEnd) or node.index in outer, "a bound may use outer tiles only", span)
            require(not isinstance(node, Ref) or node in filled, "a bound reads a buffer before it is filled", span)

    def _store(self, store: Store, around: tuple[Controller, ...], span: Span | None) -> None:
        name = store.tensor.name
        require(isinstance(store.value, Ref), "a store copies a buffer", span)
        own = (*store.indices, *self._summed.get(store.tensor, ()))
        repeats = [index for index in _bound_by(around) if index not in own and index.axis.size != 1]
        require(not repeats, f"'{name}' is stored in a loop over an axis it lacks", span)
        if isinstance(store, Send):
            check_collective(store.collective, span)
        if not isinstance(store, Combine):
            check_written(
                store.collective.source if isinstance(store, Send) else store.tensor, store.indices, store.value, span
            )
            require(store.tensor not in self._stored, f"'{name}' is stored twice", span)
            self._stored[store.tensor] = around
            return
        check_scatter(store.tensor, store, span)
        require(
            all(isinstance(each, Index | Ref) for each in store.positions), "a position is an index or a buffer", span
        )
        if store.tensor in self._summed:
            return
        shared = [each for each in around if each in self._stored.get(store.tensor, ())]
        is_after = bool(shared) and shared[-1].control is Control.SEQUENTIAL and not _bound_by(shared)
        require(
            is_after or self._is_in_place,
            f"all of '{name}' must be stored first, under a `sequential` without a range",
            span,
        )
        is_in_order = all(each.control is not Control.PARALLEL for each in around)
        may_be_parallel = store.is_slice or self._is_in_place  # the updates then arrive in any order
        require(is_in_order or may_be_parallel, "a scatter whose updates may meet runs in order", span)

    def _stage(self, stage: Stage, around: tuple[Controller, ...], filled: set[Ref]) -> None:
        span = stage.span
        for store in (each for each in stage.statements if isinstance(each, Store)):
            self._store(store, around, span)
        require(stage.units != 0, "a stage needs at least one unit", span)
        require(stage.engine is Engine.MATRIX or not stage.array, "only a matrix stage has an array of units", span)
        require(len(stage.array) <= 3, "an array has at most three sides: `* rows * columns * depth`", span)
        require(stage.name not in self._stage_names, f"two stages are called '{stage.name}'", span)
        self._stage_names.add(stage.name)
        for ref in stage.consumes:
            require(ref in filled, f"stage '{stage.name}' reads '{ref.name}' before it is filled", span)
        for statement in stage.statements:
            if not isinstance(statement, Store):
                target = statement.target
                check_fills(target.name, target.stored, target.indices, statement.value, span)
            require(stage.engine is engine_for(statement), f"this needs a {engine_for(statement).value} stage", span)
        loads = [statement.value for statement in stage.statements if isinstance(statement, Assign)]
        for node in postorder(stage.values):
            check_operand(node, self._tensors, span)
            require(not isinstance(node, Read) or node in loads, "off-chip data must be copied to a buffer", span)
            require(not isinstance(node, Ranked), "only a graph has `ranked`", span)
            require(not isinstance(node, TileEnd), "`first` and `last` belong in a loop's bounds", span)
            if isinstance(node, Dot):
                are_ready = all(
                    isinstance(arg, Ref) and (arg.stored is node.precision or node.is_eight_bit) for arg in node.args
                )
                require(are_ready, f"the operands of this product must be {node.precision} buffers", span)
        users = [*stage.values, *(arg for node in postorder(stage.values) if node not in loads for arg in node.args)]
        is_astray = any(is_one_of(each, "or_zero") for each in users)
        require(not is_astray, "`or_zero` is a whole position of a load", span)
        for ref in stage.consumes:
            require(not _is_recut(ref, around), f"'{ref.name}' was filled outside a loop that cuts it", span)


def _is_recut(ref: Ref, around: tuple[Controller, ...]) -> bool:
    """Whether a loop between the buffer's controller and this stage binds one of the buffer's indices."""
    for controller in reversed(around):
        inner_states = [state for child in controller.body if isinstance(child, Controller) for state in child.states]
        if any(buffer.ref is ref for buffer in (*controller.states, *controller.buffers, *inner_states)):
            return False
        if any(each.index in ref.indices for each in controller.ranges):
            return True
    return False


def _bound_by(controllers: Iterable[Controller]) -> list[Index]:
    return [each.index for controller in controllers for each in controller.ranges]
