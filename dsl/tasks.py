"""Recursion without Python's stack.

A sum of 5,000 terms is a tree 5,000 deep, and functions may call each other as deeply. So the evaluator is made of
generators: where one would call another, it writes `answer = yield other(...)`, and `run` keeps the stack in a list.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import Any, TypeAlias, TypeVar

from ..ir.errors import Error

Answer = TypeVar("Answer")
Task: TypeAlias = Generator[Any, Any, Answer]


def run(task: Task[Answer]) -> Answer:
    """The task's answer. An `Error` unwinds through the waiting tasks, which may catch it as they would a call's."""
    stack: list[Task[Any]] = [task]
    reply: Any = None
    failure: Error | None = None
    while stack:
        try:
            wanted = stack[-1].throw(failure) if failure else stack[-1].send(reply)
        except StopIteration as done:
            stack.pop()
            reply, failure = done.value, None
        except Error as error:
            stack.pop()
            failure = error.with_traceback(None)  # it would grow by a frame for each waiting task
        else:
            stack.append(wanted)
            reply, failure = None, None
    if failure:
        raise failure
    answer: Answer = reply
    return answer
