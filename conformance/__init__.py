"""The test that every back end must pass: `python -m headrace.conformance NAME`."""

import importlib

__all__ = ["CASES", "failures"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .checks import CASES, failures
else:
    # Imported at first use, since the command cannot handle Ctrl-C until this file has run.
    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(".checks", __name__), name)
