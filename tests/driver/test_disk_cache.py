"""Executables that outlive their process."""

import os
from concurrent.futures import ThreadPoolExecutor

import headrace as hr
import jax
import numpy as np
import pytest
from headrace.driver import compilation, disk_cache

X = np.float32([[0, 1], [2, 0]])
TEXT = "axis r = 2, c = 2\ngain = 2.0\ndef f(x: f32[r, c], unused: f32 = 0) -> f32[r, c]:\n    return exp(x * gain)\n"


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """The names of the programs that went through the passes."""
    monkeypatch.setenv("HEADRACE_CACHE_DIR", str(tmp_path))
    names, run_passes = [], compilation.run_passes
    monkeypatch.setattr(
        compilation, "run_passes", lambda each, *rest: names.append(each.name) or run_passes(each, *rest)
    )
    return names


def call(x=X, **options):
    return hr.jit(hr.parse(TEXT), **options)(x)


def test_a_second_function_compiles_nothing(compiled):
    first, second = call(), call(jax.numpy.asarray(X))
    assert compiled == ["f"] and first.tolist() == second.tolist() and first.committed == second.committed


def test_it_can_still_be_traced(compiled):
    call()
    function = hr.jit(hr.parse(TEXT))
    function(X)
    np.testing.assert_allclose(jax.grad(lambda x: function(x).sum())(X), 2 * np.exp(2 * X), 1e-6)


def test_all_that_has_a_say_is_in_the_key(compiled, monkeypatch):
    call()
    np.testing.assert_allclose(call(constants={"gain": 2.000001}), np.exp(2.000001 * X), 1e-6)
    call(X[:1])
    call(tile={"c": 1})
    with jax.default_matmul_precision("highest"):
        call()
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_min_max=false")
    call()
    assert len(compiled) == 6


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + b"?" + data[100:]]
)
def test_a_damaged_entry_is_replaced(compiled, tmp_path, damage):
    wanted = call().tolist()
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert call().tolist() == call().tolist() == wanted and len(compiled) == 2


def test_a_folder_that_cannot_be_made_costs_only_time(compiled, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HEADRACE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert call().tolist() == call().tolist() and len(compiled) == 2


def test_the_least_recently_used_go_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 300)
    (tmp_path / "notes.txt").write_text("mine" * 200)
    for key in "ab":
        disk_cache.write(tmp_path, key, bytes(100))
    for entry in tmp_path.iterdir():
        os.utime(entry, (1, 1))
    disk_cache.read(tmp_path, "a")
    disk_cache.write(tmp_path, "c", bytes(100))
    assert [key for key in "abc" if disk_cache.read(tmp_path, key)] == ["a", "c"] and (tmp_path / "notes.txt").exists()


def test_a_reader_never_sees_half_an_entry(tmp_path):
    def both(number):
        disk_cache.write(tmp_path, "key", bytes([number]) * 100_000)
        return len(set(disk_cache.read(tmp_path, "key")))

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(both, range(64))) == {1}
