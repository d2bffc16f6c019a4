"""A nest as one formula for each tensor that it stores, with everything local written in."""

from __future__ import annotations

import dataclasses

from ...ir.errors import Span
from ...ir.expr import Dot, Expr, Index, Reduce, Reduction
from ...ir.graph import Nest
from ...ir.types import Axis
from ...ir.walk import Substitution, postorder, rewrite
from ..algebra.scales import pull_scale_out


class Formulas:
    """Values that two patterns share come out as one node, since their indices are unified along the edges."""

    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        self._definitions = {each.tensor: each for each in nest.definitions}
        self.substitute = Substitution({each.tensor: (each.indices, each.body) for each in nest.definitions})
        stored = (each for each in nest.definitions if each.stored)
        inlined = {each: self.substitute(each.body, {}) for each in stored}
        new = rewrite(inlined.values(), pull_scale_out)
        origins = self.substitute.origins
        for node, origin in list(origins.items()):
            if (changed := new.get(node, node)) is not node and changed.args:
                is_pulled = isinstance(node, Reduce) and not isinstance(changed, Reduce)
                origins.setdefault(changed.args[0] if is_pulled else changed, origin)
        self.results = [dataclasses.replace(each, body=new[body]) for each, body in inlined.items()]
        self.nodes = list(postorder(result.body for result in self.results))
        self.reductions: list[Reduction] = [node for node in self.nodes if isinstance(node, Reduce | Dot)]

    @property
    def axes(self) -> list[Axis]:
        indices: list[Index] = [index for result in self.results for index in result.indices]
        indices += [index for reduction in self.reductions for index in reduction.over]
        return list(dict.fromkeys(index.axis for index in indices))

    def label(self, node: Expr) -> str | None:
        """The source's name for the value that `node` is an element of."""
        origin = self.substitute.origins.get(node)
        return origin.name if origin else None

    def span(self, node: Expr) -> Span | None:
        origin = self.substitute.origins.get(node)
        return self._definitions[origin].span if origin else self.nest.span
