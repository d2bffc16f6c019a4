"""Which channel, bank and row hold a burst."""

from __future__ import annotations

from ....ir.chip import Dram
from .bursts import Integers

_FRACTION_BITS = 32
_GOLDEN_FRACTION = 0x9E3779B9  # of 2**32. Multiples of the golden ratio spread more evenly than any other number's.


def locate(bursts: Integers, dram: Dram) -> tuple[Integers, Integers, Integers]:
    """The channel, the bank within it and the row within that, for each burst.

    One channel has the textbook order: column, then bank, then row. Several channels take `interleave_bytes` each
    of every stripe, and each stripe starts at a different channel, as each round of rows does at a different bank.
    Otherwise a tile of a matrix whose pitch is a power of two would lie wholly in one bank of one channel.
    """
    piece = bursts // (dram.interleave_bytes // dram.burst_bytes)
    stripe = piece // dram.channels
    page = stripe // (dram.row_bytes // dram.interleave_bytes)
    row = page // dram.banks
    if dram.channels == 1:
        return piece - stripe, page % dram.banks, row
    channel = (piece + _turn(stripe, dram.channels)) % dram.channels
    # Squared, so that two streams a fixed distance apart share a bank now and then, and not for their whole length.
    return channel, (page + _turn(row * row, dram.banks)) % dram.banks, row


def _turn(index: Integers, places: int) -> Integers:
    """Fibonacci hashing: a number below `places`. The product may overflow, which leaves its low bits right."""
    fraction = (index * _GOLDEN_FRACTION) & (2**_FRACTION_BITS - 1)
    turn: Integers = (fraction * places) >> _FRACTION_BITS
    return turn
