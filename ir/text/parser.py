"""Reads back what `printer.py` wrote, edited or not."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, TypeVar

from lark import Token

from ..errors import Error, Source, Span, did_you_mean
from ..expr import (
    BUILTIN_COMBINERS,
    Apply,
    Combiner,
    Const,
    Dot,
    Expr,
    Index,
    Ranked,
    Read,
    Reduce,
    Ref,
    Scan,
    TileEnd,
    builtin_combiner,
    side,
)
from ..graph import SCATTER_OPS, Definition, Nest, Scatter
from ..mesh import Collective, Piece, Side
from ..ops import OPS
from ..program import Carry, Loop, Program, Release, SpatialKernel, Step, View
from ..schedule import (
    Assign,
    Buffer,
    Combine,
    Control,
    Controller,
    Engine,
    Grid,
    Interval,
    Kernel,
    Range,
    Send,
    Stage,
    Statement,
    Store,
    TileList,
    Timing,
    Update,
)
from ..types import LARGEST_SIZE, Axis, DType, Tensor
from ..verify import Invalid, verify
from ..walk import postorder
from .syntax import Node, name_of, span_of, syntax_tree

Thing = TypeVar("Thing")

_BY_SYMBOL = {op.symbol: name for name, op in OPS.items() if op.symbol}
_DTYPES = {dtype.value: dtype for dtype in DType}
_TIMINGS = {each.value: each for each in Timing if each is not Timing.IN_TURN}
_GRID_SETTINGS = {  # the field of each, and what follows the word
    "persistent": ("is_persistent", "nothing"),
    "coarsen": ("coarsening", "a number"),
    "prefetch": ("prefetches", "nothing"),
    "pair": ("paired", "an index"),
    "swizzle": ("swizzle", "a number"),
    "reverse": ("is_reversed", "nothing"),
    "copies": ("copies", "a number"),
    "library": ("is_library", "nothing"),
}
_WORDS: dict[str, bool | float] = {"true": True, "false": False, "inf": float("inf"), "nan": float("nan")}


def parse_program(source: Source) -> Program:
    program = _Reader(source).program(syntax_tree(source))
    try:
        verify(program)
    except Invalid as broken:
        raise Error(str(broken), broken.span) from None
    return program


class _Reader:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._axes: dict[str, Axis] = {}
        self._sides: dict[str, Side] = {}
        self._tensors: dict[str, Tensor] = {}
        self._combiners: dict[str, Combiner] = {}
        self._refs: dict[str, Ref] = {}  # the buffers of the kernel being read

    def program(self, tree: Node) -> Program:
        version, header, gradient, *items = tree.children
        inputs, outputs, donated, samples, body = [], [], list[Tensor](), [], []
        for item in items:
            match item.data:
                case "mesh":
                    for each in item.children:
                        self._side(*each.children)
                case "axes":
                    for axis in item.children:
                        self._axis(*axis.children)
                case "input":
                    inputs.append(self._declare(item.children[0])[0])
                case "output":
                    outputs.append(self._declare(item.children[0])[0])
                case "donate":
                    donated += map(self._tensor, item.children)
                case "combiner":
                    self._combiner(item)
                case "samples":
                    declared = dict(self._tensors)  # a sample is of the whole, where its input may be a piece
                    samples += self._definitions(item.children, {})
                    self._tensors = declared
                case _:
                    body.append(self._step(item))
        name, after, target = (token and name_of(token) for token in header.children)
        parts = tuple(self._axes.values()), tuple(inputs), tuple(outputs), tuple(body), tuple(samples)
        mesh, span = tuple(self._sides.values()), self._span(header)
        program = Program(name, *parts, after=after, target=target, span=span, donated=tuple(donated), mesh=mesh)
        number = 2 if any(each.needs_version_2 for each in program.kernels) else min(int(version), 2)
        return dataclasses.replace(program, version=number, is_gradient=gradient is not None)

    def _side(self, name: Token, devices: Token) -> None:
        if name_of(name) in self._sides or not self._count(devices):
            raise Error("each side of the mesh has a name of its own, and at least one device", self._span(name))
        declared = self._sides[name_of(name)] = Side(name_of(name), self._count(devices))
        self._tensors[declared.name] = declared.rank

    def _axis(self, name: Token, size: Token, along: Token | None = None) -> None:
        if name_of(name) in self._axes:
            raise Error(f"axis '{name_of(name)}' is declared twice", self._span(name))
        if along is None:
            self._axes[name_of(name)] = Axis(name_of(name), self._count(size))
        elif isinstance(whole := self._look_up(size, self._axes, "axis"), Piece):
            raise Error(f"'{whole.name}' is a piece already", self._span(size))
        else:
            self._axes[name_of(name)] = Piece.of(whole, self._look_up(along, self._sides, "side"), name_of(name))

    def _combiner(self, tree: Node) -> None:
        name, constants, *lines = tree.children
        identity = tuple(self._constant(each) for each in constants.children)
        sides = [side(which, part, each.dtype) for which in (0, 1) for part, each in enumerate(identity)]
        names: dict[str, Expr] = {ref.name: ref for ref in sides}
        merged = []
        for line in lines:
            value = self._expr(line.children[1], names)
            if line.data == "let":
                names[name_of(line.children[0])] = value
            else:
                merged.append(value)
        is_scalar = all(isinstance(node, Const | Apply) or node in sides for node in postorder(merged))
        if not is_scalar or [value.dtype for value in merged] != [each.dtype for each in identity]:
            raise Error("a combiner gives one scalar for each part of its identity, of that type", self._span(name))
        if name_of(name) in (*BUILTIN_COMBINERS, *self._combiners):
            raise Error(f"there already is a combiner '{name_of(name)}'", self._span(name))
        self._combiners[name_of(name)] = Combiner(name_of(name), identity, tuple(merged))

    def _step(self, tree: Node) -> Step:
        first, *rest = tree.children
        match tree.data:
            case "nest":
                return self._nest(first, rest)
            case "kernel":
                overwrite, accumulations, grid, body = rest
                source = overwrite and self._tensor(overwrite.children[2])
                if overwrite:
                    self._declare(overwrite.children[1])
                lines = [line.children for line in accumulations.children]
                bases = [self._tensor(base) for _, base in lines]
                totals = {self._declare(typed)[0]: base for (typed, _), base in zip(lines, bases, strict=True)}
                if len(totals) < len(lines):
                    raise Error("a tensor is accumulated twice", self._span(accumulations))
                top, self._refs = self._controller(body), {}
                return Kernel(name_of(first), top, (self._span(first),), source, self._grid(grid), totals)
            case "spatial_kernel":
                name, *lines = rest
                if first == Control.PARALLEL.value:
                    raise Error("the nests of a spatial kernel are `sequential` or a `metapipe`", self._span(first))
                steps = tuple(self._step(line) for line in lines if line.data != "resident")
                resident = (self._tensor(each) for line in lines if line.data == "resident" for each in line.children)
                return SpatialKernel(name_of(name), steps, tuple(resident), first == Control.METAPIPE.value)
            case "view":
                source = self._tensor(rest[0])
                return View(self._declare(first)[0], source, self._span(first))
            case "collective":
                return self._collective(tree, self._tensor(rest[1]))
            case "release":
                return Release(tuple(self._tensor(name) for name in tree.children), self._span(first))
            case _:
                return self._loop(tree)

    def _grid(self, tree: Node | None) -> Grid:
        fields: dict[str, Any] = {}
        for word, given in (each.children for each in tree.children) if tree else ():
            field, wanted = self._look_up(word, _GRID_SETTINGS, "setting of a grid")
            if wanted != ("nothing" if given is None else "a number" if isinstance(given, Token) else "an index"):
                raise Error(f"'{word}' takes {wanted}", self._span(word))
            if field in fields:
                raise Error(f"the grid has '{word}' twice", self._span(word))
            fields[field] = given is None or (self._count(given) if isinstance(given, Token) else self._index(given))
        return Grid(**fields)

    def _collective(self, tree: Node, source: Tensor) -> Collective:
        typed, kind, _, side = tree.children
        along = self._look_up(side, self._sides, "side")
        collective = Collective(self._declare(typed)[0], source, along, span=self._span(typed))
        if name_of(kind) != collective.kind.value:
            raise Error(f"by its types, this is '{collective.kind.value}'", self._span(kind))
        return collective

    def _send(self, tree: Node) -> Send:
        tile = self._look_up(tree.children[2], self._refs, "buffer")
        collective = self._collective(tree, Tensor(tile.name, tile.stored, tuple(each.axis for each in tile.indices)))
        return Send(collective.tensor, tile.indices, tile, collective.side)

    def _nest(self, name: Token, lines: list[Node]) -> Nest:
        lets: dict[str, Expr] = {}
        definitions = self._definitions([line for line in lines if line.data != "scatter"], lets)
        if not definitions:
            raise Error("a nest needs a definition", self._span(name))
        nest = Nest(name_of(name), tuple(definitions))
        if lines[-1].data == "scatter":
            each = self._scatter(lines[-1], lets)
            if each.tensor != definitions[-1].tensor:
                raise Error("a scatter goes into the last tensor that its nest defines", self._span(lines[-1]))
            nest = dataclasses.replace(nest, scatter=Scatter(each.op, each.indices, each.positions, each.value))
        if marks := [
            line.children[0] for line in lines if line.data == "definition" and line.children[0] == "overwrite"
        ]:
            if not nest.scatter or not nest.base:
                raise Error("only the plain copy that a scatter starts from can be made in place", self._span(marks[0]))
            nest = dataclasses.replace(nest, scatter=dataclasses.replace(nest.scatter, overwrites=nest.base))
        return nest

    def _loop(self, tree: Node) -> Loop:
        words = [child for child in tree.children if isinstance(child, Token)]
        control, *axis = words[(is_branch := words[0].type == "IF") :]
        lines = [child for child in tree.children if not isinstance(child, Token)]
        carries = [line.children for line in lines if line.data == "carry"]
        started = []
        for name, initial_name, _ in carries:
            initial = self._tensor(initial_name)
            self._tensors[name_of(name)] = Tensor(name_of(name), initial.dtype, initial.axes)
            started.append((self._tensor(name), initial))
        if axis:
            self._tensors[name_of(control)] = Tensor(name_of(control), DType.I32, ())
        body = tuple(self._step(line) for line in lines if line.data != "carry")
        carried = tuple(Carry(*start, self._tensor(names[2])) for start, names in zip(started, carries, strict=True))
        over = self._look_up(axis[0], self._axes, "axis") if axis else None
        return Loop(self._tensor(control), over, carried, body, self._span(control), is_branch)

    def _definitions(self, lines: list[Node], lets: dict[str, Expr]) -> list[Definition]:
        definitions = []
        for line in lines:
            value = self._expr(line.children[-1], lets)
            if line.data == "let":
                lets[name_of(line.children[0])] = value
            else:
                mark, typed, _ = line.children
                definitions.append(Definition(*self._declare(typed), value, self._span(typed), stored=mark != "local"))
                lets.clear()
        return definitions

    def _controller(self, tree: Node) -> Controller:
        control, ranges, *lines = tree.children
        cut = tuple(self._range(each) for each in ranges.children)
        states = tuple(self._buffer(line) for line in lines if line.data == "state")
        buffers = tuple(self._buffer(line) for line in lines if line.data == "buffer")
        children = (line for line in lines if line.data in ("stage", "controller"))
        body = tuple(self._stage(line) if line.data == "stage" else self._controller(line) for line in children)
        return Controller(Control(control), cut, states, buffers, body, self._span(control))

    def _range(self, tree: Node) -> Range:
        index, tile, part, *intervals, listed, backward = tree.children
        visited, gap, interior = (
            each and Interval(*(self._expr(end, self._refs) for end in each.children)) for each in intervals
        )
        order = listed and self._tile_list(*listed.children), backward is not None
        return Range(self._index(index), self._count(tile), visited, interior, part and self._index(part), gap, *order)

    def _tile_list(self, numbers: Token, per: Node | None, counts: Token | None) -> TileList:
        indices = tuple(map(self._index, per.children)) if per else ()
        return TileList(indices, self._tensor(numbers), self._tensor(counts) if counts else None)

    def _buffer(self, tree: Node) -> Buffer:
        typed, space, slots, *initial = tree.children
        ref = Ref(*self._typed(typed))
        self._refs[ref.name] = ref
        count, first = self._count(slots) if slots else 1, self._constant(initial[0]) if initial else None
        return Buffer(ref, name_of(space), count, first, self._span(typed))

    def _stage(self, tree: Node) -> Stage:
        engine, name, worker, units, word, *lines = tree.children
        names: dict[str, Expr] = dict(self._refs)
        labels: dict[Expr, str] = {}
        statements: list[Statement] = []
        for line in lines:
            if line.data in ("scatter", "send"):
                statements.append(self._send(line) if line.data == "send" else self._scatter(line, names))
                continue
            target, value = line.children[0], self._expr(line.children[1], names)
            if line.data == "let":
                names[name_of(target)] = value
                labels[value] = name_of(target)
            elif line.data == "store":
                statements.append(Store(*self._declare(target), value))
            else:
                ref = self._look_up(target, self._refs, "buffer")
                statements.append(Assign(ref, value) if line.data == "assign" else Update(ref, value))
        if not statements:
            raise Error("a stage must write something", self._span(name))
        stage = Stage(name_of(name), Engine(engine), name_of(worker), tuple(statements), labels, self._span(name))
        timing = self._look_up(word, _TIMINGS, "timing") if word else Timing.IN_TURN
        counts = tuple(map(self._count, units.children))
        units, array = math.prod(counts) if counts else None, counts if counts[1:] else ()
        return dataclasses.replace(stage, units=units, timing=timing, array=array)

    def _scatter(self, tree: Node, names: Mapping[str, Expr]) -> Combine:
        op, tensor, positions, indices, value = tree.children
        return Combine(
            self._tensor(tensor),
            tuple(self._index(index) for index in indices.children) if indices else (),
            self._expr(value, names),
            self._look_up(op, {each: each for each in SCATTER_OPS}, "way to scatter"),
            tuple(self._expr(position, names) for position in positions.children),
        )

    def _expr(self, tree: Node, names: Mapping[str, Expr]) -> Expr:
        values: dict[int, Expr] = {}
        for node in tree.iter_subtrees():  # operands first
            if node.data not in ("arguments", "indices", "index"):
                try:
                    values[id(node)] = self._node(node, values, names)
                except TypeError as mismatch:
                    raise Error(str(mismatch), self._span(node)) from None
        return values[id(tree)]

    def _node(self, tree: Node, values: Mapping[int, Expr], names: Mapping[str, Expr]) -> Expr:
        head, *rest = tree.children
        match tree.data:
            case "constant":
                return self._constant(tree)
            case "binary":
                return Apply(_BY_SYMBOL[rest[0]], (values[id(head)], values[id(rest[1])]))
            case "variable":
                if rest[0] is None and name_of(head) in names:
                    return names[name_of(head)]
                self._look_up(head, {**names, **self._axes}, "name")
                return self._index(tree)
            case "tile_end":
                return TileEnd(self._index(rest[0]), head == "last")
            case "scan":
                name, arguments, along, part = rest
                args = tuple(values[id(arg)] for arg in arguments.children)
                is_backward = self._look_up(head, {"scan": False, "backward_scan": True}, "kind of scan")
                return Scan(self._combiner_for(name, args), (*args, self._index(along)), _part(part), is_backward)
        args = tuple(values[id(arg)] for arg in rest[0].children)
        if tree.data == "read":
            return Read(self._tensor(head), args)
        if tree.data == "call":
            self._look_up(head, OPS, "operation")
            return Apply(name_of(head), args)
        over = tuple(self._index(index) for index in rest[1].children)
        if tree.data == "dot":
            return Dot(self._look_up(head, _DTYPES, "type"), over, args)
        if tree.data == "ranked":
            return self._look_up(head, {"ranked": Ranked}, "pattern")(over, args)
        return Reduce(self._combiner_for(head, args), over, args, _part(rest[2]))

    def _combiner_for(self, name: Token, args: tuple[Expr, ...]) -> Combiner:
        dtype = DType.I32 if args and args[0].dtype is DType.I32 else DType.F32
        combiners = {**{op: builtin_combiner(op, dtype) for op in BUILTIN_COMBINERS}, **self._combiners}
        return self._look_up(name, combiners, "combiner")

    def _constant(self, tree: Node) -> Const:
        minus, token = tree.children
        value = _WORDS[token] if token in _WORDS else float(token)
        if minus:
            value = -value
        if token.isdigit():
            if not -(2**31) <= value < 2**31:
                raise Error("this integer does not fit i32", self._span(tree))
            return Const(int(value))
        return Const(value)

    def _count(self, token: Token) -> int:
        if not token.isdigit() or float(token) > LARGEST_SIZE:
            raise Error(f"expected a whole number up to {LARGEST_SIZE:,}", self._span(token))
        return int(float(token))

    def _typed(self, tree: Node) -> tuple[str, DType, tuple[Index, ...]]:
        name, dtype, *indices = tree.children
        return name_of(name), self._look_up(dtype, _DTYPES, "type"), tuple(map(self._index, indices))

    def _declare(self, tree: Node) -> tuple[Tensor, tuple[Index, ...]]:
        name, dtype, indices = self._typed(tree)
        self._tensors[name] = Tensor(name, dtype, tuple(index.axis for index in indices))
        return self._tensors[name], indices

    def _index(self, tree: Node) -> Index:
        name, primes = tree.children
        return Index(self._look_up(name, self._axes, "axis"), len(primes or ""))

    def _tensor(self, token: Token) -> Tensor:
        return self._look_up(token, self._tensors, "tensor")

    def _look_up(self, token: Token, known: Mapping[str, Thing], kind: str) -> Thing:
        name = name_of(token)
        if name not in known:
            raise Error(f"unknown {kind} '{name}'", self._span(token), did_you_mean(name, known))
        return known[name]

    def _span(self, node: Node | Token) -> Span:
        return span_of(self._source, node)


def _part(token: Token | None) -> int:
    return int(token[1:]) if token else 0
