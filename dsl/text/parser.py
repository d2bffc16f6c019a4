"""From text to the syntax tree. lark calls one method of `_Builder` for each rule that it finishes."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterable
from importlib import resources
from typing import Any, TypeAlias

from lark import Lark, Transformer, UnexpectedToken, v_args

from ...ir.errors import Error, Source, Span
from ...ir.ops import OPS
from ...ir.text.source import normal_name
from .. import advice
from ..limits import MAX_CONSTANT_BITS, MAX_NESTING, too_deep, too_many_bits
from . import syntax
from .syntax import Expression, Name
from .syntax_errors import syntax_error
from .tokens import Lexeme, tokenize

_BINARY = {op.symbol: name for name, op in OPS.items() if op.symbol} | {"**": "pow"}
_UNARY = {"-": "neg", "~": "not"}

_Block: TypeAlias = tuple[syntax.Statement, ...]
_Line: TypeAlias = syntax.Statement | syntax.Import | tuple[syntax.AxisDeclaration, ...] | Lexeme  # or a docstring
_TopLevel: TypeAlias = tuple[syntax.Declaration | syntax.Import, ...]


def parse_declarations(source: Source) -> _TopLevel:
    """The top level of a file."""
    tokens = tokenize(_lark(), source)
    parser = _lark().parse_interactive()
    for position, token in enumerate(tokens):
        try:
            declarations: _TopLevel = parser.feed_token(token)
        except UnexpectedToken as fault:
            raise syntax_error(tokens, position, fault.expected) from None
    return declarations


@functools.cache
def _lark() -> Lark:
    grammar = resources.files(__package__).joinpath("grammar.lark").read_text(encoding="utf-8")
    return Lark(grammar, parser="lalr", lexer="basic", transformer=_Builder())


@v_args(inline=True)
class _Builder(Transformer[Lexeme, object]):
    def start(self, *lines: _Line) -> _TopLevel:
        declarations: list[syntax.Declaration | syntax.Import] = []
        for line in lines:
            if isinstance(line, syntax.For | syntax.While | syntax.If | syntax.Return):
                raise Error("the top level holds only axes, constants and functions", line.span, "move it into a 'def'")
            if not isinstance(line, Lexeme):
                declarations.extend(line if isinstance(line, tuple) else [line])
        return tuple(declarations)

    def block(self, *lines: _Line) -> _Block:
        for line in lines:
            if isinstance(line, tuple):
                raise Error("axes are declared at the top level", line[0].span, "move this line out of the function")
            if isinstance(line, syntax.Import):
                raise Error("imports stand at the top level", line.span, "move this line out of the function")
        return tuple(line for line in lines if not isinstance(line, Lexeme | tuple | syntax.Import))

    def axes(self, *declarations: syntax.AxisDeclaration) -> tuple[syntax.AxisDeclaration, ...]:
        return declarations

    def axis_size(self, name: Name, size: Expression) -> syntax.AxisDeclaration:
        return syntax.AxisDeclaration(name.text, size, name.span)

    def function(
        self,
        name: Name,
        parameters: tuple[syntax.Parameter, ...],
        result: syntax.Type | tuple[syntax.Type, ...] | None,
        body: _Block,
    ) -> syntax.Function:
        return syntax.Function(name.text, parameters, result, body, name.span)

    def parameters(self, *parameters: syntax.Parameter) -> tuple[syntax.Parameter, ...]:
        _refuse_repeats((parameter.name for parameter in parameters), "parameter")
        return parameters

    lambda_parameters = parameters

    def parameter(self, name: Name, type: syntax.Type | None, default: Expression | None) -> syntax.Parameter:
        return syntax.Parameter(name, type, default)

    def lambda_parameter(self, name: Name, default: Expression | None) -> syntax.Parameter:
        return syntax.Parameter(name, None, default)

    def result_tuple(self, *types: syntax.Type) -> tuple[syntax.Type, ...]:
        return types

    def type(self, dtype: Name, *axes: Expression) -> syntax.Type:
        for axis in axes:
            if not isinstance(axis, Name):
                repair = "declare 'axis rows = 4' at the top level, then write f32[rows]"
                if isinstance(axis, syntax.Literal) and axis.value == 1:
                    repair = advice.BY_NAME
                raise Error("type brackets hold only the names of axes", axis.span, repair)
        return syntax.Type(dtype, tuple(axis for axis in axes if isinstance(axis, Name)))

    def for_loop(self, keyword: Lexeme, counter: Expression, axis: Expression, body: _Block) -> syntax.For:
        if not isinstance(counter, Name):
            raise Error("a 'for' has one counter", counter.span, advice.FOR_LOOP)
        return syntax.For(counter, axis, _loop_body(body), keyword.span)

    def while_loop(self, keyword: Lexeme, condition: Expression, body: _Block) -> syntax.While:
        return syntax.While(condition, _loop_body(body), keyword.span)

    def branches(self, *parts: Any) -> syntax.Statement:
        """A keyword, a condition and a block for each test, and then the block of any `else`."""
        arms = list(zip(parts[0::3], parts[1::3], parts[2::3], strict=False))
        body: _Block = parts[-1] or ()
        if len(arms) > MAX_NESTING:
            raise too_deep("branches", arms[MAX_NESTING][0].span)
        for keyword, condition, block in reversed(arms):
            body = (syntax.If(condition, block, body, keyword.span),)
        return body[0]

    def import_(self, keyword: Lexeme, file: Name, *names: tuple[Name, Name]) -> syntax.Import:
        return syntax.Import(file, names, keyword.span)

    def imported(self, name: Name, alias: Name | None) -> tuple[Name, Name]:
        return name, alias or name

    def assign(self, *sides: Expression) -> syntax.Assign:
        for target in sides[:-1]:
            _check_target(target)
        return syntax.Assign(sides[:-1], sides[-1], sides[0].span)

    def update(self, target: Expression, operator: Lexeme, value: Expression) -> syntax.Assign:
        if not isinstance(target, Name):
            raise Error(f"'{operator}' updates a single name", target.span)
        updated = syntax.Operation(_BINARY[operator.removesuffix("=")], (target, value), operator.span)
        return syntax.Assign((target,), updated, target.span)

    def return_(self, keyword: Lexeme, value: Expression) -> syntax.Return:
        return syntax.Return(value, keyword.span)

    def bare(self, value: Expression) -> None:
        callee = value.function if isinstance(value, syntax.Call) else None
        prints = isinstance(callee, Name) and callee.text == "print"
        repair = advice.for_name("print") if prints else "assign it to a name, or return it"
        raise Error("this value is never used", value.span, repair)

    def tuple_(self, *items: Expression) -> syntax.Tuple:
        return syntax.Tuple(items, _through(items[0].span, items[-1].span))

    def empty_tuple(self, close: Lexeme) -> syntax.Tuple:
        return syntax.Tuple((), close.span)

    def lambda_(self, keyword: Lexeme, parameters: tuple[syntax.Parameter, ...], value: Expression) -> Expression:
        return _shallow(syntax.Function("lambda", parameters, None, (syntax.Return(value, value.span),), keyword.span))

    def comparison(self, left: Expression, operator: Lexeme, right: Expression, *more: Lexeme) -> Expression:
        if more:
            repair = "write (a < b) & (b < c), with the brackets: & and | bind tighter than a comparison"
            raise Error("comparisons cannot be chained", more[0].span, repair)
        return syntax.Operation(_BINARY[operator], (left, right), operator.span)

    def binary(self, left: Expression, operator: Lexeme, right: Expression) -> Expression:
        return syntax.Operation(_BINARY[operator], (left, right), operator.span)

    def power(self, base: Expression, operator: Lexeme, exponent: Expression) -> Expression:
        return _shallow(syntax.Operation("pow", (base, exponent), operator.span))

    def unary(self, operator: Lexeme, operand: Expression) -> Expression:
        return operand if operator == "+" else _shallow(syntax.Operation(_UNARY[operator], (operand,), operator.span))

    def call(self, function: Expression, *rest: syntax.Argument | Lexeme) -> syntax.Call:
        arguments = tuple(argument for argument in rest if isinstance(argument, syntax.Argument))
        _refuse_repeats((argument.keyword for argument in arguments if argument.keyword), "argument")
        for earlier, later in itertools.pairwise(arguments):
            if earlier.keyword and not later.keyword:
                repair = f"move it forward; or, to compare, write {earlier.keyword.text} == ..."
                raise Error("an argument by position follows one by keyword", later.value.span, repair)
        close = rest[-1]
        assert isinstance(close, Lexeme)
        return syntax.Call(function, arguments, _through(function.span, close.span))

    def argument(self, value: Expression) -> syntax.Argument:
        return syntax.Argument(None, value)

    def keyword_argument(self, keyword: Name, value: Expression) -> syntax.Argument:
        return syntax.Argument(keyword, value)

    def name(self, token: Lexeme) -> Name:
        return Name(normal_name(token.value), token.span)

    def truth(self, token: Lexeme) -> syntax.Literal:
        return syntax.Literal(token == "True", token.span)

    def number(self, token: Lexeme) -> syntax.Literal:
        text = token.replace("_", "").lower()
        base = {"0x": 16, "0o": 8, "0b": 2}.get(text[:2], 10)
        if base == 10 and not text.isdigit():
            return syntax.Literal(float(text), token.span)
        digits = (text if base == 10 else text[2:]).lstrip("0") or "0"
        # The length is tested first because Python refuses to convert thousands of digits.
        if len(digits) > MAX_CONSTANT_BITS or int(digits, base).bit_length() > MAX_CONSTANT_BITS:
            raise too_many_bits(token.span)
        return syntax.Literal(int(digits, base), token.span)


def _through(first: Span, last: Span) -> Span:
    if last.line != first.line:
        return first
    return dataclasses.replace(first, width=last.column + last.width - first.column)


def _refuse_repeats(names: Iterable[Name], what: str) -> None:
    seen: set[str] = set()
    for name in names:
        if name.text in seen:
            raise Error(f"the {what} '{name.text}' appears twice", name.span, "remove or rename one")
        seen.add(name.text)


def _check_target(target: Expression) -> None:
    if isinstance(target, syntax.Tuple):
        for item in target.items:
            _check_target(item)
    elif not isinstance(target, Name):
        raise Error("only a name, or a tuple of names, can be assigned", target.span, "to compare, write ==")


def _loop_body(body: _Block) -> _Block:
    for statement in syntax.returns_in(body):
        repair = "assign to a name bound before the loop, and return that after it"
        raise Error("a loop cannot hold a 'return'", statement.span, repair)
    return body


def _shallow(node: Expression) -> Expression:
    """Limits the nesting that needs no brackets: `- - x`, `a ** b ** c` and `lambda: lambda: x`."""
    inner = node
    for _ in range(MAX_NESTING + 1):
        match inner:
            case syntax.Operation(op="neg" | "not" | "pow", operands=(*_, last)):
                inner = last
            case syntax.Function(body=(syntax.Return(value=last),)):
                inner = last
            case _:
                return node
    raise too_deep("operators", node.span)
