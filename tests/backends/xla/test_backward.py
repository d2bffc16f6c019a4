"""The backward passes of attention, as generated GPU kernels."""

import pytest
from attention_variants import VARIANTS, variant
from generated import HAS_GPU, lowers, run_generated, runs
from headrace.backends.xla.targets import HOPPER
from headrace.ir.text.printer import format_program
from headrace.passes.grad import differentiate
from headrace.passes.grad.checkpoints import Checkpoints
from support import as_tuple, assert_agrees, draw_inputs, graph

RAGGED = {"queries": 250, "keys": 1025, "depth": 24, "width": 40}


@lowers
@runs
@pytest.mark.thorough
@pytest.mark.parametrize("sizes", [{}, RAGGED] if HAS_GPU else [{}], ids=str)
@pytest.mark.parametrize("name", VARIANTS)
def test_both_passes_are_generated_and_give_the_gradients(name, sizes):
    program = graph(variant(name, **sizes))
    chosen, whole = Checkpoints(program, program.inputs, HOPPER), differentiate(program, program.inputs)
    *inputs, cotangent = arrays = draw_inputs(whole)
    outputs = as_tuple(run_generated(format_program(chosen.forward), inputs))
    saved = [outputs[each] for each in chosen.kept]
    gradients = run_generated(format_program(chosen.backward(program.outputs)), [*inputs, *saved, cotangent])
    assert_agrees(gradients, whole, arrays)
