"""Every entry point, when its output cannot be written, and when Ctrl-C comes while it starts."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import headrace as hr
import numpy as np
import pytest
from headrace.driver.cli import main
from headrace.driver.measure import profiling
from support import headrace

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it uses /dev/full, sh and signals")

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
MODULE, FUNCTION = PROJECT["project"]["scripts"]["headrace"].split(":")
ENTRY_POINTS = {
    "script": ["-c", f"from {MODULE} import {FUNCTION}; {FUNCTION}()"],
    "module": ["-m", "headrace"],
    "lessons": ["-m", "headrace.lessons"],
    "conformance": ["-m", "headrace.conformance"],
    "generate": ["-m", "headrace.examples.generate"],
}
FULL = "error: cannot write to standard output: No space left on device\n"
CLOSED = "error: cannot write to standard output: it is closed\n"
# Under this limit Python would also cut its own .pyc files short, and fail on them ever after.
SMALL_DISK = 'export PYTHONDONTWRITEBYTECODE=1; ulimit -f 1; exec "$@"'
RUN = "run pythagoras --backend numpy"

# Python runs this file as it starts. A finaliser swallows exceptions, as the callbacks of an import do.
INTERRUPTING = """
import os, signal, sys

class Interrupting:
    def __del__(self):
        os.kill(os.getpid(), signal.SIGINT)

def watch(event, arguments):
    if "headrace" in sys.modules and ({condition}):
        Interrupting() if event == "import" else os.kill(os.getpid(), signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)  # tests that run in the background inherit it ignored
sys.addaudithook(watch)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def launch(entry_point, words, shell='exec "$@"', **streams):
    command = ["sh", "-c", shell, "sh", sys.executable, *ENTRY_POINTS[entry_point], *words.split()]
    finished = subprocess.run(command, stderr=subprocess.PIPE, text=True, **streams)
    return finished.returncode, finished.stderr


def status_of(words, monkeypatch):
    monkeypatch.setattr("sys.argv", ["headrace", *words.split()])
    with pytest.raises(SystemExit) as stopped:
        main()
    return stopped.value.code


@pytest.fixture
def full():
    with open("/dev/full", "w") as file:
        yield file


@pytest.fixture
def interrupt_when(tmp_path, monkeypatch):
    def arrange(condition):
        (tmp_path / "sitecustomize.py").write_text(INTERRUPTING.format(condition=condition))
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    return arrange


@pytest.mark.parametrize(
    "entry_point", [pytest.param(name, marks=() if name == "script" else pytest.mark.thorough) for name in ENTRY_POINTS]
)
def test_a_full_disk_is_one_line_of_error(entry_point, full, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    assert launch(entry_point, "--help", stdout=full) == (1, FULL)


@pytest.mark.thorough
@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_a_closed_output_is_an_error_and_a_closed_pipe_is_quiet(entry_point):
    assert launch(entry_point, "--help", 'exec "$@" >&-') == (1, CLOSED)
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        assert launch(entry_point, "--help", stdout=pipe) == (1, "")


def test_a_write_that_is_cut_short_is_noticed(monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    status, message = launch("module", "run --help", f"{SMALL_DISK} > cut.txt")
    assert (status, message) == (1, "error: cannot write to standard output: File too large\n")


def test_the_files_are_saved_though_the_report_is_lost(capsys, full, monkeypatch):
    monkeypatch.setattr("sys.stdout", full)
    assert status_of(f"{RUN} --output out.npz", monkeypatch) == 1
    assert capsys.readouterr().err == FULL and np.load("out.npz").files == ["out0"]


def test_a_lost_report_does_not_hide_a_failed_check(capsys, full, monkeypatch):
    monkeypatch.setattr("sys.stdout", full)
    monkeypatch.setattr(profiling, "reference_outputs", lambda *_: (np.full(4, -1.0),))
    assert status_of(f"{RUN} --size n=4 --check", monkeypatch) == 1
    message = capsys.readouterr().err
    assert "do not agree" in message and message.endswith(FULL)


def test_a_command_that_prints_nothing_needs_no_output(monkeypatch):
    monkeypatch.setattr("sys.stdout", None)
    assert not status_of("draw pythagoras --backend numpy -o graph.dot", monkeypatch)


@pytest.mark.parametrize("is_closed", [False, True])
def test_a_lost_message_does_not_change_the_status(is_closed, capsys, full, monkeypatch):
    monkeypatch.setattr("sys.stderr", None if is_closed else full)
    assert (status_of("run", monkeypatch), status_of("run absent.hr", monkeypatch)) == (2, 1)
    assert capsys.readouterr().out == ""


def test_a_lesson_leaves_no_half_of_a_file():
    status, message = launch("lessons", "start 1 lab", SMALL_DISK)
    assert (status, message) == (2, "error: cannot write into 'lab': File too large\n")
    assert os.listdir("lab") == []


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_ctrl_c_during_the_first_slow_import_is_quiet(entry_point, interrupt_when):
    interrupt_when("event == 'import' and arguments[0] in ('typing', 'dataclasses', 'argparse', 'numpy', 'typer')")
    assert launch(entry_point, "--help") == (130, "")


def test_ctrl_c_while_a_file_is_written_leaves_the_old_one(interrupt_when):
    Path("out").mkdir()
    Path("out/old.npz").write_text("old")
    interrupt_when("event == 'shutil.copymode'")
    assert launch("module", f"{RUN} --output out/old.npz") == (130, "")
    assert os.listdir("out") == ["old.npz"] and Path("out/old.npz").read_text() == "old"


def test_the_version():
    assert headrace("--version") == f"{hr.__version__}\n"
    assert PROJECT["tool"]["setuptools"]["dynamic"]["version"] == {"attr": "headrace.__version__"}
