"""What it costs to compute a value again, against what it costs to store it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping

from ...ir.analysis.counts import Work, arithmetic
from ...ir.expr import positions_in
from ...ir.graph import Definition
from ...ir.schedule import Engine
from ...ir.target import Target
from ...ir.types import Tensor
from ...ir.walk import reads_in
from .kernel_time import UNHIDDEN_SHARE

_LONGEST_CONE = 32  # of patterns that are looked through for the sources of a value
_PRICE_OF_GROWTH = 4  # in times its traffic, for storing a value that is larger than its sources
_COPIES_IN_A_LAUNCH = 16  # of a value that is small enough for every reader to compute


def is_cheaper_than_its_value(
    definition: Definition, readers: int, producers: Mapping[Tensor, Definition], target: Target
) -> bool:
    """Whether its readers move less by each computing it, cheaply, as they can a mask or a matrix of scores."""
    seconds, source_bytes = _from_sources(definition, producers, target)
    value = definition.tensor
    moves_less = (readers - 1) * source_bytes < readers * value.size_bytes
    return moves_less and seconds <= storing_seconds(value, source_bytes, target) + room_seconds(
        definition, producers, target
    )


def room_seconds(definition: Definition, producers: Mapping[Tensor, Definition], target: Target) -> float:
    """A further price on a value that far outgrows its sources. It keeps memory within a multiple of those."""
    value, source_bytes = definition.tensor, _from_sources(definition, producers, target)[1]
    growth = value.size_bytes / max(source_bytes, 1)
    return 2 * value.size_bytes / target.dram_bytes_per_second * max(growth - _PRICE_OF_GROWTH, 0)


def is_cheaper_than_a_launch(definition: Definition, producers: Mapping[Tensor, Definition], target: Target) -> bool:
    """Whether it is too little work for a kernel of its own, as the norm of one token is."""
    seconds, source_bytes = _from_sources(definition, producers, target)
    seconds += source_bytes / target.dram_bytes_per_second
    return not target.chains_nests and _COPIES_IN_A_LAUNCH * seconds <= target.launch_seconds


def _from_sources(
    definition: Definition, producers: Mapping[Tensor, Definition], target: Target
) -> tuple[float, float]:
    """The time to compute a value, and the bytes that takes. Operands as large as it count for what they come from."""
    size, cone, sources = math.prod(definition.tensor.shape), [definition], Counter[Tensor]()
    for member in cone:
        for tensor, count in bytes_read(member).items():
            is_smaller = math.prod(tensor.shape) < size and not _is_of_positions(tensor, producers)
            if tensor not in producers or is_smaller:
                sources[tensor] = max(sources[tensor], count)
            elif producers[tensor] not in cone:
                cone.append(producers[tensor])
        if len(cone) > _LONGEST_CONE:
            return math.inf, math.inf
    return sum(computing_seconds(each, target) for each in cone), sources.total()


def _is_of_positions(tensor: Tensor, producers: Mapping[Tensor, Definition]) -> bool:
    """Whether it needs no data, as a causal mask does not."""
    cone = [tensor]
    for each in cone:
        if each not in producers or producers[each].reduces or len(cone) > _LONGEST_CONE:
            return False
        cone += producers[each].reads
    return True


def storing_seconds(value: Tensor, source_bytes: float, target: Target) -> float:
    """What computing a value again may cost. One that outgrows its sources takes memory as well as time."""
    traffic = 2 * value.size_bytes / target.dram_bytes_per_second
    return traffic * (_PRICE_OF_GROWTH if value.size_bytes > source_bytes else 1) + target.launch_seconds


def computing_seconds(definition: Definition, target: Target) -> float:
    rates = {Engine.MATRIX: target.matrix_flops_per_second, Engine.VECTOR: target.vector_flops_per_second}
    work = arithmetic([definition.body]).items()
    return sum(flops * positions_in(each.indices) / rates[each.engine] for each, flops in work)


def added_seconds(definition: Definition, target: Target) -> float:
    """To a kernel that computes it too. Most elementwise work hides behind that kernel's traffic."""
    return computing_seconds(definition, target) * (1 if definition.reduces else UNHIDDEN_SHARE)


def least_seconds(definitions: Collection[Definition], traffic_bytes: int, target: Target) -> float:
    """If each were computed once, on all the units, while each array crossed the bus once."""
    work = sum((arithmetic([each.body]) for each in definitions), Counter[Work]())
    rates = {Engine.MATRIX: target.matrix_flops_per_second, Engine.VECTOR: target.vector_flops_per_second}
    busy = (
        sum(flops * positions_in(each.indices) for each, flops in work.items() if each.engine is engine) / rate
        for engine, rate in rates.items()
    )
    return max(traffic_bytes / target.dram_bytes_per_second, *busy)


def bytes_read(definition: Definition) -> dict[Tensor, int]:
    """Of each operand. A slice counts for what it covers."""
    counts: Counter[Tensor] = Counter()
    for read in reads_in([definition.body]):
        counts[read.tensor] += read.tensor.dtype.bytes_for(positions_in(read.free))
    return {tensor: min(count, tensor.size_bytes) for tensor, count in counts.items()}
