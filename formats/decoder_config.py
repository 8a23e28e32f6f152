"""Reads the `config.json` of a decoder from Hugging Face `transformers`."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any

from ..core.diagnostics import PirError, Position, require, warn
from ..core.reading import read_text

MOST_POSITIONS = 1 << 24
# Each lies well above any model that has been trained.
_LIMITS = {
    r"(num_\w*|n_|\w*coder_)layers?": 2048,
    r"\w*head_(dim|size)|d_kv": 1 << 14,
    r"(num_\w*|n_|\w*attention_)heads?": 1 << 14,
    r"(num|n)_\w*experts": 1 << 14,
    r"\w*(hidden|intermediate|vocab)_size|n_embd|n_inner|d_model": 1 << 24,
    r"max_\w*position\w*|n_positions": 1 << 27,
}
_SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size", "vocab_size")
# Each type's values for `_SIZES`, and its other defaults.
_DEFAULTS: dict[str, tuple[tuple[int | None, ...], dict[str, Any]]] = {
    "llama": ((32, 4096, 32, 11008, 32000), {"max_position_embeddings": 2048}),
    "mistral": (
        (32, 4096, 32, 14336, 32000),
        {"num_key_value_heads": 8, "sliding_window": 4096, "max_position_embeddings": 131072},
    ),
    "mixtral": (
        (32, 4096, 32, 14336, 32000),
        {"num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
        | {"num_local_experts": 8, "num_experts_per_tok": 2},
    ),
    "qwen2": ((32, 4096, 32, 22016, 151936), {"num_key_value_heads": 32, "max_position_embeddings": 32768}),
    "qwen3": (
        (32, 4096, 32, 22016, 151936),
        {"num_key_value_heads": 32, "max_position_embeddings": 32768, "head_dim": 128},
    ),
    "gpt2": (
        (12, 768, 12, None, 50257),
        {"max_position_embeddings": 1024, "rms_norm_eps": 1e-5, "hidden_act": "gelu_new", "tie_word_embeddings": True}
        | {"attention_dropout": 0.1, "resid_pdrop": 0.1, "embd_pdrop": 0.1},
    ),
}
_GPT2_NAMES = {
    **dict(zip(("n_layer", "n_embd", "n_head", "n_inner"), _SIZES)),
    "n_positions": "max_position_embeddings",
    "layer_norm_epsilon": "rms_norm_eps",
    "activation_function": "hidden_act",
    "attn_pdrop": "attention_dropout",
}
_NOT_GPT2S = ("num_key_value_heads", "head_dim", "intermediate_size", "rms_norm_eps", "hidden_act", "attention_dropout")
_OTHER_NAMES = {"gpt2": _GPT2_NAMES, "mixtral": {"num_experts": "num_local_experts"}}
_ACTIVATIONS = {name: name for name in ("silu", "relu", "gelu")} | {"swish": "silu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh")
# They change the numbers, but not what a step costs.
_UNSUPPORTED = ("scale_attn_by_inverse_layer_idx", "quantization_config", "output_router_logits", "router_jitter_noise")


@dataclass(frozen=True)
class DecoderConfig:
    kind: str
    layers: int
    width: int
    heads: int
    ffn: int
    vocab: int
    # The token whose embedding gets no gradient.
    padding: int | None
    kv_heads: int
    head_width: int
    positions: int
    is_tied: bool
    activation: str
    epsilon: float
    deviation: float
    # The projections that have a bias, by the first word of their names.
    biased: frozenset[str]
    # The angle for each position, of each pair of a head's elements. Without any, positions have a table of weights.
    speeds: tuple[float, ...]
    window: int | None
    experts: int
    experts_per_token: int
    # Of the embedding, of attention, and of each branch.
    dropouts: tuple[float, ...]
    # The settings that a program built from this would leave out.
    left_out: tuple[str, ...]


def _speeds(rope: Mapping[str, Any], width: int) -> tuple[float, ...] | None:
    kind, factor = rope.get("rope_type", rope.get("type", "default")), rope.get("factor", 1)
    speeds = [rope["rope_theta"] ** (-pair / width) for pair in range(0, width, 2)]
    if kind == "llama3":
        low, high, length = rope["low_freq_factor"], rope["high_freq_factor"], rope["original_max_position_embeddings"]
        kept = (min(max((length * speed / math.tau - low) / (high - low), 0), 1) for speed in speeds)
        return tuple(speed * (share + (1 - share) / factor) for speed, share in zip(speeds, kept))
    return {"default": tuple(speeds), "linear": tuple(speed / factor for speed in speeds)}.get(kind)


def check_limits(given: Mapping[str, Any]) -> None:
    """For a config of any type, and those inside it."""
    for key, value in given.items():
        if isinstance(value, Mapping):
            check_limits(value)
        limit = next((limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, str(key))), None)
        require(not (limit and isinstance(value, int) and value > limit), f"{key} is {value}, but the limit is {limit}")


def is_built_in(given: Mapping[str, Any]) -> bool:
    return isinstance(given.get("model_type"), str) and given["model_type"] in _DEFAULTS


def _config(given: Mapping[str, Any]) -> DecoderConfig:
    check_limits(given)
    text = given.get("text_config")
    given = text if not is_built_in(given) and isinstance(text, Mapping) and is_built_in(text) else given
    kind: Any = given.get("model_type")
    if not is_built_in(given):
        hint = f"the built-in types are {', '.join(_DEFAULTS)}; for any other, pip install '.[transformers]'"
        raise PirError(f"a decoder of model_type {kind!r} cannot be built from its config", hint=hint)
    values: dict[str, Any] = dict(zip(_SIZES, _DEFAULTS[kind][0])) | _DEFAULTS[kind][1]
    ignored = _NOT_GPT2S if kind == "gpt2" else ("embd_pdrop", "resid_pdrop")
    # Written by hand, a GPT-2 may share its keys among heads, which is how to plan such a model without gates.
    ignored = [key for key in ignored if key != "num_key_value_heads" or "transformers_version" in given]
    values |= {_OTHER_NAMES.get(kind, {}).get(key, key): value for key, value in given.items() if key not in ignored}

    def count(key: str, default: int | None = None) -> int:
        value = default if values.get(key) is None else values[key]
        require(type(value) is int and 0 < value < 1 << 31, f"{key} should be a positive integer, not {value!r}")
        return value or 0

    def fraction(key: str, default: float = 0.0) -> float:
        value = values.get(key, default)
        require(isinstance(value, int | float) and 0 <= value < 1, f"{key} should lie from 0 up to 1, not {value!r}")
        return float(value)

    layers, width, heads = map(count, _SIZES[:3])
    kv_heads, head_width = count("num_key_value_heads", heads), count("head_dim", width // heads)
    require(heads % kv_heads == 0, f"{heads} heads cannot share {kv_heads} heads of keys")
    if kind == "gpt2" and kv_heads < heads:
        warn(f"this GPT-2 gets {kv_heads} heads of keys, but that of transformers would ignore num_key_value_heads")
    require(kind == "gpt2" or head_width % 2 == 0, f"a head's width of {head_width} is odd, so it cannot be rotated")
    activation = str(values.get("hidden_act", "silu"))
    require(activation in _ACTIVATIONS, f"the activation '{activation}' is not one of {', '.join(_ACTIVATIONS)}")
    rope = {"rope_theta": values.get("rope_theta", 1e4)}
    rope |= values.get("rope_scaling") or values.get("rope_parameters") or {}
    require(isinstance(rope["rope_theta"], int | float), f"rope_theta should be a number, not {rope['rope_theta']!r}")
    speeds = () if kind == "gpt2" else _speeds(rope, head_width)
    has_window = kind in ("mistral", "mixtral")
    whole_layers = values.get("max_window_layers", 28) or 0
    slides = kind in ("qwen2", "qwen3") and bool(values.get("use_sliding_window"))
    is_windowed = has_window or (slides and not whole_layers)
    window = count("sliding_window") if is_windowed and values.get("sliding_window") else None
    layer_types = set(values.get("layer_types") or ()) if kind in ("mistral", "qwen2", "qwen3") else set()
    is_unbuilt = {key: values.get(key) for key in _UNSUPPORTED} | {
        "layer_types": layer_types - {"sliding_attention" if window else "full_attention"},
        "is_causal": values.get("is_causal") is False,
        "rope_scaling": speeds is None,
        "scale_attn_weights": values.get("scale_attn_weights") is False,
        "use_sliding_window": slides and 0 < whole_layers < layers,
        "partial_rotary_factor": kind != "gpt2" and (values | rope).get("partial_rotary_factor", 1) != 1,
    }
    left_out = [key for key, applies in is_unbuilt.items() if applies]
    biased = {"gpt2": "q k v o up down", "qwen2": "q k v"}.get(kind, "")
    if kind in ("llama", "qwen3") and values.get("attention_bias"):
        biased = "q k v o"
    if kind == "llama" and values.get("mlp_bias"):
        biased += " gate up down"
    padding, vocab = None if kind == "gpt2" else values.get("pad_token_id"), count("vocab_size")
    require(padding is None or (type(padding) is int and -vocab <= padding < vocab), "pad_token_id is no token's id")
    experts, chosen = map(count, ("num_local_experts", "num_experts_per_tok")) if kind == "mixtral" else (0, 0)
    require(chosen <= experts, f"a token cannot take {chosen} of {experts} experts")
    return DecoderConfig(
        kind,
        layers,
        width,
        heads,
        count("intermediate_size", 4 * width),
        vocab,
        None if padding is None else padding % vocab,
        kv_heads,
        head_width,
        count("max_position_embeddings"),
        bool(values.get("tie_word_embeddings")),
        _ACTIVATIONS[activation],
        fraction("rms_norm_eps", 1e-6),
        fraction("initializer_range", 0.02),
        frozenset(biased.split()),
        _speeds({"rope_theta": rope["rope_theta"]}, head_width) or () if speeds is None else speeds,
        window,
        experts,
        chosen,
        tuple(map(fraction, ("embd_pdrop", "attention_dropout", "resid_pdrop"))),
        tuple(left_out),
    )


def decoder_config(given: Mapping[str, Any], name: str = "the config") -> DecoderConfig:
    try:
        return _config(given)
    except PirError as error:
        raise error.located(Position(name)) from None
    except (KeyError, TypeError, ValueError, ArithmeticError) as error:
        raise PirError(f"the settings of its rotary embedding are malformed: {error}", Position(name)) from None


def read_config(path: str | PathLike[str]) -> tuple[str, dict[str, Any]] | None:
    """The name to use in messages, and the fields. None if the file is something else, such as a program."""
    name, text = read_text(path)
    is_json = re.match(r'\s*\{\s*["}]', text) or str(path).endswith("config.json") or '"model_type"' in text
    if not is_json or '"base_code"' in text:
        return None
    try:
        fields = json.loads(text)
    except json.JSONDecodeError as error:
        hint = "JSON has no comments" if text[error.pos : error.pos + 1] in ("/", "#") else None
        raise PirError(f"malformed JSON: {error.msg}", Position(name, error.lineno, error.colno), hint) from None
    if not isinstance(fields, dict):
        raise PirError("a config is one JSON object", Position(name, 1, 1))
    return name, fields
