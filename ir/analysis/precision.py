"""Finds where a GPU may use a rough `tanh`, `erf` or division, because something hides their last bits.

A user's combiner always gets the exact ones.
"""

from __future__ import annotations

from collections.abc import Iterable

from ..expr import Const, Expr, Reduce, Ref, Scan, is_one_of
from ..ops import STEP_FUNCTIONS
from ..schedule import Assign, Kernel
from ..types import DType
from ..walk import postorder

_SCALINGS = ("mul", "div", "neg", "round_f32")


def may_use_rough_functions(kernel: Kernel) -> bool:
    """Either all its results are narrow, or each such value goes straight into a buffer with fewer digits than f16."""
    statements = [each for stage in kernel.stages for each in stage.statements]
    nodes = list(postorder(each.value for each in statements))
    if any(map(_shows_a_tanh, nodes)):
        return False
    wide = [each.value for each in statements if not (isinstance(each, Assign) and _is_coarse(each.target.stored))]
    is_seen = any(is_one_of(each, "tanh", "erf") for each in (*wide, *(arg for node in nodes for arg in node.args)))
    return not is_seen or all(tensor.dtype.is_narrow for tensor in kernel.writes)


def is_logistic(node: Expr) -> bool:
    """`x / (1 + exp(y))`. The exponential errs more than a rough division, which is exact where that gives 0 or 1."""
    terms = node.args[1].args if is_one_of(node, "div") and is_one_of(node.args[1], "add") else ()
    return Const(1.0) in terms and any(is_one_of(each, "exp") for each in terms)


def _shows_a_tanh(node: Expr) -> bool:
    """Whatever the types: another kernel must match a `strict` one, a step magnifies it, and `x - tanh(x)` cancels."""
    if is_one_of(node, "strict"):
        return is_one_of(node.args[0], "tanh")
    if is_one_of(node, *STEP_FUNCTIONS):
        return any(map(_scaled_tanhs, node.args))
    pairs = (node.args, node.args[::-1]) if is_one_of(node, "add", "sub") else ()
    return any((tanhs := _scaled_tanhs(one)) and _sources(tanhs) & _sources([other]) for one, other in pairs)


def _scaled_tanhs(value: Expr) -> list[Expr]:
    scalings = postorder([value], skip=lambda node: not is_one_of(node, *_SCALINGS))
    return [each for each in (value, *(arg for node in scalings for arg in node.args)) if is_one_of(each, "tanh")]


def _sources(values: Iterable[Expr]) -> set[Expr]:
    """The buffers that they come from element by element."""
    return {
        node for node in postorder(values, skip=lambda node: isinstance(node, Reduce | Scan)) if isinstance(node, Ref)
    }


def _is_coarse(dtype: DType) -> bool:
    return dtype.is_narrow and dtype is not DType.F16
