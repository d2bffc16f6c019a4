"""What an imported program looks like: its text, its lines, and its kernels beside those of its twin."""

import math
import re

import headrace as hr
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import twins
from support import headrace

SHAPES = {
    "attention": [((2, 16, 2048, 128), "bfloat16")] * 3,
    "layernorm": [((8192, 4096), "float32")] * 2 + [((4096,), "float32")] * 2,
    "linear_cross_entropy": [((4096, 1024), "bfloat16"), ((32000, 1024), "bfloat16"), ((4096,), "int32")],
}


def examples(name):
    return [jax.ShapeDtypeStruct(*each) for each in SHAPES[name]]


def kernels(program, name):
    """The sweeps of each, with their tiles, and whether they skip some."""
    ir = hr.jit(program, target="hopper").lower(*examples(name)).ir()
    return re.findall(r"^kernel|^  grid (.*)|(metapipe|sequential) \w+ by (\d+)( visit)?", ir, re.MULTILINE)


def test_attention_reads_as_its_formula():
    assert hr.trace(twins.attention, *examples("attention")).text().splitlines() == [
        "axis batch = 2, head = 16, seq = 2048, inner = 128, kv = 2048, dim = 128",
        "",
        "def attention(q: bf16[batch, head, seq, inner], k: bf16[batch, head, kv, inner],",
        "        v: bf16[batch, head, kv, dim]) -> bf16[batch, head, seq, dim]:",
        "    mask = index(seq) >= index(kv)",
        "    scores = MM(q, k, over=inner) / 11.3125",
        "    return MM(softmax(where(mask, scores, -inf), over=kv), v, over=kv)",
    ]


@pytest.mark.thorough
@pytest.mark.parametrize("library", ["jax", "torch"])
@pytest.mark.parametrize("name", SHAPES)
def test_a_formula_has_the_kernels_of_its_twin(name, library):
    function, given = twins.TWINS[name][0], examples(name)
    if library == "torch":
        torch, function = pytest.importorskip("torch"), twins.TWINS[name][1]
        given = [torch.empty(shape, dtype=getattr(torch, dtype), device="meta") for shape, dtype in SHAPES[name]]
    assert kernels(hr.trace(function, *given), name) == kernels(hr.load(name), name)


def causal(scores):
    return jnp.arange(scores.shape[-2])[:, None] >= jnp.arange(scores.shape[-1])


@pytest.mark.thorough
@pytest.mark.parametrize(
    "masked",
    [
        lambda s: s + jnp.where(causal(s), 0, -jnp.inf),
        lambda s: s + np.triu(np.full(s.shape[-2:], -np.inf, s.dtype), 1),
        lambda s: jnp.where(causal(s), s, jnp.finfo(s.dtype).min).astype("float32"),
        lambda s: jnp.where(~np.tri(s.shape[-1], dtype=bool), -1e30, s),
    ],
)
def test_other_spellings_of_a_mask_skip_as_many_tiles(masked):
    def attention(q, k, v):
        return jax.nn.softmax(masked(q @ k.mT / math.sqrt(128))).astype(v.dtype) @ v

    assert kernels(hr.trace(attention, *examples("attention")), "attention") == kernels(
        hr.load("attention"), "attention"
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("function", "word"),
    [
        (jax.nn.softmax, "softmax(x, over=cols)"),
        (jax.nn.log_softmax, "log_softmax(x, over=cols)"),
        (lambda x: jax.nn.logsumexp(x, 0), "logsumexp(x, over=rows)"),
        (lambda x: x.var(1), "variance(x, over=cols)"),
        (lambda x: x * jax.lax.rsqrt((x * x).mean(1, keepdims=True) + 0.5), "rmsnorm(x, over=cols, eps=0.5)"),
        (jax.nn.gelu, "gelu_tanh(x)"),
        (lambda x: jax.nn.gelu(x, approximate=False), "gelu(x)"),
        (lambda x: jax.nn.silu(jax.nn.relu(x)), "silu(relu(x))"),
    ],
)
def test_the_prelude_is_recognised(function, word, dtype):
    assert hr.trace(function, jax.ShapeDtypeStruct((4, 8), dtype)).text().endswith(f"return {word}\n")


def test_the_users_names_hide_nothing():
    def sum(mean, f32, größe, exp, **odd):
        where = jnp.exp(mean) + f32.sum() * größe.mean()
        axis = jnp.where(where > 1, where, exp)
        return axis * odd["a b\n#"], axis

    x = np.arange(3, dtype="f")
    program = hr.trace(sum, x, x, x, x, **{"a b\n#": x})
    assert [each.name for each in program.parameters][2:] == ["größe", "exp_2", "a_b"]
    np.testing.assert_allclose(
        hr.jit(hr.parse(program.text()), "numpy")(*[x] * 5), sum(x, x, x, x, **{"a b\n#": x}), 1e-6
    )


def test_remarks_and_kernels_point_at_python():
    def spread(x):
        centre = x.mean(1, keepdims=True)
        return jnp.abs(x - centre).sum(1)

    lowered, first = hr.jit(spread, tile={"cols": 4}).lower(np.ones((2, 16), "f")), spread.__code__.co_firstlineno
    assert f"test_text.py:{first + 2}: " in lowered.remarks[0] and "second sweep" in lowered.remarks[0]
    assert lowered.kernels[0].lines == [first + 1, first + 2]


MODEL = """import jax, numpy as np
print("loading")
def layer(x, w):
    return jax.nn.softmax(x @ w)
def broken(x, w):
    return x @ x
example_inputs = np.ones((4, 8), "f"), np.ones((8, 8), "f")
"""


@pytest.mark.thorough
def test_the_commands_take_a_python_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(MODEL)
    assert "fused + metapipe" in headrace("compare model.py:layer --backend rdu")
    assert "return jax.nn.softmax(x @ w)" in headrace("explain model.py:layer --grad")
    headrace("draw model.py --entry layer -o graph.dot")
    assert "softmax" in (tmp_path / "graph.dot").read_text()
    assert "did you mean 'layer'?" in headrace("show model.py:layers", status=1)
    assert "model.py:6:" in headrace("show model.py:broken", status=1)
    (tmp_path / "bare.py").write_text("def f(x):\n    return x\n")
    assert "gives no example inputs" in headrace("show bare.py:f", status=1)
