import dataclasses

from headrace.plugin import (
    Definition,
    Dot,
    Expr,
    Index,
    Nest,
    Options,
    Program,
    Read,
    Reduce,
    Target,
    Tensor,
    nodes,
    regroup,
    replaces,
    rewrite,
    substitute,
)

SHORT = 128  # an axis up to this size fits in one tile, and needs no loop


@replaces("fuse")
def fuse(program: Program, target: Target, options: Options) -> Program:
    return regroup(program, _fused)


def _fused(definitions: list[Definition], needed: set[Tensor]) -> list[Nest]:
    """From the last definition back, each is either written into its one reader, or stored by a kernel of its own."""
    stored: list[Definition] = []  # the last comes first
    for producer in reversed(definitions):
        readers = [each for each in stored if _reads(each.body, producer.tensor)]
        if producer.tensor in needed or len(readers) > 1 or any(_would_repeat(producer, each) for each in readers):
            stored.append(producer)
        else:
            stored = [_inlined(producer, each) if each in readers else each for each in stored]
    return [Nest(each.tensor.name, (each,)) for each in reversed(stored)]


def _reads(formula: Expr, tensor: Tensor) -> bool:
    return any(isinstance(node, Read) and node.tensor == tensor for node in nodes(formula))


def _inlined(producer: Definition, reader: Definition) -> Definition:
    """The reader, with the producer's formula in the place of each read of it."""

    def rule(node: Expr) -> Expr | None:
        if isinstance(node, Read) and node.tensor == producer.tensor:
            return substitute(producer.body, dict(zip(producer.indices, node.args, strict=True)))
        return None

    return dataclasses.replace(reader, body=rewrite(reader.body, rule))


def _would_repeat(producer: Definition, reader: Definition) -> bool:
    """Whether the producer reduces, and a loop that it does not vary with would lie around it."""
    if not any(isinstance(node, Reduce | Dot) for node in nodes(producer.body)):
        return False
    return any(not _is_computed_once(read, loops) for read, loops in _places(reader, producer.tensor))


def _places(reader: Definition, tensor: Tensor) -> list[tuple[Read, tuple[Index, ...]]]:
    """Each read of the tensor, with the loops around it, from the outside in."""
    found, seen, waiting = [], set(), [(reader.body, _long(reader.indices))]
    while waiting:
        node, loops = waiting.pop()
        loops = _hoisted(node, loops)
        if (node, loops) in seen:
            continue
        seen.add((node, loops))
        if isinstance(node, Read) and node.tensor == tensor:
            found.append((node, loops))
        inner = (*loops, *_long(node.over)) if isinstance(node, Reduce | Dot) else loops
        waiting += [(arg, inner) for arg in node.args]
    return found


def _hoisted(node: Expr, loops: tuple[Index, ...]) -> tuple[Index, ...]:
    """A value is computed outside the innermost loops, as far as it does not vary with them."""
    while loops and loops[-1] not in node.free:
        loops = loops[:-1]
    return loops


def _is_computed_once(read: Read, loops: tuple[Index, ...]) -> bool:
    return all(index in read.free for index in loops)


def _long(indices: tuple[Index, ...]) -> tuple[Index, ...]:
    return tuple(index for index in indices if index.axis.size > SHORT)
