"""Headrace compiles parallel patterns into fused, tiled and metapipelined kernels.

>>> import headrace as hr
>>> softmax = hr.jit(hr.load("softmax"))
>>> softmax([[0.0, 0.0]]).tolist()
[[0.5, 0.5]]
"""

import importlib

__version__ = "0.2.0"
__all__ = ["Error", "compare", "grad", "jit", "load", "load_chip", "parse", "to_torch", "torch_graphs", "trace"]

TYPE_CHECKING = False  # not from `typing`: a command cannot handle Ctrl-C until this file has run
if TYPE_CHECKING:
    from .backends.rdu.chip import load_chip
    from .driver.gradients import grad
    from .driver.jit import jit
    from .driver.loading import load, parse
    from .driver.measure.comparison import compare
    from .driver.pytorch import to_torch, torch_graphs
    from .driver.tracing import trace
    from .ir.errors import Error
else:
    # Imported at first use, so that `headrace --help` does not wait for NumPy, lark or JAX.
    _HOMES = {
        "Error": ".ir.errors",
        "compare": ".driver.measure.comparison",
        "grad": ".driver.gradients",
        "jit": ".driver.jit",
        "load": ".driver.loading",
        "load_chip": ".backends.rdu.chip",
        "parse": ".driver.loading",
        "to_torch": ".driver.pytorch",
        "torch_graphs": ".driver.pytorch",
        "trace": ".driver.tracing",
    }

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name], __name__), name)

    def __dir__():
        return [*__all__, "__version__"]
