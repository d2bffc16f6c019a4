"""Sorts the leaves of a call into arrays, which become parameters, and the rest, for which it is traced anew."""

from __future__ import annotations

import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import GetAttrKey

from .. import places
from ..imported import type_named

_NUMERIC = ("bool", "int", "uint", "float", "bfloat", "complex")


class Call:
    """A function that is a pytree itself, as a module of Equinox or Flax is, has its weights after the arguments."""

    def __init__(self, function: Callable[..., Any], positional: Sequence[Any], named: Mapping[str, Any]) -> None:
        self.function = function
        owner = function.__self__ if isinstance(function, types.MethodType) else function
        self._method = function.__func__ if isinstance(function, types.MethodType) else None
        self._tree: Any
        found, self._tree = jax.tree.flatten_with_path((tuple(positional), dict(named), owner))
        self._paths, self._leaves = [path for path, _ in found], [leaf for _, leaf in found]
        self._places = [place for place, (path, leaf) in enumerate(found) if _is_array(path, leaf)]
        self._positional = len(positional)
        self.arrays = [self._leaves[place] for place in self._places]
        self.types = tuple(map(_type_of, self.arrays))

    @property
    def key(self) -> Hashable:
        """Equal for two calls that trace alike, as long as the first is kept."""
        dynamic = set(self._places)
        others = (_key_of(leaf) for place, leaf in enumerate(self._leaves) if place not in dynamic)
        return self._tree, self.types, *others

    @property
    def weights(self) -> int:
        """How many of the last arrays are the function's own."""
        return sum(self._paths[place][0].idx == 2 for place in self._places)

    @property
    def names(self) -> list[str]:
        positional = places.parameter_names(self.function, self._positional)
        names = []
        for kind, *path in (self._paths[place] for place in self._places):
            words = [jax.tree_util.keystr((each,), simple=True) for each in path]
            words[:1] = [positional[path[0].idx]] if kind.idx == 0 else words[:1]
            names.append("_".join(words[:-1] if len(words) > 1 and words[-1] == "value" else words))
        return names

    def without_arrays(self) -> Callable[..., Any]:
        """The call as a function of its arrays. It keeps none of them alive."""
        tree, method, spots = self._tree, self._method, self._places
        leaves = [None if place in spots else leaf for place, leaf in enumerate(self._leaves)]

        def flat(*arrays: Any) -> Any:
            given = dict(zip(spots, arrays, strict=True))
            positional, named, owner = tree.unflatten(given.get(place, leaf) for place, leaf in enumerate(leaves))
            return (owner if method is None else types.MethodType(method, owner))(*positional, **named)

        return flat


def _is_array(path: Sequence[Any], leaf: Any) -> bool:
    """A number that is an attribute of a module configures it. So does a module's key for dropout that is off."""
    is_attribute = path[0].idx == 2 or any(isinstance(each, GetAttrKey) for each in path)
    if type(leaf) in (bool, int, float):
        return not is_attribute
    is_array = hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)
    return is_array and not (is_attribute and isinstance(leaf, jax.Array) and not type_named(str(leaf.dtype), True))


def _type_of(leaf: Any) -> jax.ShapeDtypeStruct:
    if type(leaf) in (bool, int, float):
        return jax.ShapeDtypeStruct((), jax.dtypes.canonicalize_dtype(type(leaf)), weak_type=True)
    dtype = leaf.dtype
    if not isinstance(leaf, jax.Array):
        name = dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")  # of any byte order
        dtype = jax.dtypes.canonicalize_dtype(np.dtype(name)) if name.startswith(_NUMERIC) else dtype
    return jax.ShapeDtypeStruct(tuple(leaf.shape), dtype, weak_type=getattr(leaf, "weak_type", False))


def _key_of(leaf: Any) -> object:
    is_hashable = isinstance(leaf, Hashable) and not isinstance(leaf, jax.Array)
    return (type(leaf), leaf) if is_hashable else id(leaf)
