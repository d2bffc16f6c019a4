from headrace.plugin import Apply, Const, Expr, Options, Program, Target, apply, rewrite


def cheapen(program: Program, target: Target, options: Options) -> Program:
    return rewrite(program, _cheaper)


def _cheaper(node: Expr) -> Expr | None:
    """An equal expression that costs less, or None."""
    match node:
        case Apply("div", (x, Const(divisor))) if divisor != 0:  # x / c = x * (1 / c)
            return apply("mul", x, Const(1 / divisor))
        case Apply("mul", (Apply("exp", (x,)), Apply("exp", (y,)))):  # exp(x) * exp(y) = exp(x + y)
            return apply("exp", apply("add", x, y))
        case Apply("sqrt", (Apply("mul", (x, y)),)) if x is y:  # sqrt(x * x) = |x|
            return apply("abs", x)
    return None
