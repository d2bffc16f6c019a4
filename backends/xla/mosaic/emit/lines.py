"""One row of an array, in MLIR: a thread's loads and stores at offsets of its own."""

from __future__ import annotations

import math
from typing import Any

from jax.experimental.mosaic import gpu as mosaic
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, memref, vector

from .ptx import lanes


def line_of(array: Any, row: Any, length: int) -> Line:
    """XLA keeps a bool in a byte, and two elements of 4 bits, the first in its lower half."""
    kind, count, row = array.type.element_type, math.prod(array.type.shape), _index(row.registers.item())
    bits = 8 if kind == ir.IntegerType.get_signless(1) else mosaic.utils.bitwidth(kind)
    if kind == ir.IntegerType.get_signless(1) or bits < 8 or isinstance(kind, ir.Float8E8M0FNUType):
        as_bytes = ir.MemRefType.get((count * bits // 8,), ir.IntegerType.get_signless(8))
        array = mosaic.utils.ptr_as_memref(mosaic.utils.memref_ptr(array), as_bytes)
    if bits < 8:
        return _Halves(array, arith.muli(row, mosaic.c(length, row.type)))
    return Line(mosaic.memref_slice(mosaic.memref_reshape(array, (count // length, length)), row))


class Line:
    per_element = 1  # of the memory's, how many offsets it has

    def __init__(self, memory: Any) -> None:
        self._memory = memory
        self.element_type = memory.type.element_type

    def element(self, offset: Any) -> Any:
        return memref.load(self._memory, [self._place(offset)])

    def run(self, offset: Any, kind: Any) -> Any:
        return vector.load(kind, self._memory, [self._place(offset)], alignment=_bytes(kind))

    def nibbles(self, offset: Any) -> list[Any]:
        """For 4 bits to a column: a thread's pair from each word of the 16 bytes that its first pair lies in."""
        bits, word = self.element_type.width, offset.type
        count = 32 // bits * self.per_element  # in a word
        start, place = (arith.andi(offset, mosaic.c(mask, word)) for mask in (-4 * count, count - 1))
        block = Line.run(self, start, ir.VectorType.get((128 // bits,), self.element_type))
        words, lowest = (
            lanes(vector.bitcast(ir.VectorType.get((4,), word), block)),
            arith.muli(place, mosaic.c(32 // count, word)),
        )
        elements = (
            words if bits == 32 else [arith.trunci(self.element_type, arith.shrui(each, lowest)) for each in words]
        )
        return [vector.from_elements(ir.VectorType.get((2,), self.element_type), self._pair(each)) for each in elements]

    def store(self, value: Any, offset: Any) -> None:
        """Of an element or a run."""
        if isinstance(value.type, ir.VectorType):
            vector.store(value, self._memory, [self._place(offset)], alignment=_bytes(value.type))
        else:
            memref.store(value, self._memory, [self._place(offset)])

    def pointer(self, offset: Any) -> Any:
        return mosaic.utils.memref_ptr(mosaic.memref_slice(self._memory, mosaic.ds(self._place(offset), 1)))

    def _place(self, offset: Any) -> Any:
        return _index(offset)

    def _pair(self, element: Any) -> list[Any]:
        return [element, element]


class _Halves(Line):
    """In a register each has the lower half of a byte. A run has an even length and starts at an even place."""

    per_element = 2

    def __init__(self, memory: Any, start: Any) -> None:
        super().__init__(memory)
        self._start = start

    def element(self, offset: Any) -> Any:
        place = arith.index_cast(self.element_type, arith.addi(self._start, _index(offset)))
        is_upper = arith.andi(place, self._constant(1))
        return arith.shrui(super().element(offset), arith.muli(is_upper, self._constant(4)))

    def run(self, offset: Any, kind: Any) -> Any:
        pairs = lanes(super().run(offset, ir.VectorType.get((kind.shape[0] // 2,), self.element_type)))
        return vector.from_elements(kind, [half for each in pairs for half in self._pair(each)])

    def store(self, value: Any, offset: Any) -> None:
        halves = lanes(value)
        uppers = (arith.shli(each, self._constant(4)) for each in halves[1::2])
        pairs = [*map(arith.ori, halves[::2], uppers)]
        super().store(vector.from_elements(ir.VectorType.get((len(pairs),), self.element_type), pairs), offset)

    def _place(self, offset: Any) -> Any:
        return arith.shrui(arith.addi(self._start, _index(offset)), mosaic.c(1, self._start.type))

    def _pair(self, element: Any) -> list[Any]:
        return [element, arith.shrui(element, self._constant(4))]

    def _constant(self, value: int) -> Any:
        return mosaic.c(value, self.element_type)


def _bytes(kind: Any) -> int:
    """Of a run, which is aligned to them. Unless the compiler is told so, it moves the elements one by one."""
    return int(mosaic.utils.bitwidth(kind)) // 8


def _index(offset: Any) -> Any:
    return arith.index_cast(ir.IndexType.get(), offset)
