"""The `pallas_tpu` emitter: a kernel as one Pallas TPU kernel."""

from .launch import generate

__all__ = ["generate"]
