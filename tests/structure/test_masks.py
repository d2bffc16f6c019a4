"""Masks that come from data skip tiles, and change no result."""

import headrace as hr
import numpy as np
import pytest
from generated import run_generated, runs
from headrace.backends.xla.targets import HOPPER
from support import assert_agrees, draw_inputs, graph, on_every_back_end, scheduled

pytestmark = pytest.mark.sampled

MASKS = {
    "documents": "(doc == rename(doc, s, t)) & (index(t) <= index(s))",
    "other documents": "doc != rename(doc, s, t)",
    "offsets": "(index(t) >= Reduce(max, where(cu <= index(s), cu, 0), e)) & (index(t) <= index(s))",
    "blocks": "Gather(table, (index(s) // (size(s) // 3), index(t) // (size(s) // 3)), (e, g)) > 0",
    "keys": "rename(doc, s, t) > 0",
    "a window or a document": "(abs(index(s) - index(t)) < 2) | (doc == rename(doc, s, t))",
    "positions from data": "doc - rename(doc, s, t) < 2",
}


def program(mask, sizes="s = 13, d = 2", dtype="f32", softmax="masked_softmax(MM(q, k, d) / 4, keep, t)"):
    return f"""axis b = 2, {sizes}, t = s, e = 4, g = 4
def f(q: {dtype}[b, s, d], k: {dtype}[b, t, d], v: {dtype}[b, t, d],
      doc: i32[b, s], cu: i32[e], table: i32[e, g]) -> {dtype}[b, s, d]:
    keep = {mask}
    return MM({softmax}, v, t)
"""


def inputs(source):
    """Ids in no order and at the ends of i32, a document that comes back, and one that is empty."""
    arrays = draw_inputs(source)
    size = arrays[3].shape[1]
    arrays[3] = np.int32([[7, -(2**31), 3, 7], [2**31 - 1, 0, 0, 1]])[:, np.arange(size) * 4 // size]
    arrays[4], arrays[5] = np.int32([0, size // 3, size // 3, size - 3]), np.eye(5, 4, dtype=np.int32)[[1, 4, 3, 0]]
    return arrays


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(
    "tiles",
    [(3, 2), pytest.param((1, 4), marks=pytest.mark.thorough), pytest.param((13, 1), marks=pytest.mark.thorough)],
)
def test_a_listed_sweep_gives_what_the_formula_does(mask, tiles):
    source, tile = graph(text := program(MASKS[mask])), {"s": tiles[0], "t": tiles[1], "b": 1}
    assert any(each.lists for each in scheduled(source, tile=tile).kernels)
    meaning, *others = on_every_back_end(text, inputs(source), tile=tile)
    for found in others:
        np.testing.assert_allclose(found, meaning, atol=1e-5)


@pytest.mark.parametrize("size", [0, 1, 2])
def test_a_mask_may_vary_along_an_axis_that_has_no_loop(size):
    text = f"""axis s = 8, c = {size}
def f(x: f32[s, c], ids: i32[s], tags: i32[c]) -> f32:
    return sum(sum(where(ids % 2 == tags % 2, x, 0), c), s)"""
    meaning, *others = on_every_back_end(text, draw_inputs(graph(text)), tile={"s": 4, "c": 3})
    for found in others:
        np.testing.assert_allclose(found, meaning, atol=1e-5)


def test_a_row_that_sees_nothing_is_nan_as_in_the_formula():
    source = graph(text := program(MASKS["blocks"], softmax="softmax(where(keep, MM(q, k, d), -inf), t)"))
    meaning, *others = on_every_back_end(text, inputs(source), tile={"s": 4, "t": 4})
    assert np.isnan(meaning).any()
    for found in others:
        np.testing.assert_allclose(found, meaning, atol=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["xla", "rdu"])
def test_the_backward_pass_skips_too(backend):
    backward = hr.grad(hr.parse(program(MASKS["documents"])))
    arrays, function = inputs(source := backward.elaborate()), hr.jit(backward, backend=backend, tile={"s": 3, "t": 4})
    assert function.lower().ir().count(" count ") >= 3
    assert_agrees(function(*arrays), source, arrays)


@pytest.mark.parametrize("order", [np.arange(8), np.array([5, 0, 7, 2, 6, 1, 3, 4])])
def test_eight_documents_take_under_a_quarter_of_the_cycles_of_one(order):
    function = hr.jit(hr.load("doc_ids"), backend="rdu", sizes={"seq": 4096, "head": 1, "dim": 64})
    eight, one = (
        function.profile(doc=np.int32(each).repeat(512), timing_only=True).cycles for each in (order, [0] * 8)
    )
    assert eight < 0.25 * one


@pytest.mark.thorough
def test_the_longest_tiles_start_first_on_a_gpu():
    schedule = scheduled(hr.load("doc_ids").elaborate({"seq": 65536, "head": 2, "dim": 128}), HOPPER)
    assert schedule.kernels[-1].top.ranges[-1].listed


@runs
@pytest.mark.parametrize("mask", ["documents", "blocks"])
def test_generated_kernels_follow_a_list(mask):
    arrays = inputs(source := graph(text := program(MASKS[mask], "s = 200, d = 64", "bf16")))
    assert_agrees(run_generated(text, arrays, tile={"s": 64, "t": 64}), source, arrays)


@pytest.mark.parametrize(
    ("scores", "reason"),
    [
        ("where((index(t) - index(j)) % 8 == 0, s, -inf)", "the positions where it holds form no interval"),
        ("where(s > 0, s, -inf)", "it depends on a value that the kernel computes"),
        ("where(same, s, -1e9)", "not skipped by doc[t] == doc[j]: what it shuts out is not sure to add nothing"),
        ("s + where(same, 0, -inf)", "what it shuts out is not sure to add nothing"),
    ],
)
def test_it_says_why_a_mask_skips_no_tile(scores, reason):
    text = f"""axis t = 32, j = t, d = 4
def f(q: f32[t, d], k: f32[j, d], doc: i32[t]) -> f32[t, d]:
    s, same = MM(q, k, d), doc == rename(doc, t, j)
    return MM(softmax({scores}, j), k, j)"""
    assert any(reason in each.text for each in scheduled(graph(text), tile={"t": 4, "j": 4}).decisions)


def test_the_range_test_of_a_gather_gets_no_list():
    text = """axis bag = 65536, item = 20, row = 1000000, dim = 128
def f(table: f32[row, dim], ids: i32[bag, item]) -> f32[bag, dim]:
    return sum(Gather(table, ids, row), item)"""
    assert len(scheduled(graph(text), HOPPER).kernels) == 1
