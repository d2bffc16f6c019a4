"""A copy of Headrace for students: a project that pip installs, with no solutions and no tests."""

from __future__ import annotations

import importlib.metadata
import os
import tempfile
import tomllib
from collections.abc import Iterator
from pathlib import Path

from ..driver.interrupts import unwinding_on_interrupt
from ..ir.errors import Error

_PACKAGE = Path(__file__).parents[1]
_PROJECT = "pyproject.toml"  # the wheel has it too, as data of the top package
_PAGES = "CONTRIBUTING.md", "docs/*.md", "docs/*.png", "docs/*.svg"
_PREFACE = """\
> This is a student's copy of Headrace, without the lessons' solutions, the tests and the Makefile. Install it with
> `pip install .` in this folder, in a virtual environment. Then go to another folder, and begin with
> `python -m headrace.lessons list`.

"""


def export_copy(folder: Path) -> list[str]:
    """Makes the folder, whole or not at all, and gives the names of its files."""
    if os.path.lexists(folder):
        raise Error(f"'{folder}' exists already", repair="name a new folder: nothing is overwritten")
    try:
        files = _files()
        folder.parent.mkdir(parents=True, exist_ok=True)
        with unwinding_on_interrupt(), tempfile.TemporaryDirectory(dir=folder.parent, prefix=".headrace-") as scratch:
            draft = Path(scratch, "copy")
            for name, contents in files.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).write_bytes(contents)
            draft.rename(folder)
    except OSError as problem:
        raise Error(f"cannot export to '{folder}': {problem}") from None
    return sorted(files)


def _files() -> dict[str, bytes]:
    paths = {*_shipped(), *(path for pattern in _PAGES for path in _PACKAGE.glob(pattern))}
    solutions = _contents("lessons/*/solution.*") - _contents("lessons/*/problem.hr") - _contents("lessons/*/starter.*")
    files = {path.relative_to(_PACKAGE).as_posix(): path.read_bytes() for path in paths if _may_go(path)}
    files = {name: contents for name, contents in files.items() if contents not in solutions}  # under another name
    return files | {"README.md": (_PREFACE + _text_of("README.md")).encode(), "LICENSE": _text_of("LICENSE").encode()}


def _contents(pattern: str) -> set[bytes]:
    return {path.read_bytes() for path in _PACKAGE.glob(pattern) if path.is_file()} - {b""}


def _shipped() -> Iterator[Path]:
    """What a wheel would hold. A checkout has much else: tests, history, and perhaps a class's answers."""
    settings = tomllib.loads((_PACKAGE / _PROJECT).read_text(encoding="utf-8"))["tool"]["setuptools"]
    data = settings["package-data"]
    for package in settings["packages"]:
        for pattern in ("*.py", *data["*"], *data.get(package, ())):
            yield from _PACKAGE.joinpath(*package.split(".")[1:]).glob(pattern)


def _may_go(path: Path) -> bool:
    """Not an editor's backup of a solution either, nor the teacher's own answer."""
    name = path.name.lower()
    is_solved = name.startswith("answer.") or ("solution" in name and path.is_relative_to(_PACKAGE / "lessons"))
    return path.is_file() and not is_solved and not name.startswith(".")


def _text_of(name: str) -> str:
    """The README or the licence, which a wheel keeps with its metadata."""
    if (_PACKAGE / name).is_file():
        return (_PACKAGE / name).read_text(encoding="utf-8")
    for installed in importlib.metadata.distributions(name="headrace", path=[str(_PACKAGE.parent)]):
        text = installed.metadata["Description"] if name == "README.md" else installed.read_text(f"licenses/{name}")
        if text:
            return text
    raise Error(f"this installation of Headrace has no {name}", repair="install it again, from a wheel or a checkout")
