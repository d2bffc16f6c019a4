"""The DRAM models: against DRAMsim3's figures, against each other and against hand arithmetic."""

import dram as traffic
import numpy as np
import pytest
from headrace.backends.rdu.chip import PRESETS, load_chip
from headrace.backends.rdu.dram import Memory
from headrace.backends.rdu.dram.addresses import locate
from headrace.backends.rdu.dram.bursts import Block, bursts_of
from hypothesis import given, settings
from hypothesis import strategies as st

KIB, MIB = traffic.KIB, traffic.MIB
ONE_CHANNEL = load_chip("plasticine", {"dram.channels": 1})
TABLE = traffic.dramsim3_table(2048)


def fraction(chip, *streams):
    return traffic.run_model(chip, streams).fraction_of_peak


def assert_models_agree(chip, *streams):
    fast, plain = traffic.run_model(chip, streams), traffic.run_yardstick(chip, streams)
    assert fast.fraction_of_peak == pytest.approx(plain.fraction_of_peak, rel=0.1)
    assert fast.row_hit_rate == pytest.approx(plain.row_hit_rate, abs=0.05)


@pytest.mark.parametrize("run", [traffic.run_model, traffic.run_yardstick])
@pytest.mark.parametrize("pattern", TABLE)
def test_the_dramsim3_table(pattern, run):
    streams, published = TABLE[pattern]
    rates = run(ONE_CHANNEL, streams)
    assert rates.fraction_of_peak == pytest.approx(published.fraction_of_peak, rel=0.1)
    assert rates.row_hit_rate == pytest.approx(published.row_hit_rate, abs=0.02)


@pytest.mark.parametrize("is_write", [False, True])
@pytest.mark.parametrize("stride_kib", [0.125, 2, 3, 4, 6, 12, 16, 32, 32.0625, 64.5, 65, 72, 128, -16])
def test_the_models_agree_on_strides(stride_kib, is_write):
    addresses = 2**33 + np.arange(1024) * int(stride_kib * KIB)
    assert_models_agree(ONE_CHANNEL, traffic.Stream([addresses], is_write))


@pytest.mark.parametrize("width_bytes, pitch_bytes", [(64, 4096), (128, 2**15), (400, 4000), (1024, 2**16)])
def test_the_models_agree_on_tiles(width_bytes, pitch_bytes):
    assert_models_agree(ONE_CHANNEL, traffic.tiles(64, width_bytes, pitch_bytes, 2048 // width_bytes))


@pytest.mark.parametrize("preset, channels", [("plasticine", 3), ("plasticine", 4), ("sn40l", 1), ("sn40l", 3)])
def test_the_models_agree_on_other_memories(preset, channels):
    chip, count = load_chip(preset, {"dram.channels": channels}), 2048 * channels
    assert_models_agree(chip, traffic.contiguous(0, count * 64, 64 * KIB))
    assert_models_agree(chip, traffic.tiles(256, 256, 16 * KIB, count // 1024))
    assert_models_agree(chip, traffic.strided(64 * KIB, count // 2))


def test_the_models_agree_on_a_copy_between_banks():
    source, target = traffic.contiguous(0, 128 * KIB, 64 * KIB), traffic.contiguous(16 * KIB, 128 * KIB, 64 * KIB, True)
    assert_models_agree(ONE_CHANNEL, source, target)


@pytest.mark.parametrize("run", [traffic.run_model, traffic.run_yardstick])
def test_row_hits_go_first_but_only_within_the_queue(run):
    eight_rows_in_turn = traffic.Stream([np.add.outer(np.arange(128) * 64, np.arange(8) * 64 * KIB).ravel()])
    short_queue = load_chip(ONE_CHANNEL, {"dram.read_queue_bursts": 2})
    assert run(ONE_CHANNEL, [eight_rows_in_turn]).row_hit_rate > 0.8
    assert run(short_queue, [eight_rows_in_turn]).row_hit_rate == 0


@pytest.mark.parametrize("run", [traffic.run_model, traffic.run_yardstick])
@pytest.mark.parametrize(
    "changes, stride_kib, expected",
    [
        ({"dram.t_faw": 48}, 8, 16 / 48),
        ({"dram.t_rrd": 10}, 8, 4 / 10),
        ({"dram.t_ras": 69}, 64, 4 / 80),
        ({"dram.banks": 2}, 8, 2 * 4 / 39),
        ({"dram.t_rfc": 250, "dram.t_refi": 1000}, 1, 0.75),
    ],
)
def test_the_rate_follows_the_timing_parameters(changes, stride_kib, expected, run):
    chip = load_chip(ONE_CHANNEL, {"dram.t_rfc": 0, **changes})
    assert run(chip, [traffic.strided(stride_kib * KIB, 1024)]).fraction_of_peak == pytest.approx(expected, rel=0.06)


def test_the_latency_of_one_burst():
    memory = Memory(load_chip(ONE_CHANNEL, {"dram.t_rfc": 0, "clock_ghz": 0.8}))  # a cycle is a memory clock
    (batch,) = memory.batches(Block(0, (), (), 4))
    assert memory.serve(batch, False, 100) == 100 + 11 + 11 + 11 + 4
    assert memory.serve(batch, False, 200) == 200 + 11 + 4
    assert (memory.bursts, memory.row_hits) == (2, 1)


@pytest.mark.parametrize("count", range(1, 8))
@pytest.mark.parametrize("preset, total_bytes", [("plasticine", 2 * MIB), ("sn40l", 16 * MIB)])
def test_long_streams_come_near_the_peak(preset, total_bytes, count):
    chip = load_chip(preset)
    assert 0.87 < fraction(chip, *traffic.arrays(chip, count, total_bytes, MIB)) < 1


@pytest.mark.parametrize("preset", PRESETS)
def test_tiles_of_any_pitch_use_all_channels(preset):
    chip = load_chip(preset)
    for power in range(10, 21, 2):
        assert fraction(chip, traffic.tiles(1024, KIB, 2**power, 4)) > 0.8


@pytest.mark.parametrize("channels", [1, 2, 3, 7, 50])
def test_every_row_holds_a_row_of_bursts(channels):
    dram = load_chip("plasticine", {"dram.channels": channels}).dram
    channel, bank, row = locate(2**40 * channels + np.arange(channels * 8 * 128 * 3), dram)
    assert set(np.bincount(((row - row.min()) * channels + channel) * 8 + bank)) == {128}


def test_one_channel_has_the_textbook_address_bits():
    address = 5 << 16 | 3 << 13 | 77 << 6
    assert [each.item() for each in locate(np.array([address // 64]), ONE_CHANNEL.dram)] == [0, 3, 5]


@st.composite
def blocks(draw):
    """A slice of a dense array, with its axes in any order, some reversed or broadcast."""
    element_bytes = stride = draw(st.sampled_from([0.5, 1, 2, 4]))
    axes = []
    for size in draw(st.lists(st.integers(1, 20), max_size=3)):
        stride *= draw(st.sampled_from([1, 1, 3, 40]))
        axes.append((size, stride * draw(st.sampled_from([1, 1, -1, 0]))))
        stride *= size
    axes = draw(st.permutations(axes))
    start = 2**34 + draw(st.integers(0, 10**5)) * element_bytes
    return Block(start, tuple(size for size, _ in axes), tuple(stride for _, stride in axes), element_bytes)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(blocks())
def test_a_tile_needs_the_bursts_of_its_elements(block):
    addresses = np.array(block.start)
    for size, stride in zip(block.shape, block.strides, strict=True):
        addresses = np.add.outer(addresses, np.arange(size) * stride)
    assert bursts_of(block, ONE_CHANNEL.dram).each().tolist() == np.unique(addresses // 64).tolist()


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.sampled_from([1, 3, 50]), st.lists(st.tuples(blocks(), st.booleans(), st.integers(0, 50)), max_size=5))
def test_nothing_beats_the_peak_or_changes_between_runs(channels, requests):
    chip = load_chip(ONE_CHANNEL, {"dram.channels": channels})

    def finishes():
        memory, now, latest = Memory(chip), 0, 0
        for block, is_write, wait_cycles in requests:
            now += wait_cycles
            for batch in memory.batches(block):
                finish = memory.serve(batch, is_write, now)
                latest = max(latest, finish)
                assert batch.bursts * 64 <= (finish - now) * 12.8 * channels
                assert memory.bursts * 64 <= latest * 12.8 * channels
                assert 0 <= memory.row_hits <= memory.bursts
                yield finish

    assert list(finishes()) == list(finishes())


def test_gathers_merge_only_within_the_window():
    def count(addresses):
        return sum(batch.bursts for batch in Memory(ONE_CHANNEL).batches(addresses))

    assert count(np.arange(16_000) * 4) == 1000
    assert count(np.tile([0, 4096], 32)) == 2
    assert count(np.tile(np.arange(100) * 64, 2)) == 200


def test_an_empty_transfer_has_no_batches():
    memory = Memory(ONE_CHANNEL)
    assert memory.batches(Block(0, (3, 0), (64, 4), 4)) == memory.batches(np.array([], np.int64)) == []
