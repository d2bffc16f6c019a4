"""The GPU benchmark, as far as it runs without a GPU."""

import importlib
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


@pytest.mark.thorough
def test_the_command_prints_its_tables():
    command = [sys.executable, BENCHMARKS / "gpu.py", "--small", "--quick", "layernorm", "loss"]
    printed = subprocess.run(command, check=True, capture_output=True, encoding="utf-8").stdout
    assert printed.count("| Layer norm |") == printed.count("| Linear and loss |") == 2
    assert "wrong" not in printed and "failed" not in printed


@pytest.mark.thorough
def test_another_version_is_loaded_from_its_own_folder(tmp_path):
    (tmp_path / "__init__.py").write_text("raise SystemExit('the other version')")
    command = [sys.executable, BENCHMARKS / "gpu_versions.py", "--shrink=64", "--rounds=1"]
    assert "the other version" in subprocess.run([*command, tmp_path], capture_output=True, encoding="utf-8").stderr
    printed = subprocess.run([*command, BENCHMARKS.parent], check=True, capture_output=True, encoding="utf-8").stdout
    assert "| layernorm |" in printed


@pytest.mark.thorough
def test_the_llama_benchmark_agrees_with_both_of_its_peers():
    command = [sys.executable, BENCHMARKS / "gpu_llama.py", "--small"]
    printed = subprocess.run(command, check=True, capture_output=True, encoding="utf-8").stdout
    assert printed.count("| Headrace |") == 2
    assert "| jax.jit, scan |" in printed and "| jax.jit, unrolled |" in printed


def test_a_contender_that_is_wrong_or_fails_is_not_timed(benchmark_module):
    gpu = benchmark_module("gpu")

    def exhausted(x):
        raise RuntimeError("CUDA out of memory")

    runs = [jnp.exp, jnp.exp2, lambda x: x * jnp.nan, lambda x: x[:1], exhausted]
    x = jnp.arange(4.0)
    outcomes = gpu.race([gpu.Contender("peer", run) for run in runs], [x], jnp.exp(x), tolerance=1e-5)
    assert [each.failure for each in outcomes] == [None, "wrong", "wrong", "failed", "out of memory"]
    assert [len(each.rounds) for each in outcomes] == [gpu.ROUNDS, 0, 0, 0, 0]


def test_a_call_is_charged_for_all_its_kernels(benchmark_module, monkeypatch):
    timing, launched = benchmark_module("timing"), []

    def profile(run):
        launched.clear()
        run()
        return launched

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(timing, "profiled_kernels", profile)
    assert timing.time_round(lambda: launched.extend([("a", 0.25), ("b", 0.5)]), lambda _: None) == timing.Round(750, 2)
