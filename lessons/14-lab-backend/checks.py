"""The generated code must give the values, and move just the tiles that the schedule moves."""

import traceback
from collections.abc import Iterator
from functools import partial
from random import Random
from typing import Any

import numpy as np
from headrace import Error
from headrace.ir.analysis.counts import kernel_cost
from headrace.lessons.bench import MACHINE, Bench, Check, prime
from headrace.passes.custom import line_of
from headrace.passes.tile import tile
from headrace.plugin import Kernel, Options

_TILES = {"r": 16, "c": 32}
_POSITIONS = "the last tile of a loop ends where its axis does"
_STATES = "a state starts afresh each time that its loop begins, and `next` takes effect only when the trip ends"
_ATTENTION = "(q: {t}[r, d], k: {t}[c, d], v: {t}[c, d]) -> {t}[r, d]", "MM(softmax({s}, over=c), v, over=c)"
_SCORES = "MM(q, k, over=d) / 3"
_CAUSAL = f"where(index(c) <= index(r), {_SCORES}, -inf)"


def _program(signature: str, formula: str, rows: int = 75, columns: int = 83) -> str:
    return f"axis r = {rows}, c = {columns}, d = 8\ndef f{signature}:\n    return {formula}"


def _attention(scores: str, dtype: str = "f32", *sizes: int) -> str:
    signature, formula = (each.format(t=dtype, s=scores) for each in _ATTENTION)
    return _program(signature, formula, *sizes)


def checks(random: Random) -> Iterator[Check]:
    matrix, layout = "(x: f32[r, c]) -> f32[r, c]", "give each index its own dimension, the same in every tile"
    small = {
        "tiles that divide their axes": (_program(matrix, "exp(x) * 2", 64, 96), layout),
        "operands in their order": (_program(matrix, "2 - x / 3", 64, 96), "an operation gets its `args` in order"),
        "ragged tiles": (_program(matrix, "exp(x) * 2"), _POSITIONS),
        "operands with other axes": (_program("(x: f32[c, r], b: f32[c]) -> f32[r, c]", "x * b + index(r)"), layout),
        "a state": (_program("(x: f32[r, c]) -> f32[r]", "sum(x * x, over=c)"), f"{_STATES}; and {_POSITIONS}"),
        "a product": (_program("(x: f32[r, c], y: f32[c, d]) -> f32[r, d]", "MM(x, y, over=c)"), _STATES),
        "states that read each other": (_program(matrix, "softmax(x * 3, over=c)"), _STATES),
        "attention": (_attention(_SCORES), _STATES),
        "arithmetic on narrow floats": (
            _program("(x: bf16[r, c]) -> bf16[r, c]", "Map(lambda a: (exp(a + a + a) + a) - exp(a + a + a), x)"),
            "a tile is computed with in f32, whatever it is stored as",
        ),
        "skipped tiles": (_attention(_CAUSAL), "a tile runs if it overlaps the positions that are visited"),
    }
    for title, (text, advice) in small.items():
        yield title, partial(_check, text, advice, _TILES)
    for number in range(1, 8):
        window = f"where(index(c) >= index(r) - {random.randint(5, 40)}, {_SCORES}, -inf)"
        rows, columns = sorted(prime(random, 60, 150) for _ in "rc")
        term = random.choice(["tanh(x)", "x * x", "where(index(r) < index(c), x, 1)"])
        texts = (
            _attention(
                random.choice([_CAUSAL, window, f"5 * tanh({_SCORES})"]), random.choice(["f32", "bf16"]), rows, columns
            ),
            _program(matrix, f"x - Reduce({random.choice(['add', 'max', 'min'])}, {term}, over=r)", rows, columns),
            _program(matrix, f"layernorm({term}, over=c)", rows, columns),
        )
        tiles = {"r": random.randint(9, 16), "c": random.randint(17, 32)}
        yield f"generated program {number}", partial(_check, texts[number % 3], f"{_STATES}; and {_POSITIONS}", tiles)


class _Metered:
    """An array in off-chip memory, which can only be indexed."""

    def __init__(self, array: Any, transfers: list[int]) -> None:
        self.shape, self.dtype = array.shape, array.dtype
        self._array, self._transfers = array, transfers

    def __getitem__(self, place: Any) -> Any:
        self._transfers.append((tile := np.array(self._array[place])).nbytes)
        return tile

    def __setitem__(self, place: Any, tile: Any) -> None:
        self._transfers.append(self._array[place].nbytes)
        self._array[place] = tile


def _check(text: str, advice: str, tiles: dict[str, int], bench: Bench) -> None:
    program, transfers = bench.nest(text), list[int]()
    (kernel,) = tile(program, MACHINE, Options(tile=tiles)).kernels
    outputs = [np.full(each.shape, np.nan, each.dtype.numpy) for each in program.outputs]
    arrays = zip((*program.inputs, *program.outputs), (*bench.inputs(program), *outputs), strict=True)
    _run(_generated(kernel, bench), {tensor.name: _Metered(array, transfers) for tensor, array in arrays})
    if not transfers:
        raise Error("the code loads and stores nothing")
    bench.require_values(outputs, program, advice)
    if max(transfers) > MACHINE.local.capacity_bytes:
        raise Error(
            f"it moves {max(transfers):,} bytes at once, more than the chip holds", repair="move a tile at a time"
        )
    if sum(transfers) > (planned := kernel_cost(kernel).dram_bytes):
        repair = "do each load in the loop that has it, and skip the tiles that are not visited"
        raise Error(f"it moves {sum(transfers):,} bytes, and the schedule {planned:,}", repair=repair)
    if min(transfers) < 8 and len(transfers) > sum(transfers) // 8:
        raise Error("it moves one element at a time", repair="move a tile at a time")


def _generated(kernel: Kernel, bench: Bench) -> str:
    if not callable(generate := bench.names.get("generate")):
        raise Error("the answer has no function 'generate'")
    try:
        return str(generate(kernel))
    except Exception as failure:
        raise Error(f"'generate' failed: {type(failure).__name__}: {failure}", line_of(failure, bench.answer)) from None


def _run(code: str, memory: dict[str, _Metered]) -> None:
    module: dict[str, Any] = {}
    try:
        exec(compile(code, "<generated>", "exec"), module)
        with np.errstate(all="ignore"):
            module["run"](memory)
    except Exception as failure:
        frames = [each.lineno for each in traceback.extract_tb(failure.__traceback__) if each.filename == "<generated>"]
        marked = failure.lineno if isinstance(failure, SyntaxError) else frames[-1] if frames else None
        listing = "\n".join(f"{'-->' * (at == marked):3} {line}" for at, line in enumerate(code.splitlines(), 1))
        raise Error(f"the generated code failed: {type(failure).__name__}: {failure}\n\n{listing}") from None
