"""Files as people save them, and programs at the limits."""

import re
from pathlib import Path

import pytest
from headrace.dsl import limits, make_source, parse, read_source
from headrace.ir.errors import Error
from headrace.ir.text.printer import format_program
from headrace.ir.verify import verify
from programs_for_dsl import graph, module

ROOT = Path(__file__).parents[2]
MANUAL = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/language.md").read_text(encoding="utf-8"), re.S | re.M)

CLEAN = '''"""Température."""
axis côté = 4,  # a comment

def f(x: f32[côté,],
  axis: f32) -> f32[côté]:
    \'\'\'A docstring
on two lines.\'\'\'
    for i in côté:
      # out of line
        axis += 1_0.5e-1
    return x * \\
  axis
'''


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("    ", "\t").encode(),
        CLEAN.replace(" ", "\u00a0").encode(),
        CLEAN.replace("é", "e\u0301", 2).encode(),
        CLEAN.replace("\n", "  \n").encode(),
        ("  " + CLEAN.replace("\n", "\n  ")).encode(),
        CLEAN.rstrip().encode(),
    ],
    ids=range(11),
)
def test_how_a_file_is_saved_changes_nothing(saved, tmp_path):
    (tmp_path / "é.hr").write_bytes(saved)
    expected = format_program(parse(make_source("a.hr", CLEAN)).elaborate())
    assert format_program(parse(read_source(tmp_path / "é.hr")).elaborate()) == expected


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (CLEAN.encode("latin-1"), "a.hr:1:8: error: the file is not valid UTF-8"),
        (CLEAN.encode("utf-16")[:-1], "not valid UTF-16"),
        ("axis n = 1".encode("utf-16-le"), "UTF-16 with no byte-order mark"),
        (b"#" * (2**20 + 1), "1 MB"),
    ],
    ids=range(4),
)
def test_files_that_cannot_be_read(saved, message, tmp_path):
    (tmp_path / "a.hr").write_bytes(saved)
    with pytest.raises(Error, match=message):
        read_source(tmp_path / "a.hr")


def test_paths_that_are_no_file(tmp_path):
    (tmp_path / "attention.hr").touch()
    for path, message in [(tmp_path, "directory"), (tmp_path / "atention.hr", "did you mean"), ("a\0", "file name")]:
        with pytest.raises(Error, match=message):
            read_source(path)


def returning(expression):
    return f"def f(x: f32[n]) -> f32[n]: return {expression}\n"


def chain(depth, link):
    links = (f"def g{level + 1}(x): return {link.replace('g', f'g{level}')}\n" for level in range(depth))
    return "def g0(x): return x + 1\n" + "".join(links) + returning(f"g{depth}(x)")


def test_long_programs_need_no_deep_stack():
    assert len(graph(returning("+".join("x" * 5000))).nests) == 4999
    assert len(graph(chain(1500, "g(x)")).nests) == 1
    assert len(graph(returning("exp(" * 100 + "x" + ")" * 100)).nests) == 100


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (returning("(" * 101 + "x" + ")" * 101), "nesting over 100"),
        (returning("-" * 101 + "x"), "nesting over 100"),
        (returning("x" + " ** x" * 101), "nesting over 100"),
        ("def f() -> f32:\n" + "".join(" " * depth + "for i in n:\n" for depth in range(1, 120)), "nesting over 100"),
        (returning("x + 10 ** 10 ** 10"), "64 bits"),
        (returning("x + 2 ** 64"), "64 bits"),
        (returning("x + " + "9" * 5000), "64 bits"),
        (chain(40, "g(g(x))"), "100,000 calls"),
        ("#" * 2**20, "1 MB"),
    ],
    ids=range(9),
)
def test_limits(text, message):
    with pytest.raises(Error, match=message) as caught:
        module(text)
    assert caught.value.span


TWICE = "def twice(h): return lambda a: h(h(a))\n"


@pytest.mark.parametrize(
    ("limit", "text", "message"),
    [
        ("MAX_PATTERNS", chain(7, "g(g(x)) * x"), "patterns"),
        ("MAX_CALLS", TWICE + returning(8 * "twice(" + "exp" + 8 * ")" + "(x)"), "200 calls"),
        ("MAX_STEPS", returning("x + " + "*".join("1" * 200)), "too large"),
    ],
    ids=range(3),
)
def test_limits_that_are_counted_while_inlining(limit, text, message, monkeypatch):
    monkeypatch.setattr(limits, limit, 200)
    with pytest.raises(Error, match=message):
        module(text)


@pytest.mark.parametrize(
    ("definition", "call"),
    [
        ("def g(h): return h(h)", "g(g)"),
        ("def g(h, x): return g(lambda a: h(a), x)", "g(exp, x)"),
        ("def g(h): return h(lambda k: h(k))", "g(g)"),
        ("def g(h): return (lambda s: s(s))(lambda s: h(lambda a: s(s)(a)))", "g(lambda r: lambda a: r(a + 1))(x)"),
    ],
)
def test_a_runaway_recursion_is_refused_long_before_the_calls_run_out(definition, call, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CALLS", 1000)
    with pytest.raises(Error, match="calls itself") as caught:
        module(f"{definition}\n{returning(call)}")
    assert caught.value.span


def test_a_function_may_be_entered_again_up_to_the_limit():
    def wrapped(depth):
        steps = "".join(f"    h{level + 1} = wrap(h{level})\n" for level in range(depth))
        entry = f"def f(x: f32[n]) -> f32[n]:\n    h0 = exp\n{steps}    return h{depth}(h{depth}(x))\n"
        return "def wrap(h): return lambda a: h(a)\n" + entry

    module(wrapped(limits.MAX_NESTING))
    with pytest.raises(Error, match="over 100 levels deep"):
        module(wrapped(limits.MAX_NESTING + 1))


@pytest.mark.parametrize("text", MANUAL, ids=range(len(MANUAL)))
def test_the_manual(text):
    verify(parse(make_source("manual.hr", text)).elaborate())
