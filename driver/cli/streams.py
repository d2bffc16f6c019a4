"""Standard output and standard error of a command, which may be full, closed, or a pipe that nobody reads."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO

FAILED = 1


@contextlib.contextmanager
def guarded_streams(errors: str = "backslashreplace") -> Iterator[None]:
    """Exits with one line of error if what was printed inside did not all arrive, whoever printed it.

    A reader that closed its pipe has had enough, as `head` does, so that ends with the same status but no message.
    `errors` says what becomes of a character that the output's encoding lacks.
    """
    output, messages = _Sink(sys.stdout, raises=True), _Sink(sys.stderr, raises=False)
    with contextlib.redirect_stdout(output.as_text(errors)), contextlib.redirect_stderr(messages.as_text()):
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # the sink has noted it
                sys.stdout.flush()
            if output.problem and not isinstance(output.problem, BrokenPipeError):
                print(f"error: cannot write to standard output: {output.problem.strerror}", file=sys.stderr)
            sys.stderr.flush()
            if output.problem:
                raise SystemExit(FAILED)


class _Sink(io.RawIOBase):
    """Passes bytes on to a stream's file until that fails, and then drops them, so that no later flush fails again.

    It lies under the buffers because a failure must be noted even if the writer ignores it, as argparse does.
    """

    def __init__(self, stream: TextIO | None, raises: bool) -> None:
        self._stream, self._raises = stream, raises
        buffer = getattr(stream, "buffer", None)
        self._file = getattr(buffer, "raw", buffer)
        self.problem: OSError | None = None

    def as_text(self, errors: str = "backslashreplace") -> TextIO:
        if self._stream is not None and self._file is None:
            return self._stream  # text in memory, which cannot fail
        if self._stream is not None:
            self._stream.flush()
        encoding = self._stream.encoding if self._stream else "utf-8"
        # Even when Python is told not to buffer: without a buffer, it loses the rest of a write that was cut short.
        return io.TextIOWrapper(io.BufferedWriter(self), encoding, errors, line_buffering=True)

    def write(self, data: Any) -> int:
        if self.problem is None:
            try:
                return self._passed_on(data)
            except OSError as problem:
                self.problem = problem
                if self._raises:
                    raise
        return len(data)

    def _passed_on(self, data: Any) -> int:
        if self._file is None:
            raise OSError(errno.EBADF, "it is closed")
        written: int | None = self._file.write(data)
        if written is None:
            raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))
        return written

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return self._stream is not None and self._stream.isatty()

    def fileno(self) -> int:
        return self._stream.fileno() if self._stream else super().fileno()
