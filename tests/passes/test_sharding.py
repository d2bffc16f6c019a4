"""One program on several devices: the values on both back ends, and the collectives that it takes."""

import json
import os
import re
import socket
import subprocess
import sys

import headrace as hr
import jax
import numpy as np
import pytest
from headrace.driver.cli import app
from support import TINY_LLAMA, assert_agrees, draw_inputs, example, graph, llama_inputs
from typer.testing import CliRunner

pytestmark = pytest.mark.sampled

has_four = pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices")
BACKENDS = ["rdu", pytest.param("xla", marks=has_four)]

ATTENTION = example("attention").replace("batch = 1", "batch = 4").replace("seq = 512", "seq = 32")
MATMUL = "axis m = 24, k = 40, n = 16\ndef f(a: f32[m, k], b: f32[k, n]) -> f32[m, n]:\n    return MM(a, b, k)\n"


def rows(body, result="f32[r, c]", more=""):
    head = f"axis r = 6, c = 12, d = 12, h = 4, e = 3\ndef f(x: f32[r, c]{more}) -> {result}:"
    return "\n    ".join([head, *body.split("; ")]) + "\n"


STATES = ["all-to-all"] * 3
CASES = {  # the program, its sizes, what is sharded, and the collectives
    "attention by batch": (ATTENTION, {}, {"batch": 4}, []),
    "attention by head": (ATTENTION, {}, {"head": 4}, []),
    "attention by query": (ATTENTION, {}, {"seq": 4}, []),
    "attention by key": (ATTENTION, {}, {"kv": 4}, STATES),
    "attention on a mesh": (ATTENTION, {}, {"head": 2, "kv": 2}, STATES),
    "ragged keys": (ATTENTION, {"seq": 13}, {"kv": 4}, STATES),
    "a device with no keys": (ATTENTION, {"seq": 5}, {"kv": 4}, STATES),
    "fewer heads than devices": (ATTENTION, {"head": 3}, {"head": 4}, []),
    "a summed axis": (MATMUL, {}, {"k": 4}, ["reduce-scatter"]),
    "a ragged sum and result": (MATMUL, {"m": 7, "k": 10, "n": 5}, {"k": 4}, ["reduce-scatter"]),
    "a sum that is used": (rows("return x / sum(x * x, c)"), {}, {"c": 4}, ["all-reduce"]),
    "a variance": (rows("return variance(x + 100, c)", "f32[r]"), {"c": 9}, {"c": 4}, ["all-gather"] * 6),
    "no fold": (rows("return sum(abs(x - sum(x, c)), c)", "f32[r]"), {}, {"c": 4}, ["all-reduce", "reduce-scatter"]),
    "a mean": (rows("return x - mean(x, c)"), {}, {"c": 4}, ["all-gather", "all-gather", "all-reduce"]),
    "an argmax": (rows("return Reduce(argmax, floor(x), c)", "i32[r]"), {"c": 10}, {"c": 4}, STATES[:2]),
    "a softmax": (rows("return softmax(x, c)"), {}, {"c": 4}, ["all-gather"] * 2),
    "a mask": (rows("return x * Gather(index(c) < n, 11 - index(c), c)", more=", n: i32"), {}, {"c": 4}, []),
    "two sides": (rows("return logsumexp(x, (r, c))", "f32"), {"r": 5}, {"r": 2, "c": 2}, ["all-gather"] * 4),
    "a look-up": (rows("return Gather(x, at, c)", "f32[r]", ", at: i32[r]"), {}, {"c": 4}, ["all-reduce"]),
    "a reversal": (rows("return Gather(x, 11 - index(c), c)"), {}, {"c": 4}, ["all-gather"]),
    "another axis": (rows("return Gather(x, 5 - index(r), r)"), {}, {("r", "c"): 3}, ["all-to-all"]),
    "a scatter": (rows("return Scatter(add, x, 3 * index(h), 1.0, c)"), {"c": 10}, {"c": 4}, []),
    "a split": (
        rows("return softmax(split(MM(x, w, c), d, (h, e)), e)", "f32[r, h, e]", ", w: f32[c, d]"),
        {},
        {"h": 4},
        [],
    ),
    "a while": (rows("while sum(x * x, (r, c)) > 1:;     x = x / 2; return x"), {}, {"c": 4}, ["all-reduce"] * 2),
}


def profiled(text, backend, sizes=None, arrays=None, **options):
    program = graph(text, sizes=sizes)
    arrays = arrays or draw_inputs(program)
    report = hr.jit(hr.parse(text), backend, sizes=sizes, **options).profile(*arrays)
    assert_agrees(report.outputs, program, arrays)
    return report


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES)
def test_it_gives_the_meaning_with_these_collectives(case, backend):
    text, sizes, shard, kinds = CASES[case]
    report = profiled(text, backend, sizes, shard=shard)
    assert [each.kind for each in report.collectives] == kinds


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.thorough
def test_a_decoder_has_two_all_reduces(backend):
    sizes = TINY_LLAMA | {"head": 4, "layer": 2}
    options = {"shard": {("head", "hidden"): 4}, "donate": ("keys", "values")}
    options |= {"chip": "sn40l"} if backend == "rdu" else {}
    report = profiled(example("llama"), backend, sizes, llama_inputs(sizes), **options)
    assert [(each.kind, each.calls) for each in report.collectives] == [("all-reduce", 2)] * 2
    assert report.devices == 4


def test_llama_on_eight_sockets_is_one_call_on_an_eighth_of_the_bytes():
    options = {"chip": "sn40l", "donate": ("keys", "values"), "shard": {("head", "hidden", "vocab"): 8}}
    lowered = hr.jit(hr.load("llama"), "rdu", **options).lower()
    assert lowered.kernel_calls == 1
    assert lowered.dram_bytes == pytest.approx(15.55e9 / 8, rel=0.01)


def test_sharded_keys_keep_the_fold_and_skip_masked_tiles():
    sizes = {"batch": 1, "head": 1, "seq": 512}
    function = hr.jit(hr.parse(ATTENTION), "rdu", sizes=sizes, shard={"kv": 2}, tile={"seq": 64, "kv": 64})
    assert "kv_own by 64 visit" in function.lower().ir()
    assert function.lower().temporary_bytes < 2 * 512 * 512


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_piece_of_several_tiles_may_be_wholly_masked(backend):
    profiled(ATTENTION, backend, {"batch": 1, "head": 1, "seq": 8}, shard={"kv": 2}, tile={"kv": 2})


def test_devices_must_agree_on_a_result():
    text = hr.jit(hr.parse(rows("return sum(x, (r, c))", "f32")), shard={"c": 2}).lower().ir()
    with pytest.raises(hr.Error, match="'out0' differs along 'c_device'"):
        hr.parse(re.sub(r"collective (.*) = all_reduce\((\w+) over c_device\)", r"view \1 = \2", text))


def test_the_weights_behind_a_split_are_sharded_too():
    text, _, shard, _ = CASES["a split"]
    assert "input w: f32[c, d_own]" in hr.jit(hr.parse(text), shard=shard).lower().ir()


def test_a_collective_hides_behind_compute_or_adds_to_it():
    def run(overlap):
        options = {"sizes": {"m": 512, "k": 1024, "n": 256}, "tile": {"m": 32}, "shard": {"k": 4}, "overlap": overlap}
        return hr.jit(hr.parse(MATMUL), "rdu", **options).profile(timing_only=True)

    hidden, waiting = run(True), run(False)
    compute, relay = (kernel.cycles for kernel in waiting.kernels)
    assert waiting.collectives[0].link_bytes == 512 * 256 * 4 * 3 // 4
    assert waiting.collectives[0].cycles == pytest.approx(waiting.collectives[0].link_bytes / 16 + 1000, rel=0.001)
    assert waiting.cycles == compute + relay
    assert hidden.cycles < compute + 0.25 * relay
    assert hidden.collectives[0].hidden > 0.8
    assert waiting.collectives[0].hidden == 0


def test_timing_alone_simulates_each_socket_that_differs():
    options = {"sizes": {"batch": 1, "head": 1, "seq": 256}, "tile": {"seq": 32, "kv": 32}, "shard": {"seq": 4}}
    function = hr.jit(hr.parse(ATTENTION), "rdu", **options)
    assert function.profile(timing_only=True).cycles == function.profile().cycles


@pytest.mark.parametrize("backend", ["rdu", "xla"])
@pytest.mark.parametrize("after", ["shard", "storage"])
def test_sharded_ir_takes_whole_arrays(backend, after):
    text = rows("return softmax(x * w, c)", more=", w: f32[c] = index(c) / 4")
    ir = hr.jit(hr.parse(text), backend, shard={"c": 4}, sizes={"c": 10}).lower().ir(after)
    program = graph(text, sizes={"c": 10})
    arrays = draw_inputs(program)
    for runner in ("numpy", *[backend] * (backend == "rdu" or jax.device_count() >= 4)):
        assert_agrees(hr.jit(hr.parse(ir), runner)(arrays[0]), program, arrays)
    with pytest.raises(hr.Error, match="by its types, this is 'all_gather'"):
        hr.parse(ir.replace("all_gather(", "all_reduce("))


@has_four
def test_results_stay_sharded_and_the_function_works_inside_jit():
    arrays = draw_inputs(graph(MATMUL))
    function = hr.jit(hr.parse(MATMUL), shard={"k": 4})
    assert [each.data.shape for each in function(*arrays).addressable_shards] == [(6, 16)] * 4
    assert_agrees(jax.jit(function)(*arrays), graph(MATMUL), arrays)
    assert_agrees(jax.vmap(function, (0, None))(arrays[0][None], arrays[1])[0], graph(MATMUL), arrays)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": {"k": 64}}, r"sharded over 64 devices, but JAX has \d"),
        ({"shard": {"k": 64}, "backend": "rdu"}, "sharded over 64 sockets, but 'plasticine' has 32"),
        ({"shard": {"k": 10**9}}, "over the limit of 4,096"),
        ({"shard": {"kk": 2}}, "did you mean 'k'"),
        ({"shard": {"k": 2, ("m", "k"): 2}}, "'k' is sharded twice"),
        ({"shard": {"k": 0}}, "must be an integer from 1"),
        ({"shard": ["k"]}, "must be a dict"),
    ],
)
def test_a_mesh_that_cannot_be_is_refused(options, message):
    with pytest.raises(hr.Error, match=message):
        hr.jit(hr.parse(MATMUL), **options)(*draw_inputs(graph(MATMUL)))


def test_the_code_can_be_shown_without_the_devices():
    assert "reduce_scatter" in hr.jit(hr.parse(MATMUL), shard={"k": 8}).lower().code()


@pytest.mark.parametrize("backend", ["rdu", "xla"])
def test_the_commands_show_the_collectives(backend, tmp_path):
    def command(*words):
        flags = ["matmul", "--backend", backend, "--shard", "k=2", *(f"--size={axis}=64" for axis in "mkn")]
        return " ".join(CliRunner().invoke(app, [*words, *flags], catch_exceptions=False).output.split())

    assert "reduce_scatter(" in command("show")
    assert "'out0' sums over 'k', which is sharded" in command("explain")
    for view in ("graph", "schedule"):
        command("draw", "--view", view, "-o", str(tmp_path / "a.dot"))
        assert "scatter" in (tmp_path / "a.dot").read_text(encoding="utf-8")
    if backend == "rdu":
        (collective,) = json.loads(command("run", "--json"))["collectives"]
        assert (collective["kind"], collective["link_bytes"]) == ("reduce-scatter", 64 * 64 * 4 // 2)


WORKER = """
import sys, jax, numpy as np, headrace as hr
from jax.experimental.multihost_utils import process_allgather
address, number, folder = sys.argv[1:]
only_loopback = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
jax.distributed.initialize(address, 2, int(number), **only_loopback)
function = hr.jit(hr.load(f"{folder}/f.hr"), shard={"r": 2, "c": 2})
x = np.load(f"{folder}/x.npy")
np.save(f"{folder}/called{number}.npy", process_allgather(function(x), tiled=True))
np.save(f"{folder}/profiled{number}.npy", function.profile(x).outputs[0])
"""


@pytest.mark.thorough
def test_two_processes_give_the_same_values(tmp_path):
    text = rows("return softmax(softmax(x, c) * 9, r)")
    arrays = draw_inputs(graph(text))
    (tmp_path / "f.hr").write_text(text, encoding="utf-8")
    np.save(tmp_path / "x.npy", arrays[0])
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    direct = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment = direct | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    commands = ([sys.executable, "-c", WORKER, address, str(number), str(tmp_path)] for number in range(2))
    workers = [subprocess.Popen(command, env=environment, cwd=tmp_path) for command in commands]
    try:
        assert [worker.wait(timeout=180) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    for name in ("called0", "called1", "profiled0", "profiled1"):
        assert_agrees(np.load(tmp_path / f"{name}.npy"), graph(text), arrays)
