"""Combining a tile into an array at given positions."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from ...evaluator import Array


def scattered(array: Array, op: str, positions: Sequence[Array], values: Array, counts: Array) -> Array:
    """All have the shape of the values. Those for which `counts` is false, or that fall outside, are dropped."""
    if array.size == 0:
        return array
    places, values, counts = [each.ravel() for each in positions], values.ravel(), counts.ravel()
    for place, size in zip(places, array.shape, strict=True):
        counts &= (place >= 0) & (place < size)  # JAX would count a negative position from the end
    places[0] = jnp.where(counts, places[0], array.shape[0])
    if op == "replace":
        # XLA picks any of the duplicates. A stable sort puts them side by side, and then all but the last can go.
        *places, values = lax.sort((*places, values), num_keys=len(places), is_stable=True)
        is_repeated = jnp.all(jnp.stack([place[:-1] == place[1:] for place in places]), axis=0)
        places[0] = jnp.where(jnp.append(is_repeated, False), array.shape[0], places[0])
    method = {"replace": "set", "mul": "multiply"}.get(op, op)
    with jax.enable_x64(array.dtype == jnp.float64):
        return getattr(array.at[tuple(places)], method)(values.astype(array.dtype), mode="drop")
