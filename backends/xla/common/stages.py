"""Turns a stage into `jax.numpy`. All the emitters share this."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from ....ir.expr import Apply, Const, Expr, Index, Ref, Scan, is_one_of
from ....ir.types import DType
from ....ir.walk import postorder, replace
from ...evaluator import Array, Evaluator, Tile, Window
from .quantised import from_format, quantised_float, to_format
from .scalars import OPERATIONS, Operations, rounded

_SHIFTED = (DType.F8E8M0, DType.F4E2M1)  # no device of ours converts these itself


class JaxEvaluator(Evaluator):
    operations: Operations = OPERATIONS

    def __init__(self, windows: Mapping[Index, Window], refs: Mapping[Ref, Tile], interior: bool = False) -> None:
        super().__init__(windows, refs)
        self._interior = interior
        self._kept_apart: set[Expr] = set()

    def compute(self, values: list[Expr]) -> list[Tile]:
        """The values of a stage. In the interior of its loop, that is without the masks."""
        values = self.rewritten(without_edges(values) if self._interior else values)
        self._kept_apart = self.to_keep_apart(values)
        return self.evaluate(values)

    def rewritten(self, values: list[Expr]) -> list[Expr]:
        """Where an emitter may put forms that suit its hardware better."""
        return values

    def to_keep_apart(self, values: list[Expr]) -> set[Expr]:
        """The operations that the compilers below us must not merge with those that follow."""
        return _products_before_a_shift(values)

    def held(self, ref: Ref, tile: Tile) -> Tile:
        """A value in the shape and format of a buffer."""
        dims = self.dims(ref.indices)
        return Tile(dims, self.narrowed(self.spread(tile, dims), ref.stored))

    def narrowed(self, array: Array, dtype: DType) -> Array:
        return to_format(array, dtype) if dtype in _SHIFTED else array.astype(dtype.numpy)

    def node(self, node: Expr, args: list[Tile]) -> Tile:
        return self.settled(node, super().node(node, args))

    def settled(self, node: Expr, tile: Tile) -> Tile:
        return Tile(tile.dims, rounded(tile.array)) if node in self._kept_apart else tile

    def constant(self, node: Const) -> Array:
        with np.errstate(over="ignore"):
            return jnp.asarray(np.asarray(node.value).astype(node.dtype.numpy))

    def integer(self, value: Array) -> Array:
        return jnp.asarray(value, jnp.int32)

    def widen(self, tile: Tile) -> Tile:
        if quantised_float(array := tile.array) in _SHIFTED:
            return Tile(tile.dims, rounded(from_format(array)))  # or XLA would move its factor onto another
        is_float = jnp.issubdtype(array.dtype, jnp.floating)
        return (
            tile if array.dtype == jnp.bool_ else Tile(tile.dims, array.astype(jnp.float32 if is_float else jnp.int32))
        )

    def elementwise(self, op: str, arrays: Sequence[Array]) -> Array:
        return self.operations[op](*arrays)

    def scan(self, node: Scan, arrays: Sequence[Array], dims: tuple[Index, ...]) -> list[Array]:
        def merge(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
            return [jnp.broadcast_to(each, left[0].shape) for each in self.merge(node.combiner, left, right)]

        place = dims.index(node.along)
        if node.combiner.name in ("add", "mul"):
            return [(lax.cumsum if node.combiner.name == "add" else lax.cumprod)(arrays[0], place, node.is_backward)]
        return list(lax.associative_scan(merge, list(arrays), node.is_backward, place))


def edges_in(values: list[Expr]) -> list[Expr]:
    return [node for node in postorder(values) if is_one_of(node, "edge")]


def without_edges(values: list[Expr]) -> list[Expr]:
    new = replace(values, dict.fromkeys(edges_in(values), Const(True)))
    return [new[value] for value in values]


def _products_before_a_shift(values: list[Expr]) -> set[Expr]:
    """The products that may be about to cancel: in an exponent, or against a mean, a narrower value or a twin.

    Such a product must be rounded just as it was when its maximum was taken. A fused multiply-add would keep its
    extra bits, and with large values exp(x - peak) would then overflow.
    """
    products: set[Expr] = set()
    for node in postorder(values):
        if is_one_of(node, "add", "sub") and node.dtype is DType.F32:
            narrow, wide = sorted(node.args, key=lambda arg: len(arg.free))
            is_mean = node.op == "sub" and isinstance(node.args[1], Apply) and node.args[1].op == "div"
            is_shift = len(narrow.free) < len(wide.free) and not isinstance(narrow, Const)
            if is_mean or is_shift or _are_scaled_alike(*node.args):
                products.update(_products(node.args))
        elif is_one_of(node, "exp", "exp2"):
            products.update(_products(node.args[0].args))
    return products


def _are_scaled_alike(one: Expr, other: Expr) -> bool:
    """As in `a * 3 - b * 3`, which must be 0 where a and b are equal."""
    ours, theirs = (
        {Const(abs(arg.value)) if isinstance(arg, Const) else arg for node in _products([each]) for arg in node.args}
        for each in (one, other)
    )
    return one is not other and not ours.isdisjoint(theirs)


def _products(operands: Iterable[Expr]) -> Iterator[Expr]:
    for node in operands:
        while is_one_of(node, "neg", "round_f32"):
            node = node.args[0]
        if is_one_of(node, "mul", "div"):
            yield node
