"""The command line, and the files that it reads and writes."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from headrace.driver import loading
from headrace.driver.measure import profiling
from safetensors.numpy import save_file
from support import headrace

PROGRAM = """
axis n = 3
gain = 2

def scale(x: bf16[n], y: f32[n] = 1.0) -> (bf16[n], f32[n]):
    return x * gain, y + 1
"""
RUN = "run scale.hr --backend numpy"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("scale.hr").write_text(PROGRAM)


def test_compare_prints_a_list_of_reports():
    rows = json.loads(headrace("compare softmax --size rows=3 --size cols=5 --json"))
    assert [row["backend"] for row in rows] == ["xla"] * 3 + ["rdu"] * 3
    assert [row["kernel_calls"] for row in rows] == [4, 1, 1] * 2


def test_run_takes_the_flags_of_the_options():
    np.save("x.npy", [1, 2, 3, 4, 5])
    text = headrace("run scale.hr --input x=x.npy --const gain=1.5 --type out1=f16 --tile n=2 --check --output o.npz")
    assert "kernel calls" in text and "n=2" in text and "error" in text
    with np.load("o.npz") as saved:
        assert saved["out0"].tolist() == [1.5, 3, 4.5, 6, 7.5]
        assert (saved["out0"].dtype, saved["out1"].dtype) == (np.float32, np.float16)


def test_the_seed_chooses_the_inputs():
    for name, seed in ("a", 1), ("b", 1), ("c", 2):
        headrace(f"{RUN} --seed {seed} --output {name}.npz")
    a, b, c = (np.load(f"{name}.npz")["out0"].tolist() for name in "abc")
    assert a == b != c


def test_what_show_prints_runs():
    Path("saved.hrir").write_text(headrace("show scale.hr --after fuse"))
    assert json.loads(headrace("run saved.hrir --tile n=2 --check --json"))["error"] == 0
    assert "are fixed" in headrace("run saved.hrir --size n=4", status=1)
    assert headrace("show scale.hr --after all").count("# ---- after") == 9
    assert headrace("show scale.hr --code") != headrace("show scale.hr")


@pytest.mark.parametrize("flag", ["x=x.npy", "x.npz", "x=x.npz", "x.safetensors", "x=other.npz", "lr=1.npz"])
def test_bf16_is_read_from_every_format(flag):
    x = np.array([1.5, -2], ml_dtypes.bfloat16)
    np.save("x.npy", x)
    np.savez_compressed("x.npz", x=x)
    np.savez("other.npz", x)
    np.savez("lr=1.npz", x=x)
    save_file({"x": x}, "x.safetensors")
    headrace(f"{RUN} --input {flag} --output out.npz")
    assert np.load("out.npz")["out0"].tolist() == [3, -4]


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.safetensors"])
@pytest.mark.parametrize("kept", [0, 7, 40, -3])
def test_a_truncated_file_is_refused_by_name(name, kept):
    np.save("x.npy", np.ones(3))
    np.savez("x.npz", x=np.ones(3))
    save_file({"x": np.ones(3)}, "x.safetensors")
    Path(name).write_bytes(Path(name).read_bytes()[:kept])
    assert f"cannot read '{name}'" in headrace(f"{RUN} --input x={name}", status=1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--input x=objects.npy", "'objects.npy' holds a pickle"),
        ("--input objects.npz", "'objects.npz' holds a pickle"),
        ("--input x=pickle.npy", "'pickle.npy' holds a pickle"),
        ("--input x=absent.npy", "cannot read 'absent.npy'"),
        ("--input .", "cannot read '.'"),
        ("--input x.npy", "--input NAME=x.npy"),
        ("--input pair.npz", "gives 'arr_0', but scale(x, y) has no parameter 'arr_0'"),
        ("--input x=pair.npz", "it holds arr_0, arr_1"),
        ("--input x=x.npy --input x=x.npy", "given twice"),
        ("--input x=x.npy --size n=4", "scale.hr:5:11: error: axis 'n' is 3"),
        ("--output absent/out.npz", "cannot write 'absent/out.npz'"),
        ("--output .", "it is a folder"),
        ("--output out.npy", "saved as .npz"),
        ("--buffers 2 --no-pipeline", "pipeline off"),
        ("--chip sn40l", "use the back end 'rdu'"),
        ("--set dram.channels=1", "use the back end 'rdu'"),
        ("--timing-only", "timed by the clock"),
        ("--trace t.json", "cannot be traced"),
        ("--backend xla --target gpu", "'hopper' for a GPU"),
        ("--donate x,z", "no parameter 'z' to donate"),
        ("--backend rdu --target cpu", "choose a chip instead"),
        ("--backend rdu --set dram.chanels=1", "dram.chanels"),
        ("--backend rdu --trace scale.hr", "end the name with .json"),
        ("--backend rdu --trace absent/t.json", "cannot write 'absent/t.json'"),
    ],
)
def test_mistakes_are_refused_before_the_run(flags, message, monkeypatch):
    monkeypatch.delattr(profiling, "profile")
    np.save("x.npy", np.ones(3))
    np.save("objects.npy", np.array([{}], object))
    np.savez("objects.npz", x=np.array([{}], object))
    np.savez("pair.npz", 1, 2)
    Path("pickle.npy").write_bytes(pickle.dumps([1, 2, 3]))
    assert message in headrace(f"{RUN} {flags}", status=1)


@pytest.mark.parametrize(
    "line",
    [
        "run",
        "run scale.hr --sizes n=3",
        "run scale.hr --size n",
        "run scale.hr --size n=big",
        "run scale.hr --size n=1 --size n=2",
        "run scale.hr --const gain=two",
        "run scale.hr --seed -1",
        "show scale.hr --after fuse --code",
        "run scale.hr --backend rdu --set dram.channels",
        "run scale.hr --backend rdu --timing-only --check",
        "run scale.hr --backend rdu --timing-only --output out.npz",
    ],
)
def test_a_wrong_call_exits_with_2(line):
    assert "Usage" in headrace(line, status=2)


def test_a_failed_check_leaves_the_output_as_it_was(monkeypatch):
    Path("out.npz").write_text("precious")
    monkeypatch.setattr(profiling, "reference_outputs", lambda *_: (np.full(3, 100.0), np.full(3, 2.0)))
    assert "do not agree" in headrace(f"{RUN} --check --output out.npz", status=1)
    assert Path("out.npz").read_text() == "precious"


def test_a_full_disk_leaves_the_output_as_it_was(monkeypatch):
    def fill_the_disk(path, **_):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    Path("out.npz").write_text("precious")
    monkeypatch.setattr(np, "savez", fill_the_disk)
    assert "No space left" in headrace(f"{RUN} --output out.npz", status=1)
    assert Path("out.npz").read_text() == "precious"
    assert sorted(os.listdir()) == ["out.npz", "scale.hr"]


def test_the_output_keeps_its_link_and_permissions():
    Path("real.npz").touch(mode=0o600)
    Path("link.npz").symlink_to("real.npz")
    headrace(f"{RUN} --output link.npz")
    assert np.load("real.npz").files == ["out0", "out1"]
    assert Path("real.npz").stat().st_mode & 0o777 == 0o600


def test_a_path_stays_text():
    assert "[red]\\x1b]0;x.hr" in headrace("run '[red]\x1b]0;x.hr'", status=1)


def test_ctrl_c_is_quiet(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(loading, "load", interrupt)
    assert headrace(RUN, status=130) == ""


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "headrace", "show", "scale.hr", "--backend", "numpy"]
    finished = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert finished.stderr == b""
