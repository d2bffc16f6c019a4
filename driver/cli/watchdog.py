"""Ctrl-C while a program runs.

Python handles a signal between two bytecodes of the main thread, and a `while` on `xla` is one call that may never
return. Where JAX does let the handler in, the loop goes on behind it, and an orderly exit may wait for that. So another
thread watches for the signal, and ends the process on the spot.
"""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Iterator

from ..interrupts import INTERRUPTED, is_ours_to_handle

_STDERR = 2
_WIPE_LINE_AND_SHOW_CURSOR = b"\r\x1b[2K\x1b[?25h"


@contextlib.contextmanager
def exiting_on_interrupt() -> Iterator[None]:
    """Inside, SIGINT ends the process without unwinding it, so write no file there."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or not is_ours_to_handle():
        yield  # the signal is ignored, as in a background job, or is someone else's to handle
        return
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    watcher = threading.Thread(target=_watch, args=(reader,), daemon=True)
    watcher.start()
    with contextlib.ExitStack() as undo:
        undo.callback(watcher.join)  # a signal that came at the last moment still ends the process in here
        undo.callback(writer.close)
        # Python's handler in C writes each signal's number to this socket, whatever the main thread is doing.
        undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
        undo.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, lambda *_: None))
        yield


def _watch(reader: socket.socket) -> None:
    with reader:
        while numbers := reader.recv(64):
            if signal.SIGINT in numbers:
                with contextlib.suppress(OSError):
                    if os.isatty(_STDERR):
                        os.write(_STDERR, _WIPE_LINE_AND_SHOW_CURSOR)  # a progress bar gets no chance to
                os._exit(INTERRUPTED)
