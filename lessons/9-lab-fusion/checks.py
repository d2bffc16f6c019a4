"""The values must stay, no reduction may be repeated, and no more kernels may be left than the rules leave."""

from collections.abc import Iterator
from functools import partial
from random import Random

from headrace import Error
from headrace.lessons.bench import Bench, Check, prime
from headrace.plugin import Dot, Expr, Index, Nest, Reduce, as_text, inlined, nodes

_SHORT = 128
_HEAD = "axis r = 131, c = 137, d = 8, r2 = r, c2 = c\n"
_SMALL = {
    "two elementwise patterns become one": (1, "def f(x: f32[r]) -> f32[r]:\n    e = exp(x)\n    return e + 1"),
    "a producer that is read at other positions": (
        1, "def f(x: f32[r], y: f32[r, r2]) -> f32[r, r2]:\n    e = exp(x)\n    return e - rename(e, r, r2) * y",
    ),
    "a result stays, though it has a reader": (
        2, "def f(x: f32[r]) -> (f32[r], f32[r]):\n    e = exp(x / 2)\n    return e, e * x + 1",
    ),
    "a row's reduction joins its reader": (1, "def f(x: f32[r, c]) -> f32[r, c]:\n    return softmax(x, over=c)"),
    "a product that two kernels read is stored": (
        3, "def f(x: f32[r, d], w: f32[d]) -> (f32[r], f32[r]):\n"
        "    p = MM(x, w, over=d)\n    return exp(-p), p * 2 + 1",
    ),
    "a column's reduction is stored": (
        2, "def f(x: f32[r, c]) -> f32[r, c]:\n    total = sum(x, over=r)\n    return (x - total) * 2",
    ),
    "a product inside a wide product is stored": (
        2, "def f(x: f32[r, d], u: f32[d, c], w: f32[c, c2]) -> f32[r, c2]:\n"
        "    return MM(tanh(MM(x, u, over=d)), w, over=c)",
    ),
    "attention is one kernel": (
        1, "def f(q: f32[r, d], k: f32[c, d], v: f32[c, d]) -> f32[r, d]:\n"
        "    return MM(softmax(MM(q, k, over=d) / 3, over=c), v, over=c)",
    ),
}  # fmt: skip


def checks(random: Random) -> Iterator[Check]:
    for title, (kernels, text) in _SMALL.items():
        yield title, partial(_check, _HEAD + text, kernels)
    for number in range(1, 9):
        yield f"generated program {number}", partial(_check, *_generated(random))


def _check(text: str, kernels: int, bench: Bench) -> None:
    program = bench.graph(text)
    fused = bench.run("fuse", program)
    bench.require_meaning(fused, program, "a read gives the positions at which the producer's formula is wanted")
    homes: dict[Expr, Nest] = {}
    for nest, each in [(one, each) for one in fused.nests for each in inlined(one)]:
        _require_once(each.body, _long(each.indices), nest, set())
        for node in (node for node in nodes(each.body) if isinstance(node, Reduce | Dot)):
            if homes.setdefault(node, nest) is not nest:
                message = f"both '{homes[node].name}' and '{nest.name}' compute\n{as_text(node)}"
                raise Error(message, repair="store what several kernels read")
    if len(fused.nests) > kernels:
        left = ", ".join(nest.name for nest in fused.nests)
        raise Error(f"{len(fused.nests)} kernels are left, and {kernels} would do: {left}")


def _require_once(node: Expr, loops: tuple[Index, ...], nest: Nest, seen: set[object]) -> None:
    if (node, loops) in seen:
        return
    seen.add((node, loops))
    if isinstance(node, Reduce | Dot):
        loops = loops[: max((loops.index(each) + 1 for each in node.free if each in loops), default=0)]
        for index in (each for each in loops if each not in node.free):
            message = f"the kernel '{nest.name}' would repeat this for each tile of '{index}':\n{as_text(node)}"
            raise Error(message, repair="store it instead")
        loops = (*(each for each in loops if each not in node.over), *_long(node.over))
    for operand in node.args:
        _require_once(operand, loops, nest, seen)


def _long(indices: tuple[Index, ...]) -> tuple[Index, ...]:
    return tuple(each for each in indices if each.axis.size > _SHORT)


def _generated(random: Random) -> tuple[str, int]:
    """A chain of layers, and the number of kernels that it needs."""
    elementwise = "tanh({x} + b)", "{x} * sigmoid({x})", "{x} - Gather(b, (index(c) + 3) % size(c), over=c)"
    rows = "softmax({x}, over=c) * 9", "layernorm({x}, over=c)", "{x} - Reduce(max, {x}, over=c)"
    lines, results, kernels, has_product = ["x0 = tanh(x) * 2"], [], 1, False
    for number in range(1, count := random.randint(3, 5) + 1):
        kind, before = (
            random.choice(["elementwise", "rows", "columns", "product", "product", "result"]),
            f"x{number - 1}",
        )
        form = {
            "rows": random.choice(rows),
            "columns": "{x} - sum({x}, over=r) / 99",
            "product": "rename(MM({x}, w, over=c), c2, c) / 9",
        }.get(kind, random.choice(elementwise))
        lines.append(f"x{number} = {form.format(x=before)}")
        results += [before] * (kind == "result")
        kernels += {"columns": 2, "result": 1, "product": has_product}.get(kind, 0)
        has_product = kind == "product" or (has_product and kind in ("elementwise", "rows"))
    results.append(f"x{count - 1}")
    head = f"axis r = {prime(random, 129, 160)}, c = {prime(random, 129, 160)}, c2 = c\n"
    types = ", ".join(["f32[r, c]"] * len(results))
    head += f"def f(x: f32[r, c], b: f32[c], w: f32[c, c2]) -> {f'({types})' if results[1:] else types}:"
    return "\n    ".join([head, *lines, f"return {', '.join(results)}"]), kernels
