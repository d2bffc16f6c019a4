"""DRAM command by command: slow, plain, and the measure of the model that the simulation uses."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
from headrace.backends.rdu.dram.addresses import locate
from headrace.backends.rdu.dram.bursts import Integers
from headrace.ir.chip import Dram
from numpy.typing import NDArray

_LONG_AGO = -(10**9)


@dataclass(frozen=True)
class Timing:
    clocks: int  # of the memory, until the last data has moved
    row_hits: int


def time_bursts(bursts: Integers, is_write: NDArray[np.bool_], dram: Dram) -> Timing:
    """Serve a trace of bursts, offered to each channel in order and as fast as its queues take them."""
    channel, bank, row = locate(bursts, dram)
    timings = []
    for index in range(dram.channels):
        own = channel == index
        requests = map(_Request, bank[own].tolist(), row[own].tolist(), is_write[own].tolist())
        timings.append(_Channel(dram, deque(requests)).run())
    return Timing(max(each.clocks for each in timings), sum(each.row_hits for each in timings))


@dataclass(frozen=True)
class _Request:
    bank: int
    row: int
    is_write: bool


class _Command(IntEnum):
    """In order of priority, among those that are ready in the same clock."""

    ACCESS = 0
    OPEN = 1
    CLOSE = 2


@dataclass
class _Bank:
    row: int | None = None
    is_fresh: bool = False  # opened, and not yet read or written
    open_at: int = 0  # the first clock at which each command is allowed
    access_at: int = 0
    close_at: int = 0


@dataclass
class _Channel:
    """A controller that leaves rows open, and serves row hits first and otherwise the oldest request (FR-FCFS)."""

    dram: Dram
    arriving: deque[_Request]
    reads: list[_Request] = field(default_factory=list)
    writes: list[_Request] = field(default_factory=list)
    writes_to_drain: int = 0
    clock: int = 0
    read_at: int = 0
    write_at: int = 0
    data_end: int = 0
    row_hits: int = 0

    def __post_init__(self) -> None:
        self.banks = [_Bank() for _ in range(self.dram.banks)]
        self.last_openings = deque([_LONG_AGO] * 4, maxlen=4)
        self.refresh_at = self.dram.t_refi

    def run(self) -> Timing:
        while self.arriving or self.reads or self.writes:
            self._admit()
            if not self.writes_to_drain and (len(self.writes) == self.dram.write_queue_bursts or not self.reads):
                self.writes_to_drain = len(self.writes)
            queue = self.writes if self.writes_to_drain else self.reads
            clock, command, place = self._choose(queue)
            self.clock = clock + 1
            match command:
                case _Command.ACCESS:
                    self._access(queue.pop(place), clock)
                    if clock >= self.refresh_at:  # only after an access, so that every interval makes progress
                        self._refresh()
                case _Command.OPEN:
                    self._open(queue[place], clock)
                case _Command.CLOSE:
                    self._close(self.banks[queue[place].bank], clock)
        return Timing(self.data_end, self.row_hits)

    def _admit(self) -> None:
        while self.arriving:
            is_write = self.arriving[0].is_write
            queue = self.writes if is_write else self.reads
            if len(queue) == (self.dram.write_queue_bursts if is_write else self.dram.read_queue_bursts):
                return
            queue.append(self.arriving.popleft())

    def _choose(self, queue: list[_Request]) -> tuple[int, _Command, int]:
        """The command that can go first: its clock, and the place in `queue` of the request that it serves."""
        oldest: dict[int, int] = {}
        oldest_hit: dict[int, int] = {}
        for place, request in enumerate(queue):
            (oldest_hit if self.banks[request.bank].row == request.row else oldest).setdefault(request.bank, place)
        bus_at = self.write_at if queue is self.writes else self.read_at
        opening_at = max(self.last_openings[-1] + self.dram.t_rrd, self.last_openings[0] + self.dram.t_faw)
        candidates = []
        for index, place in (oldest | oldest_hit).items():
            bank = self.banks[index]
            if index in oldest_hit:
                candidates.append((max(self.clock, bank.access_at, bus_at), _Command.ACCESS, place))
            elif bank.row is None:
                candidates.append((max(self.clock, bank.open_at, opening_at), _Command.OPEN, place))
            else:
                candidates.append((max(self.clock, bank.close_at), _Command.CLOSE, place))
        return min(candidates)

    def _access(self, request: _Request, clock: int) -> None:
        dram, bank = self.dram, self.banks[request.bank]
        self.data_end = clock + (dram.t_cwl if request.is_write else dram.t_cl) + dram.burst_clocks
        if request.is_write:
            self.writes_to_drain -= 1
            self.read_at, self.write_at = self.data_end + dram.t_wtr, clock + dram.burst_clocks
            bank.close_at = max(bank.close_at, self.data_end + dram.t_wr)
        else:
            self.read_at, self.write_at = clock + dram.burst_clocks, self.data_end + dram.t_rtrs - dram.t_cwl
            bank.close_at = max(bank.close_at, clock + dram.t_rtp)
        self.row_hits += not bank.is_fresh
        bank.is_fresh = False

    def _open(self, request: _Request, clock: int) -> None:
        bank = self.banks[request.bank]
        bank.row, bank.is_fresh = request.row, True
        bank.access_at, bank.close_at = clock + self.dram.t_rcd, clock + self.dram.t_ras
        self.last_openings.append(clock)

    def _close(self, bank: _Bank, clock: int) -> None:
        bank.row, bank.open_at = None, clock + self.dram.t_rp

    def _refresh(self) -> None:
        """Close every row, and then do nothing for tRFC."""
        closed_at = max(self.clock, *(bank.close_at for bank in self.banks))
        for bank in self.banks:
            self._close(bank, closed_at)
        self.clock = closed_at + self.dram.t_rp + self.dram.t_rfc
        self.refresh_at += self.dram.t_refi
