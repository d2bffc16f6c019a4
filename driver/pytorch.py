"""`to_torch` and `torch_graphs`. PyTorch is optional, and slow to load, so nothing here imports it before it must."""

from __future__ import annotations

import os
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..ir.errors import Error
from .function import Function

if TYPE_CHECKING:
    from .tracing import TracedProgram


@dataclass(frozen=True)
class TorchGraph:
    """What became of one graph of `torch.compile`'s, at one set of shapes."""

    name: str
    operations: int  # views and allocations are not counted
    in_pytorch: tuple[str, ...]  # for each operation that was not compiled: its line, its name, and why
    programs: tuple[TracedProgram, ...]

    @property
    def compiled(self) -> int:
        return self.operations - len(self.in_pytorch)

    def __repr__(self) -> str:
        head = f"'{self.name}': Headrace compiled {self.compiled} of {self.operations} operations"
        lines = (f"  {line}" + f" ({count} times)" * (count > 1) for line, count in Counter(self.in_pytorch).items())
        return "\n".join([f"{head}. PyTorch runs", *lines]) if self.in_pytorch else head


GRAPHS = deque[TorchGraph](maxlen=256)


def torch_graphs() -> list[TorchGraph]:
    """The graphs that `torch.compile` has run with our back end, the latest last."""
    return list(GRAPHS)


def to_torch(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a function from `jit` take and return PyTorch's tensors, with gradients."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of a GPU when it starts
    if not isinstance(function, Function):
        from .traced_function import TracedFunction

        if not isinstance(function, TracedFunction):
            raise Error(f"to_torch takes a function from jit, not {type(function).__name__}")
    try:
        from .torch_operators import in_graphs, layer
    except ModuleNotFoundError as missing:
        raise Error(f"to_torch needs '{missing.name}', which is not installed", repair="pip install torch") from None
    return layer(function) if isinstance(function, Function) else in_graphs(function._through(layer))
