"""What the driver adds for a back end that simulates: chips, timing alone, stages, traces and progress."""

import dataclasses
import io
import json
import shlex
import sys
import types
from pathlib import Path

import headrace as hr
import numpy as np
import pytest
from headrace.backends.protocol import Bar, Measurement
from headrace.driver.arguments import inputs
from headrace.driver.cli import app, progress
from headrace.driver.measure import comparison
from headrace.driver.output.trace import dump_trace
from typer.testing import CliRunner

SIZES = {"rows": 16, "cols": 64}
SOFTMAX = "softmax --size rows=16 --size cols=64"
ADD = hr.parse("axis n = 1024\ndef add(x: f32[n], y: f32[n]) -> f32[n]:\n    return x + y\n")


def headrace(line, status=0):
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def report():
    return hr.jit(hr.load("softmax"), backend="rdu").profile(sizes=SIZES, check=True)


def test_a_call_returns_numpy_arrays():
    out = hr.jit(ADD, backend="rdu")([1, 2], [3, 4])
    assert type(out) is np.ndarray and out.dtype == np.float32 and out.tolist() == [4, 6]


def test_a_chip_is_the_same_from_python_and_from_flags(report):
    chip = hr.load_chip("plasticine", {"dram.channels": 1})
    narrow = hr.jit(hr.load("softmax"), backend="rdu", chip=chip).profile(sizes=SIZES)
    flagged = json.loads(headrace(f"run {SOFTMAX} --backend rdu --set dram.channels=1 --json").stdout)
    assert flagged["cycles"] == narrow.cycles > report.cycles


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: hr.jit(ADD, chip="sn40l"), "use the back end 'rdu'"),
        (lambda: hr.compare(ADD, "numpy", chip="sn40l"), "use the back end 'rdu'"),
        (lambda: hr.jit(ADD, "rdu", chip="plasticene"), "plasticine"),
        (lambda: hr.jit(ADD, "rdu", chip=3), "chip"),
        (lambda: hr.jit(ADD, "rdu", target="cpu"), "choose a chip instead"),
        (lambda: hr.compare(ADD, timing_only=True, target="cpu"), "choose a chip instead"),
        (lambda: hr.jit(ADD).profile(timing_only=True), "timed by the clock"),
        (lambda: hr.compare(ADD, "xla", timing_only=True), "timed by the clock"),
        (lambda: hr.jit(ADD, "rdu").profile(timing_only=True, check=True), "nothing to check"),
        (lambda: hr.compare(ADD, timing_only="yes"), "True or False"),
        (lambda: hr.compare(ADD, "rdu", tile={"m": 2}), "no axis 'm'"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(hr.Error, match=message):
        mistake()


def test_timing_alone_makes_no_array_that_it_does_not_need(monkeypatch):
    monkeypatch.delattr(inputs, "draw")
    monkeypatch.delattr(inputs, "convert")
    only_a_shape = types.SimpleNamespace(shape=(2**16,))
    timed = hr.jit(ADD, backend="rdu").profile(only_a_shape, timing_only=True)
    assert timed.outputs is timed.error is None
    assert timed.cycles > 0 and timed.dram_bytes == 3 * 4 * 2**16


def test_timing_alone_takes_arrays_larger_than_memory():
    chip = hr.load_chip("sn40l", {"dram.capacity_bytes": 2**46})
    sizes = {"rows": 2**25, "cols": 2**14}
    softmax = hr.jit(hr.load("softmax"), "rdu", chip=chip, tile={"rows": 4})
    assert softmax.profile(sizes=sizes, timing_only=True).dram_bytes >= 2**42


def test_timing_alone_reads_the_inputs_that_the_time_depends_on():
    text = "def halve(x: f32) -> f32:\n    while x > 1:\n        x = x / 2\n    return x\n"
    halve = hr.jit(hr.parse(text), backend="rdu")
    assert halve.profile(64, timing_only=True).cycles == halve.profile(64).cycles > halve.profile(0).cycles


def test_kernels_read_alike_in_python_and_json(report):
    (kernel,) = report.kernels
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["kernels"] == [kernel]
    assert (kernel.emitter, kernel.calls, kernel.cycles) == ("rdu", 1, report.cycles)
    assert kernel.units["pcu"] > 0 and 0 < kernel.dram_utilisation <= 1
    assert kernel.stages.children[0].firings == kernel["stages"]["children"][0]["firings"] > 0
    assert report.energy_joules > 0 and report.error < 2e-4


def test_the_report_explains_a_kernel(report):
    text = str(report)
    assert f"bottleneck  {report.kernels[0].bottleneck}" in text
    assert all(word in text for word in ("busy", "starved", "blocked", "row hits", "PCU", f"{report.cycles:,}"))


def test_a_long_report_is_cut_and_keeps_the_slowest(report):
    (kernel,) = report.kernels
    large = dict.fromkeys(("firings", "busy_cycles", "starved_cycles", "blocked_cycles"), 9_999_999)
    leaf = dataclasses.replace(kernel.stages, **large, name="[bold]\x1b[2J", children=[])
    tree = dataclasses.replace(kernel.stages, children=[leaf] * 200 + [dataclasses.replace(leaf, name="last")])
    kernels = [
        dataclasses.replace(kernel, name=f"k{number}", cycles=number * 10**9, stages=tree, bottleneck="last")
        for number in range(500)
    ]
    text = str(dataclasses.replace(report, kernels=kernels))
    assert len(text.splitlines()) < 500 and max(map(len, text.splitlines())) <= 80
    assert "kernel k499:" in text and "k469" not in text and "Of 500 kernels" in text
    assert f"{leaf.kind} last" in text and "[bold]\\x1b[2J" in text


def test_compare_gives_each_back_end_its_option_and_one_reference(monkeypatch):
    references = []

    def counted(*arguments, compute=comparison.reference_outputs):
        references.append(compute(*arguments))
        return references[-1]

    monkeypatch.setattr(comparison, "reference_outputs", counted)
    rows = hr.compare(ADD, target="cpu", chip="sn40l")
    assert [row.backend for row in rows] == ["xla"] * 3 + ["rdu"] * 3
    assert "sn40l" in rows[-1].device.lower() and len(references) == 1
    assert all(row.error < 2e-4 for row in rows)
    on_xla, on_rdu = str(rows).split("\n\n")[:2]
    assert "time" in on_xla and "cycles" in on_rdu and "1.00x" in on_xla and "1.00x" in on_rdu


def test_compare_with_timing_alone_has_no_error_column():
    text = headrace(f"compare {SOFTMAX} --timing-only").stdout
    assert text.startswith("rdu on") and text.count("fused") == 3
    assert not any(word in text for word in ("xla", "error", "not run"))


def test_what_does_not_fit_the_chip_costs_no_other_row():
    line = "compare softmax --size rows=64 --size cols=4096 --tile rows=64 --tile cols=4096 --set pmu.count=2"
    text = headrace(f"{line} --target cpu", status=1).stdout
    assert text.count("not run") >= 3 and "did not run on rdu" in text and "1.00x" in text


def test_a_schedule_goes_to_its_own_back_end():
    for_rdu, for_xla = (hr.parse(hr.jit(ADD, backend).lower().ir()) for backend in ("rdu", "xla"))
    assert hr.jit(for_rdu).profile().backend == "rdu"
    assert [row.backend for saved in (for_rdu, for_xla) for row in hr.compare(saved)] == ["rdu", "xla"]
    for saved, other in (for_rdu, "xla"), (for_xla, "rdu"):
        with pytest.raises(hr.Error, match=f"which '{other}' cannot run"):
            hr.jit(saved, other)
    Path("saved.hrir").write_text(hr.jit(ADD, "rdu").lower().ir(after="tile"))
    assert headrace("run saved.hrir --check").stdout.startswith("rdu on")


def test_a_run_writes_its_trace():
    run = json.loads(headrace(f"run {SOFTMAX} --backend rdu --no-fuse --trace t.json --json").stdout)
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    processes = [event["args"]["name"] for event in events if event["name"] == "process_name"]
    assert processes == [kernel["name"] for kernel in run["kernels"]]
    end = max(event["ts"] + event["dur"] for event in events if event["ph"] == "X")
    assert 0.5e6 * run["seconds"] < end < 1e6 * run["seconds"] + 1e-3


def test_the_trace_names_tracks_in_the_order_that_they_appear():
    odd = '"</script>\n\ud800é'
    bars = [Bar("k", "z", odd, 0, 10), Bar("k", odd, "b", 5, 10), Bar(odd, "z", "c", 20, 4), Bar("k", "z", "d", 30, 2)]
    file = io.StringIO()
    dump_trace(Measurement(None, seconds=20e-9, cycles=40, timeline=bars), file)
    events = json.loads(file.getvalue().encode("ascii"))["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"].endswith("_name")}
    assert [names[number] for number in sorted(names)] == ["k", "z", odd, odd, "z"]
    slices = [event for event in events if event["ph"] == "X"]
    assert [(names[each["pid"]], names[each["tid"]], each["name"]) for each in slices] == [
        (bar.kernel, bar.track, bar.name) for bar in bars
    ]
    assert [(each["ts"], each["dur"]) for each in slices[2:]] == [(0.01, 0.002), (0.015, 0.001)]


@pytest.mark.parametrize("is_terminal", [False, True])
@pytest.mark.parametrize("seconds", [0.5, 25])
def test_only_a_long_run_shows_progress(is_terminal, seconds, monkeypatch):
    stderr, clock = io.StringIO(), types.SimpleNamespace(now=0.0)
    stderr.isatty = lambda: is_terminal
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    with progress.showing_progress() as update:
        for percent in range(100):
            clock.now = seconds * percent / 100
            update("[bold]k", percent / 100)
    text = stderr.getvalue()
    if seconds < 1:
        assert text == ""
    elif is_terminal:
        assert "[bold]k" in text and text.endswith("\x1b[2K")  # the code that wipes a line
    else:
        assert text == "simulating [bold]k: 40% after 10 s\nsimulating [bold]k: 80% after 20 s\n"


@pytest.mark.parametrize("command", ["run", "compare"])
def test_progress_stays_out_of_the_json(command, monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    result = headrace(f"{command} {SOFTMAX} --backend rdu --json")
    assert json.loads(result.stdout) and "simulating" in result.stderr
