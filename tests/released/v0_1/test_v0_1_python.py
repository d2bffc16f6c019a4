"""The Python interface, as the manual of 0.1.0 gave it."""

import json

import headrace as hr
import jax
import numpy as np
import pytest
import v0_1_reports as reports
from ml_dtypes import bfloat16
from v0_1_formulas import PROGRAMS, assert_agree, assert_right, inputs_of, softmax

PROBE = PROGRAMS / "probe.hr"
X = inputs_of("probe")["x"]


def probe(backend="rdu", **options):
    return hr.jit(hr.load(PROBE), backend=backend, **options)


def test_the_names():
    assert all(callable(getattr(hr, name)) for name in ("load", "parse", "jit", "compare", "load_chip"))
    assert issubclass(hr.Error, Exception)


def test_loading():
    text = PROBE.read_text(encoding="utf-8")
    for program in (hr.load(path=str(PROBE), entry="halve"), hr.parse(text=text, entry="halve")):
        assert_agree(hr.jit(program, backend="numpy")(X), X / 2)
    assert_right(hr.jit(hr.parse(text), backend="numpy")(X), "probe")
    saved = "# A comment may come first.\n" + (PROGRAMS / "mesh.shard.hrir").read_text(encoding="utf-8")
    assert_right(hr.jit(hr.parse(saved), backend="numpy")(**inputs_of("mesh")), "mesh")


def test_a_bundled_example_on_the_device_at_hand():
    out = hr.jit(hr.load("softmax"))(X)
    assert isinstance(out, jax.Array)
    assert_agree(out, softmax(X.astype(np.float64)))


def test_calling():
    function, x, w = probe(), X[:3, :7], X[4, :7]
    for outputs in (function(x, w), function(w=w, x=x), function(x.tolist(), w=w.astype(">f8"))):
        assert isinstance(outputs, tuple) and all(isinstance(each, np.ndarray) for each in outputs)
        assert_right(outputs, "probe", {"x": x, "w": w})


def test_calling_inside_jax():
    halve = hr.jit(hr.load(PROBE, entry="halve"), backend="xla", target="cpu")
    assert_agree(jax.jit(jax.vmap(halve))(np.stack([X, -X])), np.stack([X, -X]) / 2)


def test_sizes_constants_and_types():
    function = probe(sizes={"row": 9}, constants={"divisor": 8}, types={"x": "bf16", "out0": "bf16"})
    assert [each.shape for each in function.profile().outputs] == [(9,), (9,)]
    x = np.tile(X[:3], (3, 1))
    assert_agree(function(x), ((x @ np.arange(1, 13)).astype(bfloat16), x.max(1) / 8), tolerance=3e-2)


@pytest.mark.parametrize(
    ("options", "fuse", "pipeline"),
    [({"fuse": False}, False, True), ({"pipeline": False}, True, False), ({"buffers": 3}, True, True)],
)
def test_switches_and_tiles(options, fuse, pipeline):
    report = probe(tile={"col": 5}, **options).profile(X)
    assert_right(report.outputs, "probe")
    assert (report.fuse, report.pipeline, report.loop_kernels) == (fuse, pipeline, None)
    assert {kernel.tiles["col"] for kernel in report.kernels if "col" in kernel.tiles} == {5}
    assert fuse or report.kernel_calls == 3  # one for each pattern


def test_loop_kernels_and_donations():
    function = hr.jit(hr.load(PROGRAMS / "loops.hr"), backend="rdu", loop_kernels=False, donate=("cache",))
    lowered, report = function.lower(), function.profile(inputs=inputs_of("loops"))
    assert lowered.kernel_calls is None and lowered.dram_bytes is None  # under a `while`
    assert_right(report.outputs, "loops")
    assert report.loop_kernels is False and report.kernel_calls > 3


@pytest.mark.parametrize(
    ("shard", "overlap", "devices"),
    [({"col": 3}, True, 3), ({("col", "row"): 2}, False, 2), ({"row": 2, "col": 2}, True, 4)],
)
def test_sharding(shard, overlap, devices):
    report = probe(shard=shard, overlap=overlap).profile(X)
    assert_right(report.outputs, "probe")
    assert report.devices == devices and report.collectives
    reports.assert_has_every_field(report.to_dict())
    for each in report.collectives:
        assert each.kind in ("all-reduce", "reduce-scatter", "all-gather", "all-to-all")
        assert each.name and each.line and min(each.devices, each.calls, each.link_bytes, each.cycles) > 0
        assert 0 <= each.hidden <= 1


def test_lowering():
    function = probe(sizes={"row": 2})
    lowered = function.lower(sizes={"row": 64})
    assert lowered.dram_bytes >= 64 * 12 * 4 and lowered.kernel_calls >= 1 and lowered.temporary_bytes >= 0
    assert all(isinstance(remark, str) for remark in lowered.remarks)
    assert all(kernel.name in lowered.explain() and kernel.cycles is None for kernel in lowered.kernels)
    assert lowered.code() and lowered.diff(after="tile") and "fuse" in lowered.diff()
    assert probe().lower(x=jax.ShapeDtypeStruct((64, 12), np.float32)).dram_bytes == lowered.dram_bytes


def test_the_ir_after_each_pass_runs():
    lowered = probe().lower(X)
    for name in ("parse", "simplify", "shard", "fuse", "overwrite", "tile", "metapipeline", "join", "storage"):
        assert name in lowered.ir(after="all")
        assert_right(hr.jit(hr.parse(lowered.ir(after=name)), backend="numpy")(X), "probe")


def test_drawing(tmp_path):
    lowered = probe().lower()
    for view in ("graph", "schedule"):
        picture = lowered.draw(view=view, kernel=lowered.kernels[0].name)
        picture.save(tmp_path / f"{view}.dot")
        assert picture.dot.startswith("digraph") and (tmp_path / f"{view}.dot").stat().st_size


@pytest.mark.parametrize(("backend", "options"), [("xla", {"target": "cpu"}), ("rdu", {"chip": "sn40l"})])
def test_the_report(backend, options):
    report = probe(backend, **options).profile(inputs={"x": X}, check=True)
    assert_right(report.outputs, "probe")
    assert report.backend == backend and report.error <= 2e-4 and report.devices == 1 and not report.collectives
    assert report.dram_bytes >= X.nbytes and report.flops > 0 and report.kernel_calls >= 1
    assert report.seconds is not None and report.compile_seconds is not None
    assert (report.cycles is not None) == (report.energy_joules is not None) == (backend == "rdu")
    assert report.device in str(report)

    fields = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    reports.assert_has_every_field(fields)
    assert "outputs" not in fields and all(hasattr(report, name) for name in reports.REPORT.split())
    for kernel in report.kernels:
        assert all(
            getattr(kernel, name) == kernel[name] for name in f"{reports.KERNEL} {reports.SIMULATED_KERNEL}".split()
        )
        assert 9 in kernel.lines
        if backend == "rdu":
            assert {"pcu", "pmu", "address_generator"} <= set(kernel.units)
            assert all(hasattr(kernel.stages.children[0], name) for name in reports.STAGE.split())


def test_timing_only():
    report = probe().profile(sizes={"row": 64}, timing_only=True)
    assert report.cycles > 0 and report.outputs is None and report.error is None


def test_comparing():
    rows = hr.compare(hr.load(PROBE), inputs={"x": X}, target="cpu", chip="plasticine")
    assert isinstance(rows, tuple) and "fused + metapipe" in str(rows)
    wanted = [(backend, *variant) for backend in ("xla", "rdu") for variant in reports.VARIANTS]
    reports.assert_has_in_order([(row.backend, row.fuse, row.pipeline) for row in rows], wanted)
    assert rows[-1].kernel_calls < rows[0].kernel_calls
    for row in rows:
        assert row.error <= 2e-4
        assert_right(row.outputs, "probe")


@pytest.mark.thorough
def test_comparing_a_loop():
    rows = hr.compare(hr.load(PROGRAMS / "loops.hr"), inputs=inputs_of("loops"), timing_only=True)
    wanted = [(False, False, False), (True, False, False), (True, True, False), (True, True, True)]
    reports.assert_has_in_order([(row.fuse, row.pipeline, bool(row.loop_kernels)) for row in rows], wanted)
    assert all(row.backend == "rdu" and row.cycles > 0 and row.outputs is None for row in rows)


def test_the_seed_of_a_comparison():
    first, again, other = (hr.compare(hr.load(PROBE), backend="numpy", seed=seed)[0].outputs[0] for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_a_mistake_is_an_error_with_its_place():
    with pytest.raises(hr.Error, match=r"probe\.hr:7:\d+"):
        probe()(np.ones(5))
    with pytest.raises(hr.Error, match=r"dram\.chanels"):
        hr.load_chip("plasticine", {"dram.chanels": 1})
