"""What pytest must know before any test runs."""

import os

# Sharded programs need several devices, and JAX must be told before it starts.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")


def pytest_addoption(parser):
    parser.addoption("--refresh-golden", action="store_true", help="rewrite the files of tests/golden")
