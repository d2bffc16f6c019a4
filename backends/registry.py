"""Finds back ends by name: ours, those that a plug-in registers, and those that packages list as entry points."""

from __future__ import annotations

import functools
from importlib.metadata import EntryPoint, entry_points

from ..ir.errors import Error, did_you_mean
from .protocol import Backend

ENTRY_POINT_GROUP = "headrace.backends"

# Named rather than imported, since importing JAX takes a second.
_BUILT_IN = {
    "xla": f"{__package__}.xla.backend:Xla",
    "rdu": f"{__package__}.rdu.backend:Rdu",
    "numpy": f"{__package__}.reference:Reference",
}
_registered: dict[str, Backend] = {}  # by this process, with no package


def backend_names() -> tuple[str, ...]:
    installed = (entry.name for entry in entry_points(group=ENTRY_POINT_GROUP))
    return tuple(dict.fromkeys([*_BUILT_IN, *_registered, *installed]))


def register_backend(name: str, backend: Backend) -> None:
    if not name.isidentifier() or name in _BUILT_IN:
        raise Error(f"a back end cannot be called '{name}'", repair="give it an identifier that is not one of ours")
    _registered[name] = backend
    get_backend.cache_clear()


def is_registered(kind: object) -> bool:
    return any(type(each) is kind for each in _registered.values())


@functools.cache
def get_backend(name: str) -> Backend:
    """An entry point names a callable that takes nothing and returns a `Backend`."""
    if name in _registered:
        return _registered[name]
    if name in _BUILT_IN:
        entry = EntryPoint(name, _BUILT_IN[name], ENTRY_POINT_GROUP)
    elif found := entry_points(group=ENTRY_POINT_GROUP, name=name):
        entry = found[name]
    else:
        names = backend_names()
        raise Error(f"unknown back end '{name}'", repair=did_you_mean(name, names) or f"use {' or '.join(names)}")
    try:
        backend: Backend = entry.load()()
    except Exception as failure:
        if name in _BUILT_IN:
            raise
        reason = f"{type(failure).__name__}: {failure}"
        raise Error(f"cannot load the back end '{name}' from '{entry.value}': {reason}") from failure
    return backend
