"""`python -m headrace.lessons`: list the lessons, start one, score an answer, and grade a class."""

from ..driver.interrupts import exit_on_interrupt

if __name__ == "__main__":
    exit_on_interrupt()  # before the other imports, which take a while

import contextlib
import json
import os
import secrets
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..driver.cli.streams import guarded_streams
from ..driver.output.terminal import printable
from ..ir.errors import Error
from .catalogue import bundled_lessons, find_lesson, hand_out

if TYPE_CHECKING:
    from .scoring import Score  # each command imports what it needs, so that `--help` and `list` are quick

_SHORT_OF_THE_GOAL = 1
_WRONG_CALL = 2
_SECONDS_IN_A_DAY = 86_400

Wanted = Annotated[str, typer.Argument(metavar="LESSON", help="A lesson's number or name, or the folder of your own.")]
Seed = Annotated[int, typer.Option(min=0, metavar="N", help="Chooses the programs that are generated for a pass.")]

app = typer.Typer(
    help="Lessons on Headrace, each with an exercise and a score. Try: python -m headrace.lessons start 1",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.command("list")
def list_lessons() -> None:
    """List the lessons and their goals."""
    lessons = bundled_lessons()
    for lesson in lessons:
        goal = "all its checks" if lesson.is_lab else _amount(lesson.goal, lesson.measure)
        _print(f"{lesson.name:<24}{lesson.title:<36}{goal}")
    _print(f"\nThey are in {lessons[0].folder.parent}")


@app.command()
def start(
    wanted: Wanted,
    folder: Annotated[str | None, typer.Argument(metavar="[FOLDER]", help="By default, the lesson's name.")] = None,
) -> None:
    """Copy a lesson's text and starter into a folder. No file is overwritten."""
    with _printing_errors():
        lesson = find_lesson(wanted)
        place = Path(folder or lesson.name)
        for path, is_new in hand_out(lesson, place).items():
            _print(f"wrote {path}" if is_new else f"kept  {path}, which was there already")
    _print(f"Read {place / 'lesson.md'}, and edit {place / lesson.answer_name}.")


@app.command()
def score(
    wanted: Wanted,
    answer: Annotated[
        str | None, typer.Argument(metavar="[ANSWER]", help="A file, or the folder that holds it; by default this one.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON, for a gradebook.")] = False,
    seed: Seed = 0,
) -> None:
    """Score an answer. The exit status is 0 if it reaches the goal."""
    from . import scoring

    with _printing_errors(), contextlib.redirect_stdout(sys.stderr):  # a student's pass may print
        lesson = find_lesson(wanted)
        place = Path(answer or ".")
        file = str(place / lesson.answer_name if os.path.isdir(place) else place)
        result = scoring.score(lesson, f"./{file}" if file.startswith("-") else file, seed)  # or it would be a flag
    _print(json.dumps(result.to_dict()) if as_json else _verdict(result))
    if result.points < scoring.FULL_POINTS:
        raise typer.Exit(_SHORT_OF_THE_GOAL)


@app.command()
def table(
    folder: Annotated[str, typer.Argument(metavar="[FOLDER]", help="The one that holds the labs' folders.")] = ".",
) -> None:
    """Compile attention with your passes, and set them beside ours."""
    from .table import HEADINGS, rows

    with _printing_errors(), contextlib.redirect_stdout(sys.stderr):
        found = [HEADINGS, *rows(Path(folder))]
    for title, *figures, backend in found:
        _print(f"{title:<24}{''.join(f'{each:>14}' for each in figures)}   {backend}")


@app.command()
def grade(
    folder: Annotated[str, typer.Argument(metavar="CLASS", help="A folder with a folder for each student.")],
    output: Annotated[str, typer.Option("--output", "-o", metavar="FILE.csv", help="Where the grades go.")],
    wanted: Annotated[
        list[str] | None,
        typer.Option("--lesson", metavar="LESSON", help="May be repeated. By default, all that anyone has begun."),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Chooses the generated programs. By default, one is drawn.")
    ] = None,
    seconds: Annotated[float, typer.Option(metavar="T", help="The time that one answer may take.")] = 120,
    memory: Annotated[int, typer.Option(min=1, metavar="MB", help="The memory that one answer may take.")] = 2048,
    jobs: Annotated[
        int | None, typer.Option(min=1, metavar="J", help="Answers at a time. By default, as cores and memory allow.")
    ] = None,
    by_student: Annotated[
        bool, typer.Option("--by-student", help="Write a row for each student, with a column for each lesson.")
    ] = False,
) -> None:
    """Grade a class into a CSV file, with limits on each answer."""
    from ..driver.cli.progress import showing_progress
    from ..driver.output.files import require_writable, write_bytes
    from .confinement import Limits
    from .gradebook import gradebook
    from .grading import Status, grade_class
    from .roster import submissions_in

    if not 0 < seconds <= _SECONDS_IN_A_DAY:
        raise typer.BadParameter(f"it must be above 0, and at most {_SECONDS_IN_A_DAY}", param_hint="'--seconds'")
    seed = 1 + secrets.randbelow(999_999) if seed is None else seed  # never the 0 that students practise on
    with _printing_errors():
        require_writable(output, ".csv")
        submissions = submissions_in(Path(folder), wanted or ())
        with showing_progress() if sys.stderr.isatty() else contextlib.nullcontext(lambda *_: None) as show:
            grades = grade_class(submissions, seed, Limits(seconds, memory), jobs, show)
        write_bytes(output, gradebook(grades, seed, by_student))
    counts = Counter(each.status for each in grades.values())
    summary = ", ".join(f"{counts[status]} {status.value}" for status in Status if counts[status])
    _print(f"wrote {output}, with --seed {seed}: {summary}")


@app.command()
def export(
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="A new one, which pip can then install.")],
) -> None:
    """Write a copy of Headrace for students, without the solutions."""
    from .exporting import export_copy

    with _printing_errors():
        names = export_copy(Path(folder))
    has_manual = any(name.startswith("docs/") for name in names)
    manual = "with the manual" if has_manual else "without the manual, which only a checkout has"
    _print(f"wrote {folder}: {len(names)} files, {manual}\nStudents run 'pip install .' in that folder.")


def _verdict(result: "Score") -> str:
    from .scoring import FULL_POINTS

    points = f"{result.lesson}: {result.points} of {FULL_POINTS} points"
    if result.checks:
        lines = [f"{each.verdict.value:>9}  {each.title}" for each in result.checks]
        wrong = "Wrong values, on any program, cost all points." * bool(result.mistake)
        return "\n\n".join(filter(None, ["\n".join(lines), result.mistake or result.hint, wrong, points]))
    if result.value is None:
        return f"{result.mistake}\n{points}"
    amount = _amount(result.value, result.measure)
    return f"The values are right, with {amount}; the goal is at most {result.goal:,}.\n{points}"


def _amount(value: int, measure: str) -> str:
    return f"{value:,} {measure.replace('_', ' ')}"


@contextlib.contextmanager
def _printing_errors() -> Iterator[None]:
    try:
        yield
    except Error as error:
        _print(str(error), to_stderr=True)
        raise typer.Exit(_WRONG_CALL) from None


def _print(text: str, to_stderr: bool = False) -> None:
    typer.echo(printable(text, keep="\n\t"), err=to_stderr)


if __name__ == "__main__":
    with guarded_streams():
        app(prog_name="python -m headrace.lessons")
