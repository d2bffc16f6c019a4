"""Finds the students in a class's folder, and their answers."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..dsl.limits import MAX_SOURCE_BYTES
from ..ir.errors import Error
from .catalogue import Lesson, bundled_lessons, find_lesson

_LEFT_BY_TOOLS = (".", "__MACOSX", "__pycache__")


@dataclass(frozen=True)
class Submission:
    student: Path  # the student's folder
    lesson: Lesson
    file: Path  # where the answer is, or should be

    @property
    def is_missing(self) -> bool:
        try:
            self.file.lstat()
        except OSError as problem:
            return not isinstance(problem, PermissionError)  # then it may well be there, and `read` says why not
        return False

    @property
    def place(self) -> str:
        return self.file.relative_to(self.student).as_posix()

    def read(self) -> bytes:
        """Enough of it for the scorer to see if it is too large."""
        # A link could lead to a solution, or to a file of the teacher's that an error would quote.
        if not Path(os.path.realpath(self.file)).is_relative_to(os.path.realpath(self.student)):
            raise Error(f"{self.place} leads out of the student's folder, by a link")
        try:
            if not self.file.is_file():  # a named pipe would never end
                raise Error(f"{self.place} is not a plain file")
            with self.file.open("rb") as file:
                return file.read(MAX_SOURCE_BYTES + 1)
        except OSError as problem:
            raise Error(f"cannot read {self.place}: {problem.strerror}") from None


def submissions_in(folder: Path, wanted: Sequence[str]) -> list[Submission]:
    """One for each student and lesson. If none is `wanted`, the lessons are those that any student has begun."""
    students = _students_in(folder)
    lessons = _named(wanted) if wanted else _begun(folder, students)
    return [
        Submission(student, lesson, _answer(student, lesson, is_only_lesson=bool(wanted) and len(lessons) == 1))
        for student in students
        for lesson in lessons
    ]


def _students_in(folder: Path) -> list[Path]:
    try:
        found = [each for each in folder.iterdir() if os.path.isdir(each) and not each.name.startswith(_LEFT_BY_TOOLS)]
    except OSError as problem:
        raise Error(f"cannot read the class '{folder}': {problem.strerror}") from None
    if not found:
        raise Error(f"'{folder}' holds no student", repair="make a folder in it for each student")
    return sorted(found)


def _named(wanted: Sequence[str]) -> list[Lesson]:
    lessons: dict[str, Lesson] = {}
    for lesson in map(find_lesson, wanted):
        if lessons.setdefault(lesson.name, lesson).folder.resolve() != lesson.folder.resolve():
            raise Error(f"two of the lessons are called '{lesson.name}'", repair="rename the folder of one")
    return list(lessons.values())


def _begun(folder: Path, students: Sequence[Path]) -> list[Lesson]:
    lessons = [each for each in bundled_lessons() if any(os.path.isdir(student / each.name) for student in students)]
    if not lessons:
        example = students[0] / bundled_lessons()[0].name
        repair = "if the answers lie directly in the students' folders, or the lesson is your own, give --lesson"
        raise Error(f"no student in '{folder}' has a lesson's folder, such as '{example}'", repair=repair)
    return lessons


def _answer(student: Path, lesson: Lesson, is_only_lesson: bool) -> Path:
    usual, direct = student / lesson.name / lesson.answer_name, student / lesson.answer_name
    return direct if is_only_lesson and os.path.lexists(direct) and not os.path.lexists(usual) else usual
