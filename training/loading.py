"""Gives a program its first weights: from the module, from a checkpoint, or from the module's initializers."""

from __future__ import annotations

from os import PathLike
from pathlib import Path
from typing import Any

from ..codegen.torch.embedded.weights import listed
from ..core.diagnostics import PirError
from ..formats.torch.holding import held_by, initial_values
from .optimizers import owner_of
from .team import Team

# How many bytes of initial values are loaded at a time.
_AT_ONCE = 1 << 28


def _local_folder(weights: str | PathLike[str]) -> Path:
    if Path(weights).exists() or not isinstance(weights, str):
        return Path(weights)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(weights, allow_patterns=["model*.safetensors", "model.safetensors.index.json"]))


def _initialize(program: Any, model: Any, names: set[str], seed: int) -> None:
    values, size = dict[str, Any](), 0
    for name, value in initial_values(model, names, seed):
        values[name], size = value, size + value.nbytes
        if size > _AT_ONCE:
            program.load(values, rounds=False)
            values, size = {}, 0
    program.load(values, rounds=False)


def load_weights(program: Any, model: Any, weights: str | PathLike[str] | None, team: Team, seed: int) -> None:
    """A checkpoint must hold all that the module lacks, but for adapters."""
    needed = {owner_of(variable.name) for variable in program.plan.variables.values()}
    held = team.as_on_first(
        {
            one.name: one.tensor
            for one in held_by(model)
            if one.is_saved and not one.tensor.is_meta and one.name in needed
        }
    )

    def load() -> None:
        program.load(held, rounds=False)
        if weights is not None:
            program.load_safetensors(_local_folder(weights), strict=False, rounds=False)
        lacking = {owner_of(name) for name in program.unset}
        if weights is not None and (absent := sorted(name for name in lacking if ".lora_" not in name)):
            raise PirError(
                f"{weights} lacks {listed(absent)}", hint="give those values in the module, off the meta device"
            )
        if lacking:
            _initialize(program, model, lacking, seed)
        if program.unset:
            hint = "give weights=, or set them in a reset_parameters method"
            raise PirError(f"no initializer of the model sets {listed(sorted(program.unset))}", hint=hint)

    team.together(load)
