"""How long XLA and its library take over a lone product."""

from __future__ import annotations

from ...ir.analysis.products import Product
from ...ir.expr import Read, free_in, positions_in
from ...ir.target import Target
from .block_time import norm


def library_seconds(product: Product, target: Target) -> float:
    """It runs near the roofline at any shape, once the arrays whose rows are not aligned have been padded."""
    timings, dot = target.timings, product.dot
    assert timings
    arrays = [each.tensor for each in (*dot.args, product.result) if isinstance(each, Read)]
    rate = timings.matrix_flops_per_second if dot.precision.is_narrow else 2 * timings.instructions_per_second
    times = (
        2 * positions_in(free_in(dot.args)) / rate,
        sum(each.size_bytes for each in arrays) / target.dram_bytes_per_second,
    )
    alignment = target.staging.row_alignment_bytes
    padded = [each for each in arrays if each.shape and each.shape[-1] * each.dtype.size_bytes % alignment]
    copying = sum(target.launch_seconds + 2 * each.size_bytes / target.dram_bytes_per_second for each in padded)
    return target.launch_seconds + norm(timings.overlap * 2, *times) + copying
