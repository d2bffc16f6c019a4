"""`from layers import rope`."""

import headrace as hr
import pytest
from headrace.ir.program import all_steps
from support import headrace

LAYERS = """axis dim = 8, pair = dim // 2, step = 3
gain = 2.0
twice = 2 * gain

def grow(x):
    y = x * gain
    for i in step:
        y = y + size(pair)
    return y

def broken(x):
    return x + missing
"""
GROWN = "from layers import dim, gain, twice, grow", "grow(x) + twice"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()

    def loaded(head, value="x", encoding="utf-8", **files):
        main = f"{head}\ndef f(x: f32[dim] = 1) -> f32[dim]:\n    return {value}\n"
        for name, text in {"layers": LAYERS, "main": main, **files}.items():
            (tmp_path / "model" / f"{name}.hr").write_text(text, encoding, newline="\r\n")
        return hr.load("model/main.hr")

    return loaded


def run(program, **options):
    return hr.jit(program, backend="numpy", **options)().tolist()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_functions_constants_and_axes_come_from_beside_the_file(load, encoding):
    assert run(load(*GROWN, encoding)) == [18] * 8


def test_options_reach_the_imported_file(load):
    program = load(*GROWN)
    assert run(program, sizes={"dim": 2, "step": 1}) == [7, 7]
    assert run(program, constants={"gain": 3}) == [21] * 8


def test_a_file_hides_the_bundled_example_of_its_name(load):
    assert len(run(load("from attention import dim"))) > 1
    assert run(load("from attention import dim", attention="axis dim = 1")) == [1]


def test_a_diamond_has_one_axis(load):
    files = {
        "left": "from layers import dim, grow as g",
        "right": "from layers import dim\ndef h(x): return sum(x, dim)",
    }
    assert run(load("from left import dim, g\nfrom right import dim, h", "g(x) / h(x)", **files)) == [1.75] * 8


def test_an_axis_that_is_not_imported_gives_way(load):
    program = load("from layers import grow\naxis dim = 2, step = 100", "grow(x)")
    assert run(program, sizes={"dim": 1}) == [14]
    assert run(program, sizes={"dim_2": 2}) == [5, 5]


def test_imported_code_is_reported_at_its_call(load):
    program = load(*GROWN)
    assert {(step.span.source, step.span.line) for step in all_steps(program.elaborate().body)} == {(program.source, 3)}
    explanation = headrace("explain model/main.hr")
    assert "3 | return grow(x) + twice" in explanation and "x * gain" not in explanation


@pytest.mark.parametrize(
    ("head", "files", "error"),
    [
        ("from layer import dim", {}, "main.hr:1:6: error: there is no 'layer.hr'.*did you mean 'layers'"),
        ("from layers import dm", {}, "main.hr:1:20: error: .* has no 'dm'.*did you mean 'dim'"),
        ("from layers import dim, broken", {}, "main.hr:3:12: error: in 'broken' at .*layers.hr:12:16: unknown name"),
        ("from layers import dim\naxis dim = 1", {}, "main.hr:2:6: error: 'dim' is already an axis, .*layers.hr:1:6"),
        ("from layers import dim, dim as d", {}, "main.hr:1:32: error: .* under two names"),
        ("from main import dim", {}, "main.hr:1:6: error: this file imports from itself"),
        ("from a import dim", {"a": "from main import dim"}, "a.hr:1:6: error: .*main.hr -> .*a.hr -> .*main.hr"),
        ("from a import dim", {"a": "axis dim ="}, "a.hr:1:11: error: invalid syntax"),
        ("from a0 import dim", {f"a{n}": f"from a{n + 1} import dim" for n in range(100)}, "a98.hr:1:6: .* 100 files"),
    ],
)
def test_mistakes_are_located(load, head, files, error):
    with pytest.raises(hr.Error, match=f"(?s){error}"):
        load(head, "broken(x)", **files)
