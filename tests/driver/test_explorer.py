"""The page of `show --html`, read without a browser: what it holds, and which of its rows are linked."""

import base64
import hashlib
import json
import re
import shlex
from collections import defaultdict
from html.parser import HTMLParser
from pathlib import Path

import headrace as hr
import pytest
from explorer_programs import HOSTILE_FILE, MASKED, SHOWN, save
from headrace.backends.xla.executable import Compiled
from support import EXAMPLES, TINY_LLAMA, headrace

TILED = "masked.hr --tile seq=64 --tile kv=64"


class Page(HTMLParser):
    """`rows` has the text and the item of each row, by the name of its tab, or under "decisions"."""

    def __init__(self, arguments):
        super().__init__()
        assert headrace(f"show {arguments} --html page.html") == ""
        self.html = Path("page.html").read_text(encoding="utf-8")
        self.tags, self.rows, self._depth, self._listing = [], defaultdict(list), 0, None
        self._names = dict(re.findall(r'aria-controls="([\w-]+)"[^>]*><bdi>([^<]*)<', self.html))
        self.feed(self.html)
        self.links = json.loads(re.search(r'id="links">(.*?)<', self.html)[1])

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.append((tag, attributes))
        if attributes.get("role") == "tabpanel" or attributes.get("id") == "decisions":
            self._listing = "source" if attributes["id"] == "source-1" else attributes["id"]
            self._listing = self._names.get(self._listing, self._listing)
        if tag == "div" and (self._depth or attributes.get("role") == "listbox"):
            self._depth += 1
            if self._depth == 2:
                self.rows[self._listing].append(["", int(attributes.get("data-item", -1))])

    def handle_endtag(self, tag):
        self._depth -= tag == "div" and self._depth > 0

    def handle_data(self, data):
        if self._depth == 2:
            self.rows[self._listing][-1][0] += data

    def text(self, listing):
        return "".join(f"{text}\n" for text, _ in self.rows[listing])

    def became(self, words, listing):
        """The rows that surely came from the line of source with these words."""
        (start,) = (item for text, item in self.rows["source"] if words in text)
        lit = {start}
        for item, (origins, _) in enumerate(self.links):
            lit.update([item] if lit.intersection(origins) else [])
        return [text.strip() for text, item in self.rows[listing] if item in lit]

    def came_from(self, item):
        """The numbers of the lines of source that it surely came from."""
        lit = {item}
        for each in range(item, -1, -1):
            lit.update(self.links[each][0] if each in lit else [])
        return [number for number, (_, item) in enumerate(self.rows["source"], 1) if item in lit]


@pytest.fixture(autouse=True)
def in_a_folder_of_programs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path)


def test_it_holds_the_source_each_pass_the_decisions_and_the_code():
    page, lowered = Page(TILED), hr.jit(hr.parse(MASKED), tile={"seq": 64, "kv": 64}).lower()
    stages = lowered._compilation.stages
    assert page.text("source") == MASKED and page.text("code") == lowered.code()
    assert {name: page.text(name) for name in stages} == {name: lowered.ir(name) for name in stages}
    assert all(each.reason in page.text("decisions") for each in stages["storage"].decisions)
    assert all(each < item for item, lists in enumerate(page.links) for linked in lists for each in linked)


def test_the_mask_is_linked_to_its_own_lines_and_no_others():
    page = Page(TILED)
    assert page.became("visible =", "fuse") == ["local visible: bool[seq, kv] = kv <= seq"]
    for listing in ("tile", "storage"):
        loop, mask = page.became("visible =", listing)
        assert " kv by 64 visit " in loop and mask == "let visible = edge(kv <= seq)"
    code = "\n".join(page.became("visible =", "code"))
    assert " = le " in code and not re.search("exp|dot_general|reduce", code)
    assert [" = exp " in each for each in page.became("softmax(", "code")].count(True) >= 2
    assert page.became("# a comment", "parse") == []


def test_each_product_in_the_code_leads_back_to_its_own_line():
    page = Page(TILED)
    assert {tuple(page.came_from(item)) for text, item in page.rows["code"] if "dot_general" in text} == {(5,), (10,)}


def test_a_load_belongs_to_its_parameter_and_its_reader():
    page = Page(TILED)
    assert [page.came_from(item) for text, item in page.rows["storage"] if "copy load_v" in text] == [[4, 10]]


def test_a_decision_is_linked_to_the_loop_that_it_is_about():
    page = Page("masked.hr --backend rdu --size seq=1024")
    (item,) = (item for text, item in page.rows["decisions"] if "Tile: kv = " in text)
    assert [text.split()[1] for text, each in page.rows["tile"] if each in page.links[item][0]] == ["kv"]
    mapping = page.became("products =", "code")
    assert [each.split(":")[0] for each in mapping if ":" in each] == ["copy load_q", "copy load_k", "matrix products"]


def test_a_gpu_has_its_plan_too():
    page = Page("masked.hr --target hopper")
    assert any(each.startswith("shared v_tile") for each in page.became("mixed =", "plan"))
    assert not any("k_tile" in each for each in page.became("mixed =", "plan"))
    # Under an old JAX the kernel is not generated, and the pane says so.
    assert re.search("emitted by (mosaic_gpu|lax. Note that .* takes JAX)", page.html)


def test_kernels_may_have_stages_of_one_name():
    Path("two.hr").write_text(
        "axis n = 512, m = 512\ndef f(x: f32[n, m]) -> (f32[n], f32[m]):\n"
        "    a = sum(x, over=m)\n    b = Reduce(max, x, over=n)\n    return a, b\n"
    )
    page = Page("two.hr --no-fuse --no-pipeline --tile n=64 --tile m=64")
    loads = {tuple(page.came_from(item)) for text, item in page.rows["code"] if text.endswith("load_x")}
    assert loads == {(2, 3), (2, 4)}


def test_saved_ir_is_its_own_source():
    Path("mine.hrir").write_text("# edited\n\n" + headrace(f"show {TILED} --after tile"))
    page = Page("mine.hrir")
    assert "parse" not in page.rows and page.became("let visible", "storage") == ["let visible = edge(kv <= seq)"]


def test_the_reference_runs_the_ir_as_it_is():
    page = Page("masked.hr --backend numpy")
    assert page.became("visible =", "code") == ["visible: bool[seq, kv] = kv <= seq"] and not page.rows["decisions"]


def test_a_plug_in_gets_a_tab_and_keeps_the_links():
    Path("mine.py").write_text("def my_pass(program, target, options):\n    return program\n")
    page = Page("masked.hr --backend rdu --plugin mine.py")
    assert page.became("visible =", "my_pass") == ["visible: bool[seq, kv] = kv <= seq"]


def test_an_imported_function_belongs_to_the_line_that_calls_it():
    Path("helpers.hr").write_text("def twice(x):\n    doubled = x + x\n    return doubled\n")
    Path("main.hr").write_text("from helpers import twice\naxis n = 8\ndef f(x: f32[n]) -> f32[n]: return twice(x)\n")
    assert any("x[n] + x[n]" in each for each in Page("main.hr --backend numpy").became("twice(x)", "parse"))


def test_a_function_of_jax_has_its_python_for_a_source():
    Path("model.py").write_text(
        "import jax.numpy as jnp\nexample_inputs = (jnp.ones(8),)\n"
        "def f(x):\n    y = jnp.tanh(x)\n    return jnp.exp(y)\n"
    )
    lines = "\n".join(Page("model.py:f --backend numpy").became("jnp.tanh", "parse"))
    assert "tanh(" in lines and "exp(" not in lines


def test_a_name_that_the_ir_cannot_spell_costs_only_the_links():
    Path("mine.py").write_text(
        "from dataclasses import replace\ndef odd(program, target, options): return replace(program, name='a`b')\n"
    )
    assert "program `a`b` after storage" in Page("masked.hr --backend rdu --plugin mine.py").text("storage")


def test_without_code_the_pane_says_why(monkeypatch):
    def refuse(self):
        raise hr.Error("there is no such device", repair="buy one")

    monkeypatch.setattr(Compiled, "code", refuse)
    page = Page("softmax")
    assert "No code was generated: there is no such device (buy one)." in page.html and page.rows["storage"]


@pytest.mark.parametrize("backend", ["xla", "rdu"])
def test_names_stay_text_and_keep_their_links(backend):
    page = Page(f"{shlex.quote(HOSTILE_FILE)} --backend {backend}")
    assert f"# {SHOWN}\n" in page.text("source") and f"`{SHOWN}x`" in page.text("storage")
    assert page.html.replace("\n", "").isprintable()
    tags = [tag for tag, _ in page.tags]
    assert (tags.count("script"), tags.count("style"), tags.count("img")) == (2, 1, 0)
    assert not any("onerror" in str(attributes) for _, attributes in page.tags)
    assert any("exp(" in each for each in page.became("= exp(", "storage")) and page.became("= exp(", "code")


def test_its_policy_allows_its_own_script_and_style_and_nothing_else():
    page = Page("softmax --backend numpy")
    (policy,) = (each["content"] for _, each in page.tags if each.get("http-equiv") == "Content-Security-Policy")
    assert policy.startswith("default-src 'none';") and "unsafe" not in policy
    for tag in ("script", "style"):
        digest = hashlib.sha256(re.search(f"<{tag}>(.*?)</{tag}>", page.html, re.DOTALL)[1].encode()).digest()
        assert f"{tag}-src 'sha256-{base64.b64encode(digest).decode()}';" in policy
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)


def test_a_mistake_writes_nothing():
    Path("page.html").write_text("old")
    assert "drop --code or --html" in headrace("show softmax --code --html page.html", status=2)
    assert "nothing" in headrace("show softmax --size nothing=1 --html page.html", status=1)
    assert "end the name with .html" in headrace("show softmax --html masked.hr", status=1)
    assert "cannot write" in headrace("show softmax --html nowhere/page.html", status=1)
    assert Path("page.html").read_text() == "old" and Path("masked.hr").read_text() == MASKED


LLAMA = "llama " + " ".join(f"--size {axis}={size}" for axis, size in TINY_LLAMA.items())
VARIED = ["attention --grad", "attention --shard kv=4", "attention --target tpu", LLAMA, f"{LLAMA} --backend rdu"]


@pytest.mark.thorough
@pytest.mark.parametrize("arguments", [*EXAMPLES, *VARIED, "matmul --shard k=4 --backend rdu --chip sn40l"])
def test_every_value_and_every_stage_of_code_leads_back_to_the_source(arguments):
    page = Page(arguments)
    values = [(text, item) for text, item in page.rows["storage"] if re.match(r" +(let|next|buffer|state) ", text)]
    assert values and [text for text, item in values if not page.came_from(item)] == []
    assert [text for text, item in page.rows["code"] if "  # " in text and item < 0] == []
