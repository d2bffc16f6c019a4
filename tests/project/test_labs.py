"""The labs: their solutions, their starters, and the wrong answers that students are likely to give."""

import json
import shutil
from pathlib import Path

import headrace as hr
import pytest
from generated import lowers, run_generated, runs
from headrace.driver.cli.plugins import chosen_passes
from headrace.lessons.__main__ import app
from headrace.lessons.catalogue import bundled_lessons, find_lesson, hand_out
from headrace.lessons.scoring import score
from support import assert_agrees, draw_inputs, example, graph
from typer.testing import CliRunner

LABS = [each for each in bundled_lessons() if each.is_lab]
every_lab = pytest.mark.parametrize("lab", LABS, ids=lambda lab: lab.name)

# Each is the solution with one text replaced, and a part of what the student is told.
WRONG = [
    (9, "substitute(producer.body, dict(zip(producer.indices, node.args, strict=True)))", "producer.body", "positions"),
    (9, "producer.tensor in needed or len", "(producer.tensor in needed and not readers) or len", "no kernel leaves"),
    (9, " or any(_would_repeat(producer, each) for each in readers)", "", "would repeat this for each tile of 'r'"),
    (9, " or len(readers) > 1", "", "store what several kernels read"),
    (10, "else node.combiner.identity[0]", "else Const(0.0)", "starts as the reduction's identity"),
    (10, "apply(_operation(node), state, self.one_tile(node, over, inner))",
     "self.one_tile(node, over, inner)", "merges"),
    (10, "math.ceil(size / parts[name])", "size // math.gcd(size, parts[name]) if parts[name] < size else 1",
     "need not divide its axis"),
    (10, "if all(each.index in node.free for node in reductions)", "", "the budget is"),
    (10, " if each in loop.indices else each for", " if False else each for", "bound by two loops"),
    (11, "levels[reader] - levels[maker] + 1", "2", "its maker would stall"),
    (11, "Control.METAPIPE if is_metapipe else loop.control", "loop.control", "should be metapipe"),
    (11, "range(len(kernel.stages) + 1, 0, -1)", "[99]", "do not fit"),
    (11, "depths.get(each.ref, 1)", "4", "would never be filled"),
    (11, "most, loop.trips)", "most)", "would never be filled"),
    (12, 'apply("mul", total, repair)', "total", "must be scaled by exp(old - new)"),
    (12, 'apply("finite", new)', "new", "-inf - -inf is NaN"),
    (12, " or not all(_is_repairable(each, peak) for each in sums)", "", "the rule holds only for"),
    (12, "rewrite(result.body, _divided_late)", "result.body", "returned None"),
    (12, "Const(-math.inf)", "Const(0.0)", "the peak starts at -inf"),
    (12, " and peak not in nodes(x)", "", "the rule holds only for"),
    (12, ' or (isinstance(node, Reduce) and node.combiner.name != "add")', "", "the rule holds only for"),
    (12, 'apply("finite", old)', 'apply("finite", highest)', "which another stage updates"),
    (13, "shares[read.tensor].append(share)", "shares[read.tensor] = [share]", "the sum of both shares"),
    (13, '(d, apply("neg", d))', "(d, d)", "the gradient of 'z' is wrong"),
    (13, 'apply("div", d, reduce("add", over, wins))', "d", "they divide it"),
    (13, 'apply("where", c, d, ZERO)', '_times(d, apply("where", c, ONE, ZERO))', "NaN beside an infinity"),
    (13, 'reduce("add", spread, d) if spread else d', "d", "'r'"),
    (14, "f'min({start} + {each.tile}, {size})'", "f'{start} + {each.tile}'", "IndexError"),
    (14, "if each.visited:", "if False:", "skip the tiles that are not visited"),
    (14, "'{ref.dtype.numpy}')", "'{ref.stored.numpy}')", "computed with in f32"),
    (14, "{'next_' * isinstance(statement, Update)}",
     "{f'next_{self.value(ref)} = ' * isinstance(statement, Update)}", "trip"),
]  # fmt: skip


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def solution(number):
    return str(find_lesson(str(number)).folder / "solution.py")


def lessons(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


@every_lab
def test_the_solution_has_all_the_points_in_50_to_150_lines(lab):
    assert score(lab, solution(lab.name)).points == 100
    assert 50 <= Path(solution(lab.name)).read_text(encoding="utf-8").count("\n") <= 150


@pytest.mark.thorough
@every_lab
def test_and_so_it_has_whatever_the_seed(lab):
    assert [score(lab, solution(lab.name), seed).points for seed in range(1, 9)] == [100] * 8


@every_lab
def test_the_starter_has_none_and_is_told_of_the_first_check(lab):
    assert {path.name for path in hand_out(lab, Path())} == {"lesson.md", "problem.hr", "answer.py"}
    result = score(lab, "answer.py")
    assert result.points == 0 and f"'{result.checks[0].title}'" in result.hint


@pytest.mark.parametrize(
    ("number", "old", "new", "told"),
    [
        pytest.param(*each, id=f"{each[0]}-{at}", marks=[pytest.mark.thorough] * (at % 6 > 0))
        for at, each in enumerate(WRONG)
    ],
)
def test_a_wrong_answer_is_told_what_is_wrong(number, old, new, told):
    text = Path(solution(number)).read_text(encoding="utf-8")
    assert text.count(old) == 1
    Path("answer.py").write_text(text.replace(old, new), encoding="utf-8")
    result = score(find_lesson(str(number)), "answer.py")
    assert result.points < 100 and told in (result.mistake or result.hint), result.mistake or result.hint
    assert not result.mistake or (result.points, result.value) == (0, None)


def test_the_seed_chooses_the_generated_programs():
    hand_out(lab := find_lesson("9"), Path())
    first, again, other = ([each.message for each in score(lab, "answer.py", seed).checks] for seed in (1, 1, 2))
    assert first == again and first[0] == other[0] and first[-1] != other[-1]


@pytest.mark.parametrize(
    "line", ["from headrace.passes.fuse import fuse", "import headrace as hr", "from headrace import passes"]
)
def test_an_answer_cannot_borrow_our_pass(line):
    Path("answer.py").write_text(f"from headrace import plugin\n{line}\n")
    record = json.loads(lessons("score", "9", "--json").stdout)
    assert record["points"] == 0 and "answer.py:2:1: error: of Headrace" in record["mistake"]


@pytest.mark.thorough
def test_the_passes_together_compile_attention():
    for lab in LABS:
        hand_out(lab, Path(lab.name))
        shutil.copy(solution(lab.name), Path(lab.name, "answer.py"))
    rows = {line[:24].strip(): line[24:].replace(",", "").split() for line in lessons("table").stdout.splitlines()[1:]}
    assert all(float(error) < 1e-2 for *_, error, _ in rows.values())
    calls, _, cycles, _, backend = rows["and your double buffers"]
    assert (calls, backend) == ("1", "mine") and int(rows["ours"][2]) < int(cycles) < int(rows["your tiling"][2]) / 4
    assert int(rows["and your fusion"][2]) > int(rows["your tiling"][2])  # as the last lab's text says


@lowers
@runs
@pytest.mark.thorough
@pytest.mark.parametrize("length", [256, 333])
def test_and_make_a_kernel_for_a_gpu(length):
    passes, sizes = chosen_passes([solution(each) for each in (9, 12, 11)], None), {"head": 2, "seq": length}
    arrays = draw_inputs(program := graph(example("attention"), sizes=sizes))
    tile = {"head": 1, "seq": 128, "kv": 128}
    assert_agrees(run_generated(example("attention"), arrays, passes=passes, tile=tile), program, arrays)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["conjugate_gradient", "cumsum", "top_k", "layernorm", "window_cap", "moe_gather"])
def test_what_they_leave_is_compiled_by_ours(name):
    passes = chosen_passes([solution(each) for each in (9, 12, 10, 11)], None)
    assert hr.jit(hr.load(name), passes=passes).profile(check=True).error < 2e-2
