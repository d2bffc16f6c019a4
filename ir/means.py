"""Makes the mean of equal values that very value.

before:  nest total:  total = sum(x)                                                          mean = total / 7
after:   nest total:  total = sum(x);  total_mean = where(min(x) == max(x), min(x), total / 7)     mean = total_mean

No order of adding can do that: there may be no f32 total that gives the value back when it is divided. And a mean that
is off by its last bit is far from harmless, since a norm divides the difference by a spread that is no larger.
It is part of a program's meaning, so the reference applies it, as `simplify` does.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from .expr import Apply, Const, Dot, Expr, Read, Reduce, apply, is_one_of, positions_in, reduce
from .graph import Definition, Nest
from .program import Program, Step, all_steps, is_plain_nest, map_steps
from .types import DType, Tensor
from .walk import postorder, reads_in, replace


def with_exact_means(program: Program) -> Program:
    nests = filter(is_plain_nest, all_steps(program.body))
    definitions = {each.tensor: each for nest in nests for each in nest.definitions if each.stored}
    names, means, exact = program.unused_names(), dict[Tensor, Definition](), dict[Expr, Expr]()
    spread, unrooted = _spread_axes(definitions), set(_not_under_a_root(program))
    readers = Counter(tensor for each in definitions.values() for tensor in set(each.reads))
    for node in postorder(each for nest in program.nests for each in nest.expressions):
        read, count = _as_quotient(node)
        if not (read and (total := definitions.get(read.tensor)) and _is_sum_of(count, total.body)):
            continue
        may_meet_it = all(readers[each] > 1 for each in total.reads)
        if may_meet_it or (node in unrooted and _is_free_to_compare(total.body, definitions, spread)):
            if read.tensor not in means:
                mean = Tensor(names.fresh(f"{read.tensor.name}_mean"), DType.F32, read.tensor.axes)
                means[read.tensor] = dataclasses.replace(total, tensor=mean, body=_mean(total))
            exact[node] = Read(means[read.tensor].tensor, read.args)

    def changed(step: Step) -> Step:
        if not isinstance(step, Nest):
            return step
        step = step.with_expressions(replace(step.expressions, exact))
        pairs = ((each, *([means[each.tensor]] if each.tensor in means else [])) for each in step.definitions)
        return dataclasses.replace(step, definitions=tuple(each for pair in pairs for each in pair))

    return program.with_body(map_steps(program.body, changed)) if means else program


def _as_quotient(node: Expr) -> tuple[Read | None, float]:
    match node:
        case Apply("div", (Read() as total, Const(count))):
            return total, count
        case Apply("mul", (Read() as total, Const(share)) | (Const(share), Read() as total)) if share:
            return total, 1 / share
    return None, 0


def _is_sum_of(count: float, total: Expr) -> bool:
    is_sum = isinstance(total, Reduce) and total.combiner.name == "add" and total.dtype is DType.F32
    return is_sum and count > 1 and math.isclose(positions_in(getattr(total, "over", ())), count, rel_tol=2**-24)


def _mean(total: Definition) -> Expr:
    assert isinstance(total.body, Reduce)
    least, greatest = (reduce(op, total.body.over, total.body.args[0]) for op in ("min", "max"))
    quotient = apply("div", Read(total.tensor, total.indices), Const(float(positions_in(total.body.over))))
    return apply("where", apply("eq", least, greatest), least, quotient)


def _not_under_a_root(program: Program) -> Iterator[Expr]:
    """The nodes whose last bits may matter. A mean of squares, which only goes into a square root, is not one."""
    steps = list(all_steps(program.body))
    wanted = {*program.outputs, *(tensor for step in steps if not is_plain_nest(step) for tensor in step.reads)}
    wanted.update(carry.next for step in steps for carry in getattr(step, "carried", ()))
    for nest in reversed([step for step in steps if isinstance(step, Nest)]):
        for definition in reversed(nest.definitions):
            if definition.tensor in wanted or nest.scatter:
                nodes = list(postorder(nest.expressions if nest.scatter else [definition.body], skip=_is_root))
                wanted.update(node.tensor for node in nodes if isinstance(node, Read))
                yield from nodes


def _is_root(node: Expr) -> bool:
    return is_one_of(node, "sqrt", "rsqrt")


def _spread_axes(definitions: Mapping[Tensor, Definition]) -> Mapping[Tensor, set[str]]:
    """For each value, the axes of the reductions that it takes in elementwise, as a softmax does those of its total."""
    spread: defaultdict[Tensor, set[str]] = defaultdict(set)
    for tensor, definition in definitions.items():
        if reductions := [node for node in postorder([definition.body]) if isinstance(node, Reduce | Dot)]:
            spread[tensor] = {index.axis.name for node in reductions for index in node.over}
            spread[tensor] -= {axis.name for axis in tensor.axes}
        else:
            spread[tensor] = set().union(*(spread[each] for each in definition.reads))
    return spread


def _is_free_to_compare(
    total: Expr, definitions: Mapping[Tensor, Definition], spread: Mapping[Tensor, set[str]]
) -> bool:
    """Whether its terms can be compared as they go by: not those of a matrix product, nor of a later sweep."""
    assert isinstance(total, Reduce)
    (operand,), axes = total.args, {index.axis.name for index in total.over}
    if any(not axes.isdisjoint(spread[read.tensor]) for read in reads_in([operand])):
        return False
    match definitions[operand.tensor].body if isinstance(operand, Read) and operand.tensor in definitions else operand:
        case Apply("mul", (left, right)):
            return set(left.free) <= set(right.free) or set(right.free) <= set(left.free)
    return True
