"""Python's layout rules, between lark's lexer and its parser: indentation, and lines that go on inside brackets."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterator

from lark import Lark, Token, UnexpectedCharacters

from ...ir.errors import Error, Source, Span
from ..limits import MAX_NESTING, too_deep

FOREIGN = "FOREIGN"  # text that no rule accepts, so the parser stops there unless it has met an earlier mistake
_CLOSER = {"(": ")", "[": "]"}


class Lexeme(Token):
    """A token that knows its file."""

    __slots__ = ("source",)
    source: Source

    @property
    def span(self) -> Span:
        return Span(self.source, self.line or 1, self.column or 1, max(1, len(self.partition("\n")[0])))


def tokenize(lexer: Lark, source: Source) -> list[Lexeme]:
    """The tokens as the grammar wants them. They end with `$END`, or early with a `FOREIGN` one."""
    tokens: list[Lexeme] = []
    brackets: list[Lexeme] = []
    margins: list[str] = []
    line_start = 0  # where in `tokens` the current logical line begins
    for token in _lex(lexer, source):
        if token.type == "_NEWLINE":
            if not brackets and len(tokens) > line_start:
                tokens.append(token)
                line_start = len(tokens)
            continue
        if len(tokens) == line_start:
            tokens.extend(_indent(token, margins))
            line_start = len(tokens)
        elif len(tokens) == line_start + 1 and tokens[-1] == "axis" and token.type not in ("EQUAL", "UPDATE", "COMMA"):
            tokens[-1].type = "_AXIS"  # a keyword only here, so that a parameter may be called `axis`
        tokens.append(token)
        if token.type == FOREIGN:
            return tokens
        _match_bracket(token, brackets)
    if brackets:
        raise Error(f"this '{brackets[-1]}' is never closed", brackets[-1].span, f"add '{_CLOSER[brackets[-1]]}'")
    last = tokens[-1] if tokens else _lexeme("$END", "", source, 0, 1, 1)
    return tokens + [_marker("_DEDENT", last)] * (len(margins) - 1) + [_marker("$END", last)]


def _lex(lexer: Lark, source: Source) -> Iterator[Lexeme]:
    try:
        for token in lexer.lex(source.text + "\n"):
            is_foreign = token.type == "NAME" and (keyword.iskeyword(token) or not token.isidentifier())
            kind = FOREIGN if is_foreign else token.type
            yield _lexeme(kind, token.value, source, token.start_pos, token.line, token.column)
    except UnexpectedCharacters as fault:
        yield _lexeme(FOREIGN, fault.char, source, fault.pos_in_stream, fault.line, fault.column)


def _lexeme(kind: str, text: str, source: Source, position: int | None, line: int | None, column: int | None) -> Lexeme:
    lexeme = Lexeme(kind, text, position, line, column)
    lexeme.source = source
    return lexeme


def _marker(kind: str, at: Lexeme) -> Lexeme:
    return _lexeme(kind, "", at.source, at.start_pos, at.line, at.column)


def _indent(first: Lexeme, margins: list[str]) -> list[Lexeme]:
    """The blocks that open or close before a line's first token. `margins` has the indentation of each open block."""
    end = first.start_pos or 0
    margin = re.sub(r"[^\t]", " ", first.source.text[end - first.span.column + 1 : end].replace("\f", ""))
    if not margins:
        margins.append(margin)  # a program inside a Python string may be indented as a whole
    if margin in margins:
        closed = len(margins) - 1 - margins.index(margin)
        del margins[len(margins) - closed :]
        return [_marker("_DEDENT", first) for _ in range(closed)]
    if margin.startswith(margins[-1]):
        if len(margins) > MAX_NESTING + 1:  # the file and a function's body come before any loop
            raise too_deep("blocks", first.span)
        margins.append(margin)
        return [_marker("_INDENT", first)]
    if set(margin + margins[-1]) == {" ", "\t"}:
        raise Error("the indentation mixes tabs and spaces", first.span, "indent a block with only one of them")
    raise Error("this indentation matches no enclosing block", first.span, "line it up with an earlier line")


def _match_bracket(token: Lexeme, brackets: list[Lexeme]) -> None:
    if token.value in _CLOSER:
        if len(brackets) == MAX_NESTING:
            raise too_deep("brackets", token.span)
        brackets.append(token)
    elif token.value in (")", "]"):
        if not brackets:
            raise Error(f"this '{token}' closes nothing", token.span, "remove it, or add the opening bracket")
        opener = brackets.pop()
        if _CLOSER[opener] != token.value:
            message = f"this '{token}' does not match the '{opener}' at {opener.span}"
            raise Error(message, token.span, f"close that with '{_CLOSER[opener]}'")
