"""Has the memory combine a thread's values with its own, in PTX. `$0` is their address."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith
from jaxlib.mlir.dialects import llvm

from .....ir.analysis.summation import FEW_TERMS, most_plain_terms
from ....evaluator import Array
from ...common.scalars import OPERATIONS

# For what the memory cannot do, a thread tries until nobody has changed the element in between.
_INSTRUCTIONS = {"add": "add.rn", "mul": "mul.rn", "max": "max.NaN", "min": "min.NaN"}
_BY_FMA = {  # before Hopper, bf16 has only that
    "add.rn.bf16": "mov.b16 wanted, 0x3F80; fma.rn.bf16 wanted, known, wanted, {0};",
    "mul.rn.bf16": "mov.b16 wanted, 0x8000; fma.rn.bf16 wanted, known, {0}, wanted;",
}
_SWAP = """{{
.reg .b{bits} seen, known, wanted;
.reg .pred is_pending;
ld.relaxed.gpu.global.b{bits} seen, {at};
again:
mov.b{bits} known, seen;
{step}
setp.ne.b{bits} is_pending, wanted, known;
@is_pending atom.global.cas.b{bits} seen, {at}, known, wanted;
setp.ne.b{bits} is_pending, seen, known;
@is_pending bra again;
}}"""

# Floats are ordered as their bits are: upwards among the positive ones, and downwards among the others. Whoever sees
# a NaN, or brings one, sends the NaN that wins by this order.
_EXTREME = """{{
.reg .b32 wanted;
.reg .pred is_due, is_nan, is_positive, is_negative;
{op}.NaN.f32 wanted, {old}, {value};
setp.nan.f32 is_nan, wanted, wanted;
selp.b32 wanted, {nan}, wanted, is_nan;
setp.ne.b32 is_due, wanted, {old};
setp.ge.and.s32 is_positive|is_negative, wanted, 0, is_due;
@is_positive red.global.{op}.s32 {at}, wanted;
@is_negative red.global.{other}.u32 {at}, wanted;
}}"""
_EXTREMES = {"max": {"other": "min", "nan": "0x7FFFFFFF"}, "min": {"other": "max", "nan": "0xFFFFFFFF"}}

# Rounding a term that is far smaller than the sum loses a share of the sum's last place, and the same share each
# time if the terms are alike. So with that probability, a whole last place is added back: then the errors cancel.
# Every term has dice of its own, which say nothing of when it arrives.
_DICE = """.reg .b32 dice, bits;
mov.u32 dice, %ctaid.x;
mov.u32 bits, %tid.x;
mad.lo.u32 dice, dice, 0x9E3779B1, {salt};
mad.lo.u32 dice, bits, 0x85EBCA6B, dice;
shr.u32 bits, dice, 16;
xor.b32 dice, dice, bits;
mul.lo.u32 dice, dice, 0x9E3779B1;
shr.u32 bits, dice, 15;
xor.b32 dice, dice, bits;
mul.lo.u32 dice, dice, 0x85EBCA6B;"""

_SORT = """setp.ge.s32 is_inside, {offset}, 0;
setp.ge.and.s32 is_seen|is_unseen, {terms}, {few}, is_inside;
or.pred is_any, is_any, is_seen;"""

# By the time that a last place arrives, the sum may have outgrown it. So it is dithered in its turn, by what is left of
# the dice.
_DITHER = """{{
.reg .f32 term, chance, sum, lost, place, one, other;
.reg .pred is_due;
mov.f32 term, {value};
mad.lo.u32 dice, dice, 0x2C9277B5, 0xAC564B05;
cvt.rn.f32.u32 chance, dice;
mul.rn.f32 chance, chance, 0f2F800000;
again:
add.rn.f32 sum, {old}, term;
sub.rn.f32 lost, sum, {old};
sub.rn.f32 lost, term, lost;
and.b32 place, sum, 0x7F800000;
mul.rn.f32 place, place, 0f34000000;
abs.f32 one, {old};
abs.f32 other, term;
mul.rn.f32 other, other, {ratio};
setp.gt.f32 is_due, one, other;
abs.f32 one, lost;
mul.rn.f32 other, chance, place;
setp.gt.and.f32 is_due, one, other, is_due;
@!is_due bra settled;
div.approx.f32 chance, other, one;
copysign.f32 term, lost, place;
atom.global.add.f32 {old}, {at}, term;
bra again;
settled:
}}"""


class Run(NamedTuple):
    """Neighbours to combine, unless their `offset` is negative."""

    offset: Any
    pointer: Any
    values: list[Any]
    terms: Any  # about how many go to their places
    at_once: int  # how many of them the memory can add in one go


def combine(op: str, neighbours: Run) -> None:
    pointer, run = neighbours.pointer, neighbours.values
    kind, bits = str(run[0].type).replace("i", "s"), run[0].type.width
    values = {f"[$0+{bits // 8 * place}]": f"${place + 1}" for place in range(len(run))}
    vector, olds = f".v{len(run)}" * (len(run) > 1), [f"old{place}" for place in range(len(run))]
    if (op, kind) == ("add", "f32"):
        parts = _in_parts([*values.values()], "$0", neighbours.at_once)
        lines = [f"red.global.add{kind}.f32 {at}, {listed};" for kind, at, listed in parts]
    elif kind == "f32" and op in _EXTREMES:
        lines = [f".reg .b32 {', '.join(olds)};", f"ld.relaxed.gpu.global{vector}.b32 {_listed(olds)}, [$0];"]
        lines += (
            _EXTREME.format(op=op, at=at, value=values[at], old=old, **_EXTREMES[op])
            for at, old in zip(values, olds, strict=True)
        )
    elif kind == "s32" and op != "mul":
        lines = [f"red.global.{op}.s32 {at}, {value};" for at, value in values.items()]
    else:
        instruction = "mul.lo.s32" if kind == "s32" else f"{_INSTRUCTIONS[op]}.{kind}"
        step = _BY_FMA.get(instruction, instruction + " wanted, known, {0};")
        lines = [_SWAP.format(at=at, step=step.format(value), bits=bits) for at, value in values.items()]
    operands = [arith.bitcast(ir.IntegerType.get_signless(16), each) for each in run] if bits == 16 else run
    registers = "l" + {"f32": ",f", "s32": ",r"}.get(kind, ",h") * len(run)
    text = "\n".join(["{", *lines, "}"])
    llvm.inline_asm(ir.Type.parse("!llvm.void"), [pointer, *operands], text, registers, has_side_effects=True)


def add_dithered(runs: Sequence[Run], salt: int) -> None:
    """All are sent before any answer is waited for. `salt` tells a thread's calls apart.

    A run that is among few terms needs no answer. Others cannot go without one in turn: they would overtake the rest.
    """
    names, width = (f"${number}" for number in itertools.count()), len(runs[0].values)
    sending, dithering = [".reg .pred is_inside, is_seen, is_unseen, is_any;", "mov.pred is_any, 0;"], list[str]()
    ratio = float(most_plain_terms(is_narrow=False))
    for number in range(len(runs)):
        offset, pointer, terms, *values = itertools.islice(names, 3 + width)
        olds = [f"old{number}_{place}" for place in range(width)]
        sending += [f".reg .f32 {', '.join(olds)};", *(f"mov.f32 {old}, 0.0;" for old in olds)]  # beside 0, none is due
        sending.append(_SORT.format(offset=offset, terms=terms, few=FEW_TERMS))
        parts = (_in_parts(each, pointer, runs[0].at_once) for each in (values, olds))
        for (kind, at, sent), (*_, seen) in zip(*parts, strict=True):
            sending += (
                f"@is_seen atom.global.add{kind}.f32 {seen}, {at}, {sent};",
                f"@is_unseen red.global.add{kind}.f32 {at}, {sent};",
            )
        for place, (old, value) in enumerate(zip(olds, values, strict=True)):
            dithering.append(_DITHER.format(at=f"[{pointer}+{4 * place}]", value=value, old=old, ratio=ratio))
    dice = _DICE.format(salt=salt * 0xC2B2AE35 % 2**32)
    text = "\n".join(["{", *sending, "@!is_any bra done;", dice, *dithering, "done:", "}"])
    inputs = [each for run in runs for each in (run.offset, run.pointer, run.terms, *run.values)]
    registers = ",".join(["r,l,r" + ",f" * width] * len(runs))
    llvm.inline_asm(ir.Type.parse("!llvm.void"), inputs, text, registers, has_side_effects=True)


def combined(op: str, old: Array, value: Array) -> Array:
    """The plain form, for Mosaic's interpreter."""
    return value if op == "replace" else OPERATIONS["add" if op == "dithered" else op](old, value)


def _in_parts(registers: list[str], pointer: str, length: int) -> list[tuple[str, str, str]]:
    """Of each instruction on these f32: what its name says of their number, their address, and themselves."""
    firsts, kind = range(0, len(registers), length), f".v{length}" * (length > 1)
    return [(kind, f"[{pointer}+{4 * first}]", _listed(registers[first : first + length])) for first in firsts]


def _listed(registers: list[str]) -> str:
    return "{" + ", ".join(registers) + "}" if registers[1:] else registers[0]
