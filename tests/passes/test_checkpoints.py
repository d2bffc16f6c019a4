"""What a forward pass saves for its backward pass, and what that computes again."""

import headrace as hr
import jax
import numpy as np
import pytest
from attention_variants import VARIANTS, variant
from headrace.backends.reference.meaning import evaluate
from headrace.backends.xla.targets import CPU, HOPPER
from headrace.driver.measure.agreement import worst_error
from headrace.ir.analysis.counts import program_cost
from headrace.ir.expr import Dot
from headrace.ir.verify import verify
from headrace.ir.walk import postorder
from headrace.passes.grad import differentiate
from headrace.passes.grad.checkpoints import Checkpoints
from judge import judged
from support import as_tuple, assert_agrees, draw_inputs, example, graph, scheduled
from test_gradients import FORMS, form

targets = pytest.mark.parametrize("target", [CPU, HOPPER], ids=lambda each: each.name)


def checkpoints(program, target):
    return Checkpoints(program, [each for each in program.inputs if each.dtype.is_float], target)


@pytest.mark.parametrize("body", FORMS)
def test_the_two_passes_give_the_gradients(body):
    chosen = checkpoints(program := form(body).elaborate(), CPU)
    whole, backward = differentiate(program, program.inputs[:2]), chosen.backward(program.outputs)
    verify(chosen.forward), verify(backward)
    *inputs, cotangent = arrays = [
        (np.round(8 * each) / 8).astype(each.dtype) for each in draw_inputs(whole)
    ]  # ties survive saving
    outputs = evaluate(chosen.forward, inputs)
    assert_agrees(outputs[:1], program, inputs)
    assert_agrees(evaluate(backward, [*inputs, *(outputs[each] for each in chosen.kept), cotangent]), whole, arrays)


@targets
def test_three_sigmoids_take_five_accesses(target):
    chosen = checkpoints(program := graph(example("sigmoids")), target)
    passes = (scheduled(each, target) for each in (chosen.forward, chosen.backward(program.outputs)))
    assert sum(program_cost(each).dram_bytes for each in passes) == 5 * program.inputs[0].size_bytes


@pytest.mark.thorough
@targets
@pytest.mark.parametrize("name", [each for each in VARIANTS if each != "a bias for each pair"])  # a quadratic input
def test_attention_saves_a_few_numbers_a_row_and_stays_linear(name, target):
    chosen = checkpoints(program := graph(variant(name, 65536, 65536)), target)
    query_bytes = program.inputs[0].size_bytes
    assert sum(each.size_bytes for each in chosen.forward.outputs[1:]) <= query_bytes // 8
    assert program_cost(scheduled(chosen.backward(program.outputs), target)).temporary_bytes < 8 * query_bytes


@pytest.mark.parametrize("name", [each for each in VARIANTS if each != "sinks"])
def test_the_term_of_each_row_comes_from_the_result(name):
    """So of the five products, none is needed by a sum along the keys."""
    program = graph(variant(name))
    homes = {
        each.tensor: each
        for nest in checkpoints(program, HOPPER).backward(program.outputs).nests
        for each in nest.definitions
    }
    rows = [each for each in homes.values() if each.reduces and [axis.name for axis in each.tensor.axes] == ["g", "s"]]
    assert any(index.axis.name == "e" for each in rows for index in each.body.over)
    assert not any(index.axis.name == "t" for each in rows if each.tensor.dtype.is_float for index in each.body.over)
    assert sum(isinstance(node, Dot) for node in postorder(each.body for each in homes.values())) == 5


@pytest.mark.parametrize("name", VARIANTS)
def test_the_rewritten_products_keep_the_slope(name):
    assert judged(hr.parse(variant(name, 7, 7, 3, 2))) >= 3


@pytest.mark.thorough
@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("name", ["causal", "a bias for each key"])
def test_huge_scores_meet_the_peak_that_was_saved(name, fuse):
    """Each row then has one weight of 1, so the values' gradients add up to the number of rows."""
    q, k, *rest = draw_inputs(graph(text := variant(name, 600, 600, 24, 8)))
    function = hr.jit(hr.parse(text), fuse=fuse)
    gradient = jax.grad(lambda v: function(q * 3e7, k * 3e7, v, *rest[1:]).sum().astype("float32"))(rest[0])
    np.testing.assert_allclose(np.asarray(gradient, np.float64).sum(axis=1), 600, rtol=1e-2)


def test_explain_says_what_is_saved():
    text = hr.jit(hr.grad(hr.load("attention"))).lower().explain()
    assert "'total' is saved" in text and "is saved (it is a result)" in text and "'e' is computed again" in text


_DELICATE = """axis s = 24, t = 24, d = 8
def f(q: {dtype}[s, d], k: {dtype}[t, d], v: {dtype}[t, d]) -> {result}:
    x, seen = MM(q, k, d), index(t) < index(s)
    {body}
"""


@pytest.mark.thorough
@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize(
    ("dtype", "result", "body"),
    [
        ("bf16", "bf16[s]", "return Reduce(max, q * 1.1, d)"),
        ("f16", "f16[s]", "return Reduce(max, tanh(q * 1.1) / 3 + exp(q), d)"),
        ("bf16", "bf16[s, d]", "return tanh(3 + q / 9)"),
        ("bf16", "(bf16[s, d], bf16[s])", "m = Reduce(max, 3 * x, t)\n    return MM(softmax(3 * x, t), v, t), m"),
        ("f32", "f32[s, d]", "return MM(where(seen, softmax(where(seen, x, -inf), t), 0), v, t)"),
        ("f32", "f32[s, d]", "return MM(cast(cast(softmax(x, t), f8e4m3), f32), v, t)"),
    ],
)
def test_training_changes_neither_results_nor_gradients(dtype, result, body, fuse):
    loaded = hr.parse(_DELICATE.format(dtype=dtype, result=result, body=body))
    arrays = draw_inputs(whole := hr.grad(loaded).elaborate())
    outputs, pull_back = jax.vjp(lambda *inputs: as_tuple(hr.jit(loaded, fuse=fuse)(*inputs)), *arrays[:3])
    assert worst_error(outputs, evaluate(loaded.elaborate(), arrays[:3])) < (1e-5 if dtype == "f32" else 2e-2)
    gradients = pull_back(tuple(arrays[3:]))
    assert all(np.isfinite(np.asarray(each, np.float32)).all() for each in gradients)
    if fuse:
        assert_agrees(gradients, whole, arrays)
