"""Finds what each line of the IR's text defines and uses, with the IR's own grammar."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, MutableMapping
from dataclasses import dataclass, field

from lark import Token

from ...ir.errors import Error, Source, Span
from ...ir.mesh import Collective
from ...ir.program import Loop, Program, View, all_steps
from ...ir.text.syntax import Node, name_of, syntax_tree
from .listings import Item, Row, rows_of

_VALUES = ("definition", "view", "collective", "carry", "let", "buffer", "store", "overwrite", "accumulate")


@dataclass(eq=False, kw_only=True)
class Part(Item):
    """An item of the IR. Its `kind` is a rule of the grammar; a state is a buffer, and a scatter or a send a store."""

    kind: str
    name: str = ""
    kernel: str = ""  # or nest
    stage: str = ""
    span: Span | None = None
    operands: list[Part] = field(default_factory=list)  # in its own kernel, or for a definition anywhere
    tensors: list[str] = field(default_factory=list)  # that it reads or lists; for a controller, its axes
    operations: list[str] = field(default_factory=list)  # as they are spelt, in the order that they are done
    inner: list[Part] = field(default_factory=list)  # of a controller
    slots: int = 1

    @property
    def key(self) -> tuple[str, ...]:
        """What it keeps through a pass that leaves it alone."""
        return self.kind, self.kernel, self.stage if self.kind == "let" else "", self.name

    @property
    def is_value(self) -> bool:
        return self.kind in _VALUES

    @property
    def is_load(self) -> bool:
        return self.kind == "buffer" and bool(self.tensors)


class IrText:
    """The rows of a text, and their parts, with operands first. The parts get their spans from the `program`."""

    def __init__(self, text: str, program: Program | None = None) -> None:
        self.rows: list[Row] = rows_of(text)
        self.parts: list[Part] = []
        self._spans = dict(_spans_in(program)) if program else {}
        self._tensors: dict[str, Part] = {}
        try:
            nodes = syntax_tree(Source("", text)).children[1:]
        except Error:  # a plug-in may give a name that the text cannot spell; the rows are still worth showing
            nodes = []
        for node in filter(None, nodes):
            self._step(node, kernel="")
        self.by_kernel: defaultdict[str, list[Part]] = defaultdict(list)
        for part in self.parts:
            self.by_kernel[part.kernel].append(part)

    def users_of(self, combiner: Part) -> list[Part]:
        spellings = {f"reduce {combiner.name}", f"scan {combiner.name}"}
        return [each for each in self.parts if not spellings.isdisjoint(each.operations)]

    def _add(self, node: Node, kind: str, name: str = "", kernel: str = "", stage: str = "") -> Part:
        part = Part(kind=kind, name=name, kernel=kernel, stage=stage)
        part.span = None if stage else self._spans.get(name)
        self.parts.append(part)
        self._mark(node, part)
        return part

    def _mark(self, node: Node, part: Part) -> None:
        self.rows[node.meta.line - 1].item = part

    def _step(self, node: Node, kernel: str) -> None:
        children = [each for each in node.children if each is not None and not isinstance(each, Token)]
        match node.data:
            case "nest" | "samples":
                name = _name(node) if node.data == "nest" else ""
                self._add(node, node.data, name, name)
                self._definitions(children, name)
            case "combiner":
                combiner = self._add(node, node.data, _name(node))
                for line in children:
                    self._mark(line, combiner)
            case "kernel" | "spatial_kernel":
                self._add(node, node.data, _name(node), _name(node))
                for child in children:
                    self._step(child, _name(node))
            case "loop" | "accumulations":
                if node.data == "loop":
                    self._add(node, node.data, _name(node))
                for child in children:
                    self._step(child, "" if node.data == "loop" else kernel)
            case "controller":
                self._controller(node, kernel, {})
            case "view" | "collective" | "carry":
                part = self._add(node, node.data, _name(node))
                part.tensors = _names(node)[node.data != "view" :]
                part.operands = [self._tensors[each] for each in part.tensors if each in self._tensors]
                self._tensors[part.name] = part
            case "input" | "output" | "overwrite" | "accumulate":
                self._add(node, node.data, _name(node), kernel)
            case "release" | "resident" | "donate":
                self._add(node, node.data, ", ".join(_names(node)), kernel).tensors = _names(node)
            case _:
                self._add(node, node.data, kernel=kernel)

    def _definitions(self, lines: list[Node], nest: str) -> None:
        """A `let` is part of the definition or the scatter after it, and a scatter of the definition before it."""
        pending: list[Node] = []
        for line in lines:
            pending.append(line)
            if line.data == "let":
                continue
            part = self._add(line, line.data, _name(line), nest) if line.data == "definition" else self.parts[-1]
            for each in pending:
                self._mark(each, part)
                _note_uses(part, each, {})
            part.operands = [self._tensors[each] for each in part.tensors if each in self._tensors]
            self._tensors[part.name] = part
            pending.clear()

    def _controller(self, node: Node, kernel: str, buffers: dict[str, Part]) -> None:
        _, ranges, *lines = node.children
        axes = [_name(each.children[0]) for each in ranges.children]
        earlier = sum(each.kind == "controller" and each.tensors == axes for each in self._own_parts(kernel))
        controller, start = self._add(node, "controller", f"{axes} {earlier}", kernel), len(self.parts)
        controller.tensors = axes
        controller.operations = [each.data for each in ranges.iter_subtrees() if each.data in ("interval", "listed")]
        for line in lines:
            if line.data == "controller":
                self._controller(line, kernel, buffers)
            elif line.data == "stage":
                self._stage(line, kernel, buffers)
            else:  # it takes its place among the parts where it is filled
                slots = int(float(line.children[2] or 1))
                buffers[_name(line)] = Part(kind="buffer", name=_name(line), kernel=kernel, slots=slots)
                self._mark(line, buffers[_name(line)])
        controller.inner = self.parts[start:]

    def _own_parts(self, kernel: str) -> Iterator[Part]:
        for part in reversed(self.parts):
            if part.kernel != kernel:
                return
            yield part

    def _stage(self, node: Node, kernel: str, buffers: dict[str, Part]) -> None:
        stage, lines = _name(node), node.children[5:]
        if lines[0].meta.line > node.meta.line:
            self._add(node, "stage", stage, kernel, stage)
        scope = ChainMap({}, buffers)
        for line in lines:
            if line.data in ("assign", "update"):
                part = buffers[_name(line)]
                part.stage = stage
                self.parts.append(part)
                self._mark(line, part)
            else:
                name = _names(line)[1] if line.data == "scatter" else _name(line)
                part = self._add(line, "let" if line.data == "let" else "store", name, kernel, stage)
            _note_uses(part, line, scope)
            if line.data == "send":
                part.operands.append(buffers[_names(line)[1]])
            elif line.data == "let":
                scope[part.name] = part


def _note_uses(part: Part, line: Node, scope: MutableMapping[str, Part]) -> None:
    for node in line.iter_subtrees():
        match node.data:
            case "variable" if _name(node) in scope:
                part.operands.append(scope[_name(node)])
            case "read":
                part.tensors.append(_name(node))
            case "binary":
                part.operations.append(str(node.children[1]))
            case "call":
                part.operations.append(_name(node))
            case "reduce":
                part.operations.append(f"reduce {_name(node)}")
            case "scan":
                part.operations.append(f"scan {_names(node)[1]}")
            case "dot":
                part.operations.append(node.data)


def _names(node: Node) -> list[str]:
    return [name_of(each) for each in node.children if isinstance(each, Token) and each.type in ("NAME", "QUOTED")]


def _name(node: Node) -> str:
    """What it declares, or else the first name in it."""
    typed = [each for each in node.children if getattr(each, "data", None) == "typed"]
    return _names(typed[0] if typed else node)[0]


def _spans_in(program: Program) -> Iterable[tuple[str, Span | None]]:
    definitions = (*program.samples, *(each for nest in program.nests for each in nest.definitions))
    yield from ((each.tensor.name, each.span) for each in definitions)
    for step in all_steps(program.body):
        if isinstance(step, Loop):
            yield from ((tensor.name, step.span) for tensor in (step.control, *step.writes))
        elif isinstance(step, View | Collective):
            yield step.tensor.name, step.span
