"""A class's grades as CSV."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from .. import __version__
from ..driver.output.spreadsheet import format_csv
from .grading import Grade
from .roster import Submission

_LONGEST_REMARK = 1000  # an answer chooses its errors' text, and a cell holds only so much
_CARETS = re.compile(r"^ +\| +\^+", re.MULTILINE)


def gradebook(grades: Mapping[Submission, Grade], seed: int, by_student: bool) -> bytes:
    rows = _by_student(grades) if by_student else _by_answer(grades)
    text = format_csv([row | {"seed": seed, "version": __version__} for row in rows])
    return text.encode("utf-8" if text.isascii() else "utf-8-sig")  # without the mark, Excel garbles accents


def _by_answer(grades: Mapping[Submission, Grade]) -> list[dict[str, Any]]:
    return [
        {
            "student": submission.student.name,
            "lesson": submission.lesson.name,
            "points": grade.points,
            "status": grade.status.value,
            "measure": submission.lesson.measure,
            "value": grade.value,
            "goal": grade.goal or submission.lesson.goal or None,
            "remarks": [_one_line(grade.remark)],
        }
        for submission, grade in grades.items()
    ]


def _by_student(grades: Mapping[Submission, Grade]) -> list[dict[str, Any]]:
    rows: dict[str, dict[str, Any]] = {}
    for submission, grade in grades.items():
        student, lesson = submission.student.name, submission.lesson.name
        row = rows.setdefault(student, {"student": student, "total": 0, "remarks": []})
        row[f"{lesson} points"] = grade.points
        row["total"] += grade.points
        row["remarks"] += [f"{lesson}: {_one_line(grade.remark)}"] * bool(grade.remark)
    return list(rows.values())


def _one_line(remark: str) -> str:
    """A long one loses its middle: a lab's starts with the check, and ends with the mistake."""
    line, half = " ".join(_CARETS.sub("", remark).split()), _LONGEST_REMARK // 2
    return line if len(line) <= _LONGEST_REMARK else f"{line[:half]} ... {line[-half:]}"
