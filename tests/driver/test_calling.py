"""`jit`: arguments, their conversion, and the options."""

import gc
import sys
import types
import weakref

import headrace as hr
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from headrace.driver import function

AXPY = """
axis rows = 2, cols = 3

def axpy(x: f32[rows, cols], y: f32[cols], scale: f32 = 2.0) -> f32[rows, cols]:
    return scale * x + y
"""
X = np.arange(6, dtype=np.float32).reshape(2, 3)
Y = np.array([10, 20, 30], dtype=np.float32)


def copier(dtype, backend="numpy"):
    return hr.jit(hr.parse(f"axis n = 2\ndef copy(x: {dtype}[n]) -> {dtype}[n]:\n    return x\n"), backend=backend)


@pytest.fixture(scope="module", params=["numpy", "xla"])
def axpy(request):
    return hr.jit(hr.parse(AXPY), backend=request.param)


def test_arguments_go_by_position_or_name_and_samples_fill_the_rest(axpy):
    np.testing.assert_array_equal(axpy(X, Y, 3), 3 * X + Y)
    np.testing.assert_array_equal(axpy(X, scale=3.0, y=Y), 3 * X + Y)
    np.testing.assert_array_equal(axpy(y=Y, x=X), 2 * X + Y)


@pytest.mark.parametrize(
    "x",
    [
        np.asfortranarray(X),
        X[::-1, ::-1].copy()[::-1, ::-1],
        X.astype(">f4"),
        X.astype(np.float64),
        X.astype(np.uint8),
        X.astype(ml_dtypes.bfloat16),
        X.tolist(),
        jnp.asarray(X),
        jnp.asarray(X, jnp.bfloat16),
    ],
)
def test_any_array_is_converted(axpy, x):
    np.testing.assert_array_equal(axpy(x, Y), 2 * X + Y)


def test_torch_tensors_are_read_without_importing_torch(monkeypatch):
    class Tensor:
        requires_grad = False

        def __init__(self, values):
            self.values = values

        def is_floating_point(self):
            return True

        def element_size(self):
            return self.values.itemsize

        def detach(self):
            return self

        def float(self):
            return Tensor(self.values.astype(np.float32))

        def numpy(self, force=False):
            assert force and self.values.dtype != ml_dtypes.bfloat16
            return self.values

    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(Tensor=Tensor))
    assert copier("bf16")(Tensor(np.array([1.5, 2], ml_dtypes.bfloat16))).tolist() == [1.5, 2]


def test_each_back_end_returns_its_own_arrays():
    assert isinstance(copier("f32", "xla")([1, 2]), jax.Array)
    assert isinstance(copier("f32", "numpy")(jnp.ones(2)), np.ndarray)


def test_several_results_make_a_tuple():
    program = hr.parse("def pair(x: f32) -> (f32, f32):\n    return x + 1, x * 3\n")
    assert hr.jit(program, backend="numpy")(2) == (3, 6)


def test_it_works_under_jit_and_vmap():
    axpy = hr.jit(hr.parse(AXPY))
    np.testing.assert_array_equal(jax.jit(axpy)(X.astype(np.int32), Y), 2 * X + Y)
    np.testing.assert_array_equal(axpy(X, Y), 2 * X + Y)  # nothing from the trace was kept
    batched = jax.vmap(lambda x: axpy(x, Y))(np.stack([X, -X]))
    np.testing.assert_array_equal(batched, [2 * X + Y, Y - 2 * X])


def test_a_later_call_is_checked_and_converted_like_the_first(axpy):
    x, y, scale = jnp.asarray(X), jnp.asarray(Y), jnp.float32(3)
    np.testing.assert_array_equal(axpy(x, y, scale), 3 * X + Y)
    np.testing.assert_array_equal(axpy(x, scale=scale, y=y), 3 * X + Y)
    assert axpy(x.astype(jnp.bfloat16), y=y.astype(jnp.int32), scale=scale).dtype == axpy(x, y, scale).dtype
    for named, message in [
        ({"y": y, "scale": None}, "not NoneType"),
        ({"y": y, "x": x}, "given twice"),
        ({"y": y * 1j, "scale": scale}, "real numbers"),
    ]:
        with pytest.raises(hr.Error, match=message):
            axpy(x, **named)


def test_numpy_refuses_a_tracer():
    with pytest.raises(hr.Error, match="traced by JAX"):
        jax.jit(copier("f32"))(jnp.ones(2))


def test_it_compiles_once_for_each_set_of_shapes(monkeypatch):
    compiled, compile_program = [], function.compile_program
    monkeypatch.setattr(function, "compile_program", lambda *args: compiled.append(args) or compile_program(*args))
    copy = copier("f32")
    for values in ([1, 2], np.ones(2), [1, 2, 3], [4.0, 5.0]):
        copy(values)
    assert len(compiled) == 2


@pytest.mark.parametrize(
    ("dtype", "value", "message"),
    [
        ("i32", [1.0, 2.0], "was given floats"),
        ("i32", jnp.ones(2, jnp.bfloat16), "was given floats"),
        ("i32", [0, 2**31], "2147483648, which does not fit in i32"),
        ("i32", [0, -(2**80)], "does not fit in i32"),
        ("i32", jnp.array([0, 2**32 - 1], jnp.uint32), "does not fit in i32"),
        ("f16", [0, 70_000], "does not fit in f16"),
        ("f32", [0, 10**5000], "does not fit in f32"),
        ("f32", [1j, 2], "real numbers"),
        ("f32", ["a", "b"], "real numbers"),
        ("f32", [None, 1], "real numbers"),
        ("f32", [[1], [2, 3]], "cannot make an array"),
        ("f32", None, "not NoneType"),
        ("f32", "x.npy", "not str"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_a_value_that_cannot_be_converted_is_refused_at_its_parameter(dtype, value, message):
    with pytest.raises(hr.Error, match=message) as refusal:
        copier(dtype, "xla")(value)
    assert str(refusal.value).startswith("<string>:2:10: error:")


def test_values_at_the_edges_are_converted():
    assert copier("i32")([-(2**31), 2**31 - 1]).tolist() == [-(2**31), 2**31 - 1]
    assert copier("i32")([]).shape == (0,)
    assert copier("bool")([0, 2]).tolist() == [False, True]
    assert copier("f32")([1e300, 2**70]).tolist() == [np.inf, 2.0**70]


@pytest.mark.parametrize(
    ("positional", "named", "message"),
    [
        ((X,), {}, "no array was given for 'y'"),
        ((X, Y, 1, 2), {}, r"axpy\(x, y, scale\) was given 4"),
        ((X, Y), {"x": X}, "'x' was given twice"),
        ((X, Y), {"scael": 1}, "did you mean 'scale'"),
        ((Y, Y), {}, r"'x' has the axes \[rows, cols\], but was given an array of shape \(3,\)"),
        ((X, Y, Y), {}, "'scale' is a scalar"),
        ((X, Y[:2]), {}, r"axis 'cols' is 2 in 'y' of shape \(2,\), but 3 in 'x' of shape \(2, 3\)"),
    ],
)
def test_a_wrong_call_is_located(axpy, positional, named, message):
    with pytest.raises(hr.Error, match=message) as refusal:
        axpy(*positional, **named)
    assert refusal.value.span.line == 4


def test_an_array_may_not_contradict_an_explicit_size():
    with pytest.raises(hr.Error, match=r"axis 'rows' is 2 in 'x' .*, but 5 in the sizes given"):
        hr.jit(hr.parse(AXPY), sizes={"rows": 5})(X, Y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tiles": {}}, "did you mean 'tile'"),
        ({"tile": 64}, "must be a dict"),
        ({"tile": {"rows": 0}}, "integer from 1"),
        ({"tile": {"rows": 2.0}}, "integer from 1"),
        ({"buffers": True}, "integer from 1"),
        ({"buffers": 2, "pipeline": False}, "pipeline off"),
        ({"fuse": "no"}, "True or False"),
        ({"backend": "xlaa"}, "xlaa"),
        ({"target": 90}, "must be a name"),
    ],
)
def test_a_wrong_option_is_refused_at_once(options, message):
    with pytest.raises(hr.Error, match=message):
        hr.jit(hr.parse(AXPY), **options)


def test_a_warm_call_still_converts_what_needs_it():
    double = hr.jit(hr.parse("axis n = 2\ndef f(x: bf16[n]) -> f32[n]:\n    return x * 2.0\n"))
    for _ in range(2):
        for x in (jnp.ones(2, jnp.bfloat16), jnp.full(2, 1.001), np.full(2, 1.001), jnp.ones(3, jnp.bfloat16)):
            assert double(x).tolist() == [2] * len(x)


@pytest.mark.parametrize(("backend", "make"), [("numpy", np.asarray), ("xla", jax.device_put)])
def test_the_least_recently_used_shapes_are_freed(backend, make, monkeypatch):
    executables = []

    def compile_program(*arguments, original=function.compile_program):
        compilation = original(*arguments)
        executables.append(weakref.ref(compilation.executable))
        return compilation

    monkeypatch.setattr(function, "compile_program", compile_program)
    monkeypatch.setattr(function, "MOST_SPECIALISATIONS", 2)
    copy = copier("f32", backend)
    for size in (1, 2, 1, 3, 1, 2):
        assert copy(make(np.ones(size, np.float32))).tolist() == [1] * size
    gc.collect()
    assert [each() is not None for each in executables] == [True, False, False, True]  # of sizes 1, 2, 3 and 2
