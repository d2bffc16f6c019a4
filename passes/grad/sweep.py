"""The backward sweep over one region: hands each pattern's cotangent on to the tensors that it reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from ...ir.errors import Span
from ...ir.expr import Apply, Const, Dot, Expr, Index, Read, Reduce, Scan, apply, indices_of, positions_in, reduce
from ...ir.graph import Definition, Scatter
from ...ir.types import DType, Tensor
from ...ir.walk import Substitution, postorder
from ..tape import Tape, moved, whole
from .activity import active_nodes
from .cotangents import ALWAYS, Cotangent, added, cotangent_type
from .derivatives import operand_cotangents
from .inverses import inverse_of
from .primitives import operation_of
from .scans import element_cotangents


class Sweep:
    """A tensor's cotangent comes in parts, one from each read of it. Each is at the tensor's usual indices."""

    def __init__(self, tape: Tape, active: Iterable[Tensor]) -> None:
        self.tape = tape
        self.active = set(active)
        self._sources = frozenset(self.active)
        self.in_range: Collection[Expr] = ()  # the exponentials that cannot overflow
        self.arithmetic = Substitution()  # writes out the positions that need no data
        self._parts: defaultdict[Tensor, list[Cotangent]] = defaultdict(list)
        self._scatters: defaultdict[Tensor, list[tuple[Scatter, Span | None]]] = defaultdict(list)

    def add(self, tensor: Tensor, part: Cotangent) -> None:
        if tensor in self.active:
            self._parts[tensor].append(part)

    def reaches(self, tensor: Tensor) -> bool:
        return tensor in self._parts or tensor in self._scatters

    def total(self, tensor: Tensor, span: Span | None) -> Cotangent:
        """Once all its readers have been swept."""
        total = added(self._parts.pop(tensor, []))
        for scatter, own in self._scatters.pop(tensor, []):
            target = self.tape.tensor(f"d_{tensor.name}", DType.F32, tensor.axes)
            total = Cotangent(whole(self.tape.store(target, total.zeroed, own or span, scatter)))
        return total

    def stored_total(self, tensor: Tensor, dtype: DType, span: Span | None) -> Tensor:
        """The same, in a tensor of its shape."""
        value = self.total(tensor, span).zeroed
        if isinstance(value, Read) and value is whole(Tensor(value.tensor.name, dtype, tensor.axes)):
            return value.tensor
        return self.tape.store(self.tape.tensor(f"d_{tensor.name}", dtype, tensor.axes), value, span)

    def through_definition(self, definition: Definition) -> None:
        tensor, indices, body, span = definition.tensor, definition.indices, definition.body, definition.span
        total, usual = (
            self._settled(self.total(tensor, span), tensor, indices_of(tensor.axes), span),
            indices_of(tensor.axes),
        )
        given, own = (
            Cotangent(moved(total.value, usual, indices), moved(total.live, usual, indices)),
            Read(tensor, indices),
        )
        if isinstance(body, Dot):
            self._through_product(body, given, definition)
        elif isinstance(body, Scan):
            for part, each in element_cotangents(self.tape, body, given.zeroed, definition).items():
                self.through_expression(body.elements[part], each, indices, span)
        elif isinstance(body, Reduce):
            terms, domain = body.args[body.part], (*indices, *body.over)
            if operation_of(body) != "add":
                given = self._shared_among_ties(
                    given, apply("or", apply("eq", terms, own), apply("ne", terms, terms)), body.over, definition
                )
            self.through_expression(terms, given, domain, span)
        else:
            self.through_expression(body, given, indices, span, own)

    def through_expression(
        self, root: Expr, given: Cotangent, domain: Sequence[Index], span: Span | None, own: Expr | None = None
    ) -> None:
        """`root` is computed at each position of the `domain`, and holds no reduction. `own` reads its value."""
        active, parts = active_nodes([root], self.active), defaultdict[Expr, list[Cotangent]](list, {root: [given]})
        for node in reversed(list(postorder([root], skip=lambda node: node not in active))):
            if isinstance(node, Read):
                self._through_read(node, added(parts[node]), domain, span)
                continue
            assert isinstance(node, Apply)
            value = own if own and node is root else node
            for arg, part in operand_cotangents(node, value, added(parts[node]), node not in self.in_range):
                parts[arg].append(part)

    def _through_product(self, dot: Dot, given: Cotangent, home: Definition) -> None:
        """The cotangent of one operand is the product of the result's with the other."""
        tape, name, domain = self.tape, f"d_{home.tensor.name}", (*home.indices, *dot.over)
        zeroed = tape.pattern(name, cotangent_type(home.tensor.dtype), given.zeroed, home.indices, home.span)
        for operand, other in (dot.args, dot.args[::-1]):
            if not active_nodes([operand], self.active):
                continue
            summed = [index for index in domain if index not in operand.free]
            shared = tuple(index for index in summed if index in zeroed.free and index in other.free)
            value = Dot(dot.precision, shared, (zeroed, other)) if shared else apply("mul", zeroed, other)
            like = operand.tensor if isinstance(operand, Read) else home.tensor
            value = tape.pattern(f"d_{like.name}", cotangent_type(like.dtype), value, operand.free, home.span)
            self.through_expression(operand, Cotangent(value), [i for i in domain if i not in shared], home.span)

    def _shared_among_ties(self, given: Cotangent, is_tied: Expr, over: Sequence[Index], home: Definition) -> Cotangent:
        tape, name, order, span = self.tape, home.tensor.name, (*home.indices, *over), home.span
        is_tied = tape.pattern(f"is_{name}", DType.BOOL, is_tied, order, span)
        ties = tape.summed(f"{name}_ties", DType.F32, apply("to_f32", is_tied), over, order, span)
        share = tape.pattern(f"d_{name}_share", DType.F32, apply("div", given.value, ties), order, span)
        return Cotangent(share, given.live).only(is_tied)

    def _through_read(self, read: Read, given: Cotangent, domain: Sequence[Index], span: Span | None) -> None:
        """An element that is read many times gets the sum over those reads."""
        tape, tensor = self.tape, read.tensor
        name, dtype, order = f"d_{tensor.name}", cotangent_type(tensor.dtype), [*read.free, *domain]
        if not (positions_in(domain) and tensor.size_bytes):
            return
        if repeated := [index for index in domain if index not in read.free]:
            total = tape.summed(name, dtype, given.zeroed, repeated, domain, span)
            given = Cotangent(
                total, ALWAYS if tensor in self._sources else self._anywhere(given.live, repeated, domain, span)
            )
        if not (inverse := inverse_of(read, self.arithmetic)):
            indices = tuple(sorted(read.free, key=lambda index: index in read.args))
            updates = tape.pattern(f"{name}_updates", dtype, given.zeroed, indices, span)
            self._scatters[tensor].append((Scatter("add", indices, read.args, updates), span))
            return
        given = self._settled(given, tensor, order, span)
        part = Cotangent(inverse(given.value), inverse(given.live)).only(inverse.is_hit)
        if rest := [index for index in read.free if index not in inverse.solved]:
            part = Cotangent(tape.summed(name, dtype, part.zeroed, rest, inverse.places, span))
        value, live = (moved(each, inverse.places, indices_of(tensor.axes)) for each in (part.value, part.live))
        self.add(tensor, Cotangent(value, live))

    def _anywhere(self, live: Expr, over: Sequence[Index], order: Sequence[Index], span: Span | None) -> Expr:
        """A value that is broadcast is shut out only if all its copies are."""
        if not (varying := tuple(index for index in over if index in live.free)):
            return live
        return apply(
            "gt",
            self.tape.pattern("counts", DType.I32, reduce("max", varying, apply("to_i32", live)), order, span),
            Const(0),
        )

    def _settled(self, given: Cotangent, of: Tensor, order: Sequence[Index], span: Span | None) -> Cotangent:
        """As patterns, so that no expression grows with the length of the program."""
        value = self.tape.pattern(f"d_{of.name}", cotangent_type(of.dtype), given.value, order, span)
        return Cotangent(value, self.tape.pattern(f"{of.name}_counts", DType.BOOL, given.live, order, span))
