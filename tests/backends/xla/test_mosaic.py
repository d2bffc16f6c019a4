"""Generated GPU kernels: lowered for CUDA without a GPU, and run on one or in Mosaic's race-detecting interpreter."""

import math
import re

import headrace as hr
import jax
import numpy as np
import pytest
from generated import HAS_GPU, HAS_MOSAIC, TARGET, lowers, run_generated, runs
from support import (
    EXAMPLES,
    SEVERAL_PRODUCTS,
    TINY_LLAMA,
    assert_agrees,
    attention_over,
    draw_inputs,
    example,
    graph,
    llama_inputs,
)

FALL_BACKS = {"conjugate_gradient", "refinement"}
IN_TWO = {"decode", "forgetting", "linear_cross_entropy", "logsumexp_mm", "matmul", "paged_decode", "tpch_q6"}
MOST_KERNELS = dict.fromkeys(IN_TWO, 2) | {"top_k": 4, "topk_sample": 4}
ATTENTION, ONE_HEAD = example("attention"), {"head": 1, "seq": 256}

GROUPED = """axis h = 4, kh = 2, s = 64, t = 128, d = 64
def f(q: bf16[h, s, d], k: bf16[kh, t, d], v: bf16[kh, t, d]) -> bf16[h, s, d]:
    return MM(softmax(MM(q, Gather(k, index(h) // 2, kh), d) / 8, t), Gather(v, index(h) // 2, kh), t)
"""
LONG_ROWS = """axis m = 128, k = 64, n = 208
def f(x: bf16[m, k], w: bf16[n, k]) -> bf16[m, n]:
    return softmax(MM(x, w, k) / 8, over=n)
"""


def matmul(x, w, out, dtype):
    head = f"def f(x: {dtype}[{x}], w: {dtype}[{w}]) -> {dtype}[{out}]:"
    return f"axis m = 128, k = 192, n = 128\n{head}\n    return MM(x, w, k)\n"


def attention(parameter, weights):
    return attention_over("b = 2, s = 128, t = 256, d = 64", parameter, weights)


def with_operands(keys, values="v", parameter="w: bf16[t, b]"):
    return attention(parameter, "softmax(scores, t)").replace("MM(k,", f"MM({keys},").replace("MM(v,", f"MM({values},")


def rows(formula, dtype="f32"):
    return f"axis r = 3, c = 256\ndef f(x: {dtype}[r, c], y: {dtype}[r, c]) -> {dtype}[r, c]:\n    return {formula}\n"


CASES = {
    "one tile of keys": (ATTENTION, ONE_HEAD, {}),
    "two warpgroups": (ATTENTION, {"head": 1, "seq": 384, "dim": 128}, {"tile": {"seq": 128, "kv": 128, "dim": 128}}),
    "one worker": (ATTENTION, ONE_HEAD, {"tile": {"seq": 128, "kv": 64}, "pipeline": False}),
    "one slot": (ATTENTION, ONE_HEAD, {"tile": {"seq": 128, "kv": 64}, "buffers": 1}),
    "three slots": (ATTENTION, ONE_HEAD, {"tile": {"seq": 128, "kv": 64}, "buffers": 3}),
    "ragged": (ATTENTION, {"head": 1, "seq": 200}, {"tile": {"seq": 128, "kv": 128}}),
    "a prime length": (ATTENTION, {"head": 2, "seq": 251}, {}),
    "head size 80": (ATTENTION, {**ONE_HEAD, "dim": 80}, {"tile": {"kv": 128}}),
    "nested loops": (ATTENTION, {"head": 1, "seq": 128, "dim": 32}, {"tile": {"dim": 16, "kv": 64}}),
    "a window": (example("window_cap").replace("1024", "200"), {"head": 1, "seq": 512}, {"tile": {"kv": 64}}),
    "dropout": (example("dropout_attention"), {"head": 1}, {"tile": {"kv": 128}}),
    "a bias": (attention("bias: f32[s, t]", "softmax(scores + bias, over=t)"), {}, {"tile": {"t": 128}}),
    "a transposed f32 weight": (
        "axis s = 256, t = 256, d = 64\ndef f(q: bf16[s, d], k: bf16[t, d], b: f32[t, s]) -> f32[s]:\n"
        "    return sum(MM(q, k, d) * b, t)\n",
        {},
        {},
    ),
    "a mask": (attention("mask: bool[s, t]", "masked_softmax(scores, mask, over=t)"), {}, {}),
    "lengths": (
        attention("n: i32[b] = 100 * index(b)", "masked_softmax(scores, index(t) < n, over=t)"),
        {},
        {"tile": {"s": 128, "t": 64}},
    ),
    "log-sum-exp of a product": (example("logsumexp_mm"), {"row": 128, "col": 384}, {"tile": {"col": 128}}),
    "a norm into a product": (
        example("rmsnorm_mm"),
        {"token": 128, "model": 384, "hidden": 64},
        {"tile": {"token": 128}},
    ),
    "decoding": (example("decode"), {"kv": 512}, {"tile": {"kv": 128}}),
    "decoding, split": (example("decode"), {"head": 1, "group": 3, "kv": 8192, "dim": 64}, {}),
    "decoding one query": (example("decode"), {"group": 1, "kv": 256, "dim": 64}, {}),
    "one query of a wide head": (
        ATTENTION,
        {"head": 1, "seq": 1, "kv": 203, "dim": 320},
        {"tile": {"kv": 64, "dim": 192}},
    ),
    "a few queries": (ATTENTION, {"head": 1, "seq": 7, "kv": 192}, {"tile": {"kv": 64}}),
    "a loss": (example("linear_cross_entropy"), {"token": 64, "model": 64, "vocab": 600}, {}),
    "a long sum, split": (example("tpch_q6"), {"record": 200_000}, {}),
    "variance in tiles": (rows("layernorm(x + 100, over=c)"), {}, {"tile": {"c": 128}}),
    "two attentions": (
        attention("w: f32", "softmax(scores, t) - w * softmax(scores * 2, t)"),
        {},
        {"tile": {"t": 128}},
    ),
    "no softmax": (attention("w: f32", "sigmoid(scores) / (1 + sum(sigmoid(scores), t))"), {}, {"tile": {"t": 128}}),
    "an offset at run time": (
        attention("n: i32", "softmax(where(index(t) <= index(s) + n, scores, -inf), t)"),
        {},
        {"tile": {"t": 64}},
    ),
    "a bias with odd rows": (attention("bias: bf16[s, t]", "softmax(scores + bias, t)"), {"s": 67, "t": 131}, {}),
    "an odd mask of keys": (attention("mask: bool[b, t]", "masked_softmax(scores, mask, t)"), {"t": 131}, {}),
    "a bias by distance": (attention("w: f32[t]", "softmax(scores + Gather(w, index(s) - index(t), t), t)"), {}, {}),
    "grouped heads": (GROUPED, {}, {}),
    "a few keys, and narrow heads": (ATTENTION, {"head": 1, "seq": 70, "kv": 37, "dim": 24}, {}),
    "everything tiny": (ATTENTION, {"head": 2, "seq": 5, "kv": 7, "dim": 3}, {}),
    "three warpgroups": (ATTENTION, {"head": 1, "seq": 300}, {"tile": {"seq": 192, "kv": 64}}),
    "head size 72": (ATTENTION, {"head": 1, "seq": 131, "dim": 72}, {"tile": {"seq": 128, "kv": 64}}),
    "an odd head size": (ATTENTION, {"head": 1, "seq": 9, "kv": 150, "dim": 67}, {"tile": {"kv": 64}}),
    "tiles of 3 and 20": (ATTENTION, {"head": 1, "seq": 7, "kv": 50, "dim": 16}, {"tile": {"seq": 3, "kv": 20}}),
    "computed operands": (with_operands("rmsnorm(k, d)", "v * w"), {"b": 1, "t": 200}, {"tile": {"s": 128, "t": 128}}),
    "a bias from the keys": (
        attention("w: f32", "softmax(2 * scores - sum(k * k, d) / 8, t)"),
        {"b": 1, "t": 300},
        {"tile": {"s": 128, "t": 128}},
    ),
    "a gate from the keys": (attention("w: bf16[d]", "softmax(scores + MM(k, w, d) / 8, t)"), {"b": 1, "t": 75}, {}),
    "centred keys": (with_operands("k - mean(k, t)"), {"b": 1, "t": 200}, {"tile": {"t": 64}}),
    "scaled keys": (with_operands("k / Reduce(max, abs(k), (t, d))"), {"b": 1, "t": 200}, {"tile": {"t": 64}}),
    "keys that are values": (with_operands("k", "k"), {"b": 1}, {"tile": {"t": 64}}),
    "computed keys that are values, and NaN in their padding": (
        with_operands("signs", "signs").replace("    scores =", "    signs = k / abs(k)\n    scores ="),
        {"b": 1, "t": 200, "d": 56},
        {"tile": {"s": 64, "t": 64}},
    ),
    "paged keys": (with_operands("Gather(k, w, t)", parameter="w: i32[t]"), {"b": 1}, {"tile": {"s": 128, "t": 64}}),
    "keys in f32": (with_operands("w", parameter="w: f32[d, t]"), {"b": 1}, {"tile": {"t": 64}}),
    "a window and a sink": (
        attention("w: f32", "softmax(where((index(t) < 2) | (abs(index(t) - index(s)) < 9), scores, -inf), t)"),
        {"b": 1, "s": 320, "t": 317},
        {"tile": {"s": 64, "t": 64}},
    ),
    "a bias with a prime number of rows": (attention("w: f32[s, t]", "softmax(scores + w, t)"), {"b": 1, "s": 67}, {}),
    "a bound for each row": (
        attention("n: i32[b, s] = 2 * index(s)", "masked_softmax(scores, (index(t) <= n) & (index(t) > n - 99), t)"),
        {"b": 1, "s": 131},
        {"tile": {"s": 128, "t": 64}},
    ),
    "a bound from a sweep": (
        attention("w: f32[t]", "masked_softmax(scores, index(t) < sum(w > 0, t), t)"),
        {"b": 1},
        {"tile": {"t": 64}},
    ),
    "a narrow swizzle along the rows": (matmul("k, m", "k, n", "m, n", "bf16"), {"m": 200, "k": 60, "n": 32}, {}),
    "softmax of a whole product": (LONG_ROWS.replace("over=n", "over=(m, n)"), {"n": 64}, {}),
    "heads last": (GROUPED.replace("[h, s, d]", "[s, d, h]"), {"s": 5, "d": 16}, {}),
    "a result of bools": (rows("x > y").replace("-> f32", "-> bool"), {}, {}),
    "a remainder by a constant": (rows("where(index(c) % 3 == index(r), x, y)"), {}, {}),
    "short lanes": (rows("softmax(x, c)"), {"c": 100}, {"tile": {"r": 1}}),
    "an argmax": (rows("x - Reduce(argmax, floor(x), c) + Reduce(argmin, floor(y), c)"), {"c": 200}, {}),
    "an argmax of scores": (attention("w: f32", "softmax(scores, t) * Reduce(argmax, floor(scores), t)"), {"b": 1}, {}),
    "gathered rows": (rows("Gather(x, cast(y * 99, i32), over=c) + x % 0.7 + x // 0.3"), {}, {}),
    "a ragged depth": (example("linear_gelu"), {"m": 64, "k": 200, "n": 128}, {}),
    "ragged on both sides": (example("linear_gelu"), {"m": 136, "k": 64, "n": 208}, {"tile": {"m": 128, "n": 64}}),
    "a ragged sweep of stores": (LONG_ROWS, {}, {"tile": {"m": 128, "n": 64}}),
    "ragged lanes": (rows("x * y"), {"c": 301}, {"tile": {"c": 128}}),
    "a transposed operand": (matmul("k, m", "k, n", "m, n", "bf16"), {}, {}),
    "a transposed result": (matmul("m, k", "n, k", "n, m", "f16"), {}, {}),
    "softmax": (example("softmax"), {"rows": 3}, {}),
    "softmax unfused": (example("softmax"), {"rows": 2, "cols": 256}, {"fuse": False}),
    "softmax of an odd width": (example("softmax"), {"rows": 3, "cols": 1001}, {}),
    "softmax of narrow rows": (example("softmax"), {"rows": 128, "cols": 40}, {}),
    "ragged lanes that are swept": (
        "axis r = 5, c = 300\ndef f(x: f32[r, c]) -> f32[c]:\n    return sum(x, r)\n",
        {},
        {"tile": {"c": 128}},
    ),
    "narrow rows, ragged": (example("softmax"), {"rows": 200, "cols": 40}, {"tile": {"rows": 128}}),
    "unaligned rows, ragged": (example("softmax"), {"rows": 200, "cols": 3}, {"tile": {"rows": 128}}),
    "softmax down the columns": (rows("softmax(x, over=r)"), {}, {}),
    "softmax of large products": (rows("softmax(1e12 * x * y, over=c)"), {}, {}),
    "softmax of large products, in tiles": (rows("softmax(1e12 * x * y, over=c)"), {}, {"tile": {"c": 128}}),
    "two results": (example("layernorm"), {"token": 3}, {}),
    "floats": (rows("sin(x) + erf(y) + floor(3 * x) + log1p(abs(x)) + tanh(y) + abs(x) ** y + x ** -2 / 1e9"), {}, {}),
    "logarithms near 1": (
        rows("log(1 + floor(99 * x) / 2**23) + log2(1 + floor(99 * y) / 2**23) + log1p(x / 1e5)"),
        {},
        {},
    ),
    "integers": (rows("(x - 5) // (y - 3) + (x - 4) % (y - 6) + (~x & y) + x**y + cast(~(x > y), i32)", "i32"), {}, {}),
}

UPDATE = """axis n = 5, h = 2, d = 128, m = 512
def f(cache: bf16[n, h, d], at: i32, x: bf16[m], w: bf16[h, d, m]) -> bf16[n, h, d]:
    return Scatter(replace, cache, at, UPDATES, over=n)
"""

# Mosaic's interpreter cannot read another block's shared memory.
CLUSTERS = {
    "softmax": (rows("softmax(x, c)", "bf16"), 131072),
    "an odd width": (rows("softmax(x, c)"), 50257),
    "an even one": (rows("layernorm(x + 100, c) * Reduce(max, cast(9 * y, i32), c)", "bf16"), 20004),
    "an argmax": (rows("x - Reduce(argmax, floor(x), c)"), 40000),
    "in a loop": (rows("x / sum(exp(x - Reduce(max, x, c)), (r, c))"), 40000),
}


def with_grid(schedule, grid):
    return re.sub(r"^( +)(?:grid .*\n +)?(parallel )", rf"\1grid {grid}\n\1\2", schedule, flags=re.MULTILINE)


def lowered_for_cuda(function, program):
    shapes = [jax.ShapeDtypeStruct(tensor.shape, tensor.dtype.numpy) for tensor in program.inputs]
    return jax.jit(lambda *arrays: function(*arrays)).trace(*shapes).lower(lowering_platforms=("cuda",)).as_text()


@lowers
@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("name", EXAMPLES)
def test_every_example_lowers_for_cuda(name, fuse):
    function = hr.jit(hr.parse(example(name)), target="hopper", fuse=fuse)
    lowered = function.lower()
    generated = [kernel for kernel in lowered.kernels if kernel.emitter == "mosaic_gpu"]
    assert ("mosaic_gpu" in lowered_for_cuda(function, graph(example(name)))) == bool(generated)
    assert sum("falls back" in remark for remark in lowered.remarks) == len(lowered.kernels) - len(generated)
    if fuse and name not in FALL_BACKS:
        assert len(generated) == len(lowered.kernels) <= MOST_KERNELS.get(name, 1)
        assert not any("one more launch" in remark for remark in lowered.remarks)


@lowers
@pytest.mark.parametrize("case", CASES)
def test_kernels_are_generated(case):
    text, sizes, options = CASES[case]
    lowered = hr.jit(hr.parse(text), target="hopper", sizes=sizes, **options).lower()
    assert {kernel.emitter for kernel in lowered.kernels} == {"mosaic_gpu"}, lowered.remarks


@runs
@pytest.mark.parametrize("case", CASES)
def test_generated_kernels_give_the_meaning(case):
    text, sizes, options = CASES[case]
    program = graph(text, sizes=sizes)
    arrays = draw_inputs(program)
    assert_agrees(run_generated(text, arrays, **options), program, arrays)


@runs
@pytest.mark.parametrize("updates", ["MM(x, w, m)", "sum(x, m) + index(d)"])
@pytest.mark.parametrize("at", [3, 5, -1])
def test_a_slice_is_updated_in_place_or_dropped(updates, at):
    text, sizes = UPDATE.replace("UPDATES", updates), {"d": 8 if "MM" in updates else 128}
    cache, _, *operands = draw_inputs(program := graph(text, sizes=sizes))
    arrays = [cache, np.int32(at), *operands]
    assert_agrees(run_generated(text, arrays, donate="cache"), program, arrays)


@runs
def test_two_nests_share_a_launch_and_their_blocks_take_several_tiles():
    text = """axis m = 512, a = 7, b = 3, n = 4
def f(x: bf16[m], wa: bf16[a, m], wb: bf16[b, m], cache: bf16[n, b], at: i32 = 2) -> (bf16[a], bf16[n, b]):
    h = rmsnorm(x, m)
    return MM(h, wa, m), Scatter(replace, cache, at, MM(h, wb, m), over=n)
"""
    lowered = hr.jit(hr.parse(text), target=TARGET, donate="cache").lower()
    assert lowered.kernel_calls == 1
    arrays = draw_inputs(program := graph(text))
    assert_agrees(run_generated(with_grid(lowered.ir(), "coarsen 3, prefetch"), arrays), program, arrays)


@pytest.mark.skipif(not (HAS_MOSAIC and HAS_GPU), reason="needs a GPU")
@pytest.mark.parametrize(
    "sizes",
    [
        {},
        {"model": 576, "hidden": 1536, "head": 3, "group": 3, "dim": 64, "kv": 300},
        {"model": 960, "hidden": 2560, "head": 5, "group": 3, "dim": 64, "kv": 36},
        # A thread holds several wide registers of a row, blocks take turns, and the sweep of the cache is split.
        {"layer": 2, "model": 2048, "hidden": 3072, "vocab": 2000, "head": 4, "group": 4, "dim": 128, "kv": 4096},
    ],
)
def test_llama_gives_the_meaning(sizes):
    arrays = llama_inputs(sizes := TINY_LLAMA | sizes)
    function = hr.jit(hr.load("llama"), donate=("keys", "values"))
    assert_agrees(function(*arrays), graph(example("llama"), sizes=sizes), arrays)


@pytest.mark.skipif(not (HAS_MOSAIC and HAS_GPU), reason="needs a GPU")
@pytest.mark.parametrize(("width", "dtype"), [(1024, "bf16"), (3000, "bf16"), (5120, "f16"), (8192, "bf16")])
def test_a_computed_vector_times_a_wide_matrix(width, dtype):
    text = f"""axis n = 600, k = {width}
def f(x: {dtype}[k], w: {dtype}[n, k]) -> {dtype}[n]:
    return MM(tanh(rmsnorm(x, k)), w, k)
"""
    arrays = draw_inputs(program := graph(text))
    assert_agrees(run_generated(text, arrays), program, arrays)


@pytest.mark.skipif(not (HAS_MOSAIC and HAS_GPU), reason="needs a GPU")
@pytest.mark.parametrize("formula", ["softmax(x, r) * layernorm(y, r)", "x - Reduce(argmax, floor(x), r)"])
@pytest.mark.parametrize("sizes", [{"r": 150, "c": 131}, {"r": 4096, "c": 256}])
def test_a_long_reduction_down_the_columns(formula, sizes):
    arrays = draw_inputs(program := graph(rows(formula), sizes=sizes))
    assert_agrees(run_generated(rows(formula), arrays), program, arrays)


@runs
@pytest.mark.parametrize(
    "formula",
    [
        "x * where(y > 0, 1, -1)",
        "x * (cast(y > 0, i32) - 1 < 0)",
        "x + Reduce(max, cast(y > 9, i32), c)",
        "x + max(where(y > 0, -3, index(c)), 2)",
        "x + 7 // cast(floor(4 * y), i32) + 7 % cast(floor(4 * y), i32)",
        "x + (-2) ** (index(c) % 5 - 1)",
    ],
)
def test_a_choice_of_integers_keeps_its_sign(formula):
    arrays = draw_inputs(program := graph(rows(formula), sizes={"r": 3, "c": 200}))
    assert_agrees(run_generated(rows(formula), arrays), program, arrays)


@runs
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize(("sizes", "tile"), [("r = 200, c = 328", {"r": 64, "c": 64}), ("r = 5, c = 130", {})], ids=str)
def test_a_transpose(dtype, sizes, tile):
    text = f"axis {sizes}\ndef f(x: {dtype}[r, c]) -> {dtype}[c, r]:\n    return x\n"
    (array,) = draw_inputs(graph(text))
    np.testing.assert_array_equal(run_generated(text, [array], tile=tile), array.T)


@runs
def test_attention_in_f32():
    text = ATTENTION.replace("bf16", "f32")
    arrays = draw_inputs(program := graph(text, sizes=ONE_HEAD))
    assert_agrees(run_generated(text, arrays), program, arrays)


@pytest.mark.skipif(not (HAS_MOSAIC and HAS_GPU), reason="needs a GPU")
def test_a_while_inside_a_for():
    text = """axis step = 3, n = 300
def f(x: f32[step, n]) -> (f32[n], i32):
    total, count = 0 * Gather(x, 0, step), 0
    for i in step:
        row = Gather(x, i, step)
        while sum(row * row, n) > 1:
            row, count = row / 2, count + 1
        total += row
    return total, count
"""
    arrays = draw_inputs(program := graph(text))
    assert_agrees(run_generated(text, arrays), program, arrays)


@lowers
def test_no_kernel_of_a_small_llama_with_a_short_context_falls_back():
    sizes = {"model": 576, "hidden": 1536, "head": 3, "group": 3, "dim": 64, "kv": 36}
    lowered = hr.jit(hr.load("llama"), sizes=sizes, target="hopper", donate=("keys", "values")).lower()
    assert {kernel.emitter for kernel in lowered.kernels} == {"mosaic_gpu"}, lowered.remarks


@lowers
@pytest.mark.parametrize("right", ["y", "tanh(y)"])
def test_slots_leave_room_for_the_operands_that_threads_prepare(right):
    text = f"""axis n = 2000, a = 1024, b = 2048
def f(x: f32[n, a], y: f32[n, b]) -> f32[a, b]:
    return MM(x, {right}, n)
"""
    lowered = hr.jit(hr.parse(text), target="hopper").lower()
    assert "prepared by threads" in lowered.plan()
    assert {kernel.emitter for kernel in lowered.kernels} == {"mosaic_gpu"}, lowered.remarks


@lowers
@pytest.mark.parametrize("axis", ["head", "kv"])
def test_a_sharded_program_lowers_to_generated_kernels(axis):
    lowered = hr.jit(hr.load("attention"), target="hopper", shard={axis: 4}).lower()
    assert {kernel.emitter for kernel in lowered.kernels} == {"mosaic_gpu"}
    if HAS_GPU:  # on a mesh of one device, whose piece is the whole
        text = lowered.ir("shard").replace(f"{axis}_device = 4", f"{axis}_device = 1").replace("s = 4,", "s = 1,")
        arrays = draw_inputs(program := graph(ATTENTION))
        assert_agrees(hr.jit(hr.parse(text))(*arrays), program, arrays)


@lowers
@pytest.mark.parametrize("case", CLUSTERS)
def test_a_long_row_stays_on_a_cluster(case):
    text, width = CLUSTERS[case]
    tile = {"c": width} if case in ("an even one", "in a loop") else {}  # those have other schedules, which are faster
    lowered = hr.jit(hr.parse(text), target="hopper", sizes={"c": width}, tile=tile).lower()
    assert {kernel.emitter for kernel in lowered.kernels} == {"mosaic_gpu"}
    assert {kernel.tiles["c"] for kernel in lowered.kernels if "c" in kernel.tiles} == {width}
    if HAS_GPU:
        arrays = draw_inputs(program := graph(text, sizes={"c": width}))
        assert_agrees(run_generated(text, arrays, target="hopper", tile=tile), program, arrays)


@runs
@pytest.mark.skipif(HAS_GPU, reason="needs the interpreter")
def test_the_interpreter_would_see_a_race(monkeypatch):
    from headrace.backends.xla.mosaic.emit.workers import Worker
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    # With no barrier between them, the two warpgroups' stores of a ragged tile and its neighbour overlap.
    monkeypatch.setattr(Worker, "finish_stores", lambda *_: None)
    text, sizes, options = CASES["unaligned rows, ragged"]
    with pytest.raises(hr.Error) as caught:
        run_generated(text, draw_inputs(graph(text, sizes=sizes)), **options)
    gpu_callbacks.reset_gpu_interpret_mode_state()
    jax.effects_barrier()
    assert "race" in str(caught.value.__cause__).lower()


@runs
@pytest.mark.parametrize(
    ("text", "sizes", "tile", "grid"),
    [
        (ATTENTION, {"head": 2, "seq": 340}, {"seq": 128, "kv": 128}, "persistent, coarsen 2, pair seq"),
        (ATTENTION, {"head": 2, "seq": 200}, {"seq": 64, "kv": 128}, "coarsen 5, swizzle 99, reverse"),
        (example("linear_gelu"), {"m": 1100, "k": 128, "n": 128}, {"m": 128, "k": 64, "n": 64}, "coarsen 9, swizzle 8"),
        (rows("softmax(x, c)"), {"r": 7}, {"r": 1}, "coarsen 2, prefetch, pair r, reverse"),
        (rows("x * y"), {"c": 301}, {"c": 128}, "coarsen 2, pair c, swizzle 2"),
    ],
    ids=["from both ends", "backwards", "in bands", "rows", "a tile that slides"],
)
def test_any_grid_runs_every_tile_once(text, sizes, tile, grid):
    schedule = with_grid(hr.jit(hr.parse(text), target=TARGET, sizes=sizes, tile=tile).lower().ir(), grid)
    assert grid in schedule
    arrays = draw_inputs(program := graph(text, sizes=sizes))
    assert_agrees(run_generated(schedule, arrays), program, arrays)


@runs
@pytest.mark.parametrize("case", SEVERAL_PRODUCTS)
@pytest.mark.parametrize("tile", [{"s": 64, "t": 64}, {"s": 128, "t": 64}], ids=str)
def test_several_products_are_pipelined(case, tile):
    text, early, late = SEVERAL_PRODUCTS[case]
    plan = hr.jit(hr.parse(text), target="hopper", tile=tile).lower().plan()
    assert (plan.count("early"), plan.count("late")) == (early, late)
    arrays = draw_inputs(program := graph(text))
    assert_agrees(run_generated(text, arrays, tile=tile), program, arrays)


@runs
def test_a_loop_whose_state_starts_as_a_constant():
    text = """axis n = 128, t = 3
def f(x: f32[n]) -> f32:
    s = 0.0
    for i in t:
        s = s + sum(x, n)
    return s
"""
    assert run_generated(text, [np.ones(128, np.float32)]) == 384


@runs
@pytest.mark.parametrize("scale", [1e3, 1e9, 1e18])
def test_huge_scores_still_pick_one_key(scale):
    program = graph(ATTENTION, "full", {"head": 1, "seq": 64, "kv": 128})
    q, k, v = draw_inputs(program)
    arrays = [(q * scale).astype(q.dtype), (k * scale).astype(k.dtype), v]
    assert_agrees(run_generated(ATTENTION, arrays, "full", tile={"kv": 64}), program, arrays)


@runs
def test_an_infinite_value_in_a_ragged_tile_stays_infinite():
    program = graph(ATTENTION, "full", {"head": 1, "seq": 64, "kv": 200})
    q, k, v = draw_inputs(program)
    v[0, 0, 100, 3] = np.inf
    assert_agrees(run_generated(ATTENTION, [q, k, v], "full", tile={"kv": 128}), program, [q, k, v])


@runs
def test_a_schedule_edited_by_hand_goes_through_the_same_generator():
    program = graph(ATTENTION, sizes=ONE_HEAD)
    text = hr.jit(hr.parse(ATTENTION), target="hopper", sizes=ONE_HEAD, tile={"seq": 64, "kv": 128}).lower().ir()
    for old, new in [
        ("seq by 64", "seq by 128"),
        ("kv by 128", "kv by 64"),
        ("* 2", "* 3"),
        ("load_v @loader", "load_v @compute"),
    ]:
        assert old in text
        text = text.replace(old, new)
    arrays = draw_inputs(program)
    assert hr.jit(hr.parse(text)).lower().kernels[0].tiles["kv"] == 64
    assert_agrees(run_generated(text, arrays, target="hopper"), program, arrays)


@lowers
def test_the_code_follows_the_schedule():
    def code(**options):
        return hr.jit(hr.parse(ATTENTION), target="hopper", tile={"seq": 128, "kv": 64}, **options).lower().code()

    assert "wgmma" in code() and "load_k" in code()
    assert "num_threads=3" in code() and "num_threads=2" in code(pipeline=False)
    assert "barrier[3]" in code(buffers=3) and "barrier[3]" not in code()


def test_a_fall_back_is_in_the_report_and_gives_the_meaning():
    text = matmul("m, k", "k, n", "m, n", "i32")
    function = hr.jit(hr.parse(text), target="hopper", tile={"m": 64})
    lowered, arrays = function.lower(), draw_inputs(graph(text))
    assert [kernel.emitter for kernel in lowered.kernels] == ["lax"]
    assert ("at full precision" if HAS_MOSAIC else "takes JAX 0.11.2") in lowered.remarks[0]
    assert_agrees(function(*arrays), graph(text), arrays)


@lowers
@pytest.mark.skipif(HAS_GPU, reason="needs a machine without a GPU")
def test_running_for_an_absent_gpu_is_an_error():
    with pytest.raises(hr.Error, match="compiled for a Hopper GPU"):
        hr.jit(hr.parse(example("softmax")), target="hopper").profile()


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_the_profiler_sees_one_launch():
    assert hr.jit(hr.parse(ATTENTION)).profile().device_launches == 1


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_offsets_past_2_to_the_31():
    x = jax.random.normal(jax.random.key(0), (80_000, 36_864), jax.numpy.bfloat16)
    out = hr.jit(hr.parse(example("softmax")), types={"x": "bf16", "out0": "bf16"})(x)
    np.testing.assert_allclose(np.float32(out[-1]), jax.nn.softmax(np.float32(x[-1])), rtol=1e-2)


@runs
@pytest.mark.parametrize("name", ["erf", "tanh"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 1.5e-6), ("bf16", 5e-3)])
def test_a_function_keeps_its_digits_at_every_magnitude(name, dtype, tolerance):
    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 256), np.linspace(0, 6, 767), [np.inf]])
    x = np.concatenate([sizes, -sizes, np.full(128, np.nan)]).astype(np.float32)
    found = run_generated(f"axis n = {len(x)}\ndef f(x: f32[n]) -> {dtype}[n]:\n    return {name}(x)\n", [x])
    np.testing.assert_allclose(np.asarray(found, np.float64), [getattr(math, name)(each) for each in x], rtol=tolerance)
