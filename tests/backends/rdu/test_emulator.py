"""The emulator's values, and its cycles against arithmetic."""

import dataclasses
import itertools

import headrace as hr
import pytest
from headrace.backends.rdu.sim import sampling, simulation
from headrace.ir.fabric.links import links_of
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from programs import programs
from simulated import three_stages, timed, tree_of
from support import EXAMPLES, RELATED_SIZES, assert_agrees, draw_inputs, example, graph

pytestmark = pytest.mark.sampled

PLASTICINE = hr.load_chip("plasticine")
STRIPS = example("strip_matmul", ".hrir")


@pytest.mark.parametrize(
    "options",
    [
        {"buffers": 2},
        *(
            pytest.param(each, marks=pytest.mark.thorough)
            for each in ({"fuse": False}, {"pipeline": False}, {"buffers": 1}, {"buffers": 3})
        ),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_give_the_meaning_in_the_same_cycles_every_time(name, options):
    axes = [axis.name for axis in graph(example(name)).axes if (name, axis.name) != ("conjugate_gradient", "col")]
    sizes = RELATED_SIZES.get(name) or dict(zip(axes[::-1], (13, 11, 7, 2, 2), strict=False))
    program = graph(example(name), sizes=sizes)
    arrays = dict(zip((each.name for each in program.inputs), draw_inputs(program), strict=True))
    reports = [
        hr.jit(hr.parse(example(name)), "rdu", sizes=sizes, tile=dict.fromkeys(axes, 5), **options).profile(
            inputs=arrays
        )
        for _ in range(2 if options == {"buffers": 2} else 1)
    ]
    assert_agrees(reports[0].outputs, program, list(arrays.values()))
    assert reports[0].cycles == reports[-1].cycles > 0


def test_a_producer_that_ignores_its_credits_overwrites_tiles_in_use(monkeypatch):
    assert hr.jit(hr.parse(STRIPS), "rdu").profile(check=True).error < 2e-4
    monkeypatch.setattr(simulation, "links_of", lambda loop: [dataclasses.replace(e, slots=99) for e in links_of(loop)])
    assert hr.jit(hr.parse(STRIPS), "rdu").profile(check=True).error > 0.5


def test_a_deadlock_says_who_waits_for_whom(monkeypatch):
    def without_credits(loop):
        return [dataclasses.replace(each, slots=0) if each.ref.name == "block" else each for each in links_of(loop)]

    monkeypatch.setattr(simulation, "links_of", without_credits)
    with pytest.raises(hr.Error, match="deadlocked") as caught:
        timed(STRIPS)
    assert "'multiply' waits for 'store_c' to free a slot of 'block'" in str(caught.value)
    assert "'store_c' waits for 'multiply' to fill 'block'" in str(caught.value)


@pytest.mark.parametrize("tiles", [1, 2, 9])
@pytest.mark.parametrize("units", list(itertools.permutations([1, 2, 4])), ids=str)
def test_three_stages_match_hand_arithmetic(tiles, units):
    # With free hops, a latency is the depth of the PCUs: one of 6 stages, or two where there is a sum across lanes.
    a, b, c = (120 // count + depth for count, depth in zip(units, (6, 6, 12), strict=True))
    for kind, expected in [("sequential", tiles * (a + b + c)), ("metapipe", a + b + c + (tiles - 1) * max(a, b, c))]:
        report = timed(three_stages(kind, tiles, units), {"network.hop_cycles": 0})
        tree = tree_of(report)
        assert tree["n by 1920"]["busy_cycles"] == expected
        after = tree["last"]["busy_cycles"] + tree["store_out"]["busy_cycles"]
        assert report.cycles == PLASTICINE.launch_cycles + expected + after


def test_hops_add_to_the_latency_and_the_arithmetic_still_holds():
    tree = tree_of(timed(three_stages("metapipe", 9, (2, 1, 4)), {"network.hop_cycles": 3}))
    a, b, c = (tree[name]["busy_cycles"] // 9 for name in "abc")
    assert b > 126 and (b - 126) % 3 == 0
    assert tree["n by 1920"]["busy_cycles"] == a + b + c + 8 * b
    assert tree["c"]["starved_cycles"] == a + b + 8 * (b - c)
    assert tree["a"]["blocked_cycles"] > 0 == tree["b"]["blocked_cycles"]


@pytest.mark.parametrize(
    ("text", "key", "half"),
    [
        (example("matmul"), "pcu.count", 32),  # nearly all PCUs multiply
        (STRIPS, "pmu.banks", 8),  # 4 PCUs take a vector of 16 words from each port in every cycle
        (STRIPS, "network.link_words", 8),
        (example("softmax"), "dram.channels", 2),  # two passes over DRAM, and little else
    ],
    ids=lambda each: each if isinstance(each, str) and len(each) < 30 else "",
)
def test_halving_what_a_program_is_bound_by_doubles_its_cycles(text, key, half):
    assert timed(text, {key: half}).cycles / timed(text).cycles == pytest.approx(2, rel=0.08)


def test_too_few_links_cost_parallelism_and_the_report_says_so():
    report = timed(example("matmul"), {"network.links": 1})
    assert report.cycles > 1.2 * timed(example("matmul")).cycles
    assert any("mapped again" in remark and "link" in remark for remark in report.remarks)


@pytest.mark.parametrize(
    ("setting", "resource"),
    [
        ({"pcu.count": 3}, "4 PCUs"),
        ({"dram.address_generators": 2}, "3 address generators"),
        ({"pmu.count": 3}, "PMUs"),
        ({"dram.capacity_bytes": 2**20}, "DRAM"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_resource_named(setting, resource):
    with pytest.raises(hr.Error, match=resource):
        timed(STRIPS, setting)


def test_a_long_body_is_cut_into_kernels_that_fit():
    text = "axis n = 64\ndef f(x: f32[n]) -> f32[n]:\n" + "    x = sin(x)\n" * 400 + "    return x\n"
    report = hr.jit(hr.parse(text), "rdu").profile(check=True)
    assert 1 < report.kernel_calls < 10 and report.error < 2e-4


@settings(max_examples=30, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(programs(), st.sampled_from([1, 3, 4]), st.sampled_from([8, 37, 64]))
def test_no_run_beats_the_bandwidth_or_the_peak_rate(generated, channels, size):
    chip = hr.load_chip("plasticine", {"dram.channels": channels, "launch_cycles": 0})
    report = hr.jit(hr.parse(generated.text), "rdu", chip=chip, sizes=dict.fromkeys("abc", size)).profile(
        timing_only=True
    )
    assert report.dram_bytes <= report.seconds * chip.dram.peak_bytes_per_second
    assert report.flops <= report.cycles * chip.pcu.count * chip.pcu.lanes * chip.pcu.stages


@pytest.mark.parametrize(("name", "published_seconds"), [("black_scholes", 2.33e-3), ("tpch_q6", 8.60e-3)])
def test_published_runtimes_with_one_channel(name, published_seconds):
    assert timed(example(name), {"dram.channels": 1}).seconds == pytest.approx(published_seconds, rel=0.15)


def test_a_matmul_uses_the_chip_without_beating_it():
    for chip, types, macs in (("plasticine", {}, 64 * 16), ("sn40l", {"a": "bf16", "b": "bf16"}, 1040 * 192)):
        report = timed(example("matmul"), chip=chip, types=types, sizes=dict.fromkeys("mkn", 4096 if types else 1024))
        assert 0.4 <= report.flops / (2 * macs * report.cycles) <= 1


def test_fusion_and_metapipelining_pay():
    unfused, fused = timed(example("softmax"), fuse=False), timed(example("softmax"))
    assert unfused.cycles >= 2.5 * fused.cycles
    assert fused.dram_bytes / fused.seconds >= 0.75 * PLASTICINE.dram.peak_bytes_per_second
    assert fused.kernels[0]["bottleneck"] == "DRAM"
    assert timed(example("attention"), pipeline=False).cycles >= 1.2 * timed(example("attention")).cycles


def test_the_strips_get_slower_with_one_slot():
    double, single = timed(STRIPS), timed(STRIPS.replace("@pmu * 2", "@pmu * 1"))
    assert (double.kernels[0]["units"]["pcu"], double.kernels[0]["bottleneck"]) == (4, "multiply")
    assert single.cycles > 1.05 * double.cycles


@pytest.mark.parametrize(("stride_bytes", "share"), [(64, 0.962), (1024, 0.961), (8192, 0.640), (65536, 0.099)])
def test_strides_through_gather_meet_the_dram_table(stride_bytes, share):
    text = f"""axis n = 8192, memory = n * {stride_bytes // 4}
def f(x: f32[memory]) -> f32:
    return sum(Gather(x, index(n) * {stride_bytes // 4}, over=memory), over=n)
"""
    report = timed(text, {"dram.channels": 1, "launch_cycles": 0})
    assert 8192 * 64 / report.seconds / 12.8e9 == pytest.approx(share, rel=0.1)


def test_timing_alone_computes_what_feeds_a_bound():
    function = hr.jit(hr.parse(example("decode")), "rdu", sizes={"kv": 512, "dim": 16}, tile={"kv": 64})
    short, long = (function.profile(inputs={"length": [n]}, timing_only=True) for n in (10, 512))
    assert short.dram_bytes < long.dram_bytes / 4
    assert short.cycles == function.profile(inputs={"length": [10]}).cycles


def test_timing_alone_computes_what_feeds_a_while():
    function = hr.jit(hr.parse(example("conjugate_gradient")), "rdu", sizes={"row": 32})
    quick, whole = function.profile(timing_only=True), function.profile()
    assert (quick.kernel_calls, quick.cycles) == (whole.kernel_calls, whole.cycles)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "sizes", "tile"),
    [
        ("attention", {"batch": 5, "head": 20, "seq": 256, "dim": 64}, {"seq": 128, "kv": 128, "head": 1, "batch": 1}),
        ("layernorm", {"token": 8003, "model": 512}, {"token": 32}),
    ],
)
def test_a_sample_of_the_iterations_gives_the_cycles_of_them_all(name, sizes, tile, monkeypatch):
    monkeypatch.setattr(sampling, "_LEAST_FIRINGS", 100)
    monkeypatch.setattr(sampling, "_LEAST_DRAM_SWEEPS", 2)
    runs = []
    simulate = sampling.simulate
    monkeypatch.setattr(sampling, "simulate", lambda *each: runs.append(each[2:]) or simulate(*each))
    function = hr.jit(hr.parse(example(name)), "rdu", sizes=sizes, tile=tile)
    quick, whole = function.profile(timing_only=True), function.profile()
    assert len(runs) >= 3 and all(runs)
    assert quick.cycles == pytest.approx(whole.cycles, rel=0.01)
    assert (
        (quick.dram_bytes, quick.flops) == (whole.dram_bytes, whole.flops) == (function.lower().dram_bytes, whole.flops)
    )


def test_energy_is_mostly_dram_for_a_copy():
    report = timed("axis n = 100_000\ndef f(x: f32[n]) -> f32[n]:\n    return x\n")
    (kernel,) = report.kernels
    openings = (1 - kernel.row_hit_rate) * report.transferred_bytes / 64
    picojoules = {"compute": 0, "sram": 200_000 * 2 * 5, "dram": 200_000 * 640, "dram_rows": openings * 9840}
    assert report.energy_breakdown == pytest.approx({k: each * 1e-12 for k, each in picojoules.items()}, rel=0.01)
    assert openings >= 800_000 / 8192 and report.energy_joules == sum(report.energy_breakdown.values())


def test_only_its_owner_may_read_a_state():
    text = three_stages("metapipe", 2, (1, 1, 1)).replace("x + 1.0", "x + total")
    with pytest.raises(hr.Error, match="only the stage that updates 'total'"):
        timed(text)


def test_the_code_is_the_mapping():
    code = hr.jit(hr.parse(STRIPS), "rdu").lower().code()
    assert "matrix multiply: 2 x 2 PCUs; a tile takes 32768 + " in code
    assert all(f"fills {name} * 2 in" in code for name in ("a_strip", "b_strip", "block"))


SLICES_IN_A_LOOP = """axis l = 8, c = 12
def f(x: f32[l, c], s: f32[c]) -> f32[c]:
    for i in l:
        s += Gather(x, i, over=l)
    return s
"""
SHIFTED_OUT = "axis n = 400_000\ndef f(x: f32[n]) -> f32[n]:\n    return Gather(x, index(n) - 200_000, over=n)\n"


@pytest.mark.parametrize(("text", "tile"), [(SLICES_IN_A_LOOP, {}), (SHIFTED_OUT, {"n": 512})], ids=["loop", "gather"])
def test_timing_alone_reuses_nothing_that_differs(text, tile):
    function = hr.jit(hr.parse(text), "rdu", tile=tile)
    assert function.profile(timing_only=True).cycles == function.profile().cycles


def test_gathered_rows_are_bound_by_the_coalescing_units_when_there_are_few():
    text = """axis t = 512, v = 4096, d = 1024
def f(table: f32[v, d]) -> f32[t, d]:
    return Gather(table, index(t) * 7, over=v)
"""
    few, many = (timed(text, {"dram.coalescing_units": units, "launch_cycles": 0}, "sn40l") for units in (1, 50))
    assert few.kernels[0]["bottleneck"] == "coalescing units"
    assert few.cycles > 3 * many.cycles


def test_arithmetic_in_a_matrix_stage_is_paid_for():
    product = "dot f32(a_strip, b_strip over k)"
    text = STRIPS.replace("k = 128", "k = 16").replace(product, "tanh(" * 90 + product + ")" * 90)
    report = timed(text)
    assert report.flops <= report.cycles * 4 * 16 * 6


def test_many_reductions_are_cut_into_kernels_that_fit():
    text = """axis a = 7, b = 2, c = 5
def f(x: f32[c], y: f32[a, b, c], z: f32[c, a]) -> (f32[a], f32[a], f32[c, a]):
    spread = MM(layernorm(z, over=a, eps=0.1), z, over=a)
    best = Reduce(argmax, MM(rmsnorm(x, over=c, eps=0.1), y, over=c), over=b) * 0.5
    mixed = sum(dropout(softmax(y, over=(c, b)), 0.3, 5, over=(c, b)) * spread, over=(c, b))
    return dropout(softmax(mixed, over=a), 0.3, 5, over=a), best, z
"""
    assert hr.jit(hr.parse(text), "rdu", tile={"a": 2, "b": 2, "c": 1}, buffers=3).profile(check=True).error < 2e-4
