"""The GPU benchmark's findings, as Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gpu_workloads import BEST, Row
from timing import Round

OURS, UNFUSED = "ours", "unfused"
RIVALS = ("jax.jit", "cuDNN", "FlexAttention", "PyTorch", "torch.compile")
COLUMNS = (OURS, UNFUSED, *RIVALS, "copy")


@dataclass
class Outcome:
    """How one contender fared."""

    column: str
    error: float | None = None
    rounds: list[Round] = field(default_factory=list)
    failure: str | None = None  # a word or two, for the cell
    reason: str = ""

    @property
    def microseconds(self) -> float:
        return statistics.median(each.microseconds for each in self.rounds)

    @property
    def cell(self) -> str:
        return self.failure or f"{self.microseconds:,.0f}"


@dataclass
class Findings:
    row: Row
    outcomes: list[Outcome] = field(default_factory=list)
    emitters: str = ""
    first_call_seconds: float | None = None
    added_host_microseconds: float | None = None
    notes: list[str] = field(default_factory=list)

    def fastest(self, *columns: str) -> Outcome | None:
        """Of the contenders in those columns. One that failed is chosen only if all did."""
        entered = [each for each in self.outcomes if each.column in columns]
        finished = [each for each in entered if not each.failure]
        return min(finished, key=lambda each: each.microseconds) if finished else next(iter(entered), None)

    @property
    def passed(self) -> bool:
        ours = self.fastest(OURS)
        return ours is not None and not ours.failure


def report(table: Sequence[Findings]) -> str:
    columns = [column for column in COLUMNS if any(findings.fastest(column) for findings in table)]
    times = markdown(
        ["Workload", *(f"{column}, µs" for column in columns), "Peer", "Our speed over the peer's"],
        [time_cells(findings, columns) for findings in table],
    )
    details = markdown(
        ["Workload", "Emitters", "Launches", "Error", "First call, s", "A later call adds, µs"],
        [detail_cells(findings) for findings in table],
    )
    notes = "\n".join(f"- {findings.row.title}: {note}" for findings in table for note in notes_on(findings))
    return "\n\n".join(filter(None, [notes, times, details]))


def time_cells(findings: Findings, columns: Sequence[str]) -> list[str]:
    row, ours = findings.row, findings.fastest(OURS)
    cells = [outcome.cell if (outcome := findings.fastest(column)) else "" for column in columns]
    peer = findings.fastest(row.peer)
    if peer is None or peer.failure:  # which includes BEST, since that is no column
        peer = findings.fastest(*RIVALS)
    if ours is None or peer is None or ours.failure or peer.failure:
        return [row.title, *cells, "", ""]
    name = peer.column if row.peer in (peer.column, BEST) else f"{peer.column}, for want of {row.peer}"
    return [row.title, *cells, name, f"{peer.microseconds / ours.microseconds:.2f}"]


def detail_cells(findings: Findings) -> list[str]:
    ours = findings.fastest(OURS) or Outcome(OURS)
    figures = [
        (ours.rounds[0].launches if ours.rounds else None, "d"),
        (ours.error, ".1e"),
        (findings.first_call_seconds, ".1f"),
        (findings.added_host_microseconds, ".0f"),
    ]
    cells = ["" if figure is None else format(figure, style) for figure, style in figures]
    return [findings.row.title, findings.emitters, *cells]


def notes_on(findings: Findings) -> Iterator[str]:
    yield from findings.notes
    yield from (f"{each.column}: {each.reason}" for each in findings.outcomes if each.failure)


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])
