"""Times narrow types and the target `ampere` beside their peers: `python benchmarks/gpu_narrow.py [ROW ...]`.

Each row has a process of its own, so a fault on the device ends no other. All compile at once, and are then timed in
turn. Times are those of the kernels. The difference is ours from the peer's result, and an error is from a formula in
f32, on a slice. The exit status is 1 if a row fails, or if either is more than rounding explains.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import dataclasses
import functools
import multiprocessing
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import gpu_narrow_cases as cases
import jax
from gpu_peers import Contender
from gpu_structured import ROUNDS, Side, difference, start
from gpu_structured_cases import Case
from timing import profiled_kernels, time_round

_TIMING_SECONDS = 20  # a row that takes longer has hung
_HEADINGS = "Row", "Ours, µs", "Peer, µs", "Which", "Our speed over its", "Difference", "Our error", "Its error"


@dataclass(frozen=True)
class Row:
    peer: str
    case: Callable[[bool, cases.Options], Case]
    target: str | None = None


ROWS = {
    "full": Row("FlashAttention-2", functools.partial(cases.attention, causal=False), "ampere"),
    "causal": Row("FlashAttention-2", functools.partial(cases.attention, causal=True), "ampere"),
    "full-backward": Row("FlashAttention-2", functools.partial(cases.attention_backward, causal=False), "ampere"),
    "causal-backward": Row("FlashAttention-2", functools.partial(cases.attention_backward, causal=True), "ampere"),
    "softmax": Row("a copy", cases.softmax, "ampere"),
    "layernorm": Row("a copy", cases.layer_norm, "ampere"),
    "fp8": Row("cuBLAS", functools.partial(cases.product, entry="plain")),
    "fp8-scaled": Row("cuBLAS", functools.partial(cases.product, entry="scaled")),
    "fp8-blocks": Row("cuBLAS", functools.partial(cases.product, entry="block_scaled")),
    "int8": Row("cuBLAS", functools.partial(cases.product, entry="int8")),
    "fp8-attention": Row("ours in `bf16`", cases.fp8_attention),
    "int4-1": Row("PyTorch's int4 kernel", functools.partial(cases.int4, token=1)),
    "int4-16": Row("PyTorch's int4 kernel", functools.partial(cases.int4, token=16)),
    "mxfp4": Row("`jax.jit`", cases.mxfp4),
}


def log(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def start_peer(case: Case, ours_only: bool) -> Side | None:
    if isinstance(case.peer, Contender):
        return start(case.peer, case.inputs)
    if ours_only:
        return None
    import gpu_narrow_torch

    return start(gpu_narrow_torch.PEERS[case.peer](), case.inputs)


def distances(case: Case, ours: Side, peer: Side | None) -> list[float]:
    """Ours from the peer's result, then each from the formula; or only ours from the formula."""
    with jax.default_matmul_precision("highest"):
        if peer is None or peer.contender.restore is None:
            return [difference(case, ours, None)]
        theirs = dataclasses.replace(peer, result=peer.contender.restore(peer.result))
        return [difference(case, ours, peer), difference(case, ours, None), difference(case, theirs, None)]


def kernel_times(side: Side) -> list[str]:
    times = collections.defaultdict(list)
    if jax.default_backend() == "gpu":
        for kernel, milliseconds in profiled_kernels(lambda: side.contender.wait(side.call())):
            times[kernel].append(1000 * milliseconds)
    return [f"{sum(each):,.1f} µs in {len(each)} of {kernel[:80]}" for kernel, each in times.items()]


def prepare(name: str, arguments: argparse.Namespace) -> Callable[[], bool]:
    """Compiles and checks both sides. What it returns times them, prints the row, and says whether it is sound."""
    row, began = ROWS[name], time.perf_counter()
    options = {"target": arguments.target or row.target, "tile": dict(arguments.tile), "buffers": arguments.buffers}
    case, has_failed = row.case(arguments.small, options), False
    ours = start(Contender("ours", case.run), case.inputs)
    try:
        peer = start_peer(case, arguments.ours_only)
    except Exception:  # ours is still worth timing
        log(f"{name}: the peer failed\n{traceback.format_exc(-3)}")
        peer, has_failed = None, True
    sides, found = [ours] if peer is None else [ours, peer], distances(case, ours, peer)
    emitters = ", ".join(f"{each.name}: {each.emitter}" for each in case.lower().kernels)
    heading = f"{name}, ready in {time.perf_counter() - began:.0f} s: {emitters}"

    def measure() -> bool:
        rounds = [[time_round(side.call, side.contender.wait).microseconds for side in sides] for _ in range(ROUNDS)]
        times = list(map(statistics.median, zip(*rounds, strict=True)))
        theirs, speed = ("", "") if peer is None else (f"{times[1]:,.1f}", f"{times[1] / times[0]:.2f}")
        errors = [f"{each:.2e}" for each in found]
        cells = name, f"{times[0]:,.1f}", theirs, row.peer, speed, *(errors if errors[1:] else ("", *errors, ""))
        print(f"| {' | '.join(cells)} |", flush=True)
        peers_kernels = [f"the peer: {each}" for side in sides[1:] for each in kernel_times(side)]
        log("\n  ".join([heading, *kernel_times(ours), *peers_kernels]))
        return not has_failed and all(each <= case.tolerance for each in found)

    return measure


def work(name: str, arguments: argparse.Namespace, parent: Connection) -> None:
    """Says whether it is ready, waits for its turn, and then says whether the row is sound."""
    try:
        measure = prepare(name, arguments)
        parent.send(True)
        parent.recv()
        parent.send(measure())
    except Exception:
        log(f"{name} failed\n{traceback.format_exc(-8)}")
        parent.send(False)


def answer(name: str, worker: Connection, seconds: float) -> bool:
    try:
        if worker.poll(max(seconds, 0)):
            return bool(worker.recv())
        log(f"{name} ran out of time")
    except (EOFError, ConnectionError):
        log(f"{name}: its process died")
    return False


def run(names: list[str], arguments: argparse.Namespace) -> bool:
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + arguments.patience
    workers, processes = {}, {}
    for name in names:
        workers[name], parent = context.Pipe()
        processes[name] = context.Process(target=work, args=(name, arguments, parent), daemon=True)
        processes[name].start()
        parent.close()  # or the pipe would outlive a process that dies

    def end(name: str) -> None:
        processes[name].kill()
        processes[name].join(_TIMING_SECONDS)

    ready = [name for name in names if answer(name, workers[name], deadline - time.monotonic())]
    for name in set(names) - set(ready):
        end(name)
    sound = ready == names
    for name in ready:
        with contextlib.suppress(ConnectionError):  # if it has died, the answer says so
            workers[name].send(None)
        if not answer(name, workers[name], _TIMING_SECONDS):
            log(f"{name} is not sound")
            sound = False
        end(name)
    return sound


def main() -> int:
    def tile(text: str) -> tuple[str, int]:
        axis, size = text.split("=")
        return axis, int(size)

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--ours-only", action="store_true", help="leave out the peers that need PyTorch")
    parser.add_argument("--target", help="for ours, in place of the row's own")
    parser.add_argument("--tile", action="append", default=[], type=tile, metavar="AXIS=N", help="for ours")
    parser.add_argument("--buffers", type=int, metavar="N", help="for ours")
    parser.add_argument("--patience", type=float, default=90, metavar="SECONDS", help="for all rows to compile")
    parser.add_argument("--small", action="store_true", help="use tiny sizes, to try this out with --target cpu")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"there is no row '{unknown.pop()}'")
    print(f"| {' | '.join(_HEADINGS)} |\n{'|---' * len(_HEADINGS)}|", flush=True)
    return int(not run(list(dict.fromkeys(arguments.rows or ROWS)), arguments))


if __name__ == "__main__":
    sys.exit(main())
