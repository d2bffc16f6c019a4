"""The passes, and the order they run in. They know a machine only as a `Target`."""

from .pipeline import PASS_NAMES, run_passes

__all__ = ["PASS_NAMES", "run_passes"]
