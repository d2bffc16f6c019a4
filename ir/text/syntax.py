"""From the text of a `.hrir` file to a syntax tree, and the helpers for reading one."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator
from importlib import resources
from typing import Any, Protocol

from lark import Lark, Token, UnexpectedInput, UnexpectedToken
from lark.indenter import DedentError, Indenter

from ..errors import Error, Source, Span
from .characters import pasted_character
from .printer import FORMAT_VERSIONS
from .source import normal_name


class Node(Protocol):
    """A lark tree. The grammar fixes which of its children are tokens, which are trees, and which may be None."""

    data: str
    children: list[Any]

    @property
    def meta(self) -> Any: ...

    def iter_subtrees(self) -> Iterable[Node]: ...


_DEEPEST_NESTING = 100
_TOKEN_NAMES = {"_NL": "the end of the line", "_INDENT": "an indented line", "_DEDENT": "the end of the block"}


class _Blocks(Indenter):
    NL_type = "_NL"
    INDENT_type = "_INDENT"
    DEDENT_type = "_DEDENT"
    OPEN_PAREN_types = ["LPAR", "LSQB"]  # noqa: RUF012 (lark's interface)
    CLOSE_PAREN_types = ["RPAR", "RSQB"]  # noqa: RUF012
    tab_len = 8

    def handle_NL(self, token: Token) -> Iterator[Token]:
        self.latest = token
        yield from super().handle_NL(token)
        if len(self.indent_level) > _DEEPEST_NESTING:
            raise DedentError(f"blocks are nested more than {_DEEPEST_NESTING} deep")


@functools.cache
def _grammar() -> tuple[Lark, _Blocks]:
    blocks = _Blocks()
    text = resources.files(__package__).joinpath("hrir.lark").read_text(encoding="utf-8")
    return Lark(text, parser="lalr", postlex=blocks, propagate_positions=True), blocks


def syntax_tree(source: Source) -> Node:
    _check_version(source)
    grammar, blocks = _grammar()
    try:
        return grammar.parse(source.text.rstrip() + "\n")
    except DedentError as error:
        message = str(error) if "nested" in str(error) else "this line's indentation matches no block around it"
        raise Error(message, Span(source, blocks.latest.end_line or 1, 1)) from None
    except UnexpectedInput as error:
        span = Span(source, max(error.line or 1, 1), max(error.column or 1, 1))
        if pasted := pasted_character(source, span.line):
            raise pasted from None
        if not isinstance(error, UnexpectedToken):
            raise Error("this character has no meaning here", span) from None
        found = _TOKEN_NAMES.get(error.token.type, repr(str(error.token)) if error.token else "the end of the file")
        expected = sorted(_describe(grammar, name) for name in error.accepts or error.expected)
        repair = f"expected {' or '.join(expected)}" if len(expected) < 5 else None
        raise Error(f"unexpected {found.removeprefix('the ').removeprefix('an ')}", span, repair) from None


def _check_version(source: Source) -> None:
    """Comes before parsing, since another version may have another grammar."""
    found = re.search(r"^[ \t]*hrir[ \t]+([^\s#]+)", source.text, re.MULTILINE)
    if found and found[1] not in map(str, FORMAT_VERSIONS):
        span = Span(source, source.text.count("\n", 0, found.start()) + 1, found.start(1) - found.start() + 1)
        message = (
            f"this Headrace reads versions {FORMAT_VERSIONS[0]} to {FORMAT_VERSIONS[-1]} of the IR, not {found[1]}"
        )
        repair = None if found[1].isdigit() else "a version is a whole number, as in: hrir 1"
        raise pasted_character(source, span.line) or Error(message, span, repair)


def _describe(grammar: Lark, terminal: str) -> str:
    if terminal in _TOKEN_NAMES or terminal.startswith("$"):
        return _TOKEN_NAMES.get(terminal, "the end of the file")
    pattern = grammar.get_terminal(terminal).pattern
    return repr(pattern.value) if pattern.type == "str" else terminal.lower()


def span_of(source: Source, node: Node | Token) -> Span:
    place: Any = node if isinstance(node, Token) else node.meta
    width = place.end_column - place.column if place.end_line == place.line else 1
    return Span(source, place.line, place.column, width)


def name_of(token: Token) -> str:
    return normal_name(token.strip("`"))
