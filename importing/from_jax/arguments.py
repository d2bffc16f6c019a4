"""Sorts the leaves of a call into arrays, which become parameters, and the rest, for which it is traced anew."""

from __future__ import annotations

import enum
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.tree_util import GetAttrKey

from ...ir.errors import Error
from .. import places
from ..imported import type_named

_NUMERIC = ("bool", "int", "uint", "float", "bfloat", "complex")
_POSITIONAL, _NAMED, _OWN = range(3)  # the parts of a call


@dataclass(frozen=True)
class _Leaf:
    part: int
    path: Sequence[Any]
    value: Any
    type: Any

    @property
    def is_traced(self) -> bool:
        return self.type is not None

    @property
    def is_a_parameter(self) -> bool:
        """An array of another type, such as the key of a dropout that is off, is an error only if it is used."""
        return self.is_traced and type_of_parameter(self.type) is not None


def type_of_parameter(given: Any) -> Any:
    return type_named(given.dtype.name, is_input=True)


class Call:
    """A function that is a pytree itself, as a module of Equinox or Flax is, has its weights after the arguments."""

    def __init__(self, function: Callable[..., Any], positional: Sequence[Any], named: Mapping[str, Any]) -> None:
        self.function, self._count = function, len(positional)
        self._method = function.__func__ if isinstance(function, types.MethodType) else None
        owner = function.__self__ if isinstance(function, types.MethodType) else function
        self._tree: Any
        found, self._tree = jax.tree.flatten_with_path(parts := (tuple(positional), dict(named), owner))
        modules = _modules_in(parts) if any(type(each) is float for _, each in found) else []
        self._leaves = [_Leaf(path[0].idx, path[1:], each, _type_of(path, each, modules)) for path, each in found]
        parameters = [each for each in self._leaves if each.is_a_parameter]
        self.arrays = [each.value for each in parameters]
        self.weights = [each.value for each in parameters if each.part == _OWN]  # the last of the arrays

    @property
    def key(self) -> Hashable:
        """Equal for two calls that trace alike, as long as the first is kept."""
        return self._tree, *(each.type if each.is_traced else self._identity(each) for each in self._leaves)

    @property
    def traced(self) -> list[tuple[str, Any]]:
        """The name and the type of each argument of `flat`."""
        return [(self._name(each), each.type) for each in self._leaves if each.is_traced]

    def flat(self) -> Callable[..., Any]:
        """The call as a function of its arrays. It keeps none of them alive."""
        tree, method = self._tree, self._method
        fixed = {place: each.value for place, each in enumerate(self._leaves) if not each.is_traced}
        states = {
            place: self._name(each)
            for place, each in enumerate(self._leaves)
            if each.is_traced and _is_attribute(each.path)
        }

        def function(*arrays: Any) -> Any:
            given = iter(arrays)
            leaves = [fixed[place] if place in fixed else next(given) for place in range(tree.num_leaves)]
            positional, named, owner = parts = tree.unflatten(leaves)
            result = (types.MethodType(method, owner) if method else owner)(*positional, **named)
            after = set(map(id, jax.tree.leaves(parts)))
            for name in (name for place, name in states.items() if id(leaves[place]) not in after):
                message = f"the function changes '{name}' in place, and the caller would not see that"
                raise Error(message, places.current(), "return the new state, or switch the module to evaluation")
            return result

        return function

    def _name(self, leaf: _Leaf) -> str:
        words = [jax.tree_util.keystr((each,), simple=True) for each in leaf.path]
        if leaf.part == _POSITIONAL:
            words[0] = places.parameter_names(self.function, self._count)[leaf.path[0].idx]
        return "_".join(words[:-1] if len(words) > 1 and words[-1] == "value" else words)  # NNX's box for an array

    def _identity(self, leaf: _Leaf) -> object:
        value = leaf.value
        is_a_value = isinstance(value, Hashable) and type(value).__eq__ is not object.__eq__
        if is_a_value and not callable(value):
            return type(value), value
        if leaf.part == _OWN or callable(value) or isinstance(value, enum.Enum):
            return id(value)
        message = f"'{self._name(leaf)}' is a {type(value).__name__}, which is no pytree and could change unseen"
        raise Error(message, places.definition_of(self.function), "make it a frozen dataclass, a dict or a NamedTuple")


def _is_attribute(path: Sequence[Any]) -> bool:
    return any(isinstance(each, GetAttrKey) for each in path)


def _modules_in(tree: Any) -> list[Any]:
    return [path for path, each in jax.tree.leaves_with_path(tree, is_leaf=callable) if callable(each)]


def _type_of(path: Sequence[Any], leaf: Any, modules: Sequence[Any]) -> jax.ShapeDtypeStruct | None:
    """The numbers of a module configure it, and so does any whole number that is an attribute."""
    if type(leaf) in (bool, int, float):
        is_fixed = path[0].idx == _OWN or any(path[: len(each)] == each for each in modules)
        is_fixed |= type(leaf) is not float and _is_attribute(path)
        return None if is_fixed else jax.ShapeDtypeStruct((), jax.dtypes.canonicalize_dtype(type(leaf)), weak_type=True)
    if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")) or isinstance(leaf, type):
        return None
    dtype = leaf.dtype
    if not isinstance(leaf, jax.Array):
        name = dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")  # of any byte order
        dtype = jax.dtypes.canonicalize_dtype(np.dtype(name)) if name.startswith(_NUMERIC) else dtype
    return jax.ShapeDtypeStruct(tuple(map(int, leaf.shape)), dtype, weak_type=getattr(leaf, "weak_type", False))
