"""Programs, and the structure that the passes must give them."""

import itertools

import headrace as hr
import numpy as np
import pytest
from headrace.backends.xla.targets import CPU, HOPPER
from headrace.ir.analysis.counts import program_cost
from support import check, example, graph, scheduled

pytestmark = pytest.mark.sampled

on_both_targets = pytest.mark.parametrize("target", [CPU, HOPPER], ids=["cpu", "hopper"])


def calls(text, target, entry=None, sizes=None):
    program = graph(text, entry, sizes)
    return tuple(len(scheduled(program, target, fuse=fuse).kernels) for fuse in (False, True))


def sweeps(lowered, axis):
    return sum(line.split()[:2] in (["sequential", axis], ["metapipe", axis]) for line in lowered.ir().splitlines())


@on_both_targets
@pytest.mark.parametrize(
    ("name", "entry", "expected"),
    [
        ("pythagoras", None, (5, 1)),
        ("softmax", None, (4, 1)),
        ("attention", "full", (7, 1)),
        ("attention", "causal", (9, 1)),
    ],
)
def test_kernel_calls(target, name, entry, expected):
    assert calls(example(name), target, entry) == expected


@on_both_targets
@pytest.mark.parametrize("seq", [1, 7, 512, 4093, 65536])
@pytest.mark.parametrize("entry", ["full", "causal"])
def test_attention_keeps_nothing_off_chip_at_any_length(target, entry, seq):
    cost = program_cost(scheduled(graph(example("attention"), entry, {"seq": seq, "dim": 128}), target))
    assert (cost.kernel_calls, cost.temporary_bytes) == (1, 0)


SOFTMAXES = [
    "softmax(s, over=key)",
    "exp(s - logsumexp(s, over=key))",
    "exp(log_softmax(s, over=key))",
    "exp(s - top) * (1 / sum(exp(s - top), over=key))",
    "exp(-top + s) / sum(exp(-top + s), over=key)",
    "exp(-(top - s)) / sum(exp(-(top - s)), over=key)",
    "exp2((s - top) * 1.442695) / sum(exp2((s - top) * 1.442695), over=key)",
    "2 ** (s - top) / sum(2 ** (s - top), over=key)",
    "exp((s - top) / heat) / sum(exp((s - top) / heat), over=key)",
    "exp(s) / sum(exp(s), over=key)",
    "cast(softmax(cast(s, f32), over=key), bf16)",
    "rename(softmax(rename(s, key, alias), over=alias), alias, key)",
]


@pytest.mark.parametrize("weights", SOFTMAXES)
def test_any_way_of_writing_softmax_gives_one_sweep(weights):
    text = f"""
axis query = 5, key = 11, alias = key, width = 4, out = 3
def mix(a: f32[width, query], b: f32[key, width], c: f32[out, key], heat: f32 = -0.7) -> f32[out, query]:
    s = MM(b, a, over=width)
    top = Reduce(max, s, over=key)
    return MM(c, {weights}, over=key)
"""
    lowered = check(text, tile={"key": 4, "alias": 4})
    assert (lowered.kernel_calls, lowered.temporary_bytes) == (1, 0)
    assert sweeps(lowered, "key") + sweeps(lowered, "alias") == 1


@on_both_targets
@pytest.mark.parametrize("order", list(itertools.permutations(["h", "{0}", "d"])), ids="".join)
def test_axis_order_does_not_matter(target, order):
    def typed(length):
        return f"bf16[{', '.join(order).format(length)}]"

    text = f"""
axis h = 3, i = 2048, j = 4096, d = 64
def f(q: {typed("i")}, k: {typed("j")}, v: {typed("j")}) -> {typed("i")}:
    return MM(softmax(MM(q, k, over=d), over=j), v, over=j)
"""
    unfused, fused = calls(text, target)
    assert unfused == 6 and (fused == 1 or (target is HOPPER and order[-1] == "h"))  # rows of 3 are packed first


def test_softmax_down_the_columns_is_one_kernel_unless_that_leaves_units_idle():
    text = example("softmax").replace("over=cols", "over=rows")
    assert calls(text, CPU, sizes={"rows": 50_000, "cols": 3000}) == (4, 1)
    assert calls(text, HOPPER, sizes={"rows": 50_000, "cols": 3000}) == (4, 3)
    assert calls(text, HOPPER, sizes={"rows": 128, "cols": 2**20}) == (4, 1)


PACKED = """axis seq = 9, kv = seq, head = 3, dim = 4, model = head * dim, out = 5
def heads(x):
    return split(x, model, (head, dim))
def attend(q: bf16[seq, model], k: bf16[kv, model], v: bf16[kv, model]) -> bf16[seq, model]:
    weights = softmax(MM(heads(q * 0.5), heads(k), over=dim), over=kv)
    return relu(merge(MM(weights, heads(v), over=kv), (head, dim), model))
def project(q: bf16[seq, model], w: bf16[model, out]) -> (bf16[seq, out], bf16[seq, model]):
    mixed = attend(q, rename(q, seq, kv), rename(q, seq, kv))
    return MM(mixed, w, over=model), mixed
"""


@on_both_targets
def test_heads_packed_into_one_axis_fuse(target):
    cost = program_cost(scheduled(graph(PACKED, "attend", {"seq": 16384, "head": 8, "dim": 64}), target))
    assert (cost.kernel_calls, cost.temporary_bytes) == (1, 0)


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("entry", ["attend", "project"])
def test_packed_heads_give_the_meaning(entry, fuse):
    lowered = check(PACKED, entry=entry, fuse=fuse, tile={"kv": 4, "head": 2})
    assert "//" not in lowered.ir()
    assert hr.jit(hr.parse(lowered.ir())).lower().ir() == lowered.ir()


def test_a_sum_of_products_is_a_matrix_product():
    text = """axis s = 9, t = s, d = 4, e = d
def f(q: bf16[s, d], k: bf16[t, d], v: bf16[t, e]) -> bf16[s, e]:
    return sum(softmax(sum(q * k, d) / 2, t) * v, t)
"""
    assert check(text, tile={"t": 4}).ir().count("dot bf16") == 2


def test_a_peak_of_integers_is_no_pivot():
    check(
        "axis j = 9\ndef f(x: f32[j], y: i32[j]) -> f32:\n    return sum(exp(x - Reduce(max, y, j)), j)\n",
        tile={"j": 4},
    )


def test_a_cast_moves_across_a_rescaling_but_is_kept():
    text = "axis j = 6\ndef f(x: f32[j]) -> f32:\n    return sum(cast(softmax(x, j), bf16) * x, j)\n"
    lowered = check(text, tile={"j": 2})
    assert sweeps(lowered, "j") == 1 and "round_bf16" in lowered.ir()


def test_an_axis_that_fits_is_read_once_and_needs_no_fold():
    lowered = check(example("softmax"), sizes={"rows": 8, "cols": 128})
    assert lowered.dram_bytes == 2 * 8 * 128 * 4
    assert "state" not in lowered.ir()


def test_a_factor_moves_out_of_a_product():
    lowered = check(example("rmsnorm_mm"), sizes={"token": 5, "model": 13, "hidden": 7}, tile={"model": 4})
    assert (lowered.kernel_calls, sweeps(lowered, "model")) == (1, 1)


def test_what_the_algebra_cannot_repair_takes_a_second_sweep_and_says_so():
    text = """axis row = 3, model = 9
def f(x: f32[row, model]) -> f32[row]:
    total = sum(x, over=model)
    spread = sum(abs(x - total / 9), over=model)
    return spread
"""
    lowered = check(text, tile={"model": 4})
    assert (lowered.kernel_calls, sweeps(lowered, "model")) == (1, 2)
    remark = lowered.remarks[0]
    assert ":4: 'spread' needs a second sweep over 'model': abs(" in remark
    assert remark.endswith("cannot be repaired when 'total' moves")


def test_siblings_share_their_loads():
    text = "axis r = 4, c = 50\ndef f(x: f32[r, c]) -> (f32[r], f32[r]):\n    return sum(x, c), Reduce(max, x, c)\n"
    lowered = check(text, tile={"c": 8})
    assert (lowered.kernel_calls, lowered.dram_bytes) == (1, (4 * 50 + 2 * 4) * 4)


@on_both_targets
def test_a_wide_product_is_stored_rather_than_recomputed(target):
    text = """axis t = 4096, model = 4096, hidden = 16384, out = 4096
def f(x: bf16[t, model], up: bf16[model, hidden], down: bf16[hidden, out]) -> bf16[t, out]:
    h = MM(x, up, over=model)
    return MM(h, down, over=hidden)
"""
    program = scheduled(graph(text), target)
    assert len(program.kernels) == 2
    assert any("'h' goes off chip: computing it" in remark.text for remark in program.remarks)


def test_fusion_makes_no_cycle():
    text = """axis n = 2000, m = n
def f(x: f32[n], w: f32[n, m], u: f32[m, n]) -> f32[n]:
    a = exp(x / 9)
    b = MM(a, w, over=n)
    return a + MM(b, u, over=m)
"""
    assert check(text).kernel_calls >= 2


@pytest.mark.thorough
def test_a_stencil_does_not_multiply_its_reads_without_end():
    steps = "".join("    x = x + Gather(x, index(n) + 1, over=n) / 2\n" for _ in range(30))
    lowered = check(f"axis n = 40\ndef f(x: f32[n]) -> f32[n]:\n{steps}    return x\n")
    assert 1 < lowered.kernel_calls < 30


@pytest.mark.thorough
def test_a_chain_thousands_deep_is_one_kernel():
    text = "axis n = 9\ndef f(x: f32[n]) -> f32[n]:\n" + "    x = sin(x)\n" * 3000 + "    return x\n"
    (kernel,) = scheduled(graph(text)).kernels
    assert len(kernel.stages) == 3


def test_loops_run_inside_one_call_and_count_their_kernels():
    text = """axis n = 6, step = 5
def f(x: f32[n], w: f32[step, n]) -> f32[n]:
    unused = x
    for i in step:
        x = softmax(x * Gather(w, i, over=step), over=n)
        unused = unused + 1
    return x
"""
    assert check(text).kernel_calls == 5


def test_a_while_loop_is_counted_as_it_runs():
    function = hr.jit(hr.parse(example("conjugate_gradient")), sizes={"row": 16})
    assert function.lower().kernel_calls is None
    report = function.profile()
    x, steps = hr.jit(hr.parse(example("conjugate_gradient")), "numpy", sizes={"row": 16})()
    assert np.linalg.norm(report.outputs[0] - x) < 2e-4 * np.linalg.norm(x)
    assert abs(int(report.outputs[1]) - steps) <= 1  # rounding decides the last one
    assert report.kernel_calls > int(np.asarray(report.outputs[1]))


@pytest.mark.parametrize(
    "formula",
    [
        "variance(x + 1000, over=j)",
        "variance(x / 255, over=j)",
        "sum(where(y > 0, x - sum(where(y > 0, x, 0), j) / max(sum(y > 0, j), 1), 0) ** 2, j)",
        "-sum(abs(y) * (x - logsumexp(x, j)), j)",
        "MM(x - mean(x, j), x - mean(x, j), over=j)",
        "mean((x - mean(x, j)) ** 3, j) + mean((x - mean(x, j)) * (y - mean(y, j)), j)",
        "sum(where(y > 0, (x - sum(where(y > 0, x, 0), j) / max(sum(y > 0, j), 1)) ** 2, 0), j)",
        "-sum(softmax(x, j) * log(softmax(x, j)), j)",
        "-sum(softmax(x / 2, j) * log2(softmax(x / 2, j)), j)",
        "-sum(where(softmax(x, j) > 0, softmax(x, j) * log(softmax(x, j)), 0), j)",
        "-sum(Map(lambda p: where(p == 0, 0, p * log2(p)), softmax(where(y > 0, x, -inf), j)), j)",
        "-sum(Map(lambda p: p * log(p), x * x / sum(x * x, j)), j)",
        "-sum(Map(lambda p: where(p > 0, p * log(p), 0), relu(x) / sum(relu(x), j)), j)",
        "sum(abs(y) * (x + 99 - sum(abs(y) * (x + 99), j) / sum(abs(y), j)) ** 2, j) / sum(abs(y), j)",
        "sum(softmax(y, j) * (x - MM(softmax(y, j), x, j)) ** 2, j)",
        "-sum(Map(lambda p: p * where(p > 0, log(p), 0), softmax(where(y > 0, x, -inf), j)), j)",
        "-sum(Map(lambda p: p * log(where(p > 0, p, 1)), softmax(x, j)), j)",
        "sum(Map(lambda p: p * log(1 / p), softmax(x, j)), j)",
        "sum(Zip(lambda p, q: p * log(p / q), softmax(x, j), softmax(y, j)), j)",
        "sum(abs(x - mean(x, j)) ** 2, j)",
        "sum((y > 0) * (x - sum(x * (y > 0), j) / sum(y > 0, j)) ** 2, j)",
        "-MM(exp(log_softmax(x, j)), log_softmax(x, j), j)",
        "-sum(abs(y) * log_softmax(x, j), j)",
        "sum(softmax(x, j) * (log_softmax(x, j) - log_softmax(y, j)), j)",
        "logsumexp(x, j) - Gather(x, label, j)",
        "-Gather(log_softmax(x, j), label, j)",
    ],
)
def test_moments_entropies_and_losses_read_their_input_once(formula):
    text = f"axis i = 3, j = 11\ndef f(x: f32[i, j], y: f32[i, j], label: i32[i]) -> f32[i]:\n    return {formula}\n"
    lowered = check(text, tile={"j": 4, "i": 2})
    assert (lowered.kernel_calls, sweeps(lowered, "j")) == (1, 1)
    assert lowered.dram_bytes == 4 * (33 * (1 + ("y" in formula)) + 3 * (1 + ("label" in formula)))


def test_a_sweep_is_split_into_no_more_parts_than_their_states_have_room_for():
    program = scheduled(graph(example("attention"), "full", {"head": 1, "seq": 128, "kv": 16384, "dim": 128}), HOPPER)
    assert len(program.kernels) == 2 and "is split into" in program.remarks[0].text
    assert program_cost(program).temporary_bytes <= sum(each.size_bytes for each in program.inputs) / 4


@pytest.mark.thorough
def test_decoding_is_split_only_where_the_heads_leave_units_idle():
    sizes = {"head": 8, "kv": 32768}
    few, many = (scheduled(graph(example("decode"), sizes={**sizes, "batch": batch}), HOPPER) for batch in (1, 64))
    assert (len(few.kernels), len(many.kernels)) == (2, 1)
    assert "split into 16 parts" in few.remarks[0].text


@on_both_targets
def test_the_logits_of_a_loss_never_leave_the_chip(target):
    sizes = {"token": 8192, "model": 2048, "vocab": 128256}
    cost = program_cost(scheduled(graph(example("linear_cross_entropy"), sizes=sizes), target))
    assert cost.kernel_calls <= 2 and cost.temporary_bytes < 2**20


def test_a_second_sweep_in_an_inner_loop_is_remarked_too():
    text = """axis s = 3, t = 9, e = 5
def f(x: f32[s, t], v: f32[t, e]) -> f32[s, e]:
    p = softmax(x, t)
    return MM(where(p > 0.1, p, 0), v, t)
"""
    assert sum("needs a second sweep" in remark for remark in check(text, tile={"t": 4, "e": 2}).remarks) == 1


def test_one_reduction_under_a_binder_and_in_a_loop_of_the_same_axis():
    text = """axis a = 8, b = 5
def f(x: f32[b, a], y: f32[a, b]) -> (f32[b], f32[b]):
    rows = MM(dropout(softmax(x, over=a), 0.3, 5, over=a), x, over=a)
    noisy = Zip(lambda p, q: p * tanh(q), x, Map(lambda p: p + uniform(3, over=(b, a)), x))
    overall = MM(masked_softmax(rows, index(b) // 3 == index(b) // 3, over=b), rows, over=b)
    return MM(noisy, overall + y, over=a), rows
"""
    check(text)
    check(text, tile={"a": 3, "b": 2})
