"""Scatters that update their base in place, and those that must not."""

import headrace as hr
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from headrace.backends.xla.targets import CPU
from headrace.ir.options import Options
from headrace.passes import run_passes
from headrace.passes.simplify.dead_code import live_steps
from support import assert_agrees, check, draw_inputs, graph

pytestmark = pytest.mark.sampled

BASE_BYTES = 4 * 64 * 8


def program(body, results="f32[n, d]"):
    head = f"axis n = 64, d = 8, step = 3\ndef f(a: f32[n, d], u: f32[d], at: i32 = 5) -> {results}:"
    return "\n    ".join([head, *body.split("; ")]) + "\n"


PUT = "Scatter(replace, a, at, u, over=n)"
IN_A_LOOP = "for i in step:;     a = Scatter(add, a, i, u * sum(Gather(a, at - i, n), d), over=n); return a"
IN_PLACE = {
    "a slice": f"return {PUT}",
    "twice": f"a = {PUT}; return Scatter(max, a, at + 1, exp(u), over=n)",
    "from its old value": "return Scatter(replace, a, at, 2 * Gather(a, at - 1, n), over=n)",
    "read before, used after": "old = 2 * Gather(a, at, n); a = " + PUT + "; return Scatter(add, a, 0, old, over=n)",
    "a slice used after": "old = Gather(a, at, n); a = " + PUT + "; return Scatter(add, a, 0, old, over=n)",
    "a swap": "b = Scatter(replace, a, 0, Gather(a, at, n), n); return Scatter(replace, b, at, Gather(a, 0, n), n)",
    "at many positions": "return Scatter(add, a, index(step) // 2, u, over=n)",
    "out of range": "return Scatter(replace, a, at - 9, u, over=n)",
    "in a for": IN_A_LOOP,
    "in a while": "while at > 2:;     a = " + PUT + ";     at -= 1; return a",
    "in two loops": "for j in step:;     for i in step:;         a = Scatter(add, a, i + j, u, over=n); return a",
}
COPIED = {
    "read again": f"return {PUT} + a",
    "read by the next trip": "b = a; for i in step:;     b = b + Scatter(add, a, i, u, over=n); return b",
    "carried twice": "b = a; for i in step:;     a = Scatter(add, a, i, u, over=n);     b = b + a; return b",
    "handed on": "b = 2 * a; for i in step:;     a, b = Scatter(add, a, i, u, over=n), a; return a - b",
    "never run": "b = a; while at < 0:;     b = b + 1; return Scatter(add, b, at, u, over=n) - a",
}


@pytest.mark.parametrize("case", [*IN_PLACE, *COPIED])
def test_every_back_end_gives_the_meaning(case):
    text = program((IN_PLACE | COPIED)[case])
    check(text, donate=("a",))
    arrays = draw_inputs(graph(text))
    for donate in (("a",), ()):
        report = hr.jit(hr.parse(text), "rdu", donate=donate).profile(*arrays)
        assert_agrees(report.outputs, graph(text), draw_inputs(graph(text)))
        assert (report.dram_bytes < BASE_BYTES) == bool(donate and case in IN_PLACE)
    np.testing.assert_array_equal(arrays[0], draw_inputs(graph(text))[0])


def test_an_input_that_is_kept_is_copied_once_for_a_whole_loop():
    lowered = hr.jit(hr.parse(program(IN_A_LOOP))).lower()
    assert 2 * BASE_BYTES < lowered.dram_bytes < 3 * BASE_BYTES
    assert any("the input 'a' was not donated" in remark for remark in lowered.remarks)


def test_xla_takes_a_donated_array_but_not_for_a_profile():
    function, a = hr.jit(hr.parse(program(f"return {PUT}")), donate="a"), jnp.zeros((64, 8))
    function.profile(a, np.ones(8))
    assert not a.is_deleted()
    assert function(a, np.ones(8)).sum() == 8
    assert a.is_deleted()
    assert jax.vmap(function)(jnp.zeros((2, 64, 8)), jnp.ones((2, 8))).sum() == 16


def test_an_array_that_is_gone_is_named():
    loaded, a, row = hr.parse(program(f"return {PUT}")), jnp.zeros((64, 8)), jnp.ones(8)
    function = hr.jit(loaded, donate="a")
    function(a, row)
    for use in (function, function.profile, hr.jit(loaded), hr.jit(loaded, "numpy"), hr.jit(loaded, "rdu")):
        with pytest.raises(hr.Error, match="the array for 'a' is gone"):
            use(a, row)


@pytest.mark.parametrize("backend", ["xla", "rdu"])
def test_one_array_can_be_given_for_two_parameters(backend):
    text = """axis n = 3
def f(a: f32[n], b: f32[n]) -> (f32[n], f32[n]):
    return Scatter(add, a, 0, 1.0, over=n), Scatter(add, b, 1, 1.0, over=n)
"""
    zeros = jnp.zeros(3)
    results = hr.jit(hr.parse(text), backend, donate=("a", "b"))(zeros, zeros)
    assert [each.tolist() for each in results] == [[1, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize(
    ("donate", "message"), [(("aa",), "no parameter 'aa' to donate"), ((0,), "must be names of parameters")]
)
def test_what_cannot_be_donated(donate, message):
    with pytest.raises(hr.Error, match=message):
        hr.jit(hr.parse(program(f"return {PUT}")), donate=donate)


@pytest.mark.parametrize("after", ["overwrite", "storage"])
def test_saved_ir_cannot_overwrite_what_was_not_donated(after):
    saved = hr.jit(hr.parse(program(IN_A_LOOP)), donate="a").lower().ir(after=after)
    assert hr.jit(hr.parse(saved)).lower().ir(after=after) == saved
    with pytest.raises(hr.Error, match="cannot be updated in place: the input 'a' was not donated"):
        hr.parse(saved.replace("donate a\n", ""))


@pytest.mark.parametrize(
    ("dtype", "op", "at", "is_copied"),
    [
        ("bf16", "add", "index(step)", True),
        ("f8e4m3", "add", "at", True),
        ("bf16", "add", "at", False),
        ("bf16", "max", "index(step)", False),
    ],
)
def test_a_base_that_must_be_widened_has_a_remark(dtype, op, at, is_copied):
    loaded = hr.parse(program(f"return Scatter({op}, a, {at}, u, over=n)"))
    lowered = hr.jit(loaded, "rdu", types={"a": dtype, "out0": dtype}, donate="a").lower()
    assert any(f"and its base is {dtype}" in remark for remark in lowered.remarks) == is_copied
    assert (lowered.dram_bytes >= BASE_BYTES) == is_copied


def test_what_only_a_scatter_reads_is_not_dead():
    text = """axis b = 7, c = 3
def f(x: f32[b, c]) -> f32[b, c]:
    return Scatter(replace, x, 1, mean(tanh(x), c), c)"""
    fused = run_passes(graph(text), CPU, Options())["fuse"]
    assert any(nest.scatter and nest.definitions[1:] for nest in fused.nests)
    nest, _ = live_steps(fused.body, set(fused.outputs))
    assert set(nest.reads) == set(fused.inputs)
