"""Building kernels, and passes over them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator

from ..ir import program as programs
from ..ir.analysis.capacity import overflow, prepared_bytes
from ..ir.expr import Const, Dot, Expr, Index, Read, Ref
from ..ir.naming import described
from ..ir.program import Program
from ..ir.schedule import (
    Assign,
    Buffer,
    Control,
    Controller,
    Engine,
    Kernel,
    Range,
    Stage,
    Statement,
    Store,
    Update,
    engine_for,
    extents_under,
)
from ..ir.target import Target
from ..ir.types import DType, Names, Tensor
from ..ir.walk import postorder
from ..passes.metapipeline.workers import buffered


class LoopBuilder:
    """A loop under construction, at first a kernel's grid. It names stages and buffers, and picks their memories."""

    def __init__(self, target: Target, ranges: Iterable[Range] = ()) -> None:
        self.outer: LoopBuilder | None = None
        self.ranges = tuple(ranges)
        self._target = target
        self._buffer_names, self._stage_names = Names(), Names()
        self._states: list[Buffer] = []
        self._buffers: list[Buffer] = []
        self._body: list[Stage | Controller] = []

    @property
    def indices(self) -> tuple[Index, ...]:
        """Those that this loop and the loops around it cut into tiles."""
        return (*(self.outer.indices if self.outer else ()), *(each.index for each in self.ranges))

    @contextlib.contextmanager
    def loop(self, ranges: Iterable[Range]) -> Iterator[LoopBuilder]:
        """A sequential loop inside this one. It comes after all that this one is given until the `with` ends."""
        inner = LoopBuilder(self._target, ranges)
        inner.outer, inner._buffer_names, inner._stage_names = self, self._buffer_names, self._stage_names
        yield inner
        self._body.append(inner._closed(Control.SEQUENTIAL))

    def buffer(self, value: Expr, dtype: DType | None = None, name: str | None = None) -> Ref:
        """Adds a stage that fills a new buffer with the value, or loads it if it is a `Read`."""
        if isinstance(value, Ref) and dtype in (None, value.stored):
            return value
        if isinstance(value, Read):
            ref = self._ref(name or f"{value.tensor.name}_tile", dtype or value.tensor.dtype, value.free)
        else:
            usual = f"{value.name}_{dtype}" if isinstance(value, Ref) else described(value)
            ref = self._ref(name or usual, dtype or value.dtype, value.free)
        self._fill(ref, value)
        return ref

    def state(self, initial: Const, indices: Iterable[Index], name: str = "state") -> Ref:
        """A tile that is carried from one trip of this loop to the next, and can be read after the loop."""
        ref = self._ref(name, initial.dtype, tuple(indices))
        self._states.append(Buffer(ref, self._target.local.name, initial=initial))
        return ref

    def update(self, state: Ref, value: Expr) -> None:
        """Adds a stage that says what a state holds from the next trip on."""
        self._add(f"update_{state.name}", Update(state, value))

    def advance(self, state: Ref, value: Expr) -> tuple[Ref, Ref]:
        """As `update`. Only that stage may read the state within the loop, so it hands on the old and the new value."""
        old, new = (self._ref(f"{age}_{state.name}", state.stored, state.indices) for age in ("old", "new"))
        self._buffers += (Buffer(each, self._target.local.name) for each in (old, new))
        self._add(f"update_{state.name}", Update(state, value), Assign(old, state), Assign(new, value))
        return old, new

    def store(self, tensor: Tensor, indices: Iterable[Index], value: Expr) -> None:
        """Adds the stages that compute a tile of the tensor and store it."""
        tile = self._ref(f"{tensor.name}_tile", tensor.dtype, tuple(indices))
        self._fill(tile, value)
        self._add(f"store_{tensor.name}", Store(tensor, tile.indices, tile))

    def kernel(self, name: str) -> Kernel:
        """The finished kernel, whose `parallel` controller is this loop."""
        return _with_staging(Kernel(name, self._closed(Control.PARALLEL)), self._target)

    def _ref(self, name: str, dtype: DType, indices: tuple[Index, ...]) -> Ref:
        is_axis = any(each.axis.name == name for each in (*indices, *self.indices))
        return Ref(self._buffer_names.fresh(f"{name}_tile" if is_axis else name), dtype, indices)

    def _fill(self, ref: Ref, value: Expr) -> None:
        self._buffers.append(Buffer(ref, self._target.local.name))
        name = f"load_{value.tensor.name}" if isinstance(value, Read) else ref.name.removesuffix("_tile")
        self._add(name, Assign(ref, value))

    def _add(self, name: str, *statements: Statement) -> None:
        worker = self._target.workers[Engine.VECTOR]
        self._body.append(Stage(self._stage_names.fresh(name), engine_for(statements[0]), worker, statements))

    def _closed(self, control: Control) -> Controller:
        return Controller(control, self.ranges, tuple(self._states), tuple(self._buffers), tuple(self._body))


def _with_staging(kernel: Kernel, target: Target) -> Kernel:
    """Where there are two memories, the matrices that a kernel with products loads or stores pass through one."""
    values = (value for stage in kernel.stages for value in stage.values)
    if not any(isinstance(node, Dot) for node in postorder(values)):
        return kernel
    copies = [stage for stage in kernel.stages if stage.engine is Engine.COPY]
    moved = {*(ref for stage in copies for ref in stage.produces), *(store.value for store in kernel.top.stores)}
    extents = extents_under(tuple(kernel.controllers))

    def placed(buffer: Buffer) -> Buffer:
        is_matrix = sum(extents.get(index, index.axis.size) > 1 for index in buffer.ref.indices) > 1
        return dataclasses.replace(buffer, space=target.staging.name) if is_matrix and buffer.ref in moved else buffer

    return kernel.rebuilt(lambda loop: dataclasses.replace(loop, buffers=tuple(map(placed, loop.buffers))))


def map_kernels(program: Program, change: Callable[[Kernel], Kernel | None]) -> Program:
    """Gives `change` each kernel. It returns what takes its place, or None to keep it."""
    return programs.map_kernels(program, lambda each: (change(each) or each, ()))


def fits(kernel: Kernel, target: Target) -> bool:
    """Whether the target's memories hold all slots of the kernel's buffers."""
    return overflow(kernel, target, prepared_bytes(kernel, target)) is None


def workers(kernel: Kernel, target: Target) -> dict[str, str]:
    """By each stage's name, the worker that can take it over. Only stages of different workers overlap."""
    return {stage.name: stage.worker for stage in buffered(kernel, target, slots=1).stages}
