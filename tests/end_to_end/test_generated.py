"""Random programs: every pass and every back end against the meaning.

HEADRACE_PROGRAMS sets how many, and HEADRACE_SEED which.
"""

import os

import headrace as hr
import jax
import jax.numpy as jnp
import pytest
from generated import HAS_GPU, force_layout
from headrace.backends.reference.interpreter import interpret
from headrace.backends.reference.meaning import evaluate
from headrace.backends.xla.targets import CPU, HOPPER
from headrace.driver.measure.agreement import tolerance, worst_error
from headrace.dsl import make_source
from headrace.ir.analysis.counts import program_cost
from headrace.ir.expr import Apply
from headrace.ir.options import Options
from headrace.ir.schedule import Update
from headrace.ir.text.parser import parse_program
from headrace.ir.text.printer import format_program
from headrace.ir.walk import refs_in
from headrace.passes import run_passes
from hypothesis import HealthCheck, assume, event, given, seed, settings
from hypothesis import strategies as st
from judge import judged
from programs import AXES, programs
from support import as_tuple, assert_agrees, draw_inputs, graph, scheduled

COUNT = int(os.environ.get("HEADRACE_PROGRAMS", "30"))
SEED = int(os.environ.get("HEADRACE_SEED", "0"))


def seeded(count):
    limits = settings(max_examples=count, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    return lambda test: seed(SEED)(limits(test))


def well_conditioned(program):
    """A program whose result cancels to nothing is inaccurate in f32 as written, and says nothing about the passes."""
    arrays = draw_inputs(program)
    as_written = interpret(scheduled(program, fuse=False), arrays)[0]
    meaning = evaluate(program, arrays)
    assume(worst_error(as_written, meaning) <= tolerance(program) / 50)
    return program, arrays


def needs_repair(program):
    """Whether some state is rescaled or re-centred before a tile is added to it."""
    statements = (each for kernel in program.kernels for stage in kernel.stages for each in stage.statements)
    updates = (each for each in statements if isinstance(each, Update) and isinstance(each.value, Apply))
    return any(each.value.op == "add" and each.target not in each.value.args for each in updates)


@pytest.mark.thorough
def test_the_programs_have_every_pattern_and_many_need_a_repaired_fold():
    texts, repaired = [], []

    @seeded(150)
    @given(programs())
    def collect(generated):
        texts.append(generated.text)
        repaired.append(needs_repair(scheduled(graph(generated.text), **generated.options)))

    collect()
    patterns = "Map(", "Zip(", "Reduce(", "MM(", "Gather(", "Scatter(", "Scan(", "TopK(", "unpack("
    for pattern in (*patterns, "-inf", "for i", "elif", ">>"):
        assert any(pattern in text for text in texts), pattern
    assert sum(repaired) >= 0.3 * len(repaired)


@seeded(COUNT)
@given(programs())
def test_every_pass_keeps_the_meaning_and_prints_what_parses_back(generated):
    program, arrays = well_conditioned(graph(generated.text))
    stages = run_passes(program, CPU, Options(**generated.options)).values()
    for after in {id(each.body): each for each in stages}.values():  # a pass that changed nothing keeps the body
        text = format_program(after)
        reread = parse_program(make_source("test.hrir", text))
        assert format_program(reread) == text
        outputs, counts = interpret(reread, arrays, CPU)
        assert_agrees(outputs, program, arrays)

    cost = program_cost(after, counts.while_trips)
    event(f"needs a repaired fold: {needs_repair(after)}")
    assert counts.kernel_calls == cost.kernel_calls
    is_restructured = any("runs in chunks" in each.choice or "are sorted" in each.choice for each in after.decisions)
    if not (is_restructured or any(kernel.lists for kernel in after.kernels)):  # those take kernels of their own
        assert cost.kernel_calls <= program_cost(scheduled(program, fuse=False), counts.while_trips).kernel_calls
    if any(kernel.skips_by_data or refs_in(kernel.bounds) for kernel in after.kernels):
        assert counts.dram_bytes <= cost.dram_bytes and counts.flops <= cost.flops
    else:
        assert (counts.dram_bytes, counts.flops) == (cost.dram_bytes, cost.flops)


@seeded(COUNT)
@given(programs())
def test_the_back_ends_give_the_meaning(generated):
    program, arrays = well_conditioned(graph(generated.text))
    for backend in ("xla", "rdu"):
        assert_agrees(hr.jit(hr.parse(generated.text), backend, **generated.options)(*arrays), program, arrays)


@pytest.mark.thorough
@seeded(COUNT // 2)
@given(programs(), st.integers(-2, 3), st.booleans())
def test_every_layout_for_a_gpu_keeps_the_meaning(generated, number, is_unrolled):
    program, arrays = well_conditioned(graph(generated.text))
    with pytest.MonkeyPatch.context() as monkeypatch:
        force_layout(monkeypatch, number, is_unrolled)
        schedule = scheduled(program, HOPPER)
        event(f"unrolled: {any(each.choice.endswith('unrolled') for each in schedule.decisions)}")
        assert_agrees(interpret(schedule, arrays, HOPPER)[0], program, arrays)
        if HAS_GPU:
            assert_agrees(hr.jit(hr.parse(generated.text))(*arrays), program, arrays)


@seeded(COUNT // 2)
@given(programs())
def test_gradients_have_the_slope_of_the_meaning(generated):
    event(f"smooth in some parameter: {judged(hr.parse(generated.text)) > 0}")


@pytest.mark.thorough
@seeded(COUNT)
@given(programs())
def test_the_back_ends_give_the_gradients(generated):
    backward = hr.grad(hr.parse(generated.text))
    program, arrays = well_conditioned(backward.elaborate())
    for backend in ("xla", "rdu"):
        assert_agrees(hr.jit(backward, backend, **generated.options)(*arrays), program, arrays)


@pytest.mark.thorough
@seeded(COUNT)
@given(programs())
def test_jax_gets_them_from_two_passes_that_run_apart(generated):
    loaded = hr.parse(generated.text)
    program, arrays = well_conditioned(hr.grad(loaded).elaborate())
    count, function = len(loaded.parameters), hr.jit(loaded, **generated.options)
    places = [place for place, each in enumerate(program.inputs[:count]) if each in program.wrt]

    def of_floats(*floats):
        given = dict(enumerate(arrays[:count])) | dict(zip(places, floats, strict=True))
        return [each for each in as_tuple(function(*given.values())) if jnp.issubdtype(each.dtype, jnp.floating)]

    _, pull_back = jax.vjp(of_floats, *(arrays[each] for each in places))
    assert_agrees(pull_back(arrays[count:]), program, arrays)


@st.composite
def meshes(draw):
    first, second, third = draw(st.permutations(AXES))
    choices = [{first: 4}, {first: 3}, {(first, second): 2}, {(first, second, third): 3}, {first: 2, second: 2}]
    return draw(st.sampled_from(choices))


@pytest.mark.thorough
@seeded(COUNT // 4)
@given(programs(), meshes(), st.booleans(), st.booleans())
def test_sharding_keeps_the_meaning(generated, shard, fuse, overlap):
    program, arrays = well_conditioned(graph(generated.text))
    for backend in ("rdu", "xla") if jax.device_count() >= 4 else ("rdu",):
        options = generated.options | {"shard": shard, "fuse": fuse, "overlap": overlap}
        function = hr.jit(hr.parse(generated.text), backend, **options)
        assert_agrees(function(*arrays), program, arrays)
    for text in map(function.lower(*arrays).ir, ("shard", "storage")):
        reread = parse_program(make_source("test.hrir", text))
        assert format_program(reread) == text
        assert_agrees(interpret(reread, arrays)[0], program, arrays)
