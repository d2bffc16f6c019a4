import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator

from headrace.plugin import (
    Apply,
    Const,
    Definition,
    Dot,
    DType,
    Expr,
    Index,
    Nest,
    Options,
    Program,
    Read,
    Reduce,
    Target,
    Tensor,
    apply,
    nodes,
    reduce,
    replaces,
    substitute,
)

ZERO, ONE = Const(0.0), Const(1.0)


@replaces("grad")
def reverse(program: Program, target: Target, options: Options) -> Program:
    count, names = len(program.outputs), program.unused_names()
    forward = [each for nest in program.nests for each in nest.definitions]
    backward: list[Definition] = []
    shares: dict[Tensor, list[Expr]] = defaultdict(list)  # of each tensor's cotangent, at its usual indices
    for result, cotangent in zip(program.outputs, program.inputs[-count:], strict=True):
        shares[result].append(Read(cotangent, _indices(result)))

    def cotangent_of(tensor: Tensor) -> Tensor:
        """It is complete once all the tensor's readers have given their shares."""
        total = functools.reduce(functools.partial(apply, "add"), shares[tensor] or [ZERO])
        made = Tensor(names.fresh(f"d_{tensor.name}"), tensor.dtype, tensor.axes)
        backward.append(Definition(made, _indices(tensor), total))
        return made

    for each in reversed(forward):
        if shares[each.tensor]:
            d = Read(cotangent_of(each.tensor), each.indices)
            for read, share in _pulled_back(each.body, Read(each.tensor, each.indices), d, each.indices):
                shares[read.tensor].append(share)
    gradients = tuple(cotangent_of(each) for each in program.inputs[:-count] if each.dtype.is_float)
    nests = (Nest(each.tensor.name, (each,)) for each in backward)
    return dataclasses.replace(program.with_body([*program.body, *nests]), outputs=gradients)


def _indices(tensor: Tensor) -> tuple[Index, ...]:
    return tuple(Index(axis, 0) for axis in tensor.axes)


def _pulled_back(node: Expr, y: Expr, d: Expr, scope: tuple[Index, ...]) -> Iterator[tuple[Read, Expr]]:
    """The share of each read, if `node` has the value `y`, and the cotangent `d` at each position of `scope`."""
    if node.dtype is not DType.F32 or not any(isinstance(each, Read) and each.dtype.is_float for each in nodes(node)):
        return
    match node:
        case Read():
            yield node, _summed(node, d, scope)
        case Apply(op, operands):
            for operand, share in zip(operands, _SHARES[op](d, y, *operands), strict=True):
                yield from _pulled_back(operand, operand, share, scope)
        case Dot(precision, over, (a, b)):
            for one, other in ((a, b), (b, a)):
                summed = tuple(index for index in scope if index not in one.free)
                share = Dot(precision, summed, (d, other)) if summed else apply("mul", d, other)
                yield from _pulled_back(one, one, share, tuple(each for each in (*scope, *over) if each not in summed))
        case Reduce(combiner, over, (x,)) if combiner.name == "add":
            yield from _pulled_back(x, x, d, (*scope, *over))
        case Reduce(combiner, over, (x,)) if combiner.name in ("max", "min"):
            wins = apply("where", apply("eq", x, y), ONE, ZERO)  # ties share equally
            share = apply("mul", wins, apply("div", d, reduce("add", over, wins)))
            yield from _pulled_back(x, x, share, (*scope, *over))
        case Reduce():
            raise NotImplementedError(f"the gradient of '{node.combiner.name}'")


def _summed(read: Read, d: Expr, scope: tuple[Index, ...]) -> Expr:
    """An element that was read at many positions gets the sum of their cotangents."""
    positions = [each for each in read.args if isinstance(each, Index)]
    if len(set(positions)) < len(read.args):
        raise NotImplementedError(f"the gradient of a read of '{read.tensor.name}' at computed positions")
    spread = tuple(index for index in scope if index not in read.args)
    total = reduce("add", spread, d) if spread else d
    return substitute(total, dict(zip(positions, _indices(read.tensor), strict=True)))


def _times(a: Expr, b: Expr) -> Expr:
    return apply("mul", a, b)


def _over(a: Expr, b: Expr) -> Expr:
    return apply("div", a, b)


# From an operation's cotangent d, its value y and its operands, the cotangent of each operand.
_SHARES: dict[str, Callable[..., tuple[Expr, ...]]] = {
    "add": lambda d, y, a, b: (d, d),
    "sub": lambda d, y, a, b: (d, apply("neg", d)),
    "neg": lambda d, y, a: (apply("neg", d),),
    "mul": lambda d, y, a, b: (_times(d, b), _times(d, a)),
    "div": lambda d, y, a, b: (_over(d, b), apply("neg", _over(_times(d, y), b))),
    "exp": lambda d, y, a: (_times(d, y),),
    "log": lambda d, y, a: (_over(d, a),),
    "sqrt": lambda d, y, a: (_over(d, _times(Const(2.0), y)),),
    "tanh": lambda d, y, a: (_times(d, apply("sub", ONE, _times(y, y))),),
    "where": lambda d, y, c, a, b: (ZERO, apply("where", c, d, ZERO), apply("where", c, ZERO, d)),
}
