"""The order of a kernel's tiles and stages: chosen by passes, printed, read back and edited."""

import re

import headrace as hr
import pytest
from support import SEVERAL_PRODUCTS, assert_agrees, draw_inputs, example, graph

pytestmark = pytest.mark.sampled

LARGE = {"batch": 4, "head": 16, "seq": 4096, "dim": 128}
CASES = {
    "attention": (LARGE, "grid persistent, pair seq"),
    "linear_gelu": ({"m": 8192, "k": 4096, "n": 8192}, "grid persistent, swizzle 8"),
    "decode": ({}, "grid reverse"),
}


def for_hopper(text, **options):
    return hr.jit(hr.parse(text), target="hopper", **options).lower()


def small_attention():
    return for_hopper(example("attention"), sizes={"head": 2, "seq": 130}, tile={"seq": 64, "kv": 64}).ir()


@pytest.mark.parametrize("name", CASES)
def test_it_prints_and_parses_back(name):
    sizes, grid = CASES[name]
    text = for_hopper(example(name), sizes=sizes).ir()
    assert grid in text
    assert for_hopper(text).ir() == text


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("after", ["tile", "metapipeline", "storage"])
def test_a_file_of_version_1_gets_the_same_plan(name, after):
    lowered = for_hopper(example(name), sizes=CASES[name][0])
    old = re.sub(r"^ +grid .*\n| (early|late)(?=:)", "", lowered.ir(after), flags=re.MULTILINE)
    assert for_hopper(old.replace("hrir 2", "hrir 1")).plan() == lowered.plan()


def test_tiles_that_all_run_together_need_no_bands():
    assert "swizzle" not in for_hopper(example("linear_gelu"), sizes={"m": 1024, "k": 4096, "n": 1024}).ir()


def test_a_loop_that_depends_on_its_order_is_not_pipelined():
    old = re.sub(r"^ +grid .*\n| (early|late)(?=:)", "", small_attention(), flags=re.MULTILINE)
    decaying = old.replace("hrir 2", "hrir 1").replace("weights_v * repair +", "weights_v * 0.5 +")
    assert "* 0.5" in decaying and " late" not in for_hopper(decaying).ir()


def test_a_choice_that_is_overruled_is_not_reported():
    text = for_hopper(example("attention"), sizes=LARGE).explain()
    assert "persistent" in text and "start first" not in text


def test_an_edited_grid_is_kept():
    text = for_hopper(example("attention"), sizes=LARGE).ir("tile").replace("grid reverse", "grid coarsen 2, pair head")
    assert "grid coarsen 2, pair head\n" in for_hopper(text).ir()


def test_a_file_of_version_2_is_taken_as_it_is():
    plain = re.sub(r"^ +grid .*\n| (early|late)(?=:)", "", small_attention(), flags=re.MULTILINE)
    assert for_hopper(plain).ir() == plain


@pytest.mark.parametrize("case", SEVERAL_PRODUCTS)
def test_any_number_of_products_are_pipelined(case):
    text, early, late = SEVERAL_PRODUCTS[case]
    schedule = for_hopper(text, tile={"s": 64, "t": 64}).ir()
    assert (schedule.count(" early:"), schedule.count(" late:")) == (early, late)
    arrays = draw_inputs(program := graph(text))
    assert_agrees(hr.jit(hr.parse(schedule), backend="numpy")(*arrays), program, arrays)


def test_what_has_no_room_is_recorded():
    text = for_hopper(SEVERAL_PRODUCTS["two attentions"][0], sizes={"t": 1024}, tile={"s": 64, "t": 128}).explain()
    assert re.search(r"not '\w+' early, .*: a row's tiles would take [\d,]+ bytes", " ".join(text.split()))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("grid reverse", "grid revers", "did you mean 'reverse'"),
        ("grid reverse", "grid coarsen 0", "at least 1"),
        ("grid reverse", "grid pair kv", "not an index of the grid"),
        (" early:", ":", "at least one `early` stage and one `late`"),
        (" early:", " late:", "at least one `early` stage and one `late`"),
        ("load_k @loader", "load_k @loader early", "fills one buffer with a plain product"),
        ("grid reverse", "grid pair seq, pair head", "'pair' twice"),
        ("weights_v * repair +", "weights_v * 0.5 +", "'weights_v' depends on the order"),
        ("weights_v * repair +", "1.0 +", "'weights_v' depends on the order"),
        ("weights_v * repair +", "weights_v +", "'weights_v' depends on the order"),
        ("next total = total *", "next total = tanh(total) *", "'total' depends on the order"),
        ("metapipe kv", "sequential kv", "only a `metapipe`"),
    ],
)
def test_a_broken_edit_gets_a_located_error(old, new, message):
    text = small_attention()
    assert old in text
    with pytest.raises(hr.Error) as caught:
        for_hopper(text.replace(old, new))
    assert message in str(caught.value) and caught.value.span
