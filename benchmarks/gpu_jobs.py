"""Compiles many programs side by side, and then checks and times them one at a time on the GPU."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import multiprocessing
import os
import queue
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import headrace as hr
from headrace.ir.graph import Nest
from headrace.ir.program import Loop, Program, all_steps, is_plain_nest, map_steps
from headrace.ir.types import DType
from headrace.passes.fuse.rounding import retyped

CALLS = 5
_PATIENCE = 20  # seconds for one program to be timed
_PEER_PATIENCE = 40  # and for its peer to be compiled: XLA takes minutes over some reductions
_MOST_PROCESSES = 15
_LONGEST_CALL = 0.02  # seconds; a slower one is made just once


@dataclass(frozen=True)
class Job:
    name: str
    text: str
    options: dict[str, Any] = field(default_factory=dict)
    has_peer: bool = False  # whether to check it, and to time `jax.jit` beside it


@dataclass
class Result:
    name: str
    failure: str = ""
    schedule: str = ""
    device: str = ""
    kernels: list[dict[str, Any]] = field(default_factory=list)  # their reports, and the `seconds` of generated ones
    seconds: float = 0
    peer_seconds: float = 0  # stays 0 without a peer
    compile_seconds: float = 0
    error: float = 0


def run_jobs(jobs: Sequence[Job]) -> Iterator[Result]:
    """Gives a result for each, as it comes."""
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"  # or each process would keep its largest arrays' memory
    context, count = multiprocessing.get_context("spawn"), min(len(os.sched_getaffinity(0)), _MOST_PROCESSES, len(jobs))
    waiting, results, compiled, turn = context.Queue(), context.Queue(), context.Barrier(count), context.Lock()
    for job in (*jobs, *[None] * count):
        waiting.put(job)
    workers = [context.Process(target=_work, args=(waiting, results, compiled, turn)) for _ in range(count)]
    for each in workers:
        each.start()
    missing = {job.name for job in jobs}
    try:
        while missing:
            result = results.get(timeout=_PATIENCE * (1 if len(missing) < len(jobs) else 20))
            missing.remove(result.name)
            yield result
    except queue.Empty:
        yield from (Result(name, failure="it hung, or its process died") for name in missing)
    finally:
        for each in workers:
            each.kill()


def _work(waiting: Any, results: Any, compiled: Any, turn: Any) -> None:
    """A peer that is still compiling can hold up all later compiling in its process, which so takes no more jobs."""
    ready, failed, is_held_up = [], [], False
    for job in iter(waiting.get, None):
        try:
            ready.append(_compiled(job, Result(job.name)))
        except Exception as failure:  # one program's failure is a row of the table
            failed.append(Result(job.name, failure=repr(failure)))
        if is_held_up := any(each.name == "peer" for each in threading.enumerate()):
            break
    with contextlib.suppress(threading.BrokenBarrierError):  # one that has hung or died must not stop the rest
        compiled.wait(None if is_held_up else _PEER_PATIENCE + _PATIENCE)
    for result in failed:
        results.put(result)
    for result, measure in ready:
        try:
            with turn:
                measure()
        except Exception as failure:
            result.failure = repr(failure)
        results.put(result)


def _compiled(job: Job, result: Result) -> tuple[Result, Callable[[], None]]:
    import jax
    from headrace.backends.xla.tracing import Tracing

    start, function = time.perf_counter(), hr.jit(hr.parse(job.text), **job.options)
    lowered = function.lower()
    result.schedule, result.kernels = lowered.ir(), [dict(each) for each in lowered.kernels]
    result.compile_seconds, result.device = time.perf_counter() - start, jax.devices()[0].device_kind
    graph, ours = lowered._compilation.first, lowered._compilation.executable
    make_inputs = jax.jit(functools.partial(_inputs, graph)).lower(0).compile()

    compiled: list[Any] = []

    def compile_peers() -> None:
        shapes = make_inputs.out_info
        peer, wide = (jax.jit(Tracing(each, {}).run).lower(*shapes).compile() for each in (graph, _widened(graph)))
        compiled.extend((peer, wide, jax.jit(_distance).lower(*[wide.out_info[0]] * 2).compile()))

    if job.has_peer:
        (thread := threading.Thread(target=compile_peers, name="peer", daemon=True)).start()
        thread.join(_PEER_PATIENCE)

    def measure() -> None:
        inputs = make_inputs(0)
        times = _kernel_seconds(lambda: ours(inputs))
        result.seconds = sum(times.values())
        for kernel in result.kernels:
            kernel["seconds"] = times.get(f"headrace_{kernel['name']}")
        if compiled:
            peer, wide, distance = compiled
            result.peer_seconds = sum(_kernel_seconds(lambda: peer(*inputs)).values())
            result.error = float(distance(ours(inputs), wide(*inputs)[0]))

    return result, measure


def _inputs(program: Program, seed: Any) -> list[Any]:
    import jax
    from headrace.backends.xla.plain import whole_value

    samples = {each.tensor: whole_value(each, {}) for each in program.samples}
    keys = jax.random.split(jax.random.key(seed, impl="rbg"), len(program.inputs))

    def drawn(tensor: Any, key: Any) -> Any:
        if tensor.dtype.is_float:
            return jax.random.normal(key, tensor.shape).astype(tensor.dtype.numpy)
        return jax.random.randint(key, tensor.shape, 0, 2 if tensor.dtype is DType.BOOL else 10).astype(
            tensor.dtype.numpy
        )

    return [
        samples[each] if each in samples else drawn(each, key) for each, key in zip(program.inputs, keys, strict=True)
    ]


def _widened(program: Program) -> Program:
    """The reference: the same graph, with its intermediate values in f32."""
    steps = list(all_steps(program.body))
    fixed = {*program.outputs, *(each for step in steps if not is_plain_nest(step) for each in step.reads)}
    fixed |= {carry.next for step in steps if isinstance(step, Loop) for carry in step.carried}
    made = (each.tensor for step in filter(is_plain_nest, steps) for each in step.definitions)
    wider = {
        each: dataclasses.replace(each, dtype=DType.F32) for each in made if each.dtype.is_narrow and each not in fixed
    }
    return program.with_body(
        map_steps(program.body, lambda each: retyped(each, wider) if isinstance(each, Nest) else each)
    )


def _distance(ours: Sequence[Any], expected: Sequence[Any]) -> Any:
    import jax.numpy as jnp

    pairs = (
        (one.astype(jnp.float32).ravel(), other.astype(jnp.float32).ravel())
        for one, other in zip(ours, expected, strict=True)
    )
    norms = [(jnp.linalg.norm(one - other), jnp.linalg.norm(other)) for one, other in pairs]
    return jnp.max(jnp.stack([jnp.where(difference == 0, 0, difference / size) for difference, size in norms]))


def _kernel_seconds(call: Callable[[], Any]) -> dict[str, float]:
    """By the kernels' names: the median over some calls of the time that each takes in one."""
    import jax
    from timing import profiled_kernels

    jax.block_until_ready(call())
    rounds: defaultdict[str, list[float]] = defaultdict(list)
    for _ in range(CALLS):
        totals: defaultdict[str, float] = defaultdict(float)
        for name, milliseconds in profiled_kernels(lambda: jax.block_until_ready(call())):
            totals[name.partition("_mosaic_gpu")[0]] += milliseconds / 1e3
        for name, seconds in totals.items():
            rounds[name].append(seconds)
        if sum(totals.values()) > _LONGEST_CALL:
            break
    return {name: statistics.median(each) for name, each in rounds.items()}
