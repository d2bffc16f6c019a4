"""`Scan` and `TopK`: the patterns to which the order of an axis matters."""

from __future__ import annotations

from ...ir.errors import Error
from ...ir.expr import BUILTIN_COMBINERS, Const, Expr, Index, Ranked, Scan, apply, scan
from ...ir.types import Axis, DType
from ..calls import Call, SizeError
from ..promotion import arithmetic_type, as_operand, element_as
from ..tasks import Task
from ..values import Builtin, Operand, Value, any_from_inputs, constant_in, describe, dtype_of
from .reductions import has_usual_identity, own_combiner
from .views import element_at


def _scan(call: Call) -> Task[Value]:
    op, is_tuple = call["op"].function(), isinstance(call["x"].value, tuple)
    operands = [part.number() for part in call["x"].parts()]
    axes = call.graph.joint_axes(operands, call.span)
    along, is_backward = Index(_one_axis(call, axes), 0), _is_backward(call)

    parts: list[tuple[DType, Expr]]
    if isinstance(op, Builtin) and op.name in ("argmax", "argmin"):
        raise Error(f"a Scan cannot go by '{op.name}'", call["op"].span, "scan (x, index(axis)) by a function of yours")
    if isinstance(op, Builtin) and op.name in BUILTIN_COMBINERS and has_usual_identity(call, op.name):
        x = call["x"].number()
        working = arithmetic_type(dtype_of(x).widened)
        parts = [(working, scan(op.name, along, element_as(x, working, call.span), is_backward))]
        if dtype_of(x) is DType.BOOL and op.name in ("max", "min"):
            parts = [(DType.BOOL, apply("gt", parts[0][1], Const(0)))]
    else:
        combiner, dtypes, elements = yield own_combiner(call, operands)
        parts = list(zip(dtypes, Scan(combiner, (*elements, along), 0, is_backward).parts, strict=True))

    results = [
        (call.result_name(number if is_tuple else None), Operand(dtype, axes, element, any_from_inputs(operands)))
        for number, (dtype, element) in enumerate(parts)
    ]
    stored = call.graph.nest(results, call.span)
    return tuple(stored) if is_tuple else stored[0]


def _is_backward(call: Call) -> bool:
    given = call.arguments.get("reverse")
    if given and not isinstance(constant_in(given.value), bool):
        raise Error(f"reverse= is True or False, not {describe(given.value)}", given.span)
    return bool(given and constant_in(given.value))


def _top_k(call: Call) -> Value:
    """The values are a `Gather` by the positions, and get their gradient as one."""
    x, graph = as_operand(call["x"].number(), call.span), call.graph
    if isinstance(count := call["into"].value, int):
        repair = f"declare 'axis top = {count}', and write into=top"
        raise Error(f"into= is an axis, not {describe(count)}", call["into"].span, repair)
    over, into = _one_axis(call, x.axes), call["into"].axis()
    if into in x.axes and into != over:
        raise Error(f"the operand already has the axis '{into.name}'", call["into"].span, "declare another one")
    if into.size > over.size:
        message = f"'{over.name}' has {over.size} elements, fewer than the {into.size} of '{into.name}'"
        raise SizeError(message, call["into"].span)
    axes, candidate = tuple(into if axis == over else axis for axis in x.axes), Index(over, int(into == over))
    keys = element_at(x, {over: candidate}, call)
    keys = apply("to_i32", keys) if x.dtype is DType.BOOL else keys
    ranked = Operand(DType.I32, axes, Ranked((candidate,), (keys, Index(into, 0))), x.from_inputs)
    positions = Operand(DType.I32, axes, graph.alone(call.result_name(1), ranked, call.span), x.from_inputs)
    values = Operand(x.dtype, axes, element_at(x, {over: positions.element}, call), x.from_inputs)
    return graph.pattern(call.result_name(0), values, call.span), positions


def _one_axis(call: Call, present: tuple[Axis, ...]) -> Axis:
    over = call["over"].axes_among(present)
    if len(over) != 1:
        raise Error(f"{call.name} takes one axis", call["over"].span, "merge(x, (a, b), c) makes one axis of two")
    return over[0]


ORDERED = (
    Builtin("Scan", ("op", "x", "over", "init", "reverse"), _scan, optional=("init", "reverse")),
    Builtin("TopK", ("x", "over", "into"), _top_k),
)
