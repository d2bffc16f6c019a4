"""What the tests of the passes and the back ends share."""

import shlex
from importlib import resources

import headrace as hr
import numpy as np
import pytest
from headrace import dsl
from headrace.backends.reference.interpreter import interpret
from headrace.backends.reference.meaning import evaluate, sample
from headrace.backends.xla.targets import CPU
from headrace.driver.arguments.inputs import draw as draw_values
from headrace.driver.cli import app
from headrace.driver.measure.agreement import tolerance, worst_error
from headrace.ir.options import Options
from headrace.ir.types import DType
from headrace.passes import run_passes
from typer.testing import CliRunner

_FOLDER = resources.files("headrace.examples")
# Llama's sizes depend on one another, and its own are vast, so it has tests of its own.
EXAMPLES = sorted(
    {path.name.removesuffix(".hr") for path in _FOLDER.iterdir() if path.name.endswith(".hr")} - {"llama", "llama_4bit"}
)
RELATED_SIZES = {  # of the examples in which one size depends on another
    "doc_ids": {"head": 2, "seq": 11, "dim": 7},
    "forgetting": {"batch": 1, "head": 2, "seq": 11, "dim": 7},
    "fp8_matmul": {"token": 7, "model": 15, "out": 11, "inner": 5},
    "int4_matmul": {"token": 3, "model": 24, "out": 7, "inner": 12},
    "moe_gather": {"token": 11, "model": 7, "hidden": 6, "expert": 3},
    "mxfp4_matmul": {"token": 3, "model": 18, "out": 7, "inner": 6},
    "paged_decode": {"batch": 2, "head": 2, "group": 2, "dim": 7, "pool": 11, "slot": 3, "page": 4},
    "quantise": {"row": 3, "col": 18, "mx": 6, "nv": 3},
    "refinement": {"row": 13},
    "top_k": {"rows": 3, "cols": 13, "k": 7},
    "topk_sample": {"vocab": 13, "k": 7},
}
LEAST_SIZES = {  # of the axes that cannot be 1
    "int4_matmul": {"model": 8, "nibble": 8, "inner": 8},
    "mxfp4_matmul": {"model": 2, "nibble": 2, "inner": 2},
}
# The examples, where those that are slow to schedule are left to `make thorough`.
_SLOW = ("gla_recurrent", "moe_gather", "paged_decode", "top_k", "topk_sample", "varlen_cu", "grouped_matmul")
_SLOW += ("fp8_attention", "fp8_matmul", "mxfp4_matmul", "quantise", "refinement")
QUICK_FIRST = [pytest.param(name, marks=[pytest.mark.thorough] * (name in _SLOW)) for name in EXAMPLES]
TINY_LLAMA = {"layer": 3, "model": 64, "hidden": 96, "vocab": 50, "head": 2, "group": 2, "dim": 16, "kv": 24}

_TWO_OF_EACH = """axis s = 128, t = 200, d = 64
def f(q: bf16[s, d], p: bf16[s, d], k: bf16[t, d], j: bf16[t, d], v: bf16[t, d]) -> bf16[s, d]:
    one, other = MM(q, k, d) / 8, MM(p, j, d) / 8
    return """
# Each with how many of its products start early, and how many late.
SEVERAL_PRODUCTS = {
    "two scores": (_TWO_OF_EACH + "MM(softmax(one + tanh(other), t), v, t)", 2, 1),
    "two mixes": (_TWO_OF_EACH + "MM(softmax(one, t), v, t) * MM(sigmoid(one), j, t)", 1, 2),
    "two attentions": (_TWO_OF_EACH + "MM(softmax(one, t), v, t) * MM(softmax(other, t), k, t)", 2, 2),
    "a gradient": (_TWO_OF_EACH + "MM(where(index(t) <= index(s) + 50, sigmoid(one) * other, 0), k, t)", 2, 1),
}


def example(name, suffix=".hr"):
    return _FOLDER.joinpath(name + suffix).read_text(encoding="utf-8")


def attention_over(sizes, parameter, weights):
    """Attention with one more parameter, and weights of the caller's own."""
    return f"""axis {sizes}
def f(q: bf16[s, b, d], k: bf16[t, b, d], v: bf16[t, b, d], {parameter}) -> bf16[s, b, d]:
    scores = MM(k, q, over=d) / 8
    return MM(v, {weights}, over=t)
"""


def graph(text, entry=None, sizes=None, constants=None, types=None):
    return dsl.parse(dsl.make_source("test.hr", text), entry).elaborate(sizes or {}, constants or {}, types or {})


def scheduled(program, target=CPU, **options):
    return run_passes(program, target, Options(**options))["storage"]


def draw_inputs(program, seed=0):
    generator = np.random.default_rng(seed)
    samples = {definition.tensor: definition for definition in program.samples}

    def draw(tensor):
        if tensor in samples:
            return sample(samples[tensor])
        if tensor.dtype.is_quantised and not tensor.dtype.is_fp8:
            return draw_values(tensor, generator).astype(tensor.dtype.numpy)
        if tensor.dtype.is_float:
            return generator.standard_normal(tensor.shape).astype(tensor.dtype.numpy)
        return generator.integers(0, 2 if tensor.dtype is DType.BOOL else 10, tensor.shape).astype(tensor.dtype.numpy)

    return [draw(tensor) for tensor in program.inputs]


def llama_inputs(sizes):
    """Each matrix keeps the size of its operand, so that the layers do not magnify rounding."""
    program = graph(example("llama"), sizes=sizes)
    terms = {"wo": sizes["head"] * sizes["group"] * sizes["dim"], "down": sizes["hidden"]}
    terms |= dict.fromkeys(("wq", "wk", "wv", "gate", "up", "classifier"), sizes["model"])
    return [
        (array * terms[tensor.name] ** -0.5).astype(array.dtype) if tensor.name in terms else array
        for tensor, array in zip(program.inputs, draw_inputs(program), strict=True)
    ]


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def assert_agrees(outputs, program, arrays):
    assert worst_error(as_tuple(outputs), evaluate(program, arrays)) <= tolerance(program)


def check(text, arrays=None, entry=None, sizes=None, constants=None, types=None, **options):
    """Compares the schedule's interpreter and `xla` with the meaning, and returns the lowered program."""
    program = graph(text, entry, sizes, constants, types)
    arrays = draw_inputs(program) if arrays is None else arrays
    assert_agrees(interpret(scheduled(program, **options), arrays, CPU)[0], program, arrays)
    function = hr.jit(hr.parse(text, entry=entry), sizes=sizes, constants=constants, types=types, **options)
    assert_agrees(function(*arrays), program, arrays)
    return function.lower(*arrays)


def headrace(line, status=0):
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def on_every_back_end(text, arrays, **options):
    """The results, in NumPy, of the meaning, of the schedule's interpreter, and of `xla` and `rdu`."""
    yield _unwrapped(evaluate(program := graph(text), arrays))
    if options.keys() <= {"tile", "fuse", "buffers"}:
        yield _unwrapped(interpret(scheduled(program, **options), arrays, CPU)[0])
    for backend in ("xla", "rdu"):
        yield _unwrapped(as_tuple(hr.jit(hr.parse(text), backend=backend, **options)(*arrays)))


def _unwrapped(results):
    return np.asarray(results[0]) if len(results) == 1 else tuple(map(np.asarray, results))
