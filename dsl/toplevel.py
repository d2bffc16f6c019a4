"""The scopes around every function: the built-in names, the prelude, and the file's axes, constants and functions."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from importlib import resources

from ..ir.errors import Error, Span
from ..ir.types import LARGEST_SIZE, Axis, DType
from .builtins.ordered import ORDERED
from .builtins.patterns import PATTERNS
from .builtins.reductions import REDUCTIONS
from .builtins.scalars import SCALAR_FUNCTIONS
from .builtins.scatter import SCATTERS
from .builtins.views import VIEWS
from .calls import Argument, SizeError
from .evaluator import PRELUDE, Evaluator, axis_as_size
from .linking import File
from .tasks import Task
from .text import syntax
from .text.parser import parse_declarations
from .text.source import make_source
from .values import Binding, Closure, Constant, Deferred, Operand, Scope, Value, constant_in, describe


@functools.cache
def prelude_scope() -> Scope:
    builtins: dict[str, Value] = {"inf": math.inf, "nan": math.nan, "pi": math.pi}
    builtins |= {dtype.value: dtype for dtype in DType}
    builtins |= {
        function.name: function for function in (*SCALAR_FUNCTIONS, *PATTERNS, *REDUCTIONS, *ORDERED, *SCATTERS, *VIEWS)
    }
    scope = Scope(Scope(None, {name: Binding(value, None) for name, value in builtins.items()}))
    text = resources.files(__package__).joinpath(PRELUDE).read_text(encoding="utf-8")
    for function in parse_declarations(make_source(PRELUDE, text)):
        assert isinstance(function, syntax.Function), "the prelude holds only functions"
        scope.bindings[function.name] = Binding(Closure(function, scope), function.span)
    return scope


def evaluate_files(
    evaluator: Evaluator, main: File, sizes: Mapping[str, int], constants: Mapping[str, Constant]
) -> Task[tuple[Scope, dict[str, Axis]]]:
    """The scope of the main file, and the axes of all. An imported constant is overridden in its own file."""
    scopes, axes, names = dict[File, Scope](), dict[str, Axis](), main.axis_names()
    for file in main.files:
        given = {
            each.name: constants[name] for name, each in main.origins.items() if name in constants and each.file is file
        }
        top = _TopLevel(evaluator, names, sizes, given)
        imported = ((name, each) for name, each in file.origins.items() if each.file is not file)
        top.scope.bindings |= {name: scopes[each.file].bindings[each.name] for name, each in imported}
        yield top.evaluate(file.declarations)
        scopes[file] = top.scope
        axes |= top.axes
    return scopes[main], {name: axes[name] for name in names.values()}


class _TopLevel:
    """Evaluates a file's lines in order, and a later one early if an earlier one needs its value."""

    def __init__(
        self,
        evaluator: Evaluator,
        axis_names: Mapping[syntax.AxisDeclaration, str],
        sizes: Mapping[str, int],
        constants: Mapping[str, Constant],
    ) -> None:
        self.scope = Scope(prelude_scope())
        self.axes: dict[str, Axis] = {}
        self._evaluator, self._axis_names, self._sizes, self._constants = evaluator, axis_names, sizes, constants
        self._axis_order: dict[str, int] = {}
        self._started: set[syntax.Declaration] = set()

    def evaluate(self, declarations: Sequence[syntax.Declaration]) -> Task[None]:
        for position, declaration in enumerate(declarations):
            if isinstance(declaration, syntax.Function):
                self.scope.bindings[declaration.name] = Binding(Closure(declaration, self.scope), declaration.span)
                continue
            if isinstance(declaration, syntax.AxisDeclaration):
                self._axis_order[declaration.name] = position
            for name in syntax.names_bound(declaration):
                if name.text not in self.scope.bindings:
                    self.scope.bind(name, Deferred(functools.partial(self._settle, declaration)))
        for declaration in declarations:
            if not isinstance(declaration, syntax.Function) and declaration not in self._started:
                yield self._settle(declaration, declaration.span)

    def _settle(self, declaration: syntax.AxisDeclaration | syntax.Assign, use: Span) -> Task[None]:
        if declaration in self._started:
            raise Error(f"this value is defined in terms of itself, at {declaration.span}", use)
        self._started.add(declaration)
        with self._evaluator.graph.scratch() as region:
            yield self._assign(declaration) if isinstance(declaration, syntax.Assign) else self._declare(declaration)
        if region.steps:
            raise _tensor_at_top_level(declaration.span)

    def _assign(self, statement: syntax.Assign) -> Task[None]:
        yield self._evaluator.execute([statement], self.scope)
        for name in syntax.names_bound(statement):
            value = yield self._evaluator.evaluate(name, self.scope)
            own = constant_in(value)
            if isinstance(value, Operand) and own is None:
                raise _tensor_at_top_level(name.span)
            if name.text in self._constants:
                if own is None:
                    raise Error(f"'{name.text}' is {describe(value)}, and only a number can be overridden", name.span)
                given = self._constants[name.text]
                # Giving 30 for `cap = 30.0` should not turn the arithmetic around it into integer arithmetic.
                self.scope.bind(name, float(given) if isinstance(own, float) else given)

    def _declare(self, declaration: syntax.AxisDeclaration) -> Task[None]:
        name = self._axis_names[declaration]
        size = self._sizes[name] if name in self._sizes else (yield self._default_size(declaration))
        self.axes[name] = Axis(name, size)
        self.scope.bindings[declaration.name] = Binding(self.axes[name], declaration.span)

    def _default_size(self, declaration: syntax.AxisDeclaration) -> Task[int]:
        name, node = declaration.name, declaration.size
        mentioned = syntax.names_in([node])
        for other in mentioned:
            if self._axis_order.get(other.text, -1) > self._axis_order[name]:
                message = f"the size of '{name}' uses the axis '{other.text}', which is declared later"
                raise Error(message, other.span, f"declare '{other.text}' first")
        value = yield self._evaluator.evaluate(node, Scope(self.scope, axes_are_sizes=True))
        size = axis_as_size(Argument(value, node.span)).value
        if not isinstance(size, int) or isinstance(size, bool):
            repair = "write a whole number, and divide with //"
            raise Error(f"the size of '{name}' is an integer, not {describe(size)}", node.span, repair)
        if not 0 <= size <= LARGEST_SIZE:
            kind = SizeError if mentioned else Error
            raise kind(f"the size of '{name}' is {size}, and sizes go from 0 to {LARGEST_SIZE}", node.span)
        return size


def _tensor_at_top_level(span: Span) -> Error:
    return Error("the top level holds constants, not tensors", span, "compute it inside a function")
