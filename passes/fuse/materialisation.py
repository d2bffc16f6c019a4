"""Moves a boundary between two nests past the elementwise work that follows it.

before:  nest:  gate = MM(...);  up = MM(...)                          nest:  MM(silu(gate) * up, down)
after:   nest:  local gate;  local up;  h = silu(gate) * up            nest:  MM(h, down)

`fuse` works from the readers back, so it takes in the cheap steps before it meets the value that it must refuse. Yet
the reader may repeat those steps for every tile of its own, whereas their producer would do them once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from ...ir.decisions import Decision, times_as_long
from ...ir.errors import Refusal
from ...ir.expr import Dot
from ...ir.graph import Definition, Nest
from ...ir.program import Program, Step, is_plain_nest
from ...ir.target import Target
from ...ir.types import Tensor
from ...ir.walk import reads_in
from ..tile.estimates import NOTHING, Estimate, least_estimate
from .rounding import reconciled

_MOST_STEPS = 32


def later_cuts(steps: Iterable[Step], refusals: Mapping[Tensor, Refusal]) -> dict[Tensor, Refusal]:
    """The values to store in place of the refused ones."""
    return {
        later: Refusal(f"it comes straight from '{tensor.name}', and {refusals[tensor].reason}")
        for tensor, later in last_narrow_points(steps, refusals).items()
    }


def kept_early(later: Sequence[Step], earlier: Sequence[Step], target: Target) -> Decision | None:
    """If the earlier boundaries are faster after all, since they leave a product alone for the library."""
    late, early = ([each for each in one if each not in other] for one, other in ((later, earlier), (earlier, later)))
    lone = (each.definitions[0] for each in early if is_plain_nest(each) and len(each.definitions) == 1)
    product = next((each for each in lone if isinstance(each.body, Dot) and each.body.is_matrix), None)
    if not (product and target.timings and all(map(is_plain_nest, (*late, *early)))):
        return None
    ours, theirs = _cost(early, target), _cost(late, target)
    if not ours.beats(theirs):
        return None
    outcome = "fall back" if theirs.falls_back else f"take {times_as_long(theirs.seconds, ours.seconds)}"
    choice = f"'{product.tensor.name}' is stored before the elementwise work that follows it"
    return Decision(choice, f"after that work, the kernels would {outcome}", product.span)


def _cost(steps: Sequence[Step], target: Target) -> Estimate:
    """With the types that the boundaries between them will have."""
    made = dict.fromkeys(tensor for step in steps for tensor in step.writes)
    read = dict.fromkeys(tensor for step in steps for tensor in step.reads)
    inputs, outputs = (tuple(each for each in one if each not in other) for one, other in ((read, made), (made, read)))
    nests = reconciled(Program("trial", (), inputs, outputs, tuple(steps)), tiled=(), to_widen=()).nests
    return sum((least_estimate(each, target) for each in nests), start=NOTHING)


def last_narrow_points(steps: Iterable[Step], sources: Collection[Tensor]) -> dict[Tensor, Tensor]:
    readers: defaultdict[Tensor, list[Definition | None]] = defaultdict(list)  # None: one that cannot be moved
    places: dict[Definition, int] = {}
    copies: dict[Tensor, Definition] = {}  # of a value that several nests compute, the first stands for all
    for step in steps if sources else ():
        is_plain = isinstance(step, Nest) and not step.scatter
        for definition in step.definitions if isinstance(step, Nest) and is_plain else ():
            if copies.setdefault(definition.tensor, definition) is not definition:
                continue
            places[definition] = len(places)
            for tensor in definition.reads:
                is_gathered = any(read.tensor == tensor and reads_in(read.args) for read in reads_in([definition.body]))
                readers[tensor].append(None if definition.stored or definition.reduces or is_gathered else definition)
        for tensor in () if is_plain else step.reads:
            readers[tensor].append(None)
    return {source: later for source in sources if (later := _last_narrow_point(source, readers, places))}


def _last_narrow_point(
    source: Tensor, readers: Mapping[Tensor, list[Definition | None]], places: Mapping[Definition, int]
) -> Tensor | None:
    """The last value, no larger than the source, that every path from the source goes through."""
    found, current, frontier = None, source, set[Definition]()
    for _ in range(_MOST_STEPS):
        following = [each for each in readers[current] if each]
        if not following or len(following) < len(readers[current]):
            break
        frontier.update(following)
        frontier.remove(earliest := min(frontier, key=places.__getitem__))
        current = earliest.tensor
        if not frontier and current.size_bytes <= source.size_bytes:
            found = current
    return found
