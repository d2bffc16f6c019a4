"""A `lax.scan` in which each carry goes `h = a * h + b`, elementwise, is no loop: it is a `Scan` for each carry.

The rest of its body is worked out for all the steps at once, under `vmap`. `a` and `b` may read the other carries,
as long as no two read each other.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import jax
from jax.extend.core import Literal, subjaxprs

from ..arrays.graph import Array, constant
from ..arrays.indexing import along, select
from ..arrays.ordered import recurrence
from ..arrays.reductions import reduce
from ..arrays.scalars import apply, where
from ..arrays.views import broadcast_to, iota, placed
from ..imported import CannotImport

_Affine: TypeAlias = tuple[Array, Array]  # `a` and `b`
_Read: TypeAlias = Callable[[Any, Sequence[Array]], list[Array]]  # imports a jaxpr


def as_scans(
    read: _Read, jaxpr: Any, bound: list[Array], initial: list[Array], xs: list[Array], length: int, reverse: bool
) -> list[Array] | None:
    """The last carries and the stacked results; or None, if it is to stay a loop."""
    carries = jaxpr.invars[len(bound) :][: len(initial)]
    following, ys = jaxpr.outvars[: len(initial)], jaxpr.outvars[len(initial) :]
    # A loop that only accumulates is often there to save memory.
    floats = [carry for carry, first in zip(carries, initial, strict=True) if first.dtype.is_float]
    if length < 2 or jaxpr.constvars or jaxpr.effects or _has_control(jaxpr) or not _depends(jaxpr, ys, floats):
        return None
    steps = _Steps(read, jaxpr, bound, xs, length, reverse)
    waiting = list(zip(carries, following, initial, strict=True))
    try:
        while waiting:
            steps.advance()
            if not (solved := next((each for each in waiting if steps.solve(*each)), None)):
                return None
            waiting.remove(solved)
        steps.advance()
        return [*map(steps.last, following), *map(steps.of, ys)]
    except (CannotImport, NotImplementedError):  # the latter is for an operation that `vmap` does not know
        return None


class _Steps:
    """The values of the body that are known so far, each with the steps as its first axis."""

    def __init__(
        self, read: _Read, jaxpr: Any, bound: list[Array], xs: list[Array], length: int, reverse: bool
    ) -> None:
        self._read, self._jaxpr, self._length, self._reverse = read, jaxpr, length, reverse
        self._bound = dict(zip(jaxpr.invars, bound, strict=False))
        self._known = self._bound | dict(zip(reversed(jaxpr.invars), reversed(xs), strict=False))
        self._totals: dict[int, Array] = {}  # the last values of the carries that are sums, which need no prefixes

    def last(self, atom: Any) -> Array:
        return self._totals.get(id(atom)) or select(self.of(atom), 0, 0 if self._reverse else self._length - 1)

    def of(self, atom: Any) -> Array:
        if isinstance(atom, Literal) or atom in self._bound:
            return self._stacked([], [atom])[0]
        return self._known[atom]

    def advance(self) -> None:
        """Works out every equation whose operands are known."""
        ready, made = [], list[Any]()
        for equation in self._jaxpr.eqns:
            if self._known.keys().isdisjoint(equation.outvars) and all(
                self._has(each) or each in made for each in equation.invars
            ):
                ready.append(equation)
                made += (each for each in equation.outvars if type(each).__name__ != "DropVar")
        self._known |= zip(made, self._stacked(ready, made) if made else [], strict=True)

    def solve(self, carry: Any, following: Any, initial: Array) -> bool:
        shape = (self._length, *initial.shape)
        step, first = iota(shape, 0), broadcast_to(initial, shape)
        is_first = apply("eq", step, self._length - 1 if self._reverse else 0)
        if self._has(following):
            states = self.of(following)
        elif form := self._forms(carry, first).get(following):
            a, b = form
            b = b if initial.value == 0 else where(is_first, _combined("add", _combined("mul", a, first), b), b)
            states = self._known[following] = recurrence(a, b, 0, self._reverse)
            if a.value == 1:
                self._totals[id(following)] = reduce("add", b, [0])
        else:
            return False
        before = along(states, {0: apply("add", step, 1 if self._reverse else -1)}, shape)
        self._known[carry] = where(is_first, first, before)
        return True

    def _forms(self, carry: Any, like: Array) -> dict[Any, _Affine]:
        """The values that are affine in the carry."""
        zero, one = (constant(each, like.dtype, like.shape) for each in (0, 1))
        forms = {carry: (one, zero)}

        def form_of(atom: Any) -> _Affine:
            if self._has(atom):
                return zero, placed(known := self.of(atom), like.shape, range(known.rank))
            return forms[atom]

        for equation in self._jaxpr.eqns:
            op, operands = equation.primitive.name.removesuffix("_any"), equation.invars
            varying = [place for place, each in enumerate(operands) if not self._has(each)]
            if op not in ("add", "sub", "neg", "mul", "div", "convert_element_type") or not varying:
                continue
            result, wanted = equation.outvars[0], (carry.aval.shape, carry.aval.dtype)
            if (result.aval.shape, result.aval.dtype) != wanted or any(operands[at] not in forms for at in varying):
                continue
            parts = list(map(form_of, operands))
            if op == "convert_element_type":  # it only makes a weak type strong
                forms[result] = parts[0]
            elif op in ("add", "sub", "neg"):
                a, b = (_combined(op, *each) for each in zip(*parts, strict=True))
                forms[result] = a, b
            elif (op == "mul" and len(varying) == 1) or (varying == [0] and like.dtype.is_float):
                a, b = (_combined(op, each, parts[1 - varying[0]][1]) for each in parts[varying[0]])
                forms[result] = a, b
        return forms

    def _has(self, atom: Any) -> bool:
        return isinstance(atom, Literal) or atom in self._known

    def _stacked(self, equations: list[Any], results: list[Any]) -> list[Array]:
        given, names = list(self._known), self._jaxpr.debug_info.with_unknown_names()
        part = self._jaxpr.replace(invars=given, outvars=results, eqns=equations, debug_info=names)
        axes = [None if each in self._bound else 0 for each in given]
        types = [jax.ShapeDtypeStruct(self._known[each].shape, each.aval.dtype) for each in given]
        function = jax.vmap(functools.partial(jax.core.eval_jaxpr, part, []), tuple(axes), axis_size=self._length)
        return self._read(jax.make_jaxpr(function)(*types), list(self._known.values()))


def _combined(op: str, x: Array, *others: Array) -> Array:
    """A 0 here is a term that is absent, so it stays 0 whatever it is multiplied by."""
    if x.value == 0 and op != "sub":
        return others[0] if op == "add" else x
    return x if op == "add" and others[0].value == 0 else apply(op, x, *others)


def _depends(jaxpr: Any, results: Sequence[Any], sources: Collection[Any]) -> bool:
    reached = set(map(id, sources))
    for equation in jaxpr.eqns:
        reached.update(map(id, equation.outvars) if reached & set(map(id, equation.invars)) else ())
    return not reached.isdisjoint(map(id, results))


def _has_control(jaxpr: Any) -> bool:
    is_here = any(each.primitive.name in ("while", "cond", "scan") for each in jaxpr.eqns)
    return is_here or any(map(_has_control, subjaxprs(jaxpr)))
