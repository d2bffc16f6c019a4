"""A student's passes, one after another on attention, beside ours."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..backends.registry import is_registered
from ..driver.cli.plugins import chosen_passes, run_plugin
from ..driver.gradients import grad
from ..driver.jit import jit
from ..driver.loading import load
from ..ir.errors import Error
from .catalogue import Lesson, find_lesson
from .scoring import FULL_POINTS, score

HEADINGS = "Attention", "Kernel calls", "Off-chip KiB", "Cycles", "Error", "Values by"
_FUSION, _TILING, _BUFFERS, _ONLINE, _GRADIENTS, _BACKEND = map(str, range(9, 15))
_SIZES = {"head": 2, "seq": 250}
_TILES = {"head": 1, "seq": 32, "kv": 64}


@dataclass(frozen=True)
class _Row:
    title: str
    labs: tuple[str, ...]  # whose passes take the place of ours, in this order
    fuse: bool = True
    pipeline: bool = True
    is_gradient: bool = False


_ROWS = (
    _Row("your tiling", (_TILING,), fuse=False, pipeline=False),
    _Row("and your fusion", (_FUSION, _TILING), pipeline=False),
    _Row("and your online softmax", (_FUSION, _ONLINE, _TILING), pipeline=False),
    _Row("and your double buffers", (_FUSION, _ONLINE, _TILING, _BUFFERS)),
    _Row("ours", ()),
    _Row("your gradient", (_GRADIENTS, _FUSION, _ONLINE, _TILING, _BUFFERS), is_gradient=True),
    _Row("our gradient", (), is_gradient=True),
)


def rows(folder: Path) -> Iterator[Sequence[str]]:
    """The folder holds those that `start` made. All rows have the same tiles, so that only the passes differ."""
    lessons = {number: find_lesson(number) for number in (_FUSION, _TILING, _BUFFERS, _ONLINE, _GRADIENTS, _BACKEND)}
    if not any((folder / each.name).is_dir() for each in lessons.values()):
        raise Error(f"'{folder}' holds no lab", repair=f"name the folder that has {lessons[_FUSION].name} in it")
    finished = {number: file for number, each in lessons.items() if (file := _finished(each, folder))}
    defined = run_plugin(finished[_BACKEND]).values() if _BACKEND in finished else ()
    backend = next((each.name for each in defined if is_registered(each)), "rdu")
    for row in _ROWS:
        if missing := [each for each in row.labs if each not in finished]:
            yield row.title, "", "", "", "", f"finish lab {', '.join(missing)}"
        else:
            yield row.title, *_figures(row, [finished[each] for each in row.labs], backend if row.labs else "rdu")


def _finished(lesson: Lesson, folder: Path) -> str | None:
    file = str(folder / lesson.name / lesson.answer_name)
    return file if score(lesson, file).points == FULL_POINTS else None


def _figures(row: _Row, files: list[str], backend: str) -> Sequence[str]:
    program = grad(load("attention")) if row.is_gradient else load("attention")
    passes = [each for file in files for each in chosen_passes([file], None)]
    compiled = partial(jit, program, sizes=_SIZES, tile=_TILES, passes=passes, fuse=row.fuse, pipeline=row.pipeline)
    timed = compiled("rdu").profile(timing_only=True)
    error = compiled(backend).profile(check=True).error
    return f"{timed.kernel_calls}", f"{(timed.dram_bytes or 0) // 1024:,}", f"{timed.cycles:,}", f"{error:.0e}", backend
