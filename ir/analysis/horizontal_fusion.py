"""Horizontal fusion: which nests can share a launch on a GPU, each with thread blocks of its own.

Blocks cannot wait for each other, so no nest may need another's result, and no loop can go inside. All blocks of a
launch have one shape, so each nest must be of the plainest kind: one warpgroup, on tiles with one side.
"""

from __future__ import annotations

import itertools

from ..errors import Refusal
from ..program import Loop, SpatialKernel
from ..schedule import Control, Controller, Kernel, extents_under
from ..target import Target
from .aliasing import Owners
from .counts import kernel_cost

_MOST_NESTS = 8


def horizontal_refusal(kernel: SpatialKernel, target: Target) -> Refusal | None:
    nests, owners = kernel.nests, Owners(kernel.body)
    if any(isinstance(step, Loop) for step in kernel.body) or len(nests) > _MOST_NESTS:
        return Refusal(f"a launch holds at most {_MOST_NESTS} nests, and no loop around them")
    for one, other in itertools.permutations(nests, 2):
        if not {owners[each] for each in one.writes}.isdisjoint(owners[each] for each in other.reads):
            return Refusal("one needs what the other writes")
    is_short = kernel_cost(kernel).dram_bytes <= target.horizontal_fusion_bytes
    if not (is_short and all(_is_plain(nest, target.local.longest_side) for nest in nests)):
        return Refusal("only short kernels with one-sided tiles share a launch")
    return None


def _is_plain(nest: Kernel, longest_side: int) -> bool:
    for loop, around in ((node, around) for node, around in nest.walk() if isinstance(node, Controller)):
        extents = extents_under((*around, loop))
        for buffer in (*loop.states, *loop.buffers):
            sides = sorted(extents.get(index, index.axis.size) for index in buffer.ref.indices)
            if any(side > 1 for side in sides[:-1]) or any(side > longest_side for side in sides):
                return False
    return nest.top.control is Control.PARALLEL
