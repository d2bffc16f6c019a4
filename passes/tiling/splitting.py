"""Splits a long sweep over idle units, at the price of a second kernel that merges the parts.

before:  parallel head:              sweep over kv;  finish
after:   parallel head, part:        sweep over one part of kv;  store the states
         parallel head:              merge the parts' states;  finish
Legal for any fold, by its merge. The states are stored as f32, whatever the result's type.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from ...ir.expr import Expr, Index, Read, Ref
from ...ir.graph import Nest
from ...ir.schedule import Controller, Kernel, Store
from ...ir.target import Target
from ...ir.walk import replace
from ..algebra.fold import Fold
from .formulas import Formulas

_LEAST_TRIPS_IN_A_PART = 4


def part_count(kernel: Kernel, target: Target) -> int:
    """How many parts would fill the machine. It is 1 unless the kernel has just one loop: a fold over one index."""
    grid = kernel.top
    sweeps = [child for child in grid.body if isinstance(child, Controller)]
    if len(sweeps) != 1 or not sweeps[0].states or len(sweeps[0].ranges) != 1 or not grid.trips:
        return 1
    return max(min(target.parallel_units // grid.trips, sweeps[0].trips // _LEAST_TRIPS_IN_A_PART), 1)


def dealt_out(kernel: Kernel, part: Index) -> Kernel:
    """The kernel with its sweep's tiles dealt out to the positions of `part`."""
    grid = kernel.top
    body = tuple(
        dataclasses.replace(child, ranges=(dataclasses.replace(child.ranges[0], part=part),))
        if isinstance(child, Controller)
        else child
        for child in grid.body
    )
    return dataclasses.replace(kernel, top=dataclasses.replace(grid, body=body))


def merging_nest(formulas: Formulas, fold: Fold, part: Index, stores: Mapping[Ref, Store]) -> Nest:
    """The nest's results, with the fold's reductions taken from the states that the parts have stored."""
    known: dict[Expr, Expr] = fold.merged(
        part, {state: Read(each.tensor, each.indices) for state, each in stores.items()}
    )
    for reduction, finish in fold.finish.items():
        known[reduction] = replace([finish], known)[finish]
    new = replace((result.body for result in formulas.results), known)
    definitions = tuple(dataclasses.replace(result, body=new[result.body]) for result in formulas.results)
    return Nest(formulas.nest.name, definitions)
