"""A chip is `plasticine` with other numbers of three parts, bought within a budget."""

import dataclasses
import operator
from typing import Any

import headrace as hr
from headrace.ir.text.source import start_of
from headrace.plugin import Program

PRICES = {"pcu.count": 1, "pmu.count": 2, "dram.channels": 16}
BUDGET = 120


def check(program: Program, options: dict[str, Any]) -> None:
    chip, place = hr.load_chip(options["chip"]), start_of(options["chip"])
    bought = {key: operator.attrgetter(key)(chip) for key in PRICES}
    if chip != dataclasses.replace(hr.load_chip("plasticine", bought), name=chip.name):
        raise hr.Error(f"only {', '.join(PRICES)} may differ from plasticine's", place)
    if (cost := sum(PRICES[key] * bought[key] for key in PRICES)) > BUDGET:
        raise hr.Error(f"this chip costs {cost}, and the budget is {BUDGET}", place)
