"""The rules that every program keeps, after every pass and after every edit by hand."""

from __future__ import annotations

from collections.abc import Iterable
from typing import assert_never

from ..analysis.aliasing import may_be_resident, places_in_memory, unsafe_overwrites
from ..analysis.divergence import divergence
from ..analysis.lineage import Lineage
from ..errors import Span
from ..expr import Expr, Index, Ranked, Read, Ref, TileEnd, is_one_of, positions_in
from ..graph import Definition, Nest, Scatter
from ..mesh import MOST_DEVICES, Collective, devices_in
from ..program import Loop, Program, Release, SpatialKernel, Step, View, all_steps
from ..schedule import Kernel
from ..types import DType, Tensor
from ..walk import postorder, reads_in, scans_in
from .checks import (
    Invalid,
    are_alike,
    are_distinct,
    check_collective,
    check_cut_once,
    check_operand,
    check_scatter,
    check_written,
    require,
)
from .kernels import KernelVerifier
from .rounding import breaches

__all__ = ["Invalid", "verify", "verify_rounding"]

_GATHERED = "'{}' comes from a scan, so only another nest can read it at other positions"


def verify(program: Program, is_being_tiled: bool = False) -> None:
    is_mixed = program.nests and program.kernels
    require(is_being_tiled or not is_mixed, "a program holds nests or kernels, not both", program.span)
    _Verifier().program(program)


def verify_rounding(program: Program) -> None:
    """The further rules of a graph whose nests are settled. A saved file need not keep them: it is repaired."""
    for breach in breaches(Lineage(program)):
        raise Invalid(f"'{breach.value.tensor.name}' has two values: {breach.reason}", breach.value.span)


class _Verifier:
    def __init__(self) -> None:
        self._names: set[str] = set()
        self._step_names: set[str] = set()

    def program(self, program: Program) -> None:
        span = program.span
        require(program.outputs and are_distinct(program.outputs), "the outputs must be distinct tensors", span)
        visible: set[Tensor] = set()
        self._define((*program.ranks, *program.inputs), visible, span)
        require(devices_in(program.mesh) <= MOST_DEVICES, f"a mesh has at most {MOST_DEVICES:,} devices", span)
        for tensor in (*program.inputs, *program.outputs):
            check_cut_once(tensor, span)
        for sample in program.samples:
            is_input = sample.tensor in program.arguments
            require(is_input, f"'{sample.tensor.name}' has a sample but is no input", sample.span)
            _definition(sample, set())
        self._region(program.body, visible, releasable=set())
        written = {tensor for step in program.body if not isinstance(step, Loop) for tensor in step.writes}
        for output in program.outputs:
            require(output in written & visible, f"no kernel leaves the output '{output.name}' as declared", span)
        require(set(program.donated) <= set(program.inputs), "only an input can be donated", span)
        for step, refusal in unsafe_overwrites(program).items():
            raise Invalid(f"'{[*step.in_place][-1].name}' cannot be updated in place: {refusal.reason}", step.span)
        if program.mesh:
            _agreed(program)

    def _define(self, tensors: Iterable[Tensor], visible: set[Tensor], span: Span | None) -> None:
        for tensor in tensors:
            require(tensor.name not in self._names, f"'{tensor.name}' is defined twice", span)
            self._names.add(tensor.name)
            visible.add(tensor)

    def _region(self, body: Iterable[Step], visible: set[Tensor], releasable: set[Tensor]) -> None:
        for step in body:
            if isinstance(step, Nest | Kernel | SpatialKernel):
                require(step.name not in self._step_names, f"two kernels are called '{step.name}'", step.span)
                self._step_names.add(step.name)
            match step:
                case Nest():
                    self._nest(step, visible)
                case Kernel():
                    KernelVerifier(visible).kernel(step)
                    self._define(step.writes, visible, step.span)
                case SpatialKernel():
                    self._spatial_kernel(step, visible)
                case Loop():
                    self._loop(step, visible)
                case View():
                    tensor, source = step.tensor, step.source
                    require(source in visible, f"'{source.name}' is not available here", step.span)
                    require(are_alike(tensor, source), "a view has the type and the size of its source", step.span)
                    self._define([tensor], visible, step.span)
                case Collective():
                    require(step.source in visible, f"'{step.source.name}' is not available here", step.span)
                    check_collective(step, step.span)
                    self._define(step.writes, visible, step.span)
                case Release():
                    for tensor in step.tensors:
                        require(tensor in releasable, f"'{tensor.name}' is not this region's to release", step.span)
                        releasable.remove(tensor)
                        visible.remove(tensor)
                case _:
                    assert_never(step)
            releasable.update(step.writes)

    def _spatial_kernel(self, kernel: SpatialKernel, visible: set[Tensor]) -> None:
        span, steps, resident = kernel.span, list(all_steps(kernel.body)), set(kernel.resident)
        is_plain = kernel.nests and all(isinstance(step, Kernel | Loop | View) for step in steps)
        require(is_plain, f"kernel '{kernel.name}' must hold tiled nests, and otherwise only loops and views", span)
        self._region(kernel.body, visible, releasable=set())
        own = set(may_be_resident(kernel.body))
        for tensor in kernel.resident:
            require(tensor in own, f"'{tensor.name}' cannot be resident: it is scattered, or from outside", span)
        for group in places_in_memory(kernel.body):
            names = ", ".join(sorted(f"'{tensor.name}'" for tensor in group))
            require(group <= resident or group.isdisjoint(resident), f"all or none of {names} are resident", span)
        visible -= resident

    def _nest(self, nest: Nest, visible: set[Tensor]) -> None:
        require(nest.writes, f"nest '{nest.name}' stores nothing", nest.span)
        if nest.scatter:
            self._scatter(nest, nest.scatter, visible)
        for node in (each for each in postorder(nest.expressions) if isinstance(each, Ranked)):
            is_alone = nest.expressions == [node] and node.args[1] in nest.definitions[0].indices
            require(is_alone, "`ranked` is all of its nest, and takes an index of its result as the rank", nest.span)
            fits = node.args[1].free[0].axis.size <= node.over[0].axis.size and node.args[1] not in node.args[0].free
            require(fits, "the ranks must be no more than the keys, and have an index of their own", nest.span)
        _check_scans(nest)
        for definition in nest.definitions:
            _definition(definition, visible)
            if definition.stored:
                self._define([definition.tensor], visible, definition.span)
            else:  # several nests may each compute the same local value
                name = definition.tensor.name
                is_new = definition.tensor not in visible and name not in self._names
                require(is_new, f"'{name}' is defined twice", definition.span)
                visible.add(definition.tensor)
        visible.difference_update(definition.tensor for definition in nest.definitions if not definition.stored)

    def _scatter(self, nest: Nest, scatter: Scatter, visible: set[Tensor]) -> None:
        *others, start = nest.definitions
        require(nest.writes == (start.tensor,), "a nest with a scatter stores only its last definition", nest.span)
        require(nest.overwrites in (None, nest.base), "only a plain copy can be made in place", nest.span)
        check_scatter(start.tensor, scatter, nest.span)
        placing = [] if scatter.op == "replace" else others  # which update is the last is found out ahead of the nest
        for exprs, local in (([start.body], []), (scatter.positions, placing), ([scatter.value], others)):
            for node in postorder(exprs):
                require(not isinstance(node, Ref | TileEnd), "only a kernel has tiles", nest.span)
                if not (isinstance(node, Read) and any(node.tensor == each.tensor for each in local)):
                    check_operand(node, visible, nest.span)

    def _loop(self, loop: Loop, visible: set[Tensor]) -> None:
        span, control = loop.span, loop.control
        for carry in loop.carried:
            require(carry.initial in visible, f"'{carry.initial.name}' is not defined before the loop", span)
        self._define(loop.writes, visible, span)
        inside = set(visible)
        if loop.over:
            require(control.dtype is DType.I32 and not control.axes, "a loop's counter is an i32 scalar", span)
            self._define([control], inside, span)
        else:
            is_condition = control in loop.writes and control.dtype is DType.BOOL and not control.axes
            require(is_condition, f"the condition of `{loop.keyword}` is a carried bool scalar", span)
        self._region(loop.body, inside, releasable=set())
        for carry in loop.carried:
            require(carry.next in inside, f"'{carry.next.name}' is not defined at the end of the loop", span)
            types = {(tensor.dtype, tensor.axes) for tensor in (carry.tensor, carry.initial, carry.next)}
            require(len(types) == 1, f"the carried '{carry.tensor.name}' changes its type", span)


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


def _definition(definition: Definition, visible: set[Tensor]) -> None:
    span = definition.span
    check_written(definition.tensor, definition.indices, definition.body, span)
    for node in postorder([definition.body]):
        require(not isinstance(node, Ref | TileEnd) and not _is_edge(node), "only a kernel has tiles", span)
        check_operand(node, visible, span)


def _check_scans(nest: Nest) -> None:
    """Within its nest, what comes from a scan is read at an index of its own along that axis."""
    scanned: dict[Tensor, set[int]] = {}  # the places of those axes
    for definition in nest.definitions if scans_in(nest.expressions) else ():
        along = {each.along for each in scans_in([definition.body])}
        for read in reads_in([definition.body]):
            for place in scanned.get(read.tensor, ()):
                position, size = read.args[place], read.tensor.shape[place]
                is_own = isinstance(position, Index) and sum(position in each.free for each in read.args) == 1
                require(is_own and positions_in(position.free) == size, _GATHERED.format(read.tensor.name), nest.span)
                along.update(position.free)
        scanned[definition.tensor] = {place for place, index in enumerate(definition.indices) if index in along}
    require(not (nest.scatter and scanned), "a nest with a scatter holds no scan", nest.span)


def _is_edge(node: Expr) -> bool:
    return is_one_of(node, "edge")
