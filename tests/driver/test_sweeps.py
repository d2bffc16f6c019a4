"""`compare` over several points, as text, JSON and CSV."""

import csv
import io
import json
from pathlib import Path

import pytest
from support import headrace

PROGRAM = """
axis n = 64, time = 2
flops = 2

def f(x: f32[time, n]) -> f32[time, n]:
    return exp(x) * flops
"""
COMPARE = "compare f.hr --timing-only --no-fuse --no-pipeline"  # one row at each point


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("f.hr").write_text(PROGRAM)


def test_each_point_reports_what_it_would_alone():
    rows = json.loads(headrace(f"{COMPARE} --size n=64,4096 --set dram.channels=1,4 --json"))
    assert [row["point"] for row in rows] == [{"n": n, "dram.channels": k} for n in (64, 4096) for k in (1, 4)]
    (alone,) = json.loads(headrace(f"{COMPARE} --size n=4096 --set dram.channels=1 --json"))
    assert "point" not in alone and rows[2]["cycles"] == alone["cycles"] > rows[3]["cycles"]


def test_a_sweep_of_the_chip_alone_leaves_out_xla():
    rows = json.loads(headrace("compare f.hr --no-fuse --no-pipeline --set dram.channels=1,2 --json"))
    assert [(row["backend"], row["error"] < 1e-6) for row in rows] == [("rdu", True)] * 2


def test_a_point_that_fails_does_not_cost_the_others():
    first, failed, last = json.loads(headrace(f"{COMPARE} --set dram.channels=1,0,2 --json", status=1))
    assert first["cycles"] and last["cycles"] and failed.keys() == first.keys()
    assert failed["cycles"] is None and "dram.channels" in failed["remarks"][0]
    assert "n=-1 did not run: f.hr:2: the size" in headrace(f"{COMPARE} --size n=-1,8", status=1)


def test_a_mistake_at_every_point_is_told_once():
    assert headrace(f"{COMPARE} --size m=1,2,3", status=1).count("error: unknown axis 'm'") == 1


def test_the_table_has_a_column_for_each_name():
    lines = headrace(f"{COMPARE} --size time=3,5 --tile n=16,32").splitlines()
    assert [line.split()[:3] for line in lines[-4:]] == [[a, b, "unfused"] for a in "35" for b in ("16", "32")]


def test_csv_has_the_figures_of_the_json():
    flags = "--const flops=-1.5,2 --size n=8,16"
    rows = list(csv.DictReader(io.StringIO(headrace(f"{COMPARE} {flags} --csv"))))
    records = json.loads(headrace(f"{COMPARE} {flags} --json"))
    assert [(int(row["n"]), float(row["point.flops"]), int(row["flops"]), row["error"]) for row in rows] == [
        (each["point"]["n"], each["point"]["flops"], each["flops"], "") for each in records
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compare f.hr --size n=1,", "not of the form"),
        ("compare f.hr --size n=1,two", "not of the form"),
        ("compare f.hr --size n=4,096", "without commas"),
        ("compare f.hr --size n=2,2", "twice"),
        ("compare f.hr --const flops=1,nan", "not finite"),
        ("compare f.hr --csv --json", "drop --csv or --json"),
        ("compare f.hr --size n={0} --size time={0}".format(",".join(map(str, range(40)))), "1,600 points"),
        ("run f.hr --size n=1,2", "only compare sweeps"),
    ],
)
def test_a_wrong_call_exits_with_2(line, message):
    assert message in headrace(line, status=2)
