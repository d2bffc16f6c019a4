"""Names and what they stand for. Scopes chain outwards: local, file, prelude, built-in."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ..ir.errors import Error, Span, did_you_mean
from ..ir.types import Axis
from . import advice
from .syntax import Name
from .tasks import Task
from .values import Value


@dataclass(frozen=True)
class Deferred:
    """A top-level name whose line has not been evaluated yet. `settle` does so, for a use at the given place."""

    settle: Callable[[Span], Task[None]]


@dataclass(frozen=True)
class Binding:
    value: Value | Deferred
    span: Span | None  # built-in names have none


@dataclass(eq=False)
class Scope:
    parent: Scope | None
    bindings: dict[str, Binding] = field(default_factory=dict)
    absent: dict[str, tuple[str, str]] = field(default_factory=dict)  # why a name is not here, and the repair
    site: Span | None = None  # in a function of the prelude: the user's call that led there
    axes_are_sizes: bool = False  # on an `axis` line, `dim // 2` means `size(dim) // 2`

    def bind(self, name: Name, value: Value | Deferred) -> None:
        self.bindings[name.text] = Binding(value, name.span)

    def find(self, name: str) -> Binding | None:
        scope: Scope | None = self
        while scope is not None and name not in scope.bindings:
            scope = scope.parent
        return scope.bindings[name] if scope else None

    def outwards(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def hidden_by(self, name: str) -> list[Binding]:
        """The outer bindings of a name, which its innermost one hides."""
        return [scope.bindings[name] for scope in self.outwards() if name in scope.bindings][1:]

    def unknown(self, name: Name, wants_axis: bool) -> Error:
        """The error for a name that `find` did not find."""
        for scope in self.outwards():
            if name.text in scope.absent:
                message, repair = scope.absent[name.text]
                return Error(message, name.span, repair)
        visible = {text: binding for scope in self.outwards() for text, binding in scope.bindings.items()}
        if wants_axis:
            return unknown_axis(name, [text for text, binding in visible.items() if isinstance(binding.value, Axis)])
        same_letters = [text for text in visible if text.lower() == name.text.lower()]
        suggestion = f"did you mean '{same_letters[0]}'?" if same_letters else None
        suggestion = suggestion or advice.for_name(name.text) or did_you_mean(name.text, visible)
        return Error(f"unknown name '{name.text}'", name.span, suggestion)


def unknown_axis(name: Name, axes: list[str]) -> Error:
    repair = did_you_mean(name.text, axes) or f"declare it at the top level: axis {name.text} = 8"
    return Error(f"unknown axis '{name.text}'", name.span, repair)
