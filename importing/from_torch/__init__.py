"""Imports PyTorch, through the ATen operators that it calls: a whole function, or what it can of a captured graph."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensorMode
from torch.utils import _pytree as pytree

from ...ir.errors import Span
from .. import places
from ..imported import CannotImport, Imported, Inputs
from .functional import functional
from .reader import Reader, to_numpy, type_of
from .recording import Recording, needed, record, values_in


def has_tensors(examples: Any) -> bool:
    return any(map(torch.is_tensor, pytree.tree_leaves(examples)))


def import_function(
    function: Callable[..., Any], positional: Sequence[Any], named: Mapping[str, Any]
) -> tuple[Imported, list[Any]]:
    """The program, and the examples for its first parameters. Writes into the arguments are dropped."""
    span = places.definition_of(function)
    found, tree = pytree.tree_flatten_with_path((tuple(positional), dict(named)))
    names, leaves = places.parameter_names(function, len(positional)), [leaf for _, leaf in found]
    spots = [place for place, leaf in enumerate(leaves) if torch.is_tensor(leaf)]
    given = [
        (names[path[0].idx] + pytree.keystr(path[1:]) if not kind.idx else pytree.keystr(path), leaf)
        for (kind, *path), leaf in map(found.__getitem__, spots)
    ]
    is_module = isinstance(function, torch.nn.Module)
    weights = dict((*function.named_parameters(), *function.named_buffers())) if is_module else {}  # type: ignore[attr-defined]

    def flat(*tensors: torch.Tensor) -> Any:
        copies = dict(
            zip(spots, (each.clone() if each.requires_grad else each for each in tensors), strict=False)
        )  # a leaf cannot be written in place
        arguments = pytree.tree_unflatten([copies.get(place, leaf) for place, leaf in enumerate(leaves)], tree)
        own = dict(zip(weights, tensors[len(spots) :], strict=True))
        return (
            torch.func.functional_call(function, own, *arguments)
            if is_module
            else function(*arguments[0], **arguments[1])
        )

    inputs = Inputs()
    reader = Reader(inputs)
    wants = [each.is_floating_point() for _, each in given] + [
        each.is_floating_point() and isinstance(each, torch.nn.Parameter) for each in weights.values()
    ]
    recording = _on_fakes(flat, [*(each for _, each in given), *weights.values()], wants, span)
    with places.at(span):
        for value, (name, tensor) in zip(recording.inputs, (*given, *weights.items()), strict=True):
            if not (dtype := type_of(tensor.dtype, is_input=True)):
                raise CannotImport(f"the argument '{name}' of type {tensor.dtype}", "convert it with .float()")
            reader.arrays[value] = inputs.declare(name, dtype, tensor.shape)
        results = values_in(recording.returned)
        for call in needed(recording.calls, results):
            reader.read(call)
        arrays = list(map(reader.array, results))
    values = [each if each.is_meta else to_numpy(each) for each in weights.values()]
    return inputs.imported(places.name_of(function), arrays, span, values), [each for _, each in given]


def _on_fakes(
    function: Callable[..., Any], tensors: Sequence[torch.Tensor], wants: Sequence[bool], span: Span
) -> Recording:
    with FakeTensorMode(allow_non_fake_inputs=True), torch.inference_mode(False), torch.enable_grad():
        devices = (each.device if not each.is_meta else "cpu" for each in tensors)
        fakes = [
            torch.empty(each.shape, dtype=each.dtype, device=device, requires_grad=wanted)
            for each, device, wanted in zip(tensors, devices, wants, strict=True)
        ]
        try:
            recording = record(function, fakes)
        except (DataDependentOutputException, DynamicOutputShapeException) as failure:
            with places.at(places.raised_at(failure) or span):
                name = (
                    "item"
                    if isinstance(failure, DataDependentOutputException)
                    else failure.func.overloadpacket.__name__
                )
                raise CannotImport(
                    f"'{name}', after which a shape or a branch depends on data", "use torch.compile"
                ) from None
        except NotImplementedError as failure:
            if not (found := re.search(r"HigherOrderOperator (\w+)", str(failure))):
                raise
            with places.at(places.raised_at(failure) or span):
                raise CannotImport(f"'{found[1]}', which takes functions", "use torch.compile") from None
        return functional(recording)
