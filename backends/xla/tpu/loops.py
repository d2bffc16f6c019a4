"""Walks the schedule. A core has one stream of instructions, so the loader's part is to start each DMA early."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import jax
from jax.experimental import pallas as pl

from ....ir.expr import Index, Ref
from ....ir.schedule import Assign, Controller, Engine, Range, Stage, Store, Update
from ....ir.types import Tensor
from ...evaluator import Tile, Window
from ..common.trips import Number, Stretch, Trips, repeat
from .memory import Channel, Scalars, State
from .plan import Plan
from .tiles import Tiles
from .transfers import round_up


@dataclass(frozen=True)
class Core:
    plan: Plan
    loads: Mapping[Ref, Channel | Scalars]
    stores: Mapping[Tensor, Channel | Scalars]
    states: Mapping[Ref, State]

    def run(self) -> None:
        top = _Loop(self, self.plan.top, {}, {})
        if self.plan.has_grid:
            top.run_cell(pl.program_id(0))
        else:
            top.run()


class _Loop:
    """One run of a controller, within the `windows` and with the `refs` of those around it."""

    def __init__(
        self, core: Core, controller: Controller, windows: Mapping[Index, Window], refs: Mapping[Ref, Tile]
    ) -> None:
        self._core = core
        self._controller = controller
        self._outside = Tiles(core.plan, windows, refs)
        self._trips = Trips(controller, self._outside)
        loads = (core.loads.get(buffer.ref) for buffer in controller.buffers)
        self._ahead = [each for each in loads if isinstance(each, Channel) and each.transfer.slots > 1]
        self._states = [core.states[each.ref] for each in controller.states]

    def run(self) -> dict[Ref, Tile]:
        """Returns the final states."""
        for state, buffer in zip(self._states, self._controller.states, strict=True):
            assert buffer.initial is not None
            state.set(self._outside, *self._outside.evaluate([buffer.initial]))
        self._fill()
        for stretch in self._trips.stretches(split_ragged=True):
            repeat(stretch.start, stretch.stop, functools.partial(self._iteration, stretch), None)
        return {state.ref: state.get(self._outside) for state in self._states}

    def run_cell(self, cell: Number) -> None:
        """One iteration of the controller that is the grid."""
        if self._ahead:
            pl.when(cell == 0)(self._fill)
        self._iteration(Stretch(self._trips.start, self._trips.stop), cell)

    def _fill(self) -> None:
        """Starts the loads for all slots but one, which each iteration then starts the load for."""
        for channel in self._ahead:
            for slot in range(channel.transfer.slots - 1):
                self._request(channel, self._trips.start + slot)

    def _request(self, channel: Channel, trip: Number) -> None:
        @pl.when(trip < self._trips.stop)  # type: ignore[untyped-decorator]
        def _() -> None:
            with jax.named_scope(f"load_{channel.transfer.tensor.name}"):
                channel.request(Tiles(self._core.plan, self._windows(trip, False), self._outside.refs), trip)

    def _iteration(self, stretch: Stretch, trip: Number, _: None = None) -> None:
        for channel in self._ahead:
            self._request(channel, trip + channel.transfer.slots - 1)
        refs = dict(self._outside.refs)
        here = Tiles(self._core.plan, self._windows(trip, stretch.is_masked), refs, stretch.is_interior)
        refs.update({state.ref: state.get(here) for state in self._states})
        for child in self._controller.body:
            if isinstance(child, Controller):
                refs.update(_Loop(self._core, child, here.windows, refs).run())
            else:
                with jax.named_scope(child.name):
                    self._stage(child, here, trip, refs)

    def _stage(self, stage: Stage, here: Tiles, trip: Number, refs: dict[Ref, Tile]) -> None:
        core = self._core
        if stage.engine is not Engine.COPY:
            for statement, value in zip(stage.statements, here.compute(stage.values), strict=True):
                if isinstance(statement, Update):
                    core.states[statement.target].set(here, value)
                elif isinstance(statement, Assign):
                    refs[statement.target] = here.held(statement.target, value)
            return
        for statement in stage.statements:
            if isinstance(statement, Store):
                core.stores[statement.tensor].send(here, *here.evaluate([statement.value]))
            else:
                refs[statement.target] = here.held(statement.target, core.loads[statement.target].receive(here, trip))

    def _windows(self, trip: Number, is_masked: bool) -> dict[Index, Window]:
        windows = self._trips.windows(trip, is_masked)
        may_be_last = is_masked or not self._states  # only a loop with states gives its ragged tile a stretch
        aligned = {
            each.index: self._aligned(each, windows[each.index], may_be_last) for each in self._controller.ranges
        }
        return {**self._outside.windows, **aligned}

    def _aligned(self, cut: Range, window: Window, may_be_last: bool) -> Window:
        """A ragged tile slides back only as far as a DMA can start, and so may end in the array's padding."""
        granule, size = self._core.plan.granules.get(cut, 1), cut.index.axis.size
        if size % granule == 0:
            return window
        return Window(round_up(window.start, granule), window.extent, window.valid_start, size if may_be_last else None)
