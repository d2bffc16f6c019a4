"""`compare` over several points, as text, JSON and CSV."""

import csv
import io
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from headrace.driver.cli import sweeping
from headrace.driver.measure.designs import Design, fronts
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


def test_names_that_move_together_count_as_one():
    flags = "--set pcu.count=16,32,32 --set pmu.count=16,32,64 --together pcu.count,pmu.count --set dram.channels=1,2"
    points = [tuple(row["point"].values()) for row in json.loads(headrace(f"{COMPARE} {flags} --json"))]
    assert points == [(*units, channels) for units in ((16, 16), (32, 32), (32, 64)) for channels in (1, 2)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--set pcu.count=8,16 --set pmu.count=8,16,32 --together pcu.count,pmu.count", "has 3 values"),
        ("--set pcu.count=8,16 --together pcu.count,pmu.count", "'pmu.count' is not swept"),
        ("--set pcu.count=8,8 --set pmu.count=8,8 --together pcu.count,pmu.count", "lists a value twice"),
    ],
)
def test_names_that_cannot_move_together_are_refused(flags, message):
    assert message in " ".join(headrace(f"{COMPARE} {flags}", status=2).split())


def test_chips_past_the_limit_on_area_are_left_out_and_counted():
    line = f"{COMPARE} --set pcu.count=16,32,64 --max-area 100"
    assert [row["point"]["pcu.count"] for row in json.loads(headrace(f"{line} --json"))] == [16, 32]
    assert "left out for their area: 1 point" in headrace(line)
    assert "the smallest has 72" in headrace(f"{line} --max-area 10", status=1)
    assert "gives its area" in headrace(f"{line} --chip sn40l", status=1)


def test_the_front_holds_those_that_no_other_beats():
    figures = [(100, 1.0), (100, 2.0), (50, 3.0), (60, 3.0), (70, 4.0), (50, 3.0), (10, 9.0)]
    designs = [
        Design({"place": place}, (), cycles, cycles / 1e9, {"area": area})
        for place, (cycles, area) in enumerate(figures)
    ]
    assert [each.point["place"] for each in fronts(designs, "area")[0]] == [0, 2, 5, 6]


def test_fronts_go_by_time_and_stay_within_a_workload():
    rows = json.loads(headrace(f"{COMPARE} --size n=64,65536 --set clock_ghz=0.5,2 --json"))
    assert [tuple(row["point"].values()) for row in rows if "area" in row["pareto_fronts"]] == [(64, 2), (65536, 2)]


def test_a_wide_table_breaks_no_word():
    keys = ("pcu.count", "pmu.count", "pcu.lanes", "dram.channels", "dram.banks", "pmu.banks")
    flags = " ".join(f"--set {key}=8,16" for key in keys)
    assert " metapipe " in headrace(f"compare f.hr --timing-only {flags} --together {','.join(keys)}").replace(
        "\n", " "
    )


def test_a_plot_names_the_designs_of_the_front():
    flags = "--size n=65536 --set pcu.count=8,64 --set dram.channels=1,4 --plot front.svg --json"
    rows = json.loads(headrace(f"{COMPARE} {flags}"))
    on_front = [tuple(row["point"].values()) for row in rows if "area" in row["pareto_fronts"]]
    assert on_front[:2] == [(8, 1), (8, 4)] and (64, 1) not in on_front
    words = " ".join(ElementTree.parse("front.svg").getroot().itertext())
    assert all(each in words for each in ("area", "energy", "cycles", "pcu.count"))


def test_other_processes_give_the_same_rows_in_the_same_order(monkeypatch):
    def cycles():
        rows = json.loads(headrace(f"{COMPARE} --size n=4096 --set dram.channels=1,2,0,4 --json", status=1))
        return [(row["point"], row["cycles"]) for row in rows]

    alone, pools, pool = cycles(), [], sweeping.ProcessPoolExecutor
    monkeypatch.setattr(sweeping, "_SECONDS_TO_START_WORKERS", 0)
    monkeypatch.setattr(sweeping, "_cores", lambda: 2)
    monkeypatch.setattr(sweeping, "ProcessPoolExecutor", lambda *given: pools.append(given) or pool(*given))
    assert cycles() == alone and len(pools) == 1
