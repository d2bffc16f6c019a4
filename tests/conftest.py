"""What pytest must know before any test runs."""

import os

# Sharded programs need several devices, and JAX must be told before it starts.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
# Or a test would run what an earlier one had compiled.
os.environ["HEADRACE_CACHE_DIR"] = ""


def pytest_addoption(parser):
    parser.addoption("--refresh-golden", action="store_true", help="rewrite the files of tests/golden")
