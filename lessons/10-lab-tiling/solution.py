import math

from headrace.plugin import (
    Apply,
    Const,
    Definition,
    Dot,
    Expr,
    Index,
    Kernel,
    LoopBuilder,
    Nest,
    Options,
    Program,
    Range,
    Read,
    Reduce,
    Stage,
    Store,
    Target,
    apply,
    fits,
    inlined,
    map_nests,
    nodes,
    reduce,
    replaces,
    substitute,
)

START_BYTES = 256  # what starting a transfer costs, as so many more bytes
Tiles = dict[str, int]  # by the names of the axes


@replaces("tile")
def tile(program: Program, target: Target, options: Options) -> Program:
    return map_nests(program, lambda nest: _tiled(nest, target, dict(options.tile)))


def _tiled(nest: Nest, target: Target, given: Tiles) -> Kernel | None:
    """Halves the tile that is cheapest to halve until the kernel fits, and then undoes the halvings that it can."""
    result, *others = inlined(nest)
    reductions = [node for node in nodes(result.body) if isinstance(node, Reduce | Dot)]
    if others or any(_operation(each) not in ("add", "mul", "max", "min") for each in reductions):
        return None
    indices = [*result.indices, *(index for each in reductions for index in each.over)]
    sizes = {index.axis.name: index.axis.size for index in indices if index.axis.name not in given}

    def kernel(parts: dict[str, int]) -> Kernel:
        tiles = {name: math.ceil(size / parts[name]) for name, size in sizes.items()}
        return _Lowering(tiles | given).grid(result, target).kernel(nest.name)

    parts = dict.fromkeys(sizes, 1)  # into how many each axis is cut
    while not fits(kernel(parts), target):
        if not (finer := [parts | {name: 2 * count} for name, count in parts.items() if count < sizes[name]]):
            return None
        parts = min(finer, key=lambda each: _cost(kernel(each)))
    while True:
        coarser = [parts | {name: count // 2} for name, count in parts.items() if count > 1]
        fitting = [parts, *(each for each in coarser if fits(kernel(each), target))]
        if (best := min(fitting, key=lambda each: _cost(kernel(each)))) is parts:
            return kernel(parts)
        parts = best


def _cost(kernel: Kernel) -> int:
    """The bytes that it moves. A ragged tile takes a whole trip, however little of it is left."""
    total = 0
    for stage, loops in kernel.walk():
        ranges = [each for loop in loops for each in loop.ranges]
        tiles = {each.index: each.tile for each in ranges}
        for statement in stage.statements if isinstance(stage, Stage) else ():
            if isinstance(statement, Store) or isinstance(statement.value, Read):
                elements = math.prod(tiles.get(index, index.axis.size) for index in statement.value.free)
                trips = math.prod(math.ceil(each.index.axis.size / each.tile) for each in ranges)
                total += trips * (4 * elements + START_BYTES)
    return total


def _operation(node: Reduce | Dot) -> str:
    return "add" if isinstance(node, Dot) else node.combiner.name


class _Lowering:
    def __init__(self, tiles: Tiles) -> None:
        self.tiles = tiles
        self.known: dict[tuple[Expr, LoopBuilder], Expr] = {}

    def ranges(self, indices: tuple[Index, ...]) -> list[Range]:
        """An axis that fits in one tile needs no loop."""
        return [Range(each, tile) for each in indices if (tile := self.tiles[each.axis.name]) < each.axis.size]

    def grid(self, result: Definition, target: Target) -> LoopBuilder:
        """An index that some reduction lacks stays out of the grid, or that would run again for each of its tiles."""
        reductions = [node for node in nodes(result.body) if isinstance(node, Reduce | Dot)]
        ranges = self.ranges(result.indices)
        shared = [each for each in ranges if all(each.index in node.free for node in reductions)]
        grid = LoopBuilder(target, shared)
        self.store(result, grid, [each for each in ranges if each not in shared])
        return grid

    def store(self, result: Definition, loop: LoopBuilder, remaining: list[Range]) -> None:
        if not remaining:
            loop.store(result.tensor, result.indices, self.value(result.body, loop))
            return
        with loop.loop(remaining[:1]) as inner:
            self.store(result, inner, remaining[1:])

    def value(self, node: Expr, loop: LoopBuilder) -> Expr:
        """The formula in terms of buffers, whose stages are added to the outermost loop that can have them."""
        home = loop
        while home.outer and not any(each.index in node.free for each in home.ranges):
            home = home.outer
        if (node, home) not in self.known:
            self.known[node, home] = self.lowered(node, home)
        return self.known[node, home]

    def lowered(self, node: Expr, loop: LoopBuilder) -> Expr:
        match node:
            case Read(tensor, positions):
                return loop.buffer(Read(tensor, tuple(self.value(each, loop) for each in positions)))
            case Apply(op, operands):
                return apply(op, *(self.value(each, loop) for each in operands))
            case Reduce() | Dot():
                return self.sweep(node, loop)
        return node

    def sweep(self, node: Reduce | Dot, loop: LoopBuilder) -> Expr:
        if not self.ranges(node.over):
            return loop.buffer(self.one_tile(node, node.over, loop))
        number = 1 + max((each.number for each in (*loop.indices, *node.free)), default=0)
        over = tuple(Index(each.axis, number) if each in loop.indices else each for each in node.over)
        identity = Const(0.0) if isinstance(node, Dot) else node.combiner.identity[0]
        with loop.loop(self.ranges(over)) as inner:
            state = inner.state(identity, node.free, "total" if _operation(node) == "add" else _operation(node))
            inner.update(state, apply(_operation(node), state, self.one_tile(node, over, inner)))
        return state

    def one_tile(self, node: Reduce | Dot, over: tuple[Index, ...], loop: LoopBuilder) -> Expr:
        """The reduction of just the current tile, with these indices in the place of its own."""
        operands = [self.value(substitute(each, dict(zip(node.over, over, strict=True))), loop) for each in node.args]
        if isinstance(node, Dot):
            return Dot(node.precision, over, tuple(loop.buffer(each, node.precision) for each in operands))
        return reduce(node.combiner.name, over, operands[0])
