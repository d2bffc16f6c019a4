"""The text form of a program, which `parser.py` reads back. `docs/ir.md` describes it."""

from __future__ import annotations

import collections
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import assert_never

from ..expr import Apply, Combiner, Const, Dot, Expr, Index, Ranked, Read, Reduce, Ref, Scan, TileEnd
from ..graph import Definition, Nest
from ..mesh import Collective, Piece
from ..naming import described
from ..ops import DECODINGS, OPS
from ..program import Loop, Program, Release, SpatialKernel, Step, View, all_steps
from ..schedule import (
    Assign,
    Buffer,
    Combine,
    Controller,
    Grid,
    Interval,
    Kernel,
    Range,
    Send,
    Stage,
    Statement,
    Store,
    Timing,
    Update,
)
from ..types import Axis, Names, Tensor
from ..walk import postorder

FORMAT_VERSIONS = (1, 2, 3)  # a file gets the lowest that can hold it

# A name that is one of these, or no identifier, is written in backquotes.
RESERVED = frozenset(
    """inf nan true false let next store state buffer local carry release part scatter view donate overwrite spatial
    resident nest kernel for while parallel sequential metapipe copy matrix vector link by in over visit except interior
    first last reduce dot hrir program after target axis input output sample combiner from mesh collective send if
    """.split()  # noqa: SIM905
)
_PRECEDENCE = {"|": 1, "^": 2, "&": 3, "<<": 5, ">>": 5, "+": 6, "-": 6, "*": 7, "/": 7, "//": 7, "%": 7}
_Combiners = Mapping[Combiner, str]
_OF_VERSION_3 = ("ordinal", "or_zero", "shl", "shr", "round", "round_f8e8m0", "round_f4e2m1", *DECODINGS)
_COMPARISON, _ATOM = 4, 8
_LONGEST_EXPRESSION = 72  # a longer one gets a line of its own


def format_program(program: Program) -> str:
    return "\n".join(_program(program)) + "\n"


def format_formula(expr: Expr) -> str:
    """In full, after a line for each value that is shared or long."""
    lets, (text,) = _expressions([expr], {})
    return "\n".join([*lets, text])


def format_expr(expr: Expr, names: Mapping[Expr, str], longest: int = 60) -> str:
    """One line for a remark. Values that have names go by them, and what is too long is cut short."""
    texts = {node: (name, _ATOM) for node, name in names.items() if node is not expr}
    nodes = list(postorder([expr], skip=texts.__contains__))
    reads = collections.Counter(node.tensor for node in nodes if isinstance(node, Read))
    for node in nodes:
        is_clear = isinstance(node, Read) and reads[node.tensor] == 1  # without its positions
        text, precedence = (node.tensor.name, _ATOM) if isinstance(node, Read) and is_clear else _node(node, texts, {})
        texts[node] = (text, precedence) if len(text) <= longest else (text[:longest] + "...", _ATOM)
    return texts[expr][0]


def format_grid(grid: Grid) -> str:
    """Its settings, without those that are as usual."""
    settings = {
        "persistent": grid.is_persistent,
        f"coarsen {grid.coarsening}": grid.coarsening != 1,
        "prefetch": grid.prefetches,
        f"pair {grid.paired and _index(grid.paired)}": grid.paired,
        f"swizzle {grid.swizzle}": grid.swizzle != 1,
        "reverse": grid.is_reversed,
        "library": grid.is_library,
        f"copies {grid.copies}": grid.copies,
    }
    return ", ".join(text for text, is_set in settings.items() if is_set)


def _program(program: Program) -> Iterator[str]:
    nodes = _nodes(program)
    yield f"hrir {_version(program, nodes)}"
    target = f" target {_name(program.target)}" if program.target else ""
    yield f"program {_name(program.name)} after {_name(program.after)}{target}"
    if program.is_gradient:
        yield "gradient"
    if program.mesh:
        yield "mesh " + ", ".join(f"{_name(side.name)} = {side.devices}" for side in program.mesh)
    if program.axes:
        yield "axis " + ", ".join(map(_axis, program.axes))
    yield from (f"input {_declared(tensor)}" for tensor in program.inputs)
    yield from (f"output {_declared(tensor)}" for tensor in program.outputs)
    if program.donated:
        yield f"donate {_names(program.donated)}"
    combining = (node for node in nodes if isinstance(node, Reduce | Scan) and not node.combiner.is_builtin)
    names = Names()  # two functions may have one name, as all lambdas do
    known = {each: names.fresh(each.name) for each in dict.fromkeys(node.combiner for node in combining)}
    for combiner, name in known.items():
        yield f"combiner {_name(name)} from {', '.join(_constant(each) for each in combiner.identity)}:"
        lets, merged = _expressions(combiner.merged, known)
        yield from _indented([*lets, *(f"next a{part} = {text}" for part, text in enumerate(merged))])
    if program.samples:
        yield "sample:"
        yield from _indented(line for sample in program.samples for line in _definition(sample, known))
    for step in program.body:
        if not isinstance(step, Release):
            yield ""
        yield from _step(step, known)


def _axis(axis: Axis) -> str:
    size = f"{_name(axis.whole.name)} over {_name(axis.side.name)}" if isinstance(axis, Piece) else axis.size
    return f"{_name(axis.name)} = {size}"


def _exchange(collective: Collective, source: str) -> str:
    return f"{_declared(collective.tensor)} = {collective.kind.value}({source} over {_name(collective.side.name)})"


def _nodes(program: Program) -> list[Expr]:
    values = [value for kernel in program.kernels for stage in kernel.stages for value in stage.values]
    values += [expr for nest in program.nests for expr in nest.expressions]
    return list(postorder([*(sample.body for sample in program.samples), *values]))


def _version(program: Program, nodes: Sequence[Expr]) -> int:
    ranges = (each for kernel in program.kernels for loop in kernel.controllers for each in loop.ranges)
    tensors = [*program.inputs, *(each for step in all_steps(program.body) for each in step.writes)]
    tensors += (each.tensor for nest in program.nests for each in nest.definitions)
    if (
        any(isinstance(node, Scan | Ranked) or (isinstance(node, Apply) and node.op in _OF_VERSION_3) for node in nodes)
        or any(isinstance(step, Loop) and step.is_branch for step in all_steps(program.body))
        or any(each.dtype.is_quantised and not each.dtype.is_fp8 for each in tensors)
        or any(each.listed or each.is_backward for each in ranges)
    ):
        return 3
    return 2 if program.is_gradient or any(each.needs_version_2 for each in program.kernels) else program.version


def _step(step: Step, known: _Combiners) -> Iterator[str]:
    match step:
        case Nest():
            yield f"nest {_name(step.name)}:"
            for definition in step.definitions:
                yield from _indented(_definition(definition, known, "overwrite " if step.overwrites else ""))
            if scatter := step.scatter:
                lets, (*positions, value) = _expressions([*scatter.positions, scatter.value], known)
                place = f"{_name(step.writes[0].name)}[{', '.join(positions)}]"
                over = _subscript(scatter.indices) or "[]"
                yield from _indented([*lets, f"scatter {scatter.op} {place} over {over} = {value}"])
        case Kernel():
            yield f"kernel {_name(step.name)}:"
            if step.overwrites:
                yield f"  overwrite {_declared(step.writes[0])} = {_name(step.overwrites.name)}"
            for total, base in step.accumulates.items():
                yield f"  accumulate {_declared(total)} = {_name(base.name)}"
            if settings := format_grid(step.grid):
                yield f"  grid {settings}"
            yield from _indented(_controller(step.top, known))
        case SpatialKernel():
            yield f"spatial {'metapipe' if step.is_overlapped else 'sequential'} {_name(step.name)}:"
            if step.resident:
                yield f"  resident {_names(step.resident)}"
            yield from _indented(line for inner in step.body for line in _step(inner, known))
        case View():
            yield f"view {_declared(step.tensor)} = {_name(step.source.name)}"
        case Collective():
            yield f"collective {_exchange(step, _name(step.source.name))}"
        case Release():
            yield f"release {_names(step.tensors)}"
        case Loop():
            control = _name(step.control.name)
            yield f"{step.keyword} {control}{f' in {_name(step.over.name)}' if step.over else ''}:"
            for carry in step.carried:
                yield f"  carry {_name(carry.tensor.name)} = {_name(carry.initial.name)} next {_name(carry.next.name)}"
            yield from _indented(line for inner in step.body for line in _step(inner, known))
        case _:
            assert_never(step)


def _definition(definition: Definition, known: _Combiners, if_stored: str = "") -> Iterator[str]:
    lets, (body,) = _expressions([definition.body], known)
    yield from lets
    head = f"{_name(definition.tensor.name)}: {definition.tensor.dtype}{_subscript(definition.indices)}"
    yield f"{if_stored if definition.stored else 'local '}{head} = {body}"


def _controller(controller: Controller, known: _Combiners) -> Iterator[str]:
    ranges = ", ".join(_range(each) for each in controller.ranges)
    yield f"{controller.control.value} {ranges}".rstrip() + ":"
    yield from _indented(_buffer(buffer) for buffer in (*controller.states, *controller.buffers))
    for child in controller.body:
        yield from _indented(_stage(child, known) if isinstance(child, Stage) else _controller(child, known))


def _range(each: Range) -> str:
    def interval(word: str, bounds: Interval | None) -> str:
        if bounds is None:
            return ""
        return f" {word} ({format_expr(bounds.start, {}, 10_000)}, {format_expr(bounds.stop, {}, 10_000)})"

    part = f" part {_index(each.part)}" if each.part else ""
    bounds = interval("visit", each.visited) + interval("except", each.gap) + interval("interior", each.interior)
    if listed := each.listed:
        bounds += f" from {_name(listed.numbers.name)}[{_indices(listed.per)}]"
        bounds += f" count {_name(listed.counts.name)}" if listed.counts else ""
    return f"{_index(each.index)} by {each.tile}{part}{bounds}{' backward' * each.is_backward}"


def _buffer(buffer: Buffer) -> str:
    ref = buffer.ref
    declared = f"{_name(ref.name)}: {ref.stored}{_subscript(ref.indices)} @{_name(buffer.space)}"
    if buffer.initial is None:
        return f"buffer {declared} * {buffer.slots}"
    return f"state {declared}{f' * {buffer.slots}' * (buffer.slots > 1)} = {_constant(buffer.initial)}"


def _stage(stage: Stage, known: _Combiners) -> Iterator[str]:
    units = "".join(f" * {count}" for count in stage.array or filter(None, [stage.units]))
    timing = "" if stage.timing is Timing.IN_TURN else f" {stage.timing.value}"
    head = f"{stage.engine.value} {_name(stage.name)} @{_name(stage.worker)}{units}{timing}:"
    taken = tuple(ref.name for ref in (*stage.consumes, *stage.produces))
    lets, values = _expressions(stage.values, known, stage.labels, taken)
    lines = [*lets, *map(_statement, stage.statements, values)]
    yield from [f"{head} {lines[0]}"] if len(lines) == 1 else [head, *_indented(lines)]


def _statement(statement: Statement, value: str) -> str:
    match statement:
        case Assign():
            return f"{_name(statement.target.name)} = {value}"
        case Update():
            return f"next {_name(statement.target.name)} = {value}"
        case Send():
            return f"send {_exchange(statement.collective, value)}"
        case Combine():
            positions = ", ".join(format_expr(each, {}) for each in statement.positions)
            over = _subscript(statement.indices) or "[]"
            return f"scatter {statement.op} {_name(statement.tensor.name)}[{positions}] over {over} = {value}"
        case Store():
            tensor = statement.tensor
            return f"store {_name(tensor.name)}: {tensor.dtype}{_subscript(statement.indices)} = {value}"
        case _:
            assert_never(statement)


def _expressions(
    roots: Sequence[Expr], known: _Combiners, labels: Mapping[Expr, str] | None = None, taken: tuple[str, ...] = ()
) -> tuple[list[str], list[str]]:
    """`let` lines for the values that are labelled, shared or long, and the text of each root in terms of them."""
    labels = labels or {}
    order = list(postorder(roots))
    uses = Counter([*roots, *(arg for node in order for arg in node.args)])
    axes = tuple(index.axis.name for node in order for index in (*node.free, *getattr(node, "over", ())))
    names = Names((*taken, *axes))
    lets: list[str] = []
    named: dict[Expr, str] = {}
    texts: dict[Expr, tuple[str, int]] = {}
    for node in order:
        text, _ = texts[node] = _node(node, texts, known)
        is_inner = uses[node] > 1 or node not in roots
        is_shared = uses[node] > 1 and not (isinstance(node, Read) and not any(arg.args for arg in node.args))
        if node.args and is_inner and (is_shared or node in labels or len(text) > _LONGEST_EXPRESSION):
            what = described(node, named)
            wanted = labels.get(node, what)
            named[node] = names.fresh(wanted, f"new_{wanted}" if node in roots else what)
            lets.append(f"let {_name(named[node])} = {text}")
            texts[node] = (_name(named[node]), _ATOM)
    return lets, [texts[root][0] for root in roots]


def _node(node: Expr, texts: Mapping[Expr, tuple[str, int]], known: _Combiners) -> tuple[str, int]:
    """The text of one node, given those of its operands, and how tightly it binds."""
    args = ", ".join(texts[arg][0] for arg in node.args)
    combiner = _name(known.get(node.combiner, node.combiner.name)) if isinstance(node, Reduce | Scan) else ""
    match node:
        case Const():
            return _constant(node), _ATOM
        case Index():
            return _index(node), _ATOM
        case Ref():
            return _name(node.name), _ATOM
        case TileEnd():
            return f"{'last' if node.last else 'first'}({_index(node.index)})", _ATOM
        case Read():
            return f"{_name(node.tensor.name)}[{args}]", _ATOM
        case Apply():
            if (symbol := OPS[node.op].symbol) is None:
                return f"{node.op}({args})", _ATOM
            precedence = _PRECEDENCE.get(symbol, _COMPARISON)
            (left, left_binds), (right, right_binds) = (texts[arg] for arg in node.args)
            if left_binds < precedence or _is_confusable(left_binds, precedence):
                left = f"({left})"
            if right_binds <= precedence or _is_confusable(right_binds, precedence):
                right = f"({right})"
            return f"{left} {symbol} {right}", precedence
        case Reduce():
            part = f".{node.part}" if len(node.args) > 1 else ""
            return (
                f"reduce {combiner}({args} over {_indices(node.over)}){part}",
                _ATOM,
            )
        case Scan():
            elements = ", ".join(texts[arg][0] for arg in node.elements)
            head = f"{'backward_scan' if node.is_backward else 'scan'} {combiner}"
            return f"{head}({elements} over {_index(node.along)}){f'.{node.part}' * (len(node.elements) > 1)}", _ATOM
        case Ranked():
            return f"ranked({args} over {_indices(node.over)})", _ATOM
        case Dot():
            return f"dot {node.precision}({args} over {_indices(node.over)})", _ATOM
        case _:
            assert_never(node)


def _is_confusable(operand: int, operator: int) -> bool:
    """A comparison under `&` or another comparison is bracketed, since languages disagree on which binds tighter."""
    return operand == _COMPARISON and operator <= _COMPARISON


def _constant(node: Const) -> str:
    return repr(node.value).lower()


def _declared(tensor: Tensor) -> str:
    axes = ", ".join(_name(axis.name) for axis in tensor.axes)
    return f"{_name(tensor.name)}: {tensor.dtype}" + (f"[{axes}]" if axes else "")


def _names(tensors: Iterable[Tensor]) -> str:
    return ", ".join(_name(tensor.name) for tensor in tensors)


def _subscript(indices: tuple[Index, ...]) -> str:
    return f"[{_indices(indices)}]" if indices else ""


def _indices(indices: tuple[Index, ...]) -> str:
    return ", ".join(map(_index, indices))


def _index(index: Index) -> str:
    return _name(index.axis.name) + "'" * index.number


def _name(name: str) -> str:
    return name if re.fullmatch(r"[^\W\d]\w*", name) and name not in RESERVED else f"`{name}`"


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return ("  " + line for line in lines)
