"""Predicts the time of a lone product in XLA's library. Its shares of the tensor cores' rate are an H200's."""

from __future__ import annotations

import itertools

from ...ir.analysis.products import Product
from ...ir.expr import Dot, Read, free_in, positions_in
from ...ir.target import Target
from .block_time import norm

_SHARE = 0.93
_UNALIGNED_SHARE = 0.16  # at worst, if any array's rows are not aligned: threads then move every element


def library_seconds(product: Product, target: Target) -> float:
    """It runs near the roofline at any shape. But an array that is no stack of matrices is transposed first."""
    timings, dot = target.timings, product.dot
    assert timings
    arrays = [each for each in (*dot.args, product.result) if isinstance(each, Read)]
    rows = (each.tensor.shape[-1] * each.tensor.dtype.size_bytes for each in arrays if len(each.args) > 1)
    share = _UNALIGNED_SHARE if any(each % target.staging.row_alignment_bytes for each in rows) else _SHARE
    matrix_rate = share * timings.matrix_flops_per_second * target.speed_up(dot)
    rate = matrix_rate if dot.precision.is_narrow or dot.is_eight_bit else 2 * timings.instructions_per_second
    computing = 2 * positions_in(free_in(dot.args)) / rate
    moving = sum(each.size_bytes for each in {each.tensor for each in arrays}) / target.dram_bytes_per_second
    transposed = (each.tensor for each in arrays if not _is_a_stack(each, dot))
    copying = sum(target.launch_seconds + 2 * each.size_bytes / target.dram_bytes_per_second for each in transposed)
    return max(timings.start_seconds + norm(2 * timings.overlap, computing, moving), target.launch_seconds) + copying


def _is_a_stack(array: Read, dot: Dot) -> bool:
    """Whether the indices that play one part in the product lie side by side, and those of the batch not last."""
    indices = (index for each in array.args for index in each.free if index.axis.size > 1)
    parts = [each for each, _ in itertools.groupby(tuple(i in arg.free for arg in (*dot.args, dot)) for i in indices)]
    return len(parts) == len(set(parts)) and not (parts and all(parts[-1]))
