"""The process in which `grade` scores one answer. It reads a request, and writes a reply: each a line of JSON.

These guards are for accidents and cheap tricks. The answer runs in this very process, and can undo them all.
"""

from __future__ import annotations

import io
import json
import math
import os
import resource
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from ..ir.errors import Error
from .catalogue import find_lesson
from .confinement import MOST_PRINTED_BYTES, STARTED_A_PROCESS
from .scoring import score

_STARTS_A_PROCESS = ("os.fork", "os.forkpty", "os.posix_spawn", "os.exec", "os.system", "subprocess.Popen")
_SECONDS_OF_GRACE = 10


def main() -> None:
    from_grader, to_grader = _take_the_streams()
    request = json.loads(from_grader.readline())

    def reply(**fields: object) -> NoReturn:
        print(request["token"] + json.dumps(fields), file=to_grader, flush=True)
        os._exit(0)  # without the answer's threads and exit handlers

    def refuse_processes(event: str, _: object) -> None:
        if event in _STARTS_A_PROCESS:  # at once: processes that double outrun the grader's looks
            reply(breach=STARTED_A_PROCESS)

    _end_with_the_grader(from_grader, request["seconds"])
    _lower(resource.RLIMIT_FSIZE, 2 * MOST_PRINTED_BYTES)
    _lower(resource.RLIMIT_CORE, 0)
    sys.stdin = io.TextIOWrapper(io.BufferedReader(_Tripwire(lambda: reply(breach="read from standard input"))))
    sys.addaudithook(refuse_processes)
    try:
        lesson = find_lesson(request["lesson"])
        result = score(lesson, lesson.answer_name, request["seed"])
    except BaseException as failure:
        said = str(failure) if isinstance(failure, Error) else f"{type(failure).__name__}: {failure}"
        reply(breach=f"made the scorer fail: {said}")
    reply(points=result.points, value=result.value, goal=result.goal, remark=result.mistake or result.hint or "")


def _take_the_streams() -> tuple[io.TextIOWrapper, io.TextIOWrapper]:
    """What the answer prints then goes to standard error, and cannot be taken for the reply."""
    ours = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return ours


def _end_with_the_grader(from_grader: io.TextIOWrapper, seconds: float) -> None:
    """If the grader is killed, nobody watches the limits."""

    def wait() -> None:
        from_grader.read()
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=wait, daemon=True).start()
    signal.alarm(math.ceil(seconds) + _SECONDS_OF_GRACE)  # one long operation, as 9**9**9, keeps that thread out


def _lower(limit: int, most: int) -> None:
    present, _ = resource.getrlimit(limit)
    if present == resource.RLIM_INFINITY or present > most:
        resource.setrlimit(limit, (most, most))


class _Tripwire(io.RawIOBase):
    def __init__(self, on_read: Callable[[], NoReturn]) -> None:
        self._on_read = on_read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._on_read()


if __name__ == "__main__":
    main()
