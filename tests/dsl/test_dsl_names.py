"""What values are called when the source gives them no name, or one that is taken."""

import re

import pytest
from support import example, graph, scheduled


def names(body, signature="(x: f32[r, c], w: f32[c], at: i32) -> f32[r, c]"):
    program = graph(
        f"axis r = 4, c = 6\ndef turn(a):\n    half = a / 2\n    return half + 1\ndef f{signature}:\n    {body}"
    )
    return [each.tensor.name for nest in program.nests for each in nest.definitions][:-1]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return x - exp(MM(x, w, over=c))", "x_w exp_x_w x_minus_exp_x_w"),
        ("y = MM(x, w, over=c) / 8\n    return x + y", "y_unscaled y x_plus_y"),
        ("s = x * x\n    s = where(index(c) <= index(r), s, 0)\n    return s", "s c_le_r s_masked"),
        ("p = turn(x)\n    q = turn(p)\n    return q", "half p q_half q"),
        ("x = Scatter(replace, x, at, w, over=r)\n    return x * 2", "x_updated x_scaled"),
        ("centre = mean(x, c)\n    return x - centre", "total centre x_minus_centre"),
        ("y = stop_gradient(x * w)\n    return x - y", "y x_minus_y"),
        ("return x - Reduce(max, x * x, over=c)", "x_squared max_x_squared x_minus_max_x_squared"),
    ],
)
def test_they_say_what_they_are(body, expected):
    assert names(body) == expected.split()


def test_they_do_not_grow_along_a_chain():
    assert max(map(len, names("return " + "exp(w * " * 40 + "x" + ")" * 40))) <= 32


@pytest.mark.parametrize("name", ["attention", "doc_ids", "decode"])
def test_a_schedule_has_the_words_of_its_source(name):
    found = " ".join(
        ref.name for kernel in scheduled(graph(example(name)), tile={"kv": 64}).kernels for ref in kernel.buffers
    )
    assert "scores" in found and "weights" in found and not re.search(r"\b(mm|value|operand|t\d)", found)
