"""A fold's merge against its step."""

import numpy as np
import pytest
from headrace.backends.evaluator import Tile, Window
from headrace.backends.reference.arrays import NumpyEvaluator
from headrace.backends.xla.targets import CPU
from headrace.ir.expr import Index, Ref, combiner_of
from headrace.ir.options import Options
from headrace.ir.types import Axis, Names
from headrace.passes import run_passes
from headrace.passes.algebra.fold import moved, parts
from headrace.passes.tile.inlining import Formulas
from headrace.passes.tile.sweeps import Planner
from support import draw_inputs, graph

LENGTH = 9


def only_fold(program):
    (nest,) = run_passes(program, CPU, Options())["fuse"].nests
    formulas, names = Formulas(nest, Names(), lambda _: None, CPU), Names()
    planner = Planner(formulas, lambda index: index.axis.name == "j", lambda _, name: names.fresh(name))
    (fold,) = planner.plan([result.body for result in formulas.results], (), lambda _: False)
    return fold


def swept(fold, tensors, positions):
    """The states after one step for each position."""
    states = {}
    for takes, accumulator in fold.accumulators.items():
        for state, identity in zip(accumulator.states, combiner_of(takes).identity, strict=True):
            states[state] = Tile((), np.asarray(identity.value))
    for position in positions:
        refs = dict(states)
        evaluator = NumpyEvaluator(tensors, np.float64, {fold.over[0]: Window(position, 1)}, refs)
        for takes, accumulator in fold.accumulators.items():
            new = evaluator.evaluate(accumulator.combined(accumulator.repaired, parts(takes)))
            refs.update(zip(map(moved, accumulator.states), new, strict=True))
        states = {state: refs[moved(state)] for state in states}
    return states


@pytest.mark.parametrize("cut", [0, 1, 4, LENGTH])
@pytest.mark.parametrize(
    "formula",
    [
        "MM(softmax(where(index(j) > 3, x, -inf), over=j), v, over=j)",
        "variance(x + 100, over=j)",
        "sum(softmax(x, over=j) * log_softmax(x, over=j), over=j)",
        "MM(rmsnorm(x, over=j), v, over=j)",
        "MM(softmax(x, over=j) - softmax(2 * x, over=j), v, over=j)",
        "logsumexp(x * v, over=j) + Reduce(argmax, x, over=j)",
    ],
)
def test_merging_two_sweeps_gives_the_states_of_one(formula, cut):
    program = graph(f"axis j = {LENGTH}\ndef f(x: f32[j], v: f32[j]) -> f32:\n    return {formula}\n")
    fold, tensors = only_fold(program), dict(zip(program.inputs, draw_inputs(program), strict=True))
    with np.errstate(all="ignore"):
        whole = swept(fold, tensors, range(LENGTH))
        halves = [swept(fold, tensors, positions) for positions in (range(cut), range(cut, LENGTH))]
        part = Index(Axis("part", 2), 0)
        partial = {state: Ref(f"partial {state.name}", state.stored, (part,)) for state in whole}
        refs = {partial[state]: Tile((part,), np.stack([half[state].array for half in halves])) for state in whole}
        merged = fold.merged((part,), partial)
        values = NumpyEvaluator(tensors, np.float64, refs=refs).evaluate([merged[state] for state in whole])
    expected = [tile.array for tile in whole.values()]
    np.testing.assert_allclose([tile.array for tile in values], expected, rtol=1e-12, atol=1e-12)
