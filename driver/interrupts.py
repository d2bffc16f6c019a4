"""Ctrl-C, which ends a command on the spot and in silence.

A `KeyboardInterrupt` will not do: raised inside an import or a finaliser, it is turned into another error, or printed
and ignored. Each entry point loads this module before any other, so it imports next to nothing.
"""

import contextlib
import os
import signal
from collections.abc import Iterator

INTERRUPTED = 130  # what a shell reports for a process that SIGINT ended


def exit_on_interrupt() -> None:
    """From now on, SIGINT ends the process without unwinding it, unless it is ignored, as in a background job."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _exit)


def is_ours_to_handle() -> bool:
    return signal.getsignal(signal.SIGINT) in (signal.default_int_handler, _exit)


@contextlib.contextmanager
def unwinding_on_interrupt() -> Iterator[None]:
    """Inside, SIGINT runs the `finally` clauses before it ends the process, so that no half of a file is left."""
    if signal.getsignal(signal.SIGINT) is not _exit:
        yield
        return
    try:
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            yield
        finally:
            signal.signal(signal.SIGINT, _exit)
    except KeyboardInterrupt:
        os._exit(INTERRUPTED)


def _exit(*_: object) -> None:
    os._exit(INTERRUPTED)
