"""What the explorer shows: listings, whose rows belong to items, each of which knows the items that it came from."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(eq=False)
class Item:
    """What lights up as one: a line of source, a definition, a buffer and the statement that fills it, an equation.

    Both lists hold items of earlier listings. It came from all its `origins`, and has a share in its `relatives`:
    they were folded into it, or it came from one of them and nothing says which.
    """

    origins: list[Item] = field(default_factory=list)
    relatives: list[Item] = field(default_factory=list)

    def comes_from_one_of(self, candidates: list[Item]) -> None:
        (self.origins if len(candidates) == 1 else self.relatives).extend(candidates)


@dataclass
class Row:
    text: str
    item: Item | None = None
    is_new: bool = False  # whether its pass added or changed it


@dataclass
class Listing:
    """One tab of a pane."""

    name: str
    rows: list[Row]
    note: str = ""
    is_ir: bool = False  # if so, a row that ends in a colon stands for the block under it
    is_unchanged: bool = False


def rows_of(text: str) -> list[Row]:
    """Not `splitlines`, which would also cut at a form feed in a name, and so count lines unlike a span."""
    return [Row(line) for line in text.removesuffix("\n").split("\n")] if text else []


def indent_of(text: str) -> int:
    return len(text) - len(text.lstrip(" "))
