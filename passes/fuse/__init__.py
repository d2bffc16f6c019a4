"""Gathers patterns into nests, so that the values between them never leave the chip.

before:  nest e:      e[r, c] = exp(x[r, c])
         nest total:  total[r] = reduce add(e[r, c] over c)
after:   nest total:  local e[r, c] = exp(x[r, c])
                      total[r] = reduce add(e[r, c] over c)

Definitions are placed from the last to the first, so all the readers of a value have their nests by the time that
its turn comes. Readers of the same data first try to join each other; then the producer tries to join them. Any
grouping without a cycle is legal. `grouping.py` judges which ones pay, `materialisation.py` moves boundaries to better
places, `fission.py` adds those that the tiles call for, and `tile` finds the loops for each nest.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping

import networkx as nx

from ...ir.analysis.limits import is_atomic
from ...ir.decisions import Decision, Topic, goes_off_chip
from ...ir.errors import Refusal
from ...ir.graph import Definition, Nest
from ...ir.mesh import Collective
from ...ir.options import Options
from ...ir.program import Loop, Program, Step, View, is_plain_nest, map_regions, map_steps
from ...ir.target import Target
from ...ir.types import Names, Tensor
from ..cost.recomputation import is_cheaper_than_a_launch, is_cheaper_than_its_value
from .early_reads import with_early_reads
from .fission import Cut, Fission, as_operands
from .grouping import Group
from .materialisation import kept_early, later_cuts
from .privatisation import privatised
from .products import with_products
from .repeats import without_repeats
from .restructuring import restructured
from .rounding import reconciled, retyped, widened_in, with_types
from .strip_mining import in_strips
from .totals import with_totals_by_rows
from .transposition import transposed

_OPAQUE_READERS: dict[type, str] = {
    Nest: "a scatter or a `TopK` reads it",
    View: "it is read in another shape, through a view",
    Loop: "it is made once, and a loop or a branch reads it",
    Collective: "it crosses the links",
}


def fuse(program: Program, target: Target, options: Options) -> Program:
    """Cuts are tried before a stored value is widened. If its readers then fall back, it starts wide instead."""
    program = privatised(restructured(without_repeats(program), target, options), target)
    fused = _in_nests(program, target, options, fission := Fission(target))
    if fission.breaks_a_reader(fused, (wider := widened_in(fused, program)).values()):
        fused = _in_nests(with_types(program, wider), target, options, fission)
    return in_strips(fused, target, options.tile)


def _in_nests(program: Program, target: Target, options: Options, fission: Fission) -> Program:
    decisions, cut_for_speed = list[Decision](), set[str]()
    kept, tensor_names = set(program.inputs).difference(program.donated), program.unused_names()

    def fused(steps: list[Step], results: set[Tensor]) -> list[Step]:
        steps = with_early_reads(with_products(steps, results, target), kept | results, tensor_names)
        if target.limits and target.limits.shares_rows:
            steps = list(with_totals_by_rows(steps, tensor_names))
        region = _Region(steps, results, kept, target, cuts={}, apart={})
        if cuts := later_cuts(region.steps, region.refusals):
            again = _Region(steps, results, kept, target, cuts, apart={})
            verdict = kept_early(again.steps, region.steps, target)
            decisions.extend(filter(None, [verdict]))
            region = again if len(again.steps) <= len(region.steps) and not verdict else region
        parted: dict[Tensor, Cut] = {}
        while (more := fission.cuts(region.steps, results)).keys() - parted.keys():
            parted |= more
            region = _Region(steps, results, kept, target, region.cuts, parted)
        decisions.extend(region.decisions)
        cut_for_speed.update(each.name for each in parted.keys() - results)
        narrower = as_operands(region.steps, {*parted, *region.cuts} - results)
        steps = [retyped(step, narrower) if narrower and isinstance(step, Nest) else step for step in region.steps]
        steps, turns = transposed(steps, results, target)
        decisions.extend(turns)
        return steps

    body = map_regions(program.body, program.outputs, fused)
    names = Names()
    is_single = [type(step) for step in body if not isinstance(step, View)] == [Nest]

    def named(step: Step) -> Step:
        if not isinstance(step, Nest):
            return step
        return dataclasses.replace(step, name=names.fresh(program.name if is_single else step.name))

    program = dataclasses.replace(program, target=target.name).with_body(map_steps(body, named), reversed(decisions))
    return reconciled(program, options.tile, to_widen=cut_for_speed)


class _Region:
    """The steps between loops' boundaries. A loop, a view or a scatter that runs in order is opaque here.

    Nothing may overwrite the `kept` tensors. Those in `cuts` go off chip, for the reasons given, and the nest that
    stores one of those `apart` is joined only to those of its own part.
    """

    def __init__(
        self,
        steps: list[Step],
        results: set[Tensor],
        kept: set[Tensor],
        target: Target,
        cuts: Mapping[Tensor, Refusal],
        apart: Mapping[Tensor, Cut],
    ) -> None:
        self.decisions: list[Decision] = []
        self.refusals: dict[Tensor, Refusal] = {}
        self._results = results
        self._kept = kept | results
        self._target = target
        self.cuts = cuts
        self._apart = apart
        self._items = [item for step in steps for item in (step.definitions if is_plain_nest(step) else [step])]
        self._patterns = {each: step for step in steps if isinstance(step, Nest) for each in step.definitions}
        self._producers = {each.tensor: each for each in self._items if isinstance(each, Definition)}
        self._readers: defaultdict[Tensor, dict[Group | Step, None]] = defaultdict(dict)  # ordered sets
        self._overwriters: dict[Tensor, Group | Step] = {}  # the scatters that are the last to read their bases
        self._unmerged: dict[tuple[Definition, Definition], str] = {}  # why two readers are apart, by their results
        self._flow = nx.DiGraph()  # from each group or loop to those that must come after it
        self.steps = list(self._fused())

    def _fused(self) -> Iterator[Step]:
        for item in reversed(self._items):
            if isinstance(item, Definition):
                self._place(item)
            else:
                self._place_whole(item)
        for tensor in list(self._readers):  # what is left comes from outside the region
            self._join_siblings(tensor)

        self._record_unmerged()

        places: dict[Definition | Step, int] = {item: place for place, item in enumerate(self._items)}

        def last_place(node: Group | Step) -> int:
            if not isinstance(node, Group):
                return places[node]
            return places[node.scatter] if node.scatter else max(places[each] for each in node.members)

        for node in nx.lexicographical_topological_sort(self._flow, key=last_place):
            if isinstance(node, Group):
                members = sorted((each for each in node.members if each in places), key=places.__getitem__)
                definitions = tuple(dataclasses.replace(each, stored=each in node.stored) for each in members)
                if node.scatter:
                    node = dataclasses.replace(node.scatter, definitions=(*definitions, *node.scatter.definitions))
                else:
                    node = Nest(self._patterns[members[-1]].name, definitions)
            yield node

    def _place_whole(self, step: Step) -> None:
        is_open = (
            isinstance(step, Nest)
            and len(step.definitions) == 1
            and (step.scatters_a_slice or is_atomic(step, self._target))
        )
        node = Group(self._target, step) if is_open and isinstance(step, Nest) else step
        self._flow.add_node(node)
        for tensor in step.writes:
            self._flow.add_edges_from((node, reader) for reader in self._join_siblings(tensor))
            del self._readers[tensor]
        if isinstance(step, Nest) and step.base and step.base not in self._kept and not self._readers[step.base]:
            self._overwriters[step.base] = node
        for tensor in step.reads:
            self._readers[tensor][node] = None

    def _place(self, definition: Definition) -> None:
        readers = self._join_siblings(definition.tensor)
        del self._readers[definition.tensor]
        verdicts = {group: self._refusal(group, definition) for group in readers if isinstance(group, Group)}
        willing = [group for group, refusal in verdicts.items() if refusal is None]
        must_store = definition.tensor in self._results or len(willing) < len(readers)

        is_shared = len(willing) > 1 and not any(definition.tensor in cut.copied for cut in self._apart.values())
        is_shared = is_shared and not is_cheaper_than_its_value(definition, len(willing), self._producers, self._target)
        home = self._earliest(definition, willing, readers) if must_store or is_shared else None
        is_copied = not is_shared or (not home and is_cheaper_than_a_launch(definition, self._producers, self._target))
        if is_copied and not must_store:
            for group in willing:
                self._add(group, definition, store=False)
            return
        home = home or Group(self._target)
        self._add(home, definition, store=True)
        self._flow.add_node(home)
        self._flow.add_edges_from((home, reader) for reader in readers if reader is not home)
        if definition.tensor not in self._results:
            self._record_stored(definition, next(filter(None, verdicts.values()), None), readers)
        elif cut := self._apart.get(definition.tensor):
            choice, name = "apart from the other results", definition.tensor.name
            self.decisions.append(
                Decision(choice, cut.refusal.reason, definition.span, Topic.APART, name, is_remark=False)
            )

    def _refusal(self, group: Group, definition: Definition) -> Refusal | None:
        for tensor in definition.reads:
            if tensor in self._overwriters and nx.has_path(self._flow, self._overwriters[tensor], group):
                return Refusal(f"it reads '{tensor.name}', which a scatter then updates in place")
        if cut := self._apart.get(definition.tensor):
            return None if any(each.tensor in cut.beside for each in group.stored) else cut.refusal
        return self.cuts.get(definition.tensor) or group.refusal(definition, self._producers)

    def _add(self, group: Group, definition: Definition, store: bool) -> None:
        group.add(definition, store)
        for tensor in definition.reads:
            self._readers[tensor][group] = None
            if tensor in self._overwriters:
                self._flow.add_edge(group, self._overwriters[tensor])

    def _earliest(self, definition: Definition, willing: list[Group], readers: list[Group | Step]) -> Group | None:
        """A reader that can also store the value for the others, because it waits for none of them."""
        pattern = self._patterns[definition].definitions
        for group in sorted(willing, key=lambda group: group.members.keys().isdisjoint(pattern)):
            waits = any(nx.has_path(self._flow, other, group) for other in readers if other is not group)
            if not waits and group.can_store(definition, self._producers, definition.tensor in self._results):
                return group
        return None

    def _join_siblings(self, tensor: Tensor) -> list[Group | Step]:
        """Merges the readers of a tensor as far as they go together, and returns those that remain."""
        kept: list[Group] = []
        for group in [reader for reader in self._readers[tensor] if isinstance(reader, Group)]:
            for partner in (partners := [each for each in kept if self._part(each) == self._part(group)]):
                if (refusal := partner.merge_refusal(group) or self._dependence(partner, group)) is None:
                    break
            else:
                if partners and refusal:
                    self._unmerged[partner.result, group.result] = f"both read '{tensor.name}', but {refusal.reason}"
                kept.append(group)
                continue
            for read in group.reads:
                if read in self._readers:
                    self._readers[read].pop(group, None)
                    self._readers[read][partner] = None
            partner.merge(group)
            nx.contracted_nodes(self._flow, partner, group, copy=False)
        return list(self._readers[tensor])

    def _part(self, group: Group) -> set[frozenset[Tensor]]:
        """What fission has it store, if anything."""
        return {self._apart[each.tensor].beside for each in group.stored if each.tensor in self._apart}

    def _dependence(self, one: Group, other: Group) -> Refusal | None:
        """Merging two nests of which one waits for the other would make a cycle."""
        waits = nx.has_path(self._flow, one, other) or nx.has_path(self._flow, other, one)
        return Refusal("one waits for the other") if waits else None

    def _record_stored(self, definition: Definition, refusal: Refusal | None, readers: list[Group | Step]) -> None:
        """Only a boundary that was ours to choose is worth a remark."""
        opaque = next((reader for reader in readers if not isinstance(reader, Group)), None)
        if refusal or not opaque:
            refusal = self.refusals[definition.tensor] = refusal or Refusal(f"{len(readers)} kernels read it")
        reason = refusal.reason if refusal else _OPAQUE_READERS[type(opaque)]
        self.decisions.append(goes_off_chip(definition.tensor.name, reason, definition.span, is_remark=bool(refusal)))

    def _record_unmerged(self) -> None:
        homes = {each: node for node in self._flow if isinstance(node, Group) for each in node.stored}
        for (later, earlier), reason in self._unmerged.items():
            if homes[later] is not homes[earlier]:
                choice = f"apart from the kernel that writes '{earlier.tensor.name}'"
                self.decisions.append(
                    Decision(choice, reason, later.span, Topic.APART, later.tensor.name, is_remark=False)
                )
