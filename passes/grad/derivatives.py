"""The derivative of each scalar operation: from the cotangent `g` of its result `y`, those of its operands."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ...ir.expr import Apply, Const, Expr, apply, apply_all
from ...ir.ops import DECODINGS, ROUNDINGS
from .cotangents import ZERO, Cotangent

# Their results are floats with no gradient.
FLAT = ("floor", "round", "floordiv", "binade", "to_f32", "unit", "stop_gradient", *DECODINGS)
PASSING = ("strict", *ROUNDINGS)

_ONE, _HALF, _LN_2 = Const(1.0), Const(0.5), Const(math.log(2))


def operand_cotangents(node: Apply, y: Expr, given: Cotangent, may_overflow: bool) -> Iterator[tuple[Expr, Cotangent]]:
    """`y` is the node, or a read of its value. `may_overflow` says whether that may be an infinite exponential."""
    match node:
        case Apply("where", (condition, chosen, other)):
            yield chosen, given.only(condition)
            yield other, given.only(apply("not", condition))
        case Apply("max" | "min" as op, (a, b)):
            shared = Cotangent(_product(given.value, apply("where", apply("eq", a, b), _HALF, _ONE)), given.live)
            yield a, shared.only(apply("ge" if op == "max" else "le", a, b))
            yield b, shared.only(apply("le" if op == "max" else "ge", a, b))
        case Apply("finite", (x,)):
            yield x, given.only(apply("eq", x, y))
        case _:
            values = _by_the_chain_rule(node, y, given.value, may_overflow)
            yield from ((arg, Cotangent(value, given.live)) for arg, value in zip(node.args, values, strict=True))


def _by_the_chain_rule(node: Apply, y: Expr, g: Expr, may_overflow: bool) -> list[Expr]:
    x, other = node.args[0], node.args[-1]
    match node.op:
        case "add":
            return [g, g]
        case "sub":
            return [g, apply("neg", g)]
        case "neg":
            return [apply("neg", g)]
        case "mul":
            return [_product(g, other), _product(g, x)]
        case "fma":
            return [_product(g, node.args[1]), _product(g, x), g]
        case "div":
            return [apply("div", g, other), apply("div", apply("neg", _product(g, y)), other)]
        case "mod":
            return [g, apply("neg", _product(g, apply("floordiv", x, other)))]
        case "pow":
            steep = not (isinstance(other, Const) and other.value >= 1)
            return [_by_steep(g, slope) if steep else _product(g, slope) for slope in _slopes_of_a_power(x, other, y)]
        case "abs":
            negative = apply("where", apply("lt", x, ZERO), apply("neg", g), ZERO)
            return [apply("where", apply("gt", x, ZERO), g, negative)]
        case "exp" | "exp2":
            # In 1 / (1 + exp(x)), g has vanished by the time that y overflows.
            scaled = _by_steep(g, y) if may_overflow else _product(g, y)
            return [scaled if node.op == "exp" else _product(scaled, _LN_2)]
        case "log":
            return [_quotient(g, x)]
        case "log2":
            return [apply("div", _quotient(g, x), _LN_2)]
        case "log1p":
            return [_quotient(g, apply("add", x, _ONE))]
        case "sqrt":
            return [_product(_quotient(g, y), _HALF)]
        case "rsqrt":
            return [_by_steep(g, _product(Const(-0.5), apply("div", y, x)))]
        case "tanh" | "rough_tanh":
            return [_product(g, apply("sub", _ONE, _product(y, y)))]
        case "erf":
            return [_product(g, Const(2 / math.sqrt(math.pi)), apply("exp", apply("neg", _product(x, x))))]
        case "sin":
            return [_product(g, apply("cos", x))]
        case "cos":
            return [apply("neg", _product(g, apply("sin", x)))]
    assert node.op in PASSING
    return [g]


def _slopes_of_a_power(base: Expr, exponent: Expr, y: Expr) -> list[Expr]:
    """x ** 0 is 1, and 0 ** x is 0, all around."""
    lower = _product(exponent, apply("pow", base, apply("sub", exponent, _ONE)))
    growth = _product(y, apply("log", base))
    return [apply("where", apply("eq", each, ZERO), ZERO, slope) for each, slope in ((exponent, lower), (base, growth))]


def _by_steep(g: Expr, slope: Expr) -> Expr:
    """Here 0 * inf is 0."""
    return _product(g, apply("where", apply("eq", g, ZERO), apply("finite", slope), slope))


def _quotient(g: Expr, x: Expr) -> Expr:
    """Here 0 / 0 is 0: the logarithm of an empty total may be one that nothing depends on."""
    return apply("div", g, apply("where", apply("and", apply("eq", g, ZERO), apply("eq", x, ZERO)), _ONE, x))


def _product(*factors: Expr) -> Expr:
    return apply_all("mul", factors)
