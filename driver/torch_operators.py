"""Two operators of PyTorch's, which run any function forwards and backwards. Its compiler treats them as opaque.

An operator takes only tensors and plain values, so a function is known by a key. That is random, since PyTorch keeps
compiled graphs from one process to the next.
"""

from __future__ import annotations

import functools
import uuid
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from ..backends.xla.torch_arrays import TORCH_HOLDS, from_jax, to_jax
from ..ir.errors import Error
from ..ir.types import DType
from .arguments.arrays import VIEW_AS_BYTES, Array, opaque_torch_types
from .arguments.binding import bind
from .function import Function
from .loading import SavedProgram
from .pullbacks import Pullbacks

_FUNCTIONS = weakref.WeakValueDictionary[str, Function]()
_Type = tuple[torch.Size, torch.dtype, torch.device]
_PLAIN = {torch.Tensor, torch.nn.Parameter}
_OPAQUE = opaque_torch_types()


def layer(given: Function) -> Callable[..., Any]:
    key, function = uuid.uuid4().hex, given._without_donations()
    _FUNCTIONS[key], parameters = function, tuple(each.name for each in function._parameters)
    count = _result_count(function)

    def call(*positional: Any, **named: Any) -> Any:
        names = parameters[: len(positional)] + tuple(named)
        if len(positional) > len(parameters) or (named and len(set(names) & set(parameters)) < len(names)):
            bind(function._program, positional, named)  # says what is wrong
        is_real = not torch.compiler.is_compiling()
        tensors = [
            _tensor(each, name, is_real) for each, name in zip((*positional, *named.values()), names, strict=True)
        ]
        wrt = [place for place, each in enumerate(tensors) if each.requires_grad] if torch.is_grad_enabled() else []
        if wrt and is_real and _PLAIN.issuperset(map(type, tensors)):
            outputs = _Eager.apply(key, " ".join(names), wrt, *tensors)
        else:
            outputs = _forward(tensors, key, " ".join(names), wrt)[:count]
        return outputs[0] if count == 1 else tuple(outputs)

    call.__name__ = function.__name__
    return call


def in_graphs(function: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch's compiler could not follow JAX's tracing, and is told to run it on fake tensors instead."""

    def call(*positional: Any, **named: Any) -> Any:
        return function(*positional, **named)

    return torch.compiler.allow_in_graph(call)  # type: ignore[no-any-return]


@torch.library.custom_op("headrace::forward", mutates_args=())
def _forward(tensors: list[torch.Tensor], key: str, names: str, wrt: list[int]) -> list[torch.Tensor]:
    """The results, and then what else is saved for the gradients of the `tensors` at the places `wrt`."""
    known, arrays, _ = _prepared(tensors, key, names)
    outputs = known.pullback.forward(arrays, _places(key, names, wrt)) if wrt else known.executable(arrays)
    return _beside(tensors, outputs)


@_forward.register_fake
def _forward_types(tensors: list[torch.Tensor], key: str, names: str, wrt: list[int]) -> list[torch.Tensor]:
    pullback = _pullback(tensors, key, names)
    program = pullback.checkpoints(_places(key, names, wrt)).forward if wrt else pullback.program
    kinds = (TORCH_HOLDS.get(each.dtype.numpy, each.dtype.numpy) for each in program.outputs)
    return [
        torch.empty(each.shape, dtype=getattr(torch, kind.name), device=_device(tensors))
        for each, kind in zip(program.outputs, kinds, strict=True)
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
    chosen = known.pullback.checkpoints(places)
    kinds = (chosen.forward.outputs[each].dtype.numpy for each in chosen.kept)
    kept = [each.astype(kind) if kind in TORCH_HOLDS else each for each, kind in zip(others, kinds, strict=False)]
    found = known.pullback.backward(arrays, kept, places, given)
    return _like(found, places, [_type_of(tensors[each]) for each in wrt])


def _like(found: Mapping[int, Array], places: list[int], types: Sequence[_Type]) -> list[torch.Tensor]:
    """The gradients at these places, with the types and devices of the tensors that they are for."""
    gradients = dict(zip(found, from_jax(found.values()), strict=True))
    return [
        gradients[place].to(device, dtype) if place in gradients else _zeros(shape, dtype, device)
        for place, (shape, dtype, device) in zip(places, types, strict=True)
    ]


def _beside(tensors: Sequence[torch.Tensor], results: Iterable[Array]) -> list[torch.Tensor]:
    device = _device(tensors)
    return [each.to(device) for each in from_jax(results)]


def _type_of(tensor: torch.Tensor) -> _Type:
    return tensor.shape, tensor.dtype, tensor.device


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


def _no_second_gradient(ctx: Any, *cotangents: Any) -> NoReturn:
    raise Error("a gradient cannot be differentiated again from PyTorch", repair="use to_torch on hr.grad(program)")


_forward.register_autograd(_gradients, setup_context=_save)
_backward.register_autograd(_no_second_gradient)


class _Eager(torch.autograd.Function):  # type: ignore[misc]
    """Outside PyTorch's compiler, JAX's arrays wait for the backward pass as they are: converting takes the host long.

    They hang on an empty tensor that is saved, and so are freed when autograd frees the others. Under a hook that packs
    what is saved, or if an argument has moved since, the backward operator is given tensors instead.
    """

    @staticmethod
    def forward(ctx: Any, key: str, names: str, wrt: list[int], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        (known, arrays, _), places = _prepared(tensors, key, names), _order(key, names).places
        ctx.places = [places[each] for each in wrt]
        outputs = known.pullback.forward(arrays, ctx.places)  # the device works while the host does the rest
        ctx.function, ctx.pullback, ctx.key, ctx.names, ctx.wrt = _FUNCTIONS[key], known.pullback, key, names, wrt
        checkpoints, count = known.pullback.checkpoints(ctx.places), len(known.pullback.program.outputs)
        held = [each if place in checkpoints.inputs_read else None for each, place in zip(tensors, places, strict=True)]
        ctx.types = list(map(_type_of, tensors))
        hanger, is_hooked = torch.Tensor(), torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        if not is_hooked:
            vars(hanger)["arrays"] = arrays, [outputs[each] for each in checkpoints.kept], _addresses(held)
        results = _beside(tensors, outputs if is_hooked else outputs[:count])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*held, *(results[each] for each in checkpoints.kept if each < len(results)), hanger)
        return tuple(results[:count])

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        (*held, hanger), count = ctx.saved_tensors, len(ctx.types)
        given = {number: each for number, each in enumerate(cotangents) if each is not None}
        arrays, saved, addresses = vars(hanger).get("arrays", (None, None, None))
        if addresses == _addresses(held[:count]) and not torch.is_grad_enabled():
            seeds = to_jax(((each, DType.F32) for each in given.values()), ctx.function._stays_on_device)
            found = ctx.pullback.backward(arrays, saved, ctx.places, dict(zip(given, seeds, strict=True)))
            gradients = _like(found, ctx.places, [ctx.types[each] for each in ctx.wrt])
        else:
            tensors = [_zeros(*like) if each is None else each for each, like in zip(held, ctx.types, strict=False)]
            kept = held[count:] if saved is None else from_jax(saved)
            gradients = _backward(tensors, kept, [*given.values()], ctx.key, ctx.names, ctx.wrt, [*given])
        return None, None, None, *map(dict(zip(ctx.wrt, gradients, strict=True)).get, range(count))


def _addresses(tensors: Sequence[torch.Tensor | None]) -> list[int]:
    return [each.data_ptr() for each in tensors if each is not None]


def _zeros(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.zeros(shape, dtype=dtype, device=device)


def _device(tensors: Sequence[torch.Tensor]) -> torch.device:
    """A scalar may be on the CPU beside tensors that are not."""
    return next((each.device for each in tensors if not each.is_cpu), torch.device("cpu"))


def _result_count(function: Function) -> int:
    loaded = function._program
    return len(loaded.program.outputs if isinstance(loaded, SavedProgram) else loaded.results)


class _Order(NamedTuple):
    """How the tensors of a call line up with the function's parameters."""

    places: tuple[int, ...]
    dtypes: tuple[DType, ...]
    is_positional: bool


@functools.lru_cache(maxsize=1024)
def _order(key: str, names: str) -> _Order:
    parameters = _FUNCTIONS[key]._parameters
    places = tuple(map([each.name for each in parameters].index, names.split()))
    return _Order(places, tuple(parameters[each].dtype for each in places), places == tuple(range(len(places))))


def _places(key: str, names: str, wrt: Iterable[int]) -> list[int]:
    """Among the function's parameters, of some of the tensors that were given."""
    return list(map(_order(key, names).places.__getitem__, wrt))


def _pullback(tensors: list[torch.Tensor], key: str, names: str) -> Pullbacks:
    """It takes only their shapes, which are all that PyTorch's compiler has."""
    shapes = (tuple(map(int, each.shape)) for each in tensors)
    return _FUNCTIONS[key]._pullback(dict(zip(names.split(), shapes, strict=True)))


def _prepared(
    tensors: Sequence[torch.Tensor], key: str, names: str, others: Sequence[torch.Tensor] = ()
) -> tuple[Any, Sequence[Array], list[Array]]:
    """What to run, its arguments, and some `others` as JAX's arrays."""
    function, order = _FUNCTIONS[key], _order(key, names)
    wanted = order.dtypes + (DType.F32,) * len(others)
    arrays = to_jax(zip((*tensors, *others), wanted, strict=True), function._stays_on_device)
    given, rest = arrays[: len(tensors)], arrays[len(tensors) :]
    if order.is_positional:
        return *function._prepared(given, {}), rest
    return *function._prepared((), dict(zip(names.split(), given, strict=True))), rest


def _tensor(value: Any, name: str, is_real: bool) -> torch.Tensor:
    if isinstance(value, bool | int | float):
        return torch.as_tensor(value)
    if not isinstance(value, torch.Tensor) or value.is_sparse:
        raise Error(f"'{name}' takes a dense tensor or a number, not {type(value).__name__}")
    if value.dtype in _OPAQUE:
        raise Error(f"'{name}' was given a {value.dtype}, which PyTorch cannot read", repair=VIEW_AS_BYTES)
    if is_real and torch.autograd.forward_ad.unpack_dual(value).tangent is not None:
        raise Error(f"'{name}' has a tangent, and there is no forward mode", repair="use reverse mode")
    return value
