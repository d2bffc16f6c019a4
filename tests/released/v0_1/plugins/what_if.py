"""Passes that ask what a program would give if it were a little different, so that their work shows in the values."""

from headrace.plugin import Apply, Const, Dot, Expr, Index, Options, Program, Read, Reduce, Target, apply, rewrite


def mirror(program: Program, target: Target, options: Options) -> Program:
    """Reads `x` backwards along `col`."""

    def mirrored(position: Expr) -> Expr:
        if isinstance(position, Index) and position.axis.name == "col":
            return apply("sub", Const(position.axis.size - 1), position)
        return position

    def rule(node: Expr) -> Expr | None:
        if isinstance(node, Read) and node.tensor.name == "x":
            return Read(node.tensor, tuple(map(mirrored, node.args)))
        return None

    return rewrite(program, rule)


def magnitudes(program: Program, target: Target, options: Options) -> Program:
    """Takes every maximum and every sum of products over absolute values."""

    def rule(node: Expr) -> Expr | None:
        if isinstance(node, Reduce) and node.combiner.name == "max":
            return Reduce(node.combiner, node.over, _absolute(node.args), node.part)
        if isinstance(node, Dot):
            return Dot(node.precision, node.over, _absolute(node.args))
        return None

    return rewrite(program, rule)


def reciprocals(program: Program, target: Target, options: Options) -> Program:
    """x / c = x * (1 / c), which changes no value."""

    def rule(node: Expr) -> Expr | None:
        match node:
            case Apply("div", (x, Const(value) as divisor)) if value != 0:
                return apply("mul", x, apply("div", Const(1.0), divisor))
        return None

    return rewrite(program, rule)


def _absolute(operands):
    return tuple(Apply("abs", (each,)) for each in operands)
