"""The storage types f8e4m3 and f8e5m2."""

import contextlib

import headrace as hr
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from generated import lowers, run_generated, runs
from headrace.driver.cli import app
from headrace.ir.types import DType
from jax.experimental.pallas import tpu as pltpu
from safetensors.numpy import save_file
from support import assert_agrees, draw_inputs, graph
from typer.testing import CliRunner

both = pytest.mark.parametrize("dtype", [DType.F8E4M3, DType.F8E5M2], ids=str)

CONVERSIONS = """axis n = 1280
def f(x: f32[n], y: {0}[n]) -> ({0}[n], f32[n], f32[n]):
    return x, cast(x, {0}), y
"""
PROJECTION = """axis layer = 10, m = 64, k = 128, n = 64
def f(x: bf16[m, k], wq: bf16[layer, k, n], i: i32) -> bf16[m, n]:
    return MM(x, Gather(wq, i, over=layer), over=k)
"""
CACHE = """axis step = 3, kv = 4, dim = 8
def f(new: f32[step, dim]) -> (f32[kv, dim], f32):
    cache, total = full(cast(0, f8e4m3), over=(kv, dim)), 0
    for i in step:
        cache = Scatter(replace, cache, i, Gather(new, i, over=step), over=kv)
        total += sum(cache, over=(kv, dim))
    return cache, total
"""


def check_conversions(dtype, convert):
    """Every value of the type, every tie and its two neighbours, and what overflows."""
    every = np.arange(256, dtype=np.uint8).view(dtype.numpy)
    numbers = np.sort([each for each in every.tolist() if np.isfinite(each)]).astype(np.float32)
    ties = (numbers[1:] + numbers[:-1]) / 2
    extremes = np.float32([464, 464.01, 61439, 61440, 3.4e38, np.inf, np.nan, 1e-30])
    x = np.concatenate([numbers, ties, ties * (1 + 2**-20), ties * (1 - 2**-20), extremes, -extremes])
    y = np.resize(every, 1280)
    x = np.resize(x, 1280)
    stored, cast, widened = convert(CONVERSIONS.format(dtype), [x, y])
    assert stored.dtype == dtype.numpy
    with np.errstate(all="ignore"):
        for output, expected in [(stored, x.astype(dtype.numpy)), (cast, x.astype(dtype.numpy)), (widened, y)]:
            np.testing.assert_array_equal(np.asarray(output).astype(np.float32), expected.astype(np.float32))


@both
@pytest.mark.parametrize("options", [{"backend": "numpy"}, {"backend": "rdu"}, {}, {"target": "tpu"}], ids=str)
def test_back_ends_round_and_overflow_alike(dtype, options):
    def convert(text, arrays):
        with contextlib.ExitStack() as stack:
            if "target" in options:
                stack.enter_context(jax.default_device(jax.devices("cpu")[0]))
                stack.enter_context(pltpu.force_tpu_interpret_mode())
            function = hr.jit(hr.parse(text), **options)
            assert not any("falls back" in remark for remark in function.lower(*arrays).remarks)
            return function(*arrays)

    check_conversions(dtype, convert)


@runs
@both
def test_generated_gpu_kernels_do_not_saturate(dtype):
    check_conversions(dtype, run_generated)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("a + a", "bf16"),
        ("a * b", "bf16"),
        ("a * 2.5", "bf16"),
        ("a + h", "f32"),
        ("where(a > 0, a, a)", "bf16"),
        ("Reduce(max, a, n)", "bf16"),
        ("softmax(a, n)", "bf16"),
        ("MM(a, b, n)", "bf16"),
        ("MM(a, cast(h, f32), n)", "bf16"),
        ("Gather(b, index(n) - 1, n)", "f8e5m2"),
        ("Scatter(replace, a, 0, 1.5, n)", "f8e4m3"),
        ("Scatter(add, a, 0, 1.5, n)", "bf16"),
    ],
)
def test_they_count_as_bf16_in_arithmetic(formula, expected):
    head = "axis n = 4, other = 1\ndef f(a: f8e4m3[n], b: f8e5m2[n], h: f16[n]) -> f32[other]:"
    with pytest.raises(hr.Error, match=f"but this is a (tensor|scalar) {expected}"):
        graph(f"{head}\n    return {formula}\n")


def test_a_product_loads_one_byte_for_each_weight_in_one_kernel():
    wide, narrow = (hr.jit(hr.parse(PROJECTION), types={"wq": name}, fuse=False) for name in ("bf16", "f8e4m3"))
    assert narrow.lower().kernel_calls == 1
    assert wide.lower().dram_bytes - narrow.lower().dram_bytes == 128 * 64
    text = narrow.lower().ir()
    assert "dot bf16(" in text
    program = graph(PROJECTION, types={"wq": "f8e4m3"})
    x, wq, i = draw_inputs(program)
    assert_agrees(hr.jit(hr.parse(text))(x, jnp.asarray(wq), i), program, [x, wq, i])


@pytest.mark.parametrize("target", ["tpu", pytest.param("hopper", marks=lowers)])
def test_a_product_gets_a_generated_kernel(target):
    lowered = hr.jit(hr.parse(PROJECTION), types={"wq": "f8e4m3"}, target=target).lower()
    assert "lax" not in {kernel.emitter for kernel in lowered.kernels}, lowered.remarks


@runs
@both
def test_a_generated_product_gives_the_meaning(dtype):
    types = {"wq": str(dtype), "out0": str(dtype)}
    arrays = draw_inputs(program := graph(PROJECTION, types=types))
    assert_agrees(run_generated(PROJECTION, arrays, types=types), program, arrays)


@pytest.mark.parametrize("backend", ["numpy", "xla", "rdu"])
def test_a_carried_cache_rounds_its_updates(backend):
    (new,) = draw_inputs(graph(CACHE))
    cache, _ = hr.jit(hr.parse(CACHE), backend=backend)(new)
    np.testing.assert_array_equal(cache[:3], new.astype(DType.F8E4M3.numpy).astype(np.float32))


@pytest.mark.parametrize(("start", "expected"), [("0", DType.F8E4M3), ("-inf", DType.F32), ("0.1", DType.F32)])
def test_a_carried_constant_takes_the_type_only_if_it_fits(start, expected):
    text = "axis n = 4\ndef f(x: f8e4m3) -> f32:\n    y = {}\n    for i in n:\n        y = x\n    return y\n"
    (carry,) = next(step.carried for step in graph(text.format(start)).body if hasattr(step, "carried"))
    assert carry.initial.dtype is expected


@both
@pytest.mark.parametrize("flag", ["x=x.npy", "x.npz", "x.safetensors"])
def test_they_are_read_from_every_format(dtype, flag, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = np.array([[1.5, -2, 448]], dtype.numpy)
    (tmp_path / "f.hr").write_text("axis r = 1, c = 3\ndef f(x: f32[r, c], y: f32) -> f32[r, c]:\n    return x\n")
    np.save("x.npy", x)
    np.savez_compressed("x.npz", x=x)
    save_file({"y": np.ones((), np.float32), "x": x}, "x.safetensors")
    line = f"run f.hr --backend numpy --type x={dtype} --type out0={dtype} --input {flag} --output out.npz"
    assert CliRunner().invoke(app, line.split(), catch_exceptions=False).exit_code == 0
    assert np.load("out.npz")["out0"].tolist() == [[1.5, -2, 448]]
