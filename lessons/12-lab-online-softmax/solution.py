import math

from headrace.plugin import (
    Apply,
    Const,
    Definition,
    Dot,
    Expr,
    Kernel,
    LoopBuilder,
    Nest,
    Options,
    Program,
    Range,
    Read,
    Reduce,
    Target,
    apply,
    fits,
    inlined,
    map_nests,
    nodes,
    replaces,
    rewrite,
)

Tiles = dict[str, int]  # by the names of the axes


@replaces("tile")
def online(program: Program, target: Target, options: Options) -> Program:
    return map_nests(program, lambda nest: _in_one_sweep(nest, target, dict(options.tile)))


def _in_one_sweep(nest: Nest, target: Target, given: Tiles) -> Kernel | None:
    result, *others = inlined(nest)
    formula = rewrite(result.body, _divided_late)
    peaks = [node for node in nodes(formula) if isinstance(node, Reduce) and node.combiner.name == "max"]
    if others or len(peaks) != 1 or len(peaks[0].over) != 1:
        return None
    (peak,), (swept,) = peaks, peaks[0].over
    sums = [node for node in nodes(formula) if isinstance(node, Reduce | Dot) and peak in nodes(*node.args)]
    if swept in result.indices or not sums or not all(_is_repairable(each, peak) for each in sums):
        return None
    tiles = {index.axis.name: index.axis.size for index in (*peak.free, swept)}
    free = [name for name in tiles if name not in given]
    tiles |= given
    while not fits(kernel := _kernel(nest.name, result, formula, peak, sums, tiles, target), target):
        longest = max(free, key=tiles.__getitem__, default=None)
        if longest is None or tiles[longest] == 1:
            return None
        tiles[longest] = math.ceil(tiles[longest] / 2)
    return kernel


def _divided_late(node: Expr) -> Expr | None:
    """sum(a / t * v) = sum(a * v) / t, if t is the same all along the sum."""
    match node:
        case Dot(precision, over, (Apply("div", (a, t)), v) | (v, Apply("div", (a, t)))) if {*over}.isdisjoint(t.free):
            return apply("div", Dot(precision, over, (a, v)), t)
    return None


def _is_repairable(node: Reduce | Dot, peak: Reduce) -> bool:
    """Whether it sums, along the peak's axis, exp(x - peak) times factors that do not depend on the peak."""
    if node.over != peak.over or (isinstance(node, Reduce) and node.combiner.name != "add"):
        return False
    match [factor for each in node.args for factor in _factors(each) if peak in nodes(factor)]:
        case [Apply("exp", (Apply("sub", (x, subtracted)),))]:
            return subtracted is peak and peak not in nodes(x)
    return False


def _factors(node: Expr) -> list[Expr]:
    is_product = isinstance(node, Apply) and node.op == "mul"
    return [factor for each in node.args for factor in _factors(each)] if is_product else [node]


def _kernel(
    name: str, result: Definition, formula: Expr, peak: Reduce, sums: list[Reduce | Dot], tiles: Tiles, target: Target
) -> Kernel:
    (swept,) = peak.over
    grid = LoopBuilder(target, [Range(each, tiles[each.axis.name]) for each in result.indices if each in peak.free])
    known: dict[Expr, Expr] = {}

    def value(node: Expr, loop: LoopBuilder) -> Expr:
        """The formula in terms of buffers. What does not vary along the sweep is made before it."""
        home = loop if swept in node.free else grid
        if node not in known:
            match node:
                case Read(tensor, positions):
                    known[node] = home.buffer(Read(tensor, tuple(value(each, home) for each in positions)))
                case Apply("exp", (x,)):  # dear, and read by every sum
                    known[node] = home.buffer(apply("exp", value(x, home)))
                case Apply(op, operands):
                    known[node] = apply(op, *(value(each, home) for each in operands))
                case Reduce() | Dot():
                    known[node] = home.buffer(one_tile(node, home))
                case _:
                    known[node] = node
        return known[node]

    def one_tile(node: Reduce | Dot, loop: LoopBuilder) -> Expr:
        operands = tuple(value(each, loop) for each in node.args)
        if isinstance(node, Dot):
            return Dot(node.precision, node.over, tuple(loop.buffer(each, node.precision) for each in operands))
        return Reduce(node.combiner, node.over, operands, node.part)

    with grid.loop([Range(swept, tiles[swept.axis.name])]) as sweep:
        highest = sweep.state(Const(-math.inf), peak.free, "peak")
        old, new = sweep.advance(highest, apply("max", highest, one_tile(peak, sweep)))
        known[peak] = pivot = apply("finite", new)  # or a tile that is all masked would give -inf - -inf
        repair = sweep.buffer(apply("exp", apply("sub", apply("finite", old), pivot)), name="repair")
        states: dict[Expr, Expr] = {peak: highest}
        for each in sums:
            states[each] = total = sweep.state(Const(0.0), each.free, "mixed" if isinstance(each, Dot) else "total")
            sweep.update(total, apply("add", apply("mul", total, repair), one_tile(each, sweep)))
    known |= states
    grid.store(result.tensor, result.indices, value(formula, grid))
    return grid.kernel(name)
