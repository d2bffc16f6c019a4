from collections.abc import Callable, Iterator, Mapping
from typing import Any

from headrace.plugin import (
    Apply,
    Backend,
    Const,
    Controller,
    Dot,
    Expr,
    Index,
    Kernel,
    Range,
    Read,
    Reduce,
    Ref,
    Stage,
    Store,
    Tensor,
    TileEnd,
    Update,
    nodes,
    register,
)

PRELUDE = """import numpy as np
from headrace.plugin import meaning


def positions(start, stop, place, rank):
    return np.arange(start, stop, dtype=np.int32).reshape([-1 if each == place else 1 for each in range(rank)])


def across(tile, *indices):
    return np.broadcast_arrays(tile, *indices)[0]


def held(tile, stored, computed):
    return np.asarray(tile).astype(stored).astype(computed)


def run(memory):"""
REDUCERS = {"add": "np.sum", "mul": "np.prod", "max": "np.max", "min": "np.min"}


@register
class Mine(Backend):
    name = "mine"
    capacity_bytes = 64 * 1024

    def prepare(self, kernel: Kernel) -> Callable[[Mapping[Tensor, Any]], None]:
        module: dict[str, Any] = {}
        exec(generate(kernel), module)
        return lambda memory: module["run"]({tensor.name: array for tensor, array in memory.items()})


def generate(kernel: Kernel) -> str:
    """Python that defines `run(memory)`. Every tile has one dimension for each of the kernel's indices."""
    return "\n".join([PRELUDE, *_indented(_Writer(kernel).kernel())]) + "\n"


def _indented(lines: Iterator[str] | list[str]) -> Iterator[str]:
    return (f"    {line}" for line in lines)


class _Writer:
    def __init__(self, kernel: Kernel) -> None:
        self.top = kernel.top
        statements = [each for stage in kernel.stages for each in stage.statements]
        found = [each.index for loop in kernel.controllers for each in loop.ranges]
        found += [index for each in statements if isinstance(each, Store) for index in each.indices]
        for node in nodes(*(each.value for each in statements)):
            found += [*node.free, *(node.over if isinstance(node, Reduce | Dot) else ())]
        self.places = {index: place for place, index in enumerate(dict.fromkeys(found))}
        self.tiles: dict[Index, int] = {}

    def kernel(self) -> Iterator[str]:
        yield from (self.bind(index, "0", str(index.axis.size)) for index in self.places)
        yield from self.controller(self.top)

    def bind(self, index: Index, start: str, stop: str) -> str:
        return f"{self.value(index)} = positions({start}, {stop}, {self.places[index]}, {len(self.places)})"

    def controller(self, loop: Controller) -> Iterator[str]:
        yield from (f"{self.value(each.ref)} = {self.value(each.initial)}" for each in loop.states if each.initial)
        yield from self.loops(loop, loop.ranges)
        yield from (self.bind(each.index, "0", str(each.index.axis.size)) for each in loop.ranges)

    def loops(self, loop: Controller, ranges: tuple[Range, ...]) -> Iterator[str]:
        if not ranges:
            for child in loop.body:
                yield from self.stage(child) if isinstance(child, Stage) else self.controller(child)
            yield from (f"{self.value(each.ref)} = next_{self.value(each.ref)}" for each in loop.states)
            return
        each, start, size = ranges[0], f"start_{self.places[ranges[0].index]}", ranges[0].index.axis.size
        self.tiles[each.index] = each.tile
        yield f"for {start} in range(0, {size}, {each.tile}):"
        if each.visited:
            low, high = map(self.value, each.visited.ends)
            yield f"    if max({start}, {low}) >= min({start} + {each.tile}, {high}): continue"
        yield f"    {self.bind(each.index, start, f'min({start} + {each.tile}, {size})')}"
        yield from _indented(self.loops(loop, ranges[1:]))

    def stage(self, stage: Stage) -> Iterator[str]:
        for statement in stage.statements:
            value = self.value(statement.value)
            if isinstance(statement, Store):
                yield f"{self.value(Read(statement.tensor, statement.indices))} = {value}  # {stage.name}"
            else:
                ref = statement.target
                rounded = f"held({value}, '{ref.stored.numpy}', '{ref.dtype.numpy}')"
                yield f"{'next_' * isinstance(statement, Update)}{self.value(ref)} = {rounded}  # {stage.name}"

    def value(self, node: Expr) -> str:
        operands = [self.value(each) for each in node.args]
        match node:
            case Const(value):
                return f"float('{value}')" if isinstance(value, float) else str(value)
            case Index():
                return f"{node.axis.name}_{self.places[node]}"
            case Ref(name):
                return f"{name}_"
            case TileEnd(index, is_last):
                last = f"{self.value(index)}.max()"
                return last if is_last else f"max({last} + 1 - {self.tiles.get(index, index.axis.size)}, 0)"
            case Read(tensor):
                return f"memory[{tensor.name!r}][{', '.join(operands) or '()'}]"
            case Apply(op):
                return f"meaning({op!r}, {', '.join(operands)})"
            case Dot(_, over):
                return self.reduced("np.sum", f"meaning('mul', {', '.join(operands)})", over)
            case Reduce(combiner, over):
                return self.reduced(REDUCERS[combiner.name], operands[0], over)
        raise NotImplementedError(type(node).__name__)

    def reduced(self, function: str, tile: str, over: tuple[Index, ...]) -> str:
        """A tile that lacks a reduced index still counts once for each of its positions."""
        places = tuple(self.places[each] for each in over)
        return f"{function}(across({tile}, {', '.join(map(self.value, over))}), {places}, keepdims=True)"
