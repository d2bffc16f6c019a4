"""A Llama and its cache. On `xla` every call returns at once, with arrays that the device has yet to fill."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import headrace as hr
import jax
import numpy as np
from headrace.examples.checkpoint import BF16, Checkpoint, read_weights

_SHORTEST, _LONG = 64, 1024
_NO_TOKEN = -1  # its embedding reads as zeros


def padded(length: int) -> int:
    """One of a few sizes, so that texts share programs: the powers of two, and between long ones the midpoints."""
    size = max(_SHORTEST, 1 << (length - 1).bit_length())
    midpoint = size * 3 // 4
    return midpoint if size > _LONG and length <= midpoint else size


class Llama:
    """A model part of the way through a text of at most `length` tokens."""

    def __init__(self, checkpoint: Checkpoint, length: int, backend: str = "xla", chip: str | None = None) -> None:
        checkpoint.require_full_attention(length)
        self.is_asynchronous = backend == "xla"
        self.jit = functools.partial(hr.jit, backend=backend, chip=chip or ("sn40l" if backend == "rdu" else None))

        # The shapes of the arrays set the programs' other sizes, so each is compiled at its first call.
        constants, kv = {"eps": checkpoint.eps}, padded(length)
        self.prefill = self.jit(hr.load(Path(__file__).with_name("prefill.hr")), constants=constants, sizes={"kv": kv})
        # We never look at an old cache again, so it may be updated in place.
        self.step = self.jit(hr.load("llama"), constants=constants, donate=("keys", "values"))
        self.weights = self.placed({**read_weights(checkpoint), "frequency": checkpoint.frequency})

        self.sizes = sizes = checkpoint.sizes
        shape = sizes["layer"], sizes["head"], kv, sizes["dim"]
        self.keys, self.values = np.zeros(shape, BF16), np.zeros(shape, BF16)
        self.position, self._one = self.placed((np.int32(0), np.int32(1)))

    def placed(self, arrays: Any) -> Any:
        """On the device, or every call would copy them there."""
        return jax.device_put(arrays) if self.is_asynchronous else arrays

    def read(self, prompt: Sequence[int]) -> tuple[Any, Any]:
        """Starts a text with all these tokens. Returns the likeliest to follow them, and the logits of all."""
        tokens = np.full(padded(len(prompt)), _NO_TOKEN, np.int32)
        tokens[: len(prompt)] = prompt
        self.position = self.placed(np.int32(len(prompt)))
        likeliest, logits, self.keys, self.values = self.prefill(tokens, **self.weights, length=self.position)
        return likeliest, logits

    def feed(self, token: Any) -> tuple[Any, Any]:
        """Reads one more token, and returns as `read` does."""
        likeliest, logits, self.keys, self.values = self.step(
            token, **self.weights, keys=self.keys, values=self.values, position=self.position
        )
        self.position = self.position + self._one
        return likeliest, logits
