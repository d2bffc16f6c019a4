"""Lays tiles out in shared memory, and finds which of them the copy engine can move."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu

from ....ir.expr import Dot
from .memory import array_dtype
from .plan import Plan
from .transfers import Transfer, Unsupported

_BLOCK_ROWS = 8
_SWIZZLES_BYTES = (128, 64, 32)
_LONGEST_SIDE = 256  # of a tile for the copy engine


@dataclass(frozen=True)
class SharedForm:
    """A tile is kept in `parts`, one for each warpgroup that has rows of its own, and a part in swizzled blocks."""

    transfer: Transfer
    parts: int
    part_shape: tuple[int, ...]
    swizzle_bytes: int
    is_bulk: bool  # whether the copy engine can move it

    @property
    def block(self) -> tuple[int, int]:
        return _BLOCK_ROWS, self.swizzle_bytes // self.transfer.tensor.dtype.size_bytes

    @property
    def allocation(self) -> Any:
        shape = (self.transfer.slots * self.parts, *self.part_shape)
        transforms = (plgpu.TilingTransform(self.block), plgpu.SwizzleTransform(self.swizzle_bytes))
        return plgpu.SMEM(shape, array_dtype(self.transfer.tensor.dtype), transforms=transforms)


def load_forms(plan: Plan) -> list[SharedForm]:
    forms = {}
    for load in plan.loads.values():
        if load.is_shared:
            if (form := _form(plan, load)) is None:
                raise Unsupported(
                    f"the rows of a tile of '{load.tensor.name}' are not contiguous multiples of 32 bytes"
                )
            forms[load.ref] = form

    # The two operands of a product must be swizzled alike.
    products = (node for node in plan.in_registers if isinstance(node, Dot))
    paired = {arg for dot in products if all(arg in forms for arg in dot.args) for arg in dot.args}
    narrowest = min((form.swizzle_bytes for ref, form in forms.items() if ref in paired), default=0)
    return [
        dataclasses.replace(form, swizzle_bytes=narrowest) if ref in paired else form for ref, form in forms.items()
    ]


def store_forms(plan: Plan) -> list[SharedForm]:
    """A result that the copy engine cannot move goes straight from the registers."""
    forms = (_form(plan, store) for store in plan.stores.values() if store.is_shared)
    return [form for form in forms if form and form.is_bulk]


def _form(plan: Plan, transfer: Transfer) -> SharedForm | None:
    parts = plan.workers if plan.rows in transfer.dims else 1
    shape = tuple(plan.extents[index] // (parts if index is plan.rows else 1) for index in transfer.dims)
    element_bytes = transfer.tensor.dtype.size_bytes
    if not transfer.is_contiguous or shape[0] % _BLOCK_ROWS:
        return None
    # The tensor cores step through a product's depth by the swizzle's width, whichever side of the tile that is.
    side = math.gcd(*shape) if transfer.ref in plan.loads and shape[0] % 16 == 0 else shape[1]
    fitting = [swizzle for swizzle in _SWIZZLES_BYTES if side * element_bytes % swizzle == 0]
    if not fitting:
        return None

    # The copy engine sees the array in the same blocks, so they must divide it, and every tile must start on one.
    axes = dict(zip(transfer.positions, transfer.tensor.axes, strict=True))
    rows, columns = (math.gcd(axes[index].size, index.axis.size) for index in transfer.dims)
    dividing = [swizzle for swizzle in fitting if columns * element_bytes % swizzle == 0]
    is_bulk = bool(dividing) and rows % _BLOCK_ROWS == 0 and max(shape) <= _LONGEST_SIDE
    return SharedForm(transfer, parts, shape, (dividing if is_bulk else fitting)[0], is_bulk)
