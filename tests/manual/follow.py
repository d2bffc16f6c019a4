"""`python follow.py PAGE` runs a page's blocks in order, in the current folder, and says which of them fail."""

import contextlib
import doctest
import io
import json
import os
import re
import subprocess
import sys
import tomllib
import traceback
import types
from pathlib import Path

import headrace as hr
from cannot_run import checked_instead
from pages import ROOT, blocks_in, breach_in, commands_in, is_a_program, stands_in


class Reader:
    """Holds what one block leaves for the next, beside files: Python's names, and what was printed."""

    def __init__(self):
        self.module = sys.modules["page"] = types.ModuleType("page")  # a dataclass looks for its module there
        self.printed = ""

    def follow(self, block):
        assert breach_in(block) is None, breach_in(block)
        if "output" in block.marks:
            self.compare(block)
        elif "from" in block.marks:
            path = Path(block.marks["from"])
            whole = (path if path.exists() else ROOT / path).read_text(encoding="utf-8")
            assert stands_in(block.text, whole), f"this is no part of {path}"
        elif is_a_program(block):
            assert hr.jit(hr.parse(block.text)).lower().kernels
        elif block.language == "toml":
            if tomllib.loads(block.text).keys() & {"version", "base"}:
                Path("shown.toml").write_text(block.text, encoding="utf-8")
                hr.load_chip("shown.toml")
        elif block.language == "json":
            json.loads(block.text)
        elif "file" in block.marks:
            if block.language == "python":
                compile(block.text, block.marks["file"], "exec")
        elif block.language == "sh":
            self.printed = "".join(map(run, commands_in(block)))
        elif block.language == "python":
            self.printed = self.run_python(block)
        if "file" in block.marks:
            Path(block.marks["file"]).write_text(block.text, encoding="utf-8")

    def compare(self, block):
        printed = run(block.marks["output"]) if block.marks["output"] else self.printed
        assert stands_in(block.text, printed), f"this is no part of the output, which was\n{printed}"

    def run_python(self, block):
        printed = io.StringIO()
        if block.text.startswith(">>>"):
            test = doctest.DocTestParser().get_doctest(block.text, {}, "the transcript", None, block.line)
            test.globs = vars(self.module)  # doctest would work on a copy
            results = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(
                test, out=printed.write, clear_globs=False
            )
            assert not results.failed, printed.getvalue()
        else:
            script = Path(f"block_at_line_{block.line}.py").resolve()  # the importer quotes a function's source
            script.write_text(block.text, encoding="utf-8")
            with contextlib.redirect_stdout(printed):
                exec(compile(block.text, script, "exec"), vars(self.module))
        return printed.getvalue()


def run(command):
    """Gives what the command prints, on both streams."""
    if reason := checked_instead(command):
        print(f"not run, since {reason}: {command}")
        return ""
    if place := re.fullmatch(r"cd (\S+)\s*(#.*)?", command):
        os.chdir(place[1])
        return ""
    words = ["bash", "-o", "pipefail", "-c", command]
    done = subprocess.run(words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    expected = (0,)
    if re.search(r"# fails\b", command):
        expected = (1, 2)
    elif "headrace.lessons score" in command:
        expected = (0, 1)  # a starter falls short of the goal
    is_as_expected = done.returncode in expected and "Traceback (most recent call last)" not in done.stdout
    assert is_as_expected, f"{command}\nended with status {done.returncode}, after\n{done.stdout}"
    return done.stdout


def failures_in(page):
    reader = Reader()
    for block in blocks_in(page):
        try:
            reader.follow(block)
        except Exception as error:
            why = error if isinstance(error, AssertionError | hr.Error) and str(error) else traceback.format_exc()
            yield f"{page}:{block.line}: in the block\n{block.text}{why}\n"


if __name__ == "__main__":
    sys.path.insert(0, "")  # as at Python's prompt, so that a block can import a file that the page has saved
    print(f"followed with {hr.__path__[0]}")
    sys.exit("\n".join(failures_in(Path(sys.argv[1]))) or None)
