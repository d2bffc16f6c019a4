"""Fission: parts a fused nest wherever the cost model says that several kernels would be faster than one.

before:  nest:  local h[t, n] = gelu(MM(x, up));  out[t, m] = MM(h, down)       each tile of m computes all of h
after:   nest:  h[t, n] = gelu(MM(x, up))                                       nest:  out[t, m] = MM(h, down)

`grouping.py` judges one value at a time, and has to guess the tiles. Where the hardware takes only some, a wrong
guess is dear: work is repeated, a few units do it all, or the kernel is beyond the target's limits. So here each
nest is tiled on trial, whole and in parts.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import networkx as nx

from ...ir.analysis.limits import is_atomic
from ...ir.analysis.lineage import Lineage
from ...ir.decisions import times_as_long
from ...ir.errors import Refusal
from ...ir.expr import Dot, Read, Reduce, positions_in
from ...ir.graph import Definition, Nest
from ...ir.program import Program, Step, all_steps, is_plain_nest
from ...ir.target import Target
from ...ir.types import Axis, DType, Tensor
from ...ir.verify.rounding import Roundings
from ...ir.walk import postorder, reads_in
from ..cost import MODEL_ERROR
from ..cost.instructions import has_subroutine
from ..cost.recomputation import bytes_read, computing_seconds, least_seconds
from ..tile.estimates import NOTHING, Estimate, estimate, library_estimate
from ..tile.packing import packed_estimate
from ..tile.scatters import atomic_estimate
from .materialisation import last_narrow_points
from .outlines import outline
from .rounding import retyped

_MOST_STORED = 4  # times all that the nest reads and writes: fusing is for memory too, so long scores are never stored

_Part = tuple[Hashable, bool]  # its members and whether it stores each, or else its outline; and whether it is packed
_Parting = tuple[tuple[Tensor, ...], ...]  # what each new kernel stores


@dataclass(frozen=True)
class Cut:
    refusal: Refusal
    beside: frozenset[Tensor]  # all that its kernel stores
    copied: frozenset[Tensor]  # what each part computes for itself


class Fission:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._estimates: dict[_Part, Estimate] = {}

    def cuts(self, steps: Iterable[Step], results: Collection[Tensor]) -> dict[Tensor, Cut]:
        """A nest with a copy of a value that is cut is about to change, so it is left for the next call."""
        cuts: dict[Tensor, Cut] = {}
        for nest in (step for step in steps if self._target.limits and isinstance(step, Nest)):
            is_changing = any(each.tensor in cuts for each in nest.definitions)
            found: dict[Tensor, Cut] = {}
            if not is_changing and (candidates := _candidates(nest, results)):
                tried = nest if is_atomic(nest, self._target) else _without_scatter(nest)
                found = _Trial(tried, candidates, self._target, self._estimates).cuts()
            if not (is_changing or found) and (candidates := _for_the_library(nest, self._target)):
                found = _Trial(nest, candidates, self._target, self._estimates).cuts_for_the_library()
            cuts |= found
        return cuts

    def breaks_a_reader(self, program: Program, values: Collection[Tensor]) -> bool:
        """Whether a nest that reads one of them would fall back."""
        nests = filter(is_plain_nest, all_steps(program.body) if self._target.limits else ())
        return any(estimate(each, self._target).falls_back for each in nests if not set(each.reads).isdisjoint(values))


class _Trial:
    """One nest, parted in several ways. `estimates` keeps the parts that have been tiled."""

    def __init__(self, nest: Nest, candidates: list[Tensor], target: Target, estimates: dict[_Part, Estimate]) -> None:
        local = [each for each in candidates if each not in nest.writes]
        wider = _wider(nest, local) | as_operands([nest], local)
        self._nest = retyped(nest, wider)
        self._candidates = {wider.get(each, each): each for each in candidates}  # by how each would be stored
        self._target = target
        self._estimates = estimates
        self._reads = {each.tensor: each.reads for each in self._nest.definitions}
        if scatter := self._nest.scatter:
            self._reads[nest.writes[0]] += tuple(each.tensor for each in reads_in([scatter.value, *scatter.positions]))
        self._traffic_bytes = _traffic_bytes(nest)

    def cuts(self) -> dict[Tensor, Cut]:
        """Values that outgrow the nest's own arrays take memory, so they must gain again over those that do not."""
        target, results = self._target, self._nest.writes
        plain = self._estimate(self._members(results, ()), results, is_packed=False)
        least = least_seconds(self._nest.definitions, self._traffic_bytes, target) + 2 * target.launch_seconds
        if not plain.falls_back and plain.seconds <= MODEL_ERROR * least:
            return {}
        whole, stored, generous = self._cost(()), self._best_within(1), self._best_within(_MOST_STORED)
        is_affordable = sum(each.size_bytes for each in generous) <= _MOST_STORED * self._traffic_bytes
        if is_affordable and self._cost(generous).beats(min(self._cost(stored), whole), MODEL_ERROR):
            stored = generous
        if not self._cost(stored).beats(whole, MODEL_ERROR):
            return {}
        copied = frozenset(self._candidates.get(each, each) for each in self._reads if each not in stored)
        return {
            self._candidates[each]: Cut(
                self._refusal(each, stored), frozenset(map(self._candidates.__getitem__, part)), copied
            )
            for part in min(self._partings(stored), key=self._parted)
            for each in part
        }

    def cuts_for_the_library(self) -> dict[Tensor, Cut]:
        """The candidates are its products and their operands. As for a lone product, any gain will do."""
        values, whole = list(self._candidates), self._cost(())
        if max(each.size_bytes for each in values) > self._traffic_bytes:
            return {}
        parted = NOTHING
        for part in (*([each] for each in values), [each for each in self._nest.writes if each not in values]):
            members = self._members(part, values)
            if any(map(_is_a_product, members)):
                definitions = (dataclasses.replace(each, stored=each.tensor in part) for each in members)
                parted += library_estimate(Nest(self._nest.name, tuple(definitions)), self._target)
            elif members:
                parted += self._estimate(members, part, is_packed=False)
            if not parted.beats(whole):
                return {}
        slower = times_as_long(whole.seconds, parted.seconds)
        reason = f"the library can then take a product; in one kernel the work would take {slower}"
        copied = frozenset(each for each in self._reads if each not in values)
        return {each: Cut(Refusal(reason), frozenset([each]), copied) for each in self._candidates.values()}

    def _best_within(self, share: float) -> list[Tensor]:
        """Starts from storing all values of up to that size, and takes back those that gain nothing.

        Those that are least work to compute again go first. A peak and a total may be worth taking back only together.
        """
        stored = [each for each in self._candidates if each.size_bytes <= share * self._traffic_bytes]
        work = {
            each: sum(computing_seconds(one, self._target) for one in self._members([each], stored)) for each in stored
        }
        order = sorted(stored, key=work.__getitem__)
        groups = [group for group in _by_axes(order) if len(group) > 1]
        for dropped in (*(group[:-1] for group in groups if len(group) > 2), *((each,) for each in order), *groups):
            fewer = [each for each in stored if each not in dropped]
            stored = stored if self._cost(stored) < self._cost(fewer) else fewer
        return stored

    def _refusal(self, value: Tensor, stored: Collection[Tensor]) -> Refusal:
        without = self._cost([each for each in stored if each != value])
        slower = times_as_long(without.seconds, self._cost(stored).seconds)
        outcome = "fall back" if without.falls_back else f"take {slower}"
        place = "in the same kernel" if value in self._nest.writes else "computed where it is read"
        return Refusal(f"{place}, the work would {outcome}")

    def _cost(self, values: Collection[Tensor]) -> Estimate:
        return min(map(self._parted, self._partings(values)))

    def _partings(self, values: Collection[Tensor]) -> Iterator[_Parting]:
        """A kernel for each value; or one for all with the same axes, if they read alike and no cycle comes of it."""
        yield tuple((each,) for each in values)
        flow = nx.DiGraph((read, tensor) for tensor, reads in self._reads.items() for read in reads)
        parts: list[tuple[Tensor, ...]] = []
        for group in _by_axes(values):
            before, after = (
                {other for each in group for other in kin(flow, each)} for kin in (nx.ancestors, nx.descendants)
            )
            sources = [{read for one in self._members([each], values) for read in one.reads} for each in group]
            is_related = after.issuperset(group[1:]) or any(
                each.size_bytes > group[0].size_bytes for each in set.intersection(*sources)
            )
            is_joined = is_related and (before & after).intersection(values) <= set(group)
            parts += [group] if is_joined else [(each,) for each in group]
        if len(parts) < len(values):
            yield tuple(parts)

    def _parted(self, parting: _Parting) -> Estimate:
        values = {each for part in parting for each in part}
        rest = tuple(each for each in self._nest.writes if each not in values)
        return sum((self._part(part, values) for part in (*parting, rest) if part), start=NOTHING)

    def _part(self, results: Collection[Tensor], loaded: Collection[Tensor]) -> Estimate:
        return self._estimate(self._members(results, loaded), results, self._is_packed)

    @functools.cached_property
    def _is_packed(self) -> bool:
        """Whether `tile` would pack the nest's operands. If so, the parts too are judged as they would be packed."""
        results = self._nest.writes
        plain, packed = (self._estimate(self._members(results, ()), results, each) for each in (False, True))
        return packed < plain

    def _estimate(self, kept: list[Definition], results: Collection[Tensor], is_packed: bool) -> Estimate:
        if (key := (tuple((each.tensor, each.tensor in results) for each in kept), is_packed)) not in self._estimates:
            nest = Nest(self._nest.name, tuple(dataclasses.replace(e, stored=e.tensor in results) for e in kept))
            if self._nest.scatter and self._nest.writes[0] in results:
                nest = dataclasses.replace(nest, scatter=self._nest.scatter)
            if (alike := (outline(nest), is_packed)) not in self._estimates:
                if nest.scatter:
                    self._estimates[alike] = atomic_estimate(nest, self._target)
                elif is_packed:
                    self._estimates[alike] = packed_estimate(nest, self._estimate(kept, results, False), self._target)
                else:
                    self._estimates[alike] = estimate(nest, self._target)
            self._estimates[key] = self._estimates[alike]
        return self._estimates[key]

    def _members(self, results: Collection[Tensor], loaded: Collection[Tensor]) -> list[Definition]:
        wanted = set(results)
        for tensor in reversed(self._reads):
            if tensor in wanted:
                wanted.update(each for each in self._reads[tensor] if each not in loaded)
        return [each for each in self._nest.definitions if each.tensor in wanted]


def _for_the_library(nest: Nest, target: Target) -> list[Tensor]:
    """Its matrix products and the operands that it computes for them, but for a last product.

    Not if an operand comes from another product or from a reduction, with which it may share a sweep.
    """
    products = list(filter(_is_a_product, nest.definitions))
    later = _downstream(nest, products)
    operands = {tensor for each in products for tensor in each.reads}
    reduced = _downstream(nest, [each for each in nest.definitions if each.reduces])
    are_plain = all(isinstance(each.body, Dot) for each in products) and reduced.isdisjoint(operands)
    if not (target.timings and target.limits and target.limits.has_library and are_plain) or nest.scatter:
        return []
    is_last = len(products) == 1 and all(
        each in products or isinstance(each.body, Read) for each in nest.definitions if each.tensor in later
    )
    return [each.tensor for each in nest.definitions if (each in products and not is_last) or each.tensor in operands]


def _downstream(nest: Nest, sources: Iterable[Definition]) -> set[Tensor]:
    """Their tensors, and all that the nest computes from them."""
    found = {each.tensor for each in sources}
    for each in nest.definitions:
        found.update(() if found.isdisjoint(each.reads) else [each.tensor])
    return found


def _is_a_product(definition: Definition) -> bool:
    return any(isinstance(each, Dot) and each.is_matrix for each in postorder([definition.body]))


def _by_axes(values: Iterable[Tensor]) -> list[tuple[Tensor, ...]]:
    groups: defaultdict[tuple[Axis, ...], list[Tensor]] = defaultdict(list)
    for each in values:
        groups[each.axes].append(each)
    return list(map(tuple, groups.values()))


def _without_scatter(nest: Nest) -> Nest:
    """The same work, with a scatter's updates as a result."""
    if (scatter := nest.scatter) is None:
        return nest
    updates = dataclasses.replace(nest.writes[0], axes=tuple(index.axis for index in scatter.indices))
    return Nest(nest.name, (*nest.definitions[:-1], Definition(updates, scatter.indices, scatter.value)))


def _candidates(nest: Nest, results: Collection[Tensor]) -> list[Tensor]:
    """Each reduction, or better the end of the elementwise work that follows it; and each operand that comes of one.

    So is a function such as `sin` that is repeated along another axis, or anything that a scatter's updates repeat;
    and each of several `results` or stored reductions. The other operands of products are left to `tile/packing/`.
    """
    scatters, nest = bool(nest.scatter), _without_scatter(nest)
    local = [each for each in nest.definitions if not each.stored]
    reductions = [each.tensor for each in local if each.reduces]
    later = last_narrow_points([nest], reductions)
    dots = (node for node in postorder(nest.expressions) if isinstance(node, Dot))
    reduced = _downstream(Nest(nest.name, tuple(local)), [each for each in local if each.reduces])
    wanted = {*(later.get(each, each) for each in reductions), *(reduced & {read.tensor for read in reads_in(dots)})}
    wanted.update(_unlike_sweeps(local, later))
    spread = {
        read.tensor
        for each in nest.definitions
        for read in reads_in([each.body])
        if 1 < positions_in(read.free) < positions_in(each.indices)
    }
    wanted.update(each.tensor for each in local if each.tensor in spread and (scatters or has_subroutine(each.body)))
    if len(stored := [each for each in nest.definitions if each.stored]) > 1:
        wanted.update(each.tensor for each in stored if each.reduces or each.tensor in results)
    return [each.tensor for each in nest.definitions if each.tensor in wanted]


def _unlike_sweeps(definitions: Iterable[Definition], later: Mapping[Tensor, Tensor]) -> Iterator[Tensor]:
    """Reductions along different axes that lead to one `later` value, as the terms of a loss do.

    A kernel can deal out only one sweep among its units. Matrix products need not be dealt out: they have many rows.
    """
    meeting: defaultdict[Tensor, dict[Tensor, frozenset[Axis]]] = defaultdict(dict)
    for each in (each for each in definitions if each.tensor in later):
        nodes = postorder([each.body])
        sweeps = [node for node in nodes if isinstance(node, Reduce) or (isinstance(node, Dot) and not node.is_matrix)]
        if axes := frozenset(index.axis for node in sweeps for index in node.over):
            meeting[later[each.tensor]][each.tensor] = axes
    yield from (tensor for group in meeting.values() if len(set(group.values())) > 1 for tensor in group)


def _wider(nest: Nest, values: Collection[Tensor]) -> dict[Tensor, Tensor]:
    """A cut that is made for speed must cost no accuracy, so a value that its type would change is stored as f32."""
    lineage = Lineage(Program(nest.name, (), nest.reads, nest.writes, (nest,)))
    roundings = Roundings(lineage)
    changed = (value.tensor for value in lineage.among(roundings.seen & roundings.inexact(rounded=0)))
    return {each: dataclasses.replace(each, dtype=DType.F32) for each in changed if each in values}


def as_operands(steps: Iterable[Step], values: Collection[Tensor]) -> dict[Tensor, Tensor]:
    """A value that only products read, all of one narrower type, is stored in that type."""
    types: defaultdict[Tensor, set[DType]] = defaultdict(set)
    for step in steps:
        nodes = list(postorder(step.expressions)) if isinstance(step, Nest) else []
        taken = [(arg, node.precision if isinstance(node, Dot) else DType.F32) for node in nodes for arg in node.args]
        taken += [(each, DType.F32) for each in (step.expressions if isinstance(step, Nest) else ())]
        for read, dtype in ((each, dtype) for each, dtype in taken if isinstance(each, Read)):
            types[read.tensor].add(dtype)
        for tensor in () if isinstance(step, Nest) else step.reads:
            types[tensor].add(DType.F32)
    narrowed = ((each, types[each].pop()) for each in values if each.dtype is DType.F32 and len(types[each]) == 1)
    return {each: dataclasses.replace(each, dtype=dtype) for each, dtype in narrowed if dtype.is_narrow}


def _traffic_bytes(nest: Nest) -> int:
    """If each operand were read only once."""
    operands: Counter[Tensor] = Counter()
    for definition in _without_scatter(nest).definitions:
        operands |= Counter(bytes_read(definition))
    return sum(operands[each] for each in nest.reads) + sum(each.size_bytes for each in nest.writes)
