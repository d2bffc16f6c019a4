"""Turns `split` and `merge` into views, so that loops and loads see plain indices.

before:  y[s, m] = f(x[s, m // 64, m % 64])
after:   y[s, h, d] = f(x[s, h, d])          and whoever read y[s, m] now reads y[s, m // 64, m % 64], and splits too
Legal since a row-major array has the same bytes either way. Without it, a tile along `m` would hide that `h` and `d`
are separate, and whatever varies with `h` alone would be computed again for each `d`.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

from ..ir.expr import Apply, Const, Dot, Expr, Index, Read, Reduce, apply
from ..ir.graph import Nest
from ..ir.program import Step, View, is_plain_nest
from ..ir.types import Axis, Names, Tensor
from ..ir.walk import postorder, reads_in, rebuild_reduction, rewrite, unused_indices, with_args

Parts = tuple[Axis, ...]  # the axes that one axis is split into, outermost first

_MOST_PARTS = 32


def split_merged_indices(steps: list[Step], results: set[Tensor], names: Names) -> Iterator[Step]:
    """Splits each index that a definition takes apart. What a loop or the caller reads is given back as a view."""
    kept = results | {tensor for step in steps if not is_plain_nest(step) for tensor in step.reads}
    changed: dict[Tensor, tuple[Tensor, list[Parts]]] = {}

    def redirected(node: Expr) -> Expr:
        if not (isinstance(node, Read) and node.tensor in changed):
            return node
        tensor, parts = changed[node.tensor]
        return Read(
            tensor, tuple(digit for arg, axes in zip(node.args, parts, strict=True) for digit in _digits(arg, axes))
        )

    for step in steps:
        if not is_plain_nest(step):
            yield step
            continue
        definitions, views = [], []
        for old in step.definitions:
            body = rewrite([old.body], redirected)[old.body] if changed else old.body
            splits = _splits(body, old.indices)
            new = dataclasses.replace(old, body=_with_splits(body, splits) if splits else body)
            if not splits.keys().isdisjoint(old.indices):
                indices = tuple(part for index in old.indices for part in splits.get(index, [index]))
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


def sliced(read: Read) -> tuple[Parts, tuple[Expr, ...]] | None:
    """The finer shape and the positions under which `x[s, h * 64 + d]` is the plain slice `x[s, h, d]`."""
    axes: list[Axis] = []
    positions: list[Expr] = []
    for arg, axis in zip(read.args, read.tensor.axes, strict=True):
        parts = _packed(arg)
        is_whole = len(parts) > 1 and math.prod(each.axis.size for each in parts) == axis.size
        axes += [each.axis for each in parts] if is_whole else [axis]
        positions += parts if is_whole else [arg]
    return (tuple(axes), tuple(positions)) if len(axes) > len(read.args) else None


def _splits(body: Expr, own: Sequence[Index]) -> dict[Index, tuple[Index, ...]]:
    """The indices that some read takes apart into all its digits, each with a fresh index for every digit."""
    splits: dict[Index, tuple[Index, ...]] = {}
    taken = {*own, *(index for node in postorder([body]) for index in (*node.free, *getattr(node, "over", ())))}
    for read in reads_in([body]):
        digits: dict[Index, list[tuple[int, Axis]]] = {}
        for arg, axis in zip(read.args, read.tensor.axes, strict=True):
            if found := _digit_of(arg, axis):
                digits.setdefault(found[0], []).append((found[1], axis))
        for index, found_digits in digits.items():
            strides, axes = zip(*sorted(found_digits, key=lambda digit: (-digit[0], -digit[1].size)), strict=True)
            is_complete = (
                list(strides) == _strides(axes) and math.prod(each.size for each in axes) == index.axis.size > 0
            )
            if is_complete and len(axes) > 1 and index not in splits:
                splits[index] = unused_indices((Index(axis, 0) for axis in axes), taken)
                taken.update(splits[index])
    return splits


def _with_splits(body: Expr, splits: Mapping[Index, tuple[Index, ...]]) -> Expr:
    new: dict[Expr, Expr] = {index: _pack(parts) for index, parts in splits.items()}
    for node in postorder([body], skip=splits.__contains__):
        args = [new[arg] for arg in node.args]
        if isinstance(node, Reduce | Dot):
            new[node] = rebuild_reduction(
                node, tuple(part for index in node.over for part in splits.get(index, [index])), args
            )
        else:
            new[node] = _unpacked(with_args(node, args))
    return new[body]


def _digit_of(position: Expr, axis: Axis) -> tuple[Index, int] | None:
    """The index and the stride, for `index // stride % size` or a part of that form."""
    if isinstance(position, Apply) and position.op == "mod" and position.args[1] is Const(axis.size):
        position = position.args[0]
        if isinstance(position, Index):
            return position, 1
    stride = 1
    while isinstance(position, Apply) and position.op == "floordiv" and isinstance(divisor := position.args[1], Const):
        position, stride = position.args[0], stride * int(divisor.value)
        if isinstance(position, Index):
            return position, stride
    return None


def _strides(axes: Sequence[Axis]) -> list[int]:
    return [math.prod(axis.size for axis in axes[place + 1 :]) for place in range(len(axes))]


def _digits(position: Expr, axes: Parts) -> list[Expr]:
    if len(axes) == 1:
        return [position]
    digits = []
    for place, (axis, stride) in enumerate(zip(axes, _strides(axes), strict=True)):
        digit = _unpacked(apply("floordiv", position, Const(stride))) if place < len(axes) - 1 else position
        digits.append(_unpacked(apply("mod", digit, Const(axis.size))) if place else digit)
    return digits


def _pack(parts: Sequence[Index]) -> Expr:
    packed: Expr = parts[0] if parts else Const(0)
    for part in parts[1:]:
        packed = apply("add", apply("mul", packed, Const(part.axis.size)), part)
    return packed


def _packed(position: Expr) -> list[Index]:
    """The indices that a position is the row-major packing of, or none."""
    terms: list[tuple[int, Index]] = []
    pending = [(position, 1)]
    while pending and len(terms) < _MOST_PARTS:
        match pending.pop():
            case Index() as index, scale:
                terms.append((scale, index))
            case Apply("add", (left, right)), scale:
                pending += [(right, scale), (left, scale)]
            case Apply("mul", (operand, Const(int(factor))) | (Const(int(factor)), operand)), scale:
                pending.append((operand, scale * factor))
            case Const(0), _:
                pass
            case _:
                return []
    terms.sort(key=lambda term: (-term[0], -term[1].axis.size))
    parts = [index for _, index in terms]
    is_packing = not pending and [scale for scale, _ in terms] == _strides([each.axis for each in parts])
    return parts if is_packing and len(set(parts)) == len(parts) else []


def _unpacked(node: Expr) -> Expr:
    """(h * 64 + d) // 64 = h and (h * 64 + d) % 64 = d, when d has 64 positions."""
    match node:
        case Apply("floordiv" | "mod", (position, Const(int(divisor)))) if parts := _packed(position):
            for cut in range(len(parts), -1, -1):
                if math.prod(each.axis.size for each in parts[cut:]) == divisor:
                    return _pack(parts[:cut] if node.op == "floordiv" else parts[cut:])
    return node
