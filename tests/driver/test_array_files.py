"""The types of the arrays that `--input` reads, and which arrays of an archive it reads."""

import json
import math
from pathlib import Path

import headrace as hr
import ml_dtypes
import numpy as np
import pytest
from headrace.backends import memory
from headrace.driver.cli.input_files import read_inputs
from headrace.ir.types import DType
from support import headrace

PROGRAM = "axis n = 4\ndef f(x: f32[n]) -> f32[n]:\n    return x * 1.0\n"
VALUES = [1, 2, 4, 1]
SCALAR_TYPES = [each for each in vars(ml_dtypes).values() if isinstance(each, type) and issubclass(each, np.generic)]
SELF_DESCRIBING = (ml_dtypes.bfloat16, ml_dtypes.float8_e5m2)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("f.hr").write_text(PROGRAM)


def read(flag, declared="f32"):
    return read_inputs(hr.parse(PROGRAM), [flag], {"x": declared})["x"]


def save_both(array):
    np.save("x.npy", array)
    np.savez_compressed("x.npz", x=array)
    return "x=x.npy", "x.npz"


def save_safetensors(**tensors):
    """By hand, since the library writes only NumPy's types. Each tensor is its type, its shape and its bytes."""
    header, data = {}, b""
    for name, (code, shape, contents) in tensors.items():
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [len(data), len(data) + len(contents)]}
        data += contents
    text = json.dumps(header).encode()
    Path("w.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)


@pytest.mark.parametrize("kind", [each for each in SCALAR_TYPES if each not in SELF_DESCRIBING])
def test_raw_bytes_are_refused_for_a_type_that_is_not_saved_so(kind):
    for flag in save_both(np.ones(4, kind)):
        for declared in ("f32", "f16", "bf16", "f8e5m2", "i32", "bool"):
            with pytest.raises(hr.Error, match=rf":2:7: error: 'x.np.' holds raw bytes .* 'x' is {declared}"):
                read(flag, declared)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("kind", SELF_DESCRIBING)
def test_a_type_that_the_file_identifies_is_read_for_any_parameter(kind, order):
    bits = np.array(VALUES, kind).view(f"u{np.dtype(kind).itemsize}")
    for flag in save_both(bits.astype(bits.dtype.newbyteorder(order)).view(np.dtype(kind).newbyteorder(order))):
        for declared in ("f32", "bf16", "f8e4m3"):
            assert read(flag, declared).tolist() == VALUES


@pytest.mark.parametrize("dtype", [DType.BF16, DType.F8E4M3])
def test_bytes_that_plain_numpy_saved_again_need_their_type_declared(dtype):
    np.save("first.npy", np.array(VALUES, dtype.numpy))
    for flag in save_both(np.load("first.npy")):
        assert read(flag, str(dtype)).tolist() == VALUES
        with pytest.raises(hr.Error, match=f"declare its type if it is .*{dtype}"):
            read(flag)


@pytest.mark.parametrize("command", ["run", "compare"])
def test_the_type_flag_declares_raw_bytes(command):
    np.save("x.npy", np.array(VALUES, ml_dtypes.float8_e4m3fn))
    line = f"{command} f.hr --backend rdu --input x=x.npy"
    assert "raw bytes" in headrace(line, status=1)
    headrace(f"{line} --type x=f8e4m3")


@pytest.mark.parametrize("dtype", ["bf16", "f8e4m3", "f8e5m2", "f8e8m0", "f4e2m1"])
def test_an_output_can_be_the_next_input(dtype):
    np.save("x.npy", VALUES)
    headrace(f"run f.hr --backend numpy --type out0={dtype} --input x=x.npy --output o.npz")
    assert read("x=o.npz").tolist() == read("x=o.npz", dtype).tolist() == VALUES


@pytest.mark.parametrize(("code", "bits"), [("F6_E2M3", 6), ("F6_E3M2", 6)])
def test_an_unsupported_tensor_matters_only_if_it_is_wanted(code, bits):
    plain, exotic = ("F32", [4], np.float32(VALUES).tobytes()), (code, [4], bytes(4 * bits // 8))
    save_safetensors(s=exotic, x=plain)
    assert read("x=w.safetensors").tolist() == VALUES
    with pytest.raises(hr.Error, match="has no parameter 's'"):
        read("w.safetensors")
    save_safetensors(s=plain, x=exotic)
    with pytest.raises(hr.Error, match=f"'x' in 'w.safetensors' has the type {code}, which is not supported"):
        read("x=w.safetensors")


@pytest.mark.parametrize(
    ("code", "declared", "contents", "expected"),
    [
        ("F4", "f32", b"\x8f\x21", [-6, -0.0, 0.5, 1]),
        ("F8_E8M0", "f32", b"\x7f\x80\x7e\x00", [1, 2, 0.5, 2**-127]),
        ("U8", "f8e8m0", b"\x7f\x80\x7e\x00", [1, 2, 0.5, 2**-127]),
        ("U8", "u8", b"\x7f\x80\xff\x00", [127, 128, 255, 0]),
        ("I8", "i8", b"\x7f\x80\xff\x00", [127, -128, -1, 0]),
    ],
)
def test_quantised_tensors_are_read_as_checkpoints_hold_them(code, declared, contents, expected):
    save_safetensors(x=(code, [4], contents))
    assert read("w.safetensors", declared).astype(np.float32).tobytes() == np.float32(expected).tobytes()


@pytest.mark.parametrize("dtype", [DType.I4, DType.U4, DType.F4E2M1, DType.F8E8M0], ids=str)
def test_a_quantised_array_goes_through_a_run(dtype):
    x = np.array([1, 3, 7, 15], np.uint8).view(dtype.numpy)
    Path("f.hr").write_text(f"axis n = 4\ndef f(x: {dtype}[n]) -> {dtype}[n]:\n    return x\n")
    for flag in (*save_both(x), "x=o.npz"):
        headrace(f"run f.hr --backend numpy --input {flag} --output o.npz")
        assert np.load("o.npz")["out0"].tolist() == x.tolist()


def test_raw_bytes_of_eight_bits_are_not_taken_for_four():
    np.save("x.npy", np.array(VALUES, ml_dtypes.float8_e4m3fn))
    with pytest.raises(hr.Error, match="holds the raw byte 0x48, which is no i4"):
        read("x=x.npy", "i4")


def test_raw_bytes_beside_the_wanted_array_do_not_matter():
    np.savez("w.npz", x=VALUES, s=np.ones(4, ml_dtypes.int4))
    assert read("x=w.npz").tolist() == VALUES


@pytest.mark.parametrize("name", ["w.npz", "w.safetensors"])
def test_only_the_wanted_array_must_fit_in_memory(name, monkeypatch):
    monkeypatch.setattr(memory, "host_memory_bytes", lambda: 1000)
    for wanted, other in ([4], [1000]), ([1000], [4]):
        np.savez("w.npz", x=np.zeros(wanted, np.uint16), s=np.zeros(other, np.uint16))
        save_safetensors(x=("U16", wanted, bytes(2 * math.prod(wanted))), s=("U16", other, bytes(2 * math.prod(other))))
        if wanted < other:
            assert read(f"x={name}").tolist() == [0] * 4
        else:
            with pytest.raises(hr.Error, match=f"not enough memory for reading '{name}'"):
                read(f"x={name}")
