"""Runs generated GPU kernels: on a GPU, or else in Mosaic's interpreter."""

import os
from unittest import mock

import headrace as hr
import jax
import pytest
from headrace.passes.tile import estimates

HAS_MOSAIC = jax.__version_info__ >= (0, 11, 2)
HAS_GPU = jax.default_backend() == "gpu"
lowers = pytest.mark.skipif(not HAS_MOSAIC, reason="needs JAX 0.11.2")
runs = pytest.mark.skipif(
    not (HAS_MOSAIC and HAS_GPU) and jax.__version_info__ < (0, 12), reason="needs a GPU or JAX 0.12"
)


TARGET = os.environ.get("HEADRACE_TARGET", "hopper")
_BESIDE_THE_LIBRARY = {"mosaic_gpu", "library"}  # the cases are sized so that only a Hopper is sure to do without it


def run_generated(text, arrays, entry=None, may_race=False, **options):
    """On a GPU, or else in the interpreter, where a race is an error. Nothing may fall back."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    interpreter = None if HAS_GPU else plgpu.InterpretGPUParams(detect_races=not may_race, on_race="raise")
    # The interpreter ignores a promise that an offset is aligned. Mosaic relies on it, so here it is made to come true.
    promise = pl.multiple_of if HAS_GPU else lambda offset, multiple: offset - offset % multiple
    with plgpu.force_gpu_interpret_mode(interpreter), mock.patch.object(pl, "multiple_of", promise):
        function = hr.jit(hr.parse(text, entry=entry), **{"target": TARGET, **options})
        lowered = function.lower(*arrays)
        emitters = {kernel.emitter for kernel in lowered.kernels}
        assert emitters == {"mosaic_gpu"} or (TARGET != "hopper" and emitters == _BESIDE_THE_LIBRARY), lowered.remarks
        return function(*arrays)


def force_layout(monkeypatch, number, is_unrolled=False):
    """Of those that can be generated. The last is a flat one."""

    def pick(layouts):
        layouts = [each for each in layouts if bool(each.sizer.formulas.unrolled_axes) == is_unrolled] or layouts
        possible = [each for each in layouts if not each.estimate.falls_back] or layouts
        return possible[number % len(possible)]

    monkeypatch.setattr(estimates, "_may_gain_by_flattening", lambda _: True)
    monkeypatch.setattr(estimates, "_best", pick)
