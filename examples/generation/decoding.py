"""Chooses tokens on the device, and brings them to the host without holding the device up."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import headrace as hr
import jax
import jax.numpy as jnp
import numpy as np
from headrace.examples.generation.model import Llama

BATCH = 4  # tokens in one fetch

_stack = jax.jit(jnp.stack)


@dataclass(frozen=True)
class Sampling:
    """By default, greedy."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0


def continuation(
    model: Llama, prompt: Sequence[int], count: int, stop_tokens: frozenset[int], sampling: Sampling
) -> Iterator[int]:
    """At most `count` tokens that follow the prompt, up to the first that stops the text."""
    chosen = itertools.islice(_chosen(model, prompt, _chooser(model, sampling)), count)
    tokens = _fetched_late(chosen) if model.is_asynchronous else map(int, chosen)
    return itertools.takewhile(lambda token: token not in stop_tokens, tokens)


def _chooser(model: Llama, sampling: Sampling) -> Callable[[Any, Any], Any]:
    """From what the model returns to the next token."""
    if sampling.temperature == 0 or sampling.top_k == 1:
        return lambda likeliest, logits: likeliest
    path, vocab = Path(__file__).with_name("sample.hr"), model.sizes["vocab"]
    top = min(sampling.top_k or vocab, vocab)
    settings = {"seed": np.int32(sampling.seed), "temperature": np.float32(sampling.temperature)}
    if top == vocab and sampling.top_p == 1:
        sample = model.jit(hr.load(path, "from_all"))
    else:
        sample = model.jit(hr.load(path, "from_top"), sizes={"top": top})
        settings["top_p"] = np.float32(sampling.top_p)
    settings = model.placed(settings)
    return lambda likeliest, logits: sample(logits, model.position, **settings)


def _chosen(model: Llama, prompt: Sequence[int], choose: Callable[[Any, Any], Any]) -> Iterator[Any]:
    """After the prompt, the model is fed its own choices, which stay where they were made."""
    likeliest, logits = model.read(prompt)
    if np.isnan(jax.device_get(logits)).any():
        raise hr.Error("the model's logits for this prompt are NaN", repair="check that its weights are finite")
    while True:
        yield (token := choose(likeliest, logits))
        likeliest, logits = model.feed(token)


def _fetched_late(tokens: Iterator[jax.Array]) -> Iterator[int]:
    """The first at once. After that, a batch is awaited only when the device has the next to work on."""
    for first in itertools.islice(tokens, 1):
        yield int(jax.device_get(first))
    batches = iter(lambda: list(itertools.islice(tokens, BATCH)), [])
    for batch, _ in itertools.pairwise(itertools.chain(map(_stack, batches), [None])):
        yield from jax.device_get(batch).tolist()
