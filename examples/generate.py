"""Continues a prompt with a Llama model, one call of `llama.hr` for each token.

    python -m headrace.examples.generate HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is"

The program is the whole model: it takes a token, the weights and the cache of keys and values, and returns the
likeliest next token and the cache with one more position filled. All that is left for Python is to call it again.
"""

from __future__ import annotations

from headrace.driver.interrupts import exit_on_interrupt

if __name__ == "__main__":
    exit_on_interrupt()  # before the other imports, which take a while

import argparse
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import headrace as hr
import jax
import numpy as np
from headrace.driver.cli.streams import guarded_streams
from headrace.examples.checkpoint import BF16, Checkpoint, open_checkpoint, read_weights

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class Llama:
    """A model part of the way through a text of at most `length` tokens."""

    def __init__(self, checkpoint: Checkpoint, length: int, backend: str = "xla", chip: str | None = None) -> None:
        checkpoint.require_full_attention(length)
        # The shapes of the arrays set the program's sizes, so it is compiled at the first call, and only then.
        self.step = hr.jit(
            hr.load("llama"),
            backend=backend,
            chip=chip or ("sn40l" if backend == "rdu" else None),
            constants={"eps": checkpoint.eps},
            donate=("keys", "values"),  # we never look at an old cache again, so it may be updated in place
        )
        self.weights = {**read_weights(checkpoint), "frequency": checkpoint.frequency}
        if backend == "xla":
            self.weights = jax.device_put(self.weights)  # or every call would copy them there

        sizes = checkpoint.sizes
        shape = sizes["layer"], sizes["head"], length, sizes["dim"]
        self.keys, self.values = np.zeros(shape, BF16), np.zeros(shape, BF16)
        self.position = 0

    def feed(self, token: int) -> tuple[int, Any]:
        """Reads one more token. Returns the likeliest to follow it, and the logits of all."""
        likeliest, logits, self.keys, self.values = self.step(
            token, **self.weights, keys=self.keys, values=self.values, position=self.position
        )
        self.position += 1
        return int(likeliest), logits


def continuation(model: Llama, prompt: Sequence[int], stop_tokens: frozenset[int]) -> Iterator[int]:
    """Greedy decoding: after the prompt, the model is fed its own guesses."""
    for token in prompt:
        guess, logits = model.feed(token)
    if np.isnan(logits).any():
        raise hr.Error("the model's logits for this prompt are NaN", repair="check that its weights are finite")
    while guess not in stop_tokens:
        yield guess
        guess, _ = model.feed(guess)


def spell(tokenizer: Any, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
    """The text of the prompt, then what each token adds to it.

    A token cannot be decoded alone: its leading space may depend on what came before, and it may hold only some of a
    character's bytes, which decode as U+FFFD until the rest arrive. A character that is never finished is left out.
    """
    so_far, pending = list(prompt), list[int]()
    text = shown = tokenizer.decode(so_far)
    yield shown
    for token in tokens:
        pending.append(token)
        text = tokenizer.decode(so_far + pending)
        if not text.endswith(_UNFINISHED):
            # With byte fallback, one invalid byte spoils its whole run, even the characters that were already shown.
            yield text[len(shown) :] if text.startswith(shown) else tokenizer.decode(pending)
            so_far, pending, shown = so_far + pending, [], text
    if whole := text[len(shown) :].rstrip(_UNFINISHED):
        yield whole


def encode(checkpoint: Checkpoint, text: str) -> list[int]:
    """The tokenizer itself puts a beginning-of-text token first, if the model was trained with one."""
    valid = text.encode(errors="replace").decode()  # a command line can hold bytes that are not UTF-8
    prompt: list[int] = checkpoint.tokenizer.encode(valid).ids
    if not text or not prompt:
        raise hr.Error("the prompt is empty", repair="give some text to continue")
    if len(prompt) > checkpoint.context:
        raise hr.Error(f"the prompt has {len(prompt)} tokens, but the model's context holds {checkpoint.context}")
    if max(prompt) >= checkpoint.sizes["vocab"]:
        raise hr.Error(f"the tokenizer gave the token {max(prompt)}, which the model's vocabulary lacks")
    return prompt


def generate(name: str, text: str, count: int, backend: str, chip: str | None) -> None:
    checkpoint = open_checkpoint(name)
    prompt = encode(checkpoint, text)
    room = checkpoint.context - len(prompt) + 1  # the last token is never fed back, so it needs no position
    if count > room:
        print(f"note: the model's context leaves room for only {room} of the {count} tokens", file=sys.stderr)
        count = room
    model = Llama(checkpoint, len(prompt) + count - 1, backend, chip)
    tokens = itertools.islice(continuation(model, prompt, checkpoint.stop_tokens), count)
    try:
        for piece in spell(checkpoint.tokenizer, prompt, tokens):
            print(piece, end="", flush=True)
    finally:
        print(flush=True)


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Continues a prompt with a Llama model, greedily.")
    parser.add_argument("model", help="a name on Hugging Face, or a folder")
    parser.add_argument("prompt", help="the text to continue")
    parser.add_argument("--tokens", type=int, default=32, metavar="N", help="the most to generate; by default 32")
    parser.add_argument("--backend", choices=["xla", "rdu"], default="xla", help="by default xla")
    parser.add_argument("--chip", help="on rdu, a preset or a TOML file; by default sn40l")
    arguments = parser.parse_args(words)
    if arguments.tokens < 1:
        parser.error("--tokens must be at least 1")
    if arguments.chip and arguments.backend != "rdu":
        parser.error("--chip needs --backend rdu")
    try:
        generate(arguments.model, arguments.prompt, arguments.tokens, arguments.backend, arguments.chip)
    except hr.Error as error:
        print(error, file=sys.stderr)
        return 1
    except MemoryError:
        print("error: the model and its cache do not fit in memory; fewer --tokens need less", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    with guarded_streams(errors="replace"):  # a model writes in any alphabet, whatever the terminal's
        sys.exit(main())
