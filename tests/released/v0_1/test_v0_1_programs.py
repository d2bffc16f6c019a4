"""The programs and the IR that 0.1.0 stored still open, go through the remaining passes, and give the right values."""

import headrace as hr
import jax
import numpy as np
import pytest
from v0_1_formulas import PROGRAMS, assert_right, inputs_of

SOURCES = sorted(path.name for path in PROGRAMS.glob("*.hr"))
SAVED = sorted(path.name for path in PROGRAMS.glob("*.hrir"))
CHIPS = ("plasticine", "sn40l")

# Between them, these take each machine and most forms through its back end. The others are left to `make thorough`.
QUICK = {
    ("band.storage.cpu.hrir", "cpu"),
    ("loops.storage.plasticine.hrir", "plasticine"),
    ("mesh.storage.sn40l.hrir", "sn40l"),
    ("summary.storage.plasticine.hrir", "plasticine"),
    ("twice.fuse.cpu.hrir", "cpu"),
    ("window.fuse.tpu.hrir", "tpu"),
    ("window.tile.hopper.hrir", "hopper"),
}
# These differ little from the files of the next pass or the one before.
ALIKE = {file for file in SAVED if file.startswith(("window.overwrite", "window.metapipeline", "window.join"))}


def routes(*machines):
    """Each file with its machine, if that is one of these. IR that names none goes to a CPU and to a chip."""
    pairs = [(file, machine) for file in SAVED for machine in file.split(".")[2:-1] or ("cpu", "plasticine")]
    return [
        pytest.param(*pair, marks=() if pair in QUICK else pytest.mark.thorough)
        for pair in pairs
        if pair[1] in machines
    ]


def compiled(file, machine):
    """A file that names its target is not told it again. Only the chip is not remembered."""
    options = {"chip": machine} if machine in CHIPS else {}
    if len(file.split(".")) < 4:
        options |= {"backend": "rdu"} if machine in CHIPS else {"target": machine}
    return hr.jit(hr.load(PROGRAMS / file), **options)


def check(function, file):
    program = file.partition(".")[0]
    assert_right(function(**inputs_of(program)), program)


def test_no_file_is_missing():
    assert (len(SOURCES), len(SAVED)) == (12, 73)
    assert {file for file, _ in QUICK} <= set(SAVED)


@pytest.mark.parametrize(
    "file", [pytest.param(file, marks=pytest.mark.thorough if file in ALIKE else ()) for file in SOURCES + SAVED]
)
def test_a_file_means_what_it_did(file):
    check(hr.jit(hr.load(PROGRAMS / file), backend="numpy"), file)


@pytest.mark.parametrize(("file", "machine"), routes("cpu", *CHIPS))
def test_a_file_runs_on_its_machine(file, machine):
    if file.startswith("mesh") and machine == "cpu" and jax.device_count() < 4:
        pytest.skip("the mesh has four devices")
    check(compiled(file, machine), file)


@pytest.mark.parametrize(("file", "machine"), routes("hopper", "tpu"))
def test_a_file_is_lowered_for_its_device(file, machine):
    lowered = compiled(file, machine).lower()
    assert lowered.code() and lowered.kernels and all(kernel.emitter for kernel in lowered.kernels)
    check(hr.jit(hr.parse(lowered.ir()), backend="numpy"), file)


@pytest.mark.parametrize(
    ("file", "machine", "calls"),
    [
        ("band.storage.cpu.hrir", "cpu", 3),
        ("twice.storage.cpu.hrir", "cpu", 2),
        ("window.join.cpu.hrir", "cpu", 1),
        ("window.storage.plasticine.hrir", "plasticine", 1),
    ],
)
def test_a_finished_schedule_keeps_its_kernels(file, machine, calls):
    assert compiled(file, machine).lower().kernel_calls == calls


def test_loops_stay_inside_their_spatial_kernel():
    assert compiled("loops.storage.plasticine.hrir", "plasticine").profile(**inputs_of("loops")).kernel_calls == 1


def test_a_schedule_keeps_its_tiles_and_its_pinned_units():
    report = compiled("strips.storage.plasticine.hrir", "plasticine").profile(**inputs_of("strips"))
    assert_right(report.outputs, "strips")
    (kernel,) = report.kernels
    assert (kernel.name, kernel.tiles["m"], kernel.tiles["n"]) == ("strips", 16, 16)
    nodes = [kernel.stages]
    for node in nodes:
        nodes.extend(node.children)
    stages = {node.name: node for node in nodes}
    assert (stages["multiply"].kind, stages["multiply"].units["pcu"], stages["multiply"].firings) == ("matrix", 4, 6)
    assert (stages["clip"].kind, stages["clip"].units["pcu"]) == ("vector", 2)


def test_the_remaining_passes_read_their_options():
    function = hr.jit(hr.load(PROGRAMS / "window.fuse.cpu.hrir"), tile={"seq": 100, "kv": 50}, buffers=3)
    lowered = function.lower()
    assert {kernel.tiles["kv"] for kernel in lowered.kernels} == {50}
    check(hr.jit(hr.parse(lowered.ir()), backend="numpy"), "window")


@pytest.mark.parametrize("option", [{"sizes": {"seq": 64}}, {"fuse": False}, {"tile": {"kv": 32}}])
def test_an_option_that_comes_too_late_is_an_error(option):
    with pytest.raises(hr.Error):
        hr.jit(hr.load(PROGRAMS / "window.storage.cpu.hrir"), **option).lower()


@pytest.mark.thorough
def test_a_donate_line_lets_the_array_go():
    arrays = {name: jax.numpy.asarray(array) for name, array in inputs_of("scatters").items()}
    assert_right(hr.jit(hr.load(PROGRAMS / "scatters.overwrite.cpu.hrir"))(**arrays), "scatters")
    assert arrays["base"].is_deleted() and not arrays["x"].is_deleted()


def test_a_sample_gives_way_to_an_argument():
    function, inputs = hr.jit(hr.load(PROGRAMS / "summary.storage.cpu.hrir"), backend="numpy"), inputs_of("summary")
    np.testing.assert_array_equal(function(**inputs, next=-np.ones(20))[1], inputs["input"].argmin(1))
