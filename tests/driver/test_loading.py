"""`load` and `parse`, saved IR, and what importing the package costs."""

import subprocess
import sys

import headrace as hr
import numpy as np
import pytest
from headrace.passes import PASS_NAMES

SIZES = {"rows": 3, "cols": 5}


def softmax_ir(after):
    return hr.jit(hr.load("softmax"), sizes=SIZES).lower().ir(after=after)


def test_help_imports_nothing_heavy():
    script = "import sys, headrace.driver.cli; print(sorted({'jax', 'lark', 'numpy', 'networkx'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


def test_the_public_names():
    assert hr.__all__ == [
        "Error",
        "compare",
        "grad",
        "jit",
        "load",
        "load_chip",
        "parse",
        "to_torch",
        "torch_graphs",
        "trace",
    ]
    assert all(callable(getattr(hr, name)) and name in dir(hr) for name in hr.__all__)
    assert not hasattr(hr, "Report")


def test_a_file_comes_before_an_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "attention").mkdir()
    assert hr.load("attention", entry="full").name == "full"
    (tmp_path / "softmax").write_text("def mine(x: f32) -> f32:\n    return x\n")
    assert hr.load("softmax").name == hr.load(tmp_path / "softmax").name == "mine"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: hr.load("atention"), "did you mean 'attention'"),
        (lambda: hr.load("nowhere/softmax.hr"), "nowhere/softmax.hr"),
        (lambda: hr.load(3), "takes a path"),
        (lambda: hr.load("axis n = 1\n"), "parse"),
        (lambda: hr.parse(None), "takes a string"),
        (lambda: hr.jit("softmax.hr"), "load or parse"),
        (lambda: hr.compare(None), "load or parse"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(hr.Error, match=message):
        mistake()


def test_a_missing_file_has_no_line_to_point_at(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.hr").touch()
    with pytest.raises(hr.Error) as raised:
        hr.load("mien.hr")
    assert str(raised.value) == "mien.hr:1:1: error: no such file: 'mien.hr'\n  did you mean 'mine.hr'?"


@pytest.mark.parametrize(
    ("load", "path", "name"),
    [
        (hr.load, "examples/softmax.hr", "softmax"),
        (hr.load, "examples/softmax", "softmax"),
        (hr.load, "strip_matmul.hrir", "strip_matmul"),
        (hr.load_chip, "sn40l.toml", "sn40l"),
    ],
)
def test_a_missing_file_that_is_bundled_gets_a_hint(load, path, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(hr.Error, match=f"no such file: '{path}'\n.*write just '{name}'"):
        load(path)
    (tmp_path / path).mkdir(parents=True)
    with pytest.raises(hr.Error, match=r"name a file inside it$"):
        load(path)


@pytest.mark.parametrize("after", ["parse", *PASS_NAMES])
def test_ir_after_any_pass_loads_and_runs(after):
    saved = hr.parse("# edited\n\n" + softmax_ir(after))
    np.testing.assert_allclose(hr.jit(saved, backend="numpy")(np.zeros((3, 5))), 0.2, rtol=1e-6)
    assert hr.jit(saved).lower().kernel_calls == 1


def test_a_constant_called_hrir_does_not_make_a_file_ir():
    assert hr.parse("hrir = 1\ndef f(x: f32) -> f32:\n    return x + hrir\n").name == "f"


def test_saved_ir_is_fixed():
    text = softmax_ir("tile")
    saved = hr.parse(text)
    for options in ({"sizes": SIZES}, {"constants": {"eps": 1}}, {"types": {"x": "bf16"}}):
        with pytest.raises(hr.Error, match="are fixed"):
            hr.jit(saved, **options).lower()
    with pytest.raises(hr.Error, match=r"shape \(3, 5\) in this IR, but was given \(3, 4\)"):
        hr.jit(saved)(np.zeros((3, 4)))
    with pytest.raises(hr.Error, match="holds only 'softmax'"):
        hr.parse(text, entry="other")
    with pytest.raises(hr.Error, match="no IR after 'fuse'"):
        hr.jit(saved).lower().ir(after="fuse")


def test_saved_ir_remembers_its_target():
    lowered = hr.jit(hr.load("softmax"), target="hopper").lower()
    assert hr.jit(hr.parse(lowered.ir(after="tile"))).lower().kernels[0].tiles == lowered.kernels[0].tiles
