"""Scales on operands of 8 bits move to the partial sums, where a GPU multiplies such operands."""

import pytest
from headrace.backends.reference.interpreter import interpret
from headrace.backends.xla.targets import AMPERE, CPU, HOPPER
from headrace.ir.expr import Dot
from headrace.ir.walk import postorder
from support import assert_agrees, draw_inputs, graph, scheduled

_HEAD = """axis m = 70, k = 256, n = 40, inner = 128, block = k // inner
def f(x: TYPE[m, k], w: TYPE[n, k], a: f32[m, block], b: f32[n, block]) -> f32[m, n]:
    return """
_SPLIT = "split(x, k, (block, inner)) * a", "split(w, k, (block, inner)) * b"
SPELLINGS = {
    "split": "MM({}, {}, (block, inner))".format(*_SPLIT),
    "merged": "MM(merge({}, (block, inner), k), merge({}, (block, inner), k), k)".format(*_SPLIT),
    "gathered": "MM(x * Gather(a, index(k) // 128, block), w * Gather(b, index(k) // 128, block), k)",
    "by rows": "MM(x * Gather(a, 0, block), Gather(b, 1, block) * w, k)",
    "on one side": "MM(x, w * Gather(b, index(k) // 128, block), k)",
}
KEPT = {
    "a scale for each element": "MM(x * index(k), w, k)",
    "a zero point": "MM((x - 1) * Gather(a, 0, block), w, k)",
    "blocks that are not whole": "MM(x * Gather(a, index(k) // 160, block), w, k)",
}


def is_in_eight_bits(formula, dtype, target):
    """Whatever the answer, the schedule must give the meaning."""
    arrays = draw_inputs(program := graph(_HEAD.replace("TYPE", dtype) + formula))
    schedule = scheduled(program, target)
    assert_agrees(interpret(schedule, arrays, target)[0], program, arrays)
    values = [value for kernel in schedule.kernels for stage in kernel.stages for value in stage.values]
    return any(isinstance(each, Dot) and each.is_eight_bit for each in postorder(values))


@pytest.mark.parametrize("dtype", ["f8e4m3", pytest.param("i8", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_keeps_its_operands_in_8_bits(name, dtype):
    assert is_in_eight_bits(SPELLINGS[name], dtype, HOPPER)


@pytest.mark.parametrize("name", KEPT)
def test_other_factors_stay_on_the_operands(name):
    assert not is_in_eight_bits(KEPT[name], "f8e4m3", HOPPER)


@pytest.mark.thorough
def test_ampere_multiplies_only_integers_in_8_bits():
    assert is_in_eight_bits(SPELLINGS["gathered"], "i8", AMPERE)
    assert not is_in_eight_bits(SPELLINGS["gathered"], "f8e4m3", AMPERE)


@pytest.mark.parametrize(("target", "is_moved"), [(HOPPER, True), (AMPERE, True), (CPU, False)], ids=[*"hac"])
def test_the_choice_is_recorded(target, is_moved):
    decisions = scheduled(graph(_HEAD.replace("TYPE", "f8e4m3") + SPELLINGS["gathered"]), target).decisions
    assert any("go on sums of 128 terms" in each.choice for each in decisions) == is_moved


def test_a_masked_block_adds_nothing_whatever_it_holds():
    formula = "MM(where(a > 0, {}, 0), {}, (block, inner))".format(*_SPLIT)
    arrays = draw_inputs(program := graph(_HEAD.replace("TYPE", "f8e4m3") + formula))
    arrays[0][arrays[2][:, 1] <= 0, 200] = float("nan")
    schedule = scheduled(program, HOPPER)
    assert any("go on sums" in each.choice for each in schedule.decisions)
    assert_agrees(interpret(schedule, arrays, HOPPER)[0], program, arrays)
