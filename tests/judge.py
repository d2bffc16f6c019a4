"""An independent judge of gradients: differences of the forward program's meaning, with every float in float64."""

import contextlib
import dataclasses
from unittest import mock

import headrace as hr
import numpy as np
from headrace.backends.reference.meaning import evaluate
from headrace.ir import types
from headrace.ir.ops import DECODINGS, OPS
from support import draw_inputs

STEP = 1e-6


@np.errstate(invalid="ignore")
def _tabulated(op):
    values = op.meaning(np.arange(2**16))
    return dataclasses.replace(op, meaning=lambda bits: values[bits & 0xFFFF])


_DECODINGS = {name: _tabulated(OPS[name]) for name in DECODINGS}  # `unpack` needs the real formats


@contextlib.contextmanager
def unrounded():
    formats = {each: np.dtype(np.float64) if each.is_float else each.numpy for each in types.DType}
    with mock.patch.object(types.DType, "numpy", property(formats.__getitem__)), mock.patch.dict(OPS, _DECODINGS):
        yield


def judged(loaded, arrays=None, wrt=None, **options):
    """Checks the gradients' meaning along a random direction in each parameter. Returns how many were smooth."""
    forward, backward = (each.elaborate(**options) for each in (loaded, hr.grad(loaded, wrt)))
    arrays = [
        each if np.can_cast(each.dtype, np.int64) else np.float64(each) for each in arrays or draw_inputs(backward)
    ]
    inputs, cotangents = arrays[: len(forward.inputs)], arrays[len(forward.inputs) :]
    names = wrt or [each.name for each in forward.inputs if each.dtype.is_float and not each.dtype.is_quantised]
    places = [[each.name for each in forward.inputs].index(name) for name in names]

    def loss(place, change):
        results = evaluate(forward, [each + change if at == place else each for at, each in enumerate(inputs)])
        floats = [each for each in results if each.dtype.kind == "f"]
        return sum(np.sum(each * weights) for each, weights in zip(floats, cotangents, strict=True))

    smooth = 0
    with unrounded(), np.errstate(all="ignore"):
        for place, gradient in zip(places, evaluate(backward, arrays), strict=True):
            direction = np.random.default_rng(place).standard_normal(gradient.shape)
            before, here, after = (loss(place, each * STEP * direction) for each in (-1, 0, 1))
            slope, scale = (
                (after - before) / (2 * STEP),
                np.linalg.norm(np.nan_to_num(gradient)) + 1e-3 * (1 + abs(here)),
            )
            if abs(after - 2 * here + before) / STEP <= 1e-4 * scale:  # or else it is at a kink, or is not finite
                assert abs(np.sum(gradient * direction) - slope) <= 1e-5 * scale, forward.inputs[place].name
                smooth += 1
    return smooth
