"""Generated products of operands in 8 and 4 bits."""

import headrace as hr
import numpy as np
import pytest
from generated import HAS_GPU, TARGET, lowers, run_generated, runs
from support import assert_agrees, draw_inputs, example, graph

FP8, INT4, MXFP4 = map(example, ("fp8_matmul", "int4_matmul", "mxfp4_matmul"))
SMALL, RAGGED = {"token": 64, "model": 256, "out": 128}, {"token": 75, "model": 384, "out": 200}
NIBBLES = """axis token = 16, model = 256, out = 64
def f(x: bf16[token, model], w: TYPE[out, model], scale: f32[out]) -> f32[token, out]:
    return MM(x, w, model) * scale
"""
GPTQ = """axis token = 16, model = 256, out = 64
axis nibble = 8, word = model // 8, out_word = out // 8, inner = 128, group = model // inner
def f(x: bf16[token, model], w: i32[word, out], zeros: i32[group, out_word],
      scale: bf16[group, out]) -> bf16[token, out]:
    codes = split(merge(unpack(w, u4, nibble), (word, nibble), model), model, (group, inner))
    zero = merge(unpack(zeros, u4, nibble) + 1, (out_word, nibble), out)
    return MM(x, merge((codes - zero) * scale, (group, inner), model), model)
"""
AWQ = """axis token = 16, model = 256, out = 64, nibble = 8, word = out // 8, group = model // 128
def in_order(w):
    return merge(Gather(unpack(w, u4, nibble), index(nibble) // 2 + index(nibble) % 2 * 4, nibble), (word, nibble), out)
def f(x: bf16[token, model], w: i32[model, word], zeros: i32[group, word], scale: bf16[group, out]) -> bf16[token, out]:
    at = index(model) // 128
    return MM(x, (in_order(w) - Gather(in_order(zeros), at, group)) * Gather(scale, at, group), model)
"""
CASES = {
    "GPTQ's layout": (GPTQ, None, {}),
    "AWQ's layout": (AWQ, None, {}),
    **{f"{entry}, ragged": (FP8, entry, RAGGED) for entry in ("int8", "scaled", "block_scaled")},
    "fp8 in several tiles": (FP8, "scaled", SMALL | {"model": 1024}),
    "two kinds of fp8": (FP8.replace("w: f8e4m3", "w: f8e5m2"), "scaled", SMALL),
    "fp8 with its depth first": (FP8.replace("f8e4m3[out, model]", "f8e4m3[model, out]"), "scaled", SMALL),
    "fp8 of an odd depth": (FP8, "scaled", SMALL | {"model": 77}),
    "fp8 attention": (example("fp8_attention"), None, {"head": 1, "seq": 200}),
    **{f"int4, {token} tokens": (INT4, None, {"token": token, "model": 384, "out": 72}) for token in (1, 16, 75)},
    **{f"mxfp4, {token} tokens": (MXFP4, None, {"token": token, "model": 320, "out": 72}) for token in (1, 16)},
    **{f"an array of {dtype}": (NIBBLES.replace("TYPE", dtype), None, {}) for dtype in ("i4", "f4e2m1")},
}


@runs
@pytest.mark.parametrize("target", ["hopper", "ampere"] if HAS_GPU else [TARGET])
@pytest.mark.parametrize("case", CASES)
def test_they_give_the_meaning(case, target):
    text, entry, sizes = CASES[case]
    arrays = draw_inputs(program := graph(text, entry, sizes))
    tile = {"token": 64} if "fp8 in" in case or entry == "int8" else {}  # or the library takes it
    assert_agrees(run_generated(text, arrays, entry, target=target, sizes=sizes, tile=tile), program, arrays)


@pytest.mark.skipif(not HAS_GPU, reason="needs the tensor cores' own rounding")
def test_a_long_sum_of_fp8_keeps_its_small_terms():
    text = FP8.replace("bf16[token, out]", "f32[token, out]")
    x, w, *scales = draw_inputs(program := graph(text, "scaled", sizes := SMALL | {"model": 16384}))
    arrays = [abs(x), abs(w), *scales]
    found = run_generated(text, arrays, "scaled", sizes=sizes, tile={"token": 64})
    exact = np.float64(arrays[0]) @ np.float64(arrays[1]).T * scales[0][:, None] * scales[1]
    np.testing.assert_allclose(found, exact, rtol=2e-3)
    assert_agrees(found, program, arrays)


@lowers
@pytest.mark.parametrize("token", [1, 16])
@pytest.mark.parametrize("text", [INT4, MXFP4, GPTQ, AWQ], ids=["int4", "mxfp4", "gptq", "awq"])
def test_weights_are_decoded_in_the_kernel_that_multiplies_them(text, token):
    sizes = {"token": token, "model": 2560, "out": 9216}
    lowered = hr.jit(hr.parse(text), target="hopper", sizes=sizes).lower()
    assert {kernel.emitter for kernel in lowered.kernels} == {"mosaic_gpu"}
    assert lowered.temporary_bytes < graph(text, sizes=sizes).inputs[1].size_bytes / 2
