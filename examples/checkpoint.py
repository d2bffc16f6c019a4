"""Reads a Llama or Mistral model in Hugging Face's format, and lays it out as the parameters of `llama.hr`."""

from __future__ import annotations

import contextlib
import importlib
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

import headrace as hr
import ml_dtypes
import numpy as np
import safetensors
from numpy.typing import NDArray

Json: TypeAlias = dict[str, Any]

BF16 = np.dtype(ml_dtypes.bfloat16)

_INDEX = "model.safetensors.index.json"
_EMBEDDING, _CLASSIFIER = "model.embed_tokens.weight", "lm_head.weight"

# For each parameter with a `layer` axis: its name in a checkpoint, and the axes that each stored dimension runs over.
_IN_EACH_LAYER = {
    "attention_gain": ("input_layernorm", ["model"]),
    "wq": ("self_attn.q_proj", ["head group dim", "model"]),
    "wk": ("self_attn.k_proj", ["head dim", "model"]),
    "wv": ("self_attn.v_proj", ["head dim", "model"]),
    "wo": ("self_attn.o_proj", ["model", "head group dim"]),
    "mlp_gain": ("post_attention_layernorm", ["model"]),
    "gate": ("mlp.gate_proj", ["hidden", "model"]),
    "up": ("mlp.up_proj", ["hidden", "model"]),
    "down": ("mlp.down_proj", ["model", "hidden"]),
}

# The settings that llama.hr has no parameter for, with the values that it computes. One that is absent has the first.
_FIXED: dict[str, list[object]] = {
    "model_type": ["llama", "mistral"],
    "architectures": [["LlamaForCausalLM"], ["LLaMAForCausalLM"], ["MistralForCausalLM"]],
    "hidden_act": ["silu", "swish"],
    "attention_bias": [False],
    "mlp_bias": [False],
    "rope_type": ["default", "linear", "llama3"],
    "rope_interleaved": [False],
    "partial_rotary_factor": [1],
    "quantization_config": [None],
}

# Mistral is Llama with a sliding window, and with these defaults of its own.
_MISTRAL_DEFAULTS = {"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131_072}


@dataclass(frozen=True)
class Checkpoint:
    """All of a model but its weights, which can wait until the prompt is known to fit."""

    name: str
    folder: Path
    sizes: dict[str, int]  # of the axes of llama.hr, but for `kv`
    eps: float
    frequency: NDArray[np.float32]
    context: int  # the positions that the model was trained for
    window: int | None  # how many of the latest positions a token attends to, itself included; None for all
    is_tied: bool  # whether the embedding serves as the classifier too
    stop_tokens: frozenset[int]
    tokenizer: Any

    def require_full_attention(self, positions: int) -> None:
        """llama.hr attends to every earlier position, as a sliding window does until the text outgrows it."""
        if self.window is not None and positions > self.window:
            raise hr.Error(
                f"llama.hr cannot express '{self.name}' beyond its sliding_window of {self.window} positions, "
                f"and this text needs {positions}",
                repair="ask for fewer --tokens, or shorten the prompt",
            )


def open_checkpoint(name: str) -> Checkpoint:
    """`name` is a folder, or a model's name on Hugging Face."""
    tokenizers = _import("tokenizers")
    folder = _fetch(name, ["config.json", "generation_config.json", "tokenizer.json", _INDEX])
    with _reading(folder / "generation_config.json") as path:
        stop_tokens = _stop_tokens(_read_json(path) if path.exists() else {})
    with _reading(folder / "config.json") as path:
        config = _with_defaults(_read_json(path))
        context = int(_positive(config, "max_position_embeddings", default=2048))
        rope = _rope_settings(config, context)
        _require_expressible(name, config | rope)
        sizes = _sizes(config)
        return Checkpoint(
            name,
            folder,
            sizes,
            eps=_positive(config, "rms_norm_eps", default=1e-6),
            frequency=_frequency(rope, sizes["dim"]).astype(np.float32),
            context=context,
            window=None if config["sliding_window"] is None else int(_positive(config, "sliding_window")),
            is_tied=bool(config.get("tie_word_embeddings")),
            stop_tokens=stop_tokens | _stop_tokens(config),
            tokenizer=_read_tokenizer(tokenizers, folder / "tokenizer.json"),
        )


def read_weights(checkpoint: Checkpoint) -> dict[str, NDArray[Any]]:
    """The weights in bf16, by the names of the parameters of llama.hr."""
    files, sizes = _locate_tensors(checkpoint), checkpoint.sizes
    if bias := next((key for key in files if key.endswith(".bias")), None):
        raise hr.Error(f"llama.hr has no biases, but '{checkpoint.name}' has '{bias}'")
    in_layers = {f"model.layers.{i}.{key}.weight" for i in range(sizes["layer"]) for key, _ in _IN_EACH_LAYER.values()}
    if extra := sorted(key for key in files.keys() - in_layers if re.fullmatch(r"model\.layers\..*\.weight", key)):
        raise hr.Error(f"'{checkpoint.name}' has '{extra[0]}', which a Llama of {sizes['layer']} layers has no use for")

    def read(key: str, dimensions: Sequence[str]) -> NDArray[Any]:
        if key not in files:
            raise hr.Error(f"the weights of '{checkpoint.name}' lack '{key}'")
        parts = [[sizes[axis] for axis in dimension.split()] for dimension in dimensions]
        tensor = _read_tensor(files[key], key, shape=[math.prod(part) for part in parts])
        return tensor.reshape([size for part in parts for size in part])

    weights = {"final_gain": read("model.norm.weight", ["model"])}
    for parameter, (key, dimensions) in _IN_EACH_LAYER.items():
        layers = [read(f"model.layers.{i}.{key}.weight", dimensions) for i in range(sizes["layer"])]
        weights[parameter] = np.stack(layers)
    # A tied matrix is stored once, under either name.
    stored = [key for key in (_EMBEDDING, _CLASSIFIER) if key in files]
    is_shared = checkpoint.is_tied and len(stored) == 1
    weights["embedding"] = read(stored[0] if is_shared else _EMBEDDING, ["vocab", "model"])
    weights["classifier"] = weights["embedding"] if is_shared else read(_CLASSIFIER, ["vocab", "model"])
    return weights


def _with_defaults(config: Json) -> Json:
    if config.get("model_type") == "mistral" or config.get("architectures") == ["MistralForCausalLM"]:
        return _MISTRAL_DEFAULTS | config
    return config | {"sliding_window": None}  # a Llama has none, whatever its file says


def _require_expressible(name: str, settings: Json) -> None:
    for key, allowed in _FIXED.items():
        if settings.get(key) not in (None, *allowed):
            found, wanted = json.dumps(settings[key]), " or ".join(map(json.dumps, allowed))
            raise hr.Error(f"llama.hr cannot express '{name}': its {key} is {found}, not {wanted}")


def _sizes(config: Json) -> dict[str, int]:
    """`head` counts the heads of keys and values, and `group` the heads of queries that share one."""

    def count(key: str, default: int | None = None) -> int:
        value = config[key] if default is None else config.get(key) or default
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{key} is {json.dumps(value)}, not a positive integer")
        return value

    model, queries = count("hidden_size"), count("num_attention_heads")
    head, dim = count("num_key_value_heads", queries), count("head_dim", model // queries)
    if queries % head:
        raise ValueError(f"{queries} heads of queries cannot share {head} of keys evenly")
    if dim % 2:
        raise ValueError(f"a head of {dim} elements cannot be rotated in pairs")
    layer, hidden, vocab = count("num_hidden_layers"), count("intermediate_size"), count("vocab_size")
    group = queries // head
    return {"layer": layer, "model": model, "hidden": hidden, "vocab": vocab, "head": head, "group": group, "dim": dim}


def _rope_settings(config: Json, context: int) -> Json:
    """Newer files keep all of them in `rope_parameters`, and the oldest say `type` for `rope_type`."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    defaults = {
        "rope_theta": config.get("rope_theta", 10_000),
        "rope_type": rope.get("type", "default"),
        "original_max_position_embeddings": config.get("original_max_position_embeddings") or context,
    }
    return defaults | {key: value for key, value in rope.items() if value is not None}


def _frequency(rope: Json, dim: int) -> NDArray[Any]:
    """The angle by which each pair of a head turns from one position to the next."""
    frequency: NDArray[Any] = _positive(rope, "rope_theta") ** (-np.arange(0, dim, 2) / dim)
    match rope["rope_type"]:
        case "linear":
            frequency /= _positive(rope, "factor")
        case "llama3":
            # A pair that turned few times in the original context is slowed by the factor, one that turned many times
            # is left alone, and those between are blended.
            turns = frequency * _positive(rope, "original_max_position_embeddings") / (2 * np.pi)
            few, many, factor = (_positive(rope, key) for key in ("low_freq_factor", "high_freq_factor", "factor"))
            if few > many:
                raise ValueError("low_freq_factor is above high_freq_factor")
            frequency *= np.interp(turns, [few, many], [1 / factor, 1])
    return frequency


def _positive(settings: Json, key: str, default: float | None = None) -> float:
    value = settings[key] if default is None else settings.get(key, default)
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise ValueError(f"{key} is {json.dumps(value)}, not a positive number")
    return float(value)


def _stop_tokens(config: Json) -> frozenset[int]:
    tokens = config.get("eos_token_id")
    return frozenset([tokens] if isinstance(tokens, int) else tokens or [])


def _read_tokenizer(tokenizers: ModuleType, path: Path) -> Any:
    with _reading(path):
        # Some files keep the settings of their training, which would cut or pad a prompt.
        text = json.dumps(_read_json(path) | {"truncation": None, "padding": None})
        tokenizer = tokenizers.Tokenizer.from_str(text)
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # a step since tokenizers 1.0


def _locate_tensors(checkpoint: Checkpoint) -> Mapping[str, Path]:
    """The file that holds each tensor. A large model has several, which its index lists."""
    with _reading(checkpoint.folder / _INDEX) as index:
        shards = sorted(set(_read_json(index)["weight_map"].values())) if index.exists() else ["model.safetensors"]
        if not all(isinstance(shard, str) for shard in shards):
            raise ValueError("its weight_map does not give the names of files")
    folder, files = _fetch(checkpoint.name, shards), {}
    for shard in shards:
        with _reading(folder / shard) as path, safetensors.safe_open(path, framework="numpy") as file:
            files.update(dict.fromkeys(file.keys(), path))
    return files


def _read_tensor(path: Path, key: str, shape: list[int]) -> NDArray[Any]:
    with _reading(path), safetensors.safe_open(path, framework="numpy") as file:
        stored = file.get_slice(key)
        if stored.get_dtype() not in ("F32", "F16", "BF16"):
            raise ValueError(f"'{key}' is {stored.get_dtype()}, not F32, F16 or BF16")
        if stored.get_shape() != shape:
            raise ValueError(f"'{key}' has the shape {stored.get_shape()}, but config.json implies {shape}")
        return np.asarray(file.get_tensor(key), BF16)


def _fetch(name: str, files: list[str]) -> Path:
    """A folder with those of the files that the model has. Downloads stay in Hugging Face's cache."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or folder.is_absolute() or name.startswith(".") or name.count("/") > 1:
        raise hr.Error(f"there is no folder '{name}'")
    hub = _import("huggingface_hub")
    try:
        return Path(hub.snapshot_download(name, allow_patterns=files))
    except Exception as problem:  # the types depend on the HTTP library, which changes with the version
        reason = str(problem).strip().partition("\n")[0]
        raise hr.Error(
            f"'{name}' is not a folder, and could not be fetched from Hugging Face: {reason}",
            repair="check the name and the connection; a gated model also needs 'hf auth login'",
        ) from None


def _read_json(path: Path) -> Json:
    contents = json.loads(path.read_text(encoding="utf-8"))
    if not isinstance(contents, dict):
        raise ValueError("it is not a JSON object")
    return contents


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[Path]:
    """Blames the file for what goes wrong inside."""
    try:
        yield path
    except (hr.Error, MemoryError):
        raise
    except FileNotFoundError:
        raise hr.Error(f"there is no '{path.name}' in '{path.parent}'") from None
    except KeyError as key:
        raise hr.Error(f"cannot read '{path}': it lacks {key}") from None
    except Exception as problem:  # tokenizers raises nothing narrower
        raise hr.Error(f"cannot read '{path}': {problem}") from None


def _import(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError:
        repair = 'in Headrace\'s folder, run: pip install ".[llama]"'
        raise hr.Error(f"loading a model needs the package {package}", repair=repair) from None
