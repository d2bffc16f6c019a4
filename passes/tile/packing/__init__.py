"""Brings a product's arrays into the forms that the engines take, where the model says that this is faster.

`operands.py` packs an operand ahead of the product. Before that, `padding.py` may lengthen the axes that leave rows
unaligned, `im2col.py` make one of those that are summed, or `turning.py` move those of the batch to the front.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ....ir.graph import Nest
from ....ir.target import Target
from ....ir.types import Names, Tensor
from ....ir.walk import scans_in
from ...cost import MODEL_ERROR
from ..estimates import Estimate, estimate, trial_axes
from ..siblings.partials import partials_in
from ..views import MergedAxis
from .im2col import with_one_depth
from .operands import Pack, possible_packs, reading
from .padding import padded
from .turning import turned


@dataclass(frozen=True)
class Packing:
    packs: Mapping[Tensor, Pack]
    nest: Nest  # that reads them
    trims: list[Nest]  # that give its results their own shapes again
    estimate: Estimate  # of them all


def cheapest_packing(
    plain: Packing, target: Target, names: Names, merged_axis: MergedAxis, tiled: Collection[str]
) -> Packing:
    """`plain` has no packs, and stays unless another beats it beyond the model's error."""
    cost = functools.cache(functools.partial(estimate, target=target, may_unroll=False))  # the products stay products

    def with_packs(nest: Nest, trims: list[Nest]) -> Packing:
        """It starts from packing all that could gain, and takes back each that does not."""
        packs = dict(possible_packs(nest, target, names, merged_axis))
        own = {tensor: cost(pack.nest) for tensor, pack in packs.items()}
        trimming = list(map(cost, trims))

        def packing(chosen: Mapping[Tensor, Pack]) -> Packing:
            if not chosen and nest is plain.nest:
                return plain
            main = reading(nest, chosen)
            return Packing(chosen, main, trims, sum((*map(own.__getitem__, chosen), *trimming), start=cost(main)))

        best = packing(packs)
        may_drop = len(packs) > 1 and not cost(best.nest).falls_back  # with fewer, it would fall back all the more
        for tensor in sorted(packs, key=lambda each: -each.size_bytes) if may_drop else ():
            without = packing({each: pack for each, pack in best.packs.items() if each != tensor})
            best = without if without.estimate <= best.estimate else best
        return best

    best = plain
    forms: list[tuple[Nest, list[Nest]] | None] = [(plain.nest, [])]
    if not (partials_in(plain.nest) or scans_in(plain.nest.expressions)):  # those keep their shapes
        forms += padded(plain.nest, target, names, merged_axis, tiled), turned(plain.nest, names)
        unrolled = with_one_depth(plain.nest, target, names, merged_axis, tiled)
        forms += [(unrolled, [])] if unrolled else []
    for nest, trims in filter(None, forms):
        if (other := with_packs(nest, trims)).estimate.beats(best.estimate, MODEL_ERROR):
            best = other
    return best


def packed_estimate(nest: Nest, plain: Estimate, target: Target) -> Estimate:
    """What `tile` will make of a nest that would take so long as it stands."""
    if not target.timings:
        return plain
    names = Names((*(each.name for each in nest.reads), *(each.tensor.name for each in nest.definitions)))
    return cheapest_packing(Packing({}, nest, [], plain), target, names, trial_axes(), tiled=()).estimate
