"""`Reduce`: by a built-in operation, by position of the extreme, or by the user's own function."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NoReturn

from ...ir.combiners import guarded
from ...ir.errors import Error
from ...ir.expr import (
    BUILTIN_COMBINERS,
    Combiner,
    Const,
    Expr,
    Index,
    Reduce,
    apply,
    builtin_combiner,
    indices_of,
    side,
)
from ...ir.types import LARGEST_SIZE, Axis, DType
from ...ir.walk import reads_in
from .. import advice
from ..calls import Argument, Call, SizeError
from ..promotion import arithmetic_type, element_as, join, promote
from ..tasks import Task
from ..values import Builtin, Number, Operand, Value, any_from_inputs, constant_in, describe, dtype_of

_IDENTITIES = {"add": 0, "mul": 1, "max": -math.inf, "min": math.inf}


def _reduce(call: Call) -> Task[Value]:
    op = call["op"].function()
    operands = [part.number() for part in call["x"].parts()]
    present = call.graph.joint_axes(operands, call.span)
    over = call["over"].axes_among(present)
    is_tuple = isinstance(call["x"].value, tuple)

    parts: list[tuple[DType, Expr]]
    if isinstance(op, Builtin) and op.name in ("argmax", "argmin"):
        parts = [_position_of_extreme(call, op.name, over)]
    elif isinstance(op, Builtin) and op.name in BUILTIN_COMBINERS and has_usual_identity(call, op.name):
        parts = [_by_builtin(call, op.name, over)]
    else:
        combiner, dtypes, elements = yield own_combiner(call, operands)
        parts = list(zip(dtypes, _reduced(combiner, over, elements), strict=True))

    axes = tuple(axis for axis in present if axis not in over)
    results = [
        (call.result_name(number if is_tuple else None), Operand(dtype, axes, element, any_from_inputs(operands)))
        for number, (dtype, element) in enumerate(parts)
    ]
    stored = call.graph.nest(results, call.span)
    return tuple(stored) if is_tuple else stored[0]


def has_usual_identity(call: Call, op: str) -> bool:
    """`max` with `init=0` is a fair reduction of magnitudes, but a sum would count its `init` once for each tile."""
    if "init" not in call.arguments or constant_in(call["init"].value) == _IDENTITIES[op]:
        return True
    if op in ("add", "mul"):
        repair = "leave init= out, and combine the result with that value afterwards"
        raise Error(f"init= is the identity, which for '{op}' is {_IDENTITIES[op]}", call["init"].span, repair)
    return False


def _by_builtin(call: Call, op: str, over: tuple[Axis, ...]) -> tuple[DType, Expr]:
    x = call["x"].number()
    working = arithmetic_type(dtype_of(x).widened)
    combiner = builtin_combiner(op, working.computed)
    (element,) = _reduced(combiner, over, [element_as(x, working, call.span)])
    if dtype_of(x) is DType.BOOL and op in ("max", "min"):
        # Not `!= 0`: over an empty axis `max` gives the lowest i32, and that must come back as False.
        return DType.BOOL, apply("gt", element, Const(0))
    return working, element


def _position_of_extreme(call: Call, op: str, over: tuple[Axis, ...]) -> tuple[DType, Expr]:
    x = call["x"].number()
    if len(over) != 1:
        raise Error(f"'{op}' takes one axis", call["over"].span, "merge(x, (a, b), c) makes one axis of two")
    if "init" in call.arguments:
        raise Error(f"'{op}' takes no init=", call["init"].span, "leave it out")
    if over[0].size == 0:
        raise SizeError(f"'{op}' has no answer over '{over[0].name}', which is empty", call["over"].span)
    working = arithmetic_type(dtype_of(x)).computed
    position = Index(over[0], 0)
    pairs = (element_as(x, working, call.span), position)
    return DType.I32, Reduce(_extreme_combiner(op, working), (position,), pairs, 1)


def _extreme_combiner(op: str, dtype: DType) -> Combiner:
    """Keeps the better of two (value, position) pairs. The order on pairs is total, so any grouping agrees."""
    a, a_position, b, b_position = (side(which, *part) for which in (0, 1) for part in enumerate((dtype, DType.I32)))
    better = apply("gt" if op == "argmax" else "lt", a, b)
    tied = apply("eq", a, b)
    if dtype.is_float:
        a_is_nan, b_is_nan = apply("ne", a, a), apply("ne", b, b)
        better = apply("or", better, apply("and", a_is_nan, apply("not", b_is_nan)))
        tied = apply("or", tied, apply("and", a_is_nan, b_is_nan))
    keep_a = apply("or", better, apply("and", tied, apply("lt", a_position, b_position)))
    # The identity's position is past every real one, so it loses even a tie at infinity.
    identity = (*builtin_combiner(op.removeprefix("arg"), dtype).identity, Const(LARGEST_SIZE))
    return Combiner(op, identity, (apply("where", keep_a, a, b), apply("where", keep_a, a_position, b_position)))


def own_combiner(call: Call, operands: list[Number]) -> Task[tuple[Combiner, list[DType], tuple[Expr, ...]]]:
    """The user's function, the types of its parts, and the operands in those types."""
    identities = _identities(call)
    dtypes = [promote(pair) for pair in zip(operands, identities, strict=True)]
    while True:  # the function may widen the state, as adding two bools does; types only widen, so this ends
        merged: list[Number] = yield _merge_symbolically(call, dtypes)
        widened = [
            join([dtype, promote([_symbol(0, 0, dtype), part])]) for dtype, part in zip(dtypes, merged, strict=True)
        ]
        if widened == dtypes:
            break
        dtypes = widened

    def elements(numbers: Sequence[Number]) -> tuple[Expr, ...]:
        return tuple(element_as(number, dtype, call.span) for number, dtype in zip(numbers, dtypes, strict=True))

    merges = elements(merged)
    if reads_in(merges) or any(merge.free for merge in merges):
        message = f"the function of a {call.name} may use only its two arguments and constants"
        raise Error(message, call["op"].span, f"apply other tensors before or after the {call.name}")
    name = call["op"].function().name
    name = (
        "combine" if name == "lambda" else f"own_{name}" if name in (*BUILTIN_COMBINERS, "argmax", "argmin") else name
    )
    identity = tuple(element for element in elements(identities) if isinstance(element, Const))
    return Combiner(name, identity, merges), dtypes, elements(operands)


def _identities(call: Call) -> list[Number]:
    name = call["op"].function().name
    if "init" not in call.arguments:
        repair = "add init=, the value that changes nothing"
        if name in ("sum", "mean", "variance", "logsumexp") and call.name == "Reduce":
            repair = (
                "write Reduce(add, x, over=axis)" if name == "sum" else f"write {name}(x, over=axis), with no Reduce"
            )
        raise Error(f"a {call.name} by '{name}' needs its identity", call["op"].span, repair)
    init = call["init"]
    _check_like_operand(call, init, "init= must be")
    for part in init.parts():
        if constant_in(part.value) is None:
            raise Error(f"an identity is a constant, not {describe(part.value)}", init.span)
    return [part.number() for part in init.parts()]


def _merge_symbolically(call: Call, dtypes: list[DType]) -> Task[list[Number]]:
    """What the user's function makes of two states of these types."""
    place = call["op"].span
    states = [tuple(_symbol(which, part, dtype) for part, dtype in enumerate(dtypes)) for which in (0, 1)]
    arguments = [Argument(state if isinstance(call["x"].value, tuple) else state[0], place) for state in states]
    with call.graph.scalar_function():
        merged = Argument((yield call.invoke(call["op"].function(), arguments, place)), place)
    _check_like_operand(call, merged, "the function must give")
    return [part.number() for part in merged.parts()]


def _symbol(which: int, part: int, dtype: DType) -> Operand:
    return Operand(dtype, (), side(which, part, dtype.computed))


def _check_like_operand(call: Call, given: Argument, demand: str) -> None:
    x = call["x"].value
    if isinstance(x, tuple) != isinstance(given.value, tuple) or len(given.parts()) != len(call["x"].parts()):
        wanted = describe(x) if isinstance(x, tuple) else "one number"
        raise Error(f"{demand} {wanted}, like the operand, not {describe(given.value)}", given.span)
    if not given.parts():
        raise Error("there is nothing to reduce in an empty tuple", call["x"].span)


def _reduced(combiner: Combiner, over: tuple[Axis, ...], elements: Sequence[Expr]) -> list[Expr]:
    if not over:
        return list(elements)
    # The result lacks the reduced axes, so their usual indices are free to be bound.
    return [guarded(Reduce(combiner, indices_of(over), tuple(elements), part)) for part in range(len(elements))]


def _only_in_reduce(call: Call) -> NoReturn:
    raise Error(f"'{call.name}' is an operation of Reduce, not a function", call.span, advice.for_misused(call.name))


REDUCTIONS = (
    Builtin("Reduce", ("op", "x", "over", "init"), _reduce, optional=("init",)),
    *(Builtin(name, ("x", "over"), _only_in_reduce, optional=("over",)) for name in ("argmax", "argmin")),
)
