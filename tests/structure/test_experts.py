"""Products whose matrices are gathered for each token."""

import headrace as hr
import numpy as np
import pytest
from headrace.backends.xla.targets import HOPPER
from headrace.ir.analysis.counts import program_cost
from support import assert_agrees, draw_inputs, graph, on_every_back_end, scheduled

pytestmark = pytest.mark.sampled


def program(body, result="f32[t, p, h]", sizes="t = 7, p = 2, e = 5, h = 3, m = 4"):
    return (
        f"axis {sizes}\ndef f(x: f32[t, m], w: f32[e, h, m], s: f32[e, h], ids: i32[t, p]) -> {result}:\n    {body}\n"
    )


PLAIN = program("return MM(x, Gather(w, ids, e), m)")
SPELLINGS = [
    PLAIN,
    program("return MM(Gather(w, ids, e) * Gather(s, ids, e), x, m)"),
    program("return sum(Gather(w, ids % 3, e) * x, m)"),
    program("g = Gather(w, ids, e)\n    return MM(tanh(MM(x, g, m)), g, (p, h))", "f32[t, m]"),
]
IDS = {
    "some out of range": np.arange(14).reshape(7, 2) * 5 % 8 - 1,
    "all to one expert": np.full((7, 2), 3),
}


@pytest.mark.parametrize("text", SPELLINGS)
@pytest.mark.parametrize(("ids", "length"), [("some out of range", 2), ("all to one expert", 3)])
def test_no_token_is_dropped(text, ids, length):
    arrays = [*draw_inputs(graph(text))[:3], np.int32(IDS[ids])]
    arrays[1][2 if ids == "all to one expert" else 5 :][:1] = np.nan  # an expert that nothing uses
    assert any(
        "are sorted by their matrices" in each.choice for each in scheduled(graph(text), tile={"t": length}).remarks
    )
    meaning, *others = on_every_back_end(text, arrays, tile={"t": length})
    for found in others:
        np.testing.assert_allclose(found, meaning, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("backend", ["xla", "rdu"])
@pytest.mark.parametrize("ids", IDS)
def test_the_gradient_of_the_matrices_is_summed_in_blocks_too(backend, ids):
    backward = hr.grad(hr.parse(PLAIN), wrt=("x", "w"))
    arrays = draw_inputs(source := backward.elaborate())
    arrays[3] = np.int32(IDS[ids])
    function = hr.jit(backward, backend=backend, tile={"t": 2})
    assert "scatter add" not in function.lower().ir()
    assert_agrees(function(*arrays), source, arrays)


def test_a_layer_of_experts_moves_little_more_than_its_weights():
    sizes = {"token": 4096, "model": 2048, "hidden": 768, "expert": 64}
    assert program_cost(scheduled(hr.load("moe_gather").elaborate(sizes), HOPPER)).dram_bytes < 4e9


def test_a_few_tokens_are_not_sorted():
    text = program("return MM(x, Gather(w, ids, e), m)", sizes="t = 1, p = 2, e = 64, h = 512, m = 512")
    assert len(scheduled(graph(text), HOPPER).kernels) == 1


def test_nor_is_a_lone_token_whose_matrix_takes_long_to_load():
    text = program("return MM(x, Gather(w, ids, e), m)", sizes="t = 1, p = 1, e = 8, h = 16384, m = 16384")
    assert not any("are sorted" in each.choice for each in scheduled(graph(text), HOPPER).decisions)


def test_a_masked_token_adds_nothing_to_a_matrix_whatever_it_holds():
    text = """axis t = 7, e = 5, h = 3, m = 4
def f(x: f32[t, m], y: f32[t, h], ids: i32[t]) -> f32[e, h, m]:
    return Scatter(add, full(0.0, (e, h, m)), ids % 5, where(index(t) != 2, y * x, 0), e)"""
    arrays = draw_inputs(graph(text))
    arrays[0][2] = arrays[1][2] = np.nan
    assert any("are sorted" in each.choice for each in scheduled(graph(text), tile={"t": 2}).remarks)
    meaning, *others = on_every_back_end(text, arrays, tile={"t": 2})
    for found in others:
        np.testing.assert_allclose(found, meaning, atol=1e-5, equal_nan=False)
