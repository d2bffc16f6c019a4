"""Uses the back end `abacus` from Python. It runs in a process of its own, which starts with the entry point there."""

import abacus
import headrace as hr
import pytest
from headrace.conformance import CASES, failures
from v0_1_formulas import PROGRAMS, assert_right, inputs_of


def a_schedule_and_a_source():
    saved = hr.load(PROGRAMS / "summary.storage.abacus.hrir")
    assert_right(hr.jit(saved, backend="abacus")(**inputs_of("summary")), "summary")

    abacus.SLOTS.clear()
    function = hr.jit(hr.load(PROGRAMS / "probe.hr"), backend="abacus", tile={"col": 5}, buffers=3)
    for _ in range(2):
        assert_right(function(**inputs_of("probe")), "probe")
    prepared = list(abacus.SLOTS)
    report = function.profile(**inputs_of("probe"), check=True)
    assert sorted(name for name, _ in prepared) == sorted(kernel.name for kernel in report.kernels)
    assert max(slots for _, slots in prepared) == 3
    assert report.backend == "abacus" and report.error <= 2e-4 and report.cycles is None


def skipped_tiles_loops_and_scatters():
    inputs = {name: array[:22, :4] for name, array in inputs_of("window").items()}
    window = hr.jit(hr.load(PROGRAMS / "window.hr"), "abacus", constants={"reach": 3}, tile={"seq": 4, "kv": 2})
    assert_right(window(**inputs), "window", inputs, reach=3)
    for program, donated in (("loops", ("cache",)), ("scatters", ())):
        function = hr.jit(hr.load(PROGRAMS / f"{program}.hr"), "abacus", donate=donated)
        assert_right(function(**inputs_of(program)), program)


def refusals():
    with pytest.raises(hr.Error, match="the abacus cannot address"):
        hr.jit(hr.load(PROGRAMS / "probe.hr", "halve"), "abacus", sizes={"row": 2**12, "col": 2**13}).lower()
    with pytest.raises(hr.Error):  # such a tile is beyond `capacity_bytes`
        hr.jit(hr.load(PROGRAMS / "sweep.hr"), "abacus", tile={"n": 100_000}).lower()


def conformance():
    """One case, since the test of the command runs them all."""
    assert "gather" in CASES and failures("abacus", "gather") == []


if __name__ == "__main__":
    a_schedule_and_a_source()
    skipped_tiles_loops_and_scatters()
    refusals()
    conformance()
    print("all is well")
