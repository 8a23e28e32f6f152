"""Makes a `Model` of whatever the user gives: a config, a name on the hub, a module or a program."""

from __future__ import annotations

import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ...core.diagnostics import PirError, Position, UsageError
from ...core.extras import has_extra, require_extra
from ...formats.decoder_config import MOST_POSITIONS, decoder_config, is_built_in, read_config
from ...formats.detect import read_program
from ...transforms.framework.base import Pass
from ...transforms.layout.keys import ParallelLayout
from .decoder import DecoderModel
from .model import Model, ProgramModel

_HUB_NAME = re.compile(r"[\w-][\w.-]*(/[\w-][\w.-]*)?")


def config_at(path: str | PathLike[str]) -> tuple[str, Mapping[str, Any] | str] | None:
    """Where a config comes from, and its fields or its name on the hub. For a program, it gives None."""
    if Path(path, "config.json").is_file():
        return read_config(Path(path, "config.json"))
    if path == "-" or Path(path).is_dir():
        return None
    name = str(path)
    may_be_on_hub = _HUB_NAME.fullmatch(name) and not name.endswith((".mlir", ".pir", ".json"))
    if may_be_on_hub and not Path(path).exists() and has_extra("transformers"):
        return name, name
    return read_config(path)


def _traced(module: Any, example: Mapping[str, Any], arithmetic: ParallelLayout, optimizer: Pass) -> Model:
    import torch

    from .traced import TracedModel

    dtype = {"bf16": torch.bfloat16, "f32": torch.float32}[arithmetic.dtype]
    packed: list[str] = []
    if getattr(optimizer, "kind", "") == "muon":
        # Muon orthogonalizes a packed weight as one matrix.
        packed = [name for name, weight in module.named_parameters() if weight.ndim == 2]
    return TracedModel(module, example, dtype, packed)


def _configured(
    name: str, fields: Mapping[str, Any] | str, seq: int | None, arithmetic: ParallelLayout, optimizer: Pass
) -> Model:
    """The built-in decoder, unless it lacks something that `transformers` is there to build."""
    if isinstance(fields, Mapping) and (is_built_in(fields) or not has_extra("transformers")):
        config = decoder_config(fields, name)
        if not config.left_out or not has_extra("transformers"):
            if (seq or config.positions) > MOST_POSITIONS:
                raise PirError(f"a sequence has at most {MOST_POSITIONS} positions", Position(name), "give --seq")
            return DecoderModel(config, seq, arithmetic)
    require_extra("transformers")
    from ...formats.torch.pretrained import empty_model, example_batch

    module = empty_model(fields, name)
    return _traced(module, example_batch(module, seq), arithmetic, optimizer)


def model_from(
    given: Any, seq: int | None, example: Mapping[str, Any] | None, arithmetic: ParallelLayout, optimizer: Pass
) -> Model:
    if hasattr(given, "named_parameters"):
        if example is None or seq:
            raise UsageError("a module needs example=, whose shapes take the place of seq")
        return _traced(given, example, arithmetic, optimizer)
    if isinstance(given, ModuleOp):
        return ProgramModel(given, seq)
    if not isinstance(given, str | PathLike):
        return _configured("the config", given, seq, arithmetic, optimizer)
    if found := config_at(given):
        return _configured(*found, seq, arithmetic, optimizer)
    return ProgramModel(read_program(given, None), seq)
