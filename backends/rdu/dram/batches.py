"""What a batch of bursts asks of each bank and channel, as far as that is known before it is served.

A *run* is the bursts that a bank serves from one row before it opens another. Between two runs the bank is idle for
a *gap*, while it closes one row and opens the next. All times here are in the memory's clocks.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ....ir.chip import Dram
from .addresses import locate
from .bursts import Integers, Spans, pieces_of, starts_of_groups

Clocks = NDArray[np.float64]


class BankLoads(NamedTuple):
    """One element for each bank that a batch touches, in order of channel."""

    bank: Integers  # numbered through all the channels
    owner: Integers  # its channel's place in `ChannelLoads`
    first_row: Integers
    last_row: Integers
    data_clocks: Integers
    gaps: Integers
    read_clocks: Integers  # of the data and the gaps
    last_gap_clocks: Integers  # after the last run, should another row be wanted
    finish: Clocks  # the fraction of the batch that has been requested with the bank's last burst


class ChannelLoads(NamedTuple):
    """One element for each channel that a batch touches."""

    channel: Integers
    first_bank: Integers  # where its banks start in `BankLoads`
    final_bank: Integers  # the bank of its last burst
    data_clocks: Integers
    gaps: Integers
    read_clocks: Clocks  # of the data, or longer if only the banks within the queue's reach work together
    write_clocks: Clocks


Loads = TypeVar("Loads", BankLoads, ChannelLoads)


class Batch(NamedTuple):
    """Bursts that an address generator requests together."""

    bursts: int
    banks: BankLoads
    channels: ChannelLoads


def shortest_gap_clocks(dram: Dram, is_write: bool) -> int:
    """The gap after a long run: the last burst must be over before the row closes."""
    recovery = dram.t_cwl + dram.t_wr if is_write else dram.t_rtp - dram.burst_clocks
    return recovery + dram.t_rp + dram.t_rcd


def summarise(bursts: Spans, most: int, dram: Dram) -> list[Batch]:
    """Cut `bursts` into batches of at `most` so many, sort each into runs as a controller would, and add the runs up.

    All batches are done at once, as if each had channels of its own.
    """
    if not (count := -(-(total := int(bursts.counts.sum())) // most)):
        return []
    cuts = np.arange(count + 1) * total // count
    # Neighbours within `interleave_bytes` share a row, so such a piece is located and sorted as one.
    piece, start = pieces_of(bursts, size := dram.interleave_bytes // dram.burst_bytes, cuts[:-1])
    pieces, lengths = np.diff(start.searchsorted(cuts)), np.diff(cuts)
    position, piece_bursts = start - cuts[:-1].repeat(pieces), _ends(start, total) - start
    channel, bank, row = locate(piece * size, dram)
    channel += (np.arange(count) * dram.channels).repeat(pieces)
    bank += channel * dram.banks
    final_bank = np.empty(count * dram.channels, np.int64)
    final_bank[channel] = bank  # of repeated indices, the last is kept

    # A request meets in the queue those just before it and those just after it: two queues' worth in each channel.
    reach, all_banks = 2 * dram.read_queue_bursts * dram.channels, dram.channels * dram.banks
    is_ascending = bool((row[1:] >= row[:-1]).all())  # as a tile is, and then a quick sort by bank will do
    narrow = bank.astype(np.min_scalar_type(count * all_banks))
    order = narrow.argsort(kind="stable") if is_ascending else np.lexsort((row, position // reach, bank))
    bank, row, position, piece_bursts = bank[order], row[order], position[order], piece_bursts[order]
    piece_clocks = piece_bursts * dram.burst_clocks

    runs = starts_of_groups(row * (count * all_banks) + bank)
    run_clocks = np.add.reduceat(piece_clocks, runs)
    gap_clocks = np.maximum(dram.t_ras + dram.t_rp - run_clocks, shortest_gap_clocks(dram, is_write=False))
    first_run = starts_of_groups(bank[runs])
    last_run = _ends(first_run, len(runs)) - 1
    last_gap_clocks = gap_clocks[last_run]
    gap_clocks[last_run] = 0

    first_piece = runs[first_run]
    banks_channel = bank[first_piece] // dram.banks
    first_bank = starts_of_groups(banks_channel)
    touched = banks_channel[first_bank]
    batch = banks_channel // dram.channels
    first_channel = (touched // dram.channels).searchsorted(np.arange(count + 1))
    bank_cuts = np.append(first_bank, len(first_run))[first_channel]
    banks = BankLoads(
        bank=bank[first_piece] - batch * all_banks,
        owner=np.arange(len(touched)).repeat(_ends(first_bank, len(batch)) - first_bank) - first_channel[batch],
        first_row=row[first_piece],
        last_row=row[runs[last_run]],
        data_clocks=np.add.reduceat(run_clocks, first_run),
        gaps=last_run - first_run,
        read_clocks=np.add.reduceat(run_clocks + gap_clocks, first_run),
        last_gap_clocks=last_gap_clocks,
        finish=np.maximum.reduceat(position + piece_bursts, first_piece) / lengths[batch],
    )
    channel_clocks = np.add.reduceat(banks.data_clocks, first_bank)
    reading = writing = channel_clocks.astype(float)
    if len(runs) > len(first_run) and (longest := int(lengths.max())) > reach:
        sharing = _banks_in_reach(bank, position, longest, reach, dram)
        write_gap_clocks = np.maximum(gap_clocks, shortest_gap_clocks(dram, is_write=True))
        write_gap_clocks[last_run] = 0
        data_clocks = np.add.reduceat(piece_clocks / sharing, runs)
        reading, writing = (
            np.maximum(channel_clocks, np.add.reduceat(data_clocks + each / sharing[runs], first_run[first_bank]))
            for each in (gap_clocks, write_gap_clocks)
        )
    channels = ChannelLoads(
        channel=touched % dram.channels,
        first_bank=first_bank - bank_cuts[touched // dram.channels],
        final_bank=final_bank[touched] % all_banks,
        data_clocks=channel_clocks,
        gaps=np.add.reduceat(banks.gaps, first_bank),
        read_clocks=reading,
        write_clocks=writing,
    )
    parts = _cut(banks, bank_cuts), _cut(channels, first_channel)
    return [Batch(*each) for each in zip(lengths.tolist(), *parts, strict=True)]


def _cut(loads: Loads, cuts: Integers) -> list[Loads]:
    arrays: tuple[Any, ...] = loads
    return [type(loads)(*[each[start:stop] for each in arrays]) for start, stop in itertools.pairwise(cuts.tolist())]


def _banks_in_reach(bank: Integers, position: Integers, length: int, reach: int, dram: Dram) -> Integers:
    """For each piece, how many banks of its channel were asked for within the last `reach` bursts. `bank` is sorted.

    A piece stands for its bank until it is out of reach or the bank's next piece comes, so this counts the intervals
    that cover a point. The batch is taken as a ring: what came before it was probably much like its own end.
    """
    starts = np.sort(bank * length + position) - bank * length
    firsts = starts_of_groups(bank)
    nexts = _ends(starts, 0)
    nexts[_ends(firsts, len(bank)) - 1] = starts[firsts] + length
    origin = bank // dram.banks * (2 * length)  # lays the channels end to end, with room for two laps of the ring
    opened, closed = np.sort(origin + starts), np.sort(origin + np.minimum(nexts, starts + reach))
    laps = np.add.outer((0, length), origin + position)
    count: Integers = (opened.searchsorted(laps, "right") - closed.searchsorted(laps, "right")).sum(axis=0)
    return count


def _ends(starts: Integers, length: int) -> Integers:
    ends = np.empty_like(starts)
    ends[:-1] = starts[1:]
    ends[-1] = length
    return ends
