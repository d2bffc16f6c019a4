"""The page of `compare --html`, what notebooks show, and that a user's names stay text wherever they go."""

import csv
import io
import json
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import headrace as hr
import pytest
from headrace.backends.protocol import Bar
from headrace.driver.cli import app
from headrace.driver.output.spreadsheet import format_csv
from headrace.driver.pictures.timeline import first_call
from typer.testing import CliRunner

SOFTMAX = ["softmax", "--timing-only", "--size", "cols=64", "--tile", "rows=8"]

# It means something to HTML, XML, DOT, Matplotlib, rich and a terminal.
ODD = '<i>"&lt;\\N$x$[red]\x1b[2J\\'
SHOWN = ODD.replace("\x1b", "\\x1b")
ODD_IR = """hrir 1
program `@` after parse
axis `@n` = 8
input `@x`: f32[`@n`]
output `@y`: f32[`@n`]

nest `@k`:
  `@y`: f32[`@n`] = exp(`@x`[`@n`])
""".replace("@", ODD)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.words = [], [], []
        self.feed(html)
        self.text = " ".join(self.words)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.words += [data.strip()] if data.strip() else []


def headrace(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def assert_stays_text(html):
    page = Page(html)
    assert SHOWN in page.text and "i" not in page.tags and "\x1b" not in html


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(f"{ODD}.hrir").write_text(ODD_IR)


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "page.html"
    return path, json.loads(headrace("compare", *SOFTMAX, "--size", "rows=64,32", "--json", "--html", path))


def test_the_page_has_every_part(swept):
    path, rows = swept
    page = Page(path.read_text(encoding="utf-8"))
    assert page.tags.count("svg") == 7  # the sweep, two graphs, the schedule, timeline, roofline and floor plan
    assert all(f"{row['cycles']:,}" in page.words for row in rows)
    for slots, row in (("One slot", rows[1]), ("Two slots or more", rows[2])):
        assert f"{slots}: {row['kernels'][0]['name']} takes {row['cycles']:,} cycles" in page.text
    assert not any("trace" in remark for row in rows for remark in row["remarks"])


def test_the_page_needs_nothing_else(swept):
    html = swept[0].read_text(encoding="utf-8")
    links = [value for name, value in Page(html).attributes if name.endswith(("href", "src"))]
    assert {link[0] for link in links + re.findall(r"url\((.*?)\)", html)} == {"#"}
    assert "script" not in Page(html).tags


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_loads_the_page_without_complaint(swept):
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", "--enable-logging=stderr"]
    command = ["chromium", *flags, "--user-data-dir=profile", "--dump-dom", swept[0].as_uri()]
    loaded = subprocess.run(command, check=True, capture_output=True, encoding="utf-8", timeout=120)
    assert Page(loaded.stdout).tags.count("svg") == 7 and ":CONSOLE" not in loaded.stderr


def test_a_page_without_the_emulator_says_what_it_lacks():
    headrace("compare", "pythagoras", "--backend", "numpy", "--html", "page.html")
    assert "Only the back end rdu places kernels" in Path("page.html").read_text(encoding="utf-8")


def test_a_failed_comparison_leaves_the_page_as_it_was():
    Path("page.html").write_text("precious")
    headrace("compare", "softmax", "--size", "nothing=1", "--html", "page.html", status=1)
    assert Path("page.html").read_text() == "precious"
    assert "end the name with .html" in headrace("compare", "softmax", "--html", "page.hr", status=1)


def test_the_timeline_is_the_first_call_of_the_first_copy():
    (kernel,) = hr.jit(hr.parse(ODD_IR), backend="rdu").lower()._compilation.last.launches
    stage = kernel.stages[0].name
    firings = [("launch", 0, 10), (f"{stage} (copy 0)", 12, 3), (f"{stage} (copy 1)", 12, 9), ("launch", 30, 10)]
    bars = [Bar(kernel.name, track, "", start, cycles) for track, start, cycles in [*firings, (stage, 40, 3)]]
    assert [(track.name, track.firings) for track in first_call(kernel, bars).tracks] == [(stage, [(2, 3)])]


def test_a_notebook_shows_each_kind_of_object():
    program = hr.load("softmax")
    function = hr.jit(program, backend="rdu", sizes={"rows": 4, "cols": 8})
    lowered, report = function.lower(), function.profile()
    for each in (program, lowered, hr.parse(lowered.ir()), hr.parse(lowered.ir("fuse"))):
        assert Page(each._repr_html_()).tags.count("svg") == 1
    assert {f"{report.cycles:,}", "starved"} <= set(Page(report._repr_html_()).words)
    comparison = hr.compare(program, timing_only=True, sizes={"rows": 4, "cols": 8})
    assert {f"{each.cycles:,}" for each in comparison} <= set(Page(comparison._repr_html_()).words)


@pytest.mark.parametrize("view", ["graph", "schedule", "floorplan"])
def test_names_stay_text_in_dot_and_svg(view):
    picture = hr.jit(hr.parse(ODD_IR), backend="rdu").lower().draw(view)
    assert "<i>" not in picture.dot and "\x1b" not in picture.dot
    words = [each.text for each in ElementTree.fromstring(picture._repr_svg_()).iterfind(".//{*}text")]
    assert any(SHOWN in each for each in words)


def test_names_and_paths_stay_text_in_the_page():
    headrace("compare", f"{ODD}.hrir", "--timing-only", "--set", f"name={ODD},b", "--html", "page.html")
    html = Path("page.html").read_text(encoding="utf-8")
    assert_stays_text(html)
    assert {f"{SHOWN}.hrir", f"rdu on {SHOWN}"} <= set(Page(html).words)
    assert f"One slot: {SHOWN} takes" in Page(html).text  # in one piece, so not set as a formula


def test_names_stay_text_in_a_notebook():
    program = hr.load(f"{ODD}.hrir")
    function = hr.jit(program, backend="rdu", chip=hr.load_chip("plasticine", {"name": ODD}))
    for each in (program, function.lower(), function.profile()):
        assert_stays_text(each._repr_html_())


def test_names_stay_text_in_a_trace_and_the_terminal():
    printed = headrace("run", f"{ODD}.hrir", "--backend", "rdu", "--trace", "t.json")
    printed += headrace("compare", f"{ODD}.hrir", "--timing-only", "--no-fuse", "--set", f"name={ODD},b")
    printed += headrace("draw", f"{ODD}.hrir", "--kernel", f"{ODD}?", "-o", "a.svg", status=1)
    assert f"{SHOWN}?" in printed and f"{SHOWN}.hrir" in printed and "\x1b" not in printed
    events = json.loads(Path("t.json").read_text(encoding="utf-8"))["traceEvents"]
    assert [each["args"]["name"] for each in events if each["name"] == "process_name"] == [ODD]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\r=1", 'a",=1', "a\n=1", "a;=1"])
def test_names_stay_text_in_csv(text):
    written = format_csv([{"point": {text: text}, "device": text, "cycles": -1, "remarks": [text]}])
    heading, row = csv.reader(io.StringIO(written))
    assert len(heading) == 4 and row.pop(2) == "-1"
    assert not any(part.strip().startswith(tuple("=+-@")) for cell in heading + row for part in cell.split(";"))


def test_a_chip_named_like_a_formula_stays_text_in_csv():
    printed = headrace("compare", "pythagoras", "--timing-only", "--set", "name==1+1", "--csv")
    assert {row["device"] for row in csv.DictReader(io.StringIO(printed))} == {"'=1+1"}
