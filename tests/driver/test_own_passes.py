"""A user's own passes, from Python and from the command line."""

import dataclasses
from pathlib import Path

import headrace as hr
import pytest
from headrace.driver.cli import main
from headrace.plugin import Apply, Const, apply, rewrite

HALF = "axis n = 4\ndef f(x: f32[n]) -> f32[n]:\n    return exp(x) / 2\n"
PLUGIN = """from headrace.plugin import Apply, Const, apply, rewrite

def by_half(node, factor):
    if isinstance(node, Apply) and node.op == "div":
        return apply("mul", node.args[0], Const(factor))

def right(program, target, options):
    return rewrite(program, lambda node: by_half(node, 0.5))

def wrong(program, target, options):
    return rewrite(program, lambda node: by_half(node, 0.4))

def crashing(program, target, options):
    return program.bdy
"""


def multiply(program, target, options):
    def rule(node):
        match node:
            case Apply("div", (x, Const(divisor))):
                return apply("mul", x, Const(1 / divisor))

    return rewrite(program, rule)


def lowered(*passes):
    return hr.jit(hr.parse(HALF), passes=passes).lower()


@pytest.fixture
def headrace(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("half.hr").write_text(HALF)
    Path("mine.py").write_text(PLUGIN)

    def run(line, status=0):
        monkeypatch.setattr("sys.argv", ["headrace", *line.split()])
        with pytest.raises(SystemExit) as stopped:
            main()
        assert (stopped.value.code or 0) == status
        return "".join(capsys.readouterr())

    return run


def test_a_pass_of_your_own_follows_simplify():
    assert "* 0.5" not in lowered(multiply).ir(after="simplify")
    saved = lowered(multiply).ir(after="multiply")
    assert "* 0.5" in hr.jit(hr.parse(saved)).lower().ir()
    assert "* 0.5" in hr.jit(hr.parse(lowered().ir(after="fuse")), passes=[multiply]).lower().ir()


def test_the_passes_that_are_left_out_do_not_run():
    assert lowered("simplify", multiply, "tile").kernel_calls == 2
    assert lowered("fuse", "tile").kernel_calls == 1


def test_the_diff_shows_what_each_pass_changed():
    diff = lowered(multiply).diff()
    assert "# overwrite changed nothing" in diff
    assert lowered(multiply).diff(after="multiply").strip() in diff
    assert [line[0] for line in lowered(multiply).diff("multiply").splitlines() if "2.0" in line or "0.5" in line] == [
        "-",
        "+",
    ]


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        (
            [lambda program, *_: dataclasses.replace(program, body=program.body[1:])],
            "'lambda' broke the IR: 'exp_x' is not",
        ),
        ([lambda program, *_: dataclasses.replace(program, body=(3,))], "'lambda' broke the IR"),
        ([lambda program, *_: None], "returned NoneType"),
        ([lambda program: program], "a pass takes \\(program, target, options\\)"),
        (["tile", "fuse"], "in their order"),
        (["fuse"], "must include 'tile'"),
        (["fusse"], "did you mean 'fuse'"),
        ([3], "must be a list of functions"),
    ],
)
def test_mistakes(passes, message):
    with pytest.raises(hr.Error, match=message):
        lowered(*passes)


def test_check_names_the_first_pass_after_which_the_values_are_wrong(headrace):
    headrace("run half.hr --check --plugin mine.py --passes right,fuse,tile")
    text = headrace("run half.hr --check --plugin mine.py --passes simplify,fuse,wrong,right,tile", status=1)
    assert "the values are first wrong after the pass 'wrong'" in text


def test_a_plug_in_that_fails_is_shown_at_its_line(headrace):
    assert "mine.py:14:12: error: the pass 'crashing' failed" in headrace("show half.hr --plugin mine.py", status=1)
    assert "+++ after right" in headrace("show half.hr --plugin mine.py --passes right,tile --diff")
    assert "no such file" in headrace("show half.hr --plugin yours.py", status=1)
    Path("mine.py").write_text("def f(:\n")
    assert "mine.py:1:7: error: the plug-in is not valid Python" in headrace("show half.hr --plugin mine.py", status=1)
