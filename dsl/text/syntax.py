"""The syntax tree. Nodes compare by identity, and each knows the place where an error about it should point."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from ...ir.errors import Span


@dataclass(frozen=True, eq=False, slots=True)
class Name:
    text: str
    span: Span


@dataclass(frozen=True, eq=False, slots=True)
class Literal:
    value: bool | int | float
    span: Span


@dataclass(frozen=True, eq=False, slots=True)
class Tuple:
    items: tuple[Expression, ...]
    span: Span


@dataclass(frozen=True, eq=False, slots=True)
class Operation:
    """An operator with its one or two operands. `op` is the IR's name for it, and the span is the operator's."""

    op: str
    operands: tuple[Expression, ...]
    span: Span


@dataclass(frozen=True, eq=False, slots=True)
class Argument:
    keyword: Name | None
    value: Expression


@dataclass(frozen=True, eq=False, slots=True)
class Call:
    function: Expression
    arguments: tuple[Argument, ...]
    span: Span


@dataclass(frozen=True, eq=False, slots=True)
class Type:
    dtype: Name
    axes: tuple[Name, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Parameter:
    name: Name
    type: Type | None
    default: Expression | None


@dataclass(frozen=True, eq=False, slots=True)
class Function:
    """A `def`, or a lambda, which is a function named "lambda" whose body is one `return`."""

    name: str
    parameters: tuple[Parameter, ...]
    result: Type | tuple[Type, ...] | None
    body: tuple[Statement, ...]
    span: Span


@dataclass(frozen=True, eq=False, slots=True)
class Assign:
    """`a = b = value`. `x += y` arrives here as `x = x + y`."""

    targets: tuple[Expression, ...]  # names, or tuples of them
    value: Expression
    span: Span


@dataclass(frozen=True, eq=False, slots=True)
class Return:
    value: Expression
    span: Span


@dataclass(frozen=True, eq=False, slots=True)
class For:
    counter: Name
    axis: Expression
    body: tuple[Statement, ...]
    span: Span


@dataclass(frozen=True, eq=False, slots=True)
class While:
    condition: Expression
    body: tuple[Statement, ...]
    span: Span


@dataclass(frozen=True, eq=False, slots=True)
class If:
    """An `elif` arrives here as an `if` under the `else`."""

    condition: Expression
    body: tuple[Statement, ...]
    orelse: tuple[Statement, ...]
    span: Span


@dataclass(frozen=True, eq=False, slots=True)
class Import:
    file: Name
    names: tuple[tuple[Name, Name], ...]  # each as that file has it, and as this one will
    span: Span


@dataclass(frozen=True, eq=False, slots=True)
class AxisDeclaration:
    name: str
    size: Expression
    span: Span


Expression: TypeAlias = Name | Literal | Tuple | Operation | Call | Function
Statement: TypeAlias = Assign | Return | For | While | If | Function
Declaration: TypeAlias = AxisDeclaration | Assign | Function


def subexpressions(expressions: Iterable[Expression]) -> Iterator[Expression]:
    """Every node of some expressions, from left to right, the bodies of lambdas aside."""
    stack = list(expressions)[::-1]
    while stack:
        yield (node := stack.pop())
        match node:
            case Tuple(items=parts) | Operation(operands=parts):
                stack.extend(reversed(parts))
            case Call():
                stack.extend(argument.value for argument in reversed(node.arguments))
                stack.append(node.function)


def names_in(expressions: Iterable[Expression]) -> list[Name]:
    return [node for node in subexpressions(expressions) if isinstance(node, Name)]


def names_bound(statement: Statement | AxisDeclaration) -> list[Name]:
    """The names that a statement assigns. A `for` keeps its counter to itself."""
    match statement:
        case Assign():
            return names_in(statement.targets)
        case Function() | AxisDeclaration():
            return [Name(statement.name, statement.span)]
        case For() | While():
            counter = statement.counter.text if isinstance(statement, For) else None
            return [name for inner in statement.body for name in names_bound(inner) if name.text != counter]
        case If():
            return [name for inner in (*statement.body, *statement.orelse) for name in names_bound(inner)]
        case Return():
            return []


def returns_in(body: Iterable[Statement]) -> list[Return]:
    """Those under an `if` too."""
    nested = (returns_in((*each.body, *each.orelse)) if isinstance(each, If) else [each] for each in body)
    return [each for statements in nested for each in statements if isinstance(each, Return)]
