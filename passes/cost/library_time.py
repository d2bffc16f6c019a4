"""How long XLA and its library take over a lone product."""

from __future__ import annotations

from ...ir.analysis.products import Product
from ...ir.expr import Read, free_in, positions_in
from ...ir.target import Target
from ...ir.types import Tensor
from .block_time import norm

_TILE = 128  # each side of its tiles, about


def library_seconds(product: Product, target: Target) -> float:
    """It runs near the roofline at any shape. But where rows are not aligned, its threads move every element."""
    timings, dot = target.timings, product.dot
    assert timings
    arrays, terms = (
        [each for each in (*dot.args, product.result) if isinstance(each, Read)],
        positions_in(free_in(dot.args)),
    )
    odd = [each for each in arrays if _row_bytes(each.tensor) % target.staging.row_alignment_bytes]
    moves = sum(max(positions_in(each.free), 0 if each is product.result else terms / _TILE) for each in odd)
    rate = timings.matrix_flops_per_second if dot.precision.is_narrow else 2 * timings.instructions_per_second
    computing = norm(
        timings.overlap, 2 * terms / rate, moves * timings.unstaged_instructions / timings.instructions_per_second
    )
    moving = sum(each.tensor.size_bytes for each in arrays) / target.dram_bytes_per_second
    return target.launch_seconds + norm(2 * timings.overlap, computing, moving)


def _row_bytes(tensor: Tensor) -> int:
    return tensor.shape[-1] * tensor.dtype.size_bytes if tensor.shape else 0
