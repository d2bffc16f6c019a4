"""What `gpu_narrow.py` computes: for each row, the program, its inputs, its peer and a plain formula in f32.

Each function takes whether to be small, and options for `hr.jit`.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import headrace as hr
import jax
import jax.numpy as jnp
import numpy as np
from gpu_peers import Contender, copy
from gpu_structured_cases import Case, how_far_back, one_head, operands, sequences
from gpu_workloads import LayerNorm, Softmax, Workload, normal
from jax import Array

GROUP = 128  # the elements that share a scale, in int4 and along each side of a block of fp8
MX_BLOCK = 32  # and in MXFP4
_SOME_ROWS = np.s_[::61]
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # by the three bits below the sign

Options = dict[str, Any]


def _case(ours: Any, inputs: tuple[Array, ...], **fields: Any) -> Case:
    return Case(ours, lambda: ours.lower(*inputs), inputs, **fields)


def _f32(array: Array) -> Array:
    return array.astype(jnp.float32)


def _bits(seed: int, shape: tuple[int, ...], dtype: Any) -> Array:
    """Every bit pattern is as likely as any other."""
    count = math.prod(shape) * np.dtype(dtype).itemsize
    return jnp.asarray(np.frombuffer(np.random.default_rng(seed).bytes(count), dtype).reshape(shape))


def _scales(seed: int, *shape: int, dtype: Any = np.float32) -> Array:
    return jnp.asarray(np.random.default_rng(seed).uniform(0.01, 0.03, shape).astype(dtype))


def _nibbles(packed: Array) -> Array:
    """Those of each row, lowest bits first."""
    shifts = jnp.arange(0, 8 * packed.dtype.itemsize, 4)
    return (packed.astype(jnp.int32)[..., None] >> shifts & 15).reshape(len(packed), -1)


def _last_head(causal: bool, *qkv: Array) -> Array:
    q, k, v = (_f32(each[-1, -1]) for each in qkv)
    return one_head(q, k, v, how_far_back(len(q)) >= 0 if causal else True)


def _attention_program(causal: bool) -> Any:
    return hr.load("attention", entry="causal" if causal else "full")


def attention(small: bool, options: Options, causal: bool) -> Case:
    ours = hr.jit(_attention_program(causal), **options)
    peer, formula = "flash_causal" if causal else "flash", functools.partial(_last_head, causal)
    return _case(ours, operands(*sequences(small)), peer=peer, part=(-1, -1), formula=formula)


def attention_backward(small: bool, options: Options, causal: bool) -> Case:
    """Both passes. The kernels that `lower` lists are those of the program of its gradients."""
    forward = attention(small, options, causal)
    inputs = (*forward.inputs, normal(3, sequences(small)))

    def both(*arrays: Array) -> Any:
        result, pull_back = jax.vjp(forward.run, *arrays[:3])
        return result, *pull_back(arrays[3])

    def formula(*arrays: Array) -> Any:
        result, pull_back = jax.vjp(forward.formula, *(_f32(each[-1:, -1:]) for each in arrays[:3]))
        return result, *pull_back(_f32(arrays[3][-1, -1]))

    def lower() -> Any:
        return hr.jit(hr.grad(_attention_program(causal)), **options).lower(*inputs)

    return Case(jax.jit(both), lower, inputs, f"{forward.peer}_backward", forward.part, formula)


def _beside_a_copy(workload: Workload, options: Options) -> Case:
    def formula(*inputs: Array) -> Any:
        return workload.formula(*(_f32(each[_SOME_ROWS] if each.ndim == 2 else each) for each in inputs))

    case = _case(workload.ours(**options), workload.inputs(), peer=copy(workload), part=_SOME_ROWS, formula=formula)
    return dataclasses.replace(case, tolerance=workload.tolerance)


def softmax(small: bool, options: Options) -> Case:
    return _beside_a_copy(Softmax(128, 256, "bf16") if small else Softmax(16384, 8192, "bf16"), options)


def layer_norm(small: bool, options: Options) -> Case:
    return _beside_a_copy(LayerNorm(128, 256) if small else LayerNorm(16384, 4096), options)


def product(small: bool, options: Options, entry: str) -> Case:
    """An entry of `fp8_matmul`. A scale is repeated over the elements that share it."""

    def scaled(operand: Array, scale: Array) -> Array:
        scale = scale.reshape(len(scale), -1)
        by_row = scale.repeat(len(operand) // len(scale), 0)
        return _f32(operand) * by_row.repeat(operand.shape[1] // scale.shape[1], 1)

    def formula(x: Array, w: Array, *scales: Array) -> Array:
        x, w = (scaled(x, scales[0]), scaled(w, scales[1])) if scales else (_f32(x), _f32(w))
        return x[_SOME_ROWS] @ w.T

    token, model, out = (256, 512, 384) if small else (8192, 4096, 8192)
    shapes, blocks = ((token, model), (out, model)), model // GROUP
    if entry == "int8":
        inputs = tuple(_bits(seed, shape, np.int8) for seed, shape in enumerate(shapes))
    else:
        inputs = tuple(normal(seed, shape, jnp.float8_e4m3fn) for seed, shape in enumerate(shapes))
    if entry == "scaled":
        inputs += _scales(2, token), _scales(3, out)
    if entry == "block_scaled":
        inputs += _scales(2, token, blocks), _scales(3, out // GROUP, blocks)
    ours = hr.jit(hr.load("fp8_matmul", entry=entry), sizes={"token": token, "model": model, "out": out}, **options)
    return _case(ours, inputs, peer=entry, part=_SOME_ROWS, formula=formula, tolerance=1e-2)


def fp8_attention(small: bool, options: Options) -> Case:
    """The peer is given the same values, widened."""
    inputs = tuple(normal(seed, sequences(small), jnp.float8_e4m3fn) for seed in range(3))
    peer = Contender("ours", hr.jit(_attention_program(False)), lambda *qkv: [one.astype(jnp.bfloat16) for one in qkv])
    ours, formula = hr.jit(hr.load("fp8_attention"), **options), functools.partial(_last_head, False)
    return _case(ours, inputs, peer=peer, part=(-1, -1), formula=formula)


def int4(small: bool, options: Options, token: int) -> Case:
    def formula(x: Array, w: Array, scale: Array) -> Array:
        return _f32(x) @ ((_nibbles(w) - 8) * _f32(scale).repeat(GROUP, 1)).T

    model, out = (512, 256) if small else (4096, 14336)
    weights = _bits(1, (out, model // 8), np.int32), _scales(2, out, model // GROUP, dtype=jnp.bfloat16)
    ours = hr.jit(hr.load("int4_matmul"), sizes={"token": token, "model": model, "out": out}, **options)
    return _case(ours, (normal(0, (token, model)), *weights), peer="int4", part=..., formula=formula, tolerance=1e-2)


def mxfp4(small: bool, options: Options) -> Case:
    """The peer has XLA decode the types, and the formula looks their values up."""

    def in_xla(x: Array, w: Array, scale: Array) -> Array:
        values = jax.lax.bitcast_convert_type(w, jnp.float4_e2m1fn).astype(x.dtype).reshape(*scale.shape, MX_BLOCK)
        return x @ (values * scale.astype(x.dtype)[..., None]).reshape(len(w), -1).T

    def formula(x: Array, w: Array, scale: Array) -> Array:
        values = jnp.array([*_E2M1, *(-each for each in _E2M1)], jnp.float32)[_nibbles(w)]
        return _f32(x) @ (values * _f32(scale).repeat(MX_BLOCK, 1)).T

    token, model, out = (16, 320, 256) if small else (16, 2880, 5760)
    exponents = np.random.default_rng(2).integers(118, 123, (out, model // MX_BLOCK), np.uint8)
    weights = _bits(1, (out, model // 2), np.uint8), jnp.asarray(exponents.view(jnp.float8_e8m0fnu))
    ours = hr.jit(hr.load("mxfp4_matmul"), sizes={"token": token, "model": model, "out": out}, **options)
    peer = Contender("jax.jit", jax.jit(in_xla))
    return _case(ours, (normal(0, (token, model)), *weights), peer=peer, part=..., formula=formula, tolerance=1e-2)
