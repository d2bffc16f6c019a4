"""Operations that XLA does inexactly in f32, done in float64 and rounded once.

It turns a division into a product with a reciprocal, its GPUs divide to within two units of the last place, and its
`exp2` and `log2` go by way of the natural ones. It also adds up a product in an order that depends on the shapes.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp

from ...evaluator import Array
from ..common.scalars import Operations, rounded


def to_double(array: Array) -> Array:
    with jax.enable_x64(True):
        return array.astype(jnp.float64)


def from_double(array: Array) -> Array:
    """Without `rounded`, XLA would drop this conversion together with the next one."""
    with jax.enable_x64(True):
        single = array.astype(jnp.float32)
    return rounded(single)


def in_double(operation: Callable[..., Array]) -> Callable[..., Array]:
    def widened(*arrays: Array) -> Array:
        with jax.enable_x64(True):
            result = operation(*map(to_double, arrays))
        return from_double(result)

    return widened


EXACT_OPERATIONS: Operations = {
    # No quotient of two f32s is near enough to a tie for the extra rounding to show. LLVM would narrow a plain `x / y`.
    "div": in_double(lambda x, y: x * (1 / y)),
    "exp2": in_double(jnp.exp2),
    "log2": in_double(jnp.log2),
}
