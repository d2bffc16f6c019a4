"""The `library` emitter: a lone product as one of XLA's."""

from __future__ import annotations

from collections.abc import Mapping

from jax import lax

from ...ir.analysis.products import Product
from ...ir.expr import Read
from ...ir.types import Tensor
from ..evaluator import Array, Tile, aligned
from .plain import product


def emit(lone: Product, tensors: Mapping[Tensor, Array]) -> dict[Tensor, Array]:
    reads = [each for each in lone.dot.args if isinstance(each, Read)]
    # Without the barrier, XLA would merge products that share an operand, and copy their parts in and out.
    arrays = lax.optimization_barrier([tensors[each.tensor] for each in reads])
    left, right = (Tile(each.free, array) for each, array in zip(reads, arrays, strict=True))
    tensor = lone.result.tensor
    result = product(lone.dot.precision, left, right, lone.dot.over, tensor.dtype, lone.dot.is_eight_bit)
    return {tensor: aligned(result, lone.result.free).astype(tensor.dtype.numpy)}
