"""What a pass or a back end chose, why, and what it turned down. `explain` prints all of these records."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from .errors import Span, located


class Topic(enum.Enum):
    """What a decision is about, and so what its `subject` names."""

    STORED = enum.auto()  # a tensor that goes off chip
    APART = enum.auto()  # a tensor whose kernel was not joined to another
    TILE = enum.auto()  # an axis
    SLOTS = enum.auto()  # nothing: the depth of a kernel's buffers
    ORDER = enum.auto()  # nothing: the order of a kernel's tiles or stages
    OTHER = enum.auto()  # a tensor, or nothing


@dataclass(frozen=True)
class Decision:
    """A *remark* is one that users are told of without asking."""

    choice: str
    reason: str
    span: Span | None = None
    topic: Topic = Topic.OTHER
    subject: str | None = None
    kernel: str | None = None  # by name, once there are kernels
    rejected: tuple[tuple[str, str], ...] = ()  # each other option, and what spoke against it
    is_remark: bool = True

    @property
    def text(self) -> str:
        return f"{self.choice}: {self.reason}"

    def __str__(self) -> str:
        return located(self.text, self.span)


def goes_off_chip(name: str, reason: str, span: Span | None, is_remark: bool = True) -> Decision:
    return Decision(f"'{name}' goes off chip", reason, span, Topic.STORED, name, is_remark=is_remark)


def on_order(kernel: str, choice: str, reason: str, *rejected: tuple[str, str]) -> Decision:
    return Decision(choice, reason, topic=Topic.ORDER, kernel=kernel, rejected=rejected, is_remark=False)


def on_kernel(name: str, choice: str, reason: str, span: Span | None) -> Decision:
    return Decision(f"kernel '{name}' {choice}", reason, span, kernel=name)


def times_as_long(seconds: float, than: float) -> str:
    """To three digits."""
    ratio = float(f"{seconds / than:.3g}")
    return "about as long" if ratio == 1 else f"{ratio:,g} times as long"
