"""`explain`: every boundary has a line and a reason, folds read as recurrences, and the figures add up."""

import re

import headrace as hr
import pytest
from headrace.driver.cli import app
from support import QUICK_FIRST, TINY_LLAMA
from typer.testing import CliRunner

pytestmark = pytest.mark.sampled

AXES = "axis m = 64, n = 4096, k = 4096, step = 3\n"
SUM = "def f(x: f32[m, n]) -> f32[m]:\n    return Reduce(add, x, over=n)\n"
SCATTER = """
def f(x: f32[n], i: i32[m], u: f32[m]) -> f32[n]:
    ranks = Reduce(add, u * x, over=n)
    placed = Scatter(add, x, i, ranks, over=n)
    return placed * 2
"""


def explain(program, **options):
    """The explanation with its wrapping undone. `program` is an example's name or a program's text."""
    loaded = hr.load(program) if program.isidentifier() else hr.parse(program if "hrir" in program else AXES + program)
    text = hr.jit(loaded, **options).lower().explain()
    assert max(map(len, text.splitlines())) <= 80
    return " ".join(text.split())


@pytest.mark.parametrize("name", [*QUICK_FIRST, "llama"])
@pytest.mark.parametrize(
    "options", [{}, {"backend": "rdu"}, pytest.param({"target": "hopper"}, marks=pytest.mark.thorough)], ids=str
)
def test_every_example_has_a_reason_for_everything(name, options):
    if name == "llama" and options:
        options = {**options, "sizes": TINY_LLAMA}
    text = explain(name, **options)
    assert "as the file has it" not in text
    kernels, nests = (len(re.findall(each, text)) for each in (r"Kernel \d+ of", "Nest '"))
    assert text.count("Roofline") == kernels > 0
    assert text.count("Boundaries") == kernels - len(re.findall(r"It holds \d+ nests", text)) + nests
    assert "gave no reason" not in text


def test_without_fusion_each_boundary_quotes_its_line():
    text = explain("def f(x: f32[m]) -> f32[m]:\n    y = exp(x)\n    return y + 1\n", fuse=False)
    assert re.search(r"'y' goes off chip: fusion is switched off \(read by '\w+'\) 3 \| y = exp\(x\)", text)
    assert "'out0' goes off chip: it is a result 4 | return y + 1" in text


def test_kernels_that_share_nothing():
    text = "def f(x: f32[m], y: f32[n]) -> (f32[m], f32[n]):\n    return -x, -y\n"
    assert "they share nothing" in explain(text, target="cpu")


def test_loops():
    text = explain("""
def f(x: f32[m]) -> f32[m]:
    gain = exp(x)
    for i in step:
        x = x * gain
    return x
""")
    assert "'gain' goes off chip: it is made once, and a loop or a branch reads it" in text
    assert "a loop carries it" in text


def test_a_scatter():
    text = explain(SCATTER)
    assert "'placed' goes off chip: a scatter writes it" in text
    assert "gave no reason" not in text and "as the file has it" not in text


def test_a_reason_from_fuse_is_given_once():
    chain = "".join(f"    x = x - Reduce(max, abs(x), over=n)  # round {each}\n" for each in range(30))
    text = explain(f"def f(x: f32[m, n]) -> f32[m, n]:\n{chain}    return x\n")
    assert re.search(r"goes off chip: its reader's kernel already has \d+ reductions \(read by .*?\) \d+ \| x =", text)
    stored = re.findall(r"'(\w+)' goes off chip", text)
    assert len(stored) == len(set(stored))


def test_a_second_sweep():
    line = "return sum(abs(x - mean(x, n)), n)"
    text = explain(f"def f(x: f32[m, n]) -> f32[m]:\n    {line}\n", tile={"n": 64})
    assert re.search(rf"Remarks '\w+' needs a second sweep over 'n': .*? 3 \| {re.escape(line)}", text)
    assert text.count("Fold over 'n'") == 2


def test_a_split_sweep():
    text = explain("def f(x: f32[n]) -> f32:\n    return sum(x, n)\n", target="hopper", sizes={"n": 2**26})
    assert "it holds the partial states of a split sweep" in text
    assert "is split into" in text.partition("Kernel 1 of 2")[2]


def test_a_fall_back():
    saved = hr.jit(hr.parse(AXES + SUM), target="hopper").lower()
    assert ("falls back" in saved.explain()) == (saved.kernels[0].emitter == "lax")


@pytest.mark.parametrize("options", [{"target": "cpu"}, {"target": "hopper"}, {"backend": "rdu"}], ids=str)
def test_the_recurrence_is_whole_however_the_stages_are_cut(options):
    text = explain("attention", tile={"seq": 128, "kv": 64}, **options)
    assert "start with peak = -inf total = 0.0" in text
    assert "next total = total * repair + reduce add(e over kv)" in text
    assert "repair = exp(" in text
    assert "0 <= kv < last(seq) + 1" in text
    run, tiles = map(int, re.search(r"(\d+) of (\d+) run", text).groups())
    assert run / tiles == 20 / 32


def test_bounds_that_are_known_only_at_run_time():
    text = "def f(x: f32[m, n], length: i32) -> f32[m]:\n    return sum(where(index(n) < length, x, 0), n)\n"
    assert "0 <= n < length: how many run is known only at run time" in explain(text, tile={"n": 64})


def test_what_limits_tiles_and_slots():
    text = explain("attention", target="hopper", tile={"kv": 64}, buffers=3)
    assert "kv = 64 of 512: set by the tile option" in text
    assert "head = 1 of 4: the tile rule for batch allows at most 1" in text
    assert re.search(r"whole: .*dim = 64", text)
    assert "3 slots, set by the buffers option" in text


def test_a_tile_that_fills_its_memory():
    text = explain(SUM, target="cpu", sizes={"n": 2**21 + 2**20}, tile={"n": 2**21 + 2**20})
    assert re.search(r"m = 1 of 64: at \d+, these buffers would take .*? in 'cache'", text)


@pytest.mark.thorough
def test_the_roofline():
    assert "Roofline: 0.25 FLOPs per byte, memory-bound" in explain(SUM, target="cpu", tile={"n": 4096})
    product = "def f(x: bf16[n, k], y: bf16[m, k]) -> bf16[n, m]:\n    return MM(x, y, over=k)\n"
    assert "compute-bound, by the matrix engine" in explain(product, backend="rdu", sizes={"m": 4096})
    assert "moves no bytes" in explain(SUM, sizes={"m": 0})


@pytest.mark.parametrize("after", ["parse", "fuse", "tile", "storage"])
def test_saved_ir(after):
    text = explain(hr.jit(hr.parse(AXES + SCATTER), tile={"n": 64}).lower().ir(after))
    assert "a scatter writes it" in text
    assert ("as the file has it" in text) == (after in ("tile", "storage"))


def test_the_command_prints_the_source_as_text(tmp_path):
    path = tmp_path / "odd.hr"
    path.write_text(AXES + SUM.rstrip() + "  # [bold]x[/bold] \x1b[2J " + "long " * 500)
    result = CliRunner().invoke(app, ["explain", str(path)], catch_exceptions=False)
    assert "[bold]x[/bold] \\x1b[2J" in result.output
    assert max(map(len, result.output.splitlines())) <= 80
    assert result.output.count("long") < 200


def test_the_reference_has_no_kernels():
    with pytest.raises(hr.Error, match="nothing to explain"):
        explain(SUM, backend="numpy")
