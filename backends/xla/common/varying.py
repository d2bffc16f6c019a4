"""Inside a caller's `shard_map`, a type says along which of the mesh's axes a value varies. JAX wants them to match."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

import jax
from jax import lax

from ...evaluator import Array

Tree = TypeVar("Tree")

_AXES = ContextVar("axes", default=frozenset[str]())


@contextlib.contextmanager
def varying_like(arrays: Iterable[Array]) -> Iterator[None]:
    token = _AXES.set(frozenset[str]().union(*map(_axes_of, arrays)))
    try:
        yield
    finally:
        _AXES.reset(token)


def varied(tree: Tree) -> Tree:
    """The same values, typed as varying wherever any argument of the call does. So must a loop's start be."""

    def cast(array: Array) -> Array:
        return lax.pcast(array, tuple(_AXES.get() - _axes_of(array)), to="varying")

    result: Tree = jax.tree.map(cast, tree) if _AXES.get() else tree
    return result


def _axes_of(array: Array) -> frozenset[str]:
    return frozenset(jax.typeof(array).manual_axis_type.varying)
