"""The prelude's 4-bit formats against their rules in NumPy, and the examples that compute in narrow types."""

import functools
from pathlib import Path

import headrace as hr
import ml_dtypes
import numpy as np
import pytest
from support import TINY_LLAMA, assert_agrees, draw_inputs, example, graph, llama_inputs

E2M1, E4M3 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn
F32 = np.finfo(np.float32)
NAMES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
MATRICES = ("wq", "wk", "wv", "wo", "gate", "up", "down", "classifier")
THERE_AND_BACK = """axis block = 1, inner = 1
def mxfp4(x: f32[block, inner]) -> (f4e2m1[block, inner], f8e8m0[block], f32[block, inner]):
    values, scale = quantise_mxfp4(x, over=inner)
    return values, scale, dequantise(values, scale)
def nvfp4(x: f32[block, inner]) -> (f4e2m1[block, inner], f8e4m3[block], f32, f32[block, inner]):
    values, scale, tensor_scale = quantise_nvfp4(x, over=inner, blocks=block)
    return values, scale, tensor_scale, dequantise(values, scale, tensor_scale)
"""

everywhere = pytest.mark.parametrize(
    "options",
    [
        {"backend": "numpy"},
        {"backend": "xla"},
        pytest.param({"backend": "xla", "fuse": False}, marks=pytest.mark.thorough),
        pytest.param({"backend": "rdu"}, marks=pytest.mark.thorough),
    ],
    ids=str,
)


@functools.cache
def compiled(entry, dtype, **options):
    return hr.jit(hr.parse(THERE_AND_BACK, entry=entry), types={"x": NAMES[dtype.name]}, **options)


def there_and_back(entry, x, **options):
    results = compiled(entry, x.dtype, **options)(x)
    return [np.asarray(each).astype(np.float64) for each in results]


def rounded(x, dtype):
    return x.astype(dtype).astype(np.float64)


def by_the_ocp(x):
    """The shared exponent is the peak's, less that of E2M1's greatest power of two. Elements beyond 6 are clamped."""
    x = x.astype(np.float64)
    peak = np.abs(x).max(-1)
    scale = 2.0 ** np.where(peak == 0, -127, np.maximum(np.frexp(peak)[1] - 1 - 2, -127))
    return rounded(np.clip(x / scale[..., None], -6, 6), E2M1), scale


def by_nvidia(x):
    x = x.astype(np.float64)
    tensor_scale = max(float(np.float32(np.abs(x).max() / (6 * 448))), float(F32.smallest_normal))
    scale = rounded(np.abs(x).max(-1) / 6 / tensor_scale, E4M3)
    step = np.where(scale == 0, np.inf, scale * tensor_scale)
    return rounded(np.clip(x / step[..., None], -6, 6), E2M1), scale, tensor_scale


def blocks_with_peaks(peaks, inner):
    """No element is subnormal, since `xla` on a CPU would read it as 0."""
    shares = np.random.default_rng(0).uniform(-1, 1, (len(peaks), inner))
    shares[:, 3] = (-1) ** np.arange(len(peaks))
    x = (shares * np.asarray(peaks, np.float64)[:, None]).astype(np.float32)
    return np.where(np.abs(x) < F32.smallest_normal, np.float32(0), x)


@everywhere
def test_mxfp4_at_every_power_of_two_and_on_both_sides_of_it(options):
    powers = np.float32(2) ** np.arange(-126, 128, dtype=np.float32)
    peaks = np.r_[0, F32.max, powers, np.nextafter(powers, np.float32(0)), 1.5 * powers, 1.3 * powers]
    x = np.r_[blocks_with_peaks(peaks, 32), [np.arange(-16, 16, dtype=np.float32) / 4]]  # the last block has ties
    values, scale, back = there_and_back("mxfp4", x, **options)
    expected_values, expected_scale = by_the_ocp(x)
    np.testing.assert_array_equal(scale, expected_scale)
    np.testing.assert_array_equal(values, expected_values)
    is_normal = (scale >= 2.0**-125) | (options["backend"] != "xla")
    np.testing.assert_array_equal(back[is_normal], (values * scale[:, None])[is_normal])
    assert np.isfinite(back).all() and not back[0].any()


@everywhere
def test_nvfp4_from_blocks_that_vanish_to_the_tensors_peak(options):
    for peak in (0, 1e-37, 1e-30, 0.7, 1e20, 3e38):
        x = blocks_with_peaks(peak * np.r_[0, np.geomspace(1e-7, 1, 200)], 16)
        values, scale, tensor_scale, back = there_and_back("nvfp4", x, **options)
        expected_values, expected_scale, expected_tensor_scale = by_nvidia(x)
        np.testing.assert_allclose(tensor_scale, expected_tensor_scale, rtol=F32.eps)
        np.testing.assert_array_equal(scale, expected_scale)
        np.testing.assert_array_equal(values, expected_values)
        exact = values * scale[:, None] * tensor_scale
        np.testing.assert_allclose(back, exact, rtol=F32.eps, atol=F32.smallest_normal)


@pytest.mark.thorough
@everywhere
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_narrow_operand_is_not_rounded_on_the_way(dtype, options):
    """Few digits make many ties, so the peak is one that gives an exact scale for the tensor."""
    x = blocks_with_peaks(np.r_[0, np.geomspace(1e-7, 16 * 6 * 448, 100)], 32).astype(dtype)
    for entry, rule in (("mxfp4", by_the_ocp), ("nvfp4", by_nvidia)):
        for ours, expected in zip(there_and_back(entry, x, **options)[:2], rule(x)[:2], strict=True):
            np.testing.assert_array_equal(ours, expected)


@pytest.mark.thorough
@everywhere
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_spoils_all_that_shares_its_scale(bad, options):
    x = np.ones((2, 16), np.float32)
    x[0, 5] = bad
    back = there_and_back("mxfp4", x, **options)[-1]
    assert np.isnan(back[0]).all() and (back[1] == 1).all()
    assert np.isnan(there_and_back("nvfp4", x, **options)[-1]).all()


def nibbles(packed):
    return (packed.view(np.uint8)[..., None] >> np.uint8([0, 4]) & 15).reshape(len(packed), -1)


def block_scaled(x, w, x_scale, w_scale):
    return (x * x_scale.repeat(128, 1)) @ (w * np.kron(w_scale, np.ones((128, 128)))[: len(w)]).T


@pytest.mark.parametrize(
    ("name", "entry", "formula"),
    [
        ("fp8_matmul", "int8", lambda x, w: np.int64(x) @ w.T),
        ("fp8_matmul", "plain", lambda x, w: x @ w.T),
        ("fp8_matmul", "scaled", lambda x, w, x_scale, w_scale: np.outer(x_scale, w_scale) * (x @ w.T)),
        ("fp8_matmul", "block_scaled", block_scaled),
        ("int4_matmul", None, lambda x, w, scale: x @ ((nibbles(w) - 8.0) * scale.repeat(128, 1)).T),
        ("mxfp4_matmul", None, lambda x, w, scale: x @ (np.float64(nibbles(w).view(E2M1)) * scale.repeat(32, 1)).T),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_product_reads_its_format_as_checkpoints_have_it(name, entry, formula):
    arrays = draw_inputs(graph(example(name), entry, sizes={"token": 3, "model": 256, "out": 130}))
    expected = formula(*(each if each.dtype.kind in "iu" else each.astype(np.float64) for each in arrays))
    error = np.float64(hr.jit(hr.load(name, entry), "numpy")(*arrays)) - expected
    assert np.linalg.norm(error) <= (0 if entry == "int8" else 2**-8) * np.linalg.norm(expected)


def tiny_llamas():
    """The inputs of llama_4bit.hr, and those of llama.hr with the matrices that they stand for."""
    names = [each.name for each in graph(example("llama")).inputs]
    wide = dict(zip(names, llama_inputs(TINY_LLAMA), strict=True))
    narrow = dict(wide)
    for name in MATRICES:
        shape, layers = wide[name].shape, () if name == "classifier" else (TINY_LLAMA["layer"],)
        each_layer = wide[name].reshape(np.prod(layers, dtype=int), -1, 16)
        values, scale, unit = map(np.array, zip(*map(by_nvidia, each_layer), strict=True))
        wide[name] = (values * scale[..., None] * unit[:, None, None]).reshape(shape).astype(wide[name].dtype)
        narrow[name] = values.reshape(shape).astype(E2M1)
        narrow[f"{name}_scale"] = scale.reshape(*shape[:-1], -1).astype(E4M3)
        narrow[f"{name}_unit"] = unit.reshape(layers).astype(np.float32)
    return narrow, wide


@pytest.mark.parametrize(
    "backend", ["numpy", *(pytest.param(each, marks=pytest.mark.thorough) for each in ("xla", "rdu"))]
)
def test_llama_in_4_bits_is_llama_with_the_same_matrices(backend):
    narrow, wide = tiny_llamas()
    step = hr.jit(hr.load("llama_4bit"), backend, chip="sn40l" if backend == "rdu" else None)
    assert_agrees(step(**narrow), graph(example("llama"), sizes=TINY_LLAMA), list(wide.values()))


@pytest.mark.thorough
def test_llama_in_4_bits_takes_far_fewer_cycles_on_an_sn40l():
    steps = (hr.jit(hr.load(name), "rdu", chip="sn40l", donate=("keys", "values")) for name in ("llama", "llama_4bit"))
    wide, narrow = (each.profile(timing_only=True) for each in steps)
    assert wide.cycles >= 2.8 * narrow.cycles


def system(size):
    return draw_inputs(graph(example("refinement"), sizes={"row": size}))


@pytest.mark.parametrize(
    "backend", ["numpy", *(pytest.param(each, marks=pytest.mark.thorough) for each in ("xla", "rdu"))]
)
@pytest.mark.parametrize(("entry", "narrow"), [("in_bf16", ml_dtypes.bfloat16), ("in_fp8", E4M3)])
def test_refinement_reaches_the_accuracy_of_f32(entry, narrow, backend):
    """That is the condition number times f32's rounding, which an exact solve with the narrow matrix is far from."""
    a, b = system(128)
    exact, bound = np.linalg.solve(np.float64(a), b), np.linalg.cond(a) * 2.0**-24
    x, is_solved = hr.jit(hr.load("refinement", entry), backend)(a, b)
    rough = np.linalg.solve(rounded(256 * a, narrow) / 256, b)
    assert (
        is_solved and np.linalg.norm(x - exact) <= bound * np.linalg.norm(exact) < np.linalg.norm(rough - exact) / 100
    )


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["numpy", "xla"])
def test_refinement_says_whether_it_solved_the_system(backend):
    (a, b), solve = system(32), hr.jit(hr.load("refinement", "in_fp8"), backend)
    x, is_solved = solve(a, 0 * b)
    assert is_solved and not np.any(x)
    assert solve(1e12 * a, b)[1] and solve(a, 1e-9 * b)[1]
    assert not solve(np.ones_like(a), b)[1]
    assert not solve(a, np.nan * b)[1]


def test_the_program_on_the_page_is_one_kernel_that_loads_only_the_narrow_bytes():
    page = (Path(__file__).parents[2] / "docs/quantisation.md").read_text(encoding="utf-8")
    program = hr.parse(page.partition("```python\n")[2].partition("```")[0])
    report = hr.jit(program, "rdu", sizes={"token": 1}).profile(timing_only=True)
    assert report.kernel_calls == 1 and report.dram_bytes < 5 / 8 * 512 * 1024
