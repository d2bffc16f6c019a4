"""Mosaic picks its own instructions for the device that JAX names, so that is the oldest one that we generate for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractDevice, AbstractMesh


class _Ampere(AbstractDevice):
    compute_capability = "8.0"


def with_oldest_instructions(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """A caller's mesh names the device itself, and that can run what Mosaic picks for it."""

    def call(*operands: Any) -> Any:
        if not jax.sharding.get_abstract_mesh().empty:
            return kernel(*operands)
        with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=_Ampere("Ampere", None, "gpu"))):
            return kernel(*operands)

    return call
