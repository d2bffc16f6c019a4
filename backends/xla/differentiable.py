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


def differentiable(function: Results, count: int, pullback: Callable[[], Pullback]) -> Results:
    """It has `count` results. Both passes are compiled for just the gradients that are asked for."""
    custom = jax.custom_vjp(function)

    def forward(*primals: CustomVJPPrimal) -> tuple[tuple[Array, ...], Any]:
        arrays = [each.value for each in primals]
        wrt = tuple(place for place, each in enumerate(primals) if each.perturbed)
        outputs = pullback().forward(arrays, wrt)
        return tuple(outputs[:count]), (arrays, pullback().saved(outputs, wrt), _Wanted(wrt))

    def backward(
        residuals: tuple[list[Array], list[Array], _Wanted], cotangents: Sequence[Array]
    ) -> tuple[Array | None, ...]:
        arrays, saved, wanted = residuals
        given = {number: each for number, each in enumerate(cotangents) if not isinstance(each, SymbolicZero)}
        gradients = pullback().backward(arrays, saved, wanted.places, given)
        return tuple(map(gradients.get, range(len(arrays))))

    custom.defvjp(forward, backward, symbolic_zeros=True)

    @functools.wraps(function)
    def alike(*arrays: Array) -> tuple[Array, ...]:
        """The gradient of an argument that all devices share is then summed over them, by JAX."""
        with varying_like(arrays):
            return custom(*varied(arrays))

    return alike
