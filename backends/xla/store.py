"""A compiled program as bytes, and back: XLA's own form of an executable, which JAX's persistent cache holds too.

That cache is one setting for a whole process, and its key is the finished StableHLO, which takes most of our time.
"""

from __future__ import annotations

import functools
import importlib
import os
import platform
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jaxlib.version
import numpy as np
from jax.sharding import SingleDeviceSharding

from ...ir.options import Options
from ..evaluator import Array
from .devices import device_at_hand, target_at_hand

_CARD = ("platform", "id", "device_kind", "compute_capability", "core_count")
_VARIABLES = ("XLA_FLAGS", "LIBTPU", "MOSAIC_GPU", "JAX_MOSAIC", "JAX_PALLAS")
_LATE = ("pallas", "mosaic", "triton")  # these settings exist only once something has been emitted


class ExecutableStore:
    def is_for_the_device(self, options: Options) -> bool:
        return options.target in (None, target_at_hand().name)

    def environment(self) -> str:
        """A CPU's code may suit only that machine."""
        device = device_at_hand()
        card = [getattr(device, each, None) for each in _CARD]
        machine = (platform.node(), platform.machine()) if device.platform == "cpu" else None
        versions = jax.__version__, jaxlib.version.__version__, device.client.platform_version
        settings = (item for item in jax.config.values.items() if not any(each in item[0] for each in _LATE))
        variables = (
            item for item in os.environ.items() if item[0].startswith(_VARIABLES) and not item[0].endswith("_PATH")
        )
        return repr((versions, card, machine, sorted(settings), sorted(variables)))

    def are_plain(self, arrays: Sequence[Array]) -> bool:
        config: Any = jax.config
        if config.jax_disable_jit or config.jax_debug_nans or not jax.sharding.get_abstract_mesh().empty:
            return False
        here = _sharding_for(config.jax_default_device)
        on_devices = (each for each in arrays if not isinstance(each, np.ndarray))
        return all(not isinstance(each, jax.core.Tracer) and each.sharding == here for each in on_devices)

    def stored(self, executable: Any, arrays: Sequence[Array]) -> bytes | None:
        """One with an effect calls back into this process."""
        traced = executable.jitted.trace(*arrays)
        try:
            return None if traced.jaxpr.effects else bytes(traced.lower().compile().runtime_executable().serialize())
        except jax.errors.JaxRuntimeError:
            return None

    def restored(self, data: bytes, arrays: Sequence[Array]) -> tuple[Callable[..., Any], tuple[Array, ...]] | None:
        device = device_at_hand()

        def run(arrays: Sequence[Array]) -> tuple[Array, ...]:
            given = [jax.device_put(each) if isinstance(each, np.ndarray) else each for each in arrays]
            results = loaded.execute(given)
            if any(each.committed for each in given):
                return tuple(results)
            # As from `jax.jit`, these may then move to other devices unasked.
            return tuple(type(each)(each.aval, each.sharding, [each], committed=False) for each in results)

        if device.platform == "gpu" and b"mosaic_gpu" in data:
            _announce_mosaic_runtime()
        try:
            loaded = device.client.deserialize_executable(data, [device])
            return run, jax.block_until_ready(run(arrays))
        except (jax.errors.JaxRuntimeError, ValueError):
            return None


@functools.cache
def _sharding_for(default_device: object) -> SingleDeviceSharding:
    """Each warm call asks."""
    return SingleDeviceSharding(device_at_hand())


def _announce_mosaic_runtime() -> None:
    """XLA finds it by a variable that Mosaic sets when it is imported, which takes longer than all the rest."""
    plugins = (module for name, module in sys.modules.copy().items() if re.fullmatch(r"jax_cuda\d+_plugin", name))
    runtimes = (Path(folder, "libmosaic_gpu_runtime.so") for each in plugins for folder in each.__path__)
    if runtime := next(filter(Path.exists, runtimes), None):
        os.environ.setdefault("MOSAIC_GPU_RUNTIME_LIB_PATH", str(runtime))
    else:
        importlib.import_module("jax.experimental.mosaic.gpu")
