"""`draw`: what each view shows, and the files that it writes."""

import html
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import headrace as hr
import pygraphviz
import pytest
from headrace.driver.pictures import palette, picture
from support import TINY_LLAMA, headrace

LOOP = """
axis n = 8, trip = 5

def f(x: f32[n], w: f32[n]) -> f32[n]:
    for i in trip:
        x = x * w + sum(x, over=n)
    return x
"""


def words(svg):
    return [text.text.strip() for text in ElementTree.fromstring(svg).iterfind(".//{*}text") if text.text]


def parsed(drawing):
    return pygraphviz.AGraph(string=drawing.dot)


def clusters(graph):
    return [each for each in graph.subgraphs() if (each.name or "").startswith("cluster")]


def node_of(graph, name):
    (node,) = [each for each in graph if f"<b>{name}</b>" in each.attr["label"]]
    return node


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def attention():
    return hr.jit(hr.load("attention"), backend="rdu", sizes={"seq": 128}, tile={"kv": 64}).lower()


@pytest.mark.parametrize(("fuse", "kernels", "colour"), [(True, 1, palette.FAINT), (False, 9, palette.OFF_CHIP)])
def test_each_kernel_is_a_cluster_and_what_passes_between_two_is_off_chip(fuse, kernels, colour):
    graph = parsed(hr.jit(hr.load("attention"), fuse=fuse).lower().draw())
    assert len(clusters(graph)) == kernels
    assert sum(len(each) for each in clusters(graph)) == 9
    assert graph.get_edge(node_of(graph, "peak"), node_of(graph, "e")).attr["color"] == colour


def test_the_schedule_has_every_stage_and_slot(attention):
    (kernel,) = attention._compilation.last.kernels
    graph = parsed(attention.draw("schedule"))
    (frame,) = clusters(graph)
    assert len(frame) == len(kernel.stages)
    slots = sum(node.attr["label"].count(f'bgcolor="{palette.INK}"') for node in frame)
    assert slots == sum(buffer.slots for buffer in kernel.buffers.values() if buffer.initial is None)
    assert graph.has_edge(node_of(graph, "load_k"), node_of(graph, "scores_unscaled"))


def test_the_floor_plan_has_every_unit_and_link(attention):
    (plan,) = attention._compilation.executable.configurations.values()
    graph = parsed(attention.draw("floorplan"))
    assert len(graph) == 64 + 64 + 34
    assert sum(node.attr["fillcolor"] != palette.UNUSED for node in graph) == len(plan.layout.places)

    def switch(point):
        x, y = map(float, point.split(","))
        return int(8 - y / (900 / 16)), int(x / (900 / 16))

    pieces = [piece.split() for edge in graph.edges() for piece in edge.attr["pos"].split(";")]
    links = {frozenset(edge) for route in plan.layout.routes.values() for edge in route}
    assert links <= {frozenset((switch(piece[0]), switch(piece[-1]))) for piece in pieces}


@pytest.mark.parametrize("view", ["graph", "schedule"])
def test_a_loop_lies_inside_its_spatial_kernel_and_leads_back_to_its_start(view):
    graph = parsed(hr.jit(hr.parse(LOOP), backend="rdu").lower().draw(view))
    (kernel,) = clusters(graph)
    (loop,) = [each for each in clusters(kernel) if "for i in trip: 5 trips" in each.graph_attr["label"]]
    (back,) = [edge for edge in graph.edges() if edge.attr["dir"] == "back"]
    assert back[0] in loop and back[1] in loop


def test_a_large_program_has_a_box_for_each_nest_and_one_can_be_opened():
    llama = hr.jit(hr.load("llama"), backend="rdu", chip="sn40l", sizes=TINY_LLAMA).lower()
    nests = llama._compilation.last.kernels
    for view in ("graph", "schedule", "floorplan"):
        assert {nest.name for nest in nests} <= set(re.findall(r">(\w+) *<", llama.draw(view).dot))
    assert len([each for each in parsed(llama.draw()) if each.attr["shape"] != "cylinder"]) < 2 * len(nests)
    largest = max(nests, key=lambda nest: len(nest.stages))
    opened = parsed(llama.draw("schedule", largest.name))
    assert len(clusters(opened)[0]) == len(largest.stages)


@pytest.mark.parametrize("view", ["graph", "schedule"])
def test_a_large_program_has_its_weights_drawn_before_their_readers(view):
    llama = hr.jit(hr.load("llama"), backend="rdu", chip="sn40l", sizes=TINY_LLAMA).lower()
    graph = parsed(llama.draw(view))
    said = {node: re.findall(r">\s*([^<>\s][^<>]*)<", node.attr["label"]) for node in graph}
    inputs = {said[node][0]: node for node in graph if node.attr["shape"] == "cylinder" and graph.out_degree(node)}
    assert {"embedding", "wq", "wk", "wv", "wo", "gate", "up", "down", "classifier"} <= inputs.keys()
    assert said[inputs["gate"]] == ["gate", "36.0 KiB", "bf16 3x96x64"]
    for name, node in inputs.items():
        (reader,) = graph.successors(node)
        nest = next(each for each in llama._compilation.last.kernels if each.name == said[reader][0])
        assert any(each.name.startswith(name) for each in nest.reads)


@pytest.mark.thorough
def test_a_weight_shares_its_cylinder_with_its_scales_and_is_found_behind_a_view():
    llama = hr.jit(hr.load("llama_4bit"), target="hopper").lower()
    assert re.search(r"view \w+: .* = wq$", llama.ir(), re.MULTILINE)
    (label,) = (each.attr["label"] for each in parsed(llama.draw("schedule")) if ">wq<" in each.attr["label"])
    assert "f4e2m1 32x8x4x128x4096" in label and ">wq_scale<" in label


def test_a_split_sweep_is_accounted_for():
    dot = hr.jit(hr.load("decode"), target="hopper").lower().draw().dot
    assert "tiling adds 'decode_merge'" in html.unescape(dot)


@pytest.mark.parametrize(
    ("kind", "start"), [("svg", b"<?xml"), ("png", b"\x89PNG"), ("pdf", b"%PDF"), ("dot", b"digraph")]
)
def test_the_suffix_chooses_the_format(kind, start):
    assert headrace(f"draw pythagoras -o a.{kind}") == ""
    assert Path(f"a.{kind}").read_bytes().startswith(start)


def test_a_floor_plan_needs_no_back_end_named():
    headrace("draw pythagoras --view floorplan --set dram.channels=1 -o a.svg")
    assert any("on plasticine" in each for each in words(Path("a.svg").read_bytes()))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-o a.jpg", "end the name with .svg, .png, .pdf or .dot"),
        ("-o absent/a.svg", "cannot write 'absent/a.svg'"),
        ("-o a.svg --view floorplan --backend xla", "use the back end 'rdu'"),
        ("-o a.svg --view schedule --backend numpy", "makes no kernels"),
        ("-o a.svg --kernel nothing", "has no kernel or nest called 'nothing'"),
    ],
)
def test_a_mistake_leaves_the_picture_as_it_was(flags, message):
    Path("a.svg").write_text("precious")
    assert message in headrace(f"draw pythagoras {flags}", status=1)
    assert os.listdir() == ["a.svg"] and Path("a.svg").read_text() == "precious"


def test_an_unknown_view_is_named(attention):
    with pytest.raises(hr.Error, match="did you mean 'floorplan'"):
        attention.draw("floor plan")


def test_too_many_boxes_are_still_written_as_dot(monkeypatch):
    monkeypatch.setattr(picture, "_MOST_BOXES", 2)
    assert "save it as .dot" in headrace("draw pythagoras -o a.svg", status=1)
    headrace("draw pythagoras -o a.dot")
    assert os.listdir() == ["a.dot"]


def test_a_wheel_that_lacks_a_library_counts_as_no_renderer(monkeypatch):
    broken = [sys.executable, "-c", "raise ImportError('libgobject')"]
    monkeypatch.setattr(picture, "_renderers", lambda kind: [broken])
    assert "libgobject" in headrace("draw pythagoras -o a.svg", status=1)
    assert os.listdir() == ["a.dot"]


def test_without_a_renderer_dot_is_written_and_replaces_nothing(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    monkeypatch.setenv("PATH", "")
    Path("a.dot").write_text("precious")
    message = headrace("draw pythagoras -o a.svg", status=1)
    assert "'a-2.dot' was written in place of 'a.svg'" in message and "pip install" in message
    assert Path("a-2.dot").read_text().startswith("digraph") and Path("a.dot").read_text() == "precious"
    assert "nothing here to render DOT with" in hr.load("pythagoras")._repr_html_()


def test_a_crash_of_the_renderer_is_an_error(monkeypatch):
    monkeypatch.setattr(picture, "_renderers", lambda _: [[sys.executable, "-c", "import os; os._exit(139)"]])
    assert "Graphviz could not make the SVG" in headrace("draw pythagoras -o a.svg", status=1)
    assert os.listdir() == []


def test_help_imports_nothing_slow():
    script = "import json, sys, headrace.driver.cli; print(json.dumps(list(sys.modules)))"
    imported = json.loads(subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stdout)
    assert not {"graphviz", "jax", "jinja2", "lark", "matplotlib", "networkx", "numpy"}.intersection(imported)


@pytest.mark.parametrize("backend", ["xla", "rdu"])
def test_the_roofline_has_a_point_for_each_kernel(backend):
    headrace(f"draw layernorm --backend {backend} --no-fuse --view roofline -o roof.svg")
    drawn = " ".join(words(Path("roof.svg").read_bytes()))
    kernels = hr.jit(hr.load("layernorm"), backend, fuse=False).lower().kernels
    assert len(kernels) > 3 and all(each.name in drawn for each in kernels if each.flops)


def test_the_timeline_shows_the_stages_and_the_copies():
    headrace("draw attention --backend rdu --chip sn40l --size seq=4096 --view timeline -o time.svg")
    drawn = " ".join(words(Path("time.svg").read_bytes()))
    assert all(each in drawn for each in ("load_k", "weights_v", "copy 1", "cycles"))
    assert "simulates nothing" in headrace("draw attention --backend xla --view timeline -o time.svg", status=1)
