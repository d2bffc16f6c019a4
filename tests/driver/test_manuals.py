"""The examples in the manuals run."""

import re
import shlex
from pathlib import Path

from headrace.driver.cli import app
from typer.testing import CliRunner

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(encoding="utf-8"), re.S | re.M)


def test_the_python_examples(capsys):
    exec("\n".join(blocks("python.md", "python")), {})
    last_printed = "\n".join(capsys.readouterr().out.splitlines()[-3:])
    assert last_printed in (DOCS / "python.md").read_text(encoding="utf-8")


def test_drawing_from_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks("pictures.md", "python")), {})
    assert Path("schedule.svg").read_text(encoding="utf-8").count("<svg") == 1


def test_the_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for line in "".join(blocks("command-line.md", "sh") + blocks("pictures.md", "sh")).splitlines():
        command, _, saved = line.partition(" > ")
        result = CliRunner().invoke(app, shlex.split(command)[1:], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        if saved:
            Path(saved).write_text(result.output, encoding="utf-8")
