"""Every layout and packing that the cost model may choose for a GPU gives the same results."""

import math

import headrace as hr
import pytest
from generated import HAS_GPU, force_layout, run_generated, runs
from headrace.backends.reference.interpreter import interpret
from headrace.backends.xla.targets import HOPPER
from headrace.passes.cost import tiles_in
from headrace.passes.tile import estimates, packing
from support import assert_agrees, draw_inputs, graph, scheduled

pytestmark = pytest.mark.sampled

FLAT = {
    "a short last axis": """axis n = 50, y = 7, c = 3
def f(x: f32[n, y, c], mean: f32[c], scale: bf16[n]) -> (f32[n, y, c], bf16[n, y, c]):
    return (x - mean) * scale, x * index(y)""",
    "a window": """axis n = 30, y = 12, x = 8, y2 = 6, x2 = 4, dy = 2, dx = 2
def f(a: f32[n, y, x]) -> f32[n, y2, x2]:
    return Reduce(max, split(split(a, y, (y2, dy)), x, (x2, dx)), (dy, dx))""",
    "rows from data": """axis bag = 100, item = 3, row = 9, dim = 24
def f(table: bf16[row, dim], ids: i32[bag, item]) -> f32[bag, dim]:
    return sum(Gather(table, ids - 1, row) * 1.0, item)""",
    "a total": """axis n = 130, kind = 20
def f(z: f32[n, kind], label: i32[n]) -> f32:
    return sum(where(index(kind) == label, 3 * z, z * z), (n, kind))""",
    "sums around a kept axis": """axis n = 12, c = 3, pixel = 44
def f(x: f32[n, c, pixel]) -> f32[c]:
    return sum(x * x, (n, pixel))""",
    "sums over axes that no array spans": """axis i = 9, j = 30, k = 12
def f(a: f32[i, j], b: f32[k]) -> f32:
    return sum(abs(a - b), (i, j, k))""",
    "small products": """axis n = 40, i = 4, j = 4, k = 3
def f(a: f32[n, i, k], b: f32[n, k, j]) -> f32[n, i, j]:
    return MM(a, b, k) + 1""",
    "integer products": """axis i = 70, j = 20, k = 5
def f(a: i32[i, k], b: i32[k, j]) -> i32[i, j]:
    return MM(a - 4, b, k)""",
    "a permutation": """axis n = 9, one = 1, pixel = 52, c = 3
def f(x: bf16[n, one, pixel, c]) -> bf16[n, c, one, pixel]:
    return x""",
    "shifts past the ends": """axis y = 33, x = 36
def f(a: f32[y, x]) -> f32[y, x]:
    return Gather(a, index(x) + 4, x) - Gather(a, index(y) - 1, y) + Gather(a, index(x) // 2, x)""",
    "distances": """axis q = 70, p = 40, dim = 5
def f(a: f32[q, dim], b: f32[p, dim]) -> f32[q, p]:
    return sum(abs(a - b), dim)""",
}
PADDED = {
    "every side": """axis m = 70, k = 77, n = 67
def f(x: bf16[m, k], w: bf16[k, n], bias: bf16[n]) -> bf16[m, n]:
    return relu(MM(x, w, k) + bias + index(n) / 64)""",
    "operands that are not 0 at 0": """axis m = 64, k = 35, n = 64
def f(x: bf16[m, k], w: bf16[n, k]) -> f32[m, n]:
    return MM(exp(x), 1 / (2 + abs(w)), k)""",
    "f32": """axis m = 64, k = 33, n = 65
def f(x: f32[m, k], w: f32[k, n]) -> f32[m, n]:
    return MM(x, w, k) - 1""",
    "attention": """axis s = 64, t = 128, d = 36
def f(q: bf16[s, d], k: bf16[t, d], v: bf16[t, d]) -> bf16[s, d]:
    return MM(softmax(MM(q, k, d) / 6, t), v, t)""",
    "patches": """axis n = 16, c = 3, y = 28, p = 4, i = 7, d = 64
def f(a: bf16[n, c, y], w: bf16[d, c, i]) -> bf16[n, p, d]:
    return relu(MM(split(a, y, (p, i)), w, (c, i)))""",
    "two summed axes, of operands that are not 0 at 0": """axis m = 64, i = 5, j = 3, n = 64
def f(x: f32[m, i, j], w: f32[j, n, i]) -> f32[m, n]:
    return MM(exp(x), 1 + w, (i, j))""",
}
SWEEPS = {
    "rows of two lengths": """axis r = 3, a = 300, b = 520
def f(x: f32[r, a], y: f32[r, b]) -> f32[r]:
    return sum(x * x, a) - Reduce(max, y, b)""",
    "a vector beside a matrix": """axis n = 20, k = 260, m = 140
def f(x: f32[n, k], w: f32[k], v: f32[m]) -> f32:
    return sum(MM(x, w, k) ** 2, n) + sum(v * v, m)""",
    "two axes down the columns": """axis n = 7, t = 21, d = 40
def f(x: f32[n, t, d], keep: bool[n, t]) -> f32[d]:
    return sum(where(keep, x, 0), (n, t)) / sum(where(keep, 1.0, 0), (n, t))""",
    "a total within a product over the same axes": """axis a = 5, b = 8
def f(x: f32[a, b]) -> f32:
    return MM(rmsnorm(x, (a, b)), x, (a, b))""",
    "all pairs": """axis p = 20, q = 150, d = 3
def f(a: f32[p, d], b: f32[q, d]) -> f32[p]:
    return Reduce(min, sum((a - b) ** 2, d), q)""",
}
MERGED_TWICE = {
    "a total over one of a product's rows": """axis n = 5, t = 21, k = 64, c = 64
def f(x: bf16[n, t, k], w: bf16[k, c], place: f32[t]) -> f32[n, t, c]:
    return MM(x, w, k) + 9 * sum(place, t)""",
    "a product over the axes that it gives back": """axis a = 30, b = 30, c = a, d = b
def f(x: f32[a, b], z: f32[a, b, c, d]) -> f32[a, b]:
    return rename(rename(MM(z, x, (a, b)), c, a), d, b)""",
    "a product over the axes of its rows": """axis a = 5, b = 24, c = a, d = b, n = 64
def f(x: bf16[a, b, n], z: bf16[c, d, a, b]) -> f32[a, b, n]:
    return rename(rename(MM(z, x, (a, b)), c, a), d, b)""",
}
SIDES = {
    "rows": """axis n = 5, t = 21, k = 64, c = 64
def f(x: bf16[n, t, k], w: bf16[k, c], place: bf16[t, c]) -> bf16[n, t, c]:
    return relu(MM(x, w, k)) + place * index(n)""",
    "both sides, and two results": """axis n = 3, t = 20, k = 32, head = 4, d = 16
def f(x: bf16[n, t, k], w: bf16[k, head, d], bias: f32[head, d]) -> (f32[n, t, head, d], bf16[n, t, head, d]):
    y = MM(x, w, k) + bias
    return y, y * y""",
    "beside a batch, under a softmax": """axis b = 2, group = 3, s = 10, t = 64, d = 32
def f(q: bf16[b, group, s, d], k: bf16[b, t, d], v: bf16[b, t, d]) -> bf16[b, group, s, d]:
    return MM(softmax(where(index(t) <= index(s) + 9, MM(q, k, d) / 6, -inf), t), v, t)""",
}
UNROLLED = {
    **{case: FLAT[case] for case in ("a window", "rows from data", "small products", "integer products", "distances")},
    "all pairs": SWEEPS["all pairs"],
    "nested": """axis n = 150, slot = 4, bone = 9, out = 3, xyz = 4
def f(p: f32[n, xyz], weight: f32[n, slot], pose: f32[bone, out, xyz], ids: i32[n, slot]) -> f32[n, out]:
    return sum(sum(Gather(pose, ids, bone) * weight, slot) * p, xyz)""",
    "a narrow product of computed operands": """axis m = 70, n = 40, k = 3
def f(a: bf16[m, k], b: bf16[n, k]) -> f32[m]:
    return sum(abs(MM(exp(a), b, k)), n)""",
    "around a long sum": """axis n = 70, draw = 3, row = 9, d = 100
def f(a: f32[n, d], table: f32[row, d], ids: i32[n, draw]) -> f32:
    return sum(abs(MM(a, Gather(table, ids, row), d) + index(draw)), (n, draw))""",
    "beside a long axis, in a softmax": """axis r = 3, c = 300, k = 3
def f(x: f32[r, c, k], v: f32[c, k]) -> f32[r]:
    return sum(softmax(9 * x, (c, k)) * v, (c, k))""",
    "a maximum that is found again": """axis n = 300, k = 7
def f(x: f32[n]) -> i32[n]:
    s = x * 0.3 + 0.1 * index(k)
    return sum(s == Reduce(max, s, k), k)""",
    "a product less its maximum": """axis n = 300, k = 5
def f(x: f32[n, k], w: f32[n, k]) -> i32[n]:
    s = x * w
    return sum(s - Reduce(max, s, k) == 0, k)""",
}
MANY_ROWS = {
    "pairs, transposed": ("x", "f32[n, b, a, two]", "'a_two' as"),
    "pairs, transposed and weighted": ("x * cos(index(a) / 9) + index(two)", "bf16[n, b, a, two]", "'a_two' as"),
    "columns as rows": ("sum((y - mean(y, a)) ** 4, a)", "f32[n, b]", "'b' as rows and 'a' as columns"),
    "two axes as rows": ("sum(y * y, b)", "f32[n, a]", "'n_a' as rows and 'b' as columns"),
}
BATCH_LAST = {
    "alone": ("MM(a, b, k)", "bf16[i, j, c]"),
    "among other work": ("sigmoid(gate) * MM(relu(a), b, k)", "f32[i, j, c]"),
    "with a sum of it": ("sum(abs(MM(a, b, k) + gate), j)", "f32[i, c]"),
}
CONVOLUTION = """axis n = 2, t = 110, t2 = 108, tap = 3, c_in = 64, c_out = 64
def f(a: bf16[n, t, c_in], w: bf16[tap, c_in, c_out]) -> bf16[n, t2, c_out]:
    return relu(MM(Gather(a, index(t2) + index(tap), t), w, (tap, c_in)))
"""


def interpreted(text):
    arrays, schedule = draw_inputs(program := graph(text)), scheduled(graph(text), HOPPER)
    assert_agrees(interpret(schedule, arrays, HOPPER)[0], program, arrays)
    return schedule


def generated(text, **options):
    arrays = draw_inputs(program := graph(text))
    assert_agrees(run_generated(text, arrays, **options), program, arrays)


@pytest.mark.parametrize("case", FLAT)
def test_flattening_keeps_the_meaning(monkeypatch, case):
    force_layout(monkeypatch, -1)
    kernel = interpreted(FLAT[case]).kernels[0]
    assert any("_" in axis.name for axis in tiles_in(kernel))


@runs
@pytest.mark.parametrize("number", [-1, pytest.param(-2, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("case", FLAT)
def test_a_layout_is_generated(monkeypatch, case, number):
    force_layout(monkeypatch, number)
    generated(FLAT[case])


@pytest.mark.parametrize("number", range(4))
@pytest.mark.parametrize("case", SWEEPS)
def test_a_layout_of_several_sweeps_keeps_the_meaning(monkeypatch, case, number):
    force_layout(monkeypatch, number)
    interpreted(SWEEPS[case])


@runs
@pytest.mark.parametrize("number", [0, pytest.param(-1, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("case", SWEEPS)
def test_and_is_generated(monkeypatch, case, number):
    force_layout(monkeypatch, number)
    generated(SWEEPS[case])


@pytest.mark.parametrize("pool", ["Reduce(max, y, token)", "sum(y, token)", "sum(softmax(y, token) * y, token)"])
def test_a_product_that_is_pooled_takes_the_pooled_axis_as_its_columns(monkeypatch, pool):
    text = f"""axis text = 2, token = 20, k = 16, word = 70
def f(h: bf16[text, token, k], w: bf16[word, k], bias: f32[word]) -> f32[text, word]:
    y = relu(MM(h, w, k) + bias)
    return {pool}"""
    large = scheduled(graph(text, sizes={"text": 16, "token": 200, "k": 512, "word": 20_000}), HOPPER)
    assert any("'word' as rows and 'token' as columns" in each.choice for each in large.decisions)
    force_layout(monkeypatch, 1)
    interpreted(text)
    if HAS_GPU:
        generated(text)


@pytest.mark.parametrize("case", MERGED_TWICE)
def test_a_reduction_does_not_bind_the_merged_axes_of_a_result(monkeypatch, case):
    force_layout(monkeypatch, -1)
    interpreted(MERGED_TWICE[case])


@pytest.mark.parametrize("number", [0, 1, -1])
@pytest.mark.parametrize("case", UNROLLED)
def test_unrolling_keeps_the_meaning(monkeypatch, case, number):
    force_layout(monkeypatch, number, is_unrolled=True)
    monkeypatch.setattr(packing, "MODEL_ERROR", math.inf)
    assert any(each.choice.endswith("unrolled") for each in interpreted(UNROLLED[case]).decisions)


@runs
@pytest.mark.parametrize("number", [-1, *([0, 1, -2] if HAS_GPU else [])])
@pytest.mark.parametrize("case", UNROLLED)
def test_an_unrolled_layout_is_generated(monkeypatch, case, number):
    force_layout(monkeypatch, number, is_unrolled=True)
    generated(UNROLLED[case])


def test_an_axis_stays_if_a_result_has_it(monkeypatch):
    force_layout(monkeypatch, -1, is_unrolled=True)
    text = "axis n = 200, k = 3\ndef f(x: f32[n, k]) -> f32[n, k]:\n    return softmax(x, k)"
    assert not any("'k' unrolled" in each.choice for each in interpreted(text).decisions)


@pytest.mark.parametrize("check", [interpreted, pytest.param(generated, marks=runs)])
@pytest.mark.parametrize("case", MANY_ROWS)
def test_a_layout_of_many_rows(monkeypatch, case, check):
    formula, result, layout = MANY_ROWS[case]
    text = f"""axis n = 2, a = {70 if HAS_GPU else 6}, b = {68 if HAS_GPU else 12}, two = 2
def f(x: f32[n, a, b, two], y: f32[n, a, b]) -> {result}:
    return {formula}"""
    monkeypatch.setattr(estimates, "_may_gain_by_flattening", lambda _: True)
    monkeypatch.setattr(estimates, "_best", lambda found: max(found, key=lambda each: layout in each.sizer.layout))
    assert any(layout in each.choice for each in scheduled(graph(text), HOPPER).decisions)
    check(text)


@pytest.mark.parametrize("case", PADDED)
def test_padding_keeps_the_meaning(monkeypatch, case):
    monkeypatch.setattr(packing, "MODEL_ERROR", 0)
    assert any(axis.name.endswith("_padded") for axis in interpreted(PADDED[case]).axes)


@runs
@pytest.mark.parametrize("case", PADDED)
def test_a_padded_product_is_generated(monkeypatch, case):
    monkeypatch.setattr(packing, "MODEL_ERROR", 0)
    generated(PADDED[case])


@pytest.mark.parametrize("check", [interpreted, pytest.param(generated, marks=runs)])
@pytest.mark.parametrize("case", SIDES)
def test_several_axes_may_be_one_side_of_a_product(monkeypatch, case, check):
    force_layout(monkeypatch, -1)
    assert {"n_t", "group_s"} & {axis.name for axis in scheduled(graph(SIDES[case]), HOPPER).axes}
    check(SIDES[case])


@pytest.mark.parametrize("check", [interpreted, pytest.param(generated, marks=runs)])
@pytest.mark.parametrize("case", BATCH_LAST)
def test_a_product_whose_batch_is_last_is_turned(monkeypatch, case, check):
    monkeypatch.setattr(packing, "MODEL_ERROR", 0)
    formula, result = BATCH_LAST[case]
    text = f"""axis i = 40, j = 24, k = 32, c = 3
def f(a: bf16[i, k, c], b: bf16[j, k, c], gate: bf16[i, j, c]) -> {result}:
    return {formula}"""
    assert any("turned" in each.name for kernel in scheduled(graph(text), HOPPER).kernels for each in kernel.writes)
    check(text)


@runs
@pytest.mark.parametrize("width", [7, 256, 1001])
def test_threads_move_bools_as_they_are(width):
    text = f"""axis r = 2, c = {width}
def f(x: bf16[r, c], keep: bool[r, c]) -> (f32[r], bool[r, c]):
    return sum(where(keep, x, 0), c), keep ^ (x > 0)"""
    assert not any(
        "converted" in each for each in hr.jit(hr.parse(text), target="hopper", tile={"r": 1}).lower().remarks
    )
    generated(text, tile={"r": 1})


def test_an_axis_with_a_given_tile_is_not_padded(monkeypatch):
    monkeypatch.setattr(packing, "MODEL_ERROR", 0)
    schedule = scheduled(graph(PADDED["every side"]), HOPPER, tile={"n": 64})
    assert [axis.name for axis in schedule.axes if "padded" in axis.name] == ["k_padded"]


@runs
def test_the_copy_engine_brings_rows_at_an_offset():
    assert "shared a_tile" in hr.jit(hr.parse(CONVOLUTION), target="hopper").lower().plan()
    generated(CONVOLUTION)


@runs
@pytest.mark.parametrize("dtype", ["bf16", "f32"])
@pytest.mark.parametrize("tile", [{"m": 20}, {"m": 24}, {"n": 20}, {"n": 24}, {"k": 11}, {"k": 20}], ids=str)
def test_a_tile_may_start_inside_a_block_of_the_copy_engine(tile, dtype):
    text = f"""axis m = 48, k = 32, n = 64
def f(x: {dtype}[m, k], w: {dtype}[n, k], bias: f32[m, n]) -> f32[m]:
    return sum(abs(MM(x, w, k) + bias), n)"""
    generated(text, tile=tile)


UNALIGNED = {
    "a product": ("MM(x, w, k)", "bf16[m, n]", "across"),
    "a product, transposed": ("MM(softmax(MM(x, w, k), n), w, n)", "f32[k, m]", "down"),
    "an axis in between": ("MM(x, w, k) + index(two)", "f16[m, two, n]", "across"),
    "bools": ("MM(floor(x), floor(w), k) > 16", "bool[m, n]", "across"),
    "narrow, and transposed": ("MM(softmax(MM(x, w, k), n), w, n)", "bf16[k, m]", "down"),
}


@runs
@pytest.mark.parametrize("case", UNALIGNED)
def test_unaligned_rows_are_stored_through_shared_memory(case):
    formula, result, way = UNALIGNED[case]
    text = f"""axis m = {133 if HAS_GPU else 67 if way == "down" else 9}, k = 16, n = 67, two = 2
def f(x: bf16[m, k], w: bf16[n, k]) -> {result}:
    return {formula}"""
    tile = {"m": 128, "n": 128}
    assert f"stored {way}" in hr.jit(hr.parse(text), target="hopper", tile=tile).lower().plan()
    generated(text, tile=tile)


OWN_COMBINERS = {
    "one part": "Reduce(logaddexp, x, c, init=-inf)",
    "three parts": "moments(x + 100)",
    "integers": "Reduce(bits, cast(100 * x, i32), c, init=0) * 1.0",
}
_COMBINING = """axis r = 3, c = 200
def logaddexp(a, b):
    return max(a, b) + log1p(exp(-abs(a - b)))
def bits(a, b):
    return a ^ b
def chan(one, other):
    (n, m, s), (n2, m2, s2) = one, other
    return n + n2, m + (m2 - m) * n2 / (n + n2), s + s2 + (m2 - m) ** 2 * n * n2 / (n + n2)
def moments(x):
    n, m, s = Reduce(chan, (1 + 0 * x, x, 0 * x), c, init=(0, 0, 0))
    return s / n
def f(x: f32[r, c]) -> f32[r]:
    return """


@runs
@pytest.mark.parametrize("width", [7, 200, 5000])
@pytest.mark.parametrize("case", OWN_COMBINERS)
def test_a_combiner_of_ones_own(case, width):
    text = _COMBINING + OWN_COMBINERS[case]
    arrays = draw_inputs(program := graph(text, sizes={"c": width}))
    assert_agrees(run_generated(text, arrays), program, arrays)


@runs
@pytest.mark.parametrize("tile", [{"r": 64, "c": 64}, {"r": 128, "c": 24}], ids=str)
@pytest.mark.parametrize("case", OWN_COMBINERS)
def test_and_along_the_rows_of_a_product(case, tile):
    text = _COMBINING.replace("r = 3, c = 200", "r = 130, c = 70, k = 16").replace(
        "x: f32[r, c]) -> f32[r]:",
        "a: bf16[r, k], b: bf16[c, k]) -> f32[r]:\n    x = cast(MM(floor(a), floor(b), k), f32)",
    )
    generated(text + OWN_COMBINERS[case], tile=tile)
