"""No barrier of a generated kernel may end up in both sides of a branch that parts a warp."""

import headrace as hr
import pytest
from generated import TARGET, lowers, run_generated, runs
from support import assert_agrees, draw_inputs, graph

# Two stores under one mask, with the barriers of a scalar's store between them.
MASKED_TWICE = """axis a = 7, c = 3, half = 2
def f(x: f32[c, a], w: f32[a, half]) -> (f32[c], f32[a, c], f32[a, c]):
    v = MM(sin(x + index(half)), w, half)
    return -sum(softmax(-v, a) * log_softmax(-v, a), a), v, x
"""


@lowers
def test_the_barriers_of_mosaic_are_marked_as_convergent(monkeypatch):
    from headrace.backends.xla.mosaic.emit import convergence

    mark, lines = convergence._mark, []

    def seen(operation):
        verdict = mark(operation)
        lines.append((operation.opview.asm_string.value, operation.opview.convergent))
        return verdict

    monkeypatch.setattr(convergence, "_mark", seen)
    assert hr.jit(hr.parse(MASKED_TWICE), target=TARGET).lower().kernels[0].emitter == "mosaic_gpu"
    assert {is_marked for text, is_marked in lines if "bar.sync" in text} == {True}
    assert not all(is_marked for _, is_marked in lines)


@runs
@pytest.mark.parametrize("target", ["hopper", "ampere"])
def test_a_kernel_with_two_stores_under_one_mask_ends(target):
    arrays = draw_inputs(program := graph(MASKED_TWICE))
    assert_agrees(run_generated(MASKED_TWICE, arrays, target=target), program, arrays)
