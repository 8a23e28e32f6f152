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
from torch import Tensor

from ...core.diagnostics import PirError, Position, require
from ..decoder_config import MOST_POSITIONS, check_limits

_OWN_EXAMPLE = "give api.plan the module and an example batch"
_PAIRED_TASKS = ("SpeechSeq2Seq", "Seq2SeqLM")
_TASKS = ("CausalLM", "ImageTextToText", "ImageClassification", "MaskedLM", "VideoClassification")
_TASKS += ("AudioClassification", "SequenceClassification", "SemanticSegmentation")


def _has_loss(kind: Any) -> bool:
    return not {"labels", "return_loss"}.isdisjoint(inspect.signature(kind.forward).parameters)


def _class_for(config: Any) -> Any:
    """The config's own architecture, or else the first with a loss."""
    import transformers

    named = [getattr(transformers, name, None) for name in config.architectures or ()]
    # BERT and its kind are causal only as decoders.
    first = ("MaskedLM",) if getattr(config, "is_decoder", None) is False else ()
    tasks = (*(_PAIRED_TASKS if getattr(config, "is_encoder_decoder", False) else first), *_TASKS)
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


def _ids(config: Any, seq: int | None) -> Tensor:
    names, text = ("max_target_positions", "max_position_embeddings", "n_positions"), config.get_text_config()
    length = seq or next((getattr(text, name) for name in names if getattr(text, name, None)), 0)
    require(length, "the config has no longest sequence, so give --seq")
    require(length <= MOST_POSITIONS, f"a sequence has at most {MOST_POSITIONS} positions, so give --seq")
    return torch.zeros(1, length, dtype=torch.long)


def _pixels(config: Any) -> Tensor:
    own = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    size, frames = getattr(own, "image_size", 224), [own.num_frames] if hasattr(own, "num_frames") else []
    return torch.zeros(1, *frames, getattr(own, "num_channels", 3), *((size, size) if isinstance(size, int) else size))


def _inputs(model: Any, seq: int | None) -> dict[str, Any]:
    config, name, parameters = model.config, model.main_input_name, inspect.signature(model.forward).parameters
    if "labels" not in parameters and hasattr(config, "vision_config"):
        return {"input_ids": _ids(config, seq), "pixel_values": _pixels(config), "return_loss": True}
    if name == "input_ids" and "labels" in parameters:
        return {name: _ids(config, seq)}
    if name == "pixel_values":
        return {name: _pixels(config)} | ({"input_ids": _ids(config, seq)} if "input_ids" in parameters else {})
    if name == "input_features" and hasattr(config, "max_source_positions"):
        return {name: torch.zeros(1, config.num_mel_bins, 2 * config.max_source_positions)}
    if name == "input_values" and hasattr(config, "num_mel_bins"):
        return {name: torch.zeros(1, config.max_length, config.num_mel_bins)}
    raise PirError(f"the config does not tell the shapes of {type(model).__name__}'s inputs", hint=_OWN_EXAMPLE)


def example_batch(model: Any, seq: int | None) -> dict[str, Any]:
    """One row. A model of text and images that has no loss for images alone gets only text."""
    task = type(model).__name__.rpartition("For")[2]
    with torch.device("meta"):
        inputs = _inputs(model, seq)
        if "return_loss" in inputs:
            return inputs
        if task.endswith("Classification") and task != "TokenClassification":
            return inputs | {"labels": torch.zeros(1, dtype=torch.long)}
        if task == "SemanticSegmentation":
            return inputs | {"labels": inputs["pixel_values"][:, 0].long()}
        return inputs | {"labels": _ids(model.config, seq)}
