"""The page of `show --html` in Chromium. It takes the extra `browser`, and `chromium` or Chrome on the PATH."""

import shlex
import shutil

import pytest
from explorer_programs import HOSTILE_FILE, SHOWN, save
from support import headrace

pytestmark = pytest.mark.thorough

TILED = "masked.hr --tile seq=64 --tile kv=64"
IN_VIEW = """row => {
    const [own, list] = [row, row.parentNode].map(each => each.getBoundingClientRect());
    return own.height > 0 && own.top >= list.top - 1 && own.bottom <= list.bottom + 1;
}"""


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("no browser is installed")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def explore(browser, tmp_path, monkeypatch):
    """Opens a page on a laptop's screen. It must fetch nothing, and neither fail, complain nor open a dialog."""
    monkeypatch.chdir(tmp_path)
    save(tmp_path)
    page, address = browser.new_page(viewport={"width": 1280, "height": 720}), (tmp_path / "page.html").as_uri()
    page.set_default_timeout(20_000)
    events = []
    for kind in ("pageerror", "console", "dialog"):
        page.on(kind, lambda event: events.append(str(event)))
    page.on("request", lambda request: events.append(request.url))

    def opened(arguments):
        headrace(f"show {arguments} --html page.html")
        page.goto(address)
        return page

    opened.events = events
    yield opened
    page.close()
    assert events == [address]


def rows(page, pane, kind=""):
    return page.locator(f"#{pane} .rows:visible > div{kind}")


def texts(page, pane, kind=".lit"):
    return [each.strip() for each in rows(page, pane, kind).all_text_contents()]


def click(page, pane, words):
    rows(page, pane).filter(has_text=words).last.click()


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def test_a_line_of_source_lights_what_it_became_and_scrolls_to_it(explore):
    page = explore(TILED)
    comparison = rows(page, "code").filter(has_text=" = le ")
    assert not comparison.evaluate(IN_VIEW)
    click(page, "source", "visible =")
    assert texts(page, "graph") == ["local visible: bool[seq, kv] = kv <= seq"]
    assert texts(page, "schedule")[1:] == ["let visible = edge(kv <= seq)"]
    assert "lit" in comparison.get_attribute("class") and comparison.evaluate(IN_VIEW)
    assert not any("exp" in each or "dot_general" in each for each in texts(page, "code", ":is(.lit, .pale)"))
    assert page.get_by_role("status").text_content().startswith("Line 6 of masked.hr lights up")
    page.get_by_role("tab", name="parse").click()
    assert texts(page, "graph") == ["visible: bool[seq, kv] = kv <= seq"]


def test_the_code_and_the_decisions_lead_back(explore):
    page = explore("masked.hr --size seq=1024")
    click(page, "code", "dot_general")
    assert texts(page, "source") == ["mixed = MM(shares, v, over=kv)"]
    click(page, "decisions", "Tile: kv =")
    assert [each.split()[:2] for each in texts(page, "schedule")] == [["metapipe", "kv"]]
    assert texts(page, "source") == ["visible = index(kv) <= index(seq)"]


def test_the_head_of_a_block_stands_for_all_of_it(explore):
    page = explore(TILED)
    click(page, "schedule", "kernel masked:")
    assert [each.split()[0] for each in texts(page, "source")][2:] == ["products", "visible", "kept", "shares", "mixed"]


def test_the_keyboard_does_everything(explore):
    page = explore(TILED)
    press(page, "Tab", "Tab", "Home", *["ArrowDown"] * 4)
    assert texts(page, "source", ".selected") == ["visible = index(kv) <= index(seq)"]
    press(page, "f")
    assert texts(page, "graph", ":visible") == ["nest masked:", "local visible: bool[seq, kv] = kv <= seq"]
    press(page, "f", "Tab", "Tab", *["ArrowLeft"] * 5, "Enter")
    assert page.get_by_role("status").text_content().startswith("Line 13 after parse")
    assert texts(page, "source") == ["visible = index(kv) <= index(seq)"]
    press(page, "Tab", "n")
    assert texts(page, "schedule", ".cursor") == ["let visible = edge(kv <= seq)"]
    press(page, "p")
    assert texts(page, "schedule", ".cursor")[0].startswith("metapipe kv")
    press(page, "w")
    assert page.locator("#schedule").bounding_box()["width"] > 1200
    press(page, "Escape")
    assert page.locator("#schedule").bounding_box()["width"] < 700 and page.locator(".rows > .lit").count()
    press(page, "Escape")
    assert page.locator(".rows > :is(.lit, .pale, .selected)").count() == 0


@pytest.mark.parametrize("arguments", ["llama --backend rdu --chip sn40l", shlex.quote(HOSTILE_FILE)])
def test_all_panes_fit_a_laptop(explore, arguments):
    page = explore(arguments)
    assert page.evaluate("[document.documentElement.scrollWidth, document.documentElement.scrollHeight]") == [1280, 720]
    sizes = page.locator(".rows:visible").evaluate_all(
        "lists => lists.map(each => [each.scrollWidth - each.clientWidth, each.clientHeight])"
    )
    assert len(sizes) == 5 and all(overflow == 0 and height > 100 for overflow, height in sizes)


@pytest.mark.parametrize("backend", ["xla", "rdu"])
def test_hostile_names_stay_text(explore, backend):
    page = explore(f"{shlex.quote(HOSTILE_FILE)} --backend {backend}")
    click(page, "source", "= exp(")
    for tab in page.get_by_role("tab").all():
        tab.click()
    assert page.title().startswith(SHOWN) and f"# {SHOWN}" in texts(page, "source", "")
    assert any(f"{SHOWN}e` = exp(" in each for each in texts(page, "schedule"))
    assert texts(page, "code", ":is(.lit, .pale)")
    assert page.locator("img").count() == 0 and page.locator("script").count() == 2


def test_a_name_in_hebrew_does_not_turn_its_line(explore, tmp_path):
    left, right = "\u05d0\u05d1", "\u05d2\u05d3"
    text = f"axis n = 8\ndef f({left}: f32[n], {right}: f32[n]) -> f32[n]:\n    return {left} - {right}\n"
    (tmp_path / "hebrew.hr").write_text(text, encoding="utf-8")
    words = rows(explore("hebrew.hr --backend numpy"), "source").last.locator(".word")
    assert words.all_text_contents() == [left, right]
    assert words.first.bounding_box()["x"] < words.last.bounding_box()["x"]


def test_the_policy_stops_any_other_script(explore):
    page = explore("softmax --backend numpy")
    page.evaluate("document.body.append(Object.assign(document.createElement('script'), {text: 'window.ran = 1'}))")
    assert page.evaluate("window.ran") is None
    assert "Content Security Policy" in explore.events.pop()
