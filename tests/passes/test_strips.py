"""A loss over many classes: its logits are computed twice alike, and their cotangent is made in strips."""

import dataclasses

import numpy as np
import pytest
from headrace.backends.reference.interpreter import interpret
from headrace.backends.xla.targets import HOPPER
from headrace.ir.analysis.counts import peak_bytes
from headrace.passes.fuse import strip_mining
from headrace.passes.grad import differentiate
from headrace.passes.grad.checkpoints import Checkpoints
from support import assert_agrees, draw_inputs, example, graph, scheduled

NO_CACHE = dataclasses.replace(HOPPER, ordering=dataclasses.replace(HOPPER.ordering, cache_bytes=1))
SIZES = {"token": 1400, "model": 272, "vocab": 1536}
LOGITS = "cast(MM(hidden, weight, over=model), f32)"
LOSS = example("linear_cross_entropy")
LOSSES = {
    "plain": LOSS,
    "capped": LOSS.replace(LOGITS, f"20 * tanh({LOGITS} / 20)"),
    "with a bias": LOSS.replace(LOGITS, f"{LOGITS} + bias").replace("label: i32", "bias: f32[vocab], label: i32"),
    "with a temperature": LOSS.replace(LOGITS, f"{LOGITS} * sigmoid(c)").replace("label: i32", "c: f32, label: i32"),
    "with weights turned": LOSS.replace("bf16[vocab, model]", "bf16[model, vocab]"),
}


def both_passes(text, target, **sizes):
    program = graph(text, sizes=sizes)
    floats = [each for each in program.inputs if each.dtype.is_float]
    chosen = Checkpoints(program, floats, target)
    passes = (scheduled(each, target) for each in (chosen.forward, chosen.backward(program.outputs)))
    return *passes, chosen.kept, differentiate(program, floats)


def gradients_by(forward, backward, kept, arrays):
    outputs = interpret(forward, arrays[:-1])[0]
    return interpret(backward, [*arrays[:-1], *(outputs[each] for each in kept), arrays[-1]])[0]


@pytest.mark.thorough
@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.thorough] * (n != "plain")) for n in LOSSES])
def test_strips_give_the_gradients(name):
    forward, backward, kept, whole = both_passes(LOSSES[name], NO_CACHE, **SIZES)
    assert any("strips along" in each.choice for each in backward.remarks)
    arrays = draw_inputs(whole)
    arrays[0] = (arrays[0] / 8).astype(arrays[0].dtype)
    assert_agrees(gradients_by(forward, backward, kept, arrays), whole, arrays)


@pytest.mark.thorough
def test_vast_logits_meet_their_peak_exactly():
    forward, backward, kept, whole = both_passes(LOSS, NO_CACHE, **SIZES)
    assert all(len(each.axes) == 1 for each in forward.outputs)
    arrays = draw_inputs(whole)
    arrays[0] = (arrays[0].astype(np.float32) * 2.0**40).astype(arrays[0].dtype)
    assert_agrees(gradients_by(forward, backward, kept, arrays), whole, arrays)


@pytest.mark.parametrize("vocab", [128256, pytest.param(50257, marks=pytest.mark.thorough)])
def test_training_takes_less_memory_than_the_logits(vocab):
    forward, backward, _, _ = both_passes(LOSS, HOPPER, token=8192, model=2048, vocab=vocab)
    assert peak_bytes(forward) + peak_bytes(backward) < 0.7 * 2 * 8192 * vocab


@pytest.mark.thorough
@pytest.mark.parametrize("name", LOSSES)
def test_and_so_they_do_with_their_products_apart(name, monkeypatch):
    monkeypatch.setattr(strip_mining, "MODEL_ERROR", 0)
    forward, backward, kept, whole = both_passes(LOSSES[name], NO_CACHE, **SIZES)
    assert any("_part' goes off chip" in each.choice for each in backward.decisions)
    arrays = draw_inputs(whole)
    arrays[0] = (arrays[0] / 8).astype(arrays[0].dtype)
    assert_agrees(gradients_by(forward, backward, kept, arrays), whole, arrays)
