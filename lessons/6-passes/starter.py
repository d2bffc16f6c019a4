from headrace.plugin import Apply, Expr, Options, Program, Target, rewrite


def cheapen(program: Program, target: Target, options: Options) -> Program:
    return rewrite(program, _cheaper)


def _cheaper(node: Expr) -> Expr | None:
    """An equal expression that costs less, or None."""
    match node:
        case Apply("neg", (Apply("neg", (x,)),)):  # -(-x) = x
            return x
    return None
