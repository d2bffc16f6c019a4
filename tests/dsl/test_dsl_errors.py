"""Mistakes get a place and a repair. In each case a `§` stands just before the text that the caret should mark."""

import pytest
from headrace.dsl import make_source, parse
from headrace.ir.errors import Error
from programs_for_dsl import AXES, module

ENTRY = "def f(x: f32[m, n], w: f32[n, k], i: i32[m]) -> f32[m, n]:\n"


def check(marked, message):
    before = (AXES + marked).partition("§")[0]
    with pytest.raises(Error) as caught:
        module(marked.replace("§", ""))
    error = caught.value
    assert message in f"{error.message} / {error.repair}"
    place = ("test.hr", before.count("\n") + 1, len(before) - before.rfind("\n"))
    assert (error.span.source.name, error.span.line, error.span.column) == place


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("x §@ w", "MM(x, y, over=axis)"),
        ("Scan(add, x, (§m, n))", "one axis"),
        ("Scan(§argmax, x, n)", "index(axis)"),
        ("Scan(§lambda a, b: a + b, x, n)", "init="),
        ("Scan(add, x, n, reverse=§1)", "True or False"),
        ("TopK(x, n, §2)", "axis top = 2"),
        ("TopK(x, n, §m)", "already has the axis"),
        ("x§[0]", "Gather"),
        ("x§[:, None]", "by axis name"),
        ("x§.T", "by axis name"),
        ("x§.sum(axis=1)", "sum(x, over=axis)"),
        ("x§.max()", "Reduce(max"),
        ("x§.shape[0]", "size(axis)"),
        ("x§.reshape(5, 3)", "split"),
        ("x§.astype(f16)", "cast"),
        ("np§.exp(x)", "exp(x)"),
        ("x > 0 §and x < 1", "(a) & (b)"),
        ("x > 0 §&& x < 1", "(a) & (b)"),
        ("§not x", "~(a)"),
        ("x §if x > 0 else 0", "where"),
        ("0 < x §< 1", "(a < b) & (b < c)"),
        ("x > 0 & x §< 1", "brackets"),
        ("x §^ 2", "a power is written **"),
        ("§[1, 2]", "no lists"),
        ("sum(a §for a in x)", "Map"),
        ("max(§*x)", "unpacking"),
        ("sum(x, §axis=1)", "over="),
        ("sum(x, n, §keepdims=True)", "leave it out"),
        ("sum(x, §-1)", "by name, not by number"),
        ("§sum(x)", "write over=m or over=n"),
        ("sum(x, over=§'n')", "without quotes"),
        ("§max(x)", "Reduce(max"),
        ("max(x, §n)", "Reduce(max"),
        ("max(x, §over=n)", "Reduce(max"),
        ("§argmax(x, over=n)", "Reduce(argmax"),
        ("§zeros(n)", "full(0.0"),
        ("§len(x)", "size(axis)"),
        ("§f32(x)", "cast"),
        ("x / §n", "size(n)"),
        ("2§x", "operator"),
        ("x §\u2212 1", "write -"),
        ("x§\u200b", "zero width space"),
        ("exp§(x", "never closed"),
        ("x§)", "closes nothing"),
        ("x +§", "a value is missing"),
        ("§sofmax(x, n)", "did you mean 'softmax'"),
        ("§reduce(add, x, n)", "did you mean 'Reduce'"),
        ("softmax(x, over=§twim)", "unknown axis 'twim' / did you mean 'twin'"),
        ("§softmax(x, over=k)", "in 'softmax': the operand has no axis 'k'"),
        ("§mean(exp, n)", "in 'mean': expected a tensor"),
        ("MM(x, w, over=§m)", "second operand has no axis 'm'"),
        ("Reduce(add, x, (§n, n))", "twice"),
        ("Reduce(§sum, x, n)", "Reduce(add"),
        ("Reduce(add, x, n, init=§1)", "identity"),
        ("Reduce(§lambda a, b: a + b, x, n)", "init="),
        ("Reduce(§lambda a, b: a + b * w, x, n, 0)", "only its two arguments"),
        ("Reduce(§lambda a, b: 0, (x, x), n, (0, 0))", "a tuple of 2"),
        ("Reduce(argmax, x, (§m, n))", "one axis"),
        ("Map(§x, exp)", "function comes first"),
        ("Map(add, x, §x)", "Zip"),
        ("Map(§lambda a, b: a, x)", "needs an argument for 'b'"),
        ("Map(lambda a: §sum(a, n), x)", "whole tensors"),
        ("where(§x, x, 0)", "x != 0"),
        ("Gather(x, §0.5, n)", "cast"),
        ("Gather(x, §i, (m, n))", "one position for each axis"),
        ("rename(x, n, §m)", "already has"),
        ("cast(x, §1)", "the types are"),
        ("Scatter(§exp, x, i, 1, n)", "add, mul, max, min, replace"),
        ("Scatter(§x, i, 1, 1, n)", "cannot combine by a tensor"),
        ("Scatter(add, x, i, 1, §k)", "the base has no axis 'k'"),
        ("Scatter(add, x, §1.0, 1, n)", "a position is an i32"),
        ("Scatter(add, x, (§i, i), 1, n)", "has 2 for 1"),
        ("Scatter(add, x, §i, 1, m)", "the position has the axis 'm'"),
        ("Scatter(add, x, i, §x, n)", "rename(..., n, n2)"),
        ("Map(lambda a: §Scatter(add, x, i, 1, n), x)", "works on whole tensors"),
        ("§replace(x, x)", "an operation of Scatter"),
        ("i §< 2 ** 31", "does not fit in i32"),
        ("§w", "full(sum(..., over=k), over=m)"),
        ("§0", "full("),
        ("§x, x", "declares 1 result"),
        ("§f(x, w, i)", "calls itself"),
    ],
)
def test_in_an_expression(expression, message):
    check(f"{ENTRY}    return {expression}\n", message)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("if x §> 0: x = 1", "where"),
        ("if sum(i, m): y = x\n x = §y", "no value on some way through the 'if' on line"),
        ("if sum(i, m): mean = x\n x = §mean", "give it one before the 'if'"),
        ("if sum(i, m): x = w\n x = §x", "a tensor f32[n, k] or a tensor f32[m, n]"),
        ("if sum(i, m): g = exp\n else: g = log\n x = §g(x)", "use it inside each arm"),
        ("if 1: pass\n else §if 0: pass", "write elif"),
        ("for j in m:\n     if j: §return x", "cannot hold a 'return'"),
        ("def g(a):\n     if §a: a = 1\n     return a\n x = Map(g, x)", "only a constant"),
        ("def g(a):\n     §if a: return a\n x = g(sum(i, m))", "returns nothing"),
        ("def g(a):\n     if a: return x\n     return §w\n x = g(sum(i, m))", "the same axes"),
        ("§from layers import rope", "top level"),
        ("x§[0] = 1", "Scatter(replace"),
        ("§print(x)", "return the value"),
        ("x §+ 1 = 2", "only a name"),
        ("y§: f32 = 1", "cast"),
        ("§a, b = x", "cannot unpack"),
        ("axis §j = 3", "top level"),
        ("sum = x; x = §sum(x, n)", "hides the function"),
        ("n = x; x = Reduce(add, x, over=§n)", "'n' at test.hr:3:2 hides the axis declared at test.hr:1:13"),
        ("k = 2; x = mean(w, over=(n, §k))", "hides the axis"),
        ("for j in §range(3): pass", "axis step"),
        ("for j in §3: pass", "axis step"),
        ("for j in n§\n  pass", "':'"),
        ("for j in n: §return x", "cannot hold a 'return'"),
        ("for j in n: §break", "while"),
        ("for j in n: y = x\n x = §y", "ended with it"),
        ("for j in n: §x = sum(x, n)", "keeps its axes"),
        ("for j in n: §i = i / 2", "keeps its type"),
        ("g = exp\n for j in n: §g = sin", "holds tensors or numbers"),
        ("while x §> 0: x = x - 1", "tests a scalar"),
        ("while §True: x = x - 1", "never end"),
        ("y = x\n   §z = y", "unexpected indentation"),
        ("y = x\n\t§z = y", "tabs and spaces"),
        ("for j in n:\n §x = 1", "indented block"),
        ('§"""unfinished', "never closed"),
    ],
)
def test_in_a_body(body, message):
    check(f"{ENTRY} {body}\n return x\n", message)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("§import numpy as np", "remove this line"),
        ("from §numpy import exp", "remove this line"),
        ("from jax§.numpy import exp", "remove this line"),
        ("from §.layers import rope", "no folder"),
        ("from layers§.hr import rope", "suffix"),
        ("from §atention import dim", "did you mean 'attention'"),
        ("from attention import §*", "name each"),
        ("§@jit\ndef f(): pass", "decorators"),
        ("axis j§\n", "axis rows = 4"),
        ("axis §n = 2", "already an axis"),
        ("§n = 2", "already an axis"),
        ("§for i in n: pass", "top level"),
        ("def §f(x): return x", "no entry"),
        ("def f(§x) -> f32: return x", "needs a type"),
        ("def f(x: §float) -> f32: return x", "write f32"),
        ("def f(x: f32[§4]) -> f32: return x", "only the names of axes"),
        ("def f(x: f32[§twim]) -> f32: return x", "did you mean 'twin'"),
        ("def f(x: f32[n, §n]) -> f32: return x", "second axis"),
        ("def f(x: §float8_e5m2) -> f32: return x", "write f8e5m2"),
        ("def f(x: f32, §x: f32) -> f32: return x", "twice"),
        ("def f(x: f32) -> §tuple[f32, f32]: return x, x", "in brackets"),
        ("def §f(x: f32) -> f32: y = x", "returns nothing"),
        ("def f(x: f32) -> (f32, i32): return x, §x", "cast(..., i32)"),
        ("def f(x: f32, y: f32 = §x) -> f32: return x", "cannot use a parameter"),
        ("def f(x: f32[m] = §index(n)) -> f32: return 0", "which its type lacks"),
        ("def f(x: i32 = §0.5) -> f32: return x", "is a float"),
        ("def softmax(x: f32[n]) -> f32[n]: return §softmax(x, n)", "give yours another name"),
    ],
)
def test_in_a_file(text, message):
    check(text, message)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("axis j = n §/ 2", "divide with //"),
        ("axis j = §-1", "from 0 to"),
        ("axis j = 2 §** 31", "from 0 to"),
        ("axis j = §later, later = 2", "declared later"),
        ("a = b\nb = §a", "in terms of itself"),
        ("§mask = index(n) < 2", "not tensors"),
    ],
)
def test_at_the_top_level(line, message):
    check(f"{line}\ndef f() -> f32: return 0", message)


def test_the_whole_message():
    with pytest.raises(Error) as caught:
        parse(make_source("a.hr", "axis dim = 4\ndef f(q: f32[dim]) -> f32:\n    return MM(q, q, over=dims)"))
    assert str(caught.value).splitlines() == [
        "a.hr:3:26: error: unknown axis 'dims'",
        "  3 |     return MM(q, q, over=dims)",
        "    |                          ^^^^ did you mean 'dim'?",
    ]


def test_an_unknown_entry_and_an_empty_file():
    with pytest.raises(Error, match="did you mean 'first'"):
        module("def first() -> f32: return 0", "frist")
    with pytest.raises(Error, match="no entry"):
        parse(make_source("empty.hr", ""))
