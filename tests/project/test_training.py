"""The trainers in `examples/training` learn just as they do with plain attention."""

import importlib
from functools import partial

import headrace as hr
import jax
import numpy as np
import pytest
from headrace.examples.training import common, with_jax
from typer.testing import CliRunner

TINY = ["--steps=4", "--batch=2", "--context=8", "--layers=1", "--dim=4"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["jax", pytest.param("torch", marks=pytest.mark.thorough)])  # PyTorch takes seconds to load
def train(request):
    if request.param == "jax":
        return with_jax.train
    torch = pytest.importorskip("torch")
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # as its command does
    return importlib.import_module("headrace.examples.training.with_torch").train


@pytest.fixture
def hasty_xla():
    """A few tiny steps take far longer to optimise than to run."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


def run(train, *words):
    """The command's result, and the losses on the way."""
    losses = []

    def watched(*arguments):
        for loss in train(*arguments):
            losses.append(loss)
            yield loss

    return CliRunner().invoke(common.command(watched, "a framework"), words, catch_exceptions=False), losses


def test_a_few_steps_match_plain_attention(train, hasty_xla, tmp_path):
    result, ours = run(train, *TINY)
    assert result.exit_code == 0 and f"from {ours[0]:.4f} to {ours[3]:.4f}" in result.output
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
    np.testing.assert_allclose(ours, run(train, *TINY, "--plain")[1], rtol=1e-5, equal_nan=False)


@pytest.mark.thorough
def test_200_steps_stay_within_a_hundredth_of_plain_attention(train):
    (_, ours), (_, plain) = run(train), run(train, "--plain")
    assert len(ours) == 200 and ours[-1] < 0.55 * ours[0]
    np.testing.assert_allclose(ours, plain, rtol=0.01, equal_nan=False)


@pytest.mark.thorough
def test_every_argument_gets_its_gradient():
    """The losses cannot show this alone: Adam takes the same step from a gradient that is twice too large."""
    rng = np.random.default_rng(0)
    *tensors, cotangent = rng.standard_normal((4, 2, 37, common.HEADS, 8), np.float32)
    arguments = *tensors, *rng.random((2, common.HEADS), np.float32)
    ours, plain = (
        jax.vjp(attention, *arguments)[1](cotangent)
        for attention in (hr.jit(hr.load(common.ATTENTION)), with_jax.plain_attention)
    )
    for gradient, expected in zip(ours, plain, strict=True):
        assert np.linalg.norm(gradient - expected) < 2e-4 * np.linalg.norm(expected)


def test_the_shortest_text_in_any_alphabet(tmp_path):
    (tmp_path / "mine.txt").write_text("水車は回る水車は🙂", encoding="utf-8-sig")
    tokens = common.encode(common.read_text(tmp_path / "mine.txt"), context=8)
    (passages,) = common.batches(tokens, steps=1, batch=2, context=8, rng=np.random.default_rng(0))
    assert passages.tolist() == [[3, 4, 0, 2, 1, 3, 4, 0, 5]] * 2


@pytest.mark.parametrize(
    ("contents", "words", "message"),
    [
        (b"", ["--text=absent.txt"], "cannot read 'absent.txt': No such file"),
        (b"", ["--text=."], "cannot read '.'"),
        (b"", ["--text=mine.txt"], "the text is empty"),
        (b"12345678", ["--text=mine.txt"], "a context of 8 needs 9 characters, and it has 8"),
        (b"caf\xe9 au lait", ["--text=mine.txt"], "'mine.txt' is not UTF-8"),
        (b"", ["--plot=absent/loss.png"], "cannot write 'absent/loss.png'"),
        (b"", ["--plot=mine.txt"], "end the name with .png"),
    ],
)
def test_a_mistake_is_reported_before_any_training(contents, words, message, tmp_path):
    (tmp_path / "mine.txt").write_bytes(contents)
    result, losses = run(with_jax.train, *TINY, *words)
    assert result.exit_code == 1 and message in result.output and not losses
