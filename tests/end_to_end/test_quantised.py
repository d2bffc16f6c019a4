"""Types of 8 and 4 bits, `unpack`, shifts and `round`, on every back end. ml_dtypes and NumPy say what is right."""

import functools

import headrace as hr
import jax
import numpy as np
import pytest
from generated import run_generated, runs
from headrace.dsl import make_source
from headrace.ir.text.parser import parse_program
from headrace.ir.text.printer import format_program
from headrace.ir.types import DType
from jax.experimental.pallas import tpu as pltpu
from support import assert_agrees, draw_inputs, graph, headrace, scheduled

QUANTISED = [each for each in DType if each.is_quantised]
thorough = pytest.mark.thorough


def on_host(backend, text, arrays, **options):
    return hr.jit(hr.parse(text), backend, **options)(*arrays)


def on_tpu(text, arrays):
    with jax.default_device(jax.devices("cpu")[0]), pltpu.force_tpu_interpret_mode():
        function = hr.jit(hr.parse(text), target="tpu")
        lowered = function.lower(*arrays)
        assert {kernel.emitter for kernel in lowered.kernels} == {"pallas_tpu"}, lowered.remarks
        return function(*arrays)


everywhere = pytest.mark.parametrize(
    "run",
    [
        pytest.param(functools.partial(on_host, "numpy"), id="numpy"),
        pytest.param(functools.partial(on_host, "xla"), id="xla"),
        pytest.param(functools.partial(on_host, "rdu"), id="rdu", marks=thorough),
        pytest.param(on_tpu, id="tpu", marks=thorough),
        *(
            pytest.param(functools.partial(run_generated, target=target), id=target, marks=[runs, thorough])
            for target in ("hopper", "ampere")
        ),
    ],
)


def types(*quick, also=()):
    marked = [pytest.param(each, marks=[thorough] * (each not in quick)) for each in (*QUANTISED, *also)]
    return pytest.mark.parametrize("dtype", marked, ids=str)


def from_bits(codes, dtype):
    return (codes & (2**dtype.bits - 1)).astype(f"u{dtype.numpy.itemsize}").view(dtype.numpy)


def converted(x, dtype):
    if dtype.is_float:
        return x.astype(dtype.numpy)
    return np.clip(np.trunc(np.nan_to_num(x)), dtype.limits.min, dtype.limits.max).astype(dtype.numpy)


def delicate_floats(dtype):
    """Every value of the type, every tie and its two neighbours, and every power of two, with both signs."""
    values = from_bits(np.arange(256), dtype).astype(np.float64)
    values = np.unique(np.abs(values[np.isfinite(values)]))
    beyond = 2 * values[-1] - values[-2]
    ties = np.float32((values + np.append(values[1:], beyond)) / 2)
    near = [np.nextafter(ties, np.float32(side)) for side in (0, np.inf)]
    sizes = np.float32([*values, *ties, *np.concatenate(near), *2.0 ** np.arange(-149, 128), 0, 3.4e38, np.inf, np.nan])
    return np.resize([sizes, -sizes], -(-2 * len(sizes) // 256) * 256)


def assert_same_bits(ours, theirs):
    """But for those of a NaN."""
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    wide = [np.asarray(each).astype(np.float32) for each in (ours, theirs)]
    np.testing.assert_array_equal(*(np.where(each == each, each.view(np.int32), -1) for each in wide))


@everywhere
@types(DType.I4, DType.F8E8M0)
@np.errstate(all="ignore")
def test_every_bit_pattern_converts_both_ways(dtype, run):
    x = delicate_floats(dtype)
    y = from_bits(np.arange(len(x)), dtype)
    text = f"""axis n = {len(x)}
def f(x: f32[n], y: {dtype}[n]) -> ({dtype}[n], f32[n], f32[n], {dtype}[n]):
    return cast(x, {dtype}), cast(x, {dtype}), y, y
"""
    expected = converted(x, dtype), converted(x, dtype).astype(np.float32), y.astype(np.float32), y
    for pair in zip(run(text, [x, y]), expected, strict=True):
        assert_same_bits(*pair)


@everywhere
@types(DType.F4E2M1, also=[DType.BF16, DType.F16])
@np.errstate(all="ignore")
def test_every_bit_pattern_unpacks_from_every_place(dtype, run):
    count, length = 32 // dtype.bits, max(2**dtype.bits, 256)
    codes = (np.arange(length)[:, None] + 5 * np.arange(count)) % 2**dtype.bits
    words = (codes << dtype.bits * np.arange(count)).sum(1).astype(np.int32)
    text = f"""axis n = {length}, part = {count}
def f(x: i32[n]) -> f32[n, part]:
    return unpack(x, {dtype}, part)
"""
    assert_same_bits(run(text, [words]), from_bits(codes, dtype).astype(np.float32))


@thorough
@everywhere
@pytest.mark.parametrize("packed", [DType.U8, DType.I8], ids=str)
def test_the_lower_half_of_a_byte_comes_first(packed, run):
    text = f"""axis n = 256, half = 2
def f(x: {packed}[n]) -> (i4[n, half], u4[n, half], f4e2m1[n, half]):
    return unpack(x, i4, half), unpack(x, u4, half), unpack(x, f4e2m1, half)
"""
    results = run(text, [from_bits(every := np.arange(256), packed)])
    assert [np.asarray(each)[0x8F].tolist() for each in results] == [[-1, -8], [15, 8], [-6, 0]]
    for result, dtype in zip(results, (DType.I4, DType.U4, DType.F4E2M1), strict=True):
        assert_same_bits(result, from_bits(np.stack([every, every >> 4], 1), dtype))


@everywhere
def test_shifts_rounding_and_clamping(run):
    text = """axis n = 256
def f(x: i32[n], count: i32[n], y: f32[n]) -> (i32[n], i32[n], i32[n], f32[n], i8[n]):
    return x << count, x >> count, (x << 32) + (x >> 40) + (1 << 2 + 1 & 15), round(y), cast(x >> 23, i8)
"""
    x = np.random.default_rng(0).integers(-(2**31), 2**31, 256).astype(np.int32)
    count = np.resize(np.int32([*range(-2, 35), 64, 256, -(2**31), 2**31 - 1]), 256)
    y = np.resize(np.float32([*np.arange(-12, 13) / 4, 0.49999997, 2**23 - 0.5, 2**23 + 1, 3e38, -np.inf, np.nan]), 256)
    inside = np.where((count >= 0) & (count < 32), count, 32)
    left, right, constants, rounded, clamped = run(text, [x, count, y])
    np.testing.assert_array_equal(left, (np.int64(x) << inside).astype(np.int32))
    np.testing.assert_array_equal(right, np.int64(x) >> inside)
    np.testing.assert_array_equal(constants, 8 - (x < 0))
    assert_same_bits(rounded, np.rint(y))
    assert_same_bits(clamped, np.clip(x >> 23, -128, 127).astype(np.int8))


AXES = "axis r = 12, c = 9, k = 5, pair = 2\n"
USES = {
    "products": "(x: {0}[r, c], y: {0}[c, k], z: bf16[c]) -> (f32[r, k], f32[r]):\n    return MM(x, y, c), MM(x, z, c)",
    "order": "(x: {0}[r, c]) -> ({0}[c], i32[c], {0}[r, c]):\n    return Reduce(max, x, r), Reduce(argmax, x, r), "
    "Scan(min, x, r)",
    "positions": "(x: {0}[r, c], at: u8[k] = 2 * index(k)) -> ({0}[k, c], {0}[r, c], f32[r, c]):\n"
    "    rows = Gather(x, at, r)\n"
    "    return rows, Scatter(replace, x, at + 1, rows, r), Scatter(add, x, cast(at // 4, u4), rows, r)",
    "control": "(x: {0}[r, c], y: f32[r, c]) -> {0}[r, c]:\n"
    "    for i in r:\n"
    "        if cast(i, u4) >> 1 != 2:\n"
    "            x = Scatter(replace, x, i, 1 + cast(3 * abs(Gather(y, i, r)), u4), r)\n"
    "    return x",
}


@thorough
@pytest.mark.parametrize("dtype", [DType.I4, DType.U8, DType.F4E2M1, DType.F8E8M0], ids=str)
@pytest.mark.parametrize("name", USES)
def test_they_work_in_every_pattern_in_ragged_tiles_and_in_shards(name, dtype):
    text = f"{AXES}def f{USES[name].format(dtype)}\n"
    arrays = draw_inputs(program := graph(text))
    for backend in ("xla", "rdu"):
        for options in ({"tile": {"r": 5, "c": 3}}, {"shard": {"r": min(jax.device_count(), 2)}}):
            assert_agrees(on_host(backend, text, arrays, **options), program, arrays)


@pytest.mark.parametrize(
    ("parameter", "formula"),
    [("i4", "x"), ("f8e8m0", "x"), ("f32", "round(x)"), ("i32", "x << 1 >> (x < 1 << x)"), ("f32", "cast(x, f4e2m1)")],
)
def test_their_text_is_of_version_3_and_parses_back(parameter, formula):
    program = graph(f"{AXES}def f(x: {parameter}[r]) -> f32[r]:\n    return {formula}\n")
    for text in map(format_program, (program, scheduled(program))):
        assert text.startswith("hrir 3\n")
        assert format_program(parse_program(make_source("test.hrir", text))) == text


@pytest.mark.parametrize("backend", ["numpy", "xla"])
def test_a_gather_of_scales_is_0_out_of_range_even_if_it_is_stored(backend):
    text = f"{AXES}def f(x: f8e8m0[pair]) -> f32[k]:\n    return Gather(Gather(x, index(k), pair), 4 - index(k), k)\n"
    assert on_host(backend, text, [np.float32([1, 2])], fuse=False).tolist() == [0, 0, 0, 2, 1]


def test_gradients_pass_only_through_a_cast_to_a_float():
    loaded = hr.parse(f"""{AXES}def f(x: f32[pair], w: u8, scale: f8e8m0) -> f32[pair]:
    return cast(x, f4e2m1) * unpack(w, f4e2m1, pair) * scale + round(x) + cast(x, i8)
""")
    arrays = np.float32([0.3, 9]), 0x2F, 4.0, np.ones(2, np.float32)
    assert hr.jit(hr.grad(loaded), "numpy")(*arrays).tolist() == [-24, 4]
    with pytest.raises(hr.Error, match="'w' is u8, and only a float has a gradient"):
        hr.grad(loaded, "w")


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("unpack(x, u4, pair)", "takes the bits of integers"),
        ("unpack(w, i8, pair)", "narrower than u8"),
        ("unpack(w, bool, pair)", "narrower than u8"),
        ("unpack(w, u4, k)", "one u8 holds 2 of u4, but 'k' is 5"),
        ("unpack(w + 1, u4, pair)", "one i32 holds 8 of u4"),
        ("unpack(unpack(cast(w, i32), u8, four), u4, four)", "already has the axis 'four'"),
        ("x << 1", "'<<' takes integers, not f32"),
        ("w >> 0.5", "'>>' takes integers"),
        ("cast(x, int4)", "i4"),
        ("x", "the result is declared i8, but this is a float"),
    ],
)
def test_errors_in_a_program(formula, message):
    with pytest.raises(hr.Error, match=rf"(?s)test.hr:4:\d+: error: .*{message}"):
        graph(f"{AXES}axis four = 4\ndef f(x: f32[r], w: u8[r]) -> i8[r]:\n    return {formula}\n")


@pytest.mark.parametrize(
    ("dtype", "given", "message"),
    [
        ("u8", [0, -1], "-1, which does not fit in u8"),
        ("i4", np.uint8([1, 0x8F]), "143, which does not fit in i4.*call unpack"),
        ("i8", [1.0, 2.0], "'x' is i8, but was given floats"),
        ("f8e8m0", np.uint8([127, 128]), "its bits or its values"),
    ],
)
def test_errors_in_an_argument(dtype, given, message):
    function = hr.jit(hr.parse(f"{AXES}def f(x: f32[pair]) -> f32[pair]:\n    return x\n"), "numpy", types={"x": dtype})
    with pytest.raises(hr.Error, match=f"(?s):2:7: error: .*{message}"):
        function(given)


@thorough
def test_traced_integers_are_clamped():
    function = hr.jit(hr.parse(f"{AXES}def f(x: i4[pair]) -> i32[pair]:\n    return x\n"))
    assert jax.jit(function)(np.int32([-100, 9])).tolist() == [-8, 7]


@thorough
@pytest.mark.parametrize("dtype", ["i4", "u8", "f4e2m1", "f8e8m0"])
def test_the_commands_make_their_own_inputs(dtype, tmp_path):
    (path := tmp_path / "f.hr").write_text(f"{AXES}def f(x: f32[c, k]) -> f32[c]:\n    return sum(x, k)\n")
    for command in ("run --check", "explain --backend rdu", "compare --backend rdu"):
        assert "nan" not in headrace(f"{command} {path} --type x={dtype}").split()


@thorough
def test_shards_of_4_bits_can_be_profiled():
    text = f"{AXES}def f(x: i4[r, c]) -> i32[r, c]:\n    return x + 1\n"
    assert hr.jit(hr.parse(text), shard={"r": min(jax.device_count(), 2)}).profile(check=True).error == 0
