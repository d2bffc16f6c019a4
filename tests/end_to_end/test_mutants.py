"""A damaged program, schedule or chip file is either read, or refused with an `hr.Error` that says where.

HEADRACE_MUTANTS sets how many files of each kind are tried. A mutant depends on its number alone.
"""

import functools
import os
import random
import re
from importlib import resources
from pathlib import Path

import headrace as hr
import pytest
from headrace.backends import get_backend
from headrace.backends.rdu.chip import PRESETS
from headrace.ir.options import Options
from headrace.ir.text.printer import format_program
from headrace.ir.verify import verify
from headrace.passes import run_passes
from mutants import TOKEN, mutate
from support import EXAMPLES, TINY_LLAMA, example, graph

pytestmark = pytest.mark.sampled

COUNT = int(os.environ.get("HEADRACE_MUTANTS", "200"))
TARGETS = {"cpu": "xla", "hopper": "xla", "tpu": "xla", "rdu": "rdu"}
MANUAL = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (MANUAL / page).read_text(encoding="utf-8"), re.S | re.M)


def uncommented(text):
    return re.sub(r'(?m)^ *(#.*|""".*""")\n| +#.*', "", text)


def passes(program, target, **more):
    options = Options(target=None if target == "rdu" else target, **more)
    return run_passes(program, get_backend(TARGETS[target]).target(options), options)


@functools.cache
def programs():
    return [*blocks("language.md", "python"), *(uncommented(example(name)) for name in (*EXAMPLES, "llama"))]


@functools.cache
def schedules():
    """The IR after every pass. A short run makes do with a few programs, each for one target."""
    graphs = [graph(text) for text in blocks("language.md", "python")] + [graph(example(name)) for name in EXAMPLES]
    pairs = [(program, target) for program in graphs for target in TARGETS]
    pairs = [*pairs, (graph(example("llama"), sizes=TINY_LLAMA), "rdu")] if COUNT > 1000 else pairs[::11]
    printed = [format_program(each) for pair in pairs for each in passes(*pair).values()]
    for name, shard in (("matmul", {("k",): 4}), ("attention", {("kv",): 3, ("head",): 2})):
        for target in ("cpu", "rdu") if COUNT > 1000 else ("rdu",):
            printed += map(format_program, passes(graph(example(name)), target, shard=shard).values())
    return [*dict.fromkeys(printed), *blocks("ir.md", "text"), example("strip_matmul", ".hrir")]


@functools.cache
def chips():
    presets = [
        resources.files("headrace.backends.rdu.chip").joinpath(f"{name}.toml").read_text("utf-8") for name in PRESETS
    ]
    return [*map(uncommented, presets), *blocks("chips.md", "toml")]


ORIGINALS = {".hr": programs, ".hrir": schedules, ".toml": chips}


@functools.cache
def vocabulary(suffix):
    return sorted({token for text in ORIGINALS[suffix]() for token in TOKEN.findall(text)})


def mutant(suffix, number):
    rng = random.Random(number)
    return mutate(rng.choice(ORIGINALS[suffix]()).encode(), vocabulary(suffix), rng)


def refusal(path):
    """Reads a file as far as the verifier, and gives the error that stops it, if one does."""
    try:
        if path.suffix == ".toml":
            hr.load_chip(path)
        else:
            verify(hr.load(path).elaborate({}, {}, {}))
    except hr.Error as error:
        return error
    return None


def refusal_by_the_passes(path, number):
    """Takes a program that was read through the passes, and gives the error that stops it, if one does."""
    program = hr.load(path).elaborate({}, {}, {})
    try:
        passes(program, program.target if program.target in TARGETS else random.Random(number).choice([*TARGETS]))
    except hr.Error as error:
        return error
    return None


def assert_located(error, path):
    assert error.span and 1 <= error.span.line <= error.span.source.text.count("\n") + 1, error
    assert str(error).startswith(f"{path}:{error.span.line}:{error.span.column}: error: ")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("target cpu", "target pu"),
        ("after storage", "after stage"),
        ("@cache", "@cash"),
        ("@cache * ", "@cache * 2000000"),
    ],
)
def test_what_only_the_passes_can_refuse_is_refused_at_its_place(old, new, tmp_path):
    """Few mutants get that far, and a short run may meet none."""
    path, text = tmp_path / "edited.hrir", format_program(passes(graph(example("matmul")), "cpu")["storage"])
    assert old in text
    path.write_text(text.replace(old, new), encoding="utf-8")
    error = refusal_by_the_passes(path, 0)
    assert_located(error, path)
    assert new in error.span.source.text.split("\n")[error.span.line - 1]


@pytest.mark.parametrize("suffix", ORIGINALS)
def test_a_mutant_is_read_or_refused_at_its_place(suffix, tmp_path):
    path, read = tmp_path / f"mutant{suffix}", 0
    for number in range(COUNT):
        path.write_bytes(mutant(suffix, number))  # and there it stays, if it fails
        if error := refusal(path):
            assert_located(error, path)
        else:
            read += 1
            if suffix != ".toml" and read % 4 == 0 and (error := refusal_by_the_passes(path, number)):
                assert_located(error, path)
    print(f"{suffix}: {read:,} of {COUNT:,} mutants were read")
    assert 0 < read < COUNT
