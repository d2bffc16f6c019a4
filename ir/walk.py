"""Walking and rewriting expressions. Nothing here recurses: a fused nest can be thousands of nodes deep."""

from __future__ import annotations

from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Mapping
from typing import TypeAlias, TypeVar, assert_never

from .expr import Apply, Const, Dot, Expr, Index, Ranked, Read, Reduce, Reduction, Ref, Scan, TileEnd, apply, free_in
from .types import Tensor

Key = TypeVar("Key", bound=Hashable)
Answer = TypeVar("Answer")


def postorder(roots: Iterable[Expr], skip: Callable[[Expr], bool] | None = None) -> Iterator[Expr]:
    """Each node once, after its operands. A node that `skip` accepts is left out, with all that only it leads to."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        elif node not in seen and not (skip and skip(node)):
            seen.add(node)
            if node.args:
                stack += [(node, True), *[(arg, False) for arg in reversed(node.args)]]
            else:
                yield node


def solve(visit: Callable[[Key], Generator[Key, Answer, Answer]], key: Key, answers: dict[Key, Answer]) -> Answer:
    """Memoised recursion on a stack of our own: where `visit` would call itself, it yields the argument instead."""
    stack = [] if key in answers else [(key, visit(key))]
    reply = None
    while stack:
        current, visitor = stack[-1]
        try:
            wanted = visitor.send(reply)  # type: ignore[arg-type]  # a generator starts on None
        except StopIteration as done:
            reply = answers[current] = done.value
            stack.pop()
        else:
            reply = answers.get(wanted)
            if wanted not in answers:
                stack.append((wanted, visit(wanted)))
    return answers[key]


def with_args(node: Expr, args: Iterable[Expr]) -> Expr:
    match node:
        case Apply():
            return apply(node.op, *args)
        case Read():
            return Read(node.tensor, tuple(args))
        case Reduce() | Dot():
            return rebuild_reduction(node, node.over, args)
        case Scan():
            return Scan(node.combiner, tuple(args), node.part, node.is_backward)
        case Ranked():
            return Ranked(node.over, tuple(args))
        case Const() | Index() | Ref() | TileEnd():
            return node
        case _:
            assert_never(node)


def rebuild_reduction(node: Reduction, over: tuple[Index, ...], args: Iterable[Expr]) -> Reduction:
    if isinstance(node, Dot):
        return Dot(node.precision, over, tuple(args))
    return Reduce(node.combiner, over, tuple(args), node.part)


def rewrite(roots: Iterable[Expr], rule: Callable[[Expr], Expr]) -> dict[Expr, Expr]:
    """What each node becomes when `rule` is applied from the leaves up."""
    new: dict[Expr, Expr] = {}
    for node in postorder(roots):
        new[node] = rule(with_args(node, [new[arg] for arg in node.args]))
    return new


def replace(roots: Iterable[Expr], replacements: Mapping[Expr, Expr]) -> dict[Expr, Expr]:
    """What each node becomes when the given ones are swapped out. Bound indices get no care: see `Substitution`."""
    new = dict(replacements)
    for node in postorder(roots, skip=replacements.__contains__):
        new[node] = with_args(node, [new[arg] for arg in node.args])
    return new


def reads_in(roots: Iterable[Expr]) -> list[Read]:
    return [node for node in postorder(roots) if isinstance(node, Read)]


def scans_in(roots: Iterable[Expr]) -> list[Scan]:
    return [node for node in postorder(roots) if isinstance(node, Scan)]


def refs_in(roots: Iterable[Expr]) -> list[Ref]:
    return [node for node in postorder(roots) if isinstance(node, Ref)]


def unused_indices(like: Iterable[Index], taken: Iterable[Index]) -> tuple[Index, ...]:
    """For each index, the lowest-numbered one of its axis that is not taken."""
    chosen, avoided = [], set(taken)
    for index in like:
        number = 0
        while Index(index.axis, number) in avoided:
            number += 1
        chosen.append(Index(index.axis, number))
        avoided.add(chosen[-1])
    return tuple(chosen)


_Instance: TypeAlias = tuple[Expr, tuple[Expr, ...]]  # a node, and what stands for each of its free indices


class Substitution:
    """Puts expressions in the place of free indices, and the bodies of `inlined` tensors in the place of their reads.

    This is how indices are unified along the graph's edges. Each reduction is given the lowest-numbered indices that
    capture nothing, so two reductions that differ only in the names of their indices become the same node.
    `instead` may give another expression for a read, before that is inlined.
    """

    def __init__(
        self,
        inlined: Mapping[Tensor, tuple[tuple[Index, ...], Expr]] | None = None,
        instead: Callable[[Read], Expr | None] = lambda _: None,
    ) -> None:
        self._instead = instead
        self._inlined = inlined or {}
        self._answers: dict[_Instance, Expr] = {}
        self.origins: dict[Expr, Tensor] = {}  # the inlined tensor that each new expression is an element of
        self._bodies = {body: tensor for tensor, (_, body) in reversed(list(self._inlined.items())) if body.args}

    def __call__(self, expr: Expr, mapping: Mapping[Index, Expr]) -> Expr:
        return solve(self._visit, _instance(expr, mapping), self._answers)

    def _visit(self, instance: _Instance) -> Generator[_Instance, Expr, Expr]:
        node, values = instance
        mapping = dict(zip(node.free, values, strict=True))
        if isinstance(node, Index):
            return mapping[node]
        over: tuple[Index, ...] = ()
        if isinstance(node, Reduce | Dot | Ranked):
            over = unused_indices(node.over, taken=free_in(values))
            mapping.update(zip(node.over, over, strict=True))
        args = []
        for arg in node.args:
            args.append((yield _instance(arg, mapping)))
        if isinstance(node, Read) and (other := self._instead(Read(node.tensor, tuple(args)))):
            return (yield _instance(other, {}))
        if isinstance(node, Read) and node.tensor in self._inlined:
            indices, body = self._inlined[node.tensor]
            return (yield _instance(body, dict(zip(indices, args, strict=True))))
        new = rebuild_reduction(node, over, args) if isinstance(node, Reduce | Dot) else with_args(node, args)
        new = Ranked(over, new.args) if isinstance(new, Ranked) else new
        if origin := self._bodies.get(node) or self.origins.get(node):
            self.origins.setdefault(new, origin)
        return new


def _instance(node: Expr, mapping: Mapping[Index, Expr]) -> _Instance:
    return node, tuple(mapping.get(index, index) for index in node.free)
