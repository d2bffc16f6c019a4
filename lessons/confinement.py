"""Runs a command in a process of its own, and ends it and its children when it passes a limit."""

from __future__ import annotations

import contextlib
import os
import signal
import site
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

MEGABYTE = 2**20
MOST_PRINTED_BYTES = 32 * MEGABYTE  # room for a forgotten `print` in a recursive function
STARTED_A_PROCESS = "started another process"

_SECONDS_BETWEEN_LOOKS = 0.05
_INHERITED = ("PATH", "PYTHONHOME", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")


@dataclass(frozen=True)
class Limits:
    seconds: float  # by the clock on the wall, since a process may also sleep for ever
    megabytes: int  # resident: NumPy and JAX reserve far more addresses than they use


@dataclass(frozen=True)
class Ending:
    breach: str | None  # what the process did that it must not, as in "ran for more than 60 seconds"
    status: int
    stdout: bytes
    stderr: bytes


def run_confined(words: Sequence[str], request: bytes, home: Path, limits: Limits, stop: threading.Event) -> Ending:
    """`home` is its folder for all purposes. Its standard input holds `request`, and stays open while we live."""
    # Files, since a pipe that a stray child holds open never ends.
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        streams = stdout, stderr
        process = psutil.Popen(
            words, bufsize=0, stdin=subprocess.PIPE, stdout=stdout, stderr=stderr,
            cwd=home, env=_environment(home), start_new_session=True,
        )  # fmt: skip
        try:
            with contextlib.suppress(BrokenPipeError):  # it has ended, and its status will say so
                process.stdin.write(request)
            breach = _watch(process, streams, limits, stop)
        finally:
            _kill(process)
            process.stdin.close()
        return Ending(breach or _printed_too_much(streams), process.wait(), _start_of(stdout), _start_of(stderr))


def _watch(process: psutil.Popen, streams: Sequence[IO[bytes]], limits: Limits, stop: threading.Event) -> str | None:
    deadline = time.monotonic() + limits.seconds
    while not stop.wait(_SECONDS_BETWEEN_LOOKS):
        if process.poll() is not None:
            return None
        with contextlib.suppress(psutil.Error):  # it has just ended
            if process.memory_info().rss > limits.megabytes * MEGABYTE:
                return f"took more than {limits.megabytes:,} MB of memory"
            if process.children():
                return STARTED_A_PROCESS
        if breach := _printed_too_much(streams):
            return breach
        if time.monotonic() > deadline:
            return f"ran for more than {limits.seconds:g} s"
    return "was interrupted"


def _printed_too_much(streams: Sequence[IO[bytes]]) -> str | None:
    is_over = any(os.fstat(each.fileno()).st_size > MOST_PRINTED_BYTES for each in streams)
    return f"printed more than {MOST_PRINTED_BYTES // MEGABYTE} MB" if is_over else None


def _kill(process: psutil.Popen) -> None:
    """The group has the children whose parent is gone, and the tree has those that left the group."""
    family = []
    with contextlib.suppress(psutil.Error):
        family = process.children(recursive=True)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    for member in family:
        with contextlib.suppress(psutil.Error):
            member.kill()


def _start_of(stream: IO[bytes]) -> bytes:
    return os.pread(stream.fileno(), MOST_PRINTED_BYTES, 0)


def _environment(home: Path) -> dict[str, str]:
    """The same Python, with none of the caller's tokens or settings."""
    return {name: os.environ[name] for name in _INHERITED if name in os.environ} | {
        "HOME": str(home),
        "TMPDIR": str(home),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONHASHSEED": "0",  # so that a pass which walks a set of names does the same when it is graded again
        "PYTHONUTF8": "1",
        "PYTHONUNBUFFERED": "1",
        "HEADRACE_CACHE_DIR": "",
        "JAX_PLATFORMS": "cpu",
        "OMP_NUM_THREADS": "1",  # or one answer would take the others' cores
    }
