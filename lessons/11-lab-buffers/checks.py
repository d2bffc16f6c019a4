"""Loops must overlap as well as ours do, in no more room, and give way where room is short."""

import dataclasses
from collections.abc import Iterator
from functools import partial
from random import Random

import headrace as hr
from headrace import Error
from headrace.ir.analysis.capacity import buffer_bytes, require_fit
from headrace.lessons.bench import MACHINE, Bench, Check, prime
from headrace.passes.metapipeline.workers import buffered
from headrace.passes.tile import tile
from headrace.plugin import Control, Kernel, Options, Program, Target, map_kernels, replaces

_MARGIN = 1.05  # over our cycles
_HEAD = "axis r = 64, c = 2048, d = 32\n"
_SUM = "def f(x: f32[r, c]) -> f32[r]:\n    return sum(exp(x), over=c)"
_PRODUCT = "def f(x: f32[r, c], y: f32[c, d]) -> f32[r, d]:\n    return MM(x, y, over=c)"
_ELEMENTWISE = "def f(x: f32[r, c], y: f32[r, c]) -> f32[r, c]:\n    return tanh(x) * y"
_SKIPPING = """def f(q: f32[r, d], k: f32[c, d], v: f32[c, d]) -> f32[r, d]:
    return MM(softmax(MM(q, k, over=d) / 6, over=c), v, over=c)"""
_TWICE = """def f(q: f32[r, d], k: f32[c, d]) -> f32[r, d]:
    return MM(tanh(MM(q, k, over=d)), k, over=c)"""
_TILES = {"r": 32, "c": 128}


def checks(random: Random) -> Iterator[Check]:
    yield "a load gets a worker and a second slot", partial(_structure, _HEAD + _SUM, _TILES, _roomy(MACHINE))
    yield "each stage gets a worker of its own", partial(_structure, _HEAD + _SKIPPING, _TILES, _spatial(2**24))
    yield "a tile that skips stages gets more slots", partial(_structure, _HEAD + _TWICE, _TILES, _spatial(2**24))
    yield "no more slots than trips", partial(_structure, _HEAD + _TWICE, {"r": 32, "c": 1024}, _spatial(2**24))
    yield "slots give way where room is short", partial(_tight, _HEAD + _TWICE, _TILES)
    for title, text in {"a sum": _SUM, "a product": _PRODUCT, "a grid": _ELEMENTWISE, "attention": _SKIPPING}.items():
        yield f"the cycles of {title}", partial(_cycles, _HEAD + text, _TILES)
    for number in range(1, 7):
        text, tiles = _generated(random)
        judge = partial(_structure, text, tiles, _spatial(2**24)) if number % 3 else partial(_cycles, text, tiles)
        yield f"generated program {number}", judge


def _roomy(target: Target, capacity_bytes: int = 2**24) -> Target:
    memory = dataclasses.replace(target.local, capacity_bytes=capacity_bytes)
    return dataclasses.replace(target, local=memory, staging=memory)


def _spatial(capacity_bytes: int) -> Target:
    return dataclasses.replace(_roomy(MACHINE, capacity_bytes), has_stage_workers=True)


def _tiled(text: str, tiles: dict[str, int], target: Target, bench: Bench) -> Program:
    return dataclasses.replace(tile(bench.nest(text), target, Options(tile=tiles)), after="tile")


def _structure(text: str, tiles: dict[str, int], target: Target, bench: Bench) -> None:
    tiled = _tiled(text, tiles, target, bench)
    pipelined = bench.run("metapipeline", tiled, target)
    bench.require_meaning(pipelined, bench.graph(text), "change only controls, workers and slots")
    _require_like(pipelined.kernels[0], buffered(tiled.kernels[0], target, None))


def _tight(text: str, tiles: dict[str, int], bench: Bench) -> None:
    """There is room for exactly two slots each, and then for exactly one."""
    tiled = _tiled(text, tiles, _spatial(2**24), bench)
    for slots in (2, 1):
        ours = buffered(tiled.kernels[0], _spatial(2**24), slots)
        target = _spatial(sum(buffer_bytes(ours).values()))
        (theirs,) = bench.run("metapipeline", tiled, target).kernels
        require_fit(theirs, target)
        for ref, buffer in theirs.buffers.items():
            if buffer.slots < min(slots, buffered(tiled.kernels[0], target, None).buffers[ref].slots):
                raise Error(f"'{ref.name}' has one slot, though there is room for two in every buffer")


def _require_like(theirs: Kernel, ours: Kernel) -> None:
    if [each.statements for each in theirs.stages] != [each.statements for each in ours.stages]:
        raise Error(
            "the stages are not those that the pass was given", repair="change only controls, workers and slots"
        )
    for stage, model in zip(theirs.stages, ours.stages, strict=True):
        if stage.worker != model.worker:
            raise Error(f"the stage '{stage.name}' has the worker '{stage.worker}', and could have '{model.worker}'")
    for loop, like in zip(theirs.controllers, ours.controllers, strict=True):
        axes = ", ".join(str(each.index) for each in loop.ranges)
        if loop.control is not like.control and any(each.slots > 1 for each in like.buffers):
            why = "its trips are independent already" if like.control is Control.PARALLEL else "or no worker runs ahead"
            raise Error(f"the loop over '{axes}' is {loop.control.value}, and should be {like.control.value}: {why}")
    for ref, buffer in ours.buffers.items():
        slots, needed = theirs.buffers[ref].slots, buffer.slots
        if slots != needed:
            readers = " and ".join(f"'{each.name}'" for each in ours.stages if ref in each.consumes)
            effect = "its maker would stall" if slots < needed else "the others would never be filled"
            message = f"'{ref.name}', which is read by {readers}, has {slots} where it needs {needed} slots"
            raise Error(f"{message}: {effect}")


@replaces("metapipeline")
def _ours(program: Program, target: Target, options: Options) -> Program:
    return map_kernels(program, lambda kernel: buffered(kernel, target, None))


def _cycles(text: str, tiles: dict[str, int], bench: Bench) -> None:
    bench.text = text
    theirs, ours = (
        hr.jit(hr.parse(text), "rdu", tile=tiles, passes=passes).profile(timing_only=True).cycles or 0
        for passes in (bench.stand_ins("metapipeline"), [_ours])
    )
    if theirs > _MARGIN * ours:
        flags = " ".join(f"--tile {axis}={size}" for axis, size in tiles.items())
        repair = f"to see which stages wait, run it with --backend rdu {flags} --plugin {bench.answer}"
        raise Error(f"it takes {theirs:,} cycles, and {ours:,} would do", repair=repair)


def _generated(random: Random) -> tuple[str, dict[str, int]]:
    scores = random.choice(["MM(q, k, over=d)", "MM(q, tanh(k), over=d)", "MM(q, k, over=d) + bias"])
    weights = random.choice(["softmax(s, over=c)", "sigmoid(s)", "tanh(s) * bias"])
    head = f"axis r = {prime(random, 40, 100)}, c = {prime(random, 1000, 1500)}, d = 32\n"
    head += "def f(q: f32[r, d], k: f32[c, d], v: f32[c, d], bias: f32[r, c]) -> f32[r, d]:\n"
    text = head + f"    s = ({scores}) / 6\n    return MM({weights}, {random.choice('kv')}, over=c)"
    return text, {"r": 32, "c": random.choice([64, 96, 128])}
