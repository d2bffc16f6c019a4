"""Every cycle, byte and joule of a simulation is accounted for.

HEADRACE_ACCOUNTS sets how many generated programs are tried on each chip.
"""

import os
import re

import headrace as hr
import pytest
from hazards import hazard
from headrace.backends.rdu.chip import PRESETS
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from programs import programs
from simulated import three_stages, timed, tree_of
from support import QUICK_FIRST, TINY_LLAMA, example, headrace

pytestmark = pytest.mark.sampled

COUNT = int(os.environ.get("HEADRACE_ACCOUNTS", "16"))
LARGE = {"batch": 4, "head": 16, "dim": 128}
CAUSES = {"compute", "dram", "coalescing", "ports", "links", "latency", "fill_and_drain", "imbalance", "launch"}
COLUMN = "axis r = 4096, c = 1024\ndef f(x: f32[r, c]) -> f32[r]:\n    return Gather(x, 0, over=c) * 2\n"


def nodes(tree):
    return [tree, *(node for child in tree["children"] for node in nodes(child))]


def assert_adds_up(report):
    """To the cycle, but for the rounding of a mean over calls."""
    kernels = [each for each in report.to_dict()["kernels"] if each["calls"]]
    for kernel in kernels:
        assert set(kernel["breakdown"]) == CAUSES and min(kernel["breakdown"].values()) >= 0
        assert sum(kernel["breakdown"].values()) == kernel["cycles"]
        for node in nodes(kernel["stages"]):
            counts = [node[f"{state}_cycles"] for state in ("busy", "starved", "blocked", "idle")]
            assert min(counts) >= 0 and sum(counts) == pytest.approx(
                kernel["cycles"] * kernel["calls"], abs=kernel["calls"]
            )
    assert sum(report.energy_breakdown.values()) == pytest.approx(report.energy_joules)
    assert report.transferred_bytes >= report.dram_bytes


@pytest.mark.parametrize("chip", PRESETS)
@pytest.mark.parametrize(
    "options",
    [{}, *(pytest.param({name: False}, marks=pytest.mark.thorough) for name in ("fuse", "pipeline", "loop_kernels"))],
    ids=str,
)
@pytest.mark.parametrize("name", [*QUICK_FIRST, "llama"])
def test_the_books_of_an_example_balance(name, options, chip):
    assert_adds_up(timed(example(name), chip=chip, sizes=TINY_LLAMA if name == "llama" else None, **options))


@pytest.mark.parametrize("chip", PRESETS)
@settings(max_examples=COUNT // 2, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(programs(), st.lists(st.sampled_from([5, 37, 64, 200]), min_size=3, max_size=3), st.booleans())
def test_the_books_of_a_generated_program_balance(chip, generated, sizes, pipeline):
    assert_adds_up(timed(generated.text, chip=chip, sizes=dict(zip("abc", sizes, strict=True)), pipeline=pipeline))


@pytest.mark.parametrize("chip", PRESETS)
@pytest.mark.parametrize("seed", range(COUNT // 2))
def test_the_books_balance_with_tiles_and_shards(seed, chip):
    case = hazard(seed)
    assert_adds_up(timed(case.text, chip=chip, **case.options))


@pytest.mark.parametrize("units", [(1, 2, 4), (2, 1, 4), (4, 2, 1)], ids=str)
def test_the_causes_match_hand_arithmetic(units):
    report = timed(three_stages("metapipe", 9, units), {"network.hop_cycles": 0})
    causes, tree = report.kernels[0].breakdown, tree_of(report)
    a, b, c = (120 // count + depth for count, depth in zip(units, (6, 6, 12), strict=True))
    # The slowest stage fires nine times on the critical path, and each other once.
    assert causes["fill_and_drain"] == a + b + c - max(a, b, c)
    assert causes["compute"] == 9 * 120 + 1
    assert causes["launch"] == hr.load_chip("plasticine").launch_cycles
    assert causes["imbalance"] == causes["links"] == 0
    assert tree["a"]["idle_cycles"] >= causes["launch"] + b + c


def test_what_is_bound_by_memory_or_links_says_so():
    (copy,) = timed(example("pythagoras")).kernels
    assert copy.breakdown["dram"] > 0.9 * copy.cycles and (copy.bottleneck, copy.short_of) == ("DRAM", "channels")
    sharded = timed(example("matmul"), {"link.gigabytes_per_second": 1}, shard={"k": 4})
    assert_adds_up(sharded)
    assert sum(each.breakdown["links"] for each in sharded.kernels) > 0.8 * sharded.cycles


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("chip", "length"),
    [
        ("sn40l", 4096),
        *(
            pytest.param(*each, marks=pytest.mark.thorough)
            for each in (("sn40l", 6000), ("plasticine", 4096), ("plasticine", 6000))
        ),
    ],
)
def test_a_masks_saving_is_real(chip, length):
    causal, full = (
        timed(example("attention"), chip=chip, entry=e, sizes=LARGE | {"seq": length}) for e in ("causal", "full")
    )
    assert causal.cycles <= 0.68 * full.cycles
    assert causal.kernels[0].breakdown["imbalance"] < 0.02 * causal.cycles


def test_copies_that_end_apart_are_charged_for_it():
    text = hr.jit(hr.parse(example("attention")), "rdu", sizes={"head": 1}, tile={"seq": 256, "kv": 64}).lower().ir()
    text = re.sub(r"(kernel causal:\n)(  grid .*\n)?", r"\1  grid copies 2\n", text).replace("hrir 1", "hrir 2")
    report = timed(re.sub(r"(state .*) \* 2", r"\1", text))
    (kernel,) = report.kernels
    first, last = sorted(kernel.stages.copy_cycles)
    assert last > 1.5 * first and kernel.breakdown["imbalance"] == pytest.approx((last - first) / 2, abs=len(CAUSES))
    assert "2, busy for" in str(report)


def test_whole_bursts_are_counted_beside_useful_bytes():
    report = timed(COLUMN)
    assert (report.dram_bytes, report.transferred_bytes) == (2 * 4096 * 4, 4096 * 64 + 4096 * 4)
    assert report.kernels[0].transferred_bytes == report.transferred_bytes


@pytest.mark.parametrize("tile", [{}, {"r": 25, "c": 2051}], ids=["whole rows", "odd tiles"])
def test_four_bits_move_half_the_bytes_of_eight(tile):
    text = "axis r = 251, c = 4099\ndef f(x: T[r, c]) -> T[r, c]:\n    return x ^ 1\n"
    four, eight = (timed(text.replace("T", each), tile=tile) for each in ("i4", "i8"))
    assert_adds_up(four)
    assert (four.dram_bytes, eight.dram_bytes) == (251 * 4099, 2 * 251 * 4099)
    assert four.transferred_bytes == pytest.approx(eight.transferred_bytes / 2, rel=0.07)
    assert four.energy_breakdown["dram"] == pytest.approx(eight.energy_breakdown["dram"] / 2, rel=0.07)


def test_gathered_rows_and_links_count_half_bytes():
    head = "axis v = 1000, t = 64, c = 1024\ndef f(x: u4[v, c]) -> "
    rows = timed(head + "u4[t, c]:\n    return Gather(x, index(t) * 7 % 1000, over=v)\n")
    assert rows.dram_bytes == rows.transferred_bytes == 2 * 64 * 512
    turned = timed(head + "u4[v, c]:\n    return Gather(x, 999 - index(v), over=v)\n", shard={"v": 2})
    assert [each.link_bytes for each in turned.collectives] == [500 * 512]


def test_opening_rows_costs_energy():
    strided, streamed = (timed(text).energy_breakdown for text in (COLUMN, example("pythagoras")))
    assert strided["dram_rows"] / strided["dram"] > 5 * streamed["dram_rows"] / streamed["dram"] > 0


def test_a_bottleneck_names_what_is_short():
    (kernel,) = timed(example("matmul"), {"pmu.count": 8}).kernels
    assert (kernel.bottleneck, kernel.short_of) == ("a_b, short of PMUs", "PMUs")


@pytest.mark.thorough
@pytest.mark.parametrize(
    "line", ["matmul --set pmu.count=8", "softmax", pytest.param("attention --chip sn40l", marks=pytest.mark.thorough)]
)
def test_each_advised_gain_is_what_the_changed_chip_gives(line):
    def cycles(flags):
        return int(
            re.search(r"cycles +([\d,]+)", headrace(f"run {flags} --backend rdu --timing-only"))[1].replace(",", "")
        )

    advice = re.findall(r"([\d.]+) times as fast.*\n +(--.*)", headrace(f"explain {line} --backend rdu"))
    now = cycles(line)
    assert len(advice) >= 5
    for gain, flags in advice:
        own = line.split(" --set")[0] if "pmu.count" in flags else line
        assert float(gain) == pytest.approx(now / cycles(f"{own} {flags}"), abs=0.005)


def test_a_pipeline_that_never_drains_is_put_down_to_compute():
    report = timed(example("attention"), entry="full", sizes={"seq": 256, "head": 60}, tile={"kv": 128, "head": 1})
    (kernel,), tree = report.kernels, tree_of(report)
    on_chip = kernel.breakdown["compute"] + kernel.breakdown["latency"]
    assert on_chip >= 0.95 * max(tree[name]["busy_cycles"] for name in ("scores_unscaled", "weights_v"))
    assert kernel.breakdown["fill_and_drain"] < 0.05 * kernel.cycles
    assert max(tree[name]["idle_cycles"] for name in ("load_k", "load_v")) < 0.05 * kernel.cycles


def test_tiles_too_small_for_the_channels_are_bound_by_latency():
    (kernel,) = timed(example("pythagoras"), sizes={"n": 20_000}, tile={"n": 64}).kernels
    assert (kernel.bottleneck, kernel.short_of) == ("DRAM latency", "larger tiles")


@pytest.mark.thorough
def test_short_collectives_are_bound_by_the_links_latency():
    text = headrace("explain conjugate_gradient --backend rdu --chip sn40l --shard col=2")
    assert "bottleneck links, short of faster links" in text
    assert float(re.search(r"half the links' latency: ([\d.]+)", text)[1]) > 1.3
