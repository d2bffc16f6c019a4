"""The chip files that 0.1.0 accepted. The manual lists no member of a chip, so its values are seen in what it does."""

import tomllib

import headrace as hr
import pytest
from v0_1_formulas import FOLDER, PROGRAMS, assert_right, inputs_of

COMPLETE, DERIVED = FOLDER / "chips" / "complete.toml", FOLDER / "chips" / "derived.toml"


def stated_in(path):
    """The file's values, as settings."""
    settings = {}
    for name, value in tomllib.loads(path.read_text(encoding="utf-8")).items():
        if isinstance(value, dict):
            settings |= {f"{name}.{key}": each for key, each in value.items()}
        elif name not in ("version", "base"):
            settings[name] = value
    return settings


def run(chip, program="probe", **options):
    report = hr.jit(hr.load(PROGRAMS / f"{program}.hr"), "rdu", chip=chip, **options).profile(**inputs_of(program))
    assert_right(report.outputs, program)
    return report


def timed(chip, rows):
    return hr.jit(hr.load(PROGRAMS / "probe.hr"), "rdu", chip=chip).profile(
        sizes={"row": rows, "col": 512}, timing_only=True
    )


def figures(report):
    return report.cycles, report.seconds, report.energy_joules, [kernel.units for kernel in report.kernels]


@pytest.mark.parametrize(
    ("path", "name", "hertz", "pcus", "bytes_per_second"),
    [(COMPLETE, "millpond", 1.25e9, 30, 3 * 32 / (3 * 1.5e-9)), (DERIVED, "derived", 0.5e9, 32, 12.8e9)],
    ids=["complete", "derived"],
)
def test_a_chip_has_its_name_its_clock_its_units_and_its_bandwidth(path, name, hertz, pcus, bytes_per_second):
    assert name in run(path).device
    report = timed(str(path), rows=256)
    assert report.cycles / report.seconds == pytest.approx(hertz)
    assert report.dram_bytes / report.seconds <= bytes_per_second
    assert 0 < max(kernel.units["pcu"] for kernel in report.kernels) <= pcus


def test_a_base_gives_all_that_the_file_does_not():
    assert figures(run(hr.load_chip(DERIVED))) == figures(run(hr.load_chip("plasticine", stated_in(DERIVED))))


def test_every_key_is_read_from_the_file_as_from_a_setting():
    restated = hr.load_chip(COMPLETE, stated_in(COMPLETE))
    assert figures(timed(COMPLETE, rows=64)) == figures(timed(restated, rows=64))


def test_the_cost_of_a_launch():
    report = run(COMPLETE)
    assert report.cycles >= 70_000 * report.kernel_calls
    assert run(hr.load_chip(COMPLETE, {"launch_cycles": 0})).cycles < 70_000


def test_the_energies():
    doubled = {key: 2 * value for key, value in stated_in(COMPLETE).items() if key.startswith("energy.")}
    assert run(hr.load_chip(COMPLETE, doubled)).energy_joules == pytest.approx(2 * run(COMPLETE).energy_joules)


def test_the_links():
    chip = hr.load_chip(COMPLETE, {"launch_cycles": 0})
    assert run(chip, shard={"col": 2}).cycles >= 30_000
    with pytest.raises(hr.Error):
        run(chip, shard={"col": 3})


def test_the_capacity_of_the_dram():
    with pytest.raises(hr.Error):
        timed(COMPLETE, rows=8193)  # `x` alone is a row over 16 MiB


@pytest.mark.parametrize(
    ("key", "most", "beyond"),
    [("pcu.count", 36, 37), ("pmu.count", 36, 37), ("dram.t_rfc", 5199, 5200), ("dram.interleave_bytes", 4096, 8192)],
)
def test_a_setting_is_held_against_the_values_in_the_file(key, most, beyond):
    hr.load_chip(COMPLETE, settings={key: most})
    with pytest.raises(hr.Error, match=key):
        hr.load_chip(COMPLETE, settings={key: beyond})


@pytest.mark.thorough
@pytest.mark.parametrize("path", [COMPLETE, DERIVED])
@pytest.mark.parametrize("program", ["window", "scatters"])
def test_a_chip_runs_products_and_scatters(path, program):
    assert run(path, program).cycles > 0
