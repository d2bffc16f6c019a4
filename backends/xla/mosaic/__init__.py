"""The `mosaic_gpu` emitter: a kernel as one Pallas Mosaic GPU kernel for Hopper."""

from .launch import generate

__all__ = ["generate"]
