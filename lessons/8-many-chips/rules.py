"""There are four chips."""

import math
from typing import Any

import headrace as hr
from headrace.plugin import Program

CHIPS = 4


def check(program: Program, options: dict[str, Any]) -> None:
    if (count := math.prod(options["shard"].values())) > CHIPS:
        raise hr.Error(f"these flags use {count} chips, and you have {CHIPS}")
