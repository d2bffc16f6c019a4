"""Two operators of PyTorch's, which run any function forwards and backwards. Its compiler treats them as opaque.

An operator takes only tensors and plain values, so a function is known by a key. That is random, since PyTorch keeps
compiled graphs from one process to the next.
"""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..backends.xla.torch_arrays import from_jax, to_jax
from ..ir.errors import Error
from ..ir.types import DType
from .arguments.arrays import Array
from .arguments.binding import bind
from .function import Function
from .loading import SavedProgram
from .pullbacks import Pullbacks

_FUNCTIONS = weakref.WeakValueDictionary[str, Function]()


def layer(given: Function) -> Callable[..., Any]:
    key, function = uuid.uuid4().hex, given._without_donations()
    _FUNCTIONS[key], parameters = function, tuple(each.name for each in function._parameters)
    count = _result_count(function)

    def call(*positional: Any, **named: Any) -> Any:
        names = [*parameters[: len(positional)], *named]
        if len(set(names) & set(parameters)) < len(positional) + len(named):
            bind(function._program, positional, named)  # says what is wrong
        tensors = [_tensor(each, name) for each, name in zip((*positional, *named.values()), names, strict=True)]
        wrt = [place for place, each in enumerate(tensors) if each.requires_grad and torch.is_grad_enabled()]
        if wrt and not torch.compiler.is_compiling():
            outputs = _Eager.apply(key, " ".join(names), wrt, *tensors)
        else:
            outputs = _forward(tensors, key, " ".join(names), wrt)[:count]
        return outputs[0] if count == 1 else tuple(outputs)

    call.__name__ = function.__name__
    return call


@torch.library.custom_op("headrace::forward", mutates_args=())
def _forward(tensors: list[torch.Tensor], key: str, names: str, wrt: list[int]) -> list[torch.Tensor]:
    """The results, and then what else is saved for the gradients of the `tensors` at the places `wrt`."""
    known, arrays, _ = _prepared(tensors, key, names)
    outputs = known.pullback.forward(arrays, _places(key, names, wrt)) if wrt else known.executable(arrays)
    device = _device(tensors)
    return [each.to(device) for each in from_jax(outputs)]


@_forward.register_fake
def _forward_types(tensors: list[torch.Tensor], key: str, names: str, wrt: list[int]) -> list[torch.Tensor]:
    pullback = _pullback(tensors, key, names)
    program = pullback.checkpoints(_places(key, names, wrt)).forward if wrt else pullback.program
    return [
        torch.empty(each.shape, dtype=getattr(torch, each.dtype.numpy.name), device=_device(tensors))
        for each in program.outputs
    ]


@torch.library.custom_op("headrace::backward", mutates_args=())
def _backward(
    tensors: list[torch.Tensor],
    saved: list[torch.Tensor],
    cotangents: list[torch.Tensor],
    key: str,
    names: str,
    wrt: list[int],
    of: list[int],
) -> list[torch.Tensor]:
    """From what the forward operator has `saved`, and the cotangents of the results `of`."""
    (known, arrays, others), places = _prepared(tensors, key, names, [*saved, *cotangents]), _places(key, names, wrt)
    given = dict(zip(of, others[len(saved) :], strict=True))
    found = known.pullback.backward(arrays, others[: len(saved)], places, given)
    return _like(found, places, [tensors[each] for each in wrt])


def _like(found: Mapping[int, Array], places: list[int], tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """The gradients at these places, with the types and devices of the tensors that they are for."""
    gradients = dict(zip(found, from_jax(found.values()), strict=True))
    pairs = zip(places, tensors, strict=True)
    return [gradients[place].to(like) if place in gradients else like.new_zeros(like.shape) for place, like in pairs]


@_backward.register_fake
def _backward_types(
    tensors: list[torch.Tensor],
    saved: list[torch.Tensor],
    cotangents: list[torch.Tensor],
    key: str,
    names: str,
    wrt: list[int],
    of: list[int],
) -> list[torch.Tensor]:
    return [tensors[place].new_empty(tensors[place].shape) for place in wrt]


def _save(ctx: Any, inputs: tuple[list[torch.Tensor], str, str, list[int]], output: list[torch.Tensor]) -> None:
    """A result that the backward pass has no use for is not held, and may be changed in place."""
    tensors, ctx.key, ctx.names, ctx.wrt = inputs
    ctx.function = _FUNCTIONS[ctx.key]  # the layer may be gone by the backward pass
    needed = _pullback(tensors, ctx.key, ctx.names).checkpoints(_places(ctx.key, ctx.names, ctx.wrt)).kept
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, *(output[each] for each in needed))


def _gradients(ctx: Any, cotangents: list[torch.Tensor | None]) -> tuple[list[torch.Tensor | None], None, None, Any]:
    count, held = len(ctx.names.split()), list(ctx.saved_tensors)
    results = cotangents[: _result_count(ctx.function)]
    given = {number: each for number, each in enumerate(results) if each is not None}
    gradients = _backward(held[:count], held[count:], [*given.values()], ctx.key, ctx.names, ctx.wrt, [*given])
    return list(map(dict(zip(ctx.wrt, gradients, strict=True)).get, range(count))), None, None, None


_forward.register_autograd(_gradients, setup_context=_save)


class _Eager(torch.autograd.Function):  # type: ignore[misc]
    """Outside PyTorch's compiler, JAX's arrays wait for the backward pass as they are: converting takes the host long.

    They hang on a tensor that is saved, and so go when the others do. Under a hook, or if an argument has
    moved, the operator is used.
    """

    @staticmethod
    def forward(ctx: Any, key: str, names: str, wrt: list[int], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        (known, arrays, _), places = _prepared([*tensors], key, names), _places(key, names, wrt)
        ctx.function, ctx.pullback, ctx.key, ctx.names, ctx.wrt = _FUNCTIONS[key], known.pullback, key, names, wrt
        ctx.places, count, device = places, _result_count(ctx.function), _device([*tensors])
        outputs, hanger = known.pullback.forward(arrays, places), torch.empty(0)
        is_hooked = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        if not is_hooked:
            vars(hanger)["arrays"] = (
                arrays,
                known.pullback.saved(outputs, places),
                [each.data_ptr() for each in tensors],
            )
        results = [each.to(device) for each in from_jax(outputs if is_hooked else outputs[:count])]
        kept = (results[each] for each in known.pullback.checkpoints(places).kept if each < len(results))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, *kept, hanger)
        return tuple(results[:count])

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        (*held, hanger), count = ctx.saved_tensors, len(ctx.names.split())
        given = {number: each for number, each in enumerate(cotangents) if each is not None}
        arrays, saved, addresses = vars(hanger).get("arrays", (None, None, None))
        if addresses != [each.data_ptr() for each in held[:count]] or torch.is_grad_enabled():
            tensors = held[count:] if saved is None else from_jax(saved)
            gradients = _backward(held[:count], tensors, [*given.values()], ctx.key, ctx.names, ctx.wrt, [*given])
        else:
            seeds = to_jax(((each, DType.F32) for each in given.values()), ctx.function._keep_jax)
            found = ctx.pullback.backward(arrays, saved, ctx.places, dict(zip(given, seeds, strict=True)))
            gradients = _like(found, ctx.places, [held[each] for each in ctx.wrt])
        return None, None, None, *map(dict(zip(ctx.wrt, gradients, strict=True)).get, range(count))


def _device(tensors: list[torch.Tensor]) -> torch.device:
    """A scalar may be on the CPU beside tensors that are not."""
    return max((each.device for each in tensors), key=lambda each: each.type != "cpu", default=torch.device("cpu"))


def _result_count(function: Function) -> int:
    loaded = function._program
    return len(loaded.program.outputs if isinstance(loaded, SavedProgram) else loaded.results)


def _places(key: str, names: str, wrt: list[int]) -> list[int]:
    """Among the function's parameters, of some of the tensors that were given."""
    return [[each.name for each in _FUNCTIONS[key]._parameters].index(names.split()[place]) for place in wrt]


def _pullback(tensors: list[torch.Tensor], key: str, names: str) -> Pullbacks:
    """It takes only their shapes, which are all that PyTorch's compiler has."""
    shapes = (tuple(map(int, each.shape)) for each in tensors)
    return _FUNCTIONS[key]._pullback(dict(zip(names.split(), shapes, strict=True)))


def _prepared(
    tensors: list[torch.Tensor], key: str, names: str, others: Sequence[torch.Tensor] = ()
) -> tuple[Any, list[Array], list[Array]]:
    """What to run, its arguments, and some `others` as JAX's arrays."""
    function, dtypes = _FUNCTIONS[key], {each.name: each.dtype for each in _FUNCTIONS[key]._parameters}
    wanted = [*map(dtypes.__getitem__, names.split()), *[DType.F32] * len(others)]
    arrays = to_jax(zip((*tensors, *others), wanted, strict=True), function._keep_jax)
    return *function._prepared((), dict(zip(names.split(), arrays, strict=False))), arrays[len(tensors) :]


def _tensor(value: Any, name: str) -> torch.Tensor:
    if isinstance(value, bool | int | float):
        return torch.as_tensor(value)
    if not isinstance(value, torch.Tensor) or value.is_sparse:
        raise Error(f"'{name}' takes a dense tensor or a number, not {type(value).__name__}")
    if not torch.compiler.is_compiling() and torch.autograd.forward_ad.unpack_dual(value).tangent is not None:
        raise Error(f"'{name}' has a tangent, and there is no forward mode", repair="use reverse mode")
    return value
