"""A user's passes in the place of ours, and a back end that is only registered."""

import dataclasses

import headrace as hr
import numpy as np
import pytest
from headrace.plugin import (
    Const,
    Definition,
    Index,
    LoopBuilder,
    Nest,
    Range,
    Read,
    Tensor,
    apply,
    as_text,
    inlined,
    map_nests,
    regroup,
    replaces,
    rewrite,
)
from support import headrace

TEXT = """axis n = 10
def f(x: f32[n], y: f32[n]) -> f32[n]:
    doubled = x * 2
    return doubled + sum(y, over=n)
"""
X, Y = np.arange(10, dtype=np.float32), np.ones(10, np.float32)


@replaces("fuse")
def apart(program, target, options):
    return regroup(program, lambda definitions, _: [Nest(each.tensor.name, (each,)) for each in definitions])


@replaces("tile")
def by_threes(program, target, options):
    def kernel(nest):
        (result,) = inlined(nest)
        if result.tensor.name != "doubled":
            return None
        grid = LoopBuilder(target, [Range(result.indices[0], 3)])
        value = rewrite(result.body, lambda node: grid.buffer(node) if isinstance(node, Read) else None)
        grid.store(result.tensor, result.indices, value)
        return grid.kernel(nest.name)

    return map_nests(program, kernel)


@replaces("grad")
def sevens(program, target, options):
    floats = program.inputs[: -len(program.outputs)]
    made = [Tensor(f"seven_{each.name}", each.dtype, each.axes) for each in floats]
    nests = [
        Nest(each.name, (Definition(each, (Index(each.axes[0], 0),), Const(7.0 + at)),)) for at, each in enumerate(made)
    ]
    return dataclasses.replace(program.with_body(nests), outputs=tuple(made))


@pytest.mark.parametrize("backend", ["xla", "rdu"])
@pytest.mark.parametrize("passes", [[apart, by_threes], [by_threes, apart], ["simplify", apart, by_threes]])
def test_they_run_in_our_place_and_ours_tiles_the_rest(backend, passes):
    function = hr.jit(hr.parse(TEXT), backend, passes=passes)
    np.testing.assert_array_equal(function(X, Y), 2 * X + 10)
    lowered = function.lower()
    assert lowered.ir("fuse").count("nest ") == 3 and "parallel n by 3:" in lowered.ir("tile")
    remarks = " ".join(lowered.remarks)
    assert "'apart' ran" in remarks and "our 'tile' took the nest 'sum'" in remarks and "nest 'doubled'" not in remarks
    np.testing.assert_array_equal(hr.jit(hr.parse(lowered.ir()))(X, Y), 2 * X + 10)


def test_a_plain_pass_runs_after_the_stand_in_that_it_follows():
    def negated(program, target, options):
        return rewrite(program, lambda node: apply("neg", node) if node is Const(2.0) else None)

    lowered = hr.jit(hr.parse(TEXT), passes=[apart, negated]).lower()
    assert "-2.0" in lowered.ir("negated") and "-2.0" not in lowered.ir("fuse")


def test_the_switch_of_ours_is_theirs():
    assert not any("apart" in each for each in hr.jit(hr.parse(TEXT), passes=[apart], fuse=False).lower().remarks)


def test_a_gradient_is_theirs_and_is_checked_against_ours():
    function = hr.jit(hr.grad(hr.parse(TEXT), wrt="y"), passes=[sevens])
    np.testing.assert_array_equal(function(X, Y, Y), 8 * Y)
    assert "seven_x" not in function.lower().ir("grad") and function.profile(check=True).error > 0.1
    np.testing.assert_array_equal(hr.jit(hr.parse(TEXT), passes=[sevens])(X, Y), 2 * X + 10)


def test_what_is_refused():
    with pytest.raises(hr.Error, match="did you mean 'fuse'"):
        replaces("fuze")
    with pytest.raises(hr.Error, match="must be the gradients of x, y"):
        hr.jit(hr.grad(hr.parse(TEXT)), passes=[replaces("grad")(lambda program, *_: program)]).lower()
    with pytest.raises(hr.Error, match="in the place of 'fuse' comes too late"):
        hr.jit(hr.parse(hr.jit(hr.parse(TEXT)).lower().ir("fuse")), passes=[apart]).lower()
    with pytest.raises(hr.Error, match="nests or kernels"):
        hr.jit(hr.parse(TEXT), passes=[lambda *given: by_threes(apart(*given), *given[1:])]).lower()


def test_a_file_may_hold_just_a_back_end(tmp_path):
    (file := tmp_path / "idle.py").write_text("""from headrace.plugin import Backend, register

@register
class Idle(Backend):
    name, capacity_bytes = "idle", 4096

    def prepare(self, kernel):
        return lambda memory: None
""")
    assert "target idle" in headrace(f"show softmax --plugin {file} --backend idle")


def test_an_expression_prints_in_full():
    (nest, *_) = hr.parse(TEXT).elaborate().nests
    assert as_text(nest.definitions[0].body) == "x[n] * 2.0"
