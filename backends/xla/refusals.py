"""How an emitter says that it cannot generate a kernel."""

from __future__ import annotations

import textwrap


class Unsupported(Exception):
    """The reason that a kernel cannot be generated."""


def summary_of(failure: Exception) -> str:
    """Short enough for a remark. Pallas reports its limits with every kind of exception."""
    return textwrap.shorten(str(failure).strip().partition("\n")[0], 140) or type(failure).__name__
