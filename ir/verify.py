"""The rules that every program keeps, after every pass and after every edit by hand."""

from __future__ import annotations

from collections.abc import Iterable
from typing import assert_never

from .divergence import divergence
from .errors import Span
from .expr import Apply, Dot, Expr, Index, Read, Reduce, Ref, TileEnd
from .graph import Definition, Nest, Scatter
from .lineage import Lineage
from .memory import may_be_resident, places_in_memory, unsafe_overwrites
from .mesh import MOST_DEVICES, Collective, Piece, devices_in, whole_axis
from .program import Loop, Program, Release, SpatialKernel, Step, View, all_steps
from .rounding import breaches
from .schedule import Assign, Combine, Control, Controller, Kernel, Send, Stage, Store, Update, engine_for
from .types import DType, Tensor
from .walk import postorder


class Invalid(Exception):
    """A broken rule. The parser turns this into an `Error`; after one of our passes, it is a fault of that pass."""

    def __init__(self, message: str, span: Span | None) -> None:
        super().__init__(message)
        self.span = span


def verify(program: Program) -> None:
    _Verifier().program(program)


def verify_rounding(program: Program) -> None:
    """The further rules of a graph whose nests are settled. A saved file need not keep them: it is repaired."""
    for breach in breaches(Lineage(program)):
        raise Invalid(f"'{breach.value.tensor.name}' has two values: {breach.reason}", breach.value.span)


def _require(holds: object, message: str, span: Span | None) -> None:
    if not holds:
        raise Invalid(message, span)


def _are_distinct(items: Iterable[object]) -> bool:
    listed = list(items)
    return len(set(listed)) == len(listed)


def _is_alike(one: Tensor, other: Tensor) -> bool:
    return (one.dtype, one.size_bytes) == (other.dtype, other.size_bytes)


class _Verifier:
    def __init__(self) -> None:
        self._names: set[str] = set()
        self._step_names: set[str] = set()

    def program(self, program: Program) -> None:
        span = program.span
        _require(not (program.nests and program.kernels), "a program holds nests or kernels, not both", span)
        _require(program.outputs and _are_distinct(program.outputs), "the outputs must be distinct tensors", span)
        visible: set[Tensor] = set()
        self._define((*program.ranks, *program.inputs), visible, span)
        _require(devices_in(program.mesh) <= MOST_DEVICES, f"a mesh has at most {MOST_DEVICES:,} devices", span)
        for tensor in (*program.inputs, *program.outputs):
            _cut_once(tensor, span)
        for sample in program.samples:
            is_input = sample.tensor in program.arguments
            _require(is_input, f"'{sample.tensor.name}' has a sample but is no input", sample.span)
            _definition(sample, set())
        self._region(program.body, visible, releasable=set())
        written = {tensor for step in program.body if not isinstance(step, Loop) for tensor in step.writes}
        for output in program.outputs:
            _require(output in written & visible, f"no kernel leaves the output '{output.name}' as declared", span)
        _require(set(program.donated) <= set(program.inputs), "only an input can be donated", span)
        for step, refusal in unsafe_overwrites(program).items():
            raise Invalid(f"'{step.writes[0].name}' cannot be updated in place: {refusal.reason}", step.span)
        if program.mesh:
            _agreed(program)

    def _define(self, tensors: Iterable[Tensor], visible: set[Tensor], span: Span | None) -> None:
        for tensor in tensors:
            _require(tensor.name not in self._names, f"'{tensor.name}' is defined twice", span)
            self._names.add(tensor.name)
            visible.add(tensor)

    def _region(self, body: Iterable[Step], visible: set[Tensor], releasable: set[Tensor]) -> None:
        for step in body:
            if isinstance(step, Nest | Kernel | SpatialKernel):
                _require(step.name not in self._step_names, f"two kernels are called '{step.name}'", step.span)
                self._step_names.add(step.name)
            match step:
                case Nest():
                    self._nest(step, visible)
                case Kernel():
                    _KernelVerifier(visible).kernel(step)
                    self._define(step.writes, visible, step.span)
                case SpatialKernel():
                    self._spatial_kernel(step, visible)
                case Loop():
                    self._loop(step, visible)
                case View():
                    tensor, source = step.tensor, step.source
                    _require(source in visible, f"'{source.name}' is not available here", step.span)
                    _require(_is_alike(tensor, source), "a view has the type and the size of its source", step.span)
                    self._define([tensor], visible, step.span)
                case Collective():
                    _require(step.source in visible, f"'{step.source.name}' is not available here", step.span)
                    _exchanged(step, step.span)
                    self._define(step.writes, visible, step.span)
                case Release():
                    for tensor in step.tensors:
                        _require(tensor in releasable, f"'{tensor.name}' is not this region's to release", step.span)
                        releasable.remove(tensor)
                        visible.remove(tensor)
                case _:
                    assert_never(step)
            releasable.update(step.writes)

    def _spatial_kernel(self, kernel: SpatialKernel, visible: set[Tensor]) -> None:
        span, steps, resident = kernel.span, list(all_steps(kernel.body)), set(kernel.resident)
        is_plain = kernel.nests and all(isinstance(step, Kernel | Loop | View) for step in steps)
        _require(is_plain, f"kernel '{kernel.name}' must hold tiled nests, and otherwise only loops and views", span)
        self._region(kernel.body, visible, releasable=set())
        own = set(may_be_resident(kernel.body))
        for tensor in kernel.resident:
            _require(tensor in own, f"'{tensor.name}' cannot be resident: it is scattered, or from outside", span)
        for group in places_in_memory(kernel.body):
            names = ", ".join(sorted(f"'{tensor.name}'" for tensor in group))
            _require(group <= resident or group.isdisjoint(resident), f"all or none of {names} are resident", span)
        visible -= resident

    def _nest(self, nest: Nest, visible: set[Tensor]) -> None:
        _require(nest.writes, f"nest '{nest.name}' stores nothing", nest.span)
        if nest.scatter:
            self._scatter(nest, nest.scatter, visible)
        for definition in nest.definitions:
            _definition(definition, visible)
            if definition.stored:
                self._define([definition.tensor], visible, definition.span)
            else:  # several nests may each compute the same local value
                name = definition.tensor.name
                is_new = definition.tensor not in visible and name not in self._names
                _require(is_new, f"'{name}' is defined twice", definition.span)
                visible.add(definition.tensor)
        visible.difference_update(definition.tensor for definition in nest.definitions if not definition.stored)

    def _scatter(self, nest: Nest, scatter: Scatter, visible: set[Tensor]) -> None:
        *others, start = nest.definitions
        _require(nest.writes == (start.tensor,), "a nest with a scatter stores only its last definition", nest.span)
        _require(not others or nest.scatters_a_slice, "only a scatter at scalar positions has local values", nest.span)
        _require(nest.overwrites in (None, nest.base), "only a plain copy can be made in place", nest.span)
        _scattered(start.tensor, scatter, nest.span)
        for exprs, local in (([start.body, *scatter.positions], []), ([scatter.value], others)):
            for node in postorder(exprs):
                _require(not isinstance(node, Ref | TileEnd), "only a kernel has tiles", nest.span)
                if not (isinstance(node, Read) and any(node.tensor == each.tensor for each in local)):
                    _operand(node, visible, nest.span)

    def _loop(self, loop: Loop, visible: set[Tensor]) -> None:
        span, control = loop.span, loop.control
        for carry in loop.carried:
            _require(carry.initial in visible, f"'{carry.initial.name}' is not defined before the loop", span)
        self._define(loop.writes, visible, span)
        inside = set(visible)
        if loop.over:
            _require(control.dtype is DType.I32 and not control.axes, "a loop's counter is an i32 scalar", span)
            self._define([control], inside, span)
        else:
            is_condition = control in loop.writes and control.dtype is DType.BOOL and not control.axes
            _require(is_condition, "the condition of a `while` is a carried bool scalar", span)
        self._region(loop.body, inside, releasable=set())
        for carry in loop.carried:
            _require(carry.next in inside, f"'{carry.next.name}' is not defined at the end of the loop", span)
            types = {(tensor.dtype, tensor.axes) for tensor in (carry.tensor, carry.initial, carry.next)}
            _require(len(types) == 1, f"the carried '{carry.tensor.name}' changes its type", span)


def _agreed(program: Program) -> None:
    """Devices that left a loop at different times would wait for each other for ever."""
    varying = divergence(program)
    loops = (step for step in all_steps(program.body) if isinstance(step, Loop))
    places = {loop.control: loop.span for loop in loops} | dict.fromkeys(program.outputs, program.span)
    for tensor, span in places.items():
        for name in sorted(side.name for side in varying[tensor]):
            raise Invalid(
                f"'{tensor.name}' differs along '{name}', but has no piece on it: a collective is missing", span
            )


def _cut_once(tensor: Tensor, span: Span | None) -> None:
    sides = (axis.side for axis in tensor.axes if isinstance(axis, Piece))
    _require(_are_distinct(sides), f"'{tensor.name}' has two axes on one side of the mesh", span)


def _exchanged(collective: Collective, span: Span | None) -> None:
    tensor, source = collective.tensor, collective.source
    shapes = []
    for each, place in ((tensor, collective.scattered), (source, collective.gathered)):
        _cut_once(each, span)
        shapes.append([whole_axis(axis) if at == place else axis for at, axis in enumerate(each.axes)])
    is_alike = tensor.dtype is source.dtype and shapes[0] == shapes[1]
    _require(is_alike, "a collective changes only which axis is cut along its side", span)
    _require(collective.gathered is None or tensor.axes != source.axes, "this collective would move nothing", span)
    is_number = tensor.dtype is not DType.BOOL and not tensor.dtype.is_eight_bit
    _require(collective.gathered is not None or is_number, f"devices cannot add up {tensor.dtype}", span)


def _definition(definition: Definition, visible: set[Tensor]) -> None:
    span = definition.span
    _written(definition.tensor, definition.indices, definition.body, span)
    for node in postorder([definition.body]):
        _require(not isinstance(node, Ref | TileEnd) and not _is_edge(node), "only a kernel has tiles", span)
        _operand(node, visible, span)


def _written(tensor: Tensor, indices: tuple[Index, ...], value: Expr, span: Span | None) -> None:
    has_own_indices = tuple(index.axis for index in indices) == tensor.axes and _are_distinct(indices)
    _require(has_own_indices, f"'{tensor.name}' must be written at one index for each of its axes", span)
    _fills(tensor.name, tensor.dtype, indices, value, span)


def _scattered(tensor: Tensor, scatter: Scatter | Combine, span: Span | None) -> None:
    _require(tensor.axes and len(scatter.positions) == len(tensor.axes), "a scatter has a position for each axis", span)
    _require(_are_distinct(scatter.indices), "a scatter goes over distinct indices", span)
    _require(scatter.op == "replace" or tensor.dtype is not DType.BOOL, "bools can only be replaced", span)
    _fills(tensor.name, tensor.dtype, scatter.indices, scatter.value, span)
    for position in scatter.positions:
        _fills("a position", DType.I32, scatter.indices, position, span)


def _fills(name: str, dtype: DType, indices: tuple[Index, ...], value: Expr, span: Span | None) -> None:
    _require(value.dtype is dtype.computed, f"'{name}' holds {dtype} but is given {value.dtype}", span)
    for index in value.free:
        _require(index in indices, f"the value of '{name}' varies with '{index}', which it does not have", span)


def _operand(node: Expr, visible: set[Tensor], span: Span | None) -> None:
    if isinstance(node, Read):
        _require(node.tensor in visible, f"'{node.tensor.name}' is not available here", span)
    if isinstance(node, Reduce | Dot):
        _require(node.over and _are_distinct(node.over), "a reduction goes over distinct indices", span)


def _is_edge(node: Expr) -> bool:
    return isinstance(node, Apply) and node.op == "edge"


class _KernelVerifier:
    def __init__(self, tensors: set[Tensor]) -> None:
        self._tensors = tensors
        self._stage_names: set[str] = set()
        self._stored: dict[Tensor, tuple[Controller, ...]] = {}  # and the controllers around each store
        self._names: set[str] = set()
        self._is_in_place = False

    def kernel(self, kernel: Kernel) -> None:
        _require(kernel.writes, f"kernel '{kernel.name}' stores nothing", kernel.span)
        if source := kernel.overwrites:
            self._is_in_place, (tensor, *_) = True, kernel.writes
            _require(source in self._tensors, f"'{source.name}' is not available here", kernel.span)
            _require(
                _is_alike(tensor, source), f"'{tensor.name}' cannot take the place of '{source.name}'", kernel.span
            )
            is_lone = [type(store) for store in kernel.top.stores] == [Combine]
            _require(is_lone, "a kernel that overwrites has one scatter, and no other store", kernel.span)
        self._controller(kernel.top, (), filled=set())

    def _controller(self, controller: Controller, outer: tuple[Controller, ...], filled: set[Ref]) -> None:
        span = controller.span
        around = (*outer, controller)
        _require(_are_distinct(_bound_by(around)), "an index is bound by two loops; write the inner one as i'", span)
        _require(all(each.tile >= 1 for each in controller.ranges), "a tile has at least one position", span)
        if controller.control is Control.PARALLEL:
            _require(not controller.states, "a parallel controller cannot carry a state", span)
        for part in (each.part for each in controller.ranges if each.part):
            is_dealt = any(each.index is part and each.tile == 1 for loop in outer for each in loop.ranges)
            _require(is_dealt, f"'{part}' must be bound further out, one position at a time", span)
            _require(len(controller.ranges) == 1 and not controller.stores, "only a plain sweep can have parts", span)
        if controller.bounds:
            self._bounds(controller, _bound_by(outer), filled)
        for buffer in (*controller.states, *controller.buffers):
            name = buffer.ref.name
            _require(name not in self._names, f"two buffers are called '{name}'", buffer.span)
            _require(buffer.slots >= 1, f"'{name}' needs at least one slot", buffer.span)
            _require(_are_distinct(buffer.ref.indices), f"'{name}' has an index twice", buffer.span)
            self._names.add(name)
        for state in controller.states:
            name = state.ref.name
            _require(state.initial and state.initial.dtype is state.ref.stored, f"'{name}' starts amiss", state.span)
            varying = set(state.ref.indices) & set(_bound_by([controller]))
            _require(not varying, f"the state '{name}' has an index of its own loop", state.span)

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
                    _require(declared, f"'{name}' must be written once, by a stage of its own controller", child.span)
                    is_state = declared is not None and declared.initial is not None
                    _require(is_state == isinstance(statement, Update), "`next` is for states, and only them", span)
            inside.update(child.produces)
        for ref, buffer in unwritten.items():
            raise Invalid(f"no stage writes '{ref.name}'", buffer.span)

    def _bounds(self, controller: Controller, outer: list[Index], filled: set[Ref]) -> None:
        span = controller.span
        skips = any(each.visited for each in controller.ranges)
        _require(not (controller.stores and skips), "a loop that stores must visit every tile", span)
        _require(len(controller.ranges) == 1, "only a controller with one range can have bounds", span)
        _require(skips or not controller.ranges[0].gap, "a gap lies within a range that is visited", span)
        for bound in controller.bounds:
            _require(bound.dtype is DType.I32 and not bound.free, "a bound is an i32 scalar", span)
        for node in postorder(controller.bounds):
            _require(not isinstance(node, Read | Reduce | Dot | Index), "a bound cannot load or reduce", span)
            _require(not isinstance(node, TileEnd) or node.index in outer, "a bound may use outer tiles only", span)
            _require(not isinstance(node, Ref) or node in filled, "a bound reads a buffer before it is filled", span)

    def _store(self, store: Store, around: tuple[Controller, ...], span: Span | None) -> None:
        name = store.tensor.name
        _require(isinstance(store.value, Ref), "a store copies a buffer", span)
        repeats = [index for index in _bound_by(around) if index not in store.indices and index.axis.size != 1]
        _require(not repeats, f"'{name}' is stored in a loop over an axis it lacks", span)
        if isinstance(store, Send):
            _exchanged(store.collective, span)
        if not isinstance(store, Combine):
            _written(
                store.collective.source if isinstance(store, Send) else store.tensor, store.indices, store.value, span
            )
            _require(store.tensor not in self._stored, f"'{name}' is stored twice", span)
            self._stored[store.tensor] = around
            return
        _scattered(store.tensor, store, span)
        _require(
            all(isinstance(each, Index | Ref) for each in store.positions), "a position is an index or a buffer", span
        )
        shared = [each for each in around if each in self._stored.get(store.tensor, ())]
        is_after = bool(shared) and shared[-1].control is Control.SEQUENTIAL and not _bound_by(shared)
        _require(
            is_after or self._is_in_place,
            f"all of '{name}' must be stored first, under a `sequential` without a range",
            span,
        )
        is_in_order = all(each.control is not Control.PARALLEL for each in around)
        _require(is_in_order or store.is_slice, "a scatter whose updates may meet runs in order", span)

    def _stage(self, stage: Stage, around: tuple[Controller, ...], filled: set[Ref]) -> None:
        span = stage.span
        for store in (each for each in stage.statements if isinstance(each, Store)):
            self._store(store, around, span)
        _require(stage.units != 0, "a stage needs at least one unit", span)
        _require(stage.name not in self._stage_names, f"two stages are called '{stage.name}'", span)
        self._stage_names.add(stage.name)
        for ref in stage.consumes:
            _require(ref in filled, f"stage '{stage.name}' reads '{ref.name}' before it is filled", span)
        for statement in stage.statements:
            if not isinstance(statement, Store):
                target = statement.target
                _fills(target.name, target.stored, target.indices, statement.value, span)
            _require(stage.engine is engine_for(statement), f"this needs a {engine_for(statement).value} stage", span)
        loads = [statement.value for statement in stage.statements if isinstance(statement, Assign)]
        for node in postorder(stage.values):
            _operand(node, self._tensors, span)
            _require(not isinstance(node, Read) or node in loads, "off-chip data must be copied to a buffer", span)
            _require(not isinstance(node, TileEnd), "`first` and `last` belong in a loop's bounds", span)
            if isinstance(node, Dot):
                are_ready = all(isinstance(arg, Ref) and arg.stored is node.precision for arg in node.args)
                _require(are_ready, f"the operands of this product must be {node.precision} buffers", span)
        for ref in stage.consumes:
            _require(not _is_recut(ref, around), f"'{ref.name}' was filled outside a loop that cuts it", span)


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
