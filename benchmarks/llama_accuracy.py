"""Checks `llama.hr` on a real model against transformers in float32: `python benchmarks/llama_accuracy.py [MODEL]`.

It needs PyTorch and transformers beside the extra `llama`. The error is the 2-norm of the difference of the last
logits, over the 2-norm of transformers'. The exit status is 1 if a back end picks another token, or is too far off.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Sequence

import headrace as hr
import numpy as np
import torch
import transformers
from headrace.examples.checkpoint import open_checkpoint
from headrace.examples.generate import Llama, encode

BACKENDS = ("xla", "rdu")
TOLERANCE = 0.05


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name, or a folder")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--backend", action="append", choices=BACKENDS, help="by default both")
    arguments = parser.parse_args()

    checkpoint = open_checkpoint(arguments.model)
    prompt = encode(checkpoint, arguments.prompt)
    expected = reference_logits(arguments.model, prompt)
    print(f"{arguments.model}, after the tokens {', '.join(map(str, prompt))}.\n")
    print("| | Next token | Its text | Error | Seconds, with loading and compiling |\n|---|---|---|---|---|")

    def print_row(name: str, token: int, error: str = "", seconds: str = "") -> None:
        print(f"| {name} | {token} | {checkpoint.tokenizer.decode([token])!r} | {error} | {seconds} |", flush=True)

    print_row(f"transformers {transformers.__version__}", int(expected.argmax()))
    passed = True
    for backend in arguments.backend or BACKENDS:
        start = time.perf_counter()
        model = Llama(checkpoint, len(prompt), backend)
        token, logits = [model.feed(each) for each in prompt][-1]
        error = np.linalg.norm(np.asarray(logits) - expected) / np.linalg.norm(expected)
        print_row(f"`{backend}`", token, f"{error:.2%}", f"{time.perf_counter() - start:.0f}")
        passed = passed and token == expected.argmax() and error <= TOLERANCE
    return 0 if passed else 1


def reference_logits(name: str, prompt: Sequence[int]) -> np.ndarray:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([prompt])).logits[0, -1].numpy()


if __name__ == "__main__":
    try:
        sys.exit(main())
    except hr.Error as error:
        sys.exit(str(error))
