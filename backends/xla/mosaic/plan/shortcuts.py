"""Finds where a kernel may take a cheaper form of an operation, because no result can show the difference."""

from __future__ import annotations

import math
from collections.abc import Collection

import networkx as nx

from .....ir.analysis.precision import is_logistic, may_use_rough_functions
from .....ir.expr import Apply, Const, Dot, Expr, Reduce, Scan, is_one_of
from .....ir.ops import COMPARISONS, STEP_FUNCTIONS
from .....ir.schedule import Engine, Kernel, Stage, Store
from .....ir.walk import postorder

_NEVER_EXACT = {"exp", "log", "log1p", "tanh", "rough_tanh", "erf", "sin", "cos"}  # nobody counts on their last bits


class Shortcuts:
    """`products` are those of the tensor cores."""

    def __init__(self, kernel: Kernel, products: Collection[Dot]) -> None:
        statements = [each for stage in kernel.stages for each in stage.statements]
        nodes = list(postorder(each.value for each in statements))
        operations = {node.op for node in nodes if isinstance(node, Apply)}
        is_narrow = all(tensor.dtype.is_narrow for tensor in kernel.writes)
        self.has_rough_functions = may_use_rough_functions(kernel)

        self._flow = nx.DiGraph((each.value, each.target) for each in statements if not isinstance(each, Store))
        self._flow.add_nodes_from(nodes)
        self._flow.add_edges_from((arg, node) for node in nodes if _passes_bits_on(node) for arg in node.args)
        self._reduced = self._reached_from([node for node in nodes if isinstance(node, Reduce | Scan)])
        rough = [node for node in nodes if is_one_of(node, "div", "pow")]
        # Two sweeps that compute one value must do so alike, so all that share a divisor or a base go the same way.
        seen = {_kind(node) for node in rough if not (is_narrow or is_logistic(node)) or self._is_seen(node)}
        self._hidden = {_kind(node) for node in rough} - seen

        # An error that is common to a row's weights cancels, if one sweep both applies them and adds them up.
        sweeps = [each for each in kernel.controllers if any(map(_is_matrix_stage, each.body))]
        is_normalised = len(products) > 1 and len(sweeps) == 1 and "strict" not in operations
        self.rough_scores = {
            ref for stage in kernel.stages if is_normalised and _is_matrix_stage(stage) for ref in stage.produces
        }

    def hides(self, node: Apply) -> bool:
        """Whether a quotient or a power may be off in its last bits."""
        return _kind(node) in self._hidden

    def _reached_from(self, sources: list[Expr]) -> set[Expr]:
        return {node for layer in nx.bfs_layers(self._flow, sources) for node in layer}

    def _is_seen(self, source: Expr) -> bool:
        """By a comparison, a step function, or a difference from something that was reduced."""
        reached = self._reached_from([source])
        for node in (each for each in reached if isinstance(each, Apply) and each is not source):
            if node.op in ("add", "sub"):
                if not reached.issuperset(node.args) and not self._reduced.isdisjoint(node.args):
                    return True
            elif node.op in (*STEP_FUNCTIONS, "strict") and not _tests_only_a_sign(node):
                return True
        return False


def _kind(node: Apply) -> tuple[str, Expr]:
    return node.op, node.args[node.op == "div"]


def _passes_bits_on(node: Expr) -> bool:
    return not (isinstance(node, Dot) or (isinstance(node, Apply) and node.op in _NEVER_EXACT))


def _tests_only_a_sign(node: Apply) -> bool:
    limits = (arg.value for arg in node.args if isinstance(arg, Const))
    return node.op in COMPARISONS and any(limit == 0 or math.isinf(limit) for limit in limits)


def _is_matrix_stage(child: object) -> bool:
    return isinstance(child, Stage) and child.engine is Engine.MATRIX
