"""What pytest must know before any test runs."""

import os
from collections import defaultdict
from random import Random

import pytest
from hypothesis.internal.conjecture import providers

# Sharded programs need several devices, and JAX must be told before it starts.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
# Or a test would run what an earlier one had compiled.
os.environ["HEADRACE_CACHE_DIR"] = ""
# Hypothesis draws on the constants of whichever modules are imported by then, so a seed alone would not fix the cases.
providers.is_local_module_file = lambda path: False


def pytest_addoption(parser):
    parser.addoption("--refresh-golden", action="store_true", help="rewrite the files of tests/golden")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """Of each `sampled` test, the same quarter of the cases is quick in every run."""
    cases = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled") and not item.get_closest_marker("thorough"):
            cases[item.function].append(item)
    for each in cases.values():
        for item in Random(0).sample(each, len(each) * 3 // 4):
            item.add_marker("thorough")
