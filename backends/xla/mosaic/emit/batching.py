"""`vmap` over a kernel adds an axis to its grid, and CUDA allows only so many blocks along any but the first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_MOST_BLOCKS = 65_535


def mappable(kernel: Callable[..., Any], room: int = _MOST_BLOCKS) -> Callable[..., Any]:
    """A larger batch takes several launches. `room` is what the inner `vmap`s have left."""
    function = jax.custom_batching.custom_vmap(kernel)

    @function.def_vmap
    def rule(count: int, are_batched: Sequence[bool], *operands: Any) -> Any:
        def on_some(batched: Sequence[Any]) -> Any:
            given = iter(batched)
            arguments = [
                next(given) if is_batched else each for each, is_batched in zip(operands, are_batched, strict=True)
            ]
            mapped = jax.vmap(kernel, in_axes=tuple(0 if each else None for each in are_batched))
            return mappable(mapped, room // len(batched[0]))(*arguments)

        batched = [each for each, is_batched in zip(operands, are_batched, strict=True) if is_batched]
        if not count:
            one = jax.eval_shape(on_some, [jax.ShapeDtypeStruct((1, *each.shape[1:]), each.dtype) for each in batched])
            results = tuple(jnp.zeros((0, *each.shape[1:]), each.dtype) for each in one)
        elif count <= room:
            results = on_some(batched)
        else:
            full = count // room * room
            launches = lax.map(on_some, [each[:full].reshape(-1, room, *each.shape[1:]) for each in batched])
            parts = [[each.reshape(full, *each.shape[2:]) for each in launches]]
            parts += [on_some([each[full:] for each in batched])] if full < count else []
            results = tuple(map(jnp.concatenate, zip(*parts, strict=True)))
        return results, jax.tree.map(lambda _: True, results)

    return function
