"""Two operators of PyTorch's, which run any function forwards and backwards. Its compiler treats them as opaque.

An operator takes only tensors and plain values, so a function is known by a key. That is random, since PyTorch keeps
compiled graphs from one process to the next.
"""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from ..backends.xla.torch_arrays import from_jax, to_jax
from ..ir.errors import Error
from ..ir.types import DType
from .arguments.arrays import Array
from .arguments.binding import bind
from .function import Function

_FUNCTIONS = weakref.WeakValueDictionary[str, Function]()


def layer(given: Function) -> Callable[..., Any]:
    key, function = uuid.uuid4().hex, given._without_donations()
    _FUNCTIONS[key], parameters = function, tuple(each.name for each in function._parameters)

    def call(*positional: Any, **named: Any) -> Any:
        names = [*parameters[: len(positional)], *named]
        if len(set(names) & set(parameters)) < len(positional) + len(named):
            bind(function._program, positional, named)  # says what is wrong
        tensors = [_tensor(each, name) for each, name in zip((*positional, *named.values()), names, strict=True)]
        outputs = _forward(tensors, key, " ".join(names))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    call.__name__ = function.__name__
    return call


@torch.library.custom_op("headrace::forward", mutates_args=())
def _forward(tensors: list[torch.Tensor], key: str, names: str) -> list[torch.Tensor]:
    known, arrays = _prepared(tensors, key, names)
    return [from_jax(each).to(_device(tensors)) for each in known.executable(arrays)]


@_forward.register_fake
def _forward_types(tensors: list[torch.Tensor], key: str, names: str) -> list[torch.Tensor]:
    shapes = (SimpleNamespace(shape=tuple(map(int, each.shape))) for each in tensors)
    program = _FUNCTIONS[key].lower(inputs=dict(zip(names.split(), shapes, strict=True)))._compilation.first
    return [
        torch.empty(each.shape, dtype=getattr(torch, each.dtype.numpy.name), device=_device(tensors))
        for each in program.outputs
    ]


@torch.library.custom_op("headrace::backward", mutates_args=())
def _backward(
    tensors: list[torch.Tensor], cotangents: list[torch.Tensor], key: str, names: str, wrt: list[int], of: list[int]
) -> list[torch.Tensor]:
    """The gradients of the `tensors` at the places `wrt`, from the cotangents of the results `of`."""
    function, given = _FUNCTIONS[key], names.split()
    known, arrays = _prepared(tensors, key, names)
    places = [[each.name for each in function._parameters].index(given[place]) for place in wrt]
    gradients = known.pullback(
        arrays, places, dict(zip(of, (to_jax(each, DType.F32) for each in cotangents), strict=True))
    )
    return [
        from_jax(gradients[place]).to(like) if place in gradients else like.new_zeros(like.shape)
        for place, like in zip(places, map(tensors.__getitem__, wrt), strict=True)
    ]


@_backward.register_fake
def _backward_types(
    tensors: list[torch.Tensor], cotangents: list[torch.Tensor], key: str, names: str, wrt: list[int], of: list[int]
) -> list[torch.Tensor]:
    return [tensors[place].new_empty(tensors[place].shape) for place in wrt]


def _save(ctx: Any, inputs: tuple[list[torch.Tensor], str, str], output: list[torch.Tensor]) -> None:
    tensors, ctx.key, ctx.names = inputs
    ctx.function = _FUNCTIONS[ctx.key]  # the layer may be gone by the backward pass
    ctx.wrt = [place for place, each in enumerate(tensors) if each.requires_grad]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors)


def _gradients(ctx: Any, cotangents: list[torch.Tensor | None]) -> tuple[list[torch.Tensor | None], None, None]:
    given = {number: each for number, each in enumerate(cotangents) if each is not None}
    tensors = list(ctx.saved_tensors)
    gradients = dict(
        zip(ctx.wrt, _backward(tensors, [*given.values()], ctx.key, ctx.names, ctx.wrt, [*given]), strict=True)
    )
    return [gradients.get(place) for place in range(len(tensors))], None, None


_forward.register_autograd(_gradients, setup_context=_save)


def _device(tensors: list[torch.Tensor]) -> torch.device:
    """A scalar may be on the CPU beside tensors that are not."""
    return max((each.device for each in tensors), key=lambda each: each.type != "cpu", default=torch.device("cpu"))


def _prepared(tensors: list[torch.Tensor], key: str, names: str) -> tuple[Any, list[Array]]:
    function, dtypes = _FUNCTIONS[key], {each.name: each.dtype for each in _FUNCTIONS[key]._parameters}
    pairs = zip(names.split(), tensors, strict=True)
    return function._prepared((), {name: to_jax(tensor, dtypes[name]) for name, tensor in pairs})


def _tensor(value: Any, name: str) -> torch.Tensor:
    if isinstance(value, bool | int | float):
        return torch.as_tensor(value)
    if not isinstance(value, torch.Tensor) or value.is_sparse:
        raise Error(f"'{name}' takes a dense tensor or a number, not {type(value).__name__}")
    if not torch.compiler.is_compiling() and torch.autograd.forward_ad.unpack_dual(value).tangent is not None:
        raise Error(f"'{name}' has a tangent, and there is no forward mode", repair="use reverse mode")
    return value
