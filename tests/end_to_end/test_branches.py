"""`if`, against Python running the same text."""

import textwrap

import headrace as hr
import jax
import numpy as np
import pytest
from judge import judged
from support import on_every_back_end

X, Y = np.random.default_rng(0).standard_normal((2, 8)).astype(np.float32)
BODIES = {
    "a chain": "if c == 0: z = x * y\nelif c == 1: z = y\nelif c == 2: z = 0.5\nelse: z = tanh(x)\nreturn z + x",
    "early returns": "if c:\n    if c > 1: return x\n    x = x * 2\nreturn x * y",
    "tuples": "pair = x, 1\nif c: pair = y * x, 2.5\nif c > 1: x, y = y, x\na, b = pair\nreturn a * b + x",
    "in a loop": "total = 0.0\nfor i in m:\n    if i < c: total += x * y\n    else: y = tanh(y)\nreturn total + y",
    "around a loop": "if c:\n    for i in m: x = tanh(x * y)\nelse: y = x * y\nreturn x + y",
    "scatters": "old = x\nif c > 1: x = Scatter(add, x, c, 1, n)\nelif c: x = Scatter(add, x, 0, 2, n)\nreturn x * old",
}


def program(body, size=8):
    head = f"axis n = {size}, m = 3\ndef f(x: f32[n], y: f32[n], c: i32) -> f32[n]:\n"
    return head + textwrap.indent(body, "    ")


def in_python(body, c):
    names = {"tanh": np.tanh, "m": range(3), "add": None, "n": None}
    names["Scatter"] = lambda op, base, at, update, over: base + update * (np.arange(8) == at)
    exec("def f(x, y, c):\n" + textwrap.indent(body, "    "), names)
    return names["f"](X, Y, c)


@pytest.mark.parametrize("name", BODIES)
@pytest.mark.parametrize("backend", ["numpy", "xla", "rdu"])
def test_each_arm_gives_what_python_does(name, backend):
    function = hr.jit(hr.parse(program(BODIES[name])), backend=backend)
    for c in range(4):
        np.testing.assert_allclose(function(X, Y, c), in_python(BODIES[name], c), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("options", [{"fuse": False}, {"shard": {"n": 2}}, {"donate": ("x", "y")}], ids=str)
@pytest.mark.parametrize("name", ["in a loop", "scatters"])
def test_options_change_no_value(name, options):
    function = hr.jit(hr.parse(program(BODIES[name])), backend="rdu", **options)
    for c in range(3):
        np.testing.assert_allclose(function(X.copy(), Y.copy(), c), in_python(BODIES[name], c), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", BODIES)
def test_gradients(name):
    for c in range(3):
        assert judged(hr.parse(program(BODIES[name])), [X, Y, np.int32(c), Y]) == 2


def test_a_nan_in_the_other_arm_reaches_no_gradient():
    function = hr.jit(hr.parse(program("if c: return sqrt(-x * x - 1)\nreturn x * y")))
    gradients = jax.vmap(jax.grad(lambda x, c: function(x, Y, c).sum()), (None, 0))(X, np.int32([0, 1]))
    np.testing.assert_allclose(gradients[0], Y, rtol=1e-6)
    assert np.isnan(gradients[1]).all()


def test_a_constant_condition_is_folded_even_for_one_element():
    body = "def g(a):\n    if size(n) > 8: return missing\n    elif size(m): a += 1\n    return a\nreturn Map(g, x)"
    assert hr.jit(hr.parse(program(body)), fuse=False).lower().kernel_calls == 1
    for found in on_every_back_end(program(body), [X, Y, np.int32(0)]):
        np.testing.assert_allclose(found, X + 1)


def test_only_the_arm_taken_runs_and_reports_call_it_an_if():
    function = hr.jit(hr.parse(program("if c: x = softmax(x, n)\nreturn x", 2**14)), backend="rdu")
    skipped, taken = (function.profile(c=c) for c in (0, 1))
    assert skipped.cycles < taken.cycles / 2 and skipped.flops < taken.flops / 100
    assert "if condition" in str(taken) and "while" not in str(taken)


@pytest.mark.parametrize(
    "body",
    [
        "if c: return Scatter(add, x, c, 1, n)\nreturn x",
        "if c > 1: x = Scatter(add, x, c, 1, n)\nelif c: x = Scatter(replace, x, 0, 2, n)\nreturn x",
        "for i in m:\n    if i < c: x = Scatter(add, x, i, 1, n)\n    else: x = Scatter(max, x, i, 2, n)\nreturn x",
    ],
)
def test_an_arm_updates_a_donated_array_in_place(body):
    function = hr.jit(hr.parse(program(body, 2**14)), backend="rdu", donate=("x",))
    assert function.profile(c=1).dram_bytes < 100


def test_an_array_that_is_not_donated_is_copied_only_if_the_arm_is_taken():
    function = hr.jit(hr.parse(program("if c: x = Scatter(add, x, c, 1, n)\nreturn x", 2**14)), backend="rdu")
    assert function.profile(c=0).dram_bytes < 100 < function.profile(c=1).dram_bytes


@pytest.mark.parametrize("after", ["parse", "fuse", "tile", "storage"])
def test_the_ir_reads_back(after):
    text = hr.jit(hr.parse(program(BODIES["a chain"])), backend="rdu").lower().ir(after)
    found = hr.jit(hr.parse(text), backend="rdu")(X, Y, 3)
    np.testing.assert_allclose(found, in_python(BODIES["a chain"], 3), rtol=1e-5)
