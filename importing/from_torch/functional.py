"""Rewrites a recording without writes in place, and keeps what autograd made of them.

PyTorch's `functionalize` follows values. But gradients follow tensors: a write under `no_grad`, or through `detach`,
changes a parameter's values and leaves its gradient alone. So the replay says where autograd looked away at each read.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.utils import _pytree as pytree

from .. import places
from ..imported import CannotImport
from .recording import Call, Recorder, Recording, Value, blank, values_in


def functional(recording: Recording) -> Recording:
    """Its only writes are a last `copy_` into each input that it changes."""
    if not (writes := [each for each in recording.calls if each.written]):
        return recording
    given = [*recording.inputs, *recording.captured]
    stand_ins = list(map(blank, given))
    recorder = Recorder(dict(zip(map(id, stand_ins), given, strict=True)))
    with places.at(writes[-1].span), recorder, torch.enable_grad(), torch._C._DisableAutocast():
        returned = torch.func.functionalize(_Replay(recording))(*stand_ins)
    found = recorder.finished(returned, lambda value: value.like.is_floating_point() or value.like.is_complex())
    return Recording(recording.inputs, [*recording.captured, *found.captured], found.calls, found.returned)


def memory_of(value: Value) -> int:
    return id(value.like.untyped_storage() if value.like.layout is torch.strided else value.like)


class _Replay:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._known: dict[Value, torch.Tensor] = {}
        results = {each for each in values_in(recording.returned) if each.like.requires_grad}
        results |= {each for each in recording.inputs if not each.like.is_leaf}
        # By its memory: the last call that passed a gradient to a tensor, counted from 0.
        readers = [*(each.tracked if each.has_gradient else [] for each in recording.calls), results]
        self._last_tracked = {memory_of(each): at for at, values in enumerate(readers) for each in values}
        self._with_history = {memory_of(each) for each in recording.inputs if each.wants_gradient}
        self._cut_off: set[torch.Tensor] = set()  # views that were made under `no_grad`, though they require a gradient

    def __call__(self, *tensors: torch.Tensor) -> Any:
        recording = self._recording
        self._known |= zip((*recording.inputs, *recording.captured), tensors, strict=True)
        for at, call in enumerate(recording.calls):
            with places.at(call.span):
                returned = self._replayed(call, at)
            self._known |= zip(call.results, filter(torch.is_tensor, pytree.tree_leaves(returned)), strict=True)
            if call.has_gradient and call.tracked:
                self._with_history.update(memory_of(each) for each in call.results if each.like.requires_grad)
        return pytree.tree_map_only(Value, lambda each: self._read(each, each.like.requires_grad), recording.returned)

    def _read(self, value: Value, is_tracked: bool) -> torch.Tensor:
        tensor = self._known[value]
        is_tracked = is_tracked and value.like not in self._cut_off
        return tensor if is_tracked or memory_of(value) not in self._with_history else tensor.detach()

    def _replayed(self, call: Call, at: int) -> Any:
        tracked = call.tracked if call.has_gradient else []
        if call.op.is_view and call.tracked and (not call.has_gradient or call.operands[0].like in self._cut_off):
            self._cut_off.update(each.like for each in call.results)
        if call.op.is_view or call.reads_only_shapes or torch.Tag.inplace_view in call.op.tags:
            return call.applied(_itself if call.name in ("detach", "detach_") else call.op, self._known.__getitem__)
        hidden = [each for each in call.written if each not in tracked and memory_of(each) in self._with_history]
        if hidden and tracked and "batch_norm" not in call.name:
            raise CannotImport(f"'{call.name}', which writes a gradient's source through 'detach'")
        before = {each: self._known[each].clone() for each in hidden}
        own = {each: tensor.detach().clone() for each, tensor in before.items()}
        targets = {each: self._known[each] for each in call.written} | own
        returned = call.applied(
            call.op, lambda each: targets[each] if each in targets else self._read(each, each in tracked)
        )
        for value, old in before.items():
            is_needed = self._last_tracked.get(memory_of(value), at) > at
            # What is added is 0, and has the slope 1.
            self._known[value].copy_(
                own[value] + torch.where(old.isfinite(), old - old.detach(), 0) if is_needed else own[value]
            )
        originals = {id(tensor): self._known[each] for each, tensor in own.items()}
        return pytree.tree_map(lambda each: originals.get(id(each), each), returned)


def _itself(tensor: torch.Tensor) -> torch.Tensor:
    return tensor
