"""Generated TPU kernels: lowered without a TPU, and run in Pallas' race-detecting interpreter."""

import contextlib
import io
import re

import headrace as hr
import jax
import numpy as np
import pytest
from headrace.backends.xla.tpu.memory import Channel
from jax.experimental.pallas import tpu as pltpu
from support import QUICK_FIRST, assert_agrees, attention_over, draw_inputs, example, graph

pytestmark = pytest.mark.sampled

ATTENTION, MATMUL, SOFTMAX = example("attention"), example("matmul"), example("softmax")
FULL = ATTENTION.partition("def causal")[0]
SMALL_TILES = {"seq": 32, "kv": 16}


@pytest.fixture(autouse=True)
def on_the_cpu():
    """The interpreter calls back to Python for every access, which is slow from an accelerator."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def rows(formula, dtype="f32", result="r, c"):
    head = f"def f(x: {dtype}[r, c], y: {dtype}[r, c]) -> {dtype}[{result}]:"
    return f"axis r = 11, c = 300\n{head}\n    return {formula}\n"


def attention(parameter, weights):
    return attention_over("b = 2, s = 24, t = 40, d = 8", parameter, weights)


CASES = {
    "softmax": (SOFTMAX, {"rows": 16, "cols": 256}, {}),
    "softmax in ragged tiles": (SOFTMAX, {"rows": 11, "cols": 300}, {"tile": {"rows": 8, "cols": 128}, "buffers": 3}),
    "full attention": (FULL, {"head": 2, "seq": 16, "kv": 48}, {"tile": {"kv": 32}}),
    "ragged attention": (FULL, {"head": 1, "seq": 37, "kv": 43, "dim": 20}, {"tile": SMALL_TILES}),
    "a window, and a gap before it": (
        example("window_cap").replace("(back < window)", "((back < 12) | (index(kv) < 2))"),
        {"head": 1, "seq": 70},
        {"tile": SMALL_TILES},
    ),
    "dropout": (example("dropout_attention"), {"head": 1, "seq": 32}, {"tile": SMALL_TILES}),
    "decoding one query": (example("decode"), {"head": 1, "group": 1, "kv": 40}, {"tile": {"kv": 16}}),
    "lengths at run time": (
        attention("n: i32[b] = 21 * index(b)", "masked_softmax(scores, index(t) < n, over=t)"),
        {},
        {"tile": {"t": 16}, "buffers": 3},
    ),
    "a mask": (attention("mask: bool[s, t]", "masked_softmax(scores, mask, over=t)"), {"b": 1}, {}),
    "a product": (MATMUL, {"m": 9, "k": 400, "n": 20}, {"tile": {"k": 128}, "buffers": 3}),
    "a product, one slot": (MATMUL, {"m": 8, "k": 256, "n": 8}, {"tile": {"k": 128}, "pipeline": False}),
    "a norm into a product": (example("rmsnorm_mm"), {"token": 5, "model": 200, "hidden": 9}, {"tile": {"model": 128}}),
    "a loss": (example("linear_cross_entropy"), {"token": 7, "model": 16, "vocab": 40}, {"tile": {"vocab": 16}}),
    "scalars": (
        "axis n = 3\ndef f(x: bf16[n], w: f32) -> (f32, bool):\n    return sum(exp(x), n) / w, w > 0\n",
        {},
        {},
    ),
    "a slice at run time": (rows("Gather(x, cast(Gather(y, (0, 0), (r, c)) + 2, i32), r)", result="c"), {}, {}),
    "integers": (rows("(x - 5) // (y - 3) + (x - 4) % (y - 6) + (~x & y) + cast(~(x > y), i32)", "i32"), {}, {}),
}


@contextlib.contextmanager
def interpreter(copies="on_wait"):
    """Memory starts as NaN, two cores share a parallel grid, and a DMA happens as late, or as early, as it may."""
    parameters = pltpu.InterpretParams(
        detect_races=True, uninitialized_memory="nan", num_cores_or_threads=2, dma_execution_mode=copies
    )
    try:
        with pltpu.force_tpu_interpret_mode(parameters), contextlib.redirect_stdout(io.StringIO()) as printed:
            yield
            jax.effects_barrier()
        assert "RACE DETECTED" not in printed.getvalue(), "there was a race"
    finally:
        pltpu.reset_tpu_interpret_mode_state()


def check_generated(text, sizes, copies="on_wait", source=None, **options):
    program = graph(source or text, sizes=sizes)
    arrays = draw_inputs(program)
    with interpreter(copies):
        function = hr.jit(hr.parse(text), target="tpu", **options)
        lowered = function.lower(*arrays)
        assert {kernel.emitter for kernel in lowered.kernels} == {"pallas_tpu"}, lowered.remarks
        assert_agrees(function(*arrays), program, arrays)


GATHERS = {"block_mask", "moe_gather", "paged_decode", "top_k", "topk_sample"}
GATHERS |= {"fp8_matmul", "int4_matmul", "mxfp4_matmul", "refinement"}  # scales, packed words, and a diagonal
SCANS = {"cumsum", "forgetting", "gla_recurrent"}


@pytest.mark.parametrize("name", QUICK_FIRST)
def test_every_example_lowers_and_only_gathers_and_scans_fall_back(name):
    function = hr.jit(hr.parse(example(name)), target="tpu")
    lowered = function.lower()
    shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype.numpy) for each in graph(example(name)).inputs]
    text = jax.jit(lambda *arrays: function(*arrays)).trace(*shapes).lower(lowering_platforms=("tpu",)).as_text()
    fallen = [kernel.name for kernel in lowered.kernels if kernel.emitter != "pallas_tpu"]
    assert bool(fallen) == (name in GATHERS | SCANS), lowered.remarks
    assert all(any(f"'{each}'" in str(remark) for remark in lowered.remarks) for each in fallen)
    assert text.count("@tpu_custom_call") == len(lowered.kernels) - len(fallen)


@pytest.mark.thorough
def test_llama_lowers():
    function = hr.jit(hr.load("llama"), target="tpu", donate=("keys", "values"))
    shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype.numpy) for each in graph(example("llama")).inputs]
    text = jax.jit(lambda *arrays: function(*arrays)).trace(*shapes).lower(lowering_platforms=("tpu",)).as_text()
    assert text.count("@tpu_custom_call") >= 6


@pytest.mark.thorough
@pytest.mark.parametrize("case", CASES)
def test_generated_kernels_give_the_meaning(case):
    text, sizes, options = CASES[case]
    check_generated(text, sizes, **options)


@pytest.mark.parametrize(
    ("buffers", "copies"),
    [
        pytest.param(1, "on_wait", marks=pytest.mark.thorough),
        pytest.param(2, "eager", marks=pytest.mark.thorough),
        (5, "on_wait"),
    ],
)
def test_any_number_of_slots_gives_the_meaning(buffers, copies):
    check_generated(ATTENTION, {"head": 1, "seq": 56}, copies, tile=SMALL_TILES, buffers=buffers)


def test_the_slots_of_the_grid_are_loaded_ahead():
    sizes = {"rows": 32, "cols": 128}
    text = hr.jit(hr.parse(SOFTMAX), target="tpu", sizes=sizes, tile={"rows": 8}).lower().ir()
    edited = text.replace("x_tile: f32[rows, cols] @vmem * 2", "x_tile: f32[rows, cols] @vmem * 3")
    assert "f32[3,8,128]" in hr.jit(hr.parse(edited)).lower().code()
    check_generated(edited, sizes, source=SOFTMAX)


def lookup(dtype):
    return f"""axis layer = 2, word = 96, model = 256
def f(table: {dtype}[layer, word, model], at: i32) -> {dtype}[model]:
    return Gather(table, (1, at), (layer, word))
"""


@pytest.mark.parametrize("dtype", ["bf16", "f32", "f8e5m2", "i32", "bool"])
def test_one_row_of_a_table_comes_exactly(dtype):
    table, _ = draw_inputs(graph(lookup(dtype), sizes={"word": 75, "model": 200}))
    if "f" in dtype:
        table[1, 69:71, :3] = [[np.nan, np.inf, 1], [-0.0, -np.inf, np.nan]]
    with interpreter():
        function = hr.jit(hr.parse(lookup(dtype)), target="tpu", tile={"model": 128})
        assert function.lower(table, 0).kernels[0].emitter == "pallas_tpu"
        found, wanted = np.asarray(function(table, 70), np.float64), table[1, 70].astype(np.float64)
    np.testing.assert_array_equal(found, wanted)
    assert np.signbit(found[0]) == np.signbit(wanted[0])


def test_one_row_of_a_table_does_not_rearrange_the_table():
    remarks = hr.jit(hr.parse(lookup("bf16")), target="tpu").lower().remarks
    assert not any("'table'" in remark for remark in remarks)


def test_skipped_tiles_are_not_loaded():
    text, sizes = example("decode"), {"head": 1, "kv": 64}
    q, k, v, _ = draw_inputs(graph(text, sizes=sizes))
    clean = [q, k, v.copy(), np.int32([20])]
    v[:, :, 32:] = np.nan  # a weight of 0 would not hide it
    with interpreter():
        out = hr.jit(hr.parse(text), target="tpu", tile={"kv": 16})(q, k, v, [20])
        assert_agrees(out, graph(text, sizes=sizes), clean)


def test_the_interpreter_would_see_a_slot_refilled_too_soon(monkeypatch):
    monkeypatch.setattr(Channel, "_slot", lambda *_: 0)
    np.random.seed(0)  # the interpreter gives each DMA one of a few clocks at random, and so can miss any one race
    function = hr.jit(hr.parse(MATMUL), target="tpu", tile={"k": 128})
    with pytest.raises((AssertionError, hr.Error)) as caught, interpreter("eager"):
        function(np.ones((8, 2048)), np.ones((2048, 8)))
    assert "race" in str(caught.value.__cause__ or caught.value).lower()


def test_the_code_follows_the_schedule():
    def code(**options):
        return hr.jit(hr.parse(MATMUL), target="tpu", tile={"m": 128, "k": 256, "n": 512}, **options).lower().code()

    assert "f32[3,128,256]" in code(buffers=3) and "f32[1,128,256]" in code(pipeline=False)
    assert "load_a" in code() and code().count("dma_start") > code(pipeline=False).count("dma_start")


def test_aligned_arrays_take_one_launch_and_others_say_what_they_add():
    def extra(**sizes):
        remarks = hr.jit(hr.parse(ATTENTION), target="tpu", sizes=sizes).lower().remarks
        return re.findall(r"one more launch: '(\w+)' is held as (.*)", "\n".join(remarks))

    assert extra(dim=128, seq=1200) == []
    assert extra(dim=128, kv=100) == [("k", "bfloat16[1, 4, 112, 128]"), ("v", "bfloat16[1, 4, 112, 128]")]


def test_long_rows_go_many_at_a_time_unless_the_tile_is_given():
    def height(**options):
        return hr.jit(hr.parse(SOFTMAX), target="tpu", **options).lower().kernels[0].tiles["rows"]

    assert (height(), height(tile={"rows": 1})) == (256, 1)


def test_a_kernel_can_be_mapped():
    x = np.random.default_rng(0).standard_normal((2, 8, 128), np.float32)
    mapped = jax.vmap(hr.jit(hr.parse(SOFTMAX), target="tpu"))
    assert "@tpu_custom_call" in jax.jit(mapped).trace(x).lower(lowering_platforms=("tpu",)).as_text()
    with interpreter():
        np.testing.assert_allclose(mapped(x), jax.nn.softmax(x), rtol=1e-5)


@pytest.mark.parametrize(
    ("text", "options", "reason"),
    [
        (rows("x + y"), {"tile": {"c": 100}}, "at multiples of 128, not 100"),
        (rows("x + y", "f16"), {}, "no f16"),
        (rows("Gather(x, cast(y * 9, i32), over=c)"), {}, "it gathers from 'x'"),
        (rows("Reduce(argmax, x + y, over=c)", "i32", "r"), {}, "by 'argmax', not by add"),
    ],
    ids=["tile", "f16", "gather", "argmax"],
)
def test_a_fall_back_says_why_and_gives_the_meaning(text, options, reason):
    function, arrays = hr.jit(hr.parse(text), target="tpu", **options), draw_inputs(graph(text))
    lowered = function.lower()
    assert [kernel.emitter for kernel in lowered.kernels] == ["lax"]
    assert any(reason in remark for remark in lowered.remarks), lowered.remarks
    assert_agrees(function(*arrays), graph(text), arrays)


@pytest.mark.skipif(jax.default_backend() == "tpu", reason="needs a machine without a TPU")
def test_running_for_an_absent_tpu_is_an_error():
    with pytest.raises(hr.Error, match="compiled for a TPU"):
        hr.jit(hr.parse(SOFTMAX), target="tpu")(np.zeros((8, 128), np.float32))
