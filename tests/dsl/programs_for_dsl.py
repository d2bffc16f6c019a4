"""Short ways to turn a few lines of the language into a verified graph, and into its values."""

import textwrap

import numpy as np
from headrace.backends.reference.meaning import evaluate, sample
from headrace.dsl import make_source, parse
from headrace.ir.verify import verify

AXES = "axis m = 3, n = 5, k = 7, twin = n, flat = m * n, none = 0\n"


def module(text, entry=None):
    """The file that `AXES` and `text` make; `text` starts on line 2."""
    return parse(make_source("test.hr", AXES + textwrap.dedent(text).lstrip("\n")), entry)


def graph(text, **overrides):
    program = module(text).elaborate(**overrides)
    verify(program)
    return program


def values(program, *arrays):
    """The results of a program or its text. Samples stand in for the arrays that are left out."""
    program = graph(program) if isinstance(program, str) else program
    samples = {definition.tensor: definition for definition in program.samples}
    given = [np.asarray(array, tensor.dtype.numpy) for array, tensor in zip(arrays, program.inputs, strict=False)]
    outputs = evaluate(program, given + [sample(samples[tensor]) for tensor in program.inputs[len(given) :]])
    return outputs[0] if len(outputs) == 1 else outputs


def randn(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual, np.float64), expected, rtol=1e-5, atol=1e-6)
