"""Builds any model of `transformers` from its config, without memory, and a batch to train it on."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import inspect
import json
import tempfile
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from ...core.diagnostics import PirError, Position, require
from ..decoder_config import MOST_POSITIONS, check_limits

_TASKS = ("SpeechSeq2Seq", "Seq2SeqLM", "CausalLM", "ImageTextToText", "ImageClassification", "MaskedLM")


def _has_loss(kind: Any) -> bool:
    return not {"labels", "return_loss"}.isdisjoint(inspect.signature(kind.forward).parameters)


def _class_for(config: Any) -> Any:
    """The config's own architecture, or else the first with a loss."""
    import transformers

    named = [getattr(transformers, name, None) for name in config.architectures or ()]
    tasks = _TASKS if getattr(config, "is_encoder_decoder", False) else _TASKS[2:]
    tables = [getattr(transformers, f"AutoModelFor{task}")._model_mapping for task in tasks]
    for found in (
        *named,
        *(table.get(type(config), None) for table in (*tables, transformers.AutoModel._model_mapping)),
    ):
        kind = found[0] if isinstance(found, tuple) else found
        if kind is not None and _has_loss(kind):
            return kind
    raise PirError(f"transformers has no model of type '{config.model_type}' that gives a loss")


def empty_model(given: Mapping[str, Any] | str | PathLike[str], name: str) -> Any:
    """From a config's fields, or from the name of a model on the hub."""
    import transformers

    try:
        fields = dict(given) if isinstance(given, Mapping) else transformers.PreTrainedConfig.get_config_dict(given)[0]
        check_limits(fields)
        require(isinstance(fields.get("model_type"), str), "the config has no model_type")
        require(
            fields["model_type"] in transformers.CONFIG_MAPPING,
            f"transformers has no model_type '{fields['model_type']}'",
        )
        # As when it is read from a file, which may decide for another type.
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(fields), "utf-8")
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config.get_text_config().use_cache = False
        with torch.device("meta"):
            return _class_for(config)._from_config(config, dtype=torch.float32).train()
    except PirError as error:
        raise error.located(Position(name)) from None
    except Exception as error:
        raise PirError(f"transformers cannot build it: {str(error).strip()[:500]}", Position(name)) from error


def example_batch(model: Any, seq: int | None) -> dict[str, Any]:
    """One row. A model of text and images that has no loss for images alone gets only text."""
    config, text = model.config, model.config.get_text_config()
    names = ("max_target_positions", "max_position_embeddings", "n_positions")
    longest = next((getattr(text, name) for name in names if getattr(text, name, None)), None)

    def ids() -> Any:
        require(seq or longest, "the config has no longest sequence, so give --seq")
        require(
            (seq or longest or 0) <= MOST_POSITIONS, f"a sequence has at most {MOST_POSITIONS} positions, so give --seq"
        )
        return torch.zeros(1, seq or longest or 0, dtype=torch.long, device="meta")

    def images(own: Any) -> Any:
        size = getattr(own, "image_size", 224)
        sizes = (size, size) if isinstance(size, int) else size
        return torch.zeros(1, getattr(own, "num_channels", 3), *sizes, device="meta")

    parameters = inspect.signature(model.forward).parameters
    if "labels" not in parameters:
        return {"input_ids": ids(), "pixel_values": images(config.vision_config), "return_loss": True}
    if model.main_input_name == "pixel_values":
        return {"pixel_values": images(config), "labels": torch.zeros(1, dtype=torch.long, device="meta")}
    if model.main_input_name == "input_features":
        frames = 2 * config.max_source_positions
        return {"input_features": torch.zeros(1, config.num_mel_bins, frames, device="meta"), "labels": ids()}
    if model.main_input_name != "input_ids":
        raise PirError(
            f"the model takes '{model.main_input_name}'", hint="give api.plan the module and an example batch"
        )
    has_classes = type(model).__name__.endswith("ForSequenceClassification")
    return {"input_ids": ids(), "labels": ids()[:, 0] if has_classes else ids()}
