"""Shows how far a long simulation has come, on standard error. A short one shows nothing."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console

from ..output.terminal import printable

_SECONDS_BEFORE_BAR = 1.0
_SECONDS_BETWEEN_LINES = 10.0


@contextlib.contextmanager
def showing_progress() -> Iterator[Callable[[str, float], None]]:
    """Gives a function for `Request.progress`."""
    if sys.stderr.isatty():
        with contextlib.closing(_Bar()) as bar:
            yield bar.update
    else:
        yield _Lines().update


class _Bar:
    """For a terminal: one line that is redrawn, and wiped at the end."""

    def __init__(self) -> None:
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

        self._due = time.monotonic() + _SECONDS_BEFORE_BAR
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        self._progress = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
        self._task = self._progress.add_task("", total=1.0)

    def update(self, kernel: str, done: float) -> None:
        if time.monotonic() >= self._due:
            # Never quite 1, or rich would stop the clock at the end of the first kernel.
            self._progress.update(self._task, description=printable(kernel), completed=min(done, 0.999))
            self._progress.start()  # does nothing the second time

    def close(self) -> None:
        if self._progress.live.is_started:
            self._progress.stop()


class _Lines:
    """For a log or a pipe: a plain line now and then."""

    def __init__(self) -> None:
        self._start = self._last = time.monotonic()

    def update(self, kernel: str, done: float) -> None:
        now = time.monotonic()
        if now - self._last >= _SECONDS_BETWEEN_LINES:
            self._last = now
            print(f"simulating {printable(kernel)}: {done:.0%} after {now - self._start:.0f} s", file=sys.stderr)
