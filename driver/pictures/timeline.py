"""Picks from the trace of a run what a chart has room for: one call of one kernel, on one copy of its pipeline."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from ...backends.protocol import Bar
from ...ir.program import Launch, nests_of
from ...ir.schedule import Engine

_MOST_TRACKS = 16


@dataclass(frozen=True)
class Track:
    name: str
    engine: Engine
    firings: list[tuple[int, int]]  # the start of each, in cycles from the end of the launch, and its length


@dataclass(frozen=True)
class Call:
    tracks: list[Track]  # in the order of the schedule
    cycles: int  # to the end of the last firing that was traced
    stages: int  # with those that have no track


def first_call(kernel: Launch, bars: Sequence[Bar]) -> Call | None:
    """Of many stages, the busiest. None if the trace ended before the call."""
    launches = [at for at, bar in enumerate(bars) if bar.kernel == kernel.name and bar.track == "launch"]
    if not launches:
        return None
    launch, tracks = bars[launches[0]], _tracks(kernel)
    origin = launch.start_cycle + launch.cycles
    following = itertools.islice(bars, launches[0] + 1, launches[1] if len(launches) > 1 else None)
    for bar in itertools.takewhile(lambda each: each.kernel == kernel.name, following):
        if track := tracks.get(bar.track.removesuffix(" (copy 0)")):
            track.firings.append((bar.start_cycle - origin, bar.cycles))
    fired = [track for track in tracks.values() if track.firings]
    if not fired:
        return None
    busiest = sorted(fired, key=lambda track: -sum(cycles for _, cycles in track.firings))[:_MOST_TRACKS]
    end = max(start + cycles for track in fired for start, cycles in track.firings)
    return Call([track for track in fired if track in busiest], end, len(fired))


def _tracks(kernel: Launch) -> dict[str, Track]:
    """An empty track for each stage, under the name that the trace has for it."""
    stages = {
        stage.name if nest is kernel else f"{nest.name}.{stage.name}": stage
        for nest in nests_of(kernel)
        for stage in nest.stages
    }
    return {name: Track(name, stage.engine, []) for name, stage in stages.items()}
