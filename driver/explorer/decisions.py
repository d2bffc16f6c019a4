"""Each decision, under the pass that made it, with the lines of that pass's IR that it is about."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from ...ir.decisions import Decision, Topic
from .ir_text import IrText, Part
from .listings import Item
from .sources import Sources

_HEADS = ("nest", "kernel", "spatial_kernel")
_OPENINGS = {Topic.TILE: "Tile: ", Topic.SLOTS: "Slots: ", Topic.ORDER: "Order: "}


@dataclass(frozen=True)
class Card:
    """A decision as the page shows it. Its item's origins are what it is about, and its relatives what holds that."""

    maker: str
    decision: Decision
    item: Item

    @property
    def title(self) -> str:
        """Some choices are worded to stand under a heading of `explain`'s."""
        decision = self.decision
        if decision.topic is Topic.APART and decision.subject:
            return f"'{decision.subject}' is {decision.choice}"
        return _OPENINGS.get(decision.topic, "") + decision.choice


def cards(maker: str, decisions: Iterable[Decision], text: IrText, sources: Sources) -> list[Card]:
    return [Card(maker, each, _item(each, text, sources)) for each in decisions]


def _item(decision: Decision, text: IrText, sources: Sources) -> Item:
    parts = text.by_kernel[decision.kernel] if decision.kernel else text.parts
    heads: list[Item] = [each for each in parts if each.kind in _HEADS and each.name == decision.kernel]
    subjects = _subjects(decision, parts or text.parts)
    is_of_the_kernel = all(each.kind == "grid" for each in subjects)
    return Item([*subjects] or heads or sources.at(decision.span), heads * is_of_the_kernel)


def _subjects(decision: Decision, parts: list[Part]) -> list[Part]:
    subject = decision.subject
    if decision.topic is Topic.TILE:
        return [each for each in parts if each.kind == "controller" and subject in each.tensors]
    if decision.topic is Topic.SLOTS:
        return [each for each in parts if each.slots > 1]
    quoted = re.findall("'([^']+)'", decision.choice.removeprefix(f"kernel '{decision.kernel}'"))
    names, is_of_order = {subject} if subject else set(quoted), decision.topic is Topic.ORDER
    found = [each for each in parts if each.is_value and (each.stage if is_of_order else each.name) in names]
    return found or [each for each in parts if each.kind == "grid" and is_of_order]
