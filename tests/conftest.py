"""Sharded programs need several devices, and JAX must be told before it starts."""

import os

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
