"""Explains why the parser stopped. Most often it has met Python that the language does not have."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Sequence

from ...ir.errors import Error
from ...ir.text.characters import pasted_character, unexpected_character
from .. import advice
from .subscripts import repair_for_subscript
from .tokens import FOREIGN, Lexeme

# Words and signs that the grammar does not have.
_SYNTAX = advice.table(
    ("and &&", "write (a) & (b), with the brackets"),
    ("or ||", "write (a) | (b), with the brackets"),
    ("not !", "write ~(a), with the brackets"),
    ("if ?", "choose between values with where(condition, a, b), or start a line with 'if'"),
    ("elif else", "line it up with its 'if', right after that block"),
    ("is", "compare with == or !="),
    ("import from as", f"{advice.NO_IMPORT}; 'from layers import rope' takes a name from layers.hr"),
    ("@", str(advice.RECIPES["matmul"])),
    ("break continue", "a loop runs its whole body; put the test in the condition of a 'while'"),
    ("None", "write a number; no operand needs a new axis, since they line up by axis name"),
    ("...", "write it out; a type names every axis, as in f32[rows, cols]"),
    (":=", "assign on a line of its own"),
    ("{", "a block is indented after ':', and a tuple is written (a, b)"),
    ("class", "write functions with 'def'"),
    ("global nonlocal", "pass the value in, and return the new one"),
    ("yield", "write 'return'"),
    ("assert", "remove this line; the compiler checks every axis"),
    ("async await del except finally raise try with", "a body holds assignments, 'for', 'while', 'if' and 'return'"),
)
_OPENINGS = ("def", "for", "while", "if", "elif", "else")
_SUBMODULES = ("linalg", "random", "nn", "functional", "special", "lax", "numpy")
_TYPE = "a type is written f32[rows, cols], with the names of axes, and several results as (f32[rows], i32)"


def syntax_error(tokens: Sequence[Lexeme], position: int, expected: Collection[str]) -> Error:
    """Explains why the parser could not take the token at `position`, where it would have taken one of `expected`."""
    token = tokens[position]
    before = tokens[position - 1] if position else token
    return (
        pasted_character(token.source, token.span.line)
        or _bad_import(token, before)
        or _foreign_word(token, before)
        or _attribute(token)
        or _bad_character(token)
        or _foreign_form(token, before, _callee(tokens[:position]))
        or _misplaced(token, before, expected)
    )


def _bad_character(token: Lexeme) -> Error | None:
    if token.type != FOREIGN or token.isidentifier():
        return None
    if token.value in ("'", '"'):
        return Error("this string is never closed", token.span, "add the closing quotes")
    if token.value == "\\":
        return Error("a '\\' continues a line only at its very end", token.span, "remove what follows it")
    offset = next(at for at, char in enumerate(token) if not ("_" * min(at, 1) + char).isidentifier())
    span = dataclasses.replace(token.span, column=token.span.column + offset, width=1)
    return unexpected_character(token[offset], span)


def _bad_import(token: Lexeme, before: Lexeme) -> Error | None:
    if before.value == "import" and token.value == "*":
        return Error("'*' has no meaning here", token.span, "name each function, constant or axis that you need")
    if not re.fullmatch(r"from\s+\w*", _line(token)[: token.span.column - 1]):
        return None
    repair = advice.for_module(before) or "write 'from layers import rope' for layers.hr, beside this file"
    return Error("an import names a file with no folder, suffix or quotes", token.span, repair)


def _foreign_word(token: Lexeme, before: Lexeme) -> Error | None:
    doubled = before + token
    if doubled in _SYNTAX and before.start_pos == (token.start_pos or 0) - 1 and len(before) == 1:
        return Error(f"'{doubled}' has no meaning here", dataclasses.replace(before.span, width=2), _SYNTAX[doubled])
    word = "..." if token and _rest_of_line(token).startswith("...") else token.value
    if word == "@" and (before is token or not before.strip()):
        return Error("there are no decorators", token.span, "remove this line")
    if _line(token).startswith("if __name__"):
        span = dataclasses.replace(token.span, column=1, width=2)
        return Error("a program is not run as a script", span, "remove this block; 'headrace run' calls the entry")
    if (before.value, word) == ("else", "if"):
        return Error("'else if' has no meaning here", token.span, "write elif")
    return Error(f"'{word}' has no meaning here", token.span, _SYNTAX[word]) if word in _SYNTAX else None


def _attribute(token: Lexeme) -> Error | None:
    found = re.match(rf"(?:\.(?:{'|'.join(_SUBMODULES)})(?=\.))*\.\s*(\w+)", _rest_of_line(token))
    if token.value != "." or not found:
        return None
    message = f"'{found[0]}' has no meaning here: there are no modules, methods or attributes"
    repair = advice.for_name(found[1]) or "call a plain function: one of the language's, or a 'def' of your own"
    return Error(message, dataclasses.replace(token.span, width=len(found[0])), repair)


def _foreign_form(token: Lexeme, before: Lexeme, callee: str) -> Error | None:
    """In `einsum("ij,jk", x, y)` and `stack([x, y])` it is the function that has to go, so its repair comes first."""
    instead = advice.for_name(callee) if callee in ("einsum", "print", "array", "concatenate", "stack") else None
    if token.value in ("[", "(", ":") and _is_in_annotation(token):
        return Error(f"invalid syntax: unexpected '{token}'", token.span, _TYPE)
    if token.value == "[" and before.type in ("NAME", "CLOSE"):
        return Error("indexing with [...] has no meaning here", token.span, repair_for_subscript(_rest_of_line(token)))
    if token.value == "for" or (token.value == "[" and re.search(r"\bfor\b", _rest_of_line(token))):
        return Error("there are no comprehensions", token.span, "write Map(f, x), or a 'for' loop on its own line")
    if token.value == "[":
        return Error("there are no lists", token.span, instead or "write a tuple, (a, b); arrays come in as parameters")
    if token.type == "STRING":
        repair = instead or "write axes, types and inf without quotes"
        return Error("a string can only be a docstring", token.span, repair)
    if token.value in ("*", "**") and before.value in ("(", ","):
        repair = "write out each argument or parameter"
        return Error(f"unpacking with '{token}' has no meaning here", token.span, repair)
    return None


def _callee(earlier: Sequence[Lexeme]) -> str:
    """The word before the innermost bracket that is still open."""
    depth = 0
    for position in range(len(earlier) - 1, 0, -1):
        depth += (earlier[position] == ")") - (earlier[position] == "(")
        if depth < 0:
            return str(earlier[position - 1])
    return ""


def _is_in_annotation(token: Lexeme) -> bool:
    start = _line(token)[: token.span.column - 1]
    return bool(re.search(r"(^\s*def [^)]*\w:|->) *\(?\w+(\[[\w, ]*)?$", start[-200:]))


def _line(token: Lexeme) -> str:
    return token.source.text.split("\n")[token.span.line - 1]


def _rest_of_line(token: Lexeme) -> str:
    return _line(token)[token.span.column - 1 :].partition("#")[0]


def _misplaced(token: Lexeme, before: Lexeme, expected: Collection[str]) -> Error:
    if "_INDENT" in expected:
        return Error("expected an indented block", token.span, "indent the lines that belong under the ':'")
    if token.type == "_INDENT":
        return Error("unexpected indentation", token.span, "line it up with the line before")
    found = f"'{token[:40]}'" if token.strip() else "end of the line"
    return Error(f"invalid syntax: unexpected {found}", token.span, _likely_repair(token, before, expected))


def _likely_repair(token: Lexeme, before: Lexeme, expected: Collection[str]) -> str | None:
    line = _line(token).split()
    opening = line[0] if line else ""
    if opening == "axis":
        return "declare axes with their default sizes: axis rows = 4, cols = 8"
    if token.type == "_NEWLINE" and "COLON" in expected and (opening in _OPENINGS or "->" in line):
        return "end the line with ':'"
    if token.type == "_NEWLINE" and "NUMBER" in expected:
        return "a value is missing; to go on in the next line, put the expression in brackets"
    if token.value == "=":
        return "compare with ==; only a name can be assigned"
    if token.value == ":" and before.type == "NAME" and opening not in _OPENINGS:
        return "only the entry's parameters and result have types; convert with cast(x, f32)"
    if token.type in ("NAME", "NUMBER") and before.type in ("NAME", "NUMBER", "CLOSE", "RSQB"):
        return "is an operator or a comma missing before it?"
    if "NAME" in expected and token.isidentifier():
        return f"'{token}' is a keyword, so it cannot be a name"
    return "a value is missing before it" if "NUMBER" in expected else None
