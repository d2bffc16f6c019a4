"""Arithmetic that Pallas lacks, or does inexactly, as PTX or calls of CUDA's libdevice.

Mosaic's interpreter cannot follow either, and gets plain forms. The operands all have the shape of the result.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, vector
from jaxlib.mlir.dialects import llvm

from ....evaluator import Array
from ...common.scalars import rounded
from .elements import is_interpreted, lanes
from .scalars import float_divmod
from .trigonometry import sine_and_cosine

# Markstein's correction of x * (1 / y) by its remainder. It would spoil an infinity, or the sign of a zero.
_CORRECTED_PRODUCT = """{
.reg .f32 result, left, size;
.reg .pred is_off;
mul.rn.f32 result, $1, $3;
neg.f32 left, result;
fma.rn.f32 left, left, $2, $1;
abs.f32 size, left;
setp.lt.f32 is_off, size, 0f7F800000;
setp.ne.and.f32 is_off, left, 0f00000000, is_off;
@is_off fma.rn.f32 result, left, $3, result;
mov.f32 $0, result;
}"""


def quotient(layout: Any, x: Array, y: Array, reciprocal: Array | None = None) -> Array:
    """Correctly rounded, where Mosaic's own is within two units. With the `reciprocal` of y, it takes half the work."""
    if is_interpreted():
        return x / jnp.where(x == x, y, x)  # XLA would multiply by the reciprocal of a plain constant
    if reciprocal is None:
        return _for_each_element(functools.partial(_ptx, "div.rn.f32 $0, $1, $2;"), layout, x, y)
    return _for_each_element(functools.partial(_ptx, _CORRECTED_PRODUCT), layout, x, y, reciprocal)


def product(layout: Any, x: Array, y: Array) -> Array:
    """Rounded, where Mosaic's own may be fused with an addition."""
    if is_interpreted():
        return rounded(x * y)
    return _for_each_element(functools.partial(_ptx, "mul.rn.f32 $0, $1, $2;"), layout, x, y)


def remainder(layout: Any, x: Array, y: Array) -> Array:
    return (
        lax.rem(x, y) if is_interpreted() else _for_each_element(functools.partial(_call, "__nv_fmodf"), layout, x, y)
    )


def power(layout: Any, x: Array, y: Array) -> Array:
    return lax.pow(x, y) if is_interpreted() else _for_each_element(functools.partial(_call, "__nv_powf"), layout, x, y)


# Of floats. Each takes a layout and the operands.
WRITTEN_OUT: dict[str, Callable[..., Array]] = {
    "div": quotient,
    "pow": power,
    "floordiv": lambda layout, x, y: float_divmod(x, y, remainder(layout, x, y))[0],
    "mod": lambda layout, x, y: float_divmod(x, y, remainder(layout, x, y))[1],
    "sin": lambda layout, x: sine_and_cosine(layout, x)[0],
    "cos": lambda layout, x: sine_and_cosine(layout, x)[1],
}


def _ptx(text: str, _: Any, operands: list[Any]) -> Any:
    return llvm.inline_asm(ir.F32Type.get(), operands, text, "=f" + ",f" * len(operands))


def _call(name: str, module: Any, operands: list[Any]) -> Any:
    single = ir.F32Type.get()
    if name not in ir.SymbolTable(module.operation):
        with ir.InsertionPoint.at_block_begin(module.body):
            func.FuncOp(name, ([single] * len(operands), [single]), visibility="private")
    return func.call([single], name, operands)


def _for_each_element(emit: Callable[[Any, list[Any]], Any], layout: Any, *arrays: Array) -> Array:
    result = plgpu.ShapeDtypeStruct(arrays[0].shape, jnp.float32, layout=layout)

    @plgpu.inline_mgpu(arg_types=(layout,) * len(arrays), return_type=result)  # type: ignore[untyped-decorator]
    def emit_all(launch: Any, *tiles: Any) -> Any:
        def for_register(*operands: Any) -> Any:
            if isinstance(operands[0].type, ir.VectorType):
                return vector.from_elements(operands[0].type, list(map(for_register, *map(lanes, operands))))
            return emit(launch.module, list(operands))

        registers = np.frompyfunc(for_register, len(tiles), 1)(*(tile.registers for tile in tiles))
        return mosaic.FragmentedArray(
            _registers=np.asarray(registers, object), _layout=tiles[0].layout, _is_signed=None
        )

    return emit_all(*arrays)
