"""Elaborating the entry: its inputs, their sample values, its body and its results."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence

from ..ir.errors import Error, Span
from ..ir.expr import Expr, Index, indices_of
from ..ir.graph import Definition, Nest
from ..ir.program import Loop, Program, Step
from ..ir.types import Axis, DType, Names, Tensor
from ..ir.walk import Substitution, postorder, reads_in, scans_in
from .builder import GraphBuilder
from .builtins.scatter import as_reduction
from .calls import Argument
from .evaluator import Evaluator
from .linking import File
from .promotion import element_as
from .signature import Parameter
from .tasks import run
from .text import syntax
from .toplevel import evaluate_files, prelude_scope
from .values import Constant, Number, Scope, axes_of, describe, dtype_of, format_axes, format_type, read

_STEPS_PER_NODE = 10  # substituting into an expression node takes about as long as this many steps of the evaluator


def elaborate_entry(
    file: File,
    entry: syntax.Function,
    parameters: Sequence[Parameter],
    results: Sequence[Parameter],
    sizes: Mapping[str, int],
    constants: Mapping[str, Constant],
) -> Program:
    graph = GraphBuilder(file.axis_names().values(), entry.span)
    evaluator = Evaluator(graph, prelude_scope())
    outer, axes = run(evaluate_files(evaluator, file, sizes, constants))

    def tensor(declared: Parameter) -> Tensor:
        return Tensor(declared.name, declared.dtype, tuple(axes[name] for name in declared.axes))

    inputs, outputs = tuple(map(tensor, parameters)), tuple(map(tensor, results))
    graph.names = Names(tuple(tensor.name for tensor in (*inputs, *outputs)))
    scope = Scope(outer)
    reason = ("a sample input cannot use a parameter", "build it from constants, size, index and uniform")
    sample_scope = Scope(outer, absent={tensor.name: reason for tensor in inputs})
    samples = []
    for parameter, input_ in zip(entry.parameters, inputs, strict=True):
        scope.bind(parameter.name, read(input_))
        if parameter.default:
            samples.append(_sample(evaluator, input_, parameter.default, sample_scope))

    returned = run(evaluator.enter(entry, scope))
    for output, result in zip(outputs, _split_results(entry, returned, len(outputs)), strict=True):
        graph.store(output, _checked_result(result, output), result.span)
    program = Program(entry.name, tuple(axes.values()), inputs, outputs, (), tuple(samples), span=entry.span)
    return program.with_body(graph.region.close(), graph.remarks)


def _split_results(entry: syntax.Function, returned: Argument, count: int) -> list[Argument]:
    parts = returned.parts()
    if len(parts) != count:
        message = f"'{entry.name}' declares {count} result{'s' * (count != 1)}, but returns {describe(returned.value)}"
        raise Error(message, returned.span, "declare one type for each result, as in -> (f32[rows], i32)")
    written = next(each.value for each in syntax.returns_in(entry.body) if each.value.span is returned.span)
    if isinstance(written, syntax.Tuple) and len(written.items) == count:
        return [dataclasses.replace(part, span=item.span) for part, item in zip(parts, written.items, strict=True)]
    return parts


def _checked_result(result: Argument, output: Tensor) -> Number:
    value = result.number()
    if set(axes_of(value)) != set(output.axes):
        message = f"the result is declared {format_type(output.dtype, output.axes)}, but this is {describe(value)}"
        raise Error(message, result.span, f"{_repair_for_axes(axes_of(value), output.axes)}, or change the declaration")
    _refuse_float_for_integer(value, output, "result", result.span)
    return value


def _repair_for_axes(found: tuple[Axis, ...], declared: tuple[Axis, ...]) -> str:
    extra, missing = [axis for axis in found if axis not in declared], [axis for axis in declared if axis not in found]
    repair = f"sum(..., over={_as_over(extra)})" if extra else "..."
    repair = f"repeat it with full({repair}, over={_as_over(missing)})" if missing else f"reduce it, as in {repair}"
    # In NumPy, `x + y` lines up any two axes of one length, and `x @ x.T` tells two uses of one axis apart.
    for old, new in itertools.product(extra or found, missing or declared):
        if old.size == new.size:
            renaming = f"rename(..., {old.name}, {new.name})"
            return f"write {renaming}" if extra and missing else f"give one operand {renaming}, or {repair}"
    return repair


def _as_over(axes: Sequence[Axis]) -> str:
    return axes[0].name if len(axes) == 1 else f"({', '.join(axis.name for axis in axes)})"


def _refuse_float_for_integer(value: Number, tensor: Tensor, role: str, span: Span) -> None:
    if tensor.dtype.computed is DType.I32 and dtype_of(value).is_float:
        message = f"the {role} is declared {tensor.dtype}, but this is a float: {describe(value)}"
        raise Error(message, span, f"truncate it with cast(..., {tensor.dtype}), or declare a float")


def _sample(evaluator: Evaluator, tensor: Tensor, node: syntax.Expression, scope: Scope) -> Definition:
    """A parameter's default, as one expression: its patterns are built on the side, and then inlined."""
    graph, span = evaluator.graph, node.span
    with graph.scratch() as region:
        value = Argument(run(evaluator.evaluate(node, scope)), span).number()
    if extra := [axis for axis in axes_of(value) if axis not in tensor.axes]:
        message = f"the sample for '{tensor.name}' has the axis '{extra[0].name}', which its type lacks"
        raise Error(message, span, f"the type's axes are {format_axes(tensor.axes)}")
    _refuse_float_for_integer(value, tensor, "parameter", span)

    inlined = _Metered(lambda body: graph.budget.count_steps(_STEPS_PER_NODE * len(list(postorder([body]))), span))
    bodies, scanned = list[Expr](), set[Tensor]()
    for step in region.close():
        if not isinstance(step, Nest):
            raise Error(f"a sample input cannot hold {_control_in(step)}", span, "pass this input as an array")
        for part in step.definitions:
            inlined[part.tensor] = part.indices, as_reduction(part, step.scatter) if step.scatter else part.body
            scanned.update([part.tensor] if scans_in([part.body]) or scanned.intersection(step.reads) else [])
        bodies += step.expressions
    element = element_as(value, tensor.dtype, span)
    if any(each.tensor in scanned and each.args != each.free for each in reads_in([element, *bodies])):
        raise Error(
            "a sample input cannot gather from a Scan, sort it or reshape it", span, "pass this input as an array"
        )
    body = Substitution(inlined)(element, {})
    return Definition(tensor, indices_of(tensor.axes), body, span)


def _control_in(step: Step) -> str:
    return "an 'if' on a tensor" if isinstance(step, Loop) and step.is_branch else "a loop"


class _Metered(dict[Tensor, tuple[tuple[Index, ...], Expr]]):
    """Definitions that charge for each use: reading each at two different positions doubles the work every time."""

    def __init__(self, charge: Callable[[Expr], None]) -> None:
        super().__init__()
        self._charge = charge

    def __getitem__(self, tensor: Tensor) -> tuple[tuple[Index, ...], Expr]:
        indices, body = super().__getitem__(tensor)
        self._charge(body)
        return indices, body
