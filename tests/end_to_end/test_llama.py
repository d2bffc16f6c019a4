"""One token of Llama: its values at tiny sizes, and its kernels at the real ones."""

import headrace as hr
import jax
import numpy as np
import pytest
from support import TINY_LLAMA, assert_agrees, check, example, graph, llama_inputs

LLAMA = example("llama")
CACHES = ("keys", "values")
CACHE_BYTES = 2 * 32 * 8 * 4096 * 128


def llama(backend, **options):
    return hr.jit(hr.load("llama"), backend, donate=CACHES, **options)


@pytest.mark.parametrize(
    "options", [{"donate": CACHES}, pytest.param({"fuse": False}, marks=pytest.mark.thorough)], ids=str
)
def test_it_gives_the_meaning(options):
    check(LLAMA, llama_inputs(TINY_LLAMA), sizes=TINY_LLAMA, **options)


def test_a_chip_that_holds_it_takes_one_call_and_keeps_its_values_on_chip():
    arrays = llama_inputs(TINY_LLAMA)
    function = llama("rdu", chip="sn40l")
    report = function.profile(*arrays)
    assert_agrees(report.outputs, graph(LLAMA, sizes=TINY_LLAMA), arrays)
    assert (report.kernel_calls, report.temporary_bytes) == (1, 0)
    assert report.dram_bytes == function.lower(*arrays).dram_bytes


def test_a_smaller_chip_takes_more_kernels_and_says_what_ran_out():
    arrays = llama_inputs(TINY_LLAMA)
    function = llama("rdu", chip="plasticine")
    report = function.profile(*arrays)
    assert_agrees(report.outputs, graph(LLAMA, sizes=TINY_LLAMA), arrays)
    assert report.kernel_calls > 2 * TINY_LLAMA["layer"]
    assert "loads and stores, and we plan for at most 17" in " ".join(function.lower(*arrays).explain().split())


@pytest.mark.thorough
def test_the_real_sizes_on_an_sn40l():
    assert llama("rdu", chip="sn40l", loop_kernels=False).lower().kernel_calls <= 35
    report = llama("rdu", chip="sn40l").profile(timing_only=True)
    assert report.kernel_calls <= 3
    assert 15.5e9 < report.dram_bytes < 15.6e9
    assert report.dram_bytes / report.seconds >= 0.85 * hr.load_chip("sn40l").dram.peak_bytes_per_second


@pytest.mark.thorough
def test_the_real_sizes_on_hopper():
    lowered = llama("xla", target="hopper").lower()
    assert (lowered.kernel_calls - len(lowered.kernels)) / 31 <= 8  # a kernel in the loop is called 31 more times
    assert lowered.temporary_bytes < CACHE_BYTES / 100
    if jax.__version_info__ >= (0, 11, 2):
        assert {kernel.emitter for kernel in lowered.kernels} == {"mosaic_gpu"}, lowered.remarks


@pytest.mark.thorough
def test_a_second_token_reads_the_cache_that_the_first_left():
    program, arrays = graph(LLAMA, sizes=TINY_LLAMA), llama_inputs(TINY_LLAMA)
    function, (_, *weights, keys, values, _, frequency) = llama("xla"), arrays
    token, _, keys, values = function(3, *weights, keys, values, 0, frequency)
    second = [np.asarray(each).copy() for each in (token, *weights, keys, values, np.int32(1), frequency)]
    assert_agrees(function(token, *weights, keys, values, 1, frequency), program, second)
