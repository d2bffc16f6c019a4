"""`from layers import rope`: finds the files that a program imports from, and what each imported name stands for."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import resources
from importlib.resources.abc import Traversable

from ..ir.errors import Error, Source, Span, did_you_mean
from ..ir.text.source import on_disk
from ..ir.types import Names
from . import advice
from .limits import MAX_FILES
from .text import syntax
from .text.parser import parse_declarations
from .text.source import make_source, read_source

_KINDS = {syntax.AxisDeclaration: "an axis", syntax.Assign: "a constant", syntax.Function: "a function"}


@dataclass(frozen=True, eq=False)
class Origin:
    """Where a name is declared, and what it is called there."""

    file: File
    name: str
    declaration: syntax.Declaration


@dataclass(eq=False)
class File:
    source: Source
    declarations: tuple[syntax.Declaration, ...]
    origins: dict[str, Origin] = field(default_factory=dict)  # of its own names, and of those that it imports
    imported: list[File] = field(default_factory=list)

    def of_kind(self, kind: type) -> dict[str, Origin]:
        return {name: each for name, each in self.origins.items() if isinstance(each.declaration, kind)}

    @property
    def files(self) -> list[File]:
        """Each after those that it imports from, and so this one last."""
        found: dict[File, None] = {}

        def visit(file: File) -> None:
            for each in file.imported:
                if each not in found:
                    visit(each)
            found[file] = None

        visit(self)
        return list(found)

    def axis_names(self) -> dict[syntax.AxisDeclaration, str]:
        """For the whole program. An axis that this file does not import gives way to one that has its name here."""
        ours = {each.declaration: name for name, each in self.of_kind(syntax.AxisDeclaration).items()}
        names = Names(tuple(ours.values()))
        declared = (each for file in self.files for each in file.declarations)
        axes = (each for each in declared if isinstance(each, syntax.AxisDeclaration))
        return {each: ours.get(each) or names.fresh(each.name) for each in axes}


def link(source: Source, folder: str | None) -> File:
    """Imports are looked for in `folder`, if there is one, and then among the bundled examples."""
    is_file = folder is not None and os.path.isfile(on_disk(source.name))
    return _Linker().file(os.path.realpath(on_disk(source.name)) if is_file else source.name, source, folder)


class _Linker:
    def __init__(self) -> None:
        self._done: dict[str, File] = {}
        self._open: dict[str, Source] = {}  # the chain of imports that leads here

    def file(self, key: str, source: Source, folder: str | None) -> File:
        self._open[key], lines = source, parse_declarations(source)
        file = File(source, tuple(each for each in lines if not isinstance(each, syntax.Import)))
        for line in lines:
            for name, origin in self._names(line, file, folder):
                _add(file, name, origin)
        del self._open[key]
        return self._done.setdefault(key, file)

    def _names(
        self, line: syntax.Declaration | syntax.Import, file: File, folder: str | None
    ) -> Iterator[tuple[syntax.Name, Origin]]:
        if not isinstance(line, syntax.Import):
            yield from ((name, Origin(file, name.text, line)) for name in syntax.names_bound(line))
            return
        file.imported.append(other := self._imported(line.file, folder))
        for name, alias in line.names:
            if name.text not in other.origins:
                repair = did_you_mean(name.text, other.origins) or f"it has {', '.join(other.origins) or 'nothing'}"
                raise Error(f"'{other.source.name}' has no '{name.text}'", name.span, repair)
            yield alias, other.origins[name.text]

    def _imported(self, name: syntax.Name, folder: str | None) -> File:
        bundled = _examples().joinpath(f"{name.text}.hr")
        path = os.path.join(folder or "", bundled.name)
        is_beside = folder is not None and os.path.lexists(on_disk(path))
        if not (is_beside or bundled.is_file()):
            message = f"there is no '{bundled.name}' beside this file, and no bundled example of that name"
            raise Error(message, name.span, advice.for_module(name.text) or _similar(name.text, folder))
        key = os.path.realpath(on_disk(path)) if is_beside else bundled.name
        if key in self._open:
            raise _circle([each.name for each in self._open.values()][[*self._open].index(key) :], name.span)
        if key in self._done:
            return self._done[key]
        if len(self._done) + len(self._open) >= MAX_FILES:
            raise Error(f"the program is over the limit of {MAX_FILES} files", name.span)
        source = read_source(path) if is_beside else make_source(bundled.name, bundled.read_text(encoding="utf-8"))
        return self.file(key, source, folder if is_beside else None)


def _add(file: File, name: syntax.Name, origin: Origin) -> None:
    """A constant or a function may be bound again, but an axis is declared once, and a name is of one kind."""
    is_axis = isinstance(origin.declaration, syntax.AxisDeclaration)
    if (earlier := file.origins.get(name.text)) and earlier is not origin:
        is_own = earlier.file is origin.file is file
        if is_axis or not is_own or type(earlier.declaration) is not type(origin.declaration):
            place = next(each.span for each in syntax.names_bound(earlier.declaration) if each.text == earlier.name)
            message = f"'{name.text}' is already {_KINDS[type(earlier.declaration)]}, declared at {place}"
            raise Error(message, name.span, "rename one of them")
    elif is_axis and not earlier and origin in file.origins.values():
        raise Error(f"the axis '{origin.name}' is imported under two names", name.span, "keep one of them")
    file.origins[name.text] = origin


def _circle(chain: list[str], span: Span) -> Error:
    if len(chain) == 1:
        return Error("this file imports from itself", span, "if you mean a bundled example, rename this file")
    message = f"the imports go round in a circle: {' -> '.join([*chain, chain[0]])}"
    return Error(message, span, "move what the files share into one that imports neither")


def _examples() -> Traversable:
    return resources.files(f"{__name__.partition('.')[0]}.examples")


def _similar(name: str, folder: str | None) -> str | None:
    files = [each.name for each in _examples().iterdir()]
    with contextlib.suppress(OSError):
        files += os.listdir(on_disk(folder or ".")) if folder is not None else []
    return did_you_mean(name, [each.removesuffix(".hr") for each in files if each.endswith(".hr")])
