"""A chip's area, units that a schedule pins, and a published design with its mapping."""

import headrace as hr
import ml_dtypes
import numpy as np
import pytest
import rdu as published
from simulated import timed, tree_of
from support import example

STRIPS = example("strip_matmul", ".hrir")


def area(settings):
    return hr.load_chip("plasticine", settings).area_mm2


def test_plasticine_has_its_published_area():
    assert timed(example("softmax")).area_mm2 == pytest.approx(112.8, abs=0.05)
    assert timed(example("softmax"), chip="sn40l").area_mm2 is None


@pytest.mark.parametrize(
    ("settings", "saved"),
    [
        ({"pcu.count": 32}, 32 * 0.849),
        ({"pmu.count": 32}, 32 * 0.532),
        ({"pcu.stages": 3}, 64 * 0.766 / 2),
        ({"pcu.lanes": 8}, 64 * (0.766 + 0.082) / 2),
        ({"pmu.bank_bytes": 8192}, 64 * 0.477 / 2),
        ({"dram.channels": 2}, 5.616 / 2),
    ],
    ids=str,
)
def test_half_of_a_part_saves_half_of_its_published_area(settings, saved):
    assert area({}) - area(settings) == pytest.approx(saved, abs=0.01)


def test_an_area_is_given_whole_or_not_at_all():
    with pytest.raises(hr.Error, match=r"has no 'area\.function_unit_mm2'"):
        hr.load_chip("sn40l", {"area.channel_mm2": 1.0})


def pinned(words):
    assert STRIPS.count("@multiply * 4:") == 1
    return STRIPS.replace("hrir 1", "hrir 2").replace("@multiply * 4:", f"@multiply {words}:")


@pytest.mark.parametrize(("words", "count"), [("* 1", 1), ("* 6", 6), ("* 2 * 4", 8), ("* 2 * 2 * 2", 8)])
def test_a_stage_gets_the_units_that_it_is_pinned_to(words, count):
    function = hr.jit(hr.parse(pinned(words)), "rdu")
    report = function.profile(check=True)
    assert tree_of(report)["multiply"]["units"]["pcu"] == count and report.error < 2e-4
    assert f"@multiply {words}:" in function.lower().ir()


def test_twice_the_units_take_half_the_cycles():
    one, two = (tree_of(timed(pinned(f"* {count}")))["multiply"]["busy_cycles"] for count in (1, 2))
    assert one / two == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (pinned("* 65"), "PCUs"),
        (pinned("* 1 * 1 * 1 * 1"), "rows . columns . depth"),
        (pinned("* 0"), "at least"),
    ],
    ids=["too many", "four sides", "none"],
)
def test_a_pin_that_cannot_be_is_refused_at_its_place(text, message):
    with pytest.raises(hr.Error, match=message) as caught:
        timed(text)
    assert caught.value.span is not None


@pytest.mark.parametrize("hidden", [1024, *(pytest.param(each, marks=pytest.mark.thorough) for each in (1536, 2048))])
def test_the_large_lstms_take_their_published_time(hidden):
    steps, hu, ru, microseconds = published.LSTMS[hidden]
    assert published.lstm_step_cycles(hidden, steps, hu, ru) * steps / 1000 == pytest.approx(microseconds, rel=0.1)


def test_the_lstm_is_an_lstm():
    def narrow(array):
        return array.astype(np.float32).astype(ml_dtypes.float8_e4m3fn)

    def sigmoid(array):
        return 1 / (1 + np.exp(-array))

    generator, hidden, steps = np.random.default_rng(0), 64, 4
    x = narrow(generator.standard_normal((steps, hidden)))
    weights = narrow(generator.standard_normal((4, hidden, 2, hidden)) / 8)
    c, h = np.zeros(hidden), np.zeros(hidden)
    for step in x.astype(float):
        i, f, g, o = np.einsum("ghsd,sd->gh", weights.astype(float), np.stack([step, h]))
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        h = narrow(sigmoid(o) * np.tanh(c)).astype(float)
    program, chip = published.pinned_lstm(hidden, steps, 4, 1)
    assert np.array_equal(hr.jit(program, "rdu", chip=chip)(x, *weights), h)
