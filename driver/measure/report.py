"""What `profile` returns: the figures of a run, which print as a table."""

from __future__ import annotations

from ..output.display import format_report
from ..output.records import Figures


class Report(Figures):
    def __str__(self) -> str:
        return format_report(self)

    def _repr_html_(self) -> str:
        from ..pages.notebook import report_html  # only a notebook needs it

        return report_html(self)
