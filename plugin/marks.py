"""The decorators that say where a user's pass or back end belongs."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from ..backends.hosted import HostedBackend
from ..backends.registry import register_backend
from ..ir.errors import Error, did_you_mean
from ..passes.custom import REPLACEABLE, REPLACES, Pass

_Pass = TypeVar("_Pass", bound=Pass)
_Backend = TypeVar("_Backend", bound=type[HostedBackend])


def replaces(ours: str) -> Callable[[_Pass], _Pass]:
    """Marks a pass as one that runs in the place of one of ours."""
    if ours not in REPLACEABLE:
        repair = did_you_mean(str(ours), REPLACEABLE) or f"write @replaces(name), with one of {', '.join(REPLACEABLE)}"
        raise Error(f"no pass can take the place of '{getattr(ours, '__name__', ours)}'", repair=repair)

    def marked(function: _Pass) -> _Pass:
        setattr(function, REPLACES, ours)
        return function

    return marked


def register(backend: _Backend) -> _Backend:
    """Makes a back end known by its `name`, with no package to install."""
    register_backend(backend.name, backend())
    return backend
