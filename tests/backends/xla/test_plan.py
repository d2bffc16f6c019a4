"""The plan of a GPU kernel, which is made and printed without JAX."""

import subprocess
import sys

import headrace as hr
import pytest
from support import QUICK_FIRST, headrace

pytestmark = pytest.mark.sampled

LARGE = {"batch": 4, "head": 16, "seq": 4096, "dim": 128}


@pytest.mark.thorough
def test_scheduling_and_planning_load_no_jax():
    script = """import sys, headrace as hr
for name in ("attention", "llama"):
    lowered = hr.jit(hr.load(name), target="hopper").lower()
    assert "kernel" in lowered.ir() and "warpgroups" in lowered.plan()
print([name for name in sys.modules if name.partition(".")[0] in ("jax", "jaxlib")])
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "[]\n"


def test_it_shows_warpgroups_shared_memory_and_barriers():
    plan = hr.jit(hr.load("attention"), target="hopper", sizes=LARGE, tile={"seq": 128, "kv": 128}).lower().plan()
    for line in [
        "132 blocks take 1024 shares",
        "along seq, a share has a tile from each end",
        "warpgroups: 2 to compute, 1 to load",
        "registers of a thread: 232 to compute, 40 to load",
        "shared k_tile: bf16[128, 128], 128-byte swizzle",
        "scores_unscaled: waits for k_tile; frees k_tile; early",
    ]:
        assert line in plan


@pytest.mark.parametrize("name", QUICK_FIRST)
def test_the_command_prints_it(name):
    assert headrace(f"show {name} --target hopper --plan").startswith("kernel ")


def test_other_targets_have_none():
    with pytest.raises(hr.Error, match="only kernels for a GPU have a plan"):
        hr.jit(hr.load("softmax"), backend="rdu").lower().plan()


def test_it_says_where_it_departs_from_an_edited_schedule():
    text = hr.jit(hr.load("attention"), target="hopper", tile={"kv": 64}).lower().ir()
    plan = hr.jit(hr.parse(text.replace("load_v @loader", "load_v @compute"))).lower().plan()
    assert "runs the stages over 'kv' in turn: the loader does not run ahead with 'v_tile'" in plan
    assert "early" not in plan
