"""The examples in the README and in the page on the IR, and the links between all pages."""

import doctest
import re
import shlex
from pathlib import Path

import headrace as hr
import numpy as np
import pytest
from headrace.driver.cli import main

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def test_the_readme_in_python(capsys):
    program, script = blocks("README.md", "python")
    assert hr.jit(hr.parse(program)).lower().kernel_calls == 1
    exec(script, {})
    assert capsys.readouterr().out == "1\n"


@pytest.mark.thorough
@pytest.mark.parametrize(
    "line", [line for block in blocks("README.md", "sh") for line in block.splitlines() if line.startswith("headrace")]
)
def test_the_readme_on_the_command_line(line, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", shlex.split(line.partition(">")[0], comments=True))
    with pytest.raises(SystemExit) as stopped:
        main()
    assert not stopped.value.code
    assert capsys.readouterr().out


@pytest.mark.parametrize("backend", ["numpy", "xla"])
def test_the_programs_written_as_ir(backend):
    softmax, triangle = (hr.jit(hr.parse(text), backend=backend) for text in blocks("docs/ir.md", "text"))
    np.testing.assert_allclose(softmax(np.zeros((8, 100))), 0.01, rtol=1e-6)
    np.testing.assert_array_equal(triangle(np.ones((100, 100))), np.arange(1, 101))


def test_the_walk_through_shows_what_the_passes_make():
    lowered = hr.jit(hr.load("attention"), target="hopper", sizes={"head": 16, "seq": 4096, "dim": 128}).lower()
    made = [*map(lowered.ir, ("parse", "fuse", "tile", "metapipeline")), lowered.plan()]
    for excerpt, text in zip(blocks("docs/architecture.md", "text")[1:], made, strict=True):
        lines = iter(re.sub(r"batch( by 1)?, head( by 1)?, ", "", text).splitlines())
        assert [line for line in excerpt.splitlines() if line not in lines] == []


@pytest.mark.parametrize("page", ["gradients.md", "importing.md"])
def test_the_pages_with_transcripts(page):
    results = doctest.testfile(str(ROOT / "docs" / page), module_relative=False)
    assert results.attempted and not results.failed


def test_the_reading_path_is_short():
    table = (ROOT / "docs/architecture.md").read_text(encoding="utf-8").partition("## A reading path")[2]
    paths = re.findall(r"`([\w/]+\.(?:py|hr))`", table)
    assert len(paths) > 20 and sum((ROOT / path).read_text(encoding="utf-8").count("\n") for path in paths) <= 5000


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors_in(target)), (page.name, path, anchor)


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name}) |" not in readme] == []


def test_the_files_that_a_reader_is_sent_to_exist():
    text = "".join(page.read_text(encoding="utf-8") for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")))
    paths = re.findall(r"`((?:ir|dsl|importing|passes|backends|driver|tests|benchmarks)/[\w/.]*)`", text)
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []
