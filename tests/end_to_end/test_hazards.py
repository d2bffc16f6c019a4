"""Random programs in which rounding shows: fused, they are as near to float64 as they are unfused.

HEADRACE_HAZARDS sets how many, and HEADRACE_SEED which.
"""

import itertools
import os

import headrace as hr
import jax
import numpy as np
import pytest
from hazards import hazard
from headrace.backends.reference.interpreter import interpret
from headrace.backends.xla.targets import HOPPER
from headrace.driver.measure.agreement import tolerance, worst_error
from support import as_tuple, graph, scheduled

pytestmark = pytest.mark.sampled

QUICK = 6
COUNT = int(os.environ.get("HEADRACE_HAZARDS", "48"))
SEED = int(os.environ.get("HEADRACE_SEED", "0"))
HOPELESS = 0.25  # an error beyond which the unfused program does not survive its inputs
NOISE = 10  # how far two orders of rounding can differ by chance, where a result has few elements


def on_xla(case, **options):
    if sum(options.get("shard", {}).values()) > jax.device_count():
        del options["shard"]
    if jax.default_backend() == "gpu" and max(options.get("tile", {}).values(), default=0) > 64:
        del options["tile"]  # it might not fit
    return hr.jit(hr.parse(case.text), **options)(*case.arrays)


def on_rdu(case, **options):
    return hr.jit(hr.parse(case.text), "rdu", **options)(*case.arrays)


def as_for_a_gpu(case, **options):
    """That target splits sweeps and parts nests, which the others never do. Unfused, it is too slow to interpret."""
    if not options.get("fuse", True):
        return on_xla(case, **options)
    shard = {(axis,): count for axis, count in options.get("shard", {}).items()}
    return interpret(scheduled(graph(case.text), HOPPER, shard=shard), case.arrays)[0]


RUNNERS = [on_xla] if jax.default_backend() == "gpu" else [on_xla, on_rdu, on_xla, as_for_a_gpu]


@pytest.mark.parametrize(
    "number", [pytest.param(each, marks=[pytest.mark.thorough] * (each >= QUICK)) for each in range(COUNT)]
)
def test_fusing_costs_no_accuracy(number):
    run = RUNNERS[number % len(RUNNERS)]
    for attempt in itertools.count():
        case = hazard(seed := (SEED * 10**6 + number) * 100 + attempt)
        meaning = as_tuple(hr.jit(hr.parse(case.text), "numpy")(*case.arrays))
        # Where 0 * log(0) spoils the formula, a fold may still find the true value.
        if np.isfinite(meaning).all() and (unfused := worst_error(as_tuple(run(case, fuse=False)), meaning)) < HOPELESS:
            break
    fused = worst_error(as_tuple(run(case, **case.options)), meaning)
    allowed = max(tolerance(graph(case.text)), min(NOISE * unfused, unfused + HOPELESS))
    assert fused <= allowed, f"hazard({seed}) {run.__name__} {case.options}, unfused {unfused:.1e}\n{case.text}"
