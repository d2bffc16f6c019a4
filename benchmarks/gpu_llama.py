"""Times one token of Llama 3.1 8B on a GPU, beside `jax.jit` of the plain model: `python benchmarks/gpu_llama.py`.

The weights are random, the position is the last that the cache has room for, and each call is given the token and the
cache that the one before returned. Tokens are timed by the wall clock in two ways: each awaited before the next is
called, and in a row, with only the last awaited. Progress goes to stderr and Markdown to stdout. The exit status is 1
if ours failed or disagrees with the plain model.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import math
import statistics
import sys
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import headrace as hr
import jax
import jax.numpy as jnp
import numpy as np
import plain_llama
from gpu_peers import flip, words_to_move
from plain_llama import Weights
from timing import profiled_kernels, time_round

OURS = "Headrace"
SMALL = {"layer": 3, "model": 128, "hidden": 256, "vocab": 512, "head": 2, "group": 2, "dim": 32, "kv": 64}
ENDS = ("embedding", "final_gain", "classifier")
LAYERS = ("attention_gain", "wq", "wk", "wv", "wo", "mlp_gain", "gate", "up", "down")
ROUNDS = 5
TOKENS_IN_A_ROW = 20
PROFILED_TOKENS = 3
TOLERANCE = 0.1  # both sides round to bf16, at different places, in each of 32 layers

Shapes = dict[str, tuple[int, ...]]


@dataclass
class Contender:
    name: str
    step: Callable[[Any, Any, Any], Any]  # from a token and the two caches, which it consumes, to llama.hr's results
    token: jax.Array
    caches: Sequence[Any]
    results: dict[str, np.ndarray] = field(default_factory=dict)  # of the first call
    first_call_seconds: float = math.nan
    awaited_seconds: float = math.nan
    in_a_row_seconds: float = math.nan
    launches: list[tuple[str, float]] = field(default_factory=list)  # names and milliseconds, over PROFILED_TOKENS

    def generate(self, count: int) -> jax.Array:
        """Returns the last logits, once they are ready."""
        for _ in range(count):
            self.token, logits, *self.caches = self.step(self.token, *self.caches)
        return logits.block_until_ready()  # all results of a call are ready together


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny sizes on any device; the times mean nothing")
    parser.add_argument("--without-peer", action="store_true", help="only ours, which then goes unchecked")
    arguments = parser.parse_args()
    on_gpu = jax.default_backend() == "gpu"
    if not on_gpu and not arguments.small:
        raise SystemExit("JAX has no GPU here; --small tries the benchmark out without one")

    program, sizes = hr.load("llama"), SMALL if arguments.small else {}
    shapes = {tensor.name: tensor.shape for tensor in program.elaborate(sizes, {}, {}).inputs}
    step = hr.jit(program, sizes=sizes, constants={"eps": plain_llama.EPS}, donate=("keys", "values"))
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}.\n", flush=True)

    timed = []
    for contender in contenders(step, shapes):
        with surviving(contender.name):
            clock(contender)
            timed.append(contender)
        if arguments.without_peer:
            break
    # Only now does the profiler start: once it is loaded, it may slow every launch.
    bandwidth = math.nan
    with surviving("the copy"):
        bandwidth = copy_bytes_per_second(2**21 if arguments.small else 2**31)
    for contender in timed if on_gpu else ():
        with surviving(f"the profile of {contender.name}"):
            contender.launches = profiled_kernels(functools.partial(contender.generate, PROFILED_TOKENS))

    print_times(timed, shapes, bandwidth)
    if not timed or timed[0].name != OURS:
        return 1
    ours, *peers = timed
    is_right = check(ours, peers)
    print_launches(ours)
    print_kernels(step.lower(), layers=shapes["keys"][0])
    return 0 if is_right else 1


def contenders(step: Callable[..., Any], shapes: Shapes) -> Iterator[Contender]:
    """Ours, then the peers. All start from equal caches."""
    ends, layers = jax.jit(functools.partial(draw_weights, shapes))(jax.random.key(0))
    caches = functools.partial(jax.jit(functools.partial(draw_caches, shapes["keys"])), jax.random.key(1))
    (depth, _, length, _), (pairs,) = shapes["keys"], shapes["frequency"]
    frequency = (500_000 ** (-np.arange(pairs) / pairs)).astype(np.float32)
    token, *place = jax.device_put([np.int32(1), np.int32(length - 1), frequency])

    weights = [(ends | layers)[name] for name in shapes if name in ENDS + LAYERS]
    yield Contender(OURS, lambda last, *cache: step(last, *weights, *cache, *place), token, caches())

    def plain(model: Callable[..., Any], layers: Any) -> Callable[..., Any]:
        return lambda last, *cache: model(last, ends, layers, *cache, *place)

    yield Contender("jax.jit, scan", plain(plain_llama.looped, layers), token, caches())

    take = jax.jit(lambda stacks, number: jax.tree.map(lambda stack: stack[number], stacks))
    stacks = layers, *caches()
    apart, keys, values = map(list, zip(*(take(stacks, number) for number in range(depth)), strict=True))
    yield Contender("jax.jit, unrolled", plain(plain_llama.unrolled, apart), token, (keys, values))


def draw_weights(shapes: Shapes, key: jax.Array) -> tuple[Weights, Weights]:
    """Each matrix keeps the variance of its operand. Layers are drawn in turn, so no float32 copy of all exists."""

    def draw(key: jax.Array, wanted: Shapes) -> Weights:
        weights = {}
        for part, (name, shape) in zip(jax.random.split(key, len(wanted)), wanted.items(), strict=True):
            noise = jax.random.normal(part, shape)
            terms = {"embedding": 1, "wo": math.prod(shape[1:])}.get(name, shape[-1])
            weights[name] = (1 + noise / 8 if name.endswith("gain") else noise * terms**-0.5).astype(jnp.bfloat16)
        return weights

    keys = jax.random.split(key, 1 + shapes["keys"][0])
    one_layer = {name: shapes[name][1:] for name in LAYERS}
    return draw(keys[0], {name: shapes[name] for name in ENDS}), jax.lax.map(lambda k: draw(k, one_layer), keys[1:])


def draw_caches(shape: tuple[int, ...], key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Wider than N(0, 1), or attention would average thousands of values to nothing, and a wrong one would not show."""
    keys, values = (2 * jax.random.normal(part, shape) for part in jax.random.split(key))
    return keys.astype(jnp.bfloat16), values.astype(jnp.bfloat16)


def clock(contender: Contender) -> None:
    jax.block_until_ready(contender.caches)
    start = time.perf_counter()
    logits = contender.generate(1)
    contender.first_call_seconds = time.perf_counter() - start
    keys, values = jax.device_get(jax.tree.map(lambda cache: cache[..., -1, :], contender.caches))
    results = {"logits": logits, "new keys": keys, "new values": values}
    contender.results = {name: np.asarray(result).astype(np.float64) for name, result in results.items()}

    def seconds_each(count: int) -> float:
        start = time.perf_counter()
        contender.generate(count)
        return (time.perf_counter() - start) / count

    contender.awaited_seconds = statistics.median(seconds_each(1) for _ in range(ROUNDS * TOKENS_IN_A_ROW))
    contender.in_a_row_seconds = statistics.median(seconds_each(TOKENS_IN_A_ROW) for _ in range(ROUNDS))
    log(f"{contender.name}: {1e3 * contender.in_a_row_seconds:.3f} ms, after {contender.first_call_seconds:.1f} s")


def copy_bytes_per_second(moved_bytes: int) -> float:
    call = functools.partial(flip, words_to_move(moved_bytes))
    jax.block_until_ready(call())
    rounds = [time_round(call, jax.block_until_ready) for _ in range(ROUNDS)]
    return 1e6 * moved_bytes / statistics.median(each.microseconds for each in rounds)


def print_times(timed: Sequence[Contender], shapes: Shapes, bandwidth: float) -> None:
    weight_bytes = 2 * sum(math.prod(shapes[name]) for name in ENDS + LAYERS if name != "embedding")
    cache_bytes = 2 * sum(math.prod(shapes[name]) for name in ("keys", "values"))
    print(
        f"A copy moves {bandwidth / 1e12:.2f} TB/s. A token reads {weight_bytes / 1e9:.2f} GB of weights, which leaves "
        f"out the embedding, and {cache_bytes / 1e9:.2f} GB of cache. In brackets is the rate at which it reads the "
        "weights, as a share of the copy's.\n"
    )

    def with_share(seconds: float) -> str:
        return f"{1e3 * seconds:.3f} ({weight_bytes / seconds / bandwidth:.1%})"

    rows = [
        (
            each.name,
            f"{len(each.launches) / PROFILED_TOKENS:g}" if each.launches else "",
            f"{sum(milliseconds for _, milliseconds in each.launches) / PROFILED_TOKENS:.3f}" if each.launches else "",
            with_share(each.in_a_row_seconds),
            with_share(each.awaited_seconds),
            f"{each.first_call_seconds:.1f}",
        )
        for each in timed
    ]
    print_table(("", "Launches", "In kernels, ms", "In a row, ms", "Awaited, ms", "First call, s"), rows)


def check(ours: Contender, peers: Sequence[Contender]) -> bool:
    """Compares ours with the faster peer. How far the other peer is from that one shows what rounding alone does."""
    if not peers:
        is_finite = all(np.isfinite(result).all() for result in ours.results.values())
        print(f"There is no peer to check against. Our results are {'' if is_finite else 'not '}finite.\n")
        return is_finite
    peer, *slower = sorted(peers, key=lambda each: each.in_a_row_seconds)

    def errors(contender: Contender) -> list[float]:
        norm = np.linalg.norm
        return [norm(contender.results[name] - wanted) / norm(wanted) for name, wanted in peer.results.items()]

    print(
        f"{OURS} runs at {peer.in_a_row_seconds / ours.in_a_row_seconds:.2f} times the speed of the faster peer "
        f"({peer.name}) in a row, and {peer.awaited_seconds / ours.awaited_seconds:.2f} awaited.\n"
    )
    rows = [(each.name, *(f"{error:.1e}" for error in errors(each))) for each in (ours, *slower)]
    print_table(("Error against that peer", *peer.results), rows)
    return all(error < TOLERANCE for error in errors(ours))  # NaN fails too


def print_launches(ours: Contender) -> None:
    by_name = defaultdict(list)
    for name, milliseconds in ours.launches:
        by_name[name].append(1e3 * milliseconds)
    rows = [
        (
            f"`{name[:80]}`",
            f"{len(times) / PROFILED_TOKENS:g}",
            f"{statistics.mean(times):.1f}",
            f"{sum(times) / PROFILED_TOKENS:.1f}",
        )
        for name, times in sorted(by_name.items(), key=lambda item: -sum(item[1]))
    ]
    if rows:
        print_table(("Our kernel, as the profiler names it", "Launches", "Each, µs", "In a token, µs"), rows)


def print_kernels(lowered: Any, layers: int) -> None:
    kernels = lowered.kernels
    # A kernel in the loop is called once for each layer, and any other once.
    per_decoder = (lowered.kernel_calls - len(kernels)) / (layers - 1)
    emitters = ", ".join(f"{count} `{name}`" for name, count in Counter(each.emitter for each in kernels).items())
    print(
        f"A token is {lowered.kernel_calls} calls of {len(kernels)} kernels ({emitters}), {per_decoder:g} a decoder.\n"
    )
    rows = [
        (f"`{each.name}`", " ".join(map(str, each.lines)), each.emitter, f"{each.dram_bytes / 1e6:.2f}")
        for each in kernels
    ]
    print_table(("Kernel", "Lines", "Emitter", "MB"), rows)
    for remark in lowered.remarks if any(each.emitter == "lax" for each in kernels) else ():
        print(f"- {remark}")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(*(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows)), "", sep="\n", flush=True)


@contextlib.contextmanager
def surviving(subject: str) -> Iterator[None]:
    """One failure must not cost the other figures."""
    try:
        yield
    except Exception:
        log(f"{subject} failed:\n{traceback.format_exc(limit=-3)[:3000]}")


def log(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


if __name__ == "__main__":
    sys.exit(main())
