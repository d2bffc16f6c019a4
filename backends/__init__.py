"""Back ends turn a schedule into something that can be called."""

from .registry import backend_names, get_backend

__all__ = ["backend_names", "get_backend"]
