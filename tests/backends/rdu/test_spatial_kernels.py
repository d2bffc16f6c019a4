"""Several nests in one kernel, and loops inside it."""

import headrace as hr
import numpy as np
import pytest
from headrace.backends.rdu import backend
from headrace.ir.errors import Refusal
from headrace.ir.program import SpatialKernel
from support import assert_agrees, draw_inputs, example, graph

LAYERS = """axis layer = 12, m = 520, h = 600
def f(x: bf16[m], up: bf16[layer, h, m], down: bf16[layer, m, h]) -> bf16[m]:
    for i in layer:
        x += MM(tanh(MM(x, Gather(up, i, layer), m) / 24), Gather(down, i, layer), h) / 24
    return x
"""


def layers(**options):
    return hr.jit(hr.parse(LAYERS), "rdu", chip="sn40l", **options)


def test_each_row_of_the_comparison_gains():
    rows = hr.compare(hr.parse(LAYERS), "rdu", chip="sn40l", timing_only=True)
    assert [(row.kernel_calls, row.loop_kernels) for row in rows] == [(72, None), (12, False), (12, False), (1, True)]
    assert [row.cycles for row in rows] == sorted({row.cycles for row in rows}, reverse=True)
    assert "fused + metapipe + loop" in str(rows)


@pytest.mark.parametrize("loop_kernels", [True, False])
def test_timing_alone_agrees_with_the_whole_simulation(loop_kernels):
    function = layers(loop_kernels=loop_kernels)
    whole, quick = function.profile(check=True), function.profile(timing_only=True)
    assert whole.error < 3e-2
    assert quick.cycles == pytest.approx(whole.cycles, rel=0.02)
    assert (quick.dram_bytes, quick.flops) == (whole.dram_bytes, whole.flops)
    assert whole.dram_bytes == function.lower().dram_bytes


def test_loads_run_ahead_only_where_the_nests_overlap():
    saved = layers(sizes={"layer": 3}).lower().ir()
    assert hr.jit(hr.parse(saved), chip="sn40l").lower().ir() == saved
    overlapped, in_turn = (
        hr.jit(hr.parse(text), chip="sn40l").profile(timing_only=True).cycles
        for text in (saved, saved.replace("spatial metapipe", "spatial sequential"))
    )
    assert overlapped < 0.9 * in_turn


@pytest.mark.parametrize("chip", ["plasticine", "sn40l"])
def test_conjugate_gradient_is_one_call(chip):
    program = hr.load("conjugate_gradient")
    report = hr.jit(program, "rdu", chip=chip).profile()
    x, steps = hr.jit(program, "numpy")()
    assert report.kernel_calls == 1
    assert abs(report.outputs[1] - steps) <= 1
    np.testing.assert_allclose(report.outputs[0], x, atol=1e-4)


@pytest.mark.parametrize(
    "body",
    [
        "for i in step:\n        a, b = b, a + b * sum(a, n)",
        "for i in step:\n        for j in step:\n            a = a * 0.5 + b\n        b = softmax(a, n) + i",
        "while sum(a, n) > 1e9:\n        a = a / 2",
        "for i in none:\n        a = a + 1",
    ],
    ids=["a chain of carries", "nested", "a while with no trip", "a for with no trip"],
)
def test_loops_inside_a_kernel_give_the_meaning(body):
    text = f"""axis n = 40, step = 4, none = 0
def f(x: f32[n]) -> f32[n]:
    a, b = x / 9, sin(x)
    {body}
    return a - b
"""
    arrays = draw_inputs(program := graph(text))
    report = hr.jit(hr.parse(text), "rdu", chip="sn40l").profile(*arrays)
    assert_agrees(report.outputs, program, arrays)
    assert (report.kernel_calls, report.temporary_bytes) == (1, 0)


def test_nests_that_need_the_whole_chip_stay_apart():
    text = "axis m = 512, k = m, n = m\ndef f(a: f32[m, k], b: f32[k, n]) -> (f32[m, n], f32[k]):\n"
    lowered = hr.jit(hr.parse(text + "    return MM(a, b, k), sum(exp(MM(sin(a), full(1.0, m), m)) * b, n)\n"), "rdu")
    assert any("PCUs, and the chip has 64" in remark for remark in lowered.lower().remarks)


def test_nests_that_cannot_be_routed_together_are_launched_apart(monkeypatch):
    configure = backend.configure
    monkeypatch.setattr(
        backend,
        "configure",
        lambda launch, chip: Refusal("no route") if isinstance(launch, SpatialKernel) else configure(launch, chip),
    )
    report = hr.jit(hr.load("conjugate_gradient"), "rdu", sizes={"row": 8}).profile(check=True)
    assert report.error < 2e-4 < 1 < report.kernel_calls
    assert any("falls back to a launch for each nest: no route" in remark for remark in report.remarks)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("resident ", "resident a, ", "'a' cannot be resident"),
        ("resident ", "resident x_plus_step, ", "all or none of"),
        ("spatial metapipe", "spatial parallel", "`sequential` or a `metapipe`"),
    ],
)
def test_mistakes_in_a_saved_spatial_kernel(old, new, message):
    saved = hr.jit(hr.parse(example("conjugate_gradient")), "rdu").lower().ir()
    with pytest.raises(hr.Error, match=message):
        hr.parse(saved.replace(old, new))
