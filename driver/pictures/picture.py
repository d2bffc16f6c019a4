"""A picture as DOT, and the ways to render it: the `pygraphviz` wheel, or else the system's `dot`."""

from __future__ import annotations

import importlib.util
import itertools
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ...ir.errors import Error
from ..output import files

FORMATS = ("svg", "png", "pdf", "dot")
CHARTS = ("roofline", "timeline")  # the views that Matplotlib draws, which have no DOT

_MOST_BOXES = 600  # laying out more takes minutes, and nobody could read the result
_PNG_DOTS_PER_INCH = 144


class NoRenderer(Error):
    def __init__(self, repair: str) -> None:
        super().__init__("there is nothing here to render DOT with", repair=repair)


@dataclass(frozen=True)
class Picture:
    """Displays itself in a notebook."""

    dot: str = field(repr=False)
    _boxes: int = field(default=0, repr=False)  # that Graphviz has to find places for

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes SVG, PNG, PDF or DOT, as the name's suffix says. Without a renderer, DOT is written beside it."""
        if not isinstance(path, str | os.PathLike):
            raise Error(f"save takes a path, not {type(path).__name__}")
        name = os.fspath(path)
        kind = writable_format(name)
        try:
            files.write_bytes(name, self.dot.encode() if kind == "dot" else render(self, kind))
        except NoRenderer as missing:
            spare = _unused_name(name.removesuffix(f".{kind}"), ".dot")
            files.write_bytes(spare, self.dot.encode())
            message = f"{missing.message}, so '{spare}' was written in place of '{name}'"
            raise Error(message, repair=missing.repair) from None

    def _repr_svg_(self) -> str | None:
        try:
            return render(self, "svg").decode()
        except Error:
            return None


def writable_format(path: str, is_graph: bool = True) -> str:
    """The format that a file's name asks for. A place that cannot be written is refused. Only a graph can be DOT."""
    if (kind := path.rpartition(".")[2]) == "dot" and not is_graph:
        raise Error(f"cannot write '{path}': a chart has no DOT", repair="end the name with .svg, .png or .pdf")
    if kind not in FORMATS:
        message = f"cannot write '{path}': its name does not say which kind of picture it is"
        raise Error(message, repair="end the name with .svg, .png" + (", .pdf or .dot" if is_graph else " or .pdf"))
    files.require_writable(path, f".{kind}")
    return kind


def render(picture: Picture, kind: str) -> bytes:
    if picture._boxes > _MOST_BOXES:
        message = f"the picture has {picture._boxes:,} boxes, and more than {_MOST_BOXES} take too long to lay out"
        raise Error(message, repair="draw one kernel, or save it as .dot")
    source = picture.dot
    if kind == "png":
        source = source.replace("{", f"{{ dpi={_PNG_DOTS_PER_INCH}", 1)
    repair = "pip install 'pygraphviz>=2'"
    for command in _renderers(kind):
        finished = subprocess.run(command, input=source.encode(), capture_output=True, check=False)
        if finished.stdout and not finished.returncode:
            return finished.stdout
        reason = finished.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "it crashed"
        if not reason.startswith("ImportError"):
            raise Error(f"Graphviz could not make the {kind.upper()}: {reason}", repair="save it as .dot")
        repair = f"install the system's Graphviz, or the library that pygraphviz lacks ({reason})"
    raise NoRenderer(repair)


def _renderers(kind: str) -> Iterator[list[str]]:
    if importlib.util.find_spec("pygraphviz"):
        # With -P, the files beside the script are not taken for modules of the same names.
        yield [sys.executable, "-P", str(Path(__file__).with_name("render_script.py")), kind]
    if dot := shutil.which("dot"):
        yield [dot, f"-T{kind}"]


def _unused_name(stem: str, suffix: str) -> str:
    """The user did not ask for this file, so it must not replace one."""
    names = (f"{stem}{f'-{number}' if number > 1 else ''}{suffix}" for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))
