"""Which back end runs a program, and which options are for which back end."""

from __future__ import annotations

import dataclasses

from ...backends import get_backend
from ...backends.protocol import Request
from ...ir.errors import Error
from ...ir.options import Options
from ..loading import Loaded, SavedProgram

_DEVICE = "xla"
_EMULATOR = "rdu"  # also the name of the one target that it schedules for
_USE_EMULATOR = f"use the back end '{_EMULATOR}'"


def default_backend(loaded: Loaded) -> str:
    return _EMULATOR if _scheduled_for(loaded) == _EMULATOR else _DEVICE


def backends_to_compare(loaded: Loaded, timing_only: bool) -> tuple[str, ...]:
    """The built-in back ends that execute a schedule, and can do what is asked."""
    if _scheduled_for(loaded) is not None:
        return (default_backend(loaded),)
    return (_EMULATOR,) if timing_only else (_DEVICE, _EMULATOR)


def options_for(backend: str, options: Options) -> Options:
    """Leaves out the option that is meant for the other kind of back end."""
    if get_backend(backend).simulates:
        return dataclasses.replace(options, target=None)
    return dataclasses.replace(options, chip=None)


def require_suitable(backend: str, loaded: Loaded, options: Options) -> None:
    """Refuses an option that the back end would ignore, and a schedule that was made for another."""
    simulates = get_backend(backend).simulates
    if options.chip is not None and not simulates:
        raise Error(f"a chip was given, but '{backend}' does not simulate one", repair=_USE_EMULATOR)
    if options.target is not None and simulates:
        message = f"a target was given, but '{backend}' schedules for the chip that it simulates"
        raise Error(message, repair=f"choose a chip instead, or use the back end '{_DEVICE}'")
    target, home = _scheduled_for(loaded), default_backend(loaded)
    if target is not None and backend in (_DEVICE, _EMULATOR) and backend != home:
        message = f"this program was scheduled for '{target}', which '{backend}' cannot run"
        raise Error(message, loaded.span, f"use the back end '{home}', or print the IR again for '{backend}'")


def require_capable(backend: str, request: Request) -> None:
    """Refuses a measurement that only a simulation can make."""
    if get_backend(backend).simulates:
        return
    if request.timing_only:
        message = f"'{backend}' cannot give the timing only: it is timed by the clock while it computes the results"
        raise Error(message, repair=f"{_USE_EMULATOR}, which counts cycles")
    if request.trace:
        raise Error(f"'{backend}' cannot be traced: it does not simulate a chip", repair=_USE_EMULATOR)


def _scheduled_for(loaded: Loaded) -> str | None:
    return loaded.program.target if isinstance(loaded, SavedProgram) else None
