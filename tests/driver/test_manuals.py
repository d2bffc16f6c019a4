"""The examples in the manuals run."""

import re
import shlex
from pathlib import Path

import headrace as hr
import pytest
from headrace.driver.cli import app
from typer.testing import CliRunner

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(encoding="utf-8"), re.S | re.M)


def run(line):
    command, _, saved = line.partition(" > ")
    result = CliRunner().invoke(app, shlex.split(command, comments=True)[1:], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    if saved:
        Path(saved).write_text(result.output, encoding="utf-8")


def test_the_python_examples(capsys):
    exec("\n".join(blocks("python.md", "python")), {})
    last_printed = "\n".join(capsys.readouterr().out.splitlines()[-3:])
    assert last_printed in (DOCS / "python.md").read_text(encoding="utf-8")


def test_the_tpu_interpreter(capsys):
    exec("\n".join(blocks("backends.md", "python")), {})
    assert float(capsys.readouterr().out) == 1 / 128


def test_drawing_from_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks("pictures.md", "python")), {})
    assert Path("schedule.svg").read_text(encoding="utf-8").count("<svg") == 1


@pytest.mark.thorough
def test_the_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for line in "".join(
        blocks("command-line.md", "sh") + blocks("pictures.md", "sh") + blocks("sharding.md", "sh")
    ).splitlines():
        run(line)


@pytest.mark.parametrize("page", ["ir.md", "emulator.md"])
def test_the_commands_on_attention(page, tmp_path, monkeypatch):
    """At a size that is quick to run."""
    monkeypatch.chdir(tmp_path)
    for line in "".join(blocks(page, "sh")).splitlines():
        run(re.sub(r" attention\b", " attention --size head=1 --size seq=128", re.sub(r"--size seq=\d+", "", line)))


def test_the_chip_file(tmp_path):
    (text,) = blocks("chips.md", "toml")
    (tmp_path / "mine.toml").write_text(text, encoding="utf-8")
    assert hr.load_chip(tmp_path / "mine.toml").dram.channels == 3


@pytest.mark.thorough
def test_the_commands_on_a_python_file(monkeypatch):
    monkeypatch.chdir(DOCS.parent)
    for line in "".join(blocks("importing.md", "sh")).splitlines():
        run(line)
