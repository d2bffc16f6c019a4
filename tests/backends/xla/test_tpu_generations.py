"""A TPU's memory and rates are those of its generation. The devices here are stand-ins."""

import dataclasses
import re
import subprocess
import sys
from types import SimpleNamespace

import headrace as hr
import jax
import pytest
from headrace.backends.xla import refusals
from headrace.backends.xla.backend import Xla
from headrace.backends.xla.targets import TPU
from headrace.ir.analysis.capacity import buffer_bytes
from headrace.ir.options import Options

MIB = 2**20
VMEM_MIB = {"TPU v4": 16, "TPU v5 lite": 128, "TPU v5": 64, "TPU v6 lite": 128, "TPU v99": 16}
PRODUCT = {"m": 8192, "k": 8192, "n": 8192}
LARGE_TILES = {"m": 2048, "k": 512, "n": 2048}  # the accumulator alone takes 16 MiB


@pytest.fixture
def at_hand(monkeypatch):
    """Kernels are still only lowered for a TPU, as they are without one."""
    cpu = jax.devices("cpu")[0]
    monkeypatch.setattr(refusals, "device_at_hand", lambda: cpu)

    def pretend(kind, **attributes):
        monkeypatch.setattr(jax, "devices", lambda: [SimpleNamespace(platform="tpu", device_kind=kind, **attributes)])
        return Xla().target(Options())

    return pretend


@pytest.mark.parametrize(
    ("kind", "cores", "vmem_mib", "bytes_per_second", "flops_per_second"),
    [
        ("TPU v4", 2, 12, 1.2e12, 275e12),
        ("TPU v5 lite", 1, 96, 819e9, 197e12),
        ("TPU v5e", 1, 96, 819e9, 197e12),
        ("TPU v5", 2, 48, 2.6e12, 459e12),
        ("TPU v5p", 2, 48, 2.6e12, 459e12),
        ("TPU v6 lite", 1, 96, 1.64e12, 918e12),
        ("TPU7x", 1, 48, 3.7e12, 1155e12),
        ("TPU v99", 1, 12, 819e9, 197e12),
    ],
)
def test_the_target_is_that_of_the_generation(at_hand, kind, cores, vmem_mib, bytes_per_second, flops_per_second):
    target = at_hand(kind)
    assert (target.name, target.parallel_units) == ("tpu", cores)
    assert target.local.capacity_bytes == target.staging.capacity_bytes == vmem_mib * MIB
    assert target.dram_bytes_per_second == pytest.approx(bytes_per_second, rel=0.1)
    assert target.matrix_flops_per_second == pytest.approx(flops_per_second, rel=0.01)


def test_a_v5e_is_the_target_that_is_named_without_a_device(at_hand):
    assert dataclasses.replace(at_hand("TPU v5 lite"), dram_bytes_per_second=TPU.dram_bytes_per_second) == TPU


def test_one_core_of_a_chip_has_half_its_rates(at_hand):
    both, one = at_hand("TPU v4", num_cores=2), at_hand("TPU v4", num_cores=1)
    assert (one.parallel_units, one.local) == (1, both.local)
    assert 2 * one.dram_bytes_per_second == both.dram_bytes_per_second


def test_scalar_memory_is_that_of_the_generation(at_hand):
    assert at_hand("TPU v3").limits.most_scalars == 512


@pytest.mark.parametrize("kind", VMEM_MIB)
@pytest.mark.parametrize(("name", "sizes"), [("matmul", PRODUCT), ("attention", {"seq": 8192, "dim": 128})])
def test_a_kernel_fits_the_vmem(at_hand, kind, name, sizes):
    vmem = at_hand(kind).local
    lowered = hr.jit(hr.load(name), sizes=sizes).lower()
    assert [each.emitter for each in lowered.kernels] == ["pallas_tpu"], lowered.remarks
    (kernel,) = lowered._compilation.executable.program.kernels
    (limit_bytes,) = map(int, re.findall(r"vmem_limit_bytes=(\d+)", lowered.code()))
    assert sum(buffer_bytes(kernel).values()) <= vmem.planned_share * vmem.capacity_bytes
    assert 2 * sum(buffer_bytes(kernel).values()) < limit_bytes < VMEM_MIB[kind] * MIB


def test_tiles_that_suit_one_generation_are_an_error_on_a_smaller(at_hand):
    at_hand("TPU v6 lite")
    assert hr.jit(hr.load("matmul"), sizes=PRODUCT, tile=LARGE_TILES).lower().kernels[0].emitter == "pallas_tpu"
    at_hand("TPU v4")
    with pytest.raises(hr.Error, match="vmem"):
        hr.jit(hr.load("matmul"), sizes=PRODUCT, tile=LARGE_TILES).lower()


def test_a_schedule_from_a_larger_generation_is_an_error(at_hand):
    saved = hr.jit(hr.load("matmul"), sizes=PRODUCT, tile=LARGE_TILES, target="tpu").lower().ir()
    at_hand("TPU v4")
    with pytest.raises(hr.Error, match="vmem"):
        hr.jit(hr.parse(saved)).lower()


def test_naming_the_target_gives_the_generation_at_hand(at_hand):
    assert at_hand("TPU v4") == Xla().target(Options(target="tpu"))


def test_importing_it_does_not_load_pallas():
    check = "import sys, headrace.backends.xla.devices; assert not any('pallas' in each for each in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
