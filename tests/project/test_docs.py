"""What the pages claim beyond their blocks running, which `make manual` sees to, and the links between them."""

import re

import headrace as hr
import numpy as np
import pytest
from manual.pages import NOTEBOOKS, ROOT, blocks_in, is_a_program


@pytest.mark.parametrize("backend", ["numpy", "xla"])
def test_the_programs_written_as_ir(backend):
    programs = filter(is_a_program, blocks_in(ROOT / "docs/ir.md"))
    softmax, triangle = (hr.jit(hr.parse(block.text), backend=backend) for block in programs)
    np.testing.assert_allclose(softmax(np.zeros((8, 100))), 0.01, rtol=1e-6)
    np.testing.assert_array_equal(triangle(np.ones((100, 100))), np.arange(1, 101))


def test_the_walk_through_shows_what_the_passes_make():
    lowered = hr.jit(hr.load("attention"), target="hopper", sizes={"head": 16, "seq": 4096, "dim": 128}).lower()
    made = [*map(lowered.ir, ("parse", "fuse", "tile", "metapipeline")), lowered.plan()]
    _, *excerpts = (block.text for block in blocks_in(ROOT / "docs/architecture.md") if block.language == "text")
    for excerpt, text in zip(excerpts, made, strict=True):
        lines = iter(re.sub(r"batch( by 1)?, head( by 1)?, ", "", text).splitlines())
        assert [line for line in excerpt.splitlines() if line not in lines] == []


def test_the_reading_path_is_short():
    table = (ROOT / "docs/architecture.md").read_text(encoding="utf-8").partition("## A reading path")[2]
    paths = re.findall(r"`([\w/]+\.(?:py|hr))`", table)
    assert len(paths) > 20 and sum((ROOT / path).read_text(encoding="utf-8").count("\n") for path in paths) <= 5000


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *NOTEBOOKS):
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_in(target)):
                broken.append((page.name, path, anchor))
    assert broken == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name}) |" not in readme] == []


def test_the_files_that_a_reader_is_sent_to_exist():
    text = "".join(page.read_text(encoding="utf-8") for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")))
    paths = re.findall(r"`((?:ir|dsl|importing|passes|backends|driver|tests|benchmarks)/[\w/.]*)`", text)
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []
