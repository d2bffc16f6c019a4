"""Functions as operators of PyTorch's."""

import functools
import gc

import headrace as hr
import jax
import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.thorough

LAYER = """axis r = 4, c = 6
def layer(x: f32[r, c], w: bf16[c], at: i32[r] = 0, scale: f32 = 1) -> (f32[r, c], f32[r], i32[r]):
    return softmax(x * w * scale, c), Gather(x, at, c), Reduce(argmax, x, c)
"""


def plain(x, w, at, scale):
    return torch.softmax(x * w * scale, 1), x.gather(1, at[:, None])[:, 0], x.argmax(1)


def inputs(rows=4, dtype=torch.float32):
    """The first is transposed, and starts inside its storage."""
    generator = torch.Generator().manual_seed(0)
    x, w = torch.randn(7, rows, generator=generator, dtype=dtype)[1:].T, torch.randn(6, generator=generator).bfloat16()
    return x.requires_grad_(), w.requires_grad_(), torch.arange(rows)


def loss_of(layer):
    def loss(x, w, at):
        weights, picked, best = layer(x, w, at, scale=0.5)
        return (weights * weights * best[:, None]).sum() + picked.sum()

    return loss


def assert_same_gradients(loss, **shape):
    ours, theirs = (
        torch.autograd.grad(each(*(given := inputs(**shape))), given[:2]) for each in (loss, loss_of(plain))
    )
    torch.testing.assert_close(ours[0], theirs[0], rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(ours[1], theirs[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("backend", ["xla", "rdu", "numpy"])
def test_autograd(backend, dtype):
    assert_same_gradients(loss_of(hr.to_torch(hr.jit(hr.parse(LAYER), backend))), dtype=dtype)


def test_compiling_breaks_no_graph():
    loss = torch.compile(loss_of(hr.to_torch(hr.jit(hr.parse(LAYER)))), fullgraph=True, backend="aot_eager")
    for rows in (4, 5, 3):
        assert_same_gradients(loss, rows=rows)


def test_a_layer_may_be_gone_by_the_backward_pass_and_keeps_its_inputs():
    x, w, _ = inputs()
    picked = hr.to_torch(hr.jit(hr.parse(LAYER), donate="x"))(x, w)[1]
    gc.collect()
    picked.sum().backward()
    assert x.grad.sum(0).tolist() == [4, 0, 0, 0, 0, 0] and not w.grad.any() and torch.equal(x, inputs()[0])


def test_wrong_arguments_are_located_errors():
    layer, (x, w, _) = hr.to_torch(hr.jit(hr.parse(LAYER))), inputs()
    with pytest.raises(hr.Error, match="no parameter 'scales'"):
        layer(x, w, scales=2.0)
    with pytest.raises(hr.Error, match="axis 'c' is 5"):
        layer(x, w[1:])
    with pytest.raises(hr.Error, match="takes a function from jit"):
        hr.to_torch(hr.parse(LAYER))


def test_jit_warns_once_that_it_loses_the_gradient():
    function = hr.jit(hr.parse(LAYER))
    with pytest.warns(UserWarning, match="hr.to_torch") as caught:
        function(*inputs()), function(*inputs())
    assert len(caught) == 1


def test_a_sharded_function():
    if jax.device_count() < 2:
        pytest.skip("needs two devices")
    assert_same_gradients(loss_of(hr.to_torch(hr.jit(hr.parse(LAYER), shard={"r": 2}))))


def test_forward_mode_is_refused_and_so_is_what_is_no_tensor():
    layer, (x, w, _) = hr.to_torch(hr.jit(hr.parse(LAYER))), inputs()
    with pytest.raises(hr.Error, match="no forward mode"):
        torch.func.jvp(lambda x: layer(x, w)[0], (x,), (x,))
    with pytest.raises(hr.Error, match="not NoneType"):
        layer(x, None)


def test_hooks_and_checkpoints_may_replace_what_is_saved():
    layer = loss_of(hr.to_torch(hr.jit(hr.parse(LAYER))))
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        assert_same_gradients(layer)
    assert_same_gradients(functools.partial(torch.utils.checkpoint.checkpoint, layer, use_reentrant=False))


def test_a_large_integer_for_a_float_keeps_its_value():
    assert hr.to_torch(hr.jit(hr.parse("def f(x: f32) -> f32:\n    return x / 2\n")))(2**40).item() == 2**39


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_results_on_a_side_stream_outlive_later_calls():
    """The stream is held up while it has yet to read a result, whose memory JAX then wants back."""
    layer, side = hr.to_torch(hr.jit(hr.load("softmax"))), torch.cuda.Stream()
    x, other = (torch.randn(1024, 4096, device="cuda") for _ in range(2))
    expected = torch.softmax(2 * x, -1)
    layer(x), torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)
        result = layer(2 * x)
        assert not side.query()  # the host has not waited
        torch.cuda._sleep(10**8)
        copy = result.clone()
    del result
    for _ in range(8):
        layer(other)
    torch.cuda.synchronize()
    torch.testing.assert_close(copy, expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("backend", ["xla", "numpy"])
def test_both_passes_wait_for_what_the_stream_still_has_to_write(backend):
    text = "axis r = 64, c = 512\ndef f(x: f32[r, c], y: f32[r, c]) -> f32[r, c]:\n    return x * y\n"
    layer = hr.to_torch(hr.jit(hr.parse(text), backend))
    x, y, seed = (torch.zeros(64, 512, device="cuda", requires_grad=each) for each in (True, False, False))
    with torch.cuda.stream(torch.cuda.Stream()):
        for step in range(1, 4):
            torch.cuda._sleep(10**8)
            x.data.fill_(step), y.fill_(2 * step)
            result = layer(x, y)
            torch.cuda._sleep(10**8)
            (gradient,) = torch.autograd.grad(result, x, seed.fill_(step))
            assert result.eq(2 * step**2).all() and gradient.eq(2 * step**2).all()


def test_saved_ir_is_a_layer_too():
    saved = hr.parse(hr.jit(hr.load("softmax"), sizes={"rows": 1, "cols": 2}).lower().ir("parse"))
    x = torch.zeros(1, 2, requires_grad=True)
    hr.to_torch(hr.jit(saved))(x)[0, 0].backward()
    assert x.grad.tolist() == [[0.25, -0.25]]


def test_quantised_tensors_go_in_and_come_out():
    text = """axis n = 2, half = 2
def f(x: u8[n], y: i4[n], scale: f8e8m0[n]) -> (f4e2m1[n, half], u4[n, half], i4[n], f8e8m0[n]):
    return unpack(x, f4e2m1, half), unpack(x, u4, half), y, scale * 2
"""
    function = hr.jit(hr.parse(text))
    layer, x = hr.to_torch(function), torch.tensor([0x8F, 0x21], dtype=torch.uint8)
    others = torch.tensor([-8, 7], dtype=torch.int8), torch.tensor([0.5, 4]).to(torch.float8_e8m0fnu)
    for each in (function, layer, torch.compile(layer, backend="aot_eager", fullgraph=True)):
        results = each(x, *others)
        assert [one.tolist() for one in results] == [[[-6, 0], [0.5, 1]], [[15, 8], [1, 2]], [-8, 7], [1, 8]]
    assert [each.dtype for each in results] == [torch.bfloat16, torch.uint8, torch.int8, torch.float8_e8m0fnu]
    for each in (function, layer):
        with pytest.raises(hr.Error, match=r"pass its .view\(torch.uint8\)"):
            each(x.view(torch.float4_e2m1fn_x2), *others)


def test_values_of_four_bits_are_saved_for_the_backward_pass():
    text = """axis r = 64, c = 64, k = 64
def f(x: f32[r, c], w: f32[c, k], v: f32[r, k]) -> f32[r, k]:
    return v * cast(MM(x, w, c), f4e2m1) * cast(MM(x * x, w, c), i4)
"""
    layer, given = hr.to_torch(hr.jit(hr.parse(text))), [torch.randn(64, 64, requires_grad=True) for _ in range(3)]
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(*(torch.autograd.grad(each(*given).sum(), given) for each in (compiled, layer)))
