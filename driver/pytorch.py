"""`to_torch`. PyTorch is optional, and slow to load, so its operators are registered only once this is called."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from ..ir.errors import Error
from .function import Function


def to_torch(function: Function) -> Callable[..., Any]:
    """Makes a function from `jit` take and return PyTorch's tensors, with gradients."""
    if not isinstance(function, Function):
        raise Error(f"to_torch takes a function from jit, not {type(function).__name__}")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of a GPU when it starts
    try:
        from .torch_operators import layer
    except ModuleNotFoundError as missing:
        raise Error(f"to_torch needs '{missing.name}', which is not installed", repair="pip install torch") from None
    return layer(function)
