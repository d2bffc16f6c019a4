"""`lower`, `profile` and `compare`, and the rule by which results agree."""

import dataclasses
import json
import math

import headrace as hr
import jax
import numpy as np
import pytest
from headrace.driver.measure import agreement, comparison
from headrace.driver.output.display import format_comparison

SIZES = {"rows": 5, "cols": 7}
FIELDS = {
    *(
        "backend",
        "baseline",
        "device",
        "fuse",
        "pipeline",
        "loop_kernels",
        "remarks",
        "kernel_calls",
        "device_launches",
        "dram_bytes",
        "flops",
    ),
    *("temporary_bytes", "seconds", "compile_seconds", "cycles", "energy_joules", "error", "kernels"),
    *("devices", "collectives", "transferred_bytes", "area_mm2", "energy_breakdown"),
}


@pytest.fixture(scope="module")
def softmax():
    return hr.load("softmax")


@pytest.fixture(scope="module")
def table(softmax):
    return hr.compare(softmax, "xla", sizes=SIZES)


def test_lowering_needs_only_shapes(softmax):
    function = hr.jit(softmax)
    lowered = function.lower(jax.ShapeDtypeStruct((10**6, 10**3), np.float32))
    assert lowered.ir() == function.lower(sizes={"rows": 10**6, "cols": 10**3}).ir()
    assert (lowered.kernel_calls, lowered.temporary_bytes) == (1, 0)
    assert lowered.dram_bytes >= 8 * 10**9
    with pytest.raises(hr.Error, match="did you mean 'fuse'"):
        lowered.ir(after="fused")


def test_text_displays_as_its_lines_and_is_still_a_string(softmax):
    lowered = hr.jit(softmax).lower()
    texts = [lowered.ir(), lowered.ir("fuse"), lowered.ir("all"), lowered.diff(), lowered.code(), lowered.explain()]
    for text in (*texts, lowered.draw().dot):
        assert isinstance(text, str) and json.loads(json.dumps(text)) == text
        assert repr(text).splitlines() == text.splitlines() != [text]


def test_a_kernel_reads_by_attribute_and_by_key(softmax):
    (kernel,) = hr.jit(softmax, target="cpu", sizes=SIZES, tile={"rows": 2}).lower().kernels
    assert list(kernel)[:7] == ["name", "lines", "emitter", "tiles", "dram_bytes", "flops", "cycles"]
    assert list(kernel.values())[6:14] == [None] * 8
    assert kernel.emitter == kernel["emitter"] == "lax"
    assert kernel.tiles["rows"] == 2
    assert kernel.lines == [4, 5, 6, 7]


def test_a_while_loop_is_counted_only_when_it_runs():
    function = hr.jit(hr.parse("def halve(x: f32) -> f32:\n    while x > 1:\n        x = x / 2\n    return x\n"))
    assert function.lower().kernel_calls is function.lower().dram_bytes is None
    assert function.profile(1024).kernel_calls > function.profile(4).kernel_calls


def test_profile_checks_only_when_asked(softmax):
    function = hr.jit(softmax, backend="numpy")
    assert function.profile(sizes=SIZES).error is None
    assert function.profile(inputs={"x": [[1, 2]]}, check=True).error == 0


def test_drawn_inputs_are_seeded_and_independent():
    text = "axis n = 500\ndef f(x: f32[n], i: i32[n], b: bool[n]) -> (f32[n], i32[n], bool[n]):\n    return x, i, b\n"
    function = hr.jit(hr.parse(text), backend="numpy")
    x, i, b = function.profile().outputs
    assert abs(x.mean()) < 0.2 and 0.8 < x.std() < 1.2
    assert set(i.tolist()) == set(range(10))
    assert 0.4 < b.mean() < 0.6
    np.testing.assert_array_equal(function.profile(x=np.ones(500)).outputs[1], i)


def test_samples_that_cannot_fit_are_refused(softmax):
    with pytest.raises(hr.Error, match="not enough memory"):
        hr.jit(softmax).profile(sizes={"rows": 2**30, "cols": 2**20})


def test_compare_adds_one_pass_in_each_row(table):
    assert [(row.fuse, row.pipeline, row.kernel_calls) for row in table] == [
        (False, False, 4),
        (True, False, 1),
        (True, True, 1),
    ]
    assert all(row.error < 2e-4 and row.seconds > 0 for row in table)
    assert ("launches" in str(table)) == (jax.default_backend() == "gpu")


def test_a_report_is_strict_json(table):
    report = dataclasses.replace(table[0], error=math.inf)
    values = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert set(values) == FIELDS
    assert values["error"] > 1
    assert values["cycles"] is None


def test_the_table_fits_80_columns_and_keeps_names_as_text(table):
    large = {"kernel_calls": 1_234_567, "device_launches": 1_234_567, "dram_bytes": 1023 * 2**30, "seconds": 12.5}
    rows = [dataclasses.replace(row, **large, remarks=["[bold]a\x1b[2J.hr:1: " + "word " * 40]) for row in table]
    text = format_comparison(rows)
    assert max(map(len, text.splitlines())) <= 80
    assert "launches" in text and "fused + metapipe" in text
    assert text.count("[bold]a\\x1b[2J.hr") == 1


def test_a_remark_of_one_back_end_stands_under_its_table(table):
    rows = [dataclasses.replace(table[0], backend=name, remarks=[name, "of both"]) for name in ("xla", "rdu")]
    sections = format_comparison(rows).split("\n\n")
    assert (sections[1], sections[3], sections[4:]) == ("xla", "rdu", ["of both"])


@pytest.mark.parametrize(
    ("after", "options", "rows"),
    [
        ("simplify", {"buffers": 3}, [(False, False), (True, False), (True, True)]),
        ("parse", {"pipeline": False}, [(False, False), (True, False)]),
        ("parse", {"fuse": False}, [(False, False), (False, True)]),
        ("tile", {}, [(None, False), (None, True)]),
        ("storage", {}, [(None, None)]),
        ("parse", {"backend": "numpy"}, [(None, None)]),
    ],
)
def test_compare_makes_only_the_rows_that_it_can(after, options, rows):
    program = hr.parse("axis n = 3\ndef f(x: f32[n]) -> f32[n]:\n    return x + 1\n")
    saved = hr.parse(hr.jit(program).lower().ir(after=after))
    assert [(row.fuse, row.pipeline) for row in hr.compare(saved, **{"backend": "xla", **options})] == rows


def test_a_row_or_a_reference_that_does_not_fit_costs_no_other_row(softmax, monkeypatch):
    class Cramped:
        def __init__(self, executable):
            self.executable = executable

        def __getattr__(self, name):
            return refuse if name == "measure" else getattr(self.executable, name)

    def refuse(*_):
        raise hr.Error("not enough memory")

    def compile_cramped(*arguments, compile_program=comparison.compile_program):
        row = compile_program(*arguments)
        row.executable = row.executable if row.options.fuse else Cramped(row.executable)
        return row

    monkeypatch.setattr(comparison, "compile_program", compile_cramped)
    monkeypatch.setattr(comparison, "reference_outputs", refuse)
    unfused, fused = rows = hr.compare(softmax, "xla", sizes=SIZES, pipeline=False)
    assert (unfused.outputs, unfused.seconds, unfused.kernel_calls) == (None, None, 4)
    assert fused.seconds > 0 and fused.error is None
    assert "not run" in str(rows) and str(rows).count("not checked: not enough memory") == 1
    with pytest.raises(hr.Error, match="not enough memory"):
        hr.compare(softmax, "xla", sizes=SIZES, fuse=False)


@pytest.mark.parametrize(
    ("output", "reference", "error"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([np.nan, -np.inf, 3e38], [np.nan, -np.inf, 3e38], 0),
        ([np.nan, 1], [1, 1], math.inf),
        ([np.inf, 1], [-np.inf, 1], math.inf),
        ([1, 1], [np.nan, 1], math.inf),
        ([0.0, 0.0], [0.0, 0.0], 0),
        ([0.0, 0.5], [0.0, 0.0], 0.5),
        ([], [], 0),
        (2.0, 1.0, 1),
        (np.int32([-(2**31)]), np.int32([2**31 - 1]), 2),
        ([True, True], [True, False], 1),
    ],
)
def test_relative_error(output, reference, error):
    assert agreement.relative_error(output, reference) == pytest.approx(error)


@pytest.mark.parametrize(
    ("body", "tolerance"),
    [("x * 2", 2e-4), ("cast(x, bf16) * 2", 3e-2), ("Map(lambda a: cast(cast(a, f16), f32) * 2, x)", 3e-2)],
)
def test_a_narrow_float_anywhere_widens_the_tolerance(body, tolerance):
    program = hr.parse(f"axis n = 3\ndef f(x: f32[n]) -> f32[n]:\n    return {body}\n")
    assert agreement.tolerance(program.elaborate({}, {}, {})) == tolerance
    schedule = hr.parse(hr.jit(program).lower().ir())
    assert agreement.tolerance(schedule.program) == tolerance
