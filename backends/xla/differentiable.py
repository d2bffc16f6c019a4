"""Lets JAX differentiate a compiled program, by another that computes its gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from ..evaluator import Array
from ..protocol import Pullback
from .common.varying import varied, varying_like

Results = Callable[..., tuple[Array, ...]]


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Wanted:
    places: tuple[int, ...]


def differentiable(function: Results, pullback: Pullback) -> Results:
    """Only the inputs are kept for the backward pass, which is compiled for just the gradients that are asked for."""
    custom = jax.custom_vjp(function)

    def forward(*primals: CustomVJPPrimal) -> tuple[tuple[Array, ...], Any]:
        arrays = [each.value for each in primals]
        return custom(*arrays), (arrays, _Wanted(tuple(place for place, each in enumerate(primals) if each.perturbed)))

    def backward(saved: tuple[Sequence[Array], _Wanted], cotangents: Sequence[Array]) -> tuple[Array | None, ...]:
        arrays, wanted = saved
        given = {number: each for number, each in enumerate(cotangents) if not isinstance(each, SymbolicZero)}
        gradients = pullback(arrays, wanted.places, given)
        return tuple(map(gradients.get, range(len(arrays))))

    custom.defvjp(forward, backward, symbolic_zeros=True)

    @functools.wraps(function)
    def alike(*arrays: Array) -> tuple[Array, ...]:
        """The gradient of an argument that all devices share is then summed over them, by JAX."""
        with varying_like(arrays):
            return custom(*varied(arrays))

    return alike
