"""Headrace compiles parallel patterns into fused, tiled and metapipelined kernels.

>>> import headrace as hr
>>> softmax = hr.jit(hr.load("softmax"))
>>> softmax([[0.0, 0.0]]).tolist()
[[0.5, 0.5]]
"""

import importlib
import typing

from .ir.errors import Error

__all__ = ["Error", "compare", "jit", "load", "load_chip", "parse"]

if typing.TYPE_CHECKING:
    from .backends.rdu.chip_file import load_chip
    from .driver.comparison import compare
    from .driver.function import jit
    from .driver.loading import load, parse
else:
    # Imported at first use, so that `headrace --help` does not wait for NumPy, lark or JAX.
    _HOMES = {
        "compare": ".driver.comparison",
        "jit": ".driver.function",
        "load": ".driver.loading",
        "load_chip": ".backends.rdu.chip_file",
        "parse": ".driver.loading",
    }

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name], __name__), name)

    def __dir__():
        return list(__all__)
