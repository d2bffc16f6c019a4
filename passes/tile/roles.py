"""Finds what each axis of a nest is to the engines, so that the target's rules for tiles can be applied."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from ...ir.analysis.products import is_decoded
from ...ir.expr import Dot, Index, Read, combiner_of, positions_in
from ...ir.target import Role, Target
from ...ir.types import Axis
from .inlining import Formulas
from .siblings.partials import partials_in
from .siblings.riders import riders_in

_VECTORS_IN_A_LONG_ROW = 4
_ROWS_THAT_FILL_A_UNIT = 8  # each of one vector, in flight together


Roles = dict[Axis, set[Role]]


def layouts_of(formulas: Formulas, target: Target) -> list[Roles]:
    """The usual one, and then the others that are worth a trial, on a target whose model can tell them apart."""
    dots = [node for node in formulas.reductions if isinstance(node, Dot)]
    may_vary = target.timings and all(_has_a_vector(dot) or not dot.precision.is_float for dot in dots)
    layouts: list[Iterable[tuple[Index, Role]]]
    if riders_in(formulas.nest):  # each thread keeps the sums of its own columns
        layouts, may_vary = [*itertools.islice(_vector_layouts(formulas), 1)], False
    elif formulas.flat:
        layouts = [[(formulas.flat, Role.LANES)]]
        layouts += _flat_rows(formulas, formulas.flat) if may_vary else ()
        may_vary = may_vary and all(formulas.flat not in each.indices for each in formulas.results)
    elif all(_is_along_long_rows(dot, target) for dot in dots):
        layouts = [_vector_roles(formulas, target)]
    else:
        layouts = [_matrix_roles(dots, rows) for rows in _rows(formulas, dots, target)[: 2 if target.timings else 1]]
    if may_vary:
        layouts += _vector_layouts(formulas)
    found = [_by_axis(_with_other_lanes(list(each), formulas), formulas) for each in layouts]
    return [each for place, each in enumerate(found) if each not in found[:place]]


def _vector_layouts(formulas: Formulas) -> Iterator[list[tuple[Index, Role]]]:
    """Lanes along the largest array's rows or columns; many columns; or many rows, transposed, reduced or kept.

    The last ones are blocks of the results, or of a table of pairs that is reduced further. They take a reduction's
    terms one at a time, as in an outer product.
    """
    accesses = [_wide(each) for each in _accesses(formulas)]
    if not (largest := max(accesses, key=positions_in)):
        return
    *others, contiguous = largest
    yield [(contiguous, Role.LANES)]
    reduced = formulas.combined
    if contiguous not in reduced and (swept := [each for each in others if each in reduced]):
        yield [(_longest(swept), Role.LANES)]
        yield [(contiguous, Role.ROWS), (_longest(swept), Role.COLUMNS)]
    transposed = [each[-1] for each in accesses if len(each) > 1 and each[-1] in others]
    for group in (
        transposed,
        [each for each in others if each in reduced],
        [each for each in others if each not in reduced],
    ):
        if group:
            yield [(contiguous, Role.COLUMNS), (_longest(group), Role.ROWS)]
    if reduced and len(kept := _wide(max((each.indices for each in formulas.results), key=positions_in))) > 1:
        yield [(kept[-1], Role.COLUMNS), (_longest(kept[:-1]), Role.ROWS)]
    pairs = max((_wide(node.free) for node in formulas.reductions), key=positions_in, default=[])
    if positions_in(pairs) <= positions_in(largest):
        pairs = max((_wide((*node.free, *node.over)) for node in formulas.reductions), key=positions_in, default=[])
    if positions_in(pairs) > positions_in(largest):
        yield from ([(each, Role.LANES)] for each in pairs)
        if (inner := [each for each in pairs if each in reduced]) and pairs[1:]:
            yield [(inner[-1], Role.COLUMNS), (_longest(each for each in pairs if each is not inner[-1]), Role.ROWS)]


def _flat_rows(formulas: Formulas, flat: Index) -> Iterator[list[tuple[Index, Role]]]:
    """Where each flattened result reduces a row of an array, a tile may take many such rows."""
    largest = max(map(_wide, _accesses(formulas)), key=positions_in)
    if flat in largest[:-1] and any(largest[-1] in node.over for node in formulas.reductions):
        yield [(largest[-1], Role.COLUMNS), (flat, Role.ROWS)]


def _with_other_lanes(layout: list[tuple[Index, Role]], formulas: Formulas) -> list[tuple[Index, Role]]:
    """An array that never meets the lanes, such as another sweep's, has lanes along its own rows."""
    if not any(role is Role.LANES for _, role in layout):
        return layout
    domains = [
        {index.axis for index in each} for each in (*(node.free for node in formulas.nodes), *_accesses(formulas))
    ]
    for access in filter(None, map(_wide, sorted(_accesses(formulas), key=positions_in, reverse=True))):
        met = set[Axis]().union(*(each for each in domains if access[-1].axis in each))
        if not any(index.axis in met for index, role in layout if role is Role.LANES or index.axis == access[-1].axis):
            layout = [*layout, (access[-1], Role.LANES)]
    return layout


def _accesses(formulas: Formulas) -> list[tuple[Index, ...]]:
    reads = [node.free for node in formulas.nodes if isinstance(node, Read)]
    return reads + [result.indices for result in formulas.results]


def _has_a_vector(dot: Dot) -> bool:
    vector, matrix = sorted((set(_wide(arg.free)) for arg in dot.args), key=len)
    return vector <= matrix


def _by_axis(layout: Iterable[tuple[Index, Role]], formulas: Formulas) -> Roles:
    roles: defaultdict[Axis, set[Role]] = defaultdict(set)
    for index, role in layout:
        roles[index.axis].add(role)
    return {axis: roles.get(axis, {Role.BATCH}) for axis in formulas.axes}


def _is_along_long_rows(dot: Dot, target: Target) -> bool:
    """A matrix times a vector reuses nothing of the matrix. If its rows fill the lanes, it is best read row by row."""
    vector, matrix = sorted((_wide(arg.free) for arg in dot.args), key=len)
    is_long = bool(matrix) and matrix[-1].axis.size >= _VECTORS_IN_A_LONG_ROW * target.rule(Role.LANES).multiple
    return is_long and set(vector) <= set(matrix) and _wide(dot.over) == matrix[-1:]


def _rows(formulas: Formulas, dots: list[Dot], target: Target) -> list[Index | None]:
    """All products share their rows: an index that runs through the whole nest, as the queries do in attention.

    The result's last index comes second, since the result must then be turned: if the same operands have it, or if the
    usual rows share their operand with an index that is reduced later, and that could then be the columns.
    """
    if partials := partials_in(formulas.nest):
        return [partials[0].grid[-1]]
    result = max(formulas.results, key=lambda each: len(each.indices))

    decoded = [arg for dot in dots for arg in dot.args if target.timings and is_decoded(arg)]

    def is_one_sided(index: Index, dot: Dot) -> bool:
        return index in dot.free and sum(index in arg.free for arg in dot.args) == 1

    def merit(index: Index) -> tuple[int, bool, bool, int]:
        """An operand that has the rows can be decoded in the registers that it is multiplied from."""
        reach = sum(index in each.free for each in formulas.reductions)
        return reach, any(index in each.free for each in decoded), index not in result.indices[-1:], index.axis.size

    candidates = [index for index in _wide(result.indices) if any(is_one_sided(index, dot) for dot in dots)]
    if positions_in(result.indices) == 1:  # then the outermost sweep takes their place
        outer = (index for node in formulas.reductions if positions_in(node.free) == 1 for index in _wide(node.over))
        candidates = [index for index in outer if any(is_one_sided(index, dot) for dot in dots)]
    rows, operands = max(candidates, key=merit, default=None), [arg for dot in dots for arg in dot.args]
    last = (index for index in result.indices[-1:] if index in candidates and index is not rows)
    reduced = {index for node in formulas.reductions for index in node.over}
    is_pooled = any(rows in arg.free and reduced.intersection(arg.free, dot.free) for dot in dots for arg in dot.args)

    def may_replace(index: Index) -> bool:
        is_alike = all((index in each.free) == (rows in each.free) for each in operands)
        return is_alike or (is_pooled and all(index in dot.free for dot in dots))

    return [rows, *filter(may_replace, last)]


def _matrix_roles(dots: list[Dot], rows: Index | None) -> Iterable[tuple[Index, Role]]:
    if rows:
        yield rows, Role.ROWS
    for dot in dots:
        with_rows = next((arg for arg in dot.args if rows in arg.free), dot.args[0])
        if columns := [index for index in _wide(dot.free) if index not in with_rows.free]:
            yield _longest(columns), Role.COLUMNS
        yield _longest(dot.over), Role.DEPTH


def _vector_roles(formulas: Formulas, target: Target) -> Iterable[tuple[Index, Role]]:
    """Lanes run along the contiguous axis of the largest array. If that is too short, a tile takes many rows of it."""
    largest = _wide(max(_accesses(formulas), key=positions_in))
    if not largest:
        return
    *others, contiguous = largest
    lanes = target.rule(Role.LANES).multiple
    if not others and 4 * contiguous.axis.size <= lanes:
        return  # a handful of numbers go one at a time
    if swept := _crawling_sweep(largest, formulas, target):
        yield contiguous, Role.COLUMNS
        yield swept, Role.ROWS
    elif contiguous.axis.size >= lanes or not others:
        yield contiguous, Role.LANES
        if others and Role.SUBLANES in target.tile_rules:
            yield others[-1], Role.SUBLANES
    else:
        yield contiguous, Role.COLUMNS
        yield _longest([index for index in others if index not in formulas.combined] or others), Role.ROWS


def _crawling_sweep(array: list[Index], formulas: Formulas, target: Target) -> Index | None:
    """A long reduction down the columns, if one row at a time would be too little work for all the units."""
    *others, contiguous = array
    reduced = {index for node in formulas.reductions for index in node.over}
    lanes, columns = target.rule(Role.LANES).multiple, target.rule(Role.COLUMNS).most
    if target.parallel_units == 1 or reduced.isdisjoint(others) or contiguous.axis.size < lanes:
        return None
    swept = _longest(index for index in others if index in reduced)
    is_long = swept.axis.size >= target.rule(Role.ROWS).multiple
    is_thin = positions_in(array) // swept.axis.size < _ROWS_THAT_FILL_A_UNIT * target.parallel_units * lanes
    is_plain = all(combiner_of(node).is_predefined for node in formulas.reductions)  # the rest need tiles of 1
    fits = contiguous not in reduced or contiguous.axis.size <= columns
    return swept if is_long and is_thin and is_plain and fits else None


def _wide(indices: Iterable[Index]) -> list[Index]:
    return [index for index in indices if index.axis.size > 1]


def _longest(indices: Iterable[Index]) -> Index:
    return max(reversed(list(indices)), key=lambda index: index.axis.size)
