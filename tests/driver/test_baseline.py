"""The row of `compare` for `jax.jit`."""

import json

import headrace as hr
import pytest
from headrace.driver.measure.agreement import tolerance
from support import example, graph, headrace

SIZES = {
    "attention": {"seq": 32},
    "conjugate_gradient": {},
    "dropout_attention": {"seq": 32},
    "softmax": {"rows": 5, "cols": 7},
}


@pytest.mark.parametrize("name", SIZES)
def test_it_computes_the_same_formula(name):
    *ours, plain = hr.compare(hr.load(name), "xla", baseline=True, fuse=False, pipeline=False, sizes=SIZES[name])
    assert [each.baseline for each in (*ours, plain)] == [False, True]
    assert plain.seconds > 0 and plain.kernel_calls is None
    assert plain.error <= tolerance(graph(example(name), sizes=SIZES[name]))


def test_the_command_has_it_only_when_asked():
    line = "compare softmax --size rows=5 --size cols=7 --backend xla"
    assert "jax.jit" in headrace(f"{line} --baseline") and "jax.jit" not in headrace(line)
    assert [row["baseline"] for row in json.loads(headrace(f"{line} --baseline --json"))] == [False] * 3 + [True]


def test_it_needs_a_formula_and_a_run():
    with pytest.raises(hr.Error, match="no baseline"):
        hr.compare(hr.load("softmax"), baseline=True, timing_only=True)
    with pytest.raises(hr.Error, match="no formula"):
        hr.compare(hr.parse(hr.jit(hr.load("softmax")).lower().ir()), baseline=True)
