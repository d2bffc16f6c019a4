"""PyTorch's functions and modules, by `hr.trace` and under `torch.compile`, against eager PyTorch."""

import copy
import logging

import headrace as hr
import numpy as np
import pytest

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.thorough


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    torch.set_num_threads(1)
    torch.manual_seed(0)


def outcome(function, arguments, weights=()):
    """Its results, the gradients of a loss on them, and its arguments afterwards."""
    torch.manual_seed(1)
    given = [each.detach().clone().requires_grad_(each.is_floating_point()) for each in arguments]
    results = torch.utils._pytree.tree_leaves(function(*given))
    leaves = [each for each in (*given, *weights) if each.requires_grad]
    losses = [(each.flatten() * torch.arange(each.numel()).cos()).sum() for each in results if each.requires_grad]
    return results, torch.autograd.grad(sum(losses), leaves, materialize_grads=True) if losses else (), given


def check(function, *arguments, backend="numpy", **options):
    """Gives the graphs that were compiled."""
    before, theirs = hr.torch_graphs(), copy.deepcopy(function)
    compiled = torch.compile(function, backend="headrace", options={"backend": backend, **options})
    weights = [[*each.parameters()] if isinstance(each, nn.Module) else [] for each in (function, theirs)]
    ours, wanted = outcome(compiled, arguments, weights[0]), outcome(theirs, arguments, weights[1])
    torch.testing.assert_close(ours, wanted, rtol=1e-3, atol=1e-4, equal_nan=True)
    if isinstance(function, nn.Module):
        torch.testing.assert_close(function.state_dict(), theirs.state_dict())
        assert not any(each.requires_grad for each in function.buffers())
    return [each for each in hr.torch_graphs() if not any(each is old for old in before)]


def written_through_a_view(x):
    y = x + 0
    y[:, 0].mul_(2)
    y.T[1:3, ::2] = -x.T[:2, 1::2]
    y.diagonal().add_(1)
    return y


def without_gradient(x):
    with torch.no_grad():
        scale = x.abs().amax()
    return x / scale + x.detach(), scale


IDS = torch.tensor([[2, 0], [-1, 2]])
FUNCTIONS = {
    "a keyword": lambda x: (torch.add(x, x.flip(0), alpha=2), torch.addmm(x, x[:, :4], x, beta=0.5, alpha=2)),
    "rounding": lambda x: torch.round(torch.tensor([0.5, 1.5, 2.5]) + 0 * x[0, 0]),
    "division": lambda x: [
        f((x * 7).int(), 2)
        for f in (torch.fmod, torch.remainder, torch.floor_divide, lambda a, b: a.div(b, rounding_mode="trunc"))
    ],
    "indexing": lambda x: (
        x[-1] * 1,
        x[IDS],
        x[IDS, IDS.T],
        x[:, None, IDS[1]],
        x.gather(1, IDS.clamp(min=0)),
        x[1:, ::2] + 1,
    ),
    "scatters": lambda x: (
        x.index_put((IDS[0],), x[:2] * 2),
        x.scatter_add(0, IDS.clamp(min=0), x[:2, :2]),
        x.index_add(1, IDS[0], x[:, :2]),
    ),
    "a write through a view": written_through_a_view,
    "ties and bounds": lambda x: (
        x.round().detach().add(x - x.detach()).clamp(-1, 1),
        (x - x.detach()).max(1),
        F.relu6(x - x.detach()),
    ),
    "scans": lambda x: (x.cumsum(0), x.cumprod(1), x.logcumsumexp(-1), x.round().add(x - x.detach()).cummax(1)),
    "sorts": lambda x: (x.topk(2), x.topk(1, 0, largest=False), x.sort(0), x[x.topk(3)[1][:, 0].argsort(stable=True)]),
    "no gradient": without_gradient,
    "norms": lambda x: (
        F.layer_norm(x, (6,), x[0], x[1]),
        F.rms_norm(x, (6,)),
        F.group_norm(x, 2, x[0]),
        F.normalize(x),
        x.std(0),
    ),
    "losses": lambda x: (
        F.cross_entropy(x, torch.tensor([1, -100, 5, 0]), label_smoothing=0.1),
        F.mse_loss(x, x.roll(1, 0)),
    ),
    "an embedding's padding": lambda x: F.embedding(IDS.clamp(min=0), x, padding_idx=2),
    "windows": lambda x: (
        F.conv1d(x, x[:2, :4].view(2, 2, 2), x[0, :2], 2, 1, groups=2),
        F.max_pool2d(x[None], 2, 1, 1),
        F.avg_pool2d(x[None], 2),
    ),
    "a transposed convolution": lambda x: F.conv_transpose1d(
        x, x.view(4, 2, 3), stride=2, padding=1, output_padding=1, groups=2
    ),
    "attention": lambda x: F.scaled_dot_product_attention(
        x.view(1, 4, 3, 2), *[x[:2].view(1, 2, 3, 2)] * 2, x[:3, :3] > 0.5, enable_gqa=True
    ),
}


@pytest.mark.parametrize("backend", ["numpy", "xla", "rdu"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_compiled_whole(name, backend):
    (graph,) = check(FUNCTIONS[name], torch.randn(4, 6), backend=backend)
    assert graph.in_pytorch == () and len(graph.programs) == 1


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_trace_and_its_text(name):
    program = hr.trace(FUNCTIONS[name], x := torch.randn(4, 6))
    wanted = torch.utils._pytree.tree_leaves(FUNCTIONS[name](x))
    tiles = {each.name: 2 for each in program.program.axes}
    for function in (hr.jit(program, tile=tiles), hr.jit(hr.parse(program.text()), "numpy")):
        results = function(x)
        for ours, theirs in zip(results if isinstance(results, tuple) else [results], wanted, strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5)


def test_a_modules_weights_come_last_with_their_present_values():
    module, x = nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3).eval()), torch.randn(4, 6)
    program, wanted = hr.trace(module, x), module(x).detach()
    assert [each.name for each in program.parameters][:3] == ["input", "x_0_weight", "x_0_bias"]
    module[0].bias.data.add_(1)
    np.testing.assert_allclose(hr.jit(program)(x), wanted, 1e-5, 1e-6)
    np.testing.assert_allclose(hr.jit(program)(x, *module.parameters()), module(x).detach(), 1e-5, 1e-6)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, cotangent):
        return -cotangent


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: torch.lgamma(x), "'lgamma'"),
        (lambda x: x + torch.randn_like(x), "random"),
        (lambda x: x[x > 0], "depends on data"),
        (lambda x: x * x.sum().item(), "depends on data"),
        (lambda x: Reversed.apply(x) + 1, "autograd.Function 'Reversed'"),
        (lambda x: x.double(), "float64"),
    ],
)
def test_a_trace_refuses_what_pytorch_would_run(function, words):
    with pytest.raises(hr.Error, match=words) as caught:
        hr.trace(function, torch.randn(4, 6))
    assert "test_from_torch.py:" in str(caught.value)
    check(lambda x: function(x.sin()).cos(), torch.randn(4, 6))


def test_cond_is_left_to_pytorch():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x * 2,))

    check(function, torch.randn(3))
    with pytest.raises(hr.Error, match="cannot import 'cond'"):
        hr.trace(function, torch.randn(3))


def test_the_user_is_told_what_pytorch_runs(caplog):
    def function(x):
        return torch.lgamma(x.exp() + 1).softmax(1)

    with caplog.at_level(logging.WARNING, "headrace"):
        (graph,) = check(function, torch.randn(4, 6))
    assert (graph.name, graph.operations, graph.compiled, len(graph.programs)) == ("function", 4, 3, 2)
    assert f"test_from_torch.py:{function.__code__.co_firstlineno + 1}: 'lgamma'" in graph.in_pytorch[0]
    assert graph.in_pytorch[0] in caplog.text and "softmax" in graph.programs[1].text()


def test_integers_keep_their_64_bits():
    def function(x, big):
        return (
            big * 3,
            big[1:],
            big == big.flip(0),
            big.float() * x,
            torch.arange(3) * 2**40,
            (x * 1e12).long() // 10**11,
            big > 5,
        )

    check(function, torch.ones(3), torch.tensor([2**40, 7, 2**41]))


def test_a_position_past_the_end_is_an_error():
    with pytest.raises(IndexError):
        torch.compile(F.embedding, backend="headrace")(torch.tensor([4]), torch.ones(4, 2))


def test_writes_into_arguments_and_views_of_them():
    def function(x, y):
        x[:, 0].mul_(2)
        return x + y, y[0]

    compiled, x, y = torch.compile(function, backend="headrace"), torch.ones(2, 2), torch.ones(2, 2)
    total, row = compiled(x, y)
    assert (x.tolist(), total.tolist(), row.data_ptr()) == ([[2, 1]] * 2, [[3, 2]] * 2, y.data_ptr())
    assert compiled(x, x.view(2, 2))[0].tolist() == [[8, 2]] * 2
    check(lambda x: compiled(own := x * 1, x)[0] * own, torch.randn(2, 2))


def test_strides_shapes_and_attributes_may_change():
    class Scaled(nn.Linear):
        gain = 2.0

        def forward(self, x):
            return super().forward(x) * self.gain / x.shape[0]

    module, base = Scaled(3, 2), torch.randn(8, 8)
    compiled = torch.compile(module, backend="headrace", options={"backend": "numpy"})
    for x in (base[:4, :3], base[1:4, 2:7].T, base[0, :3].expand(6, 3), base[:7, :3].clone()):
        torch.testing.assert_close(compiled(x), module(x))
        module.gain += 1
        module.weight.data.mul_(2)


@pytest.mark.parametrize(
    "module",
    [
        lambda: nn.Sequential(nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Dropout(0.3)),
        lambda: nn.TransformerEncoderLayer(6, 2, 8, batch_first=True),
    ],
)
def test_training_draws_pytorchs_numbers_and_updates_its_statistics(module):
    (graph,) = check(module(), torch.randn(2, 4, 6), backend="xla")
    assert len(graph.programs) == 1


def test_checkpoints_autocast_and_custom_operators():
    layer = hr.to_torch(hr.jit(hr.load("softmax")))

    def function(x):
        with torch.autocast("cpu", torch.bfloat16):
            narrow = x.round() @ x.round().T
        y = torch.utils.checkpoint.checkpoint(lambda x: x.sin() * x, x, use_reentrant=False)
        return layer(y) * 2, narrow

    assert sum(each.compiled for each in check(function, torch.randn(4, 6))) >= 7


def test_a_function_of_jax_as_a_layer():
    import jax

    torch.testing.assert_close(
        *(outcome(each, [torch.ones(2, 3).triu()]) for each in (hr.to_torch(hr.jit(jax.nn.softmax)), nn.Softmax(1)))
    )


def test_narrow_and_wide_integers_compare_exactly():
    def function(image, stamp):
        return image == 255, image > 100, image == -1, stamp < 1_700_000_000_000, stamp > 2**31, stamp <= 2**31 - 1

    check(function, torch.tensor([255, 0, 1], dtype=torch.uint8), torch.tensor([2**60, 2**40, 3]))


def test_a_mask_of_int64_costs_only_its_conversion():
    (graph,) = check(lambda x, mask: (x * mask).exp().sum(0), torch.randn(3), torch.tensor([1, 0, 1]))
    assert (graph.compiled, graph.operations) == (3, 4)


def test_a_returned_view_of_a_written_argument_is_one():
    torch.compile(lambda x: x.mul_(2)[1:], backend="headrace")(x := torch.ones(2)).add_(1)
    assert x.tolist() == [2, 3]


def test_a_teacher_gets_no_gradient_at_all():
    student, teacher = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    torch.compile(lambda a, b: (a * b.detach().exp()).sum(), backend="headrace")(student, teacher).backward()
    assert teacher.grad is None and student.grad is not None


def test_an_argument_that_the_backward_pass_does_not_read_may_change():
    compiled, source = torch.compile(lambda h: 2 * h + 1, backend="headrace"), torch.ones(2, requires_grad=True)
    h = source * 1
    h += compiled(h)
    assert torch.autograd.grad(h.sum(), source)[0].tolist() == [3, 3]


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fast_paths_of_inference(norm_first):
    layer, x = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True, norm_first=norm_first).eval(), torch.randn(2, 4, 8)
    padding, future = torch.arange(4) > torch.tensor([[1], [3]]), torch.ones(4, 4).triu(1).bool()

    def function(x):
        return layer(x), layer(x, future, padding), layer.self_attn(x, x, x, padding)

    with torch.no_grad():
        (graph,) = check(function, x)
    assert graph.compiled > 0.8 * graph.operations > 20


@pytest.mark.parametrize("backend", ["aot_eager", "headrace"])
def test_a_function_of_jax_inside_a_graph(backend):
    import jax

    sine, x = hr.to_torch(hr.jit(jax.numpy.sin)), torch.randn(3)
    compiled = torch.compile(lambda x: sine(x) * 2, backend=backend, fullgraph=True)
    torch.testing.assert_close(outcome(compiled, [x]), outcome(lambda x: x.sin() * 2, [x]))


def test_a_tensor_that_is_filled_in_a_loop():
    def function(x):
        out = torch.zeros_like(x)
        for step in range(len(x)):
            out[step] = x[step] * x[step - 1]
        return F.dropout(out)

    (graph,) = check(function, torch.randn(3, 2))
    assert len(graph.in_pytorch) == 1 and "bernoulli" in graph.in_pytorch[0]
