"""What `lower` returns: a compiled program to look at."""

from __future__ import annotations

import difflib
import functools
import itertools
from typing import TYPE_CHECKING

from ..backends import get_backend
from ..ir.analysis.counts import ProgramCost, program_cost
from ..ir.errors import Error, did_you_mean
from ..ir.text.printer import format_program
from ..passes import PASS_NAMES
from .compilation import Compilation
from .explain import explain
from .output.records import KernelReport, describe_kernels, list_remarks
from .output.text import Text

if TYPE_CHECKING:
    from .pictures.chart import Chart
    from .pictures.picture import Picture


class Lowered:
    """A program compiled for one set of sizes. The counts are made without a run, so they are upper bounds."""

    def __init__(self, compilation: Compilation) -> None:
        self._compilation = compilation

    def __repr__(self) -> str:
        return f"<'{self._compilation.first.name}' lowered for {self._compilation.backend}>"

    def _repr_html_(self) -> str:
        from .pages.notebook import lowered_html  # only a notebook needs it

        return lowered_html(self._compilation)

    def ir(self, after: str | None = None) -> str:
        """The IR after the last pass, after the one named, or after "all" of them in turn."""
        stages = self._compilation.stages
        if after is None:
            return Text(format_program(self._compilation.last))
        if after == "all":
            sections = [f"# ---- after {name} ----\n{format_program(each)}" for name, each in stages.items()]
            return Text("\n".join(sections))
        return Text(format_program(stages[self._known(after)]))

    def diff(self, after: str | None = None) -> str:
        """What each pass changed, or the one named, as a unified diff of the IR."""
        stages = self._compilation.stages
        wanted = stages if after in (None, "all") else [self._known(str(after))]
        # The header says only which pass was the last, which every pass changes.
        texts = {name: format_program(each).splitlines()[2:] for name, each in stages.items()}
        sections = []
        for before, name in itertools.pairwise(stages):
            if name in wanted:
                lines = difflib.unified_diff(
                    texts[before], texts[name], f"after {before}", f"after {name}", lineterm=""
                )
                sections.append("\n".join(lines) or f"# {name} changed nothing")
        return Text("\n\n".join(sections or ["# no pass has run"]) + "\n")

    def _known(self, after: str) -> str:
        stages = self._compilation.stages
        choices = f"choose from {', '.join(stages)} or all"
        if after not in ("parse", *PASS_NAMES, *stages):
            raise Error(f"unknown pass '{after}'", repair=did_you_mean(str(after), stages) or choices)
        if after not in stages:
            first, backend = self._compilation.first, self._compilation.backend
            message = f"there is no IR after '{after}': {backend} got this program after '{first.after}'"
            raise Error(message + (" and ran no pass" if len(stages) == 1 else ""), first.span, choices)
        return after

    def plan(self) -> str:
        """For a GPU: the warpgroups, layouts, shared memory and barriers of each kernel."""
        backend, program = get_backend(self._compilation.backend), self._compilation.last
        if (text := backend.plan(program) if hasattr(backend, "plan") else None) is None:
            raise Error("only kernels for a GPU have a plan", program.span, "use the target 'hopper' or 'ampere'")
        return Text(text)

    def code(self) -> str:
        """What the back end generated."""
        return Text(self._compilation.executable.code())

    def explain(self) -> str:
        """Why each boundary, fold, tile and buffer is as it is, what bounds each kernel, and on `rdu` what helps."""
        return Text(explain(self._compilation))

    def draw(self, view: str = "graph", kernel: str | None = None) -> Picture | Chart:
        """The "graph" with its kernels, the "schedule" or the "roofline"; on `rdu` also a "floorplan" or "timeline"."""
        from .pictures.picture import CHARTS

        if view in CHARTS:
            from .pictures import runs  # Matplotlib takes long to import

            return runs.draw(self._compilation, view, kernel)
        from .pictures import views  # a program that only runs has no need of it

        return views.draw(self._compilation, view, kernel)

    @property
    def remarks(self) -> list[str]:
        """The decisions worth knowing of, each at its source line."""
        return list_remarks(self._compilation.executable)

    @property
    def kernels(self) -> list[KernelReport]:
        return describe_kernels(self._compilation, runs={})

    @property
    def kernel_calls(self) -> int | None:
        """Kernels executed, loops counted; None under a `while`."""
        return self._cost.kernel_calls

    @property
    def dram_bytes(self) -> int | None:
        """Off-chip loads and stores; None under a `while`."""
        return self._cost.dram_bytes

    @property
    def temporary_bytes(self) -> int:
        """Off-chip arrays that are neither inputs nor results."""
        return self._cost.temporary_bytes

    @functools.cached_property
    def _cost(self) -> ProgramCost:
        return program_cost(self._compilation.executable.program)
