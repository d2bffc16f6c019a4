"""Turns `split` and `merge` into views, so that loops and loads see plain indices.

before:  y[s, m] = f(x[s, m // 64, m % 64])
after:   y[s, h, d] = f(x[s, h, d])          and whoever read y[s, m] now reads y[s, m // 64, m % 64], and splits too
Legal since a row-major array has the same bytes either way. Without it, a tile along `m` would hide that `h` and `d`
are separate, and whatever varies with `h` alone would be computed again for each `d`.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeGuard, TypeVar

from ...ir.analysis.products import is_decoded
from ...ir.expr import Apply, Const, Dot, Expr, Index, Read, Reduce, apply, is_one_of
from ...ir.graph import Definition, Nest, Scatter
from ...ir.packing import pack, packed_indices, strides_of
from ...ir.program import Step, View, is_plain_nest
from ...ir.types import Axis, Names, Tensor
from ...ir.walk import postorder, reads_in, rebuild_reduction, rewrite, scans_in, unused_indices, with_args

Place = TypeVar("Place", bound=Expr)
Parts = tuple[Axis, ...]  # the axes that one axis is split into, outermost first


def split_merged_indices(steps: list[Step], results: set[Tensor], names: Names) -> Iterator[Step]:
    """Splits each index that a definition takes apart. What a loop or the caller reads is given back as a view."""
    kept = results | {tensor for step in steps for tensor in _read_as_it_is(step)}
    changed: dict[Tensor, tuple[Tensor, list[Parts]]] = {}
    handed_on = _sides_of_products(steps)
    whole = _while_decoding(steps, handed_on)
    viewed: set[Tensor] = set()  # their readers keep the merged shape

    def redirected(node: Expr) -> Expr:
        if not (isinstance(node, Read) and node.tensor in changed) or node.tensor in viewed:
            return node
        tensor, parts = changed[node.tensor]
        return Read(
            tensor, tuple(digit for arg, axes in zip(node.args, parts, strict=True) for digit in digits_of(arg, axes))
        )

    for step in steps:
        if _is_lone_slice(step):
            yield from _split_slice(step, redirected, names)
            continue
        if not is_plain_nest(step):
            yield step
            continue
        definitions, views = [], []
        for old in step.definitions:
            body = rewrite([old.body], redirected)[old.body] if changed else old.body
            unsplit = [index for place, index in enumerate(old.indices) if (old.tensor, place) in whole]
            splits = {index: parts for index, parts in _splits(body, old.indices).items() if index not in unsplit}
            new = dataclasses.replace(old, body=_with_splits(body, splits) if splits else body)
            if not splits.keys().isdisjoint(old.indices):
                indices = tuple(part for index in old.indices for part in splits.get(index, [index]))
                if any((old.tensor, place) in handed_on for place, index in enumerate(old.indices) if index in splits):
                    viewed.add(old.tensor)
                    kept.add(old.tensor)
                name = names.fresh(f"{old.tensor.name}_split") if old.tensor in kept else old.tensor.name
                tensor = Tensor(name, old.tensor.dtype, tuple(index.axis for index in indices))
                changed[old.tensor] = (
                    tensor,
                    [tuple(each.axis for each in splits.get(index, [index])) for index in old.indices],
                )
                new = dataclasses.replace(new, tensor=tensor, indices=indices)
                views += [View(old.tensor, tensor, old.span)] if old.tensor in kept else []
            definitions.append(new)
        yield Nest(step.name, tuple(definitions))
        yield from views


def _sides_of_products(steps: Iterable[Step]) -> set[tuple[Tensor, int]]:
    """The operands' axes that become a matrix product's columns. In parts, they would make it several narrow ones."""
    nodes = postorder(each for step in filter(is_plain_nest, steps) for each in step.expressions)
    return {
        (read.tensor, len(read.args) - 1)
        for dot in nodes
        if isinstance(dot, Dot) and dot.is_matrix
        for read in dot.args
        if isinstance(read, Read) and read.args and read.args[-1] in dot.free
    }


def _while_decoding(steps: Iterable[Step], sides: set[tuple[Tensor, int]]) -> set[tuple[Tensor, int]]:
    """Those sides, back through the work that decodes an operand. A view there would have it stored in full."""
    decoding: dict[Tensor, Definition] = {}
    for each in (each for step in filter(is_plain_nest, steps) for each in step.definitions if not each.reduces):
        if is_decoded(each.body) or not decoding.keys().isdisjoint(each.reads):
            decoding[each.tensor] = each
    found = {side for side in sides if side[0] in decoding}
    for tensor, each in reversed(decoding.items()):
        indices = [index for place, index in enumerate(each.indices) if (tensor, place) in found]
        reads = (read for read in reads_in([each.body]) if read.tensor in decoding)
        found.update((read.tensor, place) for read in reads for place, arg in enumerate(read.args) if arg in indices)
    return found


def _is_lone_slice(step: Step) -> TypeGuard[Nest]:
    return isinstance(step, Nest) and step.scatters_a_slice and len(step.definitions) == 1


def _read_as_it_is(step: Step) -> Iterable[Tensor]:
    if _is_lone_slice(step):
        return (read.tensor for read in reads_in(step.expressions[:-1]))
    return () if is_plain_nest(step) else step.reads


def _split_slice(nest: Nest, redirected: Callable[[Expr], Expr], names: Names) -> Iterator[Step]:
    """The updates are split like any definition, and with them the tensor that they land in."""
    assert nest.scatter
    (start,), value = nest.definitions, rewrite([nest.scatter.value], redirected)[nest.scatter.value]
    splits = _splits(value, (*nest.scatter.indices, *start.indices))
    splits = {
        index: parts for index, parts in splits.items() if index in nest.scatter.indices and index in start.indices
    }

    def finer(exprs: Iterable[Place]) -> tuple[Place | Index, ...]:
        return tuple(
            part for each in exprs for part in (splits.get(each, [each]) if isinstance(each, Index) else [each])
        )

    if not splits:
        yield dataclasses.replace(nest, scatter=dataclasses.replace(nest.scatter, value=value))
        return
    indices, old = finer(start.indices), start.tensor
    tensor = Tensor(names.fresh(f"{old.name}_split"), old.dtype, tuple(index.axis for index in indices))
    scatter = Scatter(
        nest.scatter.op, finer(nest.scatter.indices), finer(nest.scatter.positions), _with_splits(value, splits)
    )
    yield Nest(nest.name, (Definition(tensor, indices, _with_splits(start.body, splits), start.span),), scatter)
    yield View(old, tensor, start.span)


def sliced(read: Read) -> tuple[Parts, tuple[Expr, ...]] | None:
    """The finer shape and the positions under which `x[s, h * 64 + d]` is the plain slice `x[s, h, d]`."""
    axes: list[Axis] = []
    positions: list[Expr] = []
    for arg, axis in zip(read.args, read.tensor.axes, strict=True):
        parts = packed_indices(arg)
        is_whole = len(parts) > 1 and math.prod(each.axis.size for each in parts) == axis.size
        axes += [each.axis for each in parts] if is_whole else [axis]
        positions += parts if is_whole else [arg]
    return (tuple(axes), tuple(positions)) if len(axes) > len(read.args) else None


def _splits(body: Expr, own: Sequence[Index]) -> dict[Index, tuple[Index, ...]]:
    """The indices that some read takes apart into all its digits, each with a fresh index for every digit."""
    splits: dict[Index, tuple[Index, ...]] = {}
    taken = {*own, *(index for node in postorder([body]) for index in (*node.free, *getattr(node, "over", ())))}
    scanned = {each.along for each in scans_in([body])}
    for read in reads_in([body]):
        digits: dict[Index, list[tuple[int, Axis]]] = {}
        for arg, axis in zip(read.args, read.tensor.axes, strict=True):
            if found := digit_of(arg, axis):
                digits.setdefault(found[0], []).append((found[1], axis))
        for index, found_digits in digits.items():
            strides, axes = zip(*sorted(found_digits, key=lambda digit: (-digit[0], -digit[1].size)), strict=True)
            is_complete = (
                list(strides) == strides_of(axes) and math.prod(each.size for each in axes) == index.axis.size > 0
            )
            if is_complete and len(axes) > 1 and index not in splits and index not in scanned:
                splits[index] = unused_indices((Index(axis, 0) for axis in axes), taken)
                taken.update(splits[index])
    return splits


def _with_splits(body: Expr, splits: Mapping[Index, tuple[Index, ...]]) -> Expr:
    new: dict[Expr, Expr] = {index: pack(parts) for index, parts in splits.items()}
    for node in postorder([body], skip=splits.__contains__):
        args = [new[arg] for arg in node.args]
        if isinstance(node, Reduce | Dot):
            new[node] = rebuild_reduction(
                node, tuple(part for index in node.over for part in splits.get(index, [index])), args
            )
        else:
            new[node] = _unpacked(with_args(node, args))
    return new[body]


def digit_of(position: Expr, axis: Axis) -> tuple[Index, int] | None:
    """The index and the stride, for `index // stride % size` or a part of that form."""
    if is_one_of(position, "mod") and position.args[1] is Const(axis.size):
        position = position.args[0]
        if isinstance(position, Index):
            return position, 1
    stride = 1
    while is_one_of(position, "floordiv") and isinstance(divisor := position.args[1], Const):
        position, stride = position.args[0], stride * int(divisor.value)
        if isinstance(position, Index):
            return position, stride
    return None


def digits_of(position: Expr, axes: Parts) -> list[Expr]:
    if len(axes) == 1:
        return [position]
    digits = []
    for place, (axis, stride) in enumerate(zip(axes, strides_of(axes), strict=True)):
        digit = _unpacked(apply("floordiv", position, Const(stride))) if place < len(axes) - 1 else position
        digits.append(_unpacked(apply("mod", digit, Const(axis.size))) if place else digit)
    return digits


def _unpacked(node: Expr) -> Expr:
    """(h * 64 + d) // 64 = h and (h * 64 + d) % 64 = d, when d has 64 positions."""
    match node:
        case Apply("floordiv" | "mod", (position, Const(int(divisor)))) if parts := packed_indices(position):
            for cut in range(len(parts), -1, -1):
                if math.prod(each.axis.size for each in parts[cut:]) == divisor:
                    return pack(parts[:cut] if node.op == "floordiv" else parts[cut:])
    return node
