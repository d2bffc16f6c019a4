"""The cases of the conformance test, and what is checked in each."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..backends import get_backend
from ..driver.arguments.inputs import make_inputs
from ..driver.jit import jit
from ..driver.loading import load
from ..driver.measure.agreement import relative_error, tolerance

_TILES = {"row": 4, "col": 8, "kv": 2}
_FILE = Path(__file__).with_name("cases.hr")
_CASES: dict[str, dict[str, Any]] = {  # a function in that file, and its options
    "elementwise": {"tile": _TILES},
    "integers": {"tile": _TILES},
    "reductions": {"tile": _TILES},
    "product": {"tile": _TILES, "buffers": 3},
    "attention": {"tile": _TILES},
    "gather": {"tile": _TILES, "pipeline": False},
    "scatter": {},
    "loops": {"fuse": False},
    "empty": {},
}
CASES = tuple(_CASES)


def failures(backend: str, case: str) -> list[str]:
    """What an installed back end does wrong in one of the `CASES`."""
    get_backend(backend)  # an unknown name is the caller's mistake, and no failure
    options = _CASES[case]
    try:
        return list(dict.fromkeys(_check(backend, case, options)))
    except Exception as failure:
        return [f"it raised {type(failure).__name__}: {failure}"]


def command_for(backend: str, case: str) -> str:
    """The command that runs a case alone, and shows a traceback if the back end has one."""
    options = _CASES[case]
    flags = [f"--tile {axis}={size}" for axis, size in options.get("tile", {}).items()]
    flags += [
        f"--no-{name}" if value is False else f"--{name} {value}" for name, value in options.items() if name != "tile"
    ]
    return " ".join(["headrace run", shlex.quote(str(_FILE)), "--entry", case, "--backend", backend, *flags, "--check"])


def _check(backend: str, case: str, options: dict[str, Any]) -> Iterator[str]:
    loaded = load(_FILE, case)
    program = loaded.elaborate({}, {}, {})
    function, meaning = jit(loaded, backend, **options), jit(loaded, "numpy")
    first, second = (list(make_inputs(loaded, program, loaded.parameters, seed).values()) for seed in (0, 1))
    # All the calls come before any comparison, so that one which spoils an earlier one's results is seen.
    calls = [(inputs, [np.array(each) for each in inputs]) for inputs in (first, second, first)]
    results = [_as_tuple(function(*copies)) for _, copies in calls]
    for (inputs, copies), outputs in zip(calls, results, strict=True):
        if _bits(copies) != _bits(inputs):
            yield "it changed an input"
        yield from _differences(outputs, _as_tuple(meaning(*inputs)), tolerance(program))
    if case != "scatter" and _bits(results[0]) != _bits(results[2]):  # a GPU adds a scatter's floats in any order
        yield "the same call gave different bits"
    if case == "loops":
        report = function.profile(*first)
        yield from _differences(report.outputs or (), _as_tuple(meaning(*first)), tolerance(program))
        if report.seconds is None or any(kernel.emitter is None for kernel in report.kernels):
            yield "its report lacks the time, or a kernel's emitter"
        if report.kernels and report.kernel_calls is None:
            yield "its report does not count the trips of a while"


def _differences(outputs: tuple[Any, ...], expected: tuple[Any, ...], allowed: float) -> Iterator[str]:
    if len(outputs) != len(expected):
        yield f"it gave {len(outputs)} results, not {len(expected)}"
    for number, (output, wanted) in enumerate(zip(map(np.asarray, outputs), expected, strict=False)):
        if (output.dtype, output.shape) != (wanted.dtype, wanted.shape):
            yield f"out{number} is {output.dtype}{list(output.shape)}, not {wanted.dtype}{list(wanted.shape)}"
        elif not relative_error(output, wanted) <= (0 if wanted.dtype.kind in "ib" else allowed):
            yield f"out{number} has wrong values"


def _as_tuple(outputs: Any) -> tuple[Any, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)


def _bits(arrays: list[Any] | tuple[Any, ...]) -> list[bytes]:
    return [np.asarray(array).tobytes() for array in arrays]
