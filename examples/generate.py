"""Continues a prompt with a Llama model.

    python -m headrace.examples.generate HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is"

`generation/prefill.hr` reads the prompt and fills the cache of keys and values, `llama.hr` reads each token after that,
and `generation/sample.hr` draws the next. All that is left for Python is to call them, and to spell the tokens.
"""

from __future__ import annotations

from headrace.driver.interrupts import exit_on_interrupt

if __name__ == "__main__":
    exit_on_interrupt()  # before the other imports, which take a while

import argparse
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import headrace as hr
import numpy as np
from headrace.driver.cli.streams import guarded_streams
from headrace.examples.checkpoint import Checkpoint, open_checkpoint
from headrace.examples.generation.decoding import Sampling, continuation
from headrace.examples.generation.model import Llama

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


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


def generate(name: str, text: str, count: int, backend: str, chip: str | None, sampling: Sampling) -> None:
    checkpoint = open_checkpoint(name)
    prompt = encode(checkpoint, text)
    room = checkpoint.context - len(prompt) + 1  # the last token is never fed back, so it needs no position
    if count > room:
        print(f"note: the model's context leaves room for only {room} of the {count} tokens", file=sys.stderr)
        count = room
    model = Llama(checkpoint, len(prompt) + count - 1, backend, chip)
    tokens = continuation(model, prompt, count, checkpoint.stop_tokens, sampling)
    try:
        for piece in spell(checkpoint.tokenizer, prompt, tokens):
            print(piece, end="", flush=True)
    finally:
        print(flush=True)


def _parse(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Continues a prompt with a Llama model, by default greedily.")
    parser.add_argument("model", help="a name on Hugging Face, or a folder")
    parser.add_argument("prompt", help="the text to continue")
    parser.add_argument("--tokens", type=int, default=32, metavar="N", help="the most to generate; by default 32")
    parser.add_argument("--backend", choices=["xla", "rdu"], default="xla", help="by default xla")
    parser.add_argument("--chip", help="on rdu, a preset or a TOML file; by default sn40l")
    parser.add_argument(
        "--temperature", type=float, metavar="T", help="divides the logits; by default 0, or 1 with --top-k or --top-p"
    )
    parser.add_argument("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens; by default all")
    parser.add_argument("--top-p", type=float, metavar="P", help="and from the fewest of those with P of their mass")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="of the draws; by default 0")
    # These were short for --tokens before other flags began with them.
    parser.add_argument("--t", "--to", type=int, dest="tokens", default=argparse.SUPPRESS, help=argparse.SUPPRESS)
    arguments = parser.parse_args(words)
    if arguments.tokens < 1:
        parser.error("--tokens must be at least 1")
    if arguments.chip and arguments.backend != "rdu":
        parser.error("--chip needs --backend rdu")
    if arguments.temperature is not None and not 0 <= arguments.temperature <= float(np.finfo(np.float32).max):
        parser.error("--temperature must be finite, and at least 0")
    if arguments.top_k is not None and arguments.top_k < 1:
        parser.error("--top-k must be at least 1")
    if arguments.top_p is not None and not 0 < arguments.top_p <= 1:
        parser.error("--top-p must be above 0, and at most 1")
    if not 0 <= arguments.seed < 2**31:
        parser.error(f"--seed must be from 0 to {2**31 - 1}")
    if arguments.temperature is None:
        arguments.temperature = 1.0 if arguments.top_k or arguments.top_p else 0.0
    return arguments


def main(words: Sequence[str] | None = None) -> int:
    arguments = _parse(words)
    sampling = Sampling(arguments.temperature, arguments.top_k, arguments.top_p or 1.0, arguments.seed)
    try:
        generate(arguments.model, arguments.prompt, arguments.tokens, arguments.backend, arguments.chip, sampling)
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
