"""The target `ampere`. With HEADRACE_TARGET=ampere, the other tests of generated kernels run through it too."""

from types import SimpleNamespace

import headrace as hr
import jax
import pytest
from attention_variants import variant
from generated import HAS_GPU, lowers, run_generated, runs
from headrace.backends.xla.backend import Xla
from headrace.backends.xla.cards import ampere_card
from headrace.backends.xla.mosaic.plan import plans_for
from headrace.ir.errors import Refusal
from headrace.ir.options import Options
from headrace.ir.text.printer import format_program
from support import EXAMPLES, assert_agrees, draw_inputs, example, graph, scheduled
from test_mosaic import ATTENTION, CASES

KIB = 2**10
LARGE = {"batch": 4, "head": 16, "seq": 4096, "dim": 128}
# Threads store a ragged tile element by element, which takes minutes in the interpreter unless it has few rows.
SOME_CASES = "two warpgroups", "one slot", "three slots", "a few queries", "tiles of 3 and 20", "a mask", "paged keys"
SOME_CASES += "a window", "a transposed operand", "a transposed result", "ragged on both sides", "narrow rows, ragged"


def card(kind, capability, **attributes):
    return SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=capability, **attributes)


@pytest.mark.parametrize(
    ("device", "name", "shared_kib", "gigabytes_per_second"),
    [
        (card("NVIDIA A100-SXM4-40GB", "8.0"), "ampere", 163, 1555),
        (card("NVIDIA A100-SXM4-80GB", "8.0"), "ampere", 163, 2000),
        (card("NVIDIA A10G", "8.6"), "ampere", 99, 600),
        (card("NVIDIA L4", "8.9"), "ampere", 99, 300),
        (card("NVIDIA L40S", "8.9"), "ampere", 99, 864),
        (card("NVIDIA B200", "10.0"), "ampere", 227, 8000),
        (card("NVIDIA GeForce RTX 5090", "12.0"), "ampere", 99, 1790),
        (card("Tesla T4", "7.5"), "older_gpu", None, 320),
    ],
    ids=lambda each: getattr(each, "device_kind", ""),
)
def test_the_target_is_that_of_the_card(device, name, shared_kib, gigabytes_per_second, monkeypatch):
    monkeypatch.setattr(jax, "devices", lambda: [device])
    target = Xla().target(Options())
    assert target.name == name
    assert 0.8e9 * gigabytes_per_second < target.dram_bytes_per_second < 1e9 * gigabytes_per_second
    assert shared_kib is None or (shared_kib - 4) * KIB <= target.staging.capacity_bytes < shared_kib * KIB


def test_a_card_with_fewer_multiprocessors_has_lower_rates():
    small, large = (ampere_card(card("NVIDIA GeForce RTX", "8.6", core_count=count)) for count in (28, 84))
    assert small.parallel_units == 28
    assert large.matrix_flops_per_second == pytest.approx(3 * small.matrix_flops_per_second)


def test_an_older_gpu_gets_the_portable_path_and_a_remark():
    lowered = hr.jit(hr.load("softmax"), target="older_gpu").lower()
    assert [kernel.emitter for kernel in lowered.kernels] == ["lax"]
    assert any("compute capability 8.0" in remark for remark in lowered.remarks)


@pytest.mark.thorough
@pytest.mark.parametrize("capability", ["8.0", "8.6"])
@pytest.mark.parametrize("is_gradient", [False, True])
def test_attention_is_planned_within_the_shared_memory_of_the_card(capability, is_gradient):
    target, loaded = ampere_card(card("NVIDIA", capability)), hr.load("attention", entry="causal")
    for launch in scheduled((hr.grad(loaded) if is_gradient else loaded).elaborate(LARGE), target).launches:
        assert not isinstance(plans := plans_for(launch, target), Refusal), plans
        assert not any(plan.has_loader or [*plan.departures()] for plan in plans)


@lowers
def test_the_plan_and_the_code_have_no_copy_engine():
    lowered = hr.jit(hr.parse(ATTENTION), target="ampere", tile={"seq": 128, "kv": 64}).lower()
    assert "cp.async fills" in lowered.plan() and "starts the loads of later trips" in lowered.plan()
    assert "wgmma" not in lowered.code() and "copy_gmem_to_smem" not in lowered.code()


@lowers
@pytest.mark.parametrize("name", EXAMPLES)
def test_no_example_falls_back(name):
    lowered = hr.jit(hr.parse(example(name)), target="ampere").lower()
    assert not any("falls back" in remark for remark in lowered.remarks), lowered.remarks
    assert "mosaic_gpu" in {kernel.emitter for kernel in lowered.kernels}


@runs
@pytest.mark.parametrize("case", CASES if HAS_GPU else SOME_CASES)
def test_generated_kernels_give_the_meaning(case):
    text, sizes, options = CASES[case]
    arrays = draw_inputs(program := graph(text, sizes=sizes))
    assert_agrees(run_generated(text, arrays, target="ampere", **options), program, arrays)


@runs
@pytest.mark.parametrize("name", ["causal", "sinks", "grouped heads"] if HAS_GPU else ["causal"])
def test_and_so_does_a_backward_pass(name):
    text = variant(name, 150, 201, 24, 40) if HAS_GPU else variant(name, 128, 128)
    arrays = draw_inputs(program := hr.grad(hr.parse(text)).elaborate())
    assert_agrees(run_generated(format_program(program), arrays, may_race=True, target="ampere"), program, arrays)


@runs
def test_one_warpgroup_takes_128_rows_of_a_ragged_operand_that_lies_transposed():
    text = """axis k = 100, m = 128, n = 64
def f(x: bf16[k, m], w: bf16[k, n]) -> bf16[m, n]:
    return MM(x, w, k)
"""
    options = {"target": "ampere", "tile": {"m": 128, "k": 64}}
    plan = hr.jit(hr.parse(text), **options).lower().plan()
    assert "warpgroups: 1 to compute" in plan and "x_tile: bf16[64, 128], 128-byte swizzle, 2 slabs" in plan
    arrays = draw_inputs(program := graph(text))
    assert_agrees(run_generated(text, arrays, **options), program, arrays)
