"""Works out which parts of the IR a pass made from which.

No pass keeps a record of that, and a plug-in's could not be asked to. But values keep their names, a buffer is named
after what it holds, and a definition has a span. What has none of these belongs with the values that it serves.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from ...ir.program import Program
from ...ir.types import DType
from .ir_text import IrText, Part
from .listings import Item

Key = TypeVar("Key", bound=Hashable)

_ENDINGS = ("tile", "parts?", "so_far", "residue", "flat", "split", r"\d+", *(each.value for each in DType))
_AFFIXES = (re.compile(f"_({'|'.join(_ENDINGS)})$"), re.compile("^(new|old)_"))


def link(before: IrText, after: IrText, program: Program) -> None:
    """Gives the parts of `after`, which is the text of `program`, their origins in `before`."""
    kept = {part.key: part for part in before.parts}
    for part in after.parts:
        part.origins += [kept[part.key]] if part.key in kept else []
    fresh = [part for part in after.parts if not part.origins]
    values = [part for part in fresh if part.is_value]
    homes = _homes(before, after, program)
    _by_name(values, before, homes)
    _by_span(values, before, after)
    _by_neighbours(values, before, after)
    _by_kernel(values, before, program)
    _fold_the_lost(before, after)
    _link_the_rest([part for part in fresh if not part.is_value], before, after, homes)
    for part in fresh:
        part.origins, part.relatives = _distinct(part.origins), _distinct(part.relatives)


def grouped(parts: Iterable[Part], keys: Callable[[Part], Iterable[Key]]) -> defaultdict[Key, list[Part]]:
    groups: defaultdict[Key, list[Part]] = defaultdict(list)
    for part in parts:
        for key in dict.fromkeys(keys(part)):
            groups[key].append(part)
    return groups


def _stems(name: str) -> Iterator[str]:
    """`new_total_2_bf16`, `new_total_2`, `total_2`, `new_total`, `total`: the closest first."""
    ending, beginning = _AFFIXES
    while True:
        yield from (name, beginning.sub("", name))
        if not ending.search(name):
            return
        name = ending.sub("", name)


def _homes(before: IrText, after: IrText, program: Program) -> dict[str, list[str]]:
    """For each kernel, the nests or kernels that it was made from. Its names mean nothing in any other."""
    writers = grouped((each for each in before.parts if each.kind in ("definition", "store")), lambda each: [each.name])
    placed = grouped((each for each in before.parts if each.kind == "definition"), lambda each: [each.span])
    homes = {}
    for kernel in program.kernels:
        names = [kernel.name] if before.by_kernel[kernel.name] else []
        names += (part.kernel for tensor in kernel.writes for part in writers[tensor.name])
        names = names or [part.kernel for span in kernel.spans for part in placed[span]]
        homes[kernel.name] = list(dict.fromkeys(names))
    return homes


def _by_name(values: Sequence[Part], before: IrText, homes: dict[str, list[str]]) -> None:
    """A load is there for the definitions that read its tensor."""
    earlier = [each for each in before.parts if each.is_value]
    named = grouped(earlier, lambda each: [("", each.name), (each.kernel, each.name)])
    readers = grouped(earlier, lambda each: [(each.kernel, tensor) for tensor in each.tensors])
    inputs = grouped((each for each in before.parts if each.kind == "input"), lambda each: [each.name])
    for part in values:
        scopes = homes.get(part.kernel, [""])
        if part.is_load:
            for names in map(_stems, part.tensors):
                found = (
                    [*(each for scope in scopes for each in readers[scope, name]), *inputs[name]] for name in names
                )
                part.origins += next(filter(None, found), [])
        else:
            names = _stems(part.name) if part.kind != "definition" else iter([part.name])
            found = ([each for scope in scopes for each in named[scope, name]] for name in names)
            part.origins += next(filter(None, found), [])


def _by_span(values: Sequence[Part], before: IrText, after: IrText) -> None:
    """A rewrite gives its new definitions the span of the one that they replace."""
    lost = set(_lost(before, after))
    placed = grouped((each for each in before.parts if each.is_value and each.span), lambda each: [each.span])
    for part in (each for each in values if each.span and not each.origins):
        part.origins += [each for each in placed[part.span] if each in lost] or placed[part.span]


def _by_neighbours(values: Sequence[Part], before: IrText, after: IrText) -> None:
    """A value without a known name stands for what used to read its operands, or else serves its own readers."""
    old_readers, readers = (grouped(each.parts, lambda part: part.operands) for each in (before, after))
    computed = {origin for part in after.parts if not part.is_load for origin in part.origins}
    for part in (each for each in values if not each.origins):
        loaded = (each for operand in part.operands if operand.is_load for each in _earlier(operand))
        sources = (each for operand in part.operands if not operand.is_load for each in _earlier(operand))
        followers = [reader for source in sources for reader in old_readers[source]]
        candidates = [*followers, *(each for each in loaded if each not in computed)]  # a load's origins read it
        alike = [each for each in candidates if not set(each.operations).isdisjoint(part.operations)]
        closest = [each for each in alike if each not in computed] or alike
        part.origins += _distinct(closest or (each for each in followers if each not in computed))
    _inherit(reversed(values), readers.__getitem__)
    # What is left has no reader that is known either, as in a kernel that only prepares something for another.
    writers = grouped((each for each in after.parts if each.kind in ("store", "view")), lambda each: [each.name])
    _inherit(values, lambda part: [*part.operands, *(each for name in part.tensors for each in writers[name])])
    _inherit(reversed(values), readers.__getitem__)


def _inherit(values: Iterable[Part], neighbours: Callable[[Part], Iterable[Part]]) -> None:
    for part in (each for each in values if not each.origins):
        part.origins += _distinct(origin for each in neighbours(part) for origin in each.origins)


def _by_kernel(values: Sequence[Part], before: IrText, program: Program) -> None:
    """At the least, it comes from the patterns that its kernel does."""
    placed = grouped((each for each in before.parts if each.kind == "definition"), lambda each: [each.span])
    spans = {kernel.name: kernel.spans for kernel in program.kernels}
    for part in (each for each in values if not each.origins):
        part.origins += (each for span in spans.get(part.kernel, ()) for each in placed[span])


def _earlier(part: Part) -> Iterator[Part]:
    return (each for each in part.origins if isinstance(each, Part))


def _fold_the_lost(before: IrText, after: IrText) -> None:
    """A value that has no line of its own any more is computed somewhere in those of its readers."""
    heirs, readers = grouped(after.parts, lambda each: each.origins), grouped(before.parts, lambda each: each.operands)
    for part in reversed(_lost(before, after)):
        heirs[part] = list(dict.fromkeys(heir for each in readers[part] for heir in heirs[each] if not heir.is_load))
        for heir in heirs[part]:
            heir.relatives.append(part)


def _link_the_rest(parts: Sequence[Part], before: IrText, after: IrText, homes: dict[str, list[str]]) -> None:
    heads = {each.name: each for each in before.parts if each.kind in ("nest", "kernel")}
    stores = grouped((each for each in before.parts if each.kind in ("store", "input")), lambda each: [each.name])
    for part in parts:
        match part.kind:
            case "nest":
                names = (origin.kernel for each in after.by_kernel[part.name] for origin in _earlier(each))
                part.origins += (heads[name] for name in names if name in heads)
            case "kernel":
                part.origins += (heads[name] for name in homes[part.name] if name in heads)
            case "combiner":
                part.origins += (origin for each in after.users_of(part) for origin in each.origins)
            case "controller":
                _link_controller(part, before)
            case "release" | "resident" | "donate":
                part.relatives += (each for name in part.tensors for each in stores[name])


def _link_controller(controller: Part, before: IrText) -> None:
    """Its bounds come from the masks inside it, and its ranges from the axes."""
    if controller.operations:
        masks = (each for each in controller.inner if "edge" in each.operations)
        controller.origins += (origin for each in masks for origin in each.origins)
    controller.relatives += (each for each in before.by_kernel[""] if each.kind == "axes")


def _lost(before: IrText, after: IrText) -> list[Part]:
    claimed = {origin for part in after.parts for origin in part.origins}
    return [part for part in before.parts if part.is_value and part not in claimed]


def _distinct(items: Iterable[Item]) -> list[Item]:
    return list(dict.fromkeys(items))
