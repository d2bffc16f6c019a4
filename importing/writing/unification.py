"""Finds out which axes are one. An edge whose two ends stay apart will be a `rename`, a `split` or a `merge`.

The order decides where those views go, and a view of a large value can stand in the way of fusing it.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..arrays.dims import Dim, factors_of, refine, unify
from ..arrays.graph import Array, Dims


def unify_axes(arrays: Sequence[Array]) -> None:
    """`arrays` has operands first."""
    of_data: list[tuple[Dims, Dims]] = []
    of_positions: list[tuple[Dims, Dims]] = []
    local: list[tuple[Dims, Dims]] = []
    depths: dict[Array, int] = {}
    for array in arrays:
        # The operand with the longest chain behind it goes first, so `weights @ v` and `v.T @ weights.T` both rename v.
        uses = sorted(array.uses, key=lambda each: -depths[each.array])
        depths[array] = (depths[uses[0].array] if uses else 0) + (array.op != "alias" and array.has_data)
        for use in (each for each in uses if each.array.value is None):
            for pair in (each for each in use.pairs if each[0] != each[1]):
                (local if _is_local(*pair) else of_data if use.array.has_data else of_positions).append(pair)
    # A mask takes the axes of the scores that it meets. So its edges go from there back to its `index`.
    for have, want in (*of_data, *reversed(of_positions)):
        refine(have, want)
        unify(have, want)
    for have, want in local:
        unify(have, want)


def _is_local(have: Dims, want: Dims) -> bool:
    """Whether a split or a merge concerns this edge alone. The halves of a rotary embedding are not attention's."""
    splits_to_pick = len(want) > 1 and any(each.is_picked for each in want)
    merges_a_stack = len(have) > 1 and any(each.is_stacked for each in have)
    return splits_to_pick or merges_a_stack or any(each.is_whole for each in (*have, *want))


def share_axes(arrays: Sequence[Array]) -> None:
    """An axis that only says where to read, or has one position, serves wherever it meets none of its own kind."""
    known: dict[int, list[Dim]] = {}
    own = {axis for array in arrays if array.op == "variable" for axis in factors_of(array.dims) if axis.size != 1}
    for array in arrays:
        wanted = [dim for each in array.uses for _, want in each.pairs for dim in want]
        for dim in (each for each in (*wanted, *array.dims) if each.is_whole or each.is_stacked):
            for axis in (each for each in dim.factors if each not in own):
                alike = known.setdefault(axis.size, [])
                if not any(axis.factors[0].join(each.factors[0]) for each in alike):
                    alike.append(axis)
