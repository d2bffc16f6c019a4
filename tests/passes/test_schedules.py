"""Tiles, slots, skipping and storage; and schedules that were edited by hand."""

import headrace as hr
import numpy as np
import pytest
from headrace.backends.reference.interpreter import interpret
from headrace.backends.xla.portable.widen import widened
from headrace.backends.xla.targets import CPU, HOPPER
from headrace.dsl import make_source
from headrace.ir.analysis.capacity import overflow
from headrace.ir.analysis.counts import peak_bytes, program_cost, tiles_of
from headrace.ir.options import Options
from headrace.ir.text.parser import parse_program
from headrace.ir.text.printer import format_program
from headrace.passes import PASS_NAMES, run_passes
from support import EXAMPLES, assert_agrees, check, draw_inputs, example, graph, scheduled

pytestmark = pytest.mark.sampled

LARGE = {"batch": 4, "head": 16, "seq": 4096, "dim": 128}
SMALL = {"head": 2, "seq": 12, "dim": 4}


def slots(program):
    return {ref.name: buffer.slots for ref, buffer in program.kernels[0].buffers.items() if buffer.slots > 1}


def small_attention():
    program = graph(example("attention"), sizes=SMALL)
    return program, format_program(scheduled(program, tile={"seq": 4, "kv": 4}, buffers=2))


@pytest.mark.thorough
@pytest.mark.parametrize("target", [CPU, HOPPER], ids=["cpu", "hopper"])
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_text_after_every_pass_parses_back_and_can_be_finished(name, target):
    history = run_passes(graph(example(name)), target, Options())
    assert list(history) == ["parse", *PASS_NAMES]
    for program in history.values():
        reread = parse_program(make_source("saved.hrir", format_program(program)))
        assert format_program(reread) == format_program(program)
        assert program_cost(scheduled(reread, target)) == program_cost(history["storage"])


def test_names_that_are_words_of_the_text_form_survive():
    text = """axis over = 3, é = 2
def kernel(next: f32[over, é]) -> f32[é]:
    copy = exp(next)
    return sum(copy, over)
"""
    lowered = check(text, tile={"over": 2})
    for name in ("parse", *PASS_NAMES):
        assert hr.jit(hr.parse(lowered.ir(after=name))).lower().ir(after=name) == lowered.ir(after=name)


def test_loads_in_a_loop_are_double_buffered():
    program = graph(example("attention"), sizes=LARGE)
    assert slots(scheduled(program, HOPPER)) == {"q_tile": 2, "k_tile": 2, "v_tile": 2}
    assert slots(scheduled(program, HOPPER, buffers=3)) == {"k_tile": 3, "v_tile": 3}
    assert slots(scheduled(program, HOPPER, pipeline=False)) == {}


@pytest.mark.parametrize("buffers", [None, 4])
def test_tiles_leave_room_for_their_slots(buffers):
    (kernel,) = scheduled(graph(example("attention"), sizes=LARGE), HOPPER, buffers=buffers).kernels
    assert overflow(kernel, HOPPER) is None
    assert tiles_of(kernel)["kv"] == (64 if buffers else 128)


def test_a_tile_with_no_room_for_a_second_slot_keeps_one_and_says_so():
    program = graph(example("attention"), sizes=LARGE)
    tight = scheduled(program, HOPPER, tile={"seq": 64, "kv": 256, "dim": 128})
    assert slots(tight) == {}
    assert "keeps one slot" in tight.remarks[0].text


def test_a_tile_that_cannot_fit_names_the_buffer_and_its_bytes():
    with pytest.raises(hr.Error, match=r"test\.hr:14:.*buffer 'scores_unscaled' takes 67,108,864 bytes"):
        scheduled(graph(example("attention"), sizes=LARGE), tile={"seq": 4096, "kv": 4096})


def test_the_interpreter_enforces_capacity():
    program = scheduled(graph(example("attention"), sizes={"head": 1}), HOPPER, buffers=2)
    greedy = parse_program(make_source("edited.hrir", format_program(program).replace("@shared * 2", "@shared * 50")))
    with pytest.raises(hr.Error, match="do not fit"):
        interpret(greedy, draw_inputs(program), HOPPER)


def flops(name, target, entry=None, **sizes):
    return program_cost(scheduled(graph(example(name), entry, sizes), target)).flops


@pytest.mark.parametrize("target", [CPU, HOPPER], ids=["cpu", "hopper"])
def test_a_causal_mask_skips_tiles(target):
    assert flops("attention", target, "causal", seq=4096) < 0.6 * flops("attention", target, "full", seq=4096)


@pytest.mark.parametrize("target", [CPU, HOPPER], ids=["cpu", "hopper"])
def test_a_window_makes_the_work_linear(target):
    assert flops("window_cap", target, seq=32768) < 2.1 * flops("window_cap", target, seq=16384)


@pytest.mark.parametrize("extra", ["(index(j) < 4)", "(index(j) < 4) | (index(i) < 4)"], ids=["sink", "global"])
def test_a_window_with_a_few_distant_tokens_is_linear_too(extra):
    text = f"""axis i = 40, j = i, d = 8
def f(q: bf16[i, d], k: bf16[j, d]) -> bf16[i, d]:
    is_visible = (index(j) <= index(i) + 5) & ((abs(index(i) - index(j)) < size(d)) | {extra})
    return MM(masked_softmax(MM(q, k, d), is_visible, j), k, j)
"""
    assert "except" in check(text, tile={"i": 3, "j": 3}).ir()
    short, long = (program_cost(scheduled(graph(text, sizes={"i": n, "d": 64}), HOPPER)).flops for n in (16384, 32768))
    assert long < 2.1 * short


@pytest.mark.parametrize(
    "weights",
    [
        "dropout(softmax(where(j <= i, x, -inf), t), 0.1, 7, (s, t))",
        "masked_softmax(where(j <= i, x, -inf), w > -1, t)",
        "softmax(where(j <= i, x, -inf) - slope * (i - j), t)",
        "softmax(where(abs(i - j) <= size(d) / 2, x, -inf), t)",
    ],
)
def test_small_edits_keep_the_skipping(weights):
    text = f"""axis s = 256, t = s, d = 8
def f(q: f32[s, d], k: f32[t, d], w: f32[t], slope: f32) -> f32[s, d]:
    i, j, x = index(s), index(t), MM(q, k, d)
    return MM({weights}, k, t)
"""
    assert "visit" in check(text, tile={"s": 64, "t": 32}).ir()


@pytest.mark.parametrize("shift", [-(2**31), -5, 3, 2**29 + 1, 2**31 - 4])
def test_a_shift_known_at_run_time_may_even_wrap(shift):
    text = """axis i = 9, j = 11
def f(x: f32[i, j], n: i32) -> f32[i]:
    return sum(where(index(j) <= index(i) + n, x, 0), over=j)
"""
    assert "visit" in check(text, [np.ones((9, 11), np.float32), np.int32(shift)], tile={"i": 2, "j": 2}).ir()


def test_a_bound_known_at_run_time_skips_tiles():
    program = graph(example("decode"), sizes={"batch": 2, "kv": 64, "dim": 4})
    schedule = scheduled(program, tile={"kv": 8, "batch": 1})
    arrays = [*draw_inputs(program)[:3], np.int32([3, 2**31 - 1])]
    outputs, counts = interpret(schedule, arrays)
    assert_agrees(outputs, program, arrays)
    assert counts.flops < 0.6 * program_cost(schedule).flops


def test_temporaries_are_released_after_their_last_reader():
    program = scheduled(graph(example("pythagoras"), sizes={"n": 100}), fuse=False)
    assert (program_cost(program).temporary_bytes, peak_bytes(program)) == (4 * 400, 3 * 400)


def test_a_schedule_means_the_same_with_wider_tiles():
    program = graph(example("attention"), sizes={"seq": 13, "dim": 4})
    schedule = scheduled(program, tile={"seq": 2, "kv": 3})
    wide = widened(schedule.kernels[0], fixed=["kv"])
    assert (tiles_of(wide)["seq"], tiles_of(wide)["kv"]) == (13, 3)
    arrays = draw_inputs(program)
    assert_agrees(interpret(schedule.with_body([wide]), arrays)[0], program, arrays)


@pytest.mark.parametrize("backend", ["xla", "numpy"])
@pytest.mark.parametrize(
    ("old", "new"), [("kv by 4", "kv by 5"), ("seq by 4", "seq by 7"), ("* 2", "* 4"), ("metapipe", "sequential")]
)
def test_edits_that_keep_the_meaning(backend, old, new):
    program, text = small_attention()
    assert old in text
    arrays = draw_inputs(program)
    assert_agrees(hr.jit(hr.parse(text.replace(old, new)), backend=backend)(*arrays), program, arrays)


@pytest.mark.parametrize("backend", ["xla", "numpy"])
@pytest.mark.parametrize(("old", "new"), [(" * repair + dot", " + dot"), ("total * new_repair", "total")])
def test_back_ends_execute_the_schedule_even_when_it_is_wrong(backend, old, new):
    program, text = small_attention()
    assert old in text
    arrays = draw_inputs(program)
    unrepaired = hr.jit(hr.parse(text.replace(old, new)), backend=backend)(*arrays)
    with pytest.raises(AssertionError):
        assert_agrees(unrepaired, program, arrays)


def test_the_interpreter_checks_a_claimed_interior():
    program, text = small_attention()
    with pytest.raises(hr.Error, match="false inside"):
        hr.jit(hr.parse(text.replace("first(seq) + 1", "12")), backend="numpy")(*draw_inputs(program))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("hrir 1", "hrir 4", "not 4"),
        ("kv by 4", "kv by 0", "at least one position"),
        ("kv by 4", "kv 4", "expected 'by'"),
        ("kv by 4", "kw by 4", "unknown axis 'kw'"),
        ("* 2", "* 0", "at least one slot"),
        ("* 2", "* 2000000", "do not fit"),
        ("@cache * 2", "@cash * 2", "no memory called 'cash'"),
        ("(q_tile, k_tile", "(q_tile, v_tile", "reads 'v_tile' before it is filled"),
        ("(q_tile, k_tile", "(q_tile, k_tyle", "did you mean 'k_tile'"),
        ("k_tile: bf16", "k_tile: f16", "must be bf16 buffers"),
        ("matrix scores_unscaled @", "vector scores_unscaled @", "needs a matrix stage"),
        ("next peak", "peak", "`next` is for states"),
        ("metapipe kv", "parallel kv", "cannot carry a state"),
        ("metapipe kv", "metapipe seq", "bound by two loops"),
        ("last(seq)", "last(kv)", "outer tiles only"),
        ("store out0: bf16", "store out0: f32", "no kernel leaves the output 'out0'"),
        ("= -inf", "= 1", "'peak' starts amiss"),
        ("-inf)", "true)", "'where' does not take"),
        ("after storage", "after parse", "holds nests before 'tile'"),
        ("      copy load_v", "     copy load_v", "indentation"),
    ],
)
def test_a_broken_edit_gets_a_located_error(old, new, message):
    _, text = small_attention()
    assert old in text
    with pytest.raises(hr.Error) as caught:
        hr.jit(hr.parse(text.replace(old, new))).lower()
    assert message in str(caught.value)
    assert caught.value.span is not None


@pytest.mark.parametrize("mask", ["abs(index(i) - index(j)) < 4", "index(i) // 8 == index(j) // 8"])
def test_bands_and_blocks_skip_tiles(mask):
    text = f"axis i = 61, j = i\ndef f(x: f32[i, j]) -> f32[i]:\n    return logsumexp(where({mask}, x, -inf), over=j)\n"
    assert check(text, tile={"i": 4, "j": 4}).dram_bytes < 61 * 61 * 4 / 4


def test_a_sum_over_one_axis_twice_is_one_sweep():
    text = "hrir 1\nprogram f after parse\naxis a = 6, b = 10\ninput x: f32[a, b, a]\noutput out0: f32\n"
    program = hr.parse(text + "nest total:\n  out0: f32 = reduce add(x[a, b, a'] over a, b, a')\n").program
    schedule, arrays = scheduled(program, tile={"a": 4, "b": 4}), draw_inputs(program)
    assert [len(loop.ranges) for loop in schedule.kernels[0].controllers if loop.states] == [3]
    assert_agrees(interpret(schedule, arrays, CPU)[0], program, arrays)
