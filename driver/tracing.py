"""`trace`: a function of JAX or PyTorch as a program."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from ..ir.errors import Error
from ..ir.program import Program
from .loading import SavedProgram
from .output.text import Text

if TYPE_CHECKING:
    from ..importing.imported import Imported


@dataclass(frozen=True, repr=False, eq=False)
class TracedProgram(SavedProgram):
    """Its sizes and types are those of the examples that it was traced for."""

    write: Callable[[], str] = field(kw_only=True)

    kind: ClassVar[str] = "trace"
    for_other_sizes: ClassVar[str] = "trace it again for those shapes"

    def __repr__(self) -> str:
        return f"<program '{self.name}', traced from {self.span.source.name}>"

    def text(self) -> str:
        """The program in the language."""
        return Text(self.write())

    def elaborate(self, sizes: Mapping[str, int], constants: Mapping[str, Any], types: Mapping[str, Any]) -> Program:
        for option, given in {"sizes": sizes, "constants": constants, "types": types}.items():
            if given:
                raise Error(f"the {option} of a traced program are fixed", self.span, "trace it with other examples")
        return self.program


def trace(function: Callable[..., Any], /, *examples: Any, **named: Any) -> TracedProgram:
    """The program that `function` is for arguments of these shapes and types.

    It is a function of JAX's arrays; or, if the examples are tensors, a function or a module of PyTorch's. The
    parameters are the leaves of the examples, and then a module's weights, which have their present values as samples.
    """
    if not callable(function):
        raise Error(f"trace takes a function, not {type(function).__name__}", repair="load(path) reads a file")
    if _is_for_torch(function, (examples, named)):
        from ..importing.from_torch import import_function

        return traced_program(*import_function(function, examples, named))
    from ..importing.from_jax import Call, import_call

    call = Call(function, examples, named)
    return traced_program(import_call(call)[0], call.arrays[: len(call.arrays) - len(call.weights)])


def traced_program(imported: Imported, examples: Sequence[Any] = ()) -> TracedProgram:
    """An example that is only a shape has no values to measure with."""
    program = imported.written.program
    names = [each.name for each in program.inputs]
    assert program.span
    return TracedProgram(
        program,
        program.span,
        values=dict(zip(reversed(names), reversed(imported.values), strict=False)),
        examples={name: each for name, each in zip(names, examples, strict=False) if _has_values(each)},
        constants=frozenset(names[len(names) - len(imported.constants) :]),
        write=imported.written.text,
    )


def _has_values(example: Any) -> bool:
    return isinstance(example, int | float) or (
        hasattr(example, "__array__") and not getattr(example, "is_meta", False)
    )


def is_torch_module(function: object) -> bool:
    return "torch" in sys.modules and isinstance(function, sys.modules["torch"].nn.Module)


def _is_for_torch(function: object, examples: Any) -> bool:
    if "torch" not in sys.modules:
        return False
    from ..importing.from_torch import has_tensors

    return is_torch_module(function) or has_tensors(examples)
