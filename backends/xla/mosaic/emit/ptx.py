"""Applies some lines of PTX, or a function of CUDA's libdevice, to every element of f32 tiles that have one shape."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, vector
from jaxlib.mlir.dialects import llvm

from ....evaluator import Array

_IN_A_GROUP = 8  # of a thread's elements. They share a branch around a rare case, and so hide each other's latency.

Names = tuple[str, ...]  # of the registers of one element: its results, and then its operands
_Emit = Callable[[Any, list[list[Any]]], list[Any]]  # from the module and a group's operands, its results in turn


def assembled(
    lines: Callable[[list[Names]], Iterable[str]], layout: Any, arrays: Sequence[Array], results: int = 1
) -> list[Array]:
    """The `lines` are for a group of elements. The compiler drops those of a result that nobody reads."""

    def emit(_: Any, group: list[list[Any]]) -> list[Any]:
        count, operands = results * len(group), [each for element in group for each in element]
        written, read = ((f"${number}" for number in itertools.count(first)) for first in (0, count))
        names = [(*itertools.islice(written, results), *itertools.islice(read, len(arrays))) for _ in group]
        text, registers = "\n".join(["{", *lines(names), "}"]), ",".join(["=f"] * count + ["f"] * len(operands))
        if count == 1:
            return [llvm.inline_asm(ir.F32Type.get(), operands, text, registers)]
        found = llvm.inline_asm(
            ir.Type.parse(f"!llvm.struct<({', '.join(['f32'] * count)})>"), operands, text, registers
        )
        return [llvm.extractvalue(ir.F32Type.get(), found, [place]) for place in range(count)]

    return _in_groups(emit, layout, arrays, results)


def for_each(template: str, layout: Any, *arrays: Array) -> Array:
    """In the template, `{0}` is an element's result, and its operands follow."""
    return assembled(lambda group: (template.format(*names) for names in group), layout, arrays)[0]


def called(name: str, layout: Any, *arrays: Array) -> Array:
    def emit(module: Any, group: list[list[Any]]) -> list[Any]:
        kind = ir.F32Type.get()
        if name not in ir.SymbolTable(module.operation):
            with ir.InsertionPoint.at_block_begin(module.body):
                func.FuncOp(name, ([kind] * len(arrays), [kind]), visibility="private")
        return [func.call([kind], name, operands) for operands in group]

    return _in_groups(emit, layout, arrays, results=1)[0]


def executed(text: str, operands: Sequence[Any], constraints: str) -> None:
    """Lines that have no result, and that no access to memory may be moved across."""
    constraints = ",".join(filter(None, [constraints, "~{memory}"]))
    llvm.inline_asm(ir.Type.parse("!llvm.void"), list(operands), f"{{\n{text}\n}}", constraints, has_side_effects=True)


def lanes(register: Any) -> list[Any]:
    if not isinstance(register.type, ir.VectorType):
        return [register]
    (count,) = register.type.shape
    return [vector.extract(register, dynamic_position=[], static_position=[lane]) for lane in range(count)]


def single(value: float) -> str:
    return "0f" + struct.pack(">f", value).hex()


def double(value: float) -> str:
    return "0d" + struct.pack(">d", value).hex()


def _in_groups(emit: _Emit, layout: Any, arrays: Sequence[Array], results: int) -> list[Array]:
    result = plgpu.ShapeDtypeStruct(arrays[0].shape, jnp.float32, layout=layout)

    @plgpu.inline_mgpu(arg_types=(layout,) * len(arrays), return_type=[result] * results)  # type: ignore[untyped-decorator]
    def emit_all(launch: Any, *tiles: Any) -> list[Any]:
        elements = list(map(list, zip(*map(_elements, tiles), strict=True)))
        groups = (elements[first : first + _IN_A_GROUP] for first in range(0, len(elements), _IN_A_GROUP))
        found = [each for group in groups for each in emit(launch.module, group)]
        return [_like(tiles[0], iter(found[which::results])) for which in range(results)]

    return list(emit_all(*arrays))


def _elements(tile: Any) -> Iterator[Any]:
    for register in tile.registers.flat:
        yield from lanes(register)


def _like(tile: Any, elements: Iterator[Any]) -> Any:
    def register(kind: Any) -> Any:
        is_vector = isinstance(kind, ir.VectorType)
        return vector.from_elements(kind, [*itertools.islice(elements, *kind.shape)]) if is_vector else next(elements)

    registers = np.fromiter((register(each.type) for each in tile.registers.flat), object)
    return mosaic.FragmentedArray(
        _registers=registers.reshape(tile.registers.shape), _layout=tile.layout, _is_signed=None
    )
