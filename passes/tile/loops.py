"""Builds the loops of a kernel from its formulas, given the axes that are cut into tiles.

The outermost controller is a grid over the indices that all results and all sweeps share. Inside it come the sweeps
of the reductions, then the loops over each result's other indices. Every value is placed in the outermost loop that
has what it needs, so nothing is computed again in a loop that it does not vary with.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from ...ir.combiners import guarded_scan
from ...ir.decisions import Decision
from ...ir.expr import (
    Apply,
    Const,
    Dot,
    Expr,
    Index,
    Read,
    Reduce,
    Reduction,
    Ref,
    Scan,
    apply,
    apply_all,
    combiner_of,
    free_in,
    is_one_of,
    positions_in,
)
from ...ir.graph import Definition
from ...ir.naming import described
from ...ir.schedule import Assign, Combine, Control, Statement, Store, Update
from ...ir.text.printer import format_expr
from ...ir.types import Axis, DType, Names, Tensor
from ...ir.walk import postorder, rebuild_reduction, replace, with_args
from ..algebra.fold import Accumulator, Fold, moved, parts
from ..algebra.terms import multiplied
from .carries import carried, carried_parts
from .compensation import Lengths, compensated
from .inlining import Formulas
from .split_products import operand_pairs
from .sweeps import Planner, SecondSweep


@dataclass(eq=False)
class Block:
    """A loop whose body is still a list of statements and inner loops, in an order that works."""

    control: Control
    indices: tuple[Index, ...]
    outer: Block | None
    states: dict[Ref, Const] = field(default_factory=dict)
    body: list[Statement | Block] = field(default_factory=list)
    computed: dict[Expr, Expr] = field(default_factory=dict)  # from a formula's node to its form in the schedule
    buffered: dict[tuple[Expr, DType], Ref] = field(default_factory=dict)
    is_backward: bool = False

    @property
    def chain(self) -> list[Block]:
        """The loops around the body, from the outside in."""
        return [*self.outer.chain, self] if self.outer else [self]


class LoopBuilder:
    def __init__(
        self,
        formulas: Formulas,
        whole: Collection[Axis],
        taken: tuple[str, ...],
        lengths: Lengths,
        is_split: Callable[[Dot], bool],
        formats: Callable[[Dot], list[DType]],
    ) -> None:
        self._formats = formats  # of the buffers of its operands
        self._is_split = is_split  # whether a product is made of several in bf16
        self.taken = taken  # names that the rest of the kernel has
        self._formulas = formulas
        self._whole = whole
        self._lengths = lengths
        self.names = Names((*taken, *(axis.name for axis in formulas.axes)))
        self.labels: dict[Expr, str] = {}
        self.witnesses: set[Ref] = set()
        self.residues: set[Ref] = set()  # of compensated sums
        self.totals: dict[Expr, Expr] = {}  # the reduction that a state has become once its sweep is over
        self.exchanged: set[Ref] = set()  # operands that every worker needs whole; see `siblings/partials.py`
        self._derived: dict[Expr, str | Expr] = {}
        self._scanned = {each.along for each in formulas.scans}
        self._planner = Planner(formulas, self._is_cut, self._name_for, lengths.is_long)
        if (scatter := formulas.nest.scatter) and formulas.is_in_order:
            self.grid = Block(Control.SEQUENTIAL, tuple(filter(self._is_cut, scatter.indices)), None)
        else:
            self.grid = Block(Control.PARALLEL, self._grid_indices(), None)

    def all_results(self) -> None:
        self._results(self.grid, self._formulas.results)

    def states_only(self, part: Index, names: Names) -> tuple[Fold, dict[Ref, Store]]:
        """Builds just the nest's one sweep, in a grid that has `part` too, and stores its states in new tensors."""
        grid = self.grid
        grid.indices = (*grid.indices, part)
        (fold,) = self._sweeps(grid, [each.body for each in self._formulas.results], finish=False)
        stores = {}
        for state in (state for accumulator in fold.accumulators.values() for state in accumulator.states):
            indices = (*(index for index in grid.indices if index not in state.indices), *state.indices)
            tensor = Tensor(names.fresh(f"{state.name}_parts"), state.stored, tuple(index.axis for index in indices))
            stores[state] = self._stored(grid, Definition(tensor, indices, state))
            grid.body.append(stores[state])
        return fold, stores

    def _stored(self, block: Block, result: Definition, value: Expr | None = None) -> Store:
        """Fills a result's buffer, and returns the statement that stores it."""
        tensor, indices = result.tensor, result.indices
        tile = Ref(self.names.fresh(f"{tensor.name}_tile"), tensor.dtype, indices)
        block.body.append(Assign(tile, self._value(result.body, block) if value is None else value))
        if scatter := self._formulas.nest.scatter:
            values = (self._value(each, block) for each in self._formulas.positions)
            positions = (
                each if isinstance(each, Index | Ref) else self._buffered(each, DType.I32, block, "position")
                for each in values
            )
            return Combine(tensor, indices, tile, scatter.op, tuple(positions))
        return Store(tensor, indices, tile)

    @property
    def remarks(self) -> list[Decision]:
        return [self._remark(each) for each in self._planner.second_sweeps]

    def _is_cut(self, index: Index) -> bool:
        return index.axis not in self._whole

    def _grid_indices(self) -> tuple[Index, ...]:
        """An index that some sweep lacks stays out of the grid, or that sweep would run again for each of its tiles."""
        results = self._formulas.results
        shared = [index for index in results[0].indices if all(index in each.indices for each in results)]
        shared = [index for index in shared if self._is_cut(index) and index not in self._scanned]
        scratch_names = Names()
        trial = Planner(self._formulas, self._is_cut, lambda _, name: scratch_names.fresh(name))
        folds = trial.plan((each.body for each in results), shared, is_done=lambda _: False)
        self._planner.second_sweeps += trial.second_sweeps  # one that ends up in an inner loop is not refused again
        grid = [index for index in shared if all(index in free_in(fold.finish) for fold in folds)]
        grid = grid if folds else self._shared_by_the_bulk(grid)
        grid = [index for index in shared if index in grid or index.axis.size == 1]
        # Cells that differ only in an index that an operand lacks read the same tile of it, so they run back to back.
        operands = [node for node in self._formulas.nodes if isinstance(node, Read) and len(node.free) > 1]
        return tuple(sorted(grid, key=lambda index: sum(index not in each.free for each in operands)))

    def _shared_by_the_bulk(self, grid: list[Index]) -> list[Index]:
        """Nor may most of the work be done again, where it fits one tile and so is no sweep."""
        formulas = self._formulas
        domains = [each.indices for each in formulas.results] + [
            (*each.free, *each.over) for each in formulas.reductions
        ]
        most = max(map(positions_in, domains))
        bulk = {index for each in domains if positions_in(each) == most for index in each}
        return [index for index in grid if index in bulk] or grid

    def _results(self, block: Block, results: list[Definition]) -> None:
        self._sweeps(block, [*(each.body for each in results), *self._formulas.positions])
        looped = [index for each in block.chain for index in each.indices]
        inner: dict[Index, list[Definition]] = {}
        for result in results:
            remaining = [index for index in result.indices if self._is_cut(index) and index not in looped]
            if remaining:
                inner.setdefault(min(remaining, key=self._scanned.__contains__), []).append(result)
            else:
                block.body.append(self._stored(block, result))
        for index, group in inner.items():
            loop = Block(Control.SEQUENTIAL, (index,), block)
            self._results(loop, group)
            block.body.append(loop)

    def _sweeps(self, block: Block, roots: Iterable[Expr], finish: bool = True) -> list[Fold]:
        chain = block.chain
        looped = [index for each in chain for index in each.indices]
        folds = self._planner.plan(roots, looped, lambda node: any(node in each.computed for each in chain))
        for fold in folds:
            loop = Block(Control.SEQUENTIAL, fold.over, block)
            self._derived |= fold.labels
            self.witnesses |= fold.witnesses.difference(fold.finish.values())
            self._step(loop, fold)
            block.body.append(loop)
            block.computed.update({state: state for state in loop.states})
            for reduction, formula in fold.finish.items() if finish else ():
                self.totals |= {formula: reduction} if formula in loop.states else {}
                block.computed[reduction] = self._labelled(self._value(formula, block), reduction)
        return folds

    def _step(self, loop: Block, fold: Fold) -> None:
        self._sweeps(loop, (arg for takes in fold.accumulators for arg in takes.args))
        for takes, accumulator in fold.with_products_last():
            loop.states.update(zip(accumulator.states, combiner_of(takes).identity, strict=True))
            loop.computed.update({state: state for state in accumulator.states})
            update = self._compensated if self._lengths.compensates(takes, fold.over) else self._updated
            for state, value in update(accumulator, self._reduction(takes, loop), loop).items():
                loop.body.append(Update(state, value))
                loop.computed[moved(state)] = value
                self.labels.setdefault(value, f"new_{state.name}")

    def _updated(self, accumulator: Accumulator, tile: Expr, loop: Block) -> dict[Ref, Expr]:
        repaired = [self._value(each, loop) for each in accumulator.repaired]
        if isinstance(tile, Dot):
            repaired = [self._for_matrix_engine(repaired[0], loop)]
        return dict(
            zip(
                accumulator.states,
                accumulator.combined(repaired, parts(tile) if isinstance(tile, Reduce) else [tile]),
                strict=True,
            )
        )

    def _compensated(self, accumulator: Accumulator, tile: Expr, loop: Block) -> dict[Ref, Expr]:
        (state,) = accumulator.states
        residue = Ref(self.names.fresh(f"{state.name}_residue"), state.stored, state.indices)
        self.residues.add(residue)
        loop.states[residue], loop.computed[residue] = Const(0.0), residue
        total, lost = (self._value(multiplied([each, accumulator.repair]), loop) for each in (state, residue))
        terms = [self._value(each, loop) for each in accumulator.shifts]
        terms.append(self._buffered(tile, tile.dtype, loop) if isinstance(tile, Dot) else tile)
        return dict(zip((state, residue), compensated(total, lost, terms), strict=True))

    def _for_matrix_engine(self, repaired: Expr, loop: Block) -> Expr:
        """The matrix engine may scale its own accumulator, but the factor comes to it ready-made."""
        others = {arg: self._buffered(arg, arg.dtype, loop) if arg.args else arg for arg in repaired.args}
        return replace([repaired], others)[repaired]

    def _value(self, formula: Expr, block: Block) -> Expr:
        """The form of a formula that a statement in `block` can use: a buffer, if it is computed further out."""
        home = self._place(formula, block)
        value = home.computed[formula]
        return value if home is block or not value.args else self._buffered(value, value.dtype, home)

    def _place(self, formula: Expr, block: Block) -> Block:
        """Gives each node of a formula to the outermost loop that has its operands, and returns the root's."""
        chain = block.chain

        def home_of(node: Expr) -> Block | None:
            return next((each for each in reversed(chain) if node in each.computed), None)

        for node in postorder([formula], skip=lambda node: home_of(node) is not None):
            if isinstance(node, Index):
                home = next((each for each in chain if node in each.indices), self.grid)
            else:
                home = max(filter(None, map(home_of, node.args)), key=chain.index, default=self.grid)
            home.computed[node] = self._labelled(self._node(node, home), node)
        return home_of(formula) or block

    def _node(self, node: Expr, home: Block) -> Expr:
        match node:
            case Read():
                load = Read(node.tensor, tuple(self._position(arg, home) for arg in node.args))
                tile = Ref(self.names.fresh(f"{node.tensor.name}_tile"), node.tensor.dtype, node.free)
                home.body.append(Assign(tile, load))
                return tile
            case Dot():
                if isinstance(product := self._reduction(node, home), Ref):
                    return product
                if self._formulas.strict_axes.issuperset(index.axis for index in node.over):
                    product = apply("strict", product)  # the mark goes into the matrix stage with it
                return self._buffered(product, node.dtype, home, self._formulas.label(node))
            case Apply("strict", (Dot() as dot,)):
                return self._value(dot, home)
            case Scan():
                return self._scan(node, home)
            case _:
                return with_args(node, (self._value(arg, home) for arg in node.args))

    def _scan(self, node: Scan, home: Block) -> Expr:
        elements = tuple(self._value(each, home) for each in node.elements)
        scan = Scan(node.combiner, (*elements, node.along), node.part, node.is_backward)
        if not self._is_cut(node.along):
            return guarded_scan(scan)
        if scan not in home.computed:
            assert home.indices == (node.along,) and home.control is Control.SEQUENTIAL
            indices, identity = tuple(index for index in scan.free if index is not node.along), scan.combiner.identity
            wanted = (each.part for each in self._formulas.scans if each.combiner == node.combiner)
            name = f"{self._formulas.label(node) or 'scan'}_so_far"
            states = {
                part: Ref(self.names.fresh(name), identity[part].dtype, indices)
                for part in carried_parts(scan.combiner, wanted)
            }
            results, following = carried(scan, states)
            home.states.update({state: identity[part] for part, state in states.items()})
            home.body += itertools.starmap(Update, following.items())
            home.computed.update(zip(scan.parts, results, strict=True))
            home.is_backward = node.is_backward and bool(home.states)
        return home.computed[scan]

    def _reduction(self, node: Reduction, home: Block) -> Expr:
        if isinstance(node, Reduce):
            return rebuild_reduction(node, node.over, (self._value(arg, home) for arg in node.args))
        if self._is_split(node):  # it starts from 0 for each tile, since the matrix engine truncates as it adds
            pairs = (tuple(self._operand(arg, DType.BF16, home) for arg in pair) for pair in operand_pairs(node))
            total = apply_all("add", [Dot(DType.BF16, node.over, pair) for pair in pairs])
            return self._buffered(total, node.dtype, home, self._formulas.label(node) or "product")
        formats = self._formats(node)
        precision = node.precision if formats[0].is_quantised else formats[0]
        return Dot(precision, node.over, tuple(map(self._operand, node.args, formats, [home] * 2)))

    def _operand(self, arg: Expr, precision: DType, block: Block) -> Ref:
        """A buffer in the matrix engine's format, filled as far out as it can be."""
        if is_one_of(arg, f"round_{precision}"):
            arg = arg.args[0]  # the buffer rounds
        home = self._place(arg, block)
        value = home.computed[arg]
        if isinstance(value, Ref) and value.stored is precision:
            return value
        name = value.name if isinstance(value, Ref) else self.labels.get(value) or described(value, self.labels)
        return self._buffered(value, precision, home, f"{name.removesuffix('_tile')}_{precision}")

    def _position(self, arg: Expr, block: Block) -> Expr:
        """The copy engine does integer arithmetic on addresses, and nothing else."""
        if is_one_of(arg, "or_zero"):  # it stays with its load
            return apply("or_zero", self._position(arg.args[0], block))
        value = self._value(arg, block)
        is_plain = all(
            node.dtype is not DType.F32 and not isinstance(node, Reduce | Scan) for node in postorder([value])
        )
        return value if is_plain else self._buffered(value, DType.I32, block)

    def _buffered(self, value: Expr, dtype: DType, home: Block, name: str | None = None) -> Ref:
        if (value, dtype) not in home.buffered:
            tile = Ref(
                self.names.fresh(name or self.labels.get(value) or described(value, self.labels)), dtype, value.free
            )
            home.body.append(Assign(tile, value))
            home.buffered[value, dtype] = tile
        return home.buffered[value, dtype]

    def _labelled(self, value: Expr, formula: Expr) -> Expr:
        derived = self._derived.get(formula, formula)
        if value.args and (label := derived if isinstance(derived, str) else self._formulas.label(derived)):
            self.labels.setdefault(value, label)
        return value

    def _name_for(self, node: Expr, otherwise: str) -> str:
        return self.names.fresh(self._formulas.label(node) or otherwise)

    def _remark(self, second: SecondSweep) -> Decision:
        formulas = self._formulas
        needy, moving = (formulas.label(node) or described(node) for node in (second.reduction, second.moving))
        axes = ", ".join(f"'{index.axis.name}'" for index in second.reduction.over)
        names = {node: label for node in postorder([second.obstacle]) if (label := formulas.label(node))}
        obstacle = format_expr(second.obstacle, names)
        reason = f"{obstacle} cannot be repaired when '{moving}' moves"
        span = formulas.span(second.reduction)
        return Decision(f"'{needy}' needs a second sweep over {axes}", reason, span, kernel=formulas.nest.name)
