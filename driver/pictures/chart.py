"""A Matplotlib figure that can be saved, and the style that all of them have."""

from __future__ import annotations

import contextlib
import io
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

import matplotlib
from matplotlib.figure import Figure

from ...ir.errors import Error
from ..output import files
from . import palette
from .picture import writable_format

_DOTS_PER_INCH = 144
_UNDATED = {"svg": ("Creator", "Date", "Format", "Type"), "pdf": ("CreationDate",), "png": ()}  # so the bytes repeat


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Whatever the user's own settings are. Text stays text, and a `$` in a name is no formula."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser has fonts of its own
        matplotlib.rcdefaults()
        matplotlib.rc("svg", fonttype="none", hashsalt="headrace")
        matplotlib.rc("text", parse_math=False, color=palette.INK)
        matplotlib.rc("font", size=9.5, **{"sans-serif": ["Arial", "Helvetica", "Liberation Sans", "DejaVu Sans"]})
        matplotlib.rc("axes", edgecolor=palette.LINE, titlelocation="left", titleweight="bold", axisbelow=True)
        matplotlib.rc("axes.spines", top=False, right=False)
        matplotlib.rc("grid", color=palette.UNUSED)
        matplotlib.rc("legend", frameon=False)
        yield


@dataclass(frozen=True)
class Chart:
    """Displays itself in a notebook."""

    _figure: Figure = field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes SVG, PNG or PDF, as the name's suffix says."""
        if not isinstance(path, str | os.PathLike):
            raise Error(f"save takes a path, not {type(path).__name__}")
        files.write_bytes(name := os.fspath(path), self._rendered(writable_format(name, is_graph=False)))

    def _repr_svg_(self) -> str:
        return self._rendered("svg").decode()

    @styled()
    def _rendered(self, kind: str) -> bytes:
        page = io.BytesIO()
        self._figure.savefig(page, format=kind, dpi=_DOTS_PER_INCH, metadata=dict.fromkeys(_UNDATED[kind]))
        return page.getvalue()
