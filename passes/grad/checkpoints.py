"""Makes two programs of a differentiated one: a forward pass that saves some values, and a backward pass from those.

before:  y = sigmoid(sigmoid(x));  d_x needs both sigmoids
after:   forward:  y = sigmoid(sigmoid(x))          backward, from x and d_y:  both sigmoids again, and then d_x

`min_cut.py` chooses the values, and `precision.py` their types.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence

from ...ir.decisions import Decision
from ...ir.graph import Nest
from ...ir.program import Loop, Program, Step, View, is_plain_nest, map_steps
from ...ir.target import Target
from ...ir.types import Tensor
from ...ir.verify.rounding import Repetitions
from ..fuse.rounding import retyped, with_marks
from ..simplify.dead_code import live_steps
from ..tape import whole
from .derivation import derive
from .factors import homes_in
from .min_cut import tables_among, to_save
from .precision import between_twins, lineage_of, roughened, spoilt_by_rounding, wider_forms


class Checkpoints:
    """`forward` gives the program's results, and then what else is saved. The backward pass takes those at `kept`.

    Without a `target` nothing is saved: a program's meaning is in float64, which saving a value would round.
    """

    def __init__(
        self, program: Program, wrt: Sequence[Tensor], target: Target | None, tiled: Collection[str] = ()
    ) -> None:
        found = derive(program, wrt, program.outputs)
        self._program, self._wrt = program, wrt
        self._found = found = dataclasses.replace(found, backward=live_steps(found.backward, {*found.gradients}))
        spoilt, wider = spoilt_by_rounding(lineage_of(program, found), found), wider_forms(found)
        copies = (step for step in found.forward if {*step.writes} & {*found.results} and _is_a_copy(step))
        # The results of the forward pass that hold these values.
        self._holders = {
            each.reads[0]: each.writes[0] for each in copies if each.reads[0] not in {*program.inputs, *spoilt}
        }
        self._tables = tables_among(homes_in(found.forward).values())
        traffic, needed = self._traffic(spoilt, wider), {each for step in found.backward for each in step.reads}

        self._forced = set[Tensor]()  # their last bits show, and cannot be computed twice alike
        self._is_for_gpu = bool(target and target.timings)  # whose tensor cores lose nothing by short tiles of a sum
        while True:
            self.saved = to_save(found.forward, needed, traffic, self._forced, target) if target else []
            self._lineage = lineage = lineage_of(program, found, self._recomputed(found.backward))
            self._repetitions = Repetitions(lineage, tiled, marks_deep=self._is_for_gpu)
            if not (target and self._repetitions.to_store):
                break
            self._forced.update(each.tensor for each in self._repetitions.to_store)
        widened = (between_twins(lineage) - {*self._holders}) | spoilt.intersection(self.saved)
        self._wider = {each: wider[each] for each in widened if each in wider}

        # What a loop carries can be a result only through a view.
        carried = {each for step in found.forward if isinstance(step, Loop) for each in step.writes} - {*self._holders}
        views = [View(dataclasses.replace(each, name=f"{each.name}#"), each) for each in self.saved if each in carried]
        self._holders |= {each.source: each.tensor for each in views}
        kept = [self._holders.get(each) or self._wider.get(each, each) for each in self._saved_values]
        outputs = tuple(dict.fromkeys((*found.results, *kept)))
        self.kept = tuple(dict.fromkeys(map(outputs.index, kept)))
        body = live_steps([*self._repaired(found.forward), *views], {*outputs})
        self.forward = dataclasses.replace(program, axes=found.axes, outputs=outputs, body=(*body,), donated=())

    def backward(self, of: Collection[Tensor]) -> Program:
        """From the inputs, the values that are kept, and a cotangent for each of the results `of`."""
        program, found = self._program, derive(self._program, self._wrt, of)
        assert [each.writes for each in found.forward] == [each.writes for each in self._found.forward]
        views = [View(each, self._holders[each]) for each in self.saved if each in self._holders]
        steps = live_steps(found.backward, {*found.gradients})
        body = live_steps([*views, *self._repaired([*self._recomputed(steps), *steps])], {*found.gradients})
        inputs = (*program.inputs, *(self.forward.outputs[each] for each in self.kept), *found.seeds)
        name = f"{program.name}_grad"
        return Program(name, found.axes, inputs, found.gradients, (*body,), span=program.span, is_gradient=True)

    @functools.cached_property
    def inputs_read(self) -> set[int]:
        """The places of those whose values the backward pass needs."""
        steps = (*self._recomputed(self._found.backward), *self._found.backward)
        read = {each for step in steps for each in step.reads}
        return {place for place, each in enumerate(self._program.inputs) if each in read}

    @property
    def decisions(self) -> Iterator[Decision]:
        found = self._found
        homes, needed = homes_in(found.forward), {each for step in found.backward for each in step.reads}
        for tensor in self._saved_values:
            reason = "reading it takes less than computing it again" if tensor in homes else "it is a kernel's own"
            if tensor in self._forced:
                reason = "its last bits show, and could differ if it were computed twice"
            is_result = self._holders.get(tensor, tensor) in found.results
            room = "it is a result" if is_result else f"{self._wider.get(tensor, tensor).size_bytes:,} bytes"
            yield Decision(f"'{tensor.name}' is saved ({room})", reason, getattr(homes.get(tensor), "span", None))
        for each in homes_in(self._recomputed(found.backward)).values():
            if each.reduces or each.tensor in needed:
                reason = "it outgrows its sources" if each.tensor in self._tables else "that takes less than saving it"
                yield Decision(f"'{each.tensor.name}' is computed again", reason, each.span)

    @property
    def _saved_values(self) -> list[Tensor]:
        return [each for each in self.saved if each not in self._program.inputs]

    def _traffic(self, spoilt: set[Tensor], wider: dict[Tensor, Tensor]) -> dict[Tensor, float | None]:
        """A read of what is off chip anyway, and of anything else a write too. A large value also takes memory."""
        inputs, found = self._program.inputs, self._found
        own_bytes = sum(each.size_bytes for each in (*inputs, *found.results)) or 1

        def traffic(tensor: Tensor) -> float | None:
            if tensor not in spoilt and tensor in (*inputs, *found.results, *self._holders):
                return tensor.size_bytes
            if tensor in self._tables or (form := wider.get(tensor) if tensor in spoilt else tensor) is None:
                return None
            return 2 * form.size_bytes * max(form.size_bytes / own_bytes, 1)

        return {each: traffic(each) for each in (*inputs, *(one for step in found.forward for one in step.writes))}

    def _recomputed(self, backward: list[Step]) -> list[Step]:
        given = {*self.saved, *(self._holders[each] for each in self.saved if each in self._holders)}
        others = (step for step in self._found.forward if given.isdisjoint(step.writes))
        return live_steps(others, {each for step in backward for each in step.reads})

    def _repaired(self, steps: Sequence[Step]) -> tuple[Step, ...]:
        """So that both passes compute the same bits."""
        marked = with_marks(steps, self._repetitions)
        marked = roughened(marked, self._lineage, self._found) if self._is_for_gpu else marked
        return map_steps(marked, lambda step: retyped(step, self._wider) if isinstance(step, Nest) else step)


def _is_a_copy(step: Step) -> bool:
    if not (is_plain_nest(step) and len(step.reads) == 1):
        return isinstance(step, View)
    (source,), (copy,) = step.reads, step.definitions
    return copy.body is whole(source) and (source.dtype, source.axes) == (copy.tensor.dtype, copy.tensor.axes)
