"""Picks from a trace what a chart has room for: one call of one kernel, one copy's stages, and each copy's end."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ...backends.protocol import Bar
from ...ir.program import Launch, nests_of
from ...ir.schedule import Engine, Kernel

_MOST_TRACKS = 16
_MOST_COPIES = 8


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
    copies: dict[str, int]  # the end of each, if there are several; of many, of the first and the last to end


def first_call(kernel: Launch, bars: Sequence[Bar]) -> Call | None:
    """Of many stages, the busiest. None if the trace ended before the call."""
    launches = [at for at, bar in enumerate(bars) if bar.kernel == kernel.name and bar.track == "launch"]
    if not launches:
        return None
    launch, tracks = bars[launches[0]], _tracks(kernel)
    origin = launch.start_cycle + launch.cycles
    following = itertools.islice(bars, launches[0] + 1, launches[1] if len(launches) > 1 else None)
    ends = Counter[str]()
    for bar in itertools.takewhile(lambda each: each.kernel == kernel.name, following):
        name, _, copy = bar.track.removesuffix(")").rpartition(" (")
        if name in tracks and isinstance(kernel, Kernel):
            ends[copy] = max(ends[copy], bar.start_cycle + bar.cycles - origin)
        if track := tracks.get(bar.track.removesuffix(" (copy 0)")):
            track.firings.append((bar.start_cycle - origin, bar.cycles))
    fired = [track for track in tracks.values() if track.firings]
    if not fired:
        return None
    busiest = sorted(fired, key=lambda track: -sum(cycles for _, cycles in track.firings))[:_MOST_TRACKS]
    end = max([*(start + cycles for track in fired for start, cycles in track.firings), *ends.values()])
    ranked = ends.most_common()
    shown = ranked if len(ranked) <= _MOST_COPIES else [*ranked[: _MOST_COPIES // 2], *ranked[-_MOST_COPIES // 2 :]]
    copies = dict(sorted(shown, key=lambda each: int(each[0].removeprefix("copy "))))
    return Call([track for track in fired if track in busiest], end, len(fired), copies)


def _tracks(kernel: Launch) -> dict[str, Track]:
    """An empty track for each stage, under the name that the trace has for it."""
    stages = {
        stage.name if nest is kernel else f"{nest.name}.{stage.name}": stage
        for nest in nests_of(kernel)
        for stage in nest.stages
    }
    return {name: Track(name, stage.engine, []) for name, stage in stages.items()}
