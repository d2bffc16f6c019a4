"""The `pallas_tpu` emitter: a kernel as one Pallas TPU kernel."""

from .launch import generate
from .thicken import thickened

__all__ = ["generate", "thickened"]
