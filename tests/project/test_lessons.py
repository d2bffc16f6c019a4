"""The lessons: their goals, their texts, and what the scorer refuses."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from headrace.driver.cli import app as headrace
from headrace.lessons.__main__ import app as lessons
from headrace.lessons.catalogue import bundled_lessons, find_lesson
from headrace.lessons.scoring import score
from typer.testing import CliRunner

MANUAL = (Path(__file__).parents[2] / "docs" / "lessons.md").read_text(encoding="utf-8")
LESSONS = [each for each in bundled_lessons() if not each.is_lab]
every_lesson = pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.name)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def shell(line):
    program, arguments = re.fullmatch(r"(headrace|python -m headrace\.lessons) (.*)", line).groups()
    app = headrace if program == "headrace" else lessons
    return CliRunner().invoke(app, shlex.split(arguments), catch_exceptions=False)


def commands_in(text):
    return "".join(re.findall(r"^```sh\n(.*?)^```", text, re.S | re.M)).splitlines()


def edited(number, *replacements):
    """Saves the solution as the answer, with each old text replaced by the new one that follows it."""
    lesson = find_lesson(str(number))
    text = (lesson.folder / f"solution{lesson.starter.suffix}").read_text(encoding="utf-8")
    for old, new in zip(replacements[::2], replacements[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    Path(lesson.answer_name).write_text(text, encoding="utf-8")
    return lesson, lesson.answer_name


def report(arguments):
    return json.loads(shell(f"headrace run {arguments} --json --timing-only").stdout)


@every_lesson
def test_the_solution_has_all_the_points(lesson):
    result = score(*edited(lesson.name))
    assert (result.points, result.mistake) == (100, None)


@every_lesson
def test_the_text_can_be_followed_and_the_starter_has_no_points(lesson):
    assert shell(f"python -m headrace.lessons start {lesson.name} .").exit_code == 0
    assert not {"starter", "solution", "rules"} & {path.stem for path in Path().iterdir()}
    text = Path("lesson.md").read_text(encoding="utf-8")
    assert f"at most {lesson.goal:,} " in text and f"headrace run {lesson.run}" in text
    assert f"{lesson.title}](../lessons/{lesson.name}/lesson.md)" in MANUAL
    results = {line: shell(line) for line in commands_in(text)}
    scored = results.pop(f"python -m headrace.lessons score {lesson.name.partition('-')[0]}")
    assert scored.exit_code == 1 and "The values are right" in scored.output and ": 0 of 100" in scored.output
    assert {line: result.output for line, result in results.items() if result.exit_code} == {}


def test_what_the_lesson_on_fusion_claims():
    lesson, _ = edited(2, "\nnest surprise:\n", "", "  usual:", "  local usual:")
    shutil.copy(lesson.starter, "unfused.hrir")
    single = report(lesson.run)["cycles"]
    assert single > report(lesson.run.replace("answer", "unfused"))["cycles"]
    assert report(lesson.run.replace("sensor=64", "sensor=128"))["cycles"] < lesson.goal
    edited(2)
    assert shell(f"headrace show {lesson.run}").output.count("= x[") == 2


def test_what_the_lesson_on_tiling_claims():
    shell("python -m headrace.lessons start 3 .")
    lesson = find_lesson("3")
    tiles = [(64, 16), (16, 64), (64, 192), (64, 256)]
    tall, wide, large, larger = (report(f"{lesson.run} --tile m={m} --tile n={n}") for m, n in tiles)
    assert tall["dram_bytes"] == wide["dram_bytes"] and tall["cycles"] > wide["cycles"]
    assert tall["kernels"][0]["row_hit_rate"] < wide["kernels"][0]["row_hit_rate"]
    assert larger["dram_bytes"] < large["dram_bytes"] and larger["cycles"] > large["cycles"]
    assert report(lesson.run)["cycles"] > lesson.goal


def test_the_lesson_on_sizing_quotes_its_prices():
    folder = find_lesson("7").folder
    text, rules = (folder / "lesson.md").read_text(encoding="utf-8"), (folder / "rules.py").read_text(encoding="utf-8")
    prices = {key: int(price) for key, price in re.findall(r"^\| `(.*)` .* (\d+) \|$", text, re.M)}
    assert f"PRICES = {json.dumps(prices)}\nBUDGET = {re.search('([0-9]+) coins', text)[1]}\n" in rules


@pytest.mark.parametrize(
    "edit",
    [
        (1, "Map(lambda d: exp(-d / 2), distance)", "exp(distance / -2)"),
        (4, "@pmu * 4", "@pmu * 2"),
    ],
)
def test_half_an_answer_has_some_points(edit):
    assert 0 < score(*edited(*edit)).points < 100


@pytest.mark.parametrize(
    ("edit", "mistake"),
    [
        ((1, "point = 24", "point = 1"), "the inputs and the results must stay"),
        ((1, "-> f32[point]", "-> bf16[point]"), "the inputs and the results must stay"),
        ((1, "MM(height, weight, over=centre)", "full(0.5, over=point)"), "the values are not those of problem.hr"),
        ((1, "over=dim", "over=dims"), "answer.hr:6:42: error"),
        ((2, "after fuse", "after simplify"), "must be IR after 'fuse'"),
        ((3, "n=192", "n=192\n--set=dram.channels=64"), "answer.flags:2:1: error: this lesson does not allow '--set'"),
        ((3, "n=192", "n"), "is not of the form"),
        ((3, "n=192", "n=192 other.hr"), "answer.flags:1:1: error"),
        ((4, "@pmu * 2", "@pmu * 4"), "do not fit"),
        ((4, "@bend * 1", "@bend * 8"), "must stay as they are"),
        ((5, "where(old == new, 1, exp(old - new))", "exp(old - new)"), "on the sample inputs"),
        ((5, "max(peak_a, peak_b)", "max(max(peak_a, peak_b), 0)"), "on the sample inputs"),
        ((6, 'apply("abs", x)', "x"), "the values are not those of problem.hr"),
        ((6, " if x is y", ""), "right on problem.hr, but not on this program"),
        ((6, "return rewrite(program, _cheaper)", "raise SystemExit(0)"), "the answer ended the process"),
        ((7, "channels = 3", "channels = 4"), "this chip costs 136"),
        ((7, "count = 40", "count = 40\nlanes = 64"), "may differ from plasticine's"),
        ((7, "plasticine", "sn40l"), "may differ from plasticine's"),
    ],
)
def test_what_earns_nothing(edit, mistake):
    result = score(*edited(*edit))
    assert (result.points, result.value) == (0, None) and mistake in result.mistake


def test_the_compiler_cannot_write_the_answer():
    edited(1)
    Path("fused.hr").write_text(shell("headrace show answer.hr --backend rdu --after fuse").stdout, encoding="utf-8")
    assert "must be in the language" in score(find_lesson("1"), "fused.hr").mistake


def test_the_students_copies_of_the_other_files_are_not_read():
    shell("python -m headrace.lessons start 4 .")
    Path("problem.hr").write_text("broken")
    Path("chip.toml").write_text("broken")
    assert score(*edited(4)).points == 100


def test_starting_again_keeps_the_students_work():
    shell("python -m headrace.lessons start patterns")
    Path("1-patterns/answer.hr").write_text("mine")
    Path("1-patterns/lesson.md").unlink()
    assert "kept" in shell("python -m headrace.lessons start 1").output
    assert Path("1-patterns/answer.hr").read_text() == "mine" and Path("1-patterns/lesson.md").exists()
    assert "cannot write" in shell("python -m headrace.lessons start 1 1-patterns/answer.hr").output


@pytest.mark.parametrize("lesson", bundled_lessons(), ids=lambda lesson: lesson.name)
@pytest.mark.parametrize("text", ["", "# to do\n"])
def test_an_empty_answer_has_no_points(lesson, text):
    Path(lesson.answer_name).write_text(text)
    result = score(lesson, lesson.answer_name)
    assert result.points == 0 and "is empty" in result.mistake


def test_a_gradebook_gets_a_line_whatever_the_answer_does():
    edited(6, "    return rewrite(", "    print('here')\n    return rewrite(")
    result = shell("python -m headrace.lessons score 6 --json")
    assert result.exit_code == 0 and json.loads(result.stdout.splitlines()[-1])["points"] == 100
    assert "no such file" in json.loads(shell("python -m headrace.lessons score 1 --json").stdout)["mistake"]
    assert shell("python -m headrace.lessons score 99 --json").exit_code == 2


@pytest.mark.parametrize(
    ("old", "new", "output"),
    [
        ("goal = 4", "goal = 3", "at most 3"),
        ("goal = 4", "", "needs the key 'goal'"),
        ("goal = 4", "gaol = 4", "unknown key 'gaol'"),
        ("goal = 4", "goal = 9", "below the baseline"),
        ("goal = 4", "goal =", "not valid TOML"),
        ("kernel_calls", "seconds", "cannot be scored"),
        ("answer.hr", "problem.hr", "nothing reads the answer"),
    ],
)
def test_a_teachers_own_lesson(old, new, output):
    settings = shutil.copytree(find_lesson("1").folder, Path("exam")) / "lesson.toml"
    settings.write_text(settings.read_text().replace(old, new))
    assert output in shell("python -m headrace.lessons score exam exam/solution.hr").output
