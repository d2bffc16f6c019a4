"""`load` and `parse`: from a file or a string, in the language or in the IR's text form, to a program without sizes."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import resources
from importlib.resources.abc import Traversable
from typing import Any, ClassVar, TypeAlias

from .. import dsl, examples
from ..dsl import Module, Parameter
from ..ir.errors import Error, Source, Span, did_you_mean
from ..ir.program import Program
from ..ir.text.source import normal_name, on_disk

_IR_HEADER = re.compile(r"hrir\s+\d")


class WrittenProgram(Module):
    """A program in the language, which a notebook can show."""

    def _repr_html_(self) -> str:
        from .pages.notebook import program_html  # only a notebook needs it

        return program_html(self.elaborate, self.source)


@dataclass(frozen=True, repr=False, eq=False)
class SavedProgram:
    """A program whose sizes are fixed, as in the IR's text form. It stands in for a `Module`."""

    program: Program
    span: Span
    # Arrays by the names of parameters, which a traced program has:
    values: Mapping[str, Any] = field(default_factory=dict)  # as samples
    examples: Mapping[str, Any] = field(default_factory=dict)  # to measure with
    constants: frozenset[str] = frozenset()  # the parameters that the function captured

    kind: ClassVar[str] = "IR"
    for_other_sizes: ClassVar[str] = "print the IR again at those sizes"

    @property
    def name(self) -> str:
        return self.program.name

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return tuple(
            Parameter(tensor.name, tensor.dtype, tuple(axis.name for axis in tensor.axes), self.span)
            for tensor in self.program.arguments
        )

    def __repr__(self) -> str:
        return f"<program '{self.name}' after {self.program.after}, from {self.span.source.name}>"

    def _repr_html_(self) -> str:
        from .pages.notebook import program_html  # only a notebook needs it

        return program_html(lambda: self.program, self.span.source)

    def elaborate(self, sizes: Mapping[str, int], constants: Mapping[str, Any], types: Mapping[str, Any]) -> Program:
        for option, given in {"sizes": sizes, "constants": constants, "types": types}.items():
            if given:
                raise Error(f"the {option} of a program in IR are fixed", self.span, "set them when you print it")
        return self.program


Loaded: TypeAlias = Module | SavedProgram


def load(path: str | os.PathLike[str], entry: str | None = None) -> Loaded:
    """Reads a `.hr` or `.hrir` file, or the bundled example of that name.

    `entry` names the function to compile. Without it, that is the last `def` with a result annotation.
    """
    if not isinstance(path, str | os.PathLike):
        raise Error(f"load takes a path, not {type(path).__name__}")
    name = os.fsdecode(path)
    if "\n" in name:
        raise Error("this looks like a program, not a path", repair="parse(text) reads a program from a string")
    if name.isidentifier() and not os.path.isfile(on_disk(name)):
        return _parse_source(_example(name), entry, folder=None)
    try:
        source = dsl.read_source(name)
    except Error as error:
        example = os.path.splitext(os.path.basename(name))[0]
        if example in bundled_examples() and not os.path.lexists(on_disk(name)):
            hint = f"for the bundled example, write just '{example}'"
            error.repair = f"{error.repair} Or, {hint}" if error.repair else hint
        raise
    return _parse_source(source, entry, os.path.dirname(name))


def parse(text: str, entry: str | None = None) -> Loaded:
    """Reads a program, in the language or in the IR's text form, from a string. `entry` is as for `load`."""
    if not isinstance(text, str):
        raise Error(f"parse takes a string, not {type(text).__name__}", repair="load(path) reads a file")
    return _parse_source(dsl.make_source("<string>", text), entry, folder="")


def require_loaded(program: object) -> None:
    if not isinstance(program, Module | SavedProgram):
        raise Error(
            f"expected a program, not {type(program).__name__}",
            repair="make one with load or parse, or trace a function",
        )


def bundled_examples() -> dict[str, Traversable]:
    """The files in `examples/`, by their names without the suffix."""
    files = sorted(resources.files(examples).iterdir(), key=lambda file: file.name)
    return {os.path.splitext(file.name)[0]: file for file in files if file.name.endswith((".hr", ".hrir"))}


def _example(name: str) -> Source:
    known = bundled_examples()
    if name not in known:
        repair = did_you_mean(name, known) or f"the examples are {', '.join(known)}"
        raise Error(f"there is no file or bundled example called '{name}'", repair=repair)
    return dsl.make_source(known[name].name, known[name].read_text(encoding="utf-8"))


def _parse_source(source: Source, entry: str | None, folder: str | None) -> Loaded:
    if not isinstance(entry, str | None):
        raise Error(f"entry must be the name of a function, not {entry!r}")
    if not _is_ir(source):
        return dsl.parse(source, entry, WrittenProgram, folder)
    from ..ir.text.parser import parse_program  # only saved IR needs it

    program = parse_program(source)
    saved = SavedProgram(program, program.span or Span(source, 1, 1))
    if entry is not None and normal_name(entry) != program.name:
        raise Error(f"there is no entry '{entry}': this IR holds only '{program.name}'", saved.span)
    return saved


def _is_ir(source: Source) -> bool:
    lines = (line.strip() for line in source.text.split("\n"))
    first = next((line for line in lines if line and not line.startswith("#")), "")
    return source.name.endswith(".hrir") or _IR_HEADER.match(first) is not None
