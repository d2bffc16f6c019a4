"""Without a tile of the student's, the compiler would choose them all."""

from typing import Any

import headrace as hr
from headrace.plugin import Program


def check(program: Program, options: dict[str, Any]) -> None:
    if not set(options["tile"]) - {"k"}:
        raise hr.Error("the answer chooses no tile of the result", repair="give --tile for its two axes")
