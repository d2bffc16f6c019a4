"""`jit`: a program, or a function of JAX's arrays, as a compiled function."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, overload

from .function import Function, function_for
from .loading import Loaded

if TYPE_CHECKING:
    from .traced_function import TracedFunction


@overload
def jit(program: Loaded, backend: str | None = None, **options: Any) -> Function: ...
@overload
def jit(program: Callable[..., Any], backend: str | None = None, **options: Any) -> TracedFunction: ...
def jit(program: Any, backend: str | None = None, **options: Any) -> Function | TracedFunction:
    """Compiles a program from `load`, `parse` or `trace`, or a function of JAX's arrays, once sizes are known.

    Args:
        backend: "xla", "rdu" for the emulated dataflow chip, or "numpy" for the program's meaning in float64.
            By default "xla", unless the program is IR that was scheduled for "rdu".
        target: on "xla", the device to schedule for: "cpu", "hopper", "ampere" or "tpu"; by default, this one.
        chip: on "rdu", a preset's name, the path of a TOML file, or a chip from `load_chip`. By default "plasticine".
        sizes, constants, types: override the file's, as in `{"seq": 4096}`, `{"window": 256}` and `{"x": "bf16"}`.
        fuse: False keeps one kernel for each pattern.
        pipeline: False gives each buffer one slot, and runs stages in turn.
        tile: the tile of every loop over an axis, as in `{"kv": 64}`. By default, the compiler chooses.
        buffers: the slots of each buffer between two workers. By default, the compiler chooses.
        loop_kernels: on "rdu", False launches a loop's kernel once for each trip.
        shard: the axes to spread over several devices, as in `{"head": 4}` or `{("head", "hidden"): 8}`.
        overlap: on "rdu", False makes each collective a launch of its own.
        deterministic: True gives the same bits at every call. A GPU then adds a `Scatter`'s floats in order, slowly.
        passes: your own, which run after `simplify` or in the place of ours; or the whole pipeline, with ours by name.
        donate: the parameters whose arrays the caller gives up, so that a `Scatter` can update them in place.
    """
    if not callable(program):
        return function_for(program, {"backend": backend, **options})
    from .traced_function import TracedFunction  # it loads JAX

    return TracedFunction(program, {"backend": backend, **options})
