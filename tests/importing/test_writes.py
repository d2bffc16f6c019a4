"""Generated functions that mix writes in place, views, fresh tensors, `detach` and `no_grad`, against eager PyTorch."""

import random

import headrace as hr
import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.thorough

MAKERS = [
    "{0} * {1}",
    "{0}.sin()",
    "{0}.clone()",
    "torch.zeros(3, 3)",
    "torch.ones_like({0})",
    "torch.tensor([[1.0] * 3] * 3)",
]
MAKERS += ["{0}.T", "{0}.detach()", "{0}.data", "{0}[:]", "{0}.cumsum(0) + {1}", "double({0})"]
WRITES = [
    "{0}.add_({1} * 1)",
    "{0}[0] = {1}[1] * 2",
    "{0}[:, 1:].mul_(0.5)",
    "{0}.clamp_(-0.5, 0.5)",
    "{0}[ids] = {1}[:2] * 1",
]
WRITES += ["{0}.copy_({1} * 3)", "{0}.diagonal().zero_()", "{0}.index_add_(0, ids, {1}[:2] * 1)", "{0}.detach().neg_()"]


@torch.library.custom_op("headrace_tests::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


double.register_fake(torch.empty_like)
double.register_autograd(lambda _, cotangent: 3 * cotangent)


def generated(seed):
    chance, names, lines = random.Random(seed), ["weight", "x", "state"], []
    for step in range(chance.randint(3, 7)):
        operands = chance.choice([*names, names[-1]]), chance.choice(names)
        if is_write := chance.random() < 0.5:
            line = chance.choice(WRITES).format(*operands)
        else:
            line = f"t{step} = {chance.choice(MAKERS).format(*operands)}"
            names.append(f"t{step}")
        is_unwatched = chance.random() < 0.2 or (is_write and operands[0] == "weight")
        lines.append(f"    with torch.no_grad(): {line}\n" if is_unwatched else f"    {line}\n")
    return f"def f(weight, x, state):\n{''.join(lines)}    return {names[-1]} * weight, {' + '.join(names)}\n"


def outcome(function):
    """Of a second call too, which must not see the first."""
    found = []
    for _ in range(2):
        torch.manual_seed(0)
        weight, source, state = (
            torch.randn(3, 3, requires_grad=True),
            torch.randn(3, 3, requires_grad=True),
            torch.randn(3, 3),
        )
        results = function(weight, x := source * 1, state)
        loss = sum((each * torch.randn(3, 3)).sum() for each in (*results, x, state))
        found += [results, weight, x, state, torch.autograd.grad(loss, (weight, source))]
    return found


def test_they_agree_with_eager_pytorch():
    tried = compiled = 0
    for source in map(generated, range(200)):
        exec(source, scope := {"torch": torch, "double": double, "ids": torch.tensor([2, 0])})
        try:
            wanted = outcome(scope["f"])
        except RuntimeError:  # autograd refuses it
            continue
        torch.compiler.reset()
        ours = outcome(torch.compile(scope["f"], backend="headrace", options={"backend": "numpy"}))
        torch.testing.assert_close(ours, wanted, msg=lambda text, source=source: f"{source}{text}")
        tried, compiled = tried + 1, compiled + bool(hr.torch_graphs()[-1].programs)
    assert tried > 100 and compiled > 0.85 * tried
