"""Turns the program into the one that each of several devices runs, with collectives where they must meet.

before:  nest out:    out[m, n] = dot(a[m, k], b[k, n] over k)
after:   nest out:    out_part[m, n] = dot(a[m, k_own], b[k_own, n] over k_own)
         collective out[m_own, n] = reduce_scatter(out_part over k_device)

It runs before `fuse`, so that every later pass sees one device's sizes, and a collective is only a boundary to them.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

from ...ir.errors import Error, did_you_mean
from ...ir.expr import Dot, Expr, Read, Reduce, combiner_of
from ...ir.graph import Definition, Nest
from ...ir.mesh import MOST_DEVICES, Side, devices_in
from ...ir.options import Options
from ...ir.program import Program, Step, is_plain_nest, map_regions
from ...ir.target import Target
from ...ir.types import Names, Tensor
from ...ir.walk import Substitution, postorder, scans_in, with_args
from ..simplify.dead_code import live_steps
from .merging import Merger
from .pieces import Pieces
from .placement import Placement
from .spmd_partitioning import Partitioner


def shard(program: Program, target: Target, options: Options) -> Program:
    if not options.shard:
        return program
    names, pieces = program.unused_names(), Pieces(program.axes)
    mesh = _mesh(program, options, names)
    if not mesh:
        return program
    program = program.with_body(map_regions(program.body, (), lambda steps, _: _one_by_one(steps, names)))
    placement = Placement(program, mesh)
    partitioner = Partitioner(placement, pieces, names)
    program = partitioner.program(program)
    merger = Merger(partitioner.unmerged, pieces, names, may_fuse=options.fuse)
    body = map_regions(program.body, (), lambda steps, _: merger.region(steps))
    nest_names = Names()
    body = map_regions(body, (), lambda steps, _: _together(steps, nest_names))
    program = program.with_body(live_steps(body, set(program.outputs)), placement.decisions)
    return dataclasses.replace(program, axes=tuple(pieces.axes), mesh=tuple(mesh))


def _mesh(program: Program, options: Options, names: Names) -> dict[Side, tuple[str, ...]]:
    """The axes that share each side. A side of one device is none."""
    known, listed = [axis.name for axis in program.axes], list(itertools.chain(*options.shard))
    for name in listed:
        if name not in known:
            raise Error(f"there is no axis '{name}' to shard", program.span, did_you_mean(name, known))
        if listed.count(name) > 1:
            raise Error(f"the axis '{name}' is sharded twice", program.span, "name each axis once")
    mesh = {Side(names.fresh(f"{axes[0]}_device"), count): axes for axes, count in options.shard.items() if count > 1}
    if mesh and program.mesh:
        raise Error("this program is sharded already", program.span)
    if (devices := devices_in(mesh)) > MOST_DEVICES:
        raise Error(f"{devices:,} devices are over the limit of {MOST_DEVICES:,}", program.span)
    return mesh


def _one_by_one(steps: list[Step], names: Names) -> Iterator[Step]:
    """A nest for each definition, and a definition for each reduction. They keep the name of their pattern's nest."""
    for step in steps:
        if not isinstance(step, Nest):
            yield step
            continue
        inline = Substitution({each.tensor: (each.indices, each.body) for each in step.definitions if not each.stored})
        step = dataclasses.replace(step, definitions=tuple(each for each in step.definitions if each.stored))
        step = step.with_expressions({expr: inline(expr, {}) for expr in step.expressions})
        for nest in [step] if step.scatter else (Nest(step.name, (each,)) for each in step.definitions):
            yield from _with_reductions_apart(nest, names)


def _with_reductions_apart(nest: Nest, names: Names) -> Iterator[Nest]:
    (own,), new = nest.definitions, dict[Expr, Expr]()
    for node in postorder(nest.expressions):
        new[node] = value = with_args(node, [new[arg] for arg in node.args])
        if isinstance(value, Reduce | Dot) and (
            nest.scatter or node is not own.body or set(value.over) & set(own.indices)
        ):
            name = names.fresh(f"{nest.name}_{combiner_of(value).name}")
            tensor = Tensor(name, value.dtype, tuple(index.axis for index in value.free))
            yield Nest(nest.name, (Definition(tensor, value.free, value, own.span),))
            new[node] = Read(tensor, value.free)
    yield nest.with_expressions(new)


def _together(steps: list[Step], names: Names) -> Iterator[Step]:
    """What is left of each pattern between two collectives is one nest again. A piece of a scan is taken after it."""

    def pattern(step: Step) -> tuple[str | None, bool]:
        return (step.name, bool(scans_in(step.expressions))) if is_plain_nest(step) else (None, False)

    for (name, _), group in itertools.groupby(steps, pattern):
        run = list(group)
        if name is not None:
            run = [Nest(name, tuple(each for nest in run if isinstance(nest, Nest) for each in nest.definitions))]
        yield from (
            dataclasses.replace(each, name=names.fresh(each.name)) if isinstance(each, Nest) else each for each in run
        )
