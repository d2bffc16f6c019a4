"""The example that generates text, on a tiny random model."""

import json
import sys

import headrace as hr
import jax
import ml_dtypes
import numpy as np
import pytest
from headrace.examples import generate
from headrace.examples.checkpoint import open_checkpoint
from headrace.examples.generation.decoding import BATCH, Sampling, continuation
from headrace.examples.generation.model import padded
from safetensors.numpy import save_file

pytestmark = pytest.mark.sampled

pytest.importorskip("tokenizers")

LAYERS, MODEL, HIDDEN, VOCAB, QUERIES, HEADS, DIM = 2, 24, 40, 32, 6, 2, 8
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": LAYERS,
    "hidden_size": MODEL,
    "intermediate_size": HIDDEN,
    "vocab_size": VOCAB,
    "num_attention_heads": QUERIES,
    "num_key_value_heads": HEADS,
    "head_dim": DIM,
    "max_position_embeddings": 8,
    "rms_norm_eps": 0.25,  # large, and the next small, so that the defaults would be far off
    "rope_theta": 20.0,
}
FACTORS = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 = FACTORS | {"original_max_position_embeddings": 32}
MISTRAL = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
WORDS = ["<s>", *(f"w{number}" for number in range(1, VOCAB))]
TEXT, PROMPT = "w5 w9 w17", [0, 5, 9, 17]

TEMPLATE = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
TOKENIZER = {
    "version": "1.0",
    "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
    "added_tokens": [
        {"id": 0, "content": "<s>", "special": True}
        | dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    ],
    "pre_tokenizer": {"type": "WhitespaceSplit"},
    "post_processor": {
        "type": "TemplateProcessing",
        "single": TEMPLATE,
        "pair": [*TEMPLATE, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
    },
    "model": {"type": "WordLevel", "vocab": {word: number for number, word in enumerate(WORDS)}, "unk_token": "w1"},
}


def draw_weights():
    generator = np.random.default_rng(0)
    layer = {
        "input_layernorm": (MODEL,),
        "self_attn.q_proj": (QUERIES * DIM, MODEL),
        "self_attn.k_proj": (HEADS * DIM, MODEL),
        "self_attn.v_proj": (HEADS * DIM, MODEL),
        "self_attn.o_proj": (MODEL, QUERIES * DIM),
        "post_attention_layernorm": (MODEL,),
        "mlp.gate_proj": (HIDDEN, MODEL),
        "mlp.up_proj": (HIDDEN, MODEL),
        "mlp.down_proj": (MODEL, HIDDEN),
    }
    shapes = {"model.embed_tokens": (VOCAB, MODEL), "model.norm": (MODEL,), "lm_head": (VOCAB, MODEL)}
    shapes |= {f"model.layers.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}
    drawn = {name: (len(shape) == 1) + generator.standard_normal(shape) / 4 for name, shape in shapes.items()}
    return {f"{name}.weight": each.astype(ml_dtypes.bfloat16).astype(np.float32) for name, each in drawn.items()}


WEIGHTS = draw_weights()
FREQUENCY = CONFIG["rope_theta"] ** (-np.arange(0, DIM, 2) / DIM)


def plain_llama(tokens, weights=WEIGHTS):
    """The logits after the last token. It reads all tokens at once, and has no cache."""
    angles = np.tile(np.outer(np.arange(len(tokens)), FREQUENCY), 2)

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + CONFIG["rms_norm_eps"]) * weights[f"{name}.weight"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def by_query_head(x):
        heads = x.reshape(len(tokens), -1, DIM).swapaxes(0, 1)
        return heads.repeat(QUERIES // len(heads), axis=0)

    def rotate(x):
        return x * np.cos(angles) + np.concatenate([-x[..., DIM // 2 :], x[..., : DIM // 2]], -1) * np.sin(angles)

    x = weights["model.embed_tokens.weight"][tokens].astype(np.float64)
    for layer in (f"model.layers.{i}" for i in range(LAYERS)):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (by_query_head(linear(h, f"{layer}.self_attn.{name}_proj")) for name in "qkv")
        e = np.tril(np.exp(rotate(q) @ rotate(k).swapaxes(1, 2) / np.sqrt(DIM)))
        x += linear(np.concatenate(e / e.sum(-1, keepdims=True) @ v, axis=-1), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = linear(h, f"{layer}.mlp.gate_proj"), linear(h, f"{layer}.mlp.up_proj")
        x += linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    return linear(norm(x[-1], "model.norm"), "lm_head")


def plain_tokens(count):
    tokens = list(PROMPT)
    for _ in range(count):
        tokens.append(int(plain_llama(tokens).argmax()))
    return tokens


def plain_draw(logits, position, seed, temperature, top_k, top_p):
    uniform = hr.parse("axis n = 64\ndef f(seed: i32) -> f32[n]:\n    return uniform(seed, over=n)")
    best = np.argsort(-logits, kind="stable")[:top_k]
    mass = np.cumsum(np.exp(logits[best] / temperature))
    nucleus = np.searchsorted(mass, top_p * mass[-1])
    return int(best[np.searchsorted(mass, hr.jit(uniform, "numpy")(seed)[position] * mass[nucleus], "right")])


def line_of(tokens):
    return " ".join(WORDS[token] for token in tokens if token) + "\n"


def save(folder, weights=WEIGHTS, dtype=None, shards=1, **config):
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    files = [f"part{number}.safetensors" for number in range(shards)] if shards > 1 else ["model.safetensors"]
    homes = {name: files[number % shards] for number, name in enumerate(weights)}
    for file in files:
        save_file({k: v.astype(dtype or v.dtype) for k, v in weights.items() if homes[k] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return str(folder)


def without(name):
    return {key: value for key, value in WEIGHTS.items() if key != name}


def assert_close(logits, expected):
    assert np.linalg.norm(logits - expected) < 0.03 * np.linalg.norm(expected)


def assert_reads_as(folder, expected):
    model = generate.Llama(open_checkpoint(folder), len(PROMPT), "numpy")
    assert_close([model.feed(token) for token in PROMPT][-1][1], expected)
    assert_close(model.read(PROMPT)[1], expected)


@pytest.fixture
def refusal(capsys):
    def run(*words):
        assert generate.main(words) == 1
        printed = capsys.readouterr()
        assert not printed.out
        return printed.err

    return run


@pytest.fixture
def logits(monkeypatch):
    """What each call of the model gave."""
    seen = []

    def recorded(method):
        def call(model, tokens):
            likeliest, latest = method(model, tokens)
            seen.append(np.asarray(latest))
            return likeliest, latest

        return call

    for name in ("read", "feed"):
        monkeypatch.setattr(generate.Llama, name, recorded(getattr(generate.Llama, name)))
    return seen


@pytest.mark.parametrize(
    "flags", ["", "--backend rdu", pytest.param("--backend rdu --chip plasticine", marks=pytest.mark.thorough)]
)
def test_it_prints_what_a_plain_llama_would(flags, logits, tmp_path, capsys):
    assert generate.main([save(tmp_path), TEXT, "--tokens", "3", *flags.split()]) == 0
    tokens = plain_tokens(3)
    assert capsys.readouterr().out == line_of(tokens)
    assert len(logits) == 3
    for length, each in enumerate(logits, start=len(PROMPT)):
        assert_close(each, plain_llama(tokens[:length]))


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["xla", pytest.param("rdu", marks=pytest.mark.thorough)])
def test_it_prints_what_the_formula_draws(backend, logits, tmp_path, capsys):
    flags = f"--tokens 5 --temperature 3 --top-k 12 --top-p 0.8 --seed 7 --backend {backend}"
    assert generate.main([save(tmp_path), TEXT, *flags.split()]) == 0
    drawn = [plain_draw(each, len(PROMPT) + i, 7, 3, 12, 0.8) for i, each in enumerate(logits)]
    assert capsys.readouterr().out == line_of(PROMPT + drawn) != line_of(plain_tokens(5))
    assert_close(logits[-1], plain_llama(PROMPT + drawn[:-1]))


@pytest.mark.parametrize(
    ("flags", "count", "sampling"),
    [
        ("", 32, Sampling(0, None, 1, 0)),
        ("--to 5 --temperature 0.5 --seed 3", 5, Sampling(0.5, None, 1, 3)),
        ("--top-k 4", 32, Sampling(1, 4, 1, 0)),
        ("--top-p 0.5", 32, Sampling(1, None, 0.5, 0)),
        ("--top-p 0.5 --temperature 0", 32, Sampling(0, None, 0.5, 0)),
    ],
)
def test_the_flags(flags, count, sampling, monkeypatch):
    calls = []
    monkeypatch.setattr(generate, "generate", lambda *arguments: calls.append(arguments))
    assert generate.main(["model", TEXT, *flags.split()]) == 0
    assert calls == [("model", TEXT, count, "xla", None, sampling)]


@pytest.mark.parametrize(
    "flag", ["--temperature=-1", "--temperature=nan", "--top-k=0", "--top-p=0", "--top-p=1.1", "--seed=2147483648"]
)
def test_a_flag_out_of_range(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        generate.main(["model", TEXT, flag])
    assert f"{flag.partition('=')[0]} must be" in capsys.readouterr().err


@pytest.mark.parametrize("sampling", [Sampling(0, 5, 0.5), Sampling(9, 1), Sampling(9, 99, 1e-6), Sampling(1e-30)])
def test_sampling_that_leaves_one_token_is_greedy(sampling, tmp_path):
    model = generate.Llama(open_checkpoint(save(tmp_path)), 6, "numpy")
    assert [*PROMPT, *continuation(model, PROMPT, 3, frozenset(), sampling)] == plain_tokens(3)


def test_lengths_are_padded_to_a_few_sizes():
    sizes = {length: padded(length) for length in range(1, 4097)}
    assert set(sizes.values()) == {64, 128, 256, 512, 1024, 1536, 2048, 3072, 4096}
    assert all(length <= size == sizes[size] for length, size in sizes.items())


@pytest.mark.thorough
def test_the_device_runs_ahead_of_the_host(tmp_path, monkeypatch):
    model, events = generate.Llama(open_checkpoint(save(tmp_path)), 64), []

    def feed(token, feed=model.feed):
        assert isinstance(token, jax.Array) and isinstance(model.position, jax.Array)
        events.append("feed")
        return feed(token)

    def fetch(array, fetch=jax.device_get):
        events.append("fetch")
        return fetch(array)

    tokens = continuation(model, PROMPT, 1 + 4 * BATCH, frozenset(), Sampling(1.0))
    next(tokens)
    monkeypatch.setattr(model, "feed", feed)
    monkeypatch.setattr(jax, "device_get", fetch)
    with jax.transfer_guard("disallow"):
        next(tokens)
        assert events == ["feed"] * 2 * BATCH + ["fetch"]
        assert len(list(tokens)) == 4 * BATCH - 1
    assert (events.count("feed"), events.count("fetch")) == (4 * BATCH, 4)

    # A tracer has no value, so a step that looked at its token or its position would fail.
    def step(token, position):
        model.position = position
        return model.feed(token)

    jax.eval_shape(step, np.int32(0), np.int32(0))


@pytest.mark.parametrize(("dtype", "shards"), [(np.float16, 3), (ml_dtypes.bfloat16, 1)])
def test_narrow_and_sharded_weights(dtype, shards, tmp_path):
    assert_reads_as(save(tmp_path, dtype=dtype, shards=shards), plain_llama(PROMPT))


def test_tied_embeddings(tmp_path):
    expected = plain_llama(PROMPT, WEIGHTS | {"lm_head.weight": WEIGHTS["model.embed_tokens.weight"]})
    assert_reads_as(save(tmp_path, without("lm_head.weight"), tie_word_embeddings=True), expected)


def as_in_llama3(frequency):
    smooth = np.clip((32 / (2 * np.pi / frequency) - 1) / (4 - 1), 0, 1)
    return (1 - smooth) * frequency / 8 + smooth * frequency


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 400}}, FREQUENCY**2),
        ({"rope_scaling": {"type": "linear", "factor": 4}}, FREQUENCY / 4),
        ({"rope_scaling": {"rope_type": "llama3", **LLAMA3}}, as_in_llama3(FREQUENCY)),
        ({"rope_scaling": {"rope_type": "llama3", **FACTORS}, "max_position_embeddings": 32}, as_in_llama3(FREQUENCY)),
        ({"rope_parameters": {"rope_type": "llama3", "rope_theta": 400, **LLAMA3}}, as_in_llama3(FREQUENCY**2)),
    ],
)
def test_rotary_frequencies(config, expected, tmp_path):
    np.testing.assert_allclose(open_checkpoint(save(tmp_path, **config)).frequency, expected, rtol=1e-6)


@pytest.fixture(params=[True, False], ids=["late", "at once"])
def counting(request, monkeypatch):
    """Stands in a model whose guess is the last token that it read, plus one."""

    class Counting:
        is_asynchronous = request.param

        def __init__(self, checkpoint, length, *_):
            self.room = length

        def read(self, prompt):
            self.room -= len(prompt)
            assert self.room >= 0
            return np.int32(prompt[-1] + 1), np.zeros(1)

        def feed(self, token):
            return self.read([token])

    monkeypatch.setattr(generate, "Llama", Counting)


@pytest.mark.parametrize("count", [1, 2, BATCH + 1, 2 * BATCH + 3])
def test_every_token_arrives_in_order(count, counting, tmp_path, capsys):
    assert generate.main([save(tmp_path, max_position_embeddings=64), TEXT, "--tokens", str(count)]) == 0
    assert capsys.readouterr().out == line_of([*PROMPT, *range(18, 18 + count)])


@pytest.mark.parametrize(("config", "generation"), [(20, None), ([3, 20], None), (3, [4, 20])])
def test_it_stops_at_any_end_of_text_token(config, generation, counting, tmp_path, capsys):
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": generation}))
    assert generate.main([save(tmp_path, eos_token_id=config), TEXT]) == 0
    assert capsys.readouterr().out == f"{TEXT} w18 w19\n"


def test_it_stops_when_the_context_is_full(counting, tmp_path, capsys):
    assert generate.main([save(tmp_path, max_position_embeddings=5), TEXT]) == 0
    printed = capsys.readouterr()
    assert printed.out == f"{TEXT} w18 w19\n" and "only 2 of the 32" in printed.err


def test_a_character_is_shown_once_it_is_whole():
    class Bytes:
        def decode(self, tokens):
            return b"".join(tokens).decode(errors="replace")

    assert list(generate.spell(Bytes(), [b"a"], [b"\xe2", b"\x82\xac", b"b", b"\xe2"])) == ["a", "€", "b"]
    assert list(generate.spell(Bytes(), [b"a"], [b"\xff", b"b", b" \xe2"])) == ["a", "\ufffdb", " "]


@pytest.mark.parametrize(("tail", "expected"), [([0xE6, 0x9C], "日"), ([0xFF, 256], "日\ufffdword")])
def test_byte_fallback_spoils_no_whole_character(tail, expected, tmp_path):
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"word": 256}
    model = {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": True}
    folder = save(tmp_path)
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": model, "decoder": {"type": "ByteFallback"}}))
    pieces = generate.spell(open_checkpoint(folder).tokenizer, [256], [*"日".encode(), *tail])
    assert "".join(pieces) == f"word{expected}"


@pytest.mark.parametrize("window", [{}, {"sliding_window": None}, {"sliding_window": len(PROMPT)}])
def test_a_mistral_within_its_window_is_a_llama(window, tmp_path):
    assert_reads_as(save(tmp_path, **MISTRAL, **window), plain_llama(PROMPT))


def test_a_mistral_has_a_window_unless_it_says_otherwise(tmp_path, refusal):
    folder = save(tmp_path, **MISTRAL, max_position_embeddings=8192)
    assert "sliding_window of 4096 positions, and this text needs 4097" in refusal(folder, TEXT, "--tokens", "4094")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, 'its model_type is "gpt2", not "llama"'),
        (MISTRAL | {"sliding_window": 7}, "sliding_window of 7 positions, and this text needs 8"),
        (MISTRAL | {"sliding_window": "wide"}, 'sliding_window is "wide"'),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"type": "yarn"}}, 'rope_type is "yarn"'),
        ({"rope_scaling": {"type": "linear"}}, "lacks 'factor'"),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, "factor is 0, not a positive number"),
        ({"rms_norm_eps": None}, "rms_norm_eps is null"),
        ({"num_hidden_layers": 1}, "has 'model.layers.1."),
        ({"num_key_value_heads": 4}, "cannot share"),
        ({"hidden_size": "wide"}, "not a positive integer"),
        ({"intermediate_size": 8}, "config.json implies [8, 24]"),
        ({"max_position_embeddings": 3}, "the prompt has 4 tokens"),
        ({"vocab_size": 10}, "vocabulary lacks"),
        ({"dtype": np.int8}, "is I8"),
        ({"weights": without("lm_head.weight")}, "lack 'lm_head.weight'"),
        ({"weights": WEIGHTS | {"model.layers.0.mlp.up_proj.bias": np.zeros(HIDDEN)}}, "has no biases"),
    ],
)
def test_a_model_that_will_not_do(changes, message, tmp_path, refusal):
    assert message in refusal(save(tmp_path, **changes), TEXT)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "part1.safetensors"])
def test_a_damaged_or_missing_file(name, tmp_path, refusal):
    folder, path = save(tmp_path, shards=2), tmp_path / name
    path.write_bytes(path.read_bytes()[:-9])
    assert f"cannot read '{path}'" in refusal(folder, TEXT)
    path.unlink()
    assert f"there is no '{name}'" in refusal(folder, TEXT)


def test_an_index_without_names(tmp_path, refusal):
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": 3}}')
    assert "does not give the names of files" in refusal(save(tmp_path), TEXT)


@pytest.mark.thorough
def test_weights_that_are_nan(tmp_path, capsys):
    folder = save(tmp_path, WEIGHTS | {"model.norm.weight": WEIGHTS["model.norm.weight"] * np.nan})
    assert generate.main([folder, TEXT]) == 1
    assert "logits for this prompt are NaN" in capsys.readouterr().err


def test_an_empty_prompt_and_a_missing_folder(tmp_path, refusal):
    assert "the prompt is empty" in refusal(save(tmp_path), "")
    assert "there is no folder" in refusal(str(tmp_path / "absent"), TEXT)


def test_a_name_that_cannot_be_reached(monkeypatch, refusal):
    def fail(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr(pytest.importorskip("huggingface_hub"), "snapshot_download", fail)
    assert "could not be fetched from Hugging Face: no route" in refusal("someone/model", TEXT)


@pytest.mark.parametrize("package", ["tokenizers", "huggingface_hub"])
def test_a_missing_package(package, monkeypatch, refusal):
    monkeypatch.setitem(sys.modules, package, None)
    message = refusal("someone/model", TEXT)
    assert package in message and "[llama]" in message
