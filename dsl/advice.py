"""What to write instead: repairs for the habits that people bring from Python and NumPy."""

from __future__ import annotations

import dataclasses
import re
import unicodedata
from collections.abc import Collection, Sequence

from ..ir.errors import Error
from .tokens import FOREIGN, Lexeme

_WHERE = "choose between values with where(condition, a, b)"
_GATHER = "read a position with Gather(x, i, over=axis); operands line up by axis name; unpack a tuple with a, b = t"
_MM = "write MM(x, y, over=axis)"
_BY_NAME = "operands line up by axis name, so leave it out; rename(x, a, b) renames an axis"
_RESHAPE = "reshape with split(x, a, (b, c)) or merge(x, (b, c), a)"
_SIZE = "write size(axis)"
_CAST = "write cast(x, f32), with the type that you want"
_NO_MODULES = "there are no modules: exp, sqrt, softmax and the rest are always in scope"
_LOOP_EXIT = "a loop runs its whole body; put the test in the condition of a 'while'"
_SPELL_OUT = "write out each argument or parameter"


def _table(*rows: tuple[str, str]) -> dict[str, str]:
    return {word: repair for words, repair in rows for word in words.split()}


# Words and signs that the grammar does not have.
_SYNTAX = _table(
    ("and &&", "write (a) & (b), with the brackets"),
    ("or ||", "write (a) | (b), with the brackets"),
    ("not !", "write ~(a), with the brackets"),
    ("if elif else ?", _WHERE),
    ("is", "compare with == or !="),
    ("import from as", _NO_MODULES),
    ("@", _MM),
    ("break continue", _LOOP_EXIT),
    ("None", "operands line up by axis name, so none needs a new axis; a default must be a value"),
    ("...", _GATHER),
    ("<<", "multiply by 2 ** n"),
    (">>", "write x // 2 ** n"),
    (":=", "assign on a line of its own"),
    ("{", "a block is indented after ':', and a tuple is written (a, b)"),
    ("class", "write functions with 'def'"),
    ("global nonlocal", "pass the value in, and return the new one"),
    ("yield", "write 'return'"),
    ("assert async await del except finally raise try with", "a body holds assignments, 'for', 'while' and 'return'"),
)

# Functions, methods and attributes that go by another name here.
_NAMES = _table(
    ("np numpy jnp jax torch math F nn", _NO_MODULES),
    ("dot matmul einsum mm bmm tensordot inner", _MM),
    ("T mT transpose permute swapaxes expand_dims unsqueeze squeeze newaxis", _BY_NAME),
    ("reshape view flatten ravel", _RESHAPE),
    ("shape len numel ndim", _SIZE),
    ("astype to dtype float int float32 float64 float16 bfloat16 int32 int64 f64 i64", _CAST),
    ("range", "declare 'axis step = 10', then write 'for i in step:', or index(step) for the positions"),
    ("arange linspace", "index(axis) gives the positions along an axis"),
    ("zeros zeros_like", "write full(0.0, over=axes)"),
    ("ones ones_like", "write full(1.0, over=axes)"),
    ("broadcast_to tile repeat", "write full(x, over=axes)"),
    ("eye", "write index(row) == index(col)"),
    ("tril triu masked_fill", "write where(index(col) <= index(row), x, 0)"),
    ("array asarray tensor", "arrays come in as parameters of the entry"),
    ("maximum", "write max(a, b)"),
    ("minimum", "write min(a, b)"),
    ("clip clamp", "write min(max(x, low), high)"),
    ("amax any", "write Reduce(max, x, over=axis)"),
    ("amin all", "write Reduce(min, x, over=axis)"),
    ("prod", "write Reduce(mul, x, over=axis)"),
    ("var", "write variance(x, over=axis)"),
    ("std", "write sqrt(variance(x, over=axis))"),
    ("pow power square", "write x ** y"),
    ("isnan", "write x != x"),
    ("isinf", "write abs(x) == inf"),
    ("take take_along_axis", "write Gather(x, i, over=axis)"),
    ("at put scatter scatter_add index_add bincount segment_sum", "write Scatter(add, base, i, updates, over=axis)"),
    ("rand random randn", "write uniform(seed, over=axes) or normal(seed, over=axes)"),
    ("print", "a program only computes: return the value to see it"),
)

_REDUCTIONS = {name: f"write Reduce({name}, x, over=axis)" for name in ("max", "min", "argmax", "argmin")}

_ATTRIBUTES = {
    **_NAMES,
    **_REDUCTIONS,
    **{name: f"write {name}(x, over=axis)" for name in ("sum", "mean", "softmax", "log_softmax", "logsumexp")},
    **{name: f"write {name} alone" for name in ("inf", "nan", "pi")},
    "size": _SIZE,
}

_KEYWORDS = _table(
    ("axis axes dim dims", "write over=, with the name of an axis"),
    ("keepdims keepdim", "operands line up by axis name, so leave it out"),
    ("dtype", _CAST),
    ("out", "values are immutable: assign the result to a name"),
)

# Typographic signs that word processors put in the place of plain ones.
_LOOKALIKES = _table(
    ("\u2212 \u2013 \u2014", "write -"),
    ("\u00d7 \u00b7 \u2217", "write *"),
    ("\u00f7", "write /"),
    ("\u2264", "write <="),
    ("\u2265", "write >="),
    ("\u2260", "write !="),
    ("\u2192", "write ->"),
    ("\u221e", "write inf"),
    ("\u00b2", "write ** 2"),
    ("\u201c \u201d \u2018 \u2019", "write plain quotes"),
)


def for_name(name: str) -> str | None:
    return _NAMES.get(name)


def for_keyword(keyword: str) -> str | None:
    return _KEYWORDS.get(keyword)


def for_misused(function: str) -> str | None:
    """For `max(x)` and `argmax(x, over=a)`, which mean a reduction."""
    return _REDUCTIONS.get(function)


def syntax_error(tokens: Sequence[Lexeme], position: int, expected: Collection[str]) -> Error:
    """Explains why the parser could not take the token at `position`, where it would have taken one of `expected`."""
    token = tokens[position]
    before = tokens[position - 1] if position else token
    return _python_habit(token, before) or _bad_character(token) or _misplaced(token, before, expected)


def _python_habit(token: Lexeme, before: Lexeme) -> Error | None:
    if not token:
        return None
    rest = token.source.text[token.start_pos :]
    doubled = before + token
    if doubled in _SYNTAX and before.start_pos == (token.start_pos or 0) - 1 and len(before) == 1:
        return Error(f"'{doubled}' has no meaning here", dataclasses.replace(before.span, width=2), _SYNTAX[doubled])
    word = "..." if rest.startswith("...") else token.value
    if word == "@" and (before is token or not before.strip()):
        return Error("there are no decorators", token.span, "remove this line")
    if word in _SYNTAX:
        return Error(f"'{word}' has no meaning here", token.span, _SYNTAX[word])
    if attribute := re.match(r"\.\s*(\w+)", rest) if word == "." else None:
        name = attribute[1]
        repair = _ATTRIBUTES.get(name, f"call a plain function, as in {name}(x)")
        span = dataclasses.replace(token.span, width=len(attribute[0]))
        return Error(f"'.{name}' has no meaning here: there are no modules, methods or attributes", span, repair)
    if word == "[" and before.type in ("NAME", "CLOSE"):
        return Error("indexing with [...] has no meaning here", token.span, _GATHER)
    if word == "[":
        return Error("there are no lists", token.span, "write a tuple, (a, b); arrays come in as parameters")
    if word == "for":
        return Error("there are no comprehensions", token.span, "write Map(f, x), or a 'for' loop on its own line")
    if token.type == "STRING":
        return Error("a string can only be a docstring", token.span, "write axes, types and inf without quotes")
    if word in ("*", "**") and before.value in ("(", ","):
        return Error(f"unpacking with '{word}' has no meaning here", token.span, _SPELL_OUT)
    return None


def _bad_character(token: Lexeme) -> Error | None:
    if token.type != FOREIGN:
        return None
    if token.value in ("'", '"'):
        return Error("this string is never closed", token.span, "add the closing quotes")
    if token.value == "\\":
        return Error("a '\\' continues a line only at its very end", token.span, "remove what follows it")
    for offset, char in enumerate(token):
        if not ("_" * min(offset, 1) + char).isidentifier():
            span = dataclasses.replace(token.span, column=token.span.column + offset, width=1)
            described = f"U+{ord(char):04X} {unicodedata.name(char, 'without a name').lower()}"
            shown = f"'{char}' ({described})" if char.isprintable() else described
            return Error(f"unexpected character {shown}", span, _LOOKALIKES.get(char, "remove it"))
    return None


def _misplaced(token: Lexeme, before: Lexeme, expected: Collection[str]) -> Error:
    if "_INDENT" in expected:
        return Error("expected an indented block", token.span, "indent the lines that belong under the ':'")
    if token.type == "_INDENT":
        return Error("unexpected indentation", token.span, "line it up with the line before")
    found = f"'{token[:40]}'" if token.strip() else "end of the line"
    return Error(f"invalid syntax: unexpected {found}", token.span, _likely_repair(token, before, expected))


def _likely_repair(token: Lexeme, before: Lexeme, expected: Collection[str]) -> str | None:
    line = token.source.text.split("\n")[token.span.line - 1].split()
    opening = line[0] if line else ""
    if opening == "axis":
        return "declare axes with their default sizes: axis rows = 4, cols = 8"
    if token.type == "_NEWLINE" and "COLON" in expected and (opening in ("def", "for", "while") or "->" in line):
        return "end the line with ':'"
    if token.type == "_NEWLINE" and "NUMBER" in expected:
        return "a value is missing; to go on in the next line, put the expression in brackets"
    if token.value == "=":
        return "compare with ==; only a name can be assigned"
    if token.value == ":" and before.type == "NAME" and opening not in ("def", "for", "while"):
        return "only the entry's parameters and result have types; convert with cast(x, f32)"
    if token.type in ("NAME", "NUMBER") and before.type in ("NAME", "NUMBER", "CLOSE", "RSQB"):
        return "is an operator or a comma missing before it?"
    if "NAME" in expected and token.isidentifier():
        return f"'{token}' is a keyword, so it cannot be a name"
    return "a value is missing before it" if "NUMBER" in expected else None
