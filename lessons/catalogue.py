"""Finds lessons, and hands them out. `docs/teaching.md` says what a lesson's folder holds."""

from __future__ import annotations

import tomllib
from dataclasses import dataclass
from pathlib import Path

from ..driver.interrupts import unwinding_on_interrupt
from ..dsl import read_source
from ..ir.errors import Error, Span, did_you_mean
from ..ir.text.source import start_of

_SETTINGS = "lesson.toml"
_KEYS = {"run": str, "measure": str, "baseline": int, "goal": int, "flags": list}
_MEASURES = ("kernel_calls", "cycles", "dram_bytes", "flops")  # the report's fields that are the same on every run
_NOT_HANDED_OUT = ("starter", "solution", "rules", "checks")
CHECKS = "checks"  # the measure of a lab


@dataclass(frozen=True)
class Lesson:
    folder: Path
    measure: str
    run: str = ""  # the arguments of `headrace run` that measure an answer
    baseline: int = 0  # no points from here up
    goal: int = 0  # all points from here down
    flags: tuple[str, ...] = ()  # if the answer is a file of flags: those that it may use

    @property
    def is_lab(self) -> bool:
        """Whether it is scored by its `checks.py`, and so has none of the last four."""
        return self.measure == CHECKS

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def title(self) -> str:
        return read_source(self.folder / "lesson.md").text.partition("\n")[0].lstrip("# ")

    @property
    def starter(self) -> Path:
        return min(self.folder.glob("starter.*"))

    @property
    def answer_name(self) -> str:
        """What the student's copy of the starter is called."""
        return f"answer{self.starter.suffix}"


def bundled_lessons() -> list[Lesson]:
    folders = [path.parent for path in Path(__file__).parent.glob(f"*/{_SETTINGS}")]
    return [_read(folder) for folder in sorted(folders, key=lambda folder: int(folder.name.partition("-")[0]))]


def find_lesson(wanted: str) -> Lesson:
    """A bundled lesson, by its number or its name; or else the one in that folder."""
    lessons = bundled_lessons()
    for lesson in lessons:
        if wanted in (lesson.name, *lesson.name.split("-", 1)):
            return lesson
    if Path(wanted, _SETTINGS).is_file():
        return _read(Path(wanted).resolve())
    names = [lesson.name for lesson in lessons]
    raise Error(f"there is no lesson '{wanted}'", repair=did_you_mean(wanted, names) or f"there are {', '.join(names)}")


def hand_out(lesson: Lesson, folder: Path) -> dict[Path, bool]:
    """Copies what a student needs into a folder, but over no file. Says of each file whether it was written."""
    files = sorted(path for path in lesson.folder.iterdir() if path.is_file() and path.name != _SETTINGS)
    copies = {folder / path.name: path for path in files if path.name.partition(".")[0] not in _NOT_HANDED_OUT}
    copies[folder / lesson.answer_name] = lesson.starter
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return {copy: _create(copy, original.read_bytes()) for copy, original in copies.items()}
    except OSError as problem:
        raise Error(f"cannot write into '{folder}': {problem.strerror or problem}") from None


def _create(path: Path, contents: bytes) -> bool:
    with unwinding_on_interrupt():
        try:
            file = path.open("xb")
        except FileExistsError:
            return False
        try:
            with file:
                file.write(contents)
        except BaseException:
            path.unlink()  # or the next `start` would keep the half that was written
            raise
    return True


def _read(folder: Path) -> Lesson:
    place = start_of(str(folder / _SETTINGS))
    try:
        settings = {"flags": [], **tomllib.loads(read_source(folder / _SETTINGS).text)}
    except tomllib.TOMLDecodeError as problem:
        raise Error(f"this is not valid TOML: {problem}", place) from None
    if settings.get("measure") == CHECKS:
        if settings != {"flags": [], "measure": CHECKS}:
            raise Error("a lab has no key but 'measure'", place, "its checks.py says how it is scored")
        _require_files(folder, place, "lesson.md", "checks.py", "starter.py")
        return Lesson(folder, CHECKS)
    for key in (*settings, *_KEYS):
        if key not in _KEYS:
            raise Error(f"unknown key '{key}'", place, f"the keys are {', '.join(_KEYS)}")
        if not isinstance(settings.get(key), _KEYS[key]):
            raise Error(f"a lesson needs the key '{key}', of the type {_KEYS[key].__name__}", place)
    lesson = Lesson(folder, **{**settings, "flags": tuple(map(str, settings["flags"]))})
    if lesson.measure not in _MEASURES:
        raise Error(f"'{lesson.measure}' cannot be scored", place, f"measure one of {', '.join(_MEASURES)}, {CHECKS}")
    if lesson.goal >= lesson.baseline:
        raise Error("the goal must be below the baseline", place)
    _require_files(folder, place, "lesson.md", "problem.hr", "starter.*")
    if not lesson.flags and lesson.answer_name not in lesson.run.split():
        raise Error(f"nothing reads the answer: 'run' does not name {lesson.answer_name}", place, "or list 'flags'")
    return lesson


def _require_files(folder: Path, place: Span, *patterns: str) -> None:
    for pattern in patterns:
        if not any(folder.glob(pattern)):
            raise Error(f"the lesson's folder has no {pattern}", place)
