"""Times programs whose structure comes from data, beside their peers: `python benchmarks/gpu_structured.py [ROW ...]`.

Times are those of the kernels. Our result is compared with the peer's where that computes the same, and otherwise with
a plain formula on a slice. The exit status is 1 if one differs by more than rounding explains, or if a row fails.
"""

from __future__ import annotations

import argparse
import collections
import functools
import os
import statistics
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import gpu_structured_cases as cases
import jax
import jax.numpy as jnp
from gpu_peers import Contender
from gpu_structured_cases import Case
from timing import profiled_kernels, time_round

ROUNDS = 5

# Each with its peer's name, and what makes its case, small or at full size.
ROWS: dict[str, tuple[str, Callable[[bool], Case]]] = {
    "doc_ids": ("FlexAttention", cases.doc_ids),
    "doc_ids-uneven": ("FlexAttention", functools.partial(cases.doc_ids, uneven=True)),
    "doc_ids-backward": ("FlexAttention", cases.doc_ids_backward),
    "varlen_cu": ("FlexAttention", cases.varlen_cu),
    "block_mask": ("FlexAttention", cases.block_mask),
    "paged_decode": ("our contiguous decoding", cases.paged_decode),
    "grouped_matmul": ("torch._grouped_mm", cases.grouped_matmul),
    "moe_gather": ("PyTorch, sorted and grouped", cases.moe_gather),
    "forgetting": ("our causal attention", cases.forgetting),
    "linear_causal": ("flash-linear-attention", cases.linear_causal),
    "gla_recurrent": ("flash-linear-attention", cases.gla_recurrent),
    "top_50": ("torch.topk", functools.partial(cases.top_k, rows=64, cols=128256, k=50)),
    "top_8": ("torch.topk", functools.partial(cases.top_k, rows=16384, cols=256, k=8)),
    "cumsum": ("a copy", cases.cumsum),
}


@dataclass(frozen=True)
class Side:
    """A contender that has been compiled and called once."""

    contender: Contender
    call: Callable[[], Any]
    result: Any


def start(contender: Contender, inputs: Sequence[jax.Array]) -> Side:
    call = functools.partial(contender.run, *contender.arrange(*inputs))
    contender.wait(result := call())
    return Side(contender, call, result)


def start_peer(name: str, case: Case, ours_only: bool) -> Side | None:
    if isinstance(case.peer, Contender):
        return start(case.peer, case.inputs)
    if ours_only:
        return None
    try:
        import gpu_structured_torch

        return start(gpu_structured_torch.peer(case.peer), case.inputs)
    except ModuleNotFoundError as error:
        print(f"{name}: the peer is skipped, since '{error.name}' is not installed", file=sys.stderr)
        return None


def difference(case: Case, ours: Side, peer: Side | None) -> float:
    """The greatest among the results, as a norm over that of the expected one. A NaN comes through."""
    found = case.comparable(ours.result)
    if peer is not None and peer.contender.restore is not None:
        expected = case.comparable(peer.contender.restore(peer.result))
    else:
        found, expected = jax.tree.map(lambda each: each[case.part], found), jax.jit(case.formula)(*case.inputs)
    return float(_distance(jax.tree.leaves(found), jax.tree.leaves(expected)))


@jax.jit
def _distance(found: list[jax.Array], expected: list[jax.Array]) -> jax.Array:
    pairs = [[each.astype(jnp.float32).ravel() for each in pair] for pair in zip(found, expected, strict=True)]
    return jnp.stack([jnp.linalg.norm(ours - theirs) / jnp.linalg.norm(theirs) for ours, theirs in pairs]).max()


def kernel_notes(case: Case, ours: Side) -> list[str]:
    """Our kernels as the compiler names them, and then as the device's profiler saw them in one call."""
    notes = [", ".join(f"{each.name}: {each.emitter}" for each in case.lower().kernels)]
    if jax.default_backend() == "gpu":
        times = collections.defaultdict(list)
        for kernel, milliseconds in profiled_kernels(lambda: jax.block_until_ready(ours.call())):
            times[kernel].append(1000 * milliseconds)
        notes += [f"{sum(each):,.1f} µs in {len(each)} of {kernel[:100]}" for kernel, each in times.items()]
    return notes


def measure(name: str, options: argparse.Namespace, notes: list[str]) -> bool:
    """Prints the row, and says whether it is sound. Ours is timed even if the peer fails."""
    which, case, sound = ROWS[name][0], ROWS[name][1](options.small), True
    try:
        peer = start_peer(name, case, options.ours_only)
    except Exception:
        print(f"{name}: the peer failed\n{traceback.format_exc()}", file=sys.stderr)
        peer, sound = None, False
    ours = start(Contender("ours", case.run), case.inputs)
    if options.warm:
        print(f"{name} is compiled", flush=True)
        return sound

    error, sides = difference(case, ours, peer), [ours] if peer is None else [ours, peer]
    rounds = [[time_round(side.call, side.contender.wait) for side in sides] for _ in range(ROUNDS)]
    times = [statistics.median(each.microseconds for each in side) for side in zip(*rounds, strict=True)]
    theirs, speed = ("", "") if peer is None else (f"{times[1]:,.0f}", f"{times[1] / times[0]:.2f}")
    cells = name, f"{times[0]:,.0f}", theirs, which, speed, str(rounds[0][0].launches or ""), f"{error:.0e}"
    print(f"| {' | '.join(cells)} |", flush=True)
    if case.counts_bytes:
        notes.append(f"{name} moves {case.lower().dram_bytes / 1e9:.2f} GB")
    if options.kernels:
        notes.append("\n  ".join([f"{name}:", *kernel_notes(case, ours)]))
    return sound and error <= case.tolerance


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--warm", action="store_true", help="only compile and call both sides once, to fill caches")
    parser.add_argument("--ours-only", action="store_true", help="leave out the peers that need PyTorch")
    parser.add_argument("--kernels", action="store_true", help="also print our kernels' emitters and times")
    parser.add_argument("--small", action="store_true", help="use tiny sizes, to try this out on a CPU")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"there is no row '{unknown.pop()}'")
    if not options.warm:
        print("| Row | Ours, µs | Peer, µs | Which | Our speed over its | Launches | Difference |\n" + "|---" * 7 + "|")
    sound = True
    for name in options.rows or ROWS:
        notes: list[str] = []
        try:
            sound &= measure(name, options, notes)
        except Exception:
            notes.append(f"{name} failed\n{traceback.format_exc()}")
            sound = False
        for note in notes:  # apart from the table, but at once, in case the run is cut short
            print(note, file=sys.stderr, flush=True)
    return int(not sound)


if __name__ == "__main__":
    sys.exit(main())
