"""Trains a small GPT from PyTorch, whose autograd goes through a function from `hr.to_torch`.

python -m headrace.examples.training.with_torch
"""

from collections.abc import Callable, Iterable, Iterator

import headrace as hr
import torch
from headrace.examples.training.common import ATTENTION, HEADS, LEARNING_RATE, Tokens, Weights, command
from torch import Tensor
from torch.nn.functional import cross_entropy, gelu, rms_norm


def plain_attention(q: Tensor, k: Tensor, v: Tensor, slope: Tensor, sink: Tensor) -> Tensor:
    """The formula of `alibi_sink.hr`."""
    _, seq, _, dim = q.shape
    back = torch.arange(seq)[:, None] - torch.arange(seq)
    scores = torch.einsum("bshd,bkhd->bhsk", q, k) / dim**0.5 - slope[:, None, None] * back
    scores = torch.where(back >= 0, scores, -torch.inf)
    share = torch.sigmoid(scores.logsumexp(-1) - sink[:, None])
    return share.mT[..., None] * torch.einsum("bhsk,bkhd->bshd", scores.softmax(-1), v)


def norm(x: Tensor) -> Tensor:
    return rms_norm(x, x.shape[-1:], eps=1e-6)


def gpt_loss(weights: dict[str, Tensor], passages: Tensor, attention: Callable[..., Tensor]) -> Tensor:
    """How surprised the model is by each character, given those before it."""
    read, following = passages[:, :-1], passages[:, 1:]
    x = weights["embed"][read]
    for layer in range(len(weights["qkv"])):
        q, k, v = (norm(x) @ weights["qkv"][layer]).reshape(*read.shape, 3, HEADS, -1).unbind(2)
        heads = attention(q, k, v, weights["slope"][layer], weights["sink"][layer])
        x = x + heads.reshape(x.shape) @ weights["mix"][layer]
        x = x + gelu(norm(x) @ weights["up"][layer]) @ weights["down"][layer]
    logits = norm(x) @ weights["unembed"]
    return cross_entropy(logits.flatten(0, 1), following.flatten())


def train(first: Weights, batches: Iterable[Tokens], plain: bool) -> Iterator[float]:
    attention = plain_attention if plain else hr.to_torch(hr.jit(hr.load(ATTENTION)))
    weights = {name: torch.tensor(each, requires_grad=True) for name, each in first.items()}
    optimizer = torch.optim.Adam(weights.values(), LEARNING_RATE)
    for passages in batches:
        loss = gpt_loss(weights, torch.tensor(passages, dtype=torch.long), attention)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


if __name__ == "__main__":
    torch.set_num_threads(1)  # or its threads spin while they wait, on the cores that the attention needs
    command(train, "PyTorch")()
