"""What 4-bit weights cost a real model: `python benchmarks/llama_perplexity.py [MODEL]`.

`llama.hr` and `llama_4bit.hr` read the same passages, one token at a time and from an empty cache. The text is that of
Python's `help`, by the Python Software Foundation. It needs the extra `llama`.
"""

from __future__ import annotations

import argparse
import platform
import sys
import time
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import Any

import headrace as hr
import jax
import jax.numpy as jnp
import numpy as np
from headrace.examples.checkpoint import BF16, Checkpoint, open_checkpoint, read_weights

MATRICES = ("wq", "wk", "wv", "wo", "gate", "up", "down", "classifier")
AS_MXFP4 = {"sizes": {"inner": 32}, "types": {f"{name}_scale": "f8e8m0" for name in MATRICES}}

Weights = dict[str, Any]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name, or a folder")
    parser.add_argument("--passages", type=int, default=32, help="how many, spread evenly over the text")
    parser.add_argument("--context", type=int, default=128, help="the tokens to predict in each")
    arguments = parser.parse_args()

    checkpoint, count, context = open_checkpoint(arguments.model), arguments.passages, arguments.context
    checkpoint.require_full_attention(context)
    tokens = np.array(checkpoint.tokenizer.encode("\n".join(topics.values())).ids, np.int32)
    if count < 1 or not 0 < count * context < len(tokens):
        parser.error(f"the passages must hold from 1 to {len(tokens) - 1:,} tokens in all")
    starts = np.linspace(0, len(tokens) - context - 1, count, dtype=int)
    passages = tokens[np.add.outer(starts, np.arange(context + 1))]

    print(f"{arguments.model}, {count} passages of {context} tokens, Python {platform.python_version()}.\n")
    print("| Matrices | Perplexity | Seconds |\n|---|---|---|")
    original = read_weights(checkpoint)
    for name, program, options in (
        ("bf16", "llama", {}),
        ("nvfp4", "llama_4bit", {}),
        ("mxfp4", "llama_4bit", AS_MXFP4),
    ):
        start = time.perf_counter()
        weights = original if name == "bf16" else quantised(original, name)
        step = hr.jit(hr.load(program), constants={"eps": checkpoint.eps}, **options)
        perplexity = np.exp(np.mean([*losses(step, checkpoint, weights, passages)]))
        print(f"| {name} | {perplexity:.2f} | {time.perf_counter() - start:.0f} |", flush=True)


def quantised(weights: Weights, entry: str) -> Weights:
    """The parameters of llama_4bit.hr, from those of llama.hr. Blocks run along each matrix's last axis."""
    quantise = hr.jit(hr.load("quantise", entry=entry))

    def one(matrix: Any) -> tuple[Any, ...]:
        *rows, columns = matrix.shape
        values, scale, *unit = map(np.asarray, quantise(matrix.reshape(-1, columns)))
        return values.reshape(*rows, -1), scale.reshape(*rows, -1), unit[0] if unit else np.float32(1)

    narrow = dict(weights)
    for name in MATRICES:
        matrices = weights[name]
        parts = one(matrices) if name == "classifier" else map(np.stack, zip(*map(one, matrices), strict=True))
        narrow |= zip((name, f"{name}_scale", f"{name}_unit"), parts, strict=True)
    return narrow


def losses(step: Callable[..., Any], checkpoint: Checkpoint, weights: Weights, passages: Any) -> Iterator[Any]:
    """For each position, minus the logarithm of the probability that the model gave to each passage's next token."""

    def read(shared: Weights, token: Any, following: Any, keys: Any, values: Any) -> tuple[Any, Any, Any]:
        _, logits, keys, values = step(token, **shared, keys=keys, values=values)
        return -jax.nn.log_softmax(logits)[following], keys, values

    read_all = jax.jit(jax.vmap(read, in_axes=(None, 0, 0, 0, 0)), donate_argnums=(3, 4))
    placed, sizes = jax.device_put({**weights, "frequency": checkpoint.frequency}), checkpoint.sizes
    count, context = passages[:, 1:].shape
    keys, values = (jnp.zeros((count, sizes["layer"], sizes["head"], context, sizes["dim"]), BF16) for _ in range(2))
    for at in range(context):
        shared = placed | {"position": np.int32(at)}
        loss, keys, values = read_all(shared, passages[:, at], passages[:, at + 1], keys, values)
        yield np.asarray(loss, np.float64)


if __name__ == "__main__":
    try:
        main()
    except hr.Error as error:
        sys.exit(str(error))
