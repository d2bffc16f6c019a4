"""Grades a class: each answer is scored by a `worker`, within limits, and whatever it does the others are too."""

from __future__ import annotations

import enum
import json
import os
import re
import secrets
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

import psutil

from ..backends.memory import host_memory_bytes
from ..driver.interrupts import unwinding_on_interrupt
from ..ir.errors import Error
from .catalogue import Lesson
from .confinement import MEGABYTE, Ending, Limits, run_confined
from .roster import Submission

_WORKER = sys.executable, "-P", "-m", f"{__package__}.worker"
_FORGED_SCORE = re.compile(rb'"points": *\d')


class Status(enum.Enum):
    SCORED = "scored"
    WRONG = "wrong"
    STOPPED = "stopped"
    MISSING = "missing"


@dataclass(frozen=True)
class Grade:
    status: Status
    remark: str
    points: int = 0
    value: int | None = None
    goal: int | None = None


def grade_class(
    submissions: Sequence[Submission], seed: int, limits: Limits, jobs: int | None, show: Callable[[str, float], None]
) -> dict[Submission, Grade]:
    """In the order given. `show` is told what is being done, and which share of it is."""
    if os.name != "posix":
        raise Error("grading needs the process groups of Linux or macOS", repair="on Windows, use WSL or a container")
    grader = _Grader(seed, limits, threading.Event())
    lessons = dict.fromkeys(each.lesson for each in submissions if not each.is_missing)
    with unwinding_on_interrupt(), ThreadPoolExecutor(jobs or _jobs_that_fit(limits)) as pool:
        try:
            for _ in pool.map(grader.try_starter, lessons):
                show("trying the starters", 0)
            futures = {each: pool.submit(grader.grade, each) for each in submissions}
            for count, future in enumerate(as_completed(futures.values()), 1):
                future.result()
                show(f"graded {count} of {len(futures)}", count / len(futures))
            return {each: future.result() for each, future in futures.items()}
        finally:
            grader.stop.set()
            pool.shutdown(cancel_futures=True)


def _jobs_that_fit(limits: Limits) -> int:
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1
    return max(1, min(cores, host_memory_bytes() // (limits.megabytes * MEGABYTE)))


@dataclass(frozen=True)
class _Grader:
    seed: int
    limits: Limits
    stop: threading.Event

    def try_starter(self, lesson: Lesson) -> None:
        """Or a broken lesson, or too tight a limit, would pass for the fault of every student."""
        if (grade := self._run(lesson, lesson.starter.read_bytes())).status is Status.STOPPED:
            message = f"even the starter of '{lesson.name}' cannot be graded: {grade.remark}"
            raise Error(message, repair="raise --seconds or --memory, or mend the lesson")

    def grade(self, submission: Submission) -> Grade:
        if submission.is_missing:
            return Grade(Status.MISSING, f"there is no {submission.place}")
        try:
            answer = submission.read()
        except Error as problem:
            return Grade(Status.WRONG, problem.message)
        return self._run(submission.lesson, answer)

    def _run(self, lesson: Lesson, answer: bytes) -> Grade:
        token = secrets.token_hex()  # which an answer that writes to every open file does not know
        request = {"lesson": str(lesson.folder), "seed": self.seed, "seconds": self.limits.seconds, "token": token}
        try:
            with tempfile.TemporaryDirectory(prefix="headrace-", ignore_cleanup_errors=True) as scratch:
                home = Path(scratch, "class", "student", lesson.name)  # as deep as the real one, for writes to ../..
                home.mkdir(parents=True)
                (home / lesson.answer_name).write_bytes(answer)
                ending = run_confined(_WORKER, f"{json.dumps(request)}\n".encode(), home, self.limits, self.stop)
        except OSError as problem:
            raise Error(f"cannot run an answer in '{tempfile.gettempdir()}': {problem.strerror or problem}") from None
        return _grade_of(ending, token)


def _grade_of(ending: Ending, token: str) -> Grade:
    if ending.breach:
        return _stopped(ending.breach)
    if _FORGED_SCORE.search(ending.stderr):
        return _stopped("printed a score of its own")
    try:
        reply = json.loads(ending.stdout.partition(token.encode())[2])
    except ValueError:
        reply = None
    match reply:
        case {"breach": str(breach)}:
            return _stopped(breach)
        case {"points": int(points), "value": int() | None as value, "goal": int(goal), "remark": str(remark)}:
            return Grade(Status.WRONG if value is None else Status.SCORED, remark, points, value, goal)
    how = f"by the signal '{signal.strsignal(-ending.status)}'" if ending.status < 0 else f"with status {ending.status}"
    last_words = ending.stderr[-200:].decode(errors="replace").strip().rpartition("\n")[2]
    return _stopped(f"ended its process {how} before it was scored" + f", after: {last_words}" * bool(last_words))


def _stopped(breach: str) -> Grade:
    return Grade(Status.STOPPED, f"the answer {breach}")
