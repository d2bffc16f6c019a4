"""A fall-back comes from a stated limit or from the device's compiler. A bug of ours is raised."""

import warnings
from types import SimpleNamespace

import headrace as hr
import jax
import numpy as np
import pytest
from headrace.backends.xla import executable, refusals
from support import example

needs_mosaic = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs JAX 0.11.2")

SINE = "axis r = 3, c = 256\ndef f(x: f32[r, c], y: f32[r, c]) -> f32[r, c]:\n    return sin(x) * y\n"


def divide_by_zero(*_, **__):
    return 1 / 0


@needs_mosaic
def test_a_limit_that_only_mosaic_knows_ends_in_a_fall_back(monkeypatch):
    from headrace.backends.xla.mosaic.emit.arithmetic.scalars import MOSAIC_OPERATIONS, ROUGH_OPERATIONS

    for operations in (MOSAIC_OPERATIONS, ROUGH_OPERATIONS):
        monkeypatch.setitem(operations, "erf", lambda x: jax.lax.cumsum(x))
    lowered = hr.jit(hr.parse(SINE.replace("sin", "erf")), target="hopper", fuse=False).lower()
    assert [kernel.emitter for kernel in lowered.kernels] == ["lax", "mosaic_gpu"]
    assert "the device's compiler refuses it" in lowered.remarks[0]


@pytest.mark.parametrize(
    ("target", "name"),
    [
        pytest.param("hopper", "mosaic.plan.Shortcuts", marks=needs_mosaic),
        pytest.param("hopper", "mosaic.emit.start_workers", marks=needs_mosaic),
        pytest.param("hopper", "mosaic.emit.ptx._like", marks=needs_mosaic),  # called while lowering
        ("tpu", "tpu.launch.Core"),
    ],
)
def test_a_bug_is_raised(monkeypatch, target, name):
    monkeypatch.setattr(f"headrace.backends.xla.{name}", divide_by_zero)
    with pytest.raises(ZeroDivisionError):
        hr.jit(hr.load("softmax"), target=target).lower().code()


@needs_mosaic
def test_nothing_that_is_used_is_deprecated():
    with warnings.catch_warnings():
        warnings.simplefilter("error", DeprecationWarning)
        lowered = hr.jit(hr.load("decode"), target="hopper").lower()
        assert {kernel.emitter for kernel in lowered.kernels} == {"mosaic_gpu"}


def test_a_refusal_to_compile_is_met_on_the_device(monkeypatch):
    def refuse():
        raise jax.errors.JaxRuntimeError("INTERNAL: ptxas ran out of registers")

    monkeypatch.setattr(refusals, "runs", lambda *_: True)
    traced = SimpleNamespace(lower=lambda: SimpleNamespace(compile=refuse))
    assert "ptxas ran out of registers" in refusals.compiler_refusal(traced, "cuda").reason


def test_a_failure_of_the_first_call_is_an_error(monkeypatch):
    def fail(_):
        raise jax.errors.JaxRuntimeError("INTERNAL: the launch failed")

    monkeypatch.setattr(executable.jax, "block_until_ready", fail)
    with pytest.raises(hr.Error, match=r"failed to run 'softmax'.*the launch failed"):
        hr.jit(hr.parse(example("softmax")))(np.zeros((2, 3), np.float32))


@needs_mosaic
def test_launches_are_counted_where_arrays_are_donated(monkeypatch):
    if jax.default_backend() != "gpu":
        cupti = SimpleNamespace(_cupti_init=lambda: None, _cupti_get_timings=lambda _: [("a kernel", 1.0)])
        monkeypatch.setattr(
            "jax.experimental.mosaic.gpu.profiler.mosaic_gpu_lib", SimpleNamespace(_mosaic_gpu_ext=cupti)
        )
    compiled = jax.jit(lambda x: x + 1, donate_argnums=0).lower(np.zeros(8, np.float32)).compile()
    assert executable._count_launches(compiled, lambda: [jax.numpy.zeros(8).block_until_ready()]) == 1


@pytest.mark.parametrize(
    ("text", "options", "reason"),
    [
        (example("matmul").replace("f32", "i32"), {"tile": {"m": 64}}, "does not multiply i32"),
        (SINE, {"sizes": {"r": 0}}, "it has an empty axis"),
        (
            SINE.replace("sin(x)", "Gather(x, index(c) % 3, r)"),
            {"sizes": {"r": 2**16, "c": 2**16}},
            "too large to be addressed",
        ),
    ],
    ids=["a type", "no elements", "an address"],
)
def test_the_plan_states_each_limit(text, options, reason):
    assert reason in hr.jit(hr.parse(text), target="hopper", **options).lower().plan()
