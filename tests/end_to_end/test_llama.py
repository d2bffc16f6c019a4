"""A token of Llama, a prompt, and sampling: their values at tiny sizes, and their kernels at the real ones."""

from importlib import resources

import headrace as hr
import jax
import numpy as np
import pytest
from support import TINY_LLAMA, assert_agrees, check, example, graph, llama_inputs

pytestmark = pytest.mark.sampled

LLAMA = example("llama")
CACHES = ("keys", "values")
CACHE_BYTES = 2 * 32 * 8 * 4096 * 128
WIDE_LLAMA = {"layer": 2, "model": 576, "hidden": 1536, "vocab": 2048, "head": 3, "group": 3, "dim": 64, "kv": 128}
GENERATION = resources.files("headrace.examples.generation")
LOGITS = np.random.default_rng(0).permutation(np.r_[np.linspace(-2, 2, 18), -np.inf, -np.inf]).astype(np.float32)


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


@pytest.mark.thorough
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


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("backend", "stepper", "sizes", "seq"),
    [
        ("xla", "numpy", TINY_LLAMA, 16),
        pytest.param("rdu", "numpy", TINY_LLAMA, 16, marks=pytest.mark.thorough),
        pytest.param("xla", "xla", WIDE_LLAMA, 64, marks=pytest.mark.thorough),
    ],
)
def test_a_prompt_in_one_pass_is_its_tokens_in_turn(backend, stepper, sizes, seq):
    _, *weights, keys, values, _, frequency = llama_inputs(sizes)
    tokens = np.random.default_rng(0).integers(sizes["vocab"], size=seq)
    prefill = hr.jit(hr.load(GENERATION / "prefill.hr"), backend, sizes={"kv": sizes["kv"]})
    step, caches = llama(stepper), (np.zeros_like(keys), np.zeros_like(values))
    for position, token in enumerate(tokens):
        _, logits, *caches = step(token, *weights, *caches, position, frequency)
        if position in (0, 6, seq - 1):
            likeliest, *results = prefill(tokens, *weights, position + 1, frequency)
            assert likeliest == results[0].argmax()
            for found, expected in zip(map(np.float32, results), map(np.float32, (logits, *caches)), strict=True):
                assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)


def sampler(top, backend="xla"):
    entry, sizes = ("from_top", {"top": top}) if top else ("from_all", {})
    return hr.jit(hr.load(GENERATION / "sample.hr", entry), backend, sizes=sizes)


def chances(temperature, top=None, top_p=1.0):
    best = np.argsort(-LOGITS)[:top]
    weights = np.exp(LOGITS[best].astype(float) / temperature)
    nucleus = np.searchsorted(np.cumsum(weights), top_p * np.cumsum(weights)[-1]) + 1
    return np.bincount(best[:nucleus], weights[:nucleus] / weights[:nucleus].sum(), len(LOGITS))


@pytest.mark.parametrize(("top", "settings"), [(None, [2.0]), (5, [0.7, 1.0]), (8, [1.5, 0.6]), (20, [1.0, 0.9])])
def test_tokens_are_drawn_as_often_as_they_are_likely(top, settings):
    sample, expected, count = sampler(top), chances(settings[0], top, *settings[1:]), 2000
    over_seeds = [sample(LOGITS, 3, seed, *settings) for seed in range(count)]
    over_positions = [sample(LOGITS, position, 3, *settings) for position in range(count)]
    for tokens in (over_seeds, over_positions):
        found = np.bincount(jax.device_get(tokens), minlength=len(LOGITS)) / count
        np.testing.assert_array_equal(found > 0, expected > 0)
        assert (abs(found - expected) <= 4 * np.sqrt(expected / count)).all()
    assert over_seeds[3] == over_positions[3]


@pytest.mark.thorough
@pytest.mark.parametrize("top", [None, 50, 49152])
def test_a_real_vocabulary_is_drawn_from_by_the_formula(top):
    logits, top_p = 3 * np.random.default_rng(0).standard_normal(49152, np.float32), 0.9 if top else 1
    order = np.argsort(-logits, kind="stable")[:top] if top else np.arange(len(logits))
    mass = np.cumsum(np.exp(logits[order].astype(float)))
    edges = np.r_[0, mass] / mass[np.searchsorted(mass, top_p * mass[-1])]
    shares = hr.jit(hr.parse("axis n = 20\ndef f() -> f32[n]:\n    return uniform(7, over=n)"), "numpy")()
    sample = sampler(top)
    for position, share in enumerate(shares):
        rank = order.tolist().index(int(sample(logits, position, 7)))
        assert edges[rank] - 1e-4 <= share < edges[rank + 1] + 1e-4


def test_the_nucleus_is_the_fewest_tokens_that_reach_the_mass():
    sample, logits = sampler(4), np.float32([-9, 0, 0, -9, 0, 0])
    for top_p, nucleus in {0.01: {1}, 0.25: {1}, 0.26: {1, 2}, 0.5: {1, 2}, 0.75: {1, 2, 4}, 1: {1, 2, 4, 5}}.items():
        assert {int(sample(logits, 0, seed, 1.0, top_p)) for seed in range(60)} == nucleus


@pytest.mark.parametrize("backend", ["xla", "rdu"])
@pytest.mark.parametrize(("top", "temperature"), [(None, 0.0), (5, 0.0), (1, 9.0)])
def test_no_temperature_or_one_candidate_is_greedy(top, temperature, backend):
    sample, tied = sampler(top, backend), np.minimum(LOGITS, 1)
    assert {int(sample(tied, 0, seed, temperature)) for seed in range(6)} == {tied.argmax()}


@pytest.mark.thorough
@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="an older JAX generates no GPU kernels")
@pytest.mark.parametrize(
    ("file", "entry", "sizes"),
    [
        ("prefill.hr", None, {"seq": 64, "kv": 64}),
        ("prefill.hr", None, {"seq": 1536}),
        ("sample.hr", "from_all", {}),
        ("sample.hr", "from_top", {}),
    ],
)
def test_generation_falls_back_nowhere_on_hopper(file, entry, sizes):
    lowered = hr.jit(hr.load(GENERATION / file, entry), target="hopper", sizes=sizes).lower()
    assert "lax" not in {kernel.emitter for kernel in lowered.kernels}, lowered.remarks
