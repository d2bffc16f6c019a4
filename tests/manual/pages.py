"""Finds the manual's pages, and their blocks. CONTRIBUTING.md says what a fence's words mean."""

import ast
import re
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("lessons/*/lesson.md"))]
NOTEBOOKS = sorted(ROOT.glob("examples/notebooks/*.ipynb"))

LANGUAGES = ("sh", "python", "toml", "json", "text")
MARKS = ("file", "from", "output")
COMMAND = r"(?:\w+=\S+ )*(?:headrace|python3?|pip|pytest|make|git) "
_CODE = re.compile(
    rf"^ *(?:{COMMAND}|\$ |>>> |def \w+\(|import \w|from \S+ import )|; do |\b(?:hr|jax|torch)\.\w+\(", re.M
)


@dataclass(frozen=True)
class Block:
    line: int
    language: str
    marks: dict[str, str]
    text: str


def name_of(path):
    return path.relative_to(ROOT).as_posix()


def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks_in(page):
    """An indented block counts too, as one with no language."""
    for token in _tokens(page):
        if token.type in ("fence", "code_block"):
            language, *marks = shlex.split(token.info) or ["text"]
            yield Block(token.map[0] + 1, language, dict(mark.partition("=")[::2] for mark in marks), token.content)


def commands_in_sentences(page):
    spans = (child.content for token in _tokens(page) for child in token.children or () if child.type == "code_inline")
    return [span for span in spans if re.match(COMMAND, span)]


def commands_in(block):
    """A command ends at the first line after which bash wants no more."""
    command = ""
    for line in block.text.splitlines(keepends=True):
        command += line
        if not line.endswith("\\\n") and not subprocess.run(["bash", "-nc", command], capture_output=True).stderr:
            yield command.strip()
            command = ""
    assert not command, f"bash cannot parse {command!r}"


def is_a_program(block):
    """Whether a block is `.hr` or `.hrir`. The first shares its fence with Python, for the colours."""
    if block.language != "python":
        return block.language == "text" and bool(re.match(r"(#.*\n)*hrir \d", block.text))
    try:
        statements = ast.parse(block.text).body
    except SyntaxError:
        return not block.text.startswith(">>>") and bool(re.search(r"^axis \w", block.text, re.M))
    results = (ast.unparse(each.returns) for each in statements if isinstance(each, ast.FunctionDef) and each.returns)
    return any(re.match(r"\(?(b?f|i|u)\d", result) for result in results)


def breach_in(block):
    """How a block breaks the convention, if it does."""
    if block.language not in LANGUAGES:
        return f"its language is not one of {LANGUAGES}"
    if len(block.marks) > 1 or not set(block.marks) <= set(MARKS):
        return f"it may have one of the marks {MARKS}"
    if block.language == "text" and not block.marks and not is_a_program(block) and (code := _CODE.search(block.text)):
        return f"it is text, which is not run, but holds {code[0].strip()!r}"
    return None


def stands_in(part, whole):
    """Spacing does not count, and `...` stands for anything."""
    pieces = (r"\s+".join(map(re.escape, piece.split())) for piece in part.split("..."))
    end = 0
    for piece in filter(None, pieces):
        found = re.compile(rf"(?<![\w.]){piece}(?!\w|[.,]\d)").search(whole, end)
        if not found:
            return False
        end = found.end()
    return end > 0
