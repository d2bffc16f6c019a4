"""What it costs to compute a value inside the nest that reads it: the judgement behind `fuse`.

A value that is not stored is computed wherever it is read. That repeats work in two ways: it may be read at several
index maps, and it may be read under a loop that it does not vary with but cannot be hoisted out of.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from ...ir.errors import Refusal
from ...ir.expr import Apply, Dot, Expr, Index, Read, Reduce, Scan, free_in, positions_in
from ...ir.graph import Definition, Nest
from ...ir.target import Target
from ...ir.types import Tensor
from ...ir.walk import Substitution, postorder, reads_in, scans_in, unused_indices
from ..cost.recomputation import bytes_read, computing_seconds, room_seconds, storing_seconds

# Limits that keep a kernel's code, and its worst case under small tiles, in bounds.
MOST_REDUCTIONS = 24
DEEPEST_REDUCTION = 3
MOST_INDEX_MAPS = 16

# A reduction may make its nest serial if the rest of the nest is no more than this many times its own work.
_SERIAL_WORK = 4
_UNNOTICED_SHARE = 0.08  # of a nest's arithmetic, which repeated work may add so as to save a boundary
_MOST_LOOKED_AHEAD = 32  # tensors

_ONE_SCAN = "a kernel scans along one index, in one direction"
_HELD_UP = "the scan would make much other work run in order"

# A reduction ends a stage, and may bring a repair with it.
_OPERATIONS_IN_A_REDUCTION = 12


@dataclass(frozen=True)
class _Level:
    """A loop around a read. `index` is None once the value on the way has stopped varying with it."""

    index: Index | None
    size: int
    depth: int  # 0 for an index of a result, 1 for one of the outermost reduction, and so on

    @property
    def is_reduced(self) -> bool:
        return self.depth > 0


@dataclass(frozen=True)
class _Use:
    """One read of a tensor, in terms of the nest's own indices, and the loops around it from the outside in."""

    positions: tuple[Expr, ...]
    levels: tuple[_Level, ...]
    swept: frozenset[int] = frozenset()  # the lengths of the reductions that it feeds, even from outside their loops

    @staticmethod
    def of_all(definition: Definition) -> _Use:
        return _Use(definition.indices, _levels(definition.indices, depth=0))

    @property
    def depth(self) -> int:
        return max((level.depth for level in self.levels), default=0)


class Group:
    """A nest in the making. One that ends in a `scatter` computes the updates, and stores nothing else."""

    def __init__(self, target: Target, scatter: Nest | None = None) -> None:
        self.scatter = scatter
        self.members: dict[Definition, None] = {}
        self.stored: set[Definition] = set()
        self._target = target
        self._uses: defaultdict[Tensor, dict[_Use, None]] = defaultdict(dict)
        self._substitute = Substitution()
        self._shape: set[Index] = set()  # the indices of the results
        self._parallel: set[Index] = set()  # those of them that every result and every long reduction has
        self._scans: set[tuple[Index, bool]] = set()  # along which of its indices, and whether backward
        self._reductions = 0
        self._operations = 0
        self._seconds = 0.0
        self._largest_domain = 0
        if scatter and (updates := scatter.scatter):
            result = dataclasses.replace(scatter.definitions[-1], indices=updates.indices, body=updates.value)
            self.add(result, store=True)
            for position in (each for each in updates.positions if each not in _in_memory(scatter)):
                self._add_uses(dataclasses.replace(result, body=position), _Use.of_all(result))

    @property
    def reads(self) -> list[Tensor]:
        return list(self._uses)

    @property
    def result(self) -> Definition:
        return next(each for each in self.members if each in self.stored)

    def add(self, definition: Definition, store: bool) -> None:
        self._parallel = self._parallel.intersection(*self._long_reduction_indices(definition))
        uses = [self._seen_by_producer(use) for use in self._uses.pop(definition.tensor, {})]
        if store:
            indices = set(definition.indices)
            self._parallel = self._parallel & indices if self.stored else indices
            self._shape |= indices
            self.stored.add(definition)
            uses.append(_Use.of_all(definition))
        for use in dict.fromkeys(uses):
            self._add_uses(definition, use)
            self._scans.update(_scans_at(definition, use))
        self._parallel -= {index for index, _ in self._scans}
        self.members[definition] = None
        self._reductions += bool(_reduced(definition))
        self._operations += _operations(definition)
        self._seconds += computing_seconds(definition, self._target)
        self._largest_domain = max(self._largest_domain, _domain(definition))

    def merge(self, other: Group) -> None:
        self.members.update(other.members)
        self.stored |= other.stored
        for tensor, uses in other._uses.items():
            self._uses[tensor].update(uses)
        self._shape |= other._shape
        self._parallel &= other._parallel
        self._scans |= other._scans
        self._reductions += other._reductions
        self._operations += other._operations
        self._seconds += other._seconds
        self._largest_domain = max(self._largest_domain, other._largest_domain)

    def merge_refusal(self, other: Group) -> Refusal | None:
        """Two nests can share their outer loops when the results of one have all the indices of the other's."""
        pairs = (self, other), (other, self)
        if self.scatter or other.scatter:
            return Refusal("a scatter shares its kernel with no other result")
        if not (self._shape <= other._shape or other._shape <= self._shape):
            return Refusal("each has a result with an axis that the other lacks")
        if len(self._scans | other._scans) > 1:
            return Refusal(_ONE_SCAN)
        if any(one._scans and _SERIAL_WORK * one._largest_domain < two._largest_domain for one, two in pairs):
            return Refusal(_HELD_UP)
        if self._reductions + other._reductions > MOST_REDUCTIONS:
            return Refusal(f"together they have more than {MOST_REDUCTIONS} reductions")
        if any(one._is_starved(two._parallel, two._largest_domain) for one, two in pairs):
            return Refusal("together they would have no axis left to run in parallel")
        return self._lacks_room(other._operations, other.reads, len(other.stored))

    def can_store(self, definition: Definition, producers: Mapping[Tensor, Definition], is_due: bool) -> bool:
        """Whether the nest computes the whole of a value anyway, in loops that a store can share.

        For one that `is_due` off chip in any case, it gives up a short parallel axis, or one that it reduces over.
        """
        behind = [definition]  # as far as the reductions that it is a statistic of
        for each in (each for each in behind if not each.reduces and len(behind) < _MOST_LOOKED_AHEAD):
            behind += [producers[one] for one in each.reads if one in producers and one.axes == each.tensor.axes]
        lacking = self._parallel.difference(definition.indices, *map(_reduced, behind))
        is_whole = any(use.positions == definition.indices for use in self._uses[definition.tensor])
        shares = not self._is_long(positions_in(lacking)) if is_due else self._parallel <= set(definition.indices)
        return is_whole and shares and not self.scatter

    def refusal(self, definition: Definition, producers: Mapping[Tensor, Definition]) -> Refusal | None:
        """Why the nest should read this value from memory rather than compute it."""
        if self.scatter and any(read.tensor == definition.tensor for read in reads_in(_in_memory(self.scatter))):
            return Refusal("a scatter starts from it, or takes its position from it")
        if self.scatter and not self.scatter.scatters_a_slice and _reduced(definition):
            return Refusal("a scatter at positions from data takes in only elementwise work")
        uses = [self._seen_by_producer(use) for use in self._uses[definition.tensor]]
        if scans_in([definition.body]) and (refusal := self._scan_refusal(definition, uses)):
            return refusal
        if len({use.positions for use in uses}) > MOST_INDEX_MAPS:
            return Refusal(f"it is read in more than {MOST_INDEX_MAPS} different ways")
        if lacking := self._lacks_room(_operations(definition), definition.reads, stores=0):
            return lacking
        if _reduced(definition):
            if self._reductions >= MOST_REDUCTIONS:
                return Refusal(f"its reader's kernel already has {MOST_REDUCTIONS} reductions")
            if any(use.depth >= DEEPEST_REDUCTION for use in uses):
                return Refusal(f"reductions would nest more than {DEEPEST_REDUCTION} deep")
            for used in self._long_reduction_indices(definition):
                if self._is_starved(used, _domain(definition)):
                    return Refusal("its reader's kernel would have no axis left to run in parallel")
            if self._streams_alone(definition, uses):
                return Refusal("in a nest of its own, its matrix can load while other nests compute")
        return self._too_slow(definition, uses, producers)

    def _scan_refusal(self, definition: Definition, uses: list[_Use]) -> Refusal | None:
        """Its reader must go along it in order, and in a loop within all others that it varies with."""
        if self.scatter:
            return Refusal("a scatter takes in no scan")
        for scan, use in itertools.product(scans_in([definition.body]), uses):
            along = dict(zip(definition.indices, use.positions, strict=True)).get(scan.along)
            is_own = isinstance(along, Index) and sum(along in each.free for each in use.positions) == 1
            if not (along and is_own and positions_in(along.free) == scan.along.axis.size):
                return Refusal("it is a scan, and is read at other positions")
            depth = next((each.depth for each in use.levels if each.index is along), 0)
            raw = next(each for each in self._uses[definition.tensor] if each.positions == use.positions)
            used = free_in(use.positions)
            whole = (each for each in raw.levels if each.is_reduced and (each.index in used or each.depth == depth))
            if self._is_long(math.prod(each.size for each in whole if each.index is not along)):
                return Refusal("it is a scan, and its reader reduces it along a long axis")
        if len(self._scans.union(*(_scans_at(definition, use) for use in uses))) > 1:
            return Refusal(_ONE_SCAN)
        return Refusal(_HELD_UP) if self._largest_domain > _SERIAL_WORK * _domain(definition) else None

    def _streams_alone(self, definition: Definition, uses: list[_Use]) -> bool:
        """Where nests are chained, a long matrix-vector product gains nothing from the nest of another reduction."""
        product = definition.body
        if not (self._target.chains_nests and isinstance(product, Dot) and self._is_long(positions_in(product.over))):
            return False
        vector, matrix = sorted(positions_in(arg.free) for arg in product.args)
        return vector == positions_in(product.over) < matrix and any(use.depth for use in uses)

    def _too_slow(
        self, definition: Definition, uses: list[_Use], producers: Mapping[Tensor, Definition]
    ) -> Refusal | None:
        target, size = self._target, max(positions_in(definition.indices), 1)
        times, cells = self._evaluations(uses) / size, max((self._cells(use) for use in uses), default=size)
        crowding = min(size, target.parallel_units) / max(cells, 1) if _reduced(definition) else 1
        if times <= 1 and crowding <= 1:
            return None
        # What the nest loads anyway is free here, but a kernel that stored the value would have to load it again.
        operands = bytes_read(definition)
        at_hand = sum(operands[tensor] for tensor in self._at_hand(definition, producers))
        extra_bytes = max(sum(operands.values()) - at_hand - definition.tensor.size_bytes, 0)
        seconds = computing_seconds(definition, target) + extra_bytes / target.dram_bytes_per_second
        allowance = storing_seconds(definition.tensor, sum(operands.values()), target)
        allowance += at_hand / target.dram_bytes_per_second + _UNNOTICED_SHARE * self._seconds
        if (times - 1) * seconds > allowance + room_seconds(definition, producers, target):
            return Refusal(f"computing it {times:.3g} times over would cost more than storing it")
        if (crowding - 1) * seconds > allowance:
            return Refusal(f"its reader's kernel would spread it over only {cells} of {target.parallel_units} units")
        return None

    def _at_hand(self, definition: Definition, producers: Mapping[Tensor, Definition]) -> list[Tensor]:
        """The operands that the nest is likely to load in any case, or that one elementwise step makes from such."""
        if any(self._is_long(index.axis.size) for index in _reduced(definition)):
            return []  # it takes a sweep of its own
        coming = [tensor for tensor in self._uses if tensor != definition.tensor]
        for tensor in coming:
            if len(coming) < _MOST_LOOKED_AHEAD and tensor in producers:
                coming += [each for each in producers[tensor].reads if each not in (*coming, definition.tensor)]

        def sources(tensor: Tensor) -> tuple[Tensor, ...]:
            return producers[tensor].reads if tensor in producers and not _reduced(producers[tensor]) else (tensor,)

        return [tensor for tensor in definition.reads if tensor in coming or set(sources(tensor)) <= set(coming)]

    def _cells(self, use: _Use) -> int:
        """Over how many units the nest could deal a value out. A long sweep can be split."""
        dealt = (each for each in use.levels if each.index in self._parallel or self._is_long(each.size))
        return math.prod(level.size for level in dealt if level.index)

    def _lacks_room(self, operations: int, reads: Iterable[Tensor], stores: int) -> Refusal | None:
        """Laid out in space, each operation and each stream takes hardware for as long as the kernel runs."""
        target = self._target
        if target.most_operations and self._operations + operations > target.most_operations:
            return Refusal(f"one kernel on this chip has room for {target.most_operations} operations")
        if target.most_streams and len({*self._uses, *reads}) + len(self.stored) + stores > target.most_streams:
            return Refusal(f"one kernel on this chip has room for {target.most_streams} loads and stores")
        return None

    def _is_starved(self, indices: set[Index], domain: int) -> bool:
        """Whether work over just these indices would take the last parallel axis from a nest that needs one."""
        if self._parallel & indices or not any(self._is_long(index.axis.size) for index in self._parallel):
            return False
        return bool(indices) or (self._target.parallel_units > 1 and self._largest_domain > _SERIAL_WORK * domain)

    def _long_reduction_indices(self, definition: Definition) -> list[set[Index]]:
        """A reduction that takes a loop is run once, outside the loops over the result's other indices.

        Not so inside another such loop; nor for a scalar that feeds a sweep of the same length, which it can join.
        """
        lengths = [index.axis.size for index in _reduced(definition) if self._is_long(index.axis.size)]
        found = []
        for use in self._uses.get(definition.tensor, ()) if lengths else ():
            used = set(free_in(use.positions))
            is_inside = any(each.is_reduced and self._is_long(each.size) and each.index in used for each in use.levels)
            if not is_inside and (used or len(lengths) > 1 or lengths[0] not in use.swept):
                found.append(used)
        return found

    def _seen_by_producer(self, use: _Use) -> _Use:
        """Drops the loops that the value can be hoisted out of. A reduction that fits one tile is no loop."""
        used = free_in(use.positions)
        loops = (level for level in use.levels if level.index in used and self._is_long(level.size))
        depth = max((level.depth for level in loops), default=0)
        levels = [
            level if level.index in used else _Level(None, level.size, level.depth)
            for level in use.levels
            if level.index in used or level.depth < depth
        ]
        return _Use(use.positions, tuple(levels), use.swept)

    def _add_uses(self, definition: Definition, use: _Use) -> None:
        mapping: dict[Index, Expr] = dict(zip(definition.indices, use.positions, strict=True))
        for read, bound in _reads_with_binders(definition.body):
            fresh = unused_indices(bound, taken=free_in(use.positions))
            inner = mapping | dict(zip(bound, fresh, strict=True))
            positions = tuple(self._substitute(arg, inner) for arg in read.args)
            swept = use.swept.union(filter(self._is_long, (index.axis.size for index in fresh)))
            self._uses[read.tensor][_Use(positions, use.levels + _levels(fresh, use.depth + 1), swept)] = None

    def _evaluations(self, uses: list[_Use]) -> int:
        """How many elements would be computed. Reads at the same positions in the same sweep share theirs."""
        counts: dict[tuple[object, ...], int] = {}
        for use in uses:
            swept = (level.index for level in use.levels if level.is_reduced and self._is_long(level.size))
            key = (use.positions, frozenset(filter(None, swept)))
            repeats = math.prod(-(-level.size // self._target.widest_tile) for level in use.levels if not level.index)
            elements = math.prod(index.axis.size for index in free_in(use.positions))
            counts[key] = max(counts.get(key, 0), elements * repeats)
        return sum(counts.values())

    def _is_long(self, size: int) -> bool:
        return size > self._target.widest_tile


def _in_memory(nest: Nest) -> list[Expr]:
    """What a scatter needs before its updates: its base, and positions that choose a slice or the last of several."""
    assert nest.scatter
    needs_positions = nest.scatters_a_slice or nest.scatter.op == "replace"
    return [nest.definitions[-1].body, *(nest.scatter.positions if needs_positions else ())]


def _scans_at(definition: Definition, use: _Use) -> Iterator[tuple[Index, bool]]:
    positions = dict(zip(definition.indices, use.positions, strict=True))
    for scan in scans_in([definition.body]):
        yield positions.get(scan.along, scan.along).free[0], scan.is_backward


def _levels(indices: Iterable[Index], depth: int) -> tuple[_Level, ...]:
    return tuple(_Level(index, index.axis.size, depth) for index in indices)


def _reduced(definition: Definition) -> list[Index]:
    return [index for node in postorder([definition.body]) if isinstance(node, Reduce | Dot) for index in node.over]


def _operations(definition: Definition) -> int:
    nodes = postorder([definition.body])
    return sum(
        _OPERATIONS_IN_A_REDUCTION if isinstance(node, Reduce | Dot | Scan) else isinstance(node, Apply)
        for node in nodes
    )


def _domain(definition: Definition) -> int:
    return positions_in({*definition.indices, *_reduced(definition)})


def _reads_with_binders(body: Expr) -> Iterator[tuple[Read, tuple[Index, ...]]]:
    """Each read, and the indices that the reductions around it bind."""
    pending: list[tuple[Expr, tuple[Index, ...]]] = [(body, ())]
    seen = set(pending)
    while pending:
        node, bound = pending.pop()
        if isinstance(node, Read):
            yield node, bound
        if isinstance(node, Reduce | Dot):
            bound = tuple(dict.fromkeys((*bound, *node.over)))
        unseen = [(arg, bound) for arg in dict.fromkeys(node.args) if (arg, bound) not in seen]
        seen.update(unseen)
        pending += unseen
