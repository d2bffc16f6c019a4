"""The one source of the device that a program is compiled for."""

from __future__ import annotations

from typing import Any

import jax

from ...ir.target import Target
from .cards import ampere_card, older_card, runs
from .targets import AMPERE, CPU, HOPPER, TARGETS
from .tpu_generations import tpu_target


def device_at_hand() -> Any:
    """That of `jax.default_device`, which may also name a platform; or else JAX's first."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    if chosen is None and jax.process_count() == 1:
        return jax.devices()[0]
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def target_at_hand() -> Target:
    device = device_at_hand()
    if device.platform == "tpu":
        return tpu_target(device)
    if runs(device, HOPPER.name):
        return HOPPER
    return ampere_card(device) if runs(device, AMPERE.name) else older_card(device) if device.platform == "gpu" else CPU


def target_named(name: str) -> Target:
    """With the memory and rates of the device at hand, if that is of the kind."""
    at_hand = ampere_card(device_at_hand()) if name == AMPERE.name else target_at_hand()
    return at_hand if at_hand.name == name else TARGETS[name]
