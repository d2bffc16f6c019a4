"""What can be checked of the pages without running them, and that a page which is wrong would be caught."""

import json
import re
import shlex

import pytest
import typer
from cannot_run import CANNOT_RUN
from follow import failures_in
from headrace.driver.cli import app
from pages import NOTEBOOKS, PAGES, ROOT, blocks_in, breach_in, commands_in, commands_in_sentences, name_of, stands_in

HEADRACE = typer.main.get_command(app)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_no_block_hides_from_the_runner(page):
    assert {block.line: breach_in(block) for block in blocks_in(page) if breach_in(block)} == {}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_command_in_a_sentence_names_what_exists(page):
    for command in commands_in_sentences(page):
        words = shlex.split(command)
        flags = {word.partition("=")[0] for word in words if re.match(r"--?\w", word)}
        if words[0] == "headrace":
            called = HEADRACE if words[1] in flags else HEADRACE.commands[words[1]]
            assert flags <= {"--help", *(flag for each in called.params for flag in each.opts)}, command
        paths = [word for word in words if word.startswith(("benchmarks/", "examples/", "tests/"))]
        assert [path for path in paths if not (ROOT / path.partition(":")[0]).exists()] == [], command


def test_every_exception_is_still_needed():
    blocks = (block for page in PAGES for block in blocks_in(page) if block.language == "sh")
    commands = [command for block in blocks for command in commands_in(block)]
    assert [pattern for pattern, _, _ in CANNOT_RUN if not any(re.match(pattern, each) for each in commands)] == []


@pytest.mark.parametrize("path", NOTEBOOKS, ids=name_of)
def test_a_notebook_is_stored_without_outputs(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    assert cells and [cell for cell in cells if cell.get("outputs") or cell.get("execution_count")] == []


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        ("calls 19", True),
        ("kernel ... ms", True),
        ("9", False),
        ("time 1", False),
        ("ms ... calls", False),
        ("...", False),
    ],
)
def test_a_part_of_an_output(part, expected):
    assert stands_in(part, "kernel calls   19\ntime  1.5 ms") == expected


@pytest.fixture
def failures(tmp_path, monkeypatch):
    def follow(*blocks):
        (tmp_path / "page.md").write_text("".join(f"```{block}\n```\n\n" for block in blocks), encoding="utf-8")
        return list(failures_in(tmp_path / "page.md"))

    monkeypatch.chdir(tmp_path)
    return follow


def test_blocks_build_on_each_other(failures):
    saving, reading = "text file=a.txt\none", "sh\nmkdir lab\ncd lab\nfor n in 1 2; do\n  cat \\\n ../a.txt\ndone"
    python = "python\nx = 1", "python\n>>> y = x + 1", "python\nprint(y)", "text output\n2"
    assert failures(saving, reading, "text output\none one", *python, "sh\nfalse  # fails") == []


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        (["sh\nfalse\ntrue"], "status 1"),
        (["sh\nfalse | cat"], "status 1"),
        (["sh\ntrue  # fails"], "status 0"),
        (["sh\necho 'one"], "cannot parse"),
        (["sh\nmake nothing"], "non-zero exit status"),
        (['sh\npip install -e ".[nothing]"'], "AssertionError"),
        (["sh\necho one", "text output\ntwo"], "no part of the output"),
        (['text output="echo one"\ntwo'], "no part of the output"),
        (["python\nnothing"], "NameError"),
        (["python\n>>> 1\n2"], "Expected"),
        (["python\naxis n = 2\ndef f(x: f32[n]) -> f32:\n    return y"], "'y'"),
        (["python from=examples/softmax.hr\nnothing"], "no part of examples/softmax.hr"),
        (["python file=a.py\n("], "SyntaxError"),
        (["toml\nversion = 1\nbase = 'nothing'"], "nothing"),
        (["text\nheadrace run softmax"], "not run"),
        (["\nout = hr.jit(f)"], "not run"),
        (["bash\ntrue"], "language"),
        (["text outptu\none"], "marks"),
    ],
)
def test_a_wrong_block_is_caught(blocks, message, failures):
    (failure,) = failures(*blocks)
    assert message in failure
