"""The shape of the graph that the front end hands on: nests, names, types, layouts and overrides."""

import subprocess
import sys

import numpy as np
import pytest
from headrace.ir.errors import Error
from headrace.ir.expr import Read
from headrace.ir.program import Loop
from programs_for_dsl import graph, module, values


@pytest.mark.parametrize(
    ("expression", "count"),
    [
        ("sin(x) ** 2 + cos(x) ** 2", 5),
        ("softmax(x, n)", 4),
        ("exp(x) + exp(x)", 3),
        ("x / sqrt(size(n))", 1),
        ("x * (s + 1)", 2),
        ("cast(x, f32) + 1", 2),
        ("Map(lambda a: sigmoid(a) * a + 1, x)", 1),
        ("x", 1),
        ("full(1, (m, n))", 1),
        ("rename(exp(rename(x, n, twin)), twin, n)", 2),
        ("Gather(x, s, m) + uniform(s, (m, n))", 1),
        ("Gather(x, index(n), n) + 1", 2),
    ],
)
def test_one_nest_for_each_pattern(expression, count):
    assert len(graph(f"def f(x: f32[m, n], s: i32) -> f32[n, m]: return {expression}").nests) == count


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("b * 2.5", "bf16"),
        ("b + h", "f32"),
        ("b + f", "f32"),
        ("i + h", "f16"),
        ("i * 0.5", "f32"),
        ("i / i", "f32"),
        ("floor(i)", "f32"),
        ("t + t", "i32"),
        ("-t", "i32"),
        ("t & t", "bool"),
        ("t & i", "i32"),
        ("max(t, t)", "bool"),
        ("where(t, b, -inf)", "bf16"),
        ("where(t, 1, 0)", "i32"),
        ("b * cast(2, f32)", "f32"),
        ("Reduce(add, h, n)", "f16"),
        ("MM(f, b, n)", "bf16"),
        ("MM(h, b, n)", "f32"),
        ("MM(i, h, n)", "f16"),
        ("MM(t, t, n)", "i32"),
    ],
)
def test_promotion(expression, expected):
    program = graph(
        f"def g(f: f32[n], b: bf16[n], h: f16[n], i: i32[n], t: bool[n]) -> f32: y = {expression}; return 0"
    )
    assert str(program.nests[0].writes[0].dtype) == expected


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("where(index(n) < index(k), x, 0)", "k n"),
        ("where(mask, x, 0)", "m k n"),
        ("index(n) < index(m)", "m n"),
        ("index(n) + x", "k n"),
        ("MM(x, mask, k)", "n m"),
        ("Gather(x, index(m), k)", "m n"),
    ],
)
def test_masks_and_positions_transpose_no_data(expression, expected):
    program = graph(f"def f(x: f32[k, n], mask: bool[m, n, k]) -> f32: y = {expression}; return 0")
    assert [axis.name for axis in program.nests[-2].writes[0].axes] == expected.split()


def test_names_and_places_come_from_the_source():
    program = graph("""
    def f(x: f32[n], out0: f32) -> f32[n]:
        scores = exp(x) * 2
        scores = scores + out0
        return softmax(scores, n)
    """)
    names = ["scores_unscaled", "scores", "scores_plus_out0", "peak", "e", "total", "softmax"]
    assert [nest.name for nest in program.nests] == names
    assert [(nest.span.source.name, nest.span.line) for nest in program.nests[2:4]] == [("test.hr", 4), ("test.hr", 5)]
    assert program.outputs[0].name == "out0_2"


def test_a_value_returned_twice_is_two_outputs_of_one_nest():
    (nest,) = graph("def f(x: f32[m, n]) -> (f32[m, n], bf16[n, m]): y = x + 1; return y, y").nests
    assert [tensor.name for tensor in nest.writes] == ["y", "out0", "out1"]


def test_a_slice_at_a_counter_needs_no_guard_and_a_constant_takes_a_narrow_type():
    program = graph("""
    def f(x: bf16[n, k]) -> f32[k]:
        total = 0.0
        for i in m:
            total += Gather(x, i, over=n)
        return total
    """)
    (loop,) = (step for step in program.body if isinstance(step, Loop))
    assert str(loop.carried[0].tensor.dtype) == "bf16"
    assert all(isinstance(arg, Read) for arg in loop.body[0].definitions[0].body.args)


OVERRIDDEN = """
axis half = width // 2
width = 2 * size(n)
cap = 3.0
def first(x: f32[n]) -> f32[n]: return x
def second(x: f32[twin]) -> f32: return cap ** -1
def helper(x): return x
"""


def test_the_entry():
    assert module(OVERRIDDEN).name == "second"
    chosen = module(OVERRIDDEN, "first")
    assert (chosen.name, chosen.parameters[0].axes, list(chosen.axis_spans)[-1]) == ("first", ("n",), "half")
    assert chosen.elaborate() is chosen.elaborate()


def test_overrides():
    program = graph(OVERRIDDEN, sizes={"n": np.int64(2)}, constants={"cap": 4}, types={"x": "f16", "out0": "bf16"})
    assert {axis.name: axis.size for axis in program.axes}.items() >= {"twin": 2, "half": 2, "flat": 6}.items()
    assert [str(tensor.dtype) for tensor in (*program.inputs, *program.outputs)] == ["f16", "bf16"]
    assert values(program, [0, 0]) == 0.25
    assert graph(OVERRIDDEN, constants={"width": 100}).axes[-1].size == 50


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"sizes": {"twn": 1}}, "did you mean 'twin'"),
        ({"sizes": {"cap": 1}}, "is a constant"),
        ({"sizes": {"n": -1}}, "from 0 to"),
        ({"sizes": {"n": 10**5000}}, "64 bits"),
        ({"sizes": {"n": 2.0}}, "must be an integer"),
        ({"sizes": {"n": 2**30}}, "the size of 'flat'"),
        ({"sizes": [1]}, "mapping"),
        ({"constants": {"cap": "3"}}, "must be a number"),
        ({"constants": {"width": 0.5}}, "is an integer"),
        ({"types": {"x": "float32"}}, "write f32"),
        ({"types": {"x": "e4m3"}}, "write f8e4m3"),
        ({"types": {"out1": "f32"}}, "did you mean 'out0'"),
        ({"types": {"out0": "i32"}}, "is a float"),
    ],
)
def test_bad_overrides(overrides, message):
    with pytest.raises(Error, match=message) as caught:
        module(OVERRIDDEN).elaborate(**overrides)
    assert caught.value.span


def test_an_error_that_depends_on_sizes_waits_for_them():
    parsed = module("def f(x: f32[n]) -> f32[k]: return rename(x, n, k)")
    parsed.elaborate(sizes={"k": 5})
    with pytest.raises(Error, match="'n' is 5 and 'k' is 7"):
        parsed.elaborate()


def test_the_front_end_does_not_import_jax():
    subprocess.run([sys.executable, "-c", "import sys, headrace.dsl; sys.exit('jax' in sys.modules)"], check=True)


@pytest.mark.parametrize(
    ("start", "term", "remarks"), [("0.0", "h", 1), ("0.0", "cast(h, f32)", 0), ("cast(0, bf16)", "h", 0)]
)
def test_a_constant_that_a_loop_narrows_has_a_remark(start, term, remarks):
    text = f"""
def f(h: bf16) -> f32:
    total = {start}
    for i in n:
        for j in n:
            total += {term}
    return total
"""
    found = graph(text).remarks
    assert [each.text.partition(" from")[0] for each in found] == ["'total' takes the type bf16"] * remarks
