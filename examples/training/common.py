"""What the two trainers share: the text, the batches, the first weights, the options, the progress bar and the plot."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated

import headrace as hr
import numpy as np
import typer
from headrace.driver.output.files import require_writable
from matplotlib.figure import Figure
from numpy.typing import NDArray
from rich.progress import MofNCompleteColumn, Progress

ATTENTION = Path(__file__).with_name("alibi_sink.hr")
HEADS = 4
LEARNING_RATE = 2e-3

Tokens = NDArray[np.int32]
Weights = dict[str, NDArray[np.float32]]
# From the first weights, the batches, and whether to do without Headrace, to the loss of each step.
Trainer = Callable[[Weights, Iterable[Tokens], bool], Iterator[float]]


def read_text(path: Path | None) -> str:
    """A file's text, or else the pages of Python's `help`."""
    if path is None:
        return "\n".join(topics.values())
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as problem:
        raise hr.Error(f"cannot read '{path}': {problem.strerror}") from None
    except UnicodeDecodeError:
        raise hr.Error(f"'{path}' is not UTF-8 text", repair="save it as UTF-8") from None


def encode(text: str, context: int) -> Tokens:
    """Each character becomes its place in the text's own alphabet."""
    if not text:
        raise hr.Error("the text is empty", repair="give --text a file with some text in it")
    if len(text) <= context:
        raise hr.Error(
            f"the text is too short: a context of {context} needs {context + 1} characters, and it has {len(text)}",
            repair="give a longer --text, or a smaller --context",
        )
    places = {character: place for place, character in enumerate(sorted(set(text)))}
    return np.array([places[character] for character in text], np.int32)


def batches(tokens: Tokens, steps: int, batch: int, context: int, rng: np.random.Generator) -> Iterator[Tokens]:
    """Random passages. Each is one longer than the context, since every character read is used to guess the next."""
    passages = np.lib.stride_tricks.sliding_window_view(tokens, context + 1)
    for _ in range(steps):
        yield passages[rng.integers(len(passages), size=batch)]


def first_weights(vocab: int, layers: int, dim: int, rng: np.random.Generator) -> Weights:
    """All but the embedding and its inverse have one entry for each layer."""
    width = HEADS * dim
    shapes = {
        "embed": (vocab, width),
        "qkv": (layers, width, 3 * width),
        "mix": (layers, width, width),
        "up": (layers, width, 4 * width),
        "down": (layers, 4 * width, width),
        "unembed": (width, vocab),
    }
    weights = {name: rng.normal(0, 0.02, shape) for name, shape in shapes.items()}
    weights["slope"] = np.tile(np.geomspace(1, 1 / 64, HEADS), (layers, 1))  # from near-sighted to far-sighted
    weights["sink"] = np.zeros((layers, HEADS))
    return {name: each.astype(np.float32) for name, each in weights.items()}


def follow(losses: Iterable[float], steps: int) -> list[float]:
    """Collects the losses under a progress bar."""
    seen = []
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn()) as progress:
        bar = progress.add_task("compiling", total=steps)
        for loss in losses:
            seen.append(loss)
            progress.update(bar, advance=1, description=f"loss {loss:.3f}")
    return seen


def save_plot(losses: list[float], title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, len(losses) + 1), losses, marker=".", markersize=3)
    axes.set(title=title, xlabel="step", ylabel="loss, in nats per character")
    axes.grid(alpha=0.3)
    try:
        figure.savefig(path)
    except OSError as problem:
        raise hr.Error(f"cannot write '{path}': {problem.strerror}") from None


def command(train: Trainer, framework: str) -> typer.Typer:
    """The command line of a trainer."""
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

    @app.command(help=f"Trains a small GPT with {framework} to guess the next character of a text.")
    def main(
        text: Annotated[Path | None, typer.Option(help="A UTF-8 file.", show_default="Python's help")] = None,
        plain: Annotated[bool, typer.Option("--plain", help=f"Use attention in plain {framework}.")] = False,
        plot: Annotated[Path, typer.Option(help="The PNG file for the plot of the loss.")] = Path("loss.png"),
        steps: Annotated[int, typer.Option(min=1, help="Updates of the weights.")] = 200,
        batch: Annotated[int, typer.Option(min=1, help="Passages in each step.")] = 16,
        context: Annotated[int, typer.Option(min=1, help="Characters in each passage.")] = 128,
        layers: Annotated[int, typer.Option(min=1, help="Blocks of attention and feed-forward.")] = 2,
        dim: Annotated[int, typer.Option(min=1, help=f"The width of each of the {HEADS} heads.")] = 16,
        seed: Annotated[int, typer.Option(min=0, help="Sets the first weights and the batches.")] = 0,
    ) -> None:
        try:
            require_writable(str(plot), ".png")
            tokens = encode(read_text(text), context)
            rng, start = np.random.default_rng(seed), time.perf_counter()
            weights = first_weights(int(tokens.max()) + 1, layers, dim, rng)
            losses = follow(train(weights, batches(tokens, steps, batch, context, rng), plain), steps)
            print(f"The loss went from {losses[0]:.4f} to {losses[-1]:.4f} in {time.perf_counter() - start:.1f} s.")
            save_plot(losses, f"Plain {framework}" if plain else f"{framework} with Headrace's attention", plot)
            print(f"Its plot is in {plot}")
        except hr.Error as error:
            print(error, file=sys.stderr)
            raise typer.Exit(1) from None

    return app
