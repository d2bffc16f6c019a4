"""The commands and their flags, as the manual of 0.1.0 gave them."""

import csv
import json

import headrace as hr
import numpy as np
import pytest
import safetensors.numpy
import v0_1_reports as reports
from v0_1_commands import headrace
from v0_1_formulas import FOLDER, PROGRAMS, assert_agree, assert_right, inputs_of

PROBE = PROGRAMS / "probe.hr"
X = inputs_of("probe")["x"]


def as_json(command, file, flags, *more):
    return json.loads(headrace(command, file, f"--json {flags}", *more))


@pytest.fixture(scope="module")
def kernel():
    """The name of the kernel that `halve` becomes on `rdu`."""
    return as_json("run", PROBE, "--backend rdu --entry halve")["kernels"][0]["name"]


@pytest.fixture
def results(tmp_path):
    """Runs a file, and reads what `--output` saved."""

    def run(file, flags, *more):
        headrace("run", file, flags, *more, "--output", tmp_path / "out.npz")
        with np.load(tmp_path / "out.npz") as saved:
            return tuple(saved[f"out{number}"] for number in range(len(saved)))

    return run


def test_the_ways_to_give_inputs(results, tmp_path):
    inputs = {"x": X[:3].copy(), "w": X[4].copy()}
    np.savez(tmp_path / "all.npz", **inputs)
    np.save(tmp_path / "w.npy", inputs["w"])
    safetensors.numpy.save_file(inputs, tmp_path / "all.safetensors")
    for flags in (
        ["--input", tmp_path / "all.npz"],
        ["--input", tmp_path / "all.safetensors"],
        ["--input", f"x={tmp_path / 'all.npz'}", "--input", f"w={tmp_path / 'w.npy'}"],
    ):
        assert_right(results(PROBE, "--backend numpy", *flags), "probe", inputs)


def test_entry_size_and_seed(results):
    flags = "--backend numpy --entry halve --size row=2 --size col=3 --seed"
    (first,), (again,), (other,) = (results(PROBE, flags, seed) for seed in (1, 1, 2))
    assert first.shape == (2, 3) and np.array_equal(first, again) and not np.array_equal(first, other)


def test_const_and_type(results, tmp_path):
    np.savez(tmp_path / "in.npz", x=X)
    outputs = results(PROBE, "--backend rdu --const divisor=8 --type out0=f16 --input", tmp_path / "in.npz")
    assert_agree(outputs, ((X @ np.arange(1, 13)).astype(np.float16), X.max(1) / 8), tolerance=3e-2)


@pytest.mark.thorough
def test_stored_ir_runs_where_it_was_scheduled(results, tmp_path):
    np.savez(tmp_path / "in.npz", **inputs_of("scatters"))
    file = PROGRAMS / "scatters.storage.plasticine.hrir"
    assert_right(results(file, "--check --input", tmp_path / "in.npz"), "scatters")


@pytest.mark.parametrize(
    ("file", "flags", "fields"),
    [
        (PROBE, "--backend xla --target cpu", {"backend": "xla", "fuse": True, "pipeline": True, "cycles": None}),
        (PROBE, "--backend rdu --no-fuse --no-pipeline", {"fuse": False, "pipeline": False, "kernel_calls": 3}),
        (PROBE, "--backend rdu --shard row,col=2 --no-overlap", {"devices": 2}),
        (PROBE, "--backend rdu --shard row=2 --shard col=2", {"devices": 4}),
        (PROGRAMS / "loops.hr", "--backend rdu --no-loop-kernels --donate cache,x", {"loop_kernels": False}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_run(file, flags, fields):
    report = as_json("run", file, f"{flags} --check")
    reports.assert_has_every_field(report)
    assert {name: report[name] for name in fields} == fields and report["error"] <= 2e-4


def test_chip_set_tile_buffers_and_timing_only():
    flags = "--backend rdu --timing-only --tile col=5 --buffers 3 --set clock_ghz=2 --set dram.channels=1 --chip"
    report = as_json("run", PROBE, flags, FOLDER / "chips" / "complete.toml")
    assert "millpond" in report["device"] and report["cycles"] / report["seconds"] == pytest.approx(2e9)
    assert {kernel["tiles"]["col"] for kernel in report["kernels"] if "col" in kernel["tiles"]} == {5}


def test_the_timeline(tmp_path):
    printed = headrace("run", PROGRAMS / "strips.storage.plasticine.hrir", "--trace", tmp_path / "t.json")
    events = json.loads((tmp_path / "t.json").read_text(encoding="utf-8"))["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    assert "multiply" in printed and slices and all({"start_cycle", "cycles"} <= set(each["args"]) for each in slices)


@pytest.mark.parametrize(
    "flags",
    [
        "--backend rdu",
        "--backend rdu --chip sn40l --after join",
        "--target cpu --after parse",
        "--target cpu --after simplify",
        "--target cpu --after shard --shard col=2",
        "--target cpu --after fuse",
        "--target cpu --after overwrite",
        "--target cpu --after metapipeline",
        pytest.param("--target hopper --after tile", marks=pytest.mark.thorough),
        pytest.param("--target tpu --after storage", marks=pytest.mark.thorough),
    ],
)
def test_what_show_prints_runs(flags):
    assert_right(hr.jit(hr.parse(headrace("show", PROBE, flags)), backend="numpy")(X), "probe")


@pytest.mark.parametrize(
    ("command", "flags"),
    [("show", "--after all"), ("show", "--diff"), ("show", "--diff --after tile"), ("show", "--code"), ("explain", "")],
)
def test_show_and_explain_name_the_kernel(kernel, command, flags):
    assert kernel in headrace(command, PROBE, f"--backend rdu --entry halve {flags}")


@pytest.mark.parametrize(
    ("flags", "name", "mark"),
    [
        ("--backend rdu --view graph -o", "graph.dot", b"digraph"),
        ("--backend rdu --view schedule --kernel {kernel} --output", "schedule.dot", b"digraph"),
        pytest.param("--view floorplan -o", "chip.svg", b"<svg", marks=pytest.mark.thorough),
    ],
)
def test_draw(tmp_path, kernel, flags, name, mark):
    headrace("draw", PROBE, f"--entry halve {flags.format(kernel=kernel)}", tmp_path / name)
    assert mark in (tmp_path / name).read_bytes()


@pytest.mark.thorough
def test_compare_on_both_back_ends(tmp_path):
    rows = as_json("compare", "softmax", "--size rows=8 --size cols=32 --seed 3 --html", tmp_path / "page.html")
    wanted = [(backend, *variant) for backend in ("xla", "rdu") for variant in reports.VARIANTS]
    reports.assert_has_in_order([(row["backend"], row["fuse"], row["pipeline"]) for row in rows], wanted)
    for row in rows:
        reports.assert_has_every_field(row)
        assert row["error"] <= 2e-4
    assert "unfused" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_the_table_of_compare():
    table = headrace("compare", PROBE, "--backend rdu")
    words = "variant", "calls", "off-chip", "cycles", "speed-up", "error", "unfused", "fused + metapipe"
    assert [word for word in words if word not in table] == []
    assert "as written" in headrace("compare", PROGRAMS / "strips.storage.plasticine.hrir", "--timing-only")


def test_a_sweep():
    flags = "--timing-only --no-fuse --no-pipeline --size row=2,3 --set dram.channels=1,2"
    points = {(2, 1), (2, 2), (3, 1), (3, 2)}
    assert {(row["point"]["row"], row["point"]["dram.channels"]) for row in as_json("compare", PROBE, flags)} == points
    rows = list(csv.DictReader(headrace("compare", PROBE, f"{flags} --csv").splitlines()))
    assert {(int(row["row"]), int(row["dram.channels"])) for row in rows} == points
    assert set(reports.REPORT.split()) - {"kernels", "collectives"} <= set(rows[0])
    assert all(int(row["cycles"]) > 0 for row in rows)


@pytest.mark.parametrize(
    ("flags", "status"), [("--size rwo=2", 1), ("--size row", 2), ("--backend rdu --timing-only --check", 2)]
)
def test_the_exit_status_of_a_mistake(flags, status):
    message = headrace("run", PROBE, flags, status=status)
    assert message and "Traceback" not in message
