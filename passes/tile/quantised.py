"""Products of quantised operands. They stay in 8 bits where the matrix engine multiplies those, at twice its rate.

before:  a_bf16 = a_tile;  b_bf16 = b_tile;  dot bf16(a_bf16, b_bf16 over k)
after:   dot bf16(a_tile, b_tile over k)

The engine cannot turn such tiles, so both must be slices with the summed axis last. `packing/` can make them so.
"""

from __future__ import annotations

from collections.abc import Mapping

from ...ir.analysis.products import is_whole
from ...ir.expr import Dot, Expr
from ...ir.target import Target

_DEPTH = 32  # of one step of the engine


def can_be_eight_bit(dot: Dot, target: Target) -> bool:
    """Once its operands lie as they must."""
    is_taken = dot.is_eight_bit and target.limits is not None and target.limits.multiplies(dot)
    return is_taken and dot.is_matrix and len(dot.over) == 1 and dot.over[0].axis.size % _DEPTH == 0


def stays_eight_bit(dot: Dot, target: Target, given_tiles: Mapping[str, int]) -> bool:
    def is_ready(operand: Expr) -> bool:
        return is_whole(operand) and operand.args[-1:] == dot.over

    is_cut_well = all(given_tiles.get(each.axis.name, 0) % _DEPTH == 0 for each in dot.over)
    return can_be_eight_bit(dot, target) and is_cut_well and all(map(is_ready, dot.args))
