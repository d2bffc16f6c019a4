"""The one source of the device that a program is compiled for."""

from __future__ import annotations

from typing import Any

import jax

from ...ir.target import Target
from .targets import CPU, HOPPER, TPU


def device_at_hand() -> Any:
    """That of `jax.default_device`, which may also name a platform; or else JAX's first."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    if chosen is None and jax.process_count() == 1:
        return jax.devices()[0]
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def is_hopper(device: Any) -> bool:
    return str(getattr(device, "compute_capability", "")).startswith("9.")


def target_at_hand() -> Target:
    device = device_at_hand()
    return TPU if device.platform == "tpu" else HOPPER if is_hopper(device) else CPU
