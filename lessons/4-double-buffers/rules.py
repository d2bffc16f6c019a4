"""Only the kinds of the controllers and the slots of the buffers may change."""

import re
from pathlib import Path
from typing import Any

import headrace as hr
from headrace.ir.text.printer import format_program
from headrace.plugin import Program

_FREE = re.compile(r"\b(sequential|metapipe)\b|(?<=@pmu) \* \d+")


def check(program: Program, options: dict[str, Any]) -> None:
    starter = hr.load(Path(__file__).with_name("starter.hrir")).elaborate({}, {}, {})
    if _FREE.sub("", format_program(program)) != _FREE.sub("", format_program(starter)):
        repair = "change only the slots after '@pmu *', and 'sequential' to 'metapipe'"
        raise hr.Error("the stages, their units and the tiles must stay as they are", program.span, repair)
