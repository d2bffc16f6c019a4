"""Characters that slides and word processors put into text, which a message names since they are hard to see."""

from __future__ import annotations

import re
import unicodedata

from ..errors import Error, Source, Span

_PLAIN_FORMS = {
    "\u2212\u2010\u2011\u2012\u2013\u2014": "-",
    "\u00d7\u00b7\u2217\u22c5": "*",
    "\u00f7\u2215\u2044": "/",
    "\u2264": "<=",
    "\u2265": ">=",
    "\u2260": "!=",
    "\u2192": "->",
    "\u221e": "inf",
    "\u00b2": "** 2",
    "\u00b3": "** 3",
    "\u201c\u201d\u201e\u00ab\u00bb": '"',
    "\u2018\u2019\u201a\u2032\u00b4": "'",
}
_REPAIRS = {char: f"write {plain}" for chars, plain in _PLAIN_FORMS.items() for char in chars}
_REPAIRS |= dict.fromkeys("\v\x85\u2028\u2029", "put an ordinary line break in its place")

# Comments and quoted text may hold anything, so they are matched only to be stepped over.
_SUSPECTS = re.compile(r"""#.*|"[^"]*"|`[^`]*`|([^\t\f -~])""")


def unexpected_character(char: str, span: Span) -> Error:
    described = f"U+{ord(char):04X} {unicodedata.name(char, 'control character').lower()}"
    shown = f"'{char}' ({described})" if char.isprintable() else described
    narrow = unicodedata.normalize("NFKC", char)  # an East Asian keyboard types wide brackets and commas
    otherwise = f"write {narrow}" if narrow != char and narrow.isascii() else "remove it"
    return Error(f"unexpected character {shown}", span, _REPAIRS.get(char, otherwise))


def pasted_character(source: Source, line: int) -> Error | None:
    """The error for a line that did not parse, if a character that is no part of any name is to blame."""
    text = "".join(source.text.split("\n")[line - 1 : line])
    for found in _SUSPECTS.finditer(text):
        if (char := found[1]) and (char in _REPAIRS or not f"_{char}".isidentifier()):
            return unexpected_character(char, Span(source, line, found.start() + 1))
    return None
