"""How `transformers` stores the weights of a decoder that is built with Llama's names."""

from __future__ import annotations

import re

from .decoder_config import DecoderConfig
from .stored_forms import Piece, as_attribute, whole_piece

_GPT2_MODULES = {
    "model.embed_tokens": "transformer.wte",
    "model.embed_positions": "transformer.wpe",
    "model.norm": "transformer.ln_f",
    "model.layers": "transformer.h",
    "input_layernorm": "ln_1",
    "post_attention_layernorm": "ln_2",
    **{f"self_attn.{part}_proj": "attn.c_attn" for part in "qkv"},
    "self_attn.o_proj": "attn.c_proj",
    "mlp.up_proj": "mlp.c_fc",
    "mlp.down_proj": "mlp.c_proj",
}


def _in_gpt2(name: str, shape: tuple[int, ...]) -> Piece:
    """Its products' weights are transposed, and those of queries, keys and values lie side by side."""
    key = re.sub("|".join(_GPT2_MODULES), lambda found: _GPT2_MODULES[found[0]], name)
    if "_proj" not in name:
        return whole_piece(key, shape)
    parts, part = (3, "qkv".index(name.split(".")[-2][0])) if "c_attn" in key else (1, 0)
    stored = (*shape[1:], parts * shape[0])
    return whole_piece(key, shape)._replace(
        stored_shape=stored, stored_strides=(1, stored[-1])[: len(shape)], stored_offset=part * shape[0]
    )


def _in_mixtral(name: str, shape: tuple[int, ...]) -> list[list[Piece]]:
    """In files each expert is apart. The module packs them as we do, but for one dimension."""
    experts, (count, *_, rows, columns) = name.partition(".mlp.")[0] + ".block_sparse_moe.experts.*", shape
    matrices = ("w1", "w3") if len(shape) == 4 else ("w2",)
    step = len(matrices) * rows * columns
    apart = [
        whole_piece(f"{experts}.{w}.weight", (rows, columns), i * rows * columns, count, step)
        for i, w in enumerate(matrices)
    ]
    return [apart, [whole_piece(name, (count, len(matrices) * rows, columns))]]


def in_checkpoints(config: DecoderConfig, name: str, shape: tuple[int, ...]) -> dict[str, object]:
    """The weight's `aliases` and `stored_as`."""
    aliases, ways = ["lm_head.weight"] * (config.is_tied and "embed_tokens" in name), list[list[Piece]]()
    if config.kind == "gpt2" and "_proj" in name:
        ways = [[_in_gpt2(name, shape)]]
    elif config.kind == "gpt2" and name != "lm_head.weight":
        aliases.insert(0, _in_gpt2(name, shape).key)
    elif ".experts." in name:
        ways = _in_mixtral(name, shape)
    elif name.endswith(".mlp.gate.weight"):
        aliases = [name.replace(".mlp.", ".block_sparse_moe.")]
    return {"aliases": aliases or None, "stored_as": as_attribute(*ways) or None}
