"""Packs an operand of a product ahead of it, in a kernel of its own.

before:  nest:  local k2 = rotate(k);  out = attention(q, k2)       every tile of queries rotates all the keys again
after:   nest:  k2_packed = rotate(k)                               nest:  out = attention(q, k2_packed)

A packed operand is what the copy engine can bring straight to the matrix engine: computed or gathered already, in its
type, with aligned rows, the summed axes side by side, and no batch axis last. One in f32 becomes three terms of bf16.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ....ir.expr import Const, Dot, Expr, Index, Read, apply, apply_all, indices_of
from ....ir.graph import Definition, Nest
from ....ir.program import View
from ....ir.target import Target
from ....ir.types import Axis, DType, Names, Tensor
from ....ir.walk import postorder, rewrite, with_args
from ..quantised import can_be_eight_bit
from ..split_products import TERM_MARK, is_bf16, terms_of
from ..views import MergedAxis


@dataclass(frozen=True)
class Pack:
    nest: Nest
    views: list[View]
    terms: list[Tensor]  # as the product reads them
    order: list[int]  # of the operand's axes, in those


def possible_packs(nest: Nest, target: Target, names: Names, merged_axis: MergedAxis) -> Iterator[tuple[Tensor, Pack]]:
    """Those that need no reduction of the nest, and are no larger than all its arrays."""
    made = {each.tensor: each for each in nest.definitions}
    room = sum(each.size_bytes for each in (*nest.reads, *nest.writes))
    uses: dict[Tensor, list[tuple[Dot, Read, Expr]]] = {}
    dots = (node for node in postorder(nest.expressions) if isinstance(node, Dot))
    for dot in (each for each in dots if each.precision.is_float or can_be_eight_bit(each, target)):
        for operand, partner in (dot.args, dot.args[::-1]):
            if isinstance(operand, Read) and dot.is_matrix and len(operand.free) == len(operand.args):
                uses.setdefault(operand.tensor, []).append((dot, operand, partner))
    for tensor, ((dot, read, partner), *_) in uses.items():
        cone = _cone(tensor, made)
        kinds = {(one.precision, one.precision.is_narrow or is_bf16(its)) for one, _, its in uses[tensor]}
        if len(kinds) == 1 and tensor.size_bytes <= room and not any(each.reduces or each.stored for each in cone):
            summed = [place for place, position in enumerate(read.args) if position in dot.over]
            pack = _pack(read, cone, dot, partner, summed, target, names, merged_axis)
            is_ready = not cone and pack.order == sorted(pack.order) and pack.terms[0].dtype is tensor.dtype
            yield from [] if is_ready else [(tensor, pack)]


def _pack(
    read: Read,
    cone: list[Definition],
    dot: Dot,
    partner: Expr,
    summed: list[int],
    target: Target,
    names: Names,
    merged_axis: MergedAxis,
) -> Pack:
    tensor, is_eight_bit = read.tensor, can_be_eight_bit(dot, target)
    dtype = tensor.dtype if is_eight_bit else dot.precision if dot.precision.is_narrow else DType.BF16
    order = list(range(len(tensor.axes)))
    if read.args[-1] in (batch := batch_of(dot)):
        order.sort(key=lambda place: read.args[place] not in batch)

    def is_aligned(places: list[int]) -> bool:
        return (
            math.prod(tensor.shape[each] for each in places) * dtype.size_bytes % target.staging.row_alignment_bytes
            == 0
        )

    is_one_run = not summed or summed[-1] - summed[0] < len(summed)
    may_stay = not is_eight_bit and is_one_run and is_aligned(summed if order[-1] in summed else order[-1:])
    if not may_stay and is_aligned(summed):
        order = [*(each for each in order if each not in summed), *summed]
    axes = stored_axes = tuple(tensor.axes[each] for each in order)
    positions: list[Expr] = list(indices := indices_of(axes))
    if not is_aligned(order[-1:]) and order[-len(summed) :] == summed and (flat := merged_axis(axes[-len(summed) :])):
        indices = indices_of(stored_axes := (*axes[: -len(summed)], flat))
        positions = [*indices[:-1], *unmerged(indices[-1], axes[-len(summed) :])]

    value = Read(tensor, tuple(positions[order.index(place)] for place in range(len(order))))
    bodies = terms_of(value, partner) if dot.precision is DType.F32 else [value]
    labels = [
        f"{tensor.name}{TERM_MARK}{number}" if bodies[1:] else f"{tensor.name}_packed" for number in range(len(bodies))
    ]
    stored = [Tensor(names.fresh(label), dtype, stored_axes) for label in labels]
    terms = [each if axes is stored_axes else Tensor(names.fresh(f"{each.name}_split"), dtype, axes) for each in stored]
    span = next((each.span for each in cone[-1:]), None)
    definitions = (Definition(each, indices, body, span=span) for each, body in zip(stored, bodies, strict=True))
    views = [View(term, each, span) for term, each in zip(terms, stored, strict=True) if term is not each]
    return Pack(Nest(f"pack_{tensor.name}", (*cone, *definitions)), views, terms, order)


def batch_of(dot: Dot) -> list[Index]:
    return [index for index in dot.free if index.axis.size > 1 and all(index in arg.free for arg in dot.args)]


def unmerged(index: Index, axes: tuple[Axis, ...]) -> list[Expr]:
    strides = (math.prod(each.size for each in axes[place + 1 :]) for place in range(len(axes)))
    return [
        apply("mod", apply("floordiv", index, Const(stride)), Const(axis.size))
        for axis, stride in zip(axes, strides, strict=True)
    ]


def _cone(tensor: Tensor, made: Mapping[Tensor, Definition]) -> list[Definition]:
    wanted = {tensor}
    for each in reversed([*made.values()]):
        wanted.update(each.reads if each.tensor in wanted else ())
    return [each for each in made.values() if each.tensor in wanted]


def reading(nest: Nest, packs: Mapping[Tensor, Pack]) -> Nest:
    def operand(node: Expr) -> Expr:
        if not (isinstance(node, Read) and (pack := packs.get(node.tensor))):
            return node
        return apply_all("add", [Read(each, tuple(node.args[place] for place in pack.order)) for each in pack.terms])

    def product(node: Expr) -> Expr:
        return with_args(node, map(operand, node.args)) if isinstance(node, Dot) and node.is_matrix else node

    return without_dead(nest.with_expressions(rewrite(nest.expressions, product)))


def without_dead(nest: Nest) -> Nest:
    wanted = set(nest.writes)
    for each in reversed(nest.definitions):
        wanted.update(each.reads if each.tensor in wanted else ())
    return dataclasses.replace(nest, definitions=tuple(each for each in nest.definitions if each.tensor in wanted))
