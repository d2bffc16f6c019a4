"""The DRAM model that the simulation uses. It times a whole batch at once, from its runs of bursts.

A channel takes batches in the order that they come. Each lasts as long as the slowest of four things needs: the data
bus, the limit on opening rows, the busiest bank, and the banks that the controller's queue lets work together.
`benchmarks/dram_yardstick.py` issues every command instead, and the tests compare the two.
"""

from __future__ import annotations

import math

import numpy as np

from ....ir.chip import Chip
from .batches import Batch, ChannelLoads, Clocks, shortest_gap_clocks, summarise
from .bursts import Block, Integers, bursts_of

__all__ = ["Batch", "Memory"]

# A batch is long enough to keep every channel busy for longer than its latency, and to be worth the host's time,
# yet short enough for streams to take turns within a tile.
_BATCH_BURSTS_A_CHANNEL = 128
_FEWEST_BATCH_BURSTS = 512

_MOST_REMEMBERED_BANKS = 500_000  # about 40 MB
_BANKS_WORTH_OF_A_BATCH = 32  # the fixed size of its arrays

_CLOSED = -1


class Memory:
    """The state of every channel and bank. Its times are in memory clocks, and count only those outside refresh."""

    BATCHES_IN_FLIGHT = 2  # for each stream: one is served while the next waits

    def __init__(self, chip: Chip) -> None:
        self.bursts = 0
        self.row_hits = 0
        self.channel_cycles = 0  # for which a channel was taken, added up over all of them
        self._dram = dram = chip.dram
        self._batch_bursts = max(_FEWEST_BATCH_BURSTS, _BATCH_BURSTS_A_CHANNEL * dram.channels)
        self._remembered: dict[Block, list[Batch]] = {}
        self._remembered_banks = 0

        # Refresh is spread evenly, as a slower clock, so a transfer's time does not depend on when it starts.
        self._cycles_a_clock = chip.cycles_a_dram_clock
        self._opening_clocks = max(dram.t_rrd, dram.t_faw / 4)
        self._read_gap_clocks = shortest_gap_clocks(dram, is_write=False)
        self._write_gap_clocks = shortest_gap_clocks(dram, is_write=True)

        self._open_row = np.full(dram.channels * dram.banks, _CLOSED)
        self._next_row_at = np.zeros(dram.channels * dram.banks)  # when a bank could first serve another row
        self._free_at = np.zeros(dram.channels)
        self._reading_until = np.zeros(dram.channels)
        self._reading_bank = np.full(dram.channels, _CLOSED)

    def batches(self, where: Block | Integers) -> list[Batch]:
        """Cut a tile, or a gather's byte addresses, into batches. An empty transfer has none."""
        if not isinstance(where, Block):
            return self._cut(where)
        if where not in self._remembered:  # an inner loop loads the same tiles on every trip of the outer one
            if self._remembered_banks > _MOST_REMEMBERED_BANKS:
                self._remembered.clear()
                self._remembered_banks = 0
            self._remembered[where] = batches = self._cut(where)
            self._remembered_banks += sum(len(batch.banks.bank) + _BANKS_WORTH_OF_A_BATCH for batch in batches)
        return list(self._remembered[where])

    def serve(self, batch: Batch, is_write: bool, now_cycle: int) -> int:
        """The cycle at which the last data of `batch` has moved. `now_cycle` must not fall from call to call."""
        dram, banks, channels = self._dram, batch.banks, batch.channels
        now = now_cycle / self._cycles_a_clock
        bank_clocks, last_gap_clocks, least_clocks = banks.read_clocks, banks.last_gap_clocks, channels.read_clocks
        if is_write:
            bank_clocks = np.maximum(bank_clocks, banks.data_clocks + banks.gaps * self._write_gap_clocks)
            last_gap_clocks, least_clocks = np.maximum(last_gap_clocks, self._write_gap_clocks), channels.write_clocks

        misses = self._open_row[banks.bank] != banks.first_row
        bank_start = np.where(misses, np.maximum(self._next_row_at[banks.bank], now + dram.t_rp + dram.t_rcd), now)
        start = np.maximum(self._free_at[channels.channel], np.minimum.reduceat(bank_start, channels.first_bank))
        channel_start = start[banks.owner]
        bank_end = np.maximum(bank_start, channel_start) + bank_clocks

        openings = channels.gaps + np.add.reduceat(misses, channels.first_bank)
        opening_clocks = openings * self._opening_clocks
        busy_clocks = np.maximum(least_clocks, opening_clocks + (dram.burst_clocks - self._opening_clocks))
        end = np.maximum(start + busy_clocks, np.maximum.reduceat(bank_end, channels.first_bank))
        opened_rows = int(openings.sum())
        if is_write:
            lost_clocks, reopened_rows = self._interrupt_reads(channels, now)
            end += lost_clocks
            opened_rows += reopened_rows
        else:
            self._reading_until[channels.channel] = end
            self._reading_bank[channels.channel] = channels.final_bank

        # A bank that the batch left early may close its row while the others are still at work.
        left_at = channel_start + (lengths := end - start)[banks.owner] * banks.finish
        self._next_row_at[banks.bank] = np.maximum(bank_end, left_at) + last_gap_clocks
        self._open_row[banks.bank] = banks.last_row
        self._free_at[channels.channel] = np.maximum(end, start + opening_clocks)
        self.bursts += batch.bursts
        self.channel_cycles += int(lengths.sum() * self._cycles_a_clock)
        self.row_hits += max(0, batch.bursts - opened_rows)
        return math.ceil((float(end.max()) + (dram.t_cwl if is_write else dram.t_cl)) * self._cycles_a_clock)

    def _cut(self, where: Block | Integers) -> list[Batch]:
        return summarise(bursts_of(where, self._dram), self._batch_bursts, self._dram)

    def _interrupt_reads(self, channels: ChannelLoads, now: float) -> tuple[Clocks, int]:
        """The clocks that each channel loses to writes that meet reads there, and the rows opened again for that.

        The writes then go a queueful at a time, and each time the bus turns round and back. Two streams that end
        their batches in one bank are taken to move in step, so that each also closes the other's row.
        """
        dram = self._dram
        is_reading = self._reading_until[channels.channel] > now
        turns = is_reading * channels.data_clocks / (dram.write_queue_bursts * dram.burst_clocks)
        bus_clocks = dram.t_rtrs + dram.t_wtr + dram.t_cl
        row_clocks = max(bus_clocks, self._read_gap_clocks + self._write_gap_clocks)
        shares_bank = self._reading_bank[channels.channel] == channels.final_bank
        return turns * np.where(shares_bank, row_clocks, bus_clocks), 2 * int(turns @ shares_bank)
