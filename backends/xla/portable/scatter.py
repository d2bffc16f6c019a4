"""Combining a tile into an array at given positions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from ...evaluator import Array

_ROUNDING = {"add": jnp.add, "mul": jnp.multiply}  # whose results depend on the order


def scattered(
    array: Array, op: str, positions: Sequence[Array], values: Array, counts: Array, in_order: bool = False
) -> Array:
    """All have the shape of the values. Those for which `counts` is false, or that fall outside, are dropped."""
    if array.size == 0:
        return array
    places, values, counts = [each.ravel() for each in positions], values.ravel(), counts.ravel()
    for place, size in zip(places, array.shape, strict=True):
        counts &= (place >= 0) & (place < size)  # JAX would count a negative position from the end
    places[0] = jnp.where(counts, places[0], array.shape[0])
    method = {"replace": "set", "mul": "multiply"}.get(op, op)
    with jax.enable_x64(array.dtype == jnp.float64):
        if op == "replace" or (in_order and op in _ROUNDING and jnp.issubdtype(array.dtype, jnp.floating)):
            # XLA takes the updates of one place in any order. A stable sort puts them side by side, and one stays.
            *places, values = lax.sort((*places, values), num_keys=len(places), is_stable=True)
            is_repeated = jnp.all(jnp.stack([place[:-1] == place[1:] for place in places]), axis=0)
            if op != "replace":
                wide = values.astype(jnp.float64 if array.dtype == jnp.float64 else jnp.float32)
                values = _running(_ROUNDING[op], wide, continues=jnp.append(False, is_repeated))
            places[0] = jnp.where(jnp.append(is_repeated, False), array.shape[0], places[0])
        return getattr(array.at[tuple(places)], method)(values.astype(array.dtype), mode="drop")


def _running(merge: Callable[[Array, Array], Array], values: Array, continues: Array) -> Array:
    """A segmented scan: each value merged with those before it, back to the last one that `continues` nothing."""

    def step(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
        return jnp.where(later[1], merge(earlier[0], later[0]), later[0]), earlier[1] & later[1]

    return lax.associative_scan(step, (values, continues))[0]
