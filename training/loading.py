"""Gives a model its first weights: from a checkpoint, or from its own initializers."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..core.diagnostics import PirError
from ..formats.torch.holding import HeldTensor, held_by, initial_values
from ..formats.torch.stored import pretrained_parts, stored_forms
from ..torch_runtime.manifest import Manifest, Sharding, Variable, listed
from ..torch_runtime.weights import Lookup, opened_safetensors
from .binding import Binding
from .split_tensors import become

_FILES = ["model*.safetensors", "model.safetensors.index.json", "generation_config.json"]


def local_folder(weights: str | PathLike[str]) -> Path:
    if Path(weights).exists() or not isinstance(weights, str):
        return Path(weights)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(weights, allow_patterns=_FILES))


def take_generation_config(model: nn.Module, folder: Path) -> None:
    """As `from_pretrained` would, for the models that the folder fills. What the user has set stays."""
    if not (folder / "generation_config.json").is_file():
        return
    parts = [part for _, part in pretrained_parts(model) if part.can_generate()]
    for part in [part for part in parts if part.device.type == "meta"] or parts[:1]:
        kind = type(part.generation_config)
        default = kind.from_model_config(part.config).to_dict()
        own = {key: value for key, value in part.generation_config.to_dict().items() if value != default.get(key)}
        part.generation_config = kind.from_pretrained(folder)
        part.generation_config.update(**own)


def _adapter_weights(model: nn.Module) -> set[int]:
    """Those that `peft` has added to the model's layers, by their ids. A checkpoint of the base model has none."""
    found: set[int] = set()
    for module in model.modules():
        if hasattr(module, "reset_lora_parameters"):
            layer: Any = module
            for name in layer.adapter_layer_names:
                found.update(map(id, getattr(layer, name).parameters()))
    return found


def _refuse_adapters_that_need_the_base(model: nn.Module) -> None:
    """Such an adapter is computed from the base's weights when it is added, and some change those."""
    for module in model.modules():
        for config in vars(module).get("peft_config", {}).values():
            hint = "load the model with from_pretrained before you add the adapter, and leave weights= out"
            way = getattr(config, "init_lora_weights", True)
            if way not in (True, False, "gaussian", "orthogonal"):
                raise PirError(
                    f"init_lora_weights='{way}' needs the base model's weights, which it has not had", hint=hint
                )
            if getattr(config, "use_dora", False):
                raise PirError("use_dora=True needs the base model's weights, which it has not had", hint=hint)


def _is_beside_an_empty_weight(model: nn.Module, name: str, empty: Collection[int]) -> bool:
    """A model can be built with its buffers on the host and only its weights on `meta`."""
    path = name.split(".")[:-1]
    while path and not list(model.get_submodule(".".join(path)).parameters()):
        path.pop()
    return any(id(weight) in empty for weight in model.get_submodule(".".join(path)).parameters())


class Loader:
    """It is made before the model is bound, while it shows which of its tensors have no values."""

    def __init__(self, model: nn.Module, folder: Path | None) -> None:
        self.model = model
        self.folder = folder
        held = {id(one.tensor): one for one in reversed(held_by(model)) if one.is_registered}
        self.held = {one.name: one for one in reversed(held.values())}
        self.empty = {one.name for one in held.values() if one.tensor.is_meta}
        self.adapters = {held[key].name for key in _adapter_weights(model)}
        saved = [one for one in self.held.values() if one.is_saved]
        empty_weights = {id(one.tensor) for one in saved if one.name in self.empty - self.adapters}
        # The checkpoint must hold the `needed` tensors, and may hold the other `wanted` ones. A model that has some
        # weights keeps them, as a teacher beside its student does.
        self.needed = {held[key].name for key in empty_weights}
        self.wanted = {one.name for one in saved if one.name in self.empty}
        for one in saved:
            if not isinstance(one.tensor, nn.Parameter):
                if not empty_weights or _is_beside_an_empty_weight(model, one.name, empty_weights):
                    self.wanted.add(one.name)
            elif not empty_weights:
                self.wanted.add(one.name)
                self.needed |= {one.name} - self.adapters
        if folder is not None or empty_weights:
            _refuse_adapters_that_need_the_base(model)

    def restore_constants(self) -> None:
        """A model on `meta` has lost what it computed when it was built, such as its rotary frequencies."""
        lost = {one.name: one for one in held_by(self.model) if one.tensor.is_meta and not one.is_saved}
        for name, value in list(initial_values(self.model, lost)):
            become(lost[name].tensor, value)
            self.empty.discard(name)

    def _unbound_from_files(self, unbound: Mapping[str, HeldTensor]) -> Iterator[tuple[str, Tensor]]:
        """For what the step does not read, such as a vision tower in a run on text."""
        if self.folder is None or not unbound:
            return
        variables = {
            name: Variable(name, Sharding(tuple(one.tensor.shape), one.tensor.dtype, [0], (1,), (None,)), "weight")
            for name, one in self.held.items()
        }
        stored = {name: [pieces] for name, pieces in stored_forms(self.model).items()}
        plan = Manifest(1, (), {}, variables, {}, {}, lambda _: (), {}, stored, {})
        with ExitStack() as stack:
            found = Lookup(plan, opened_safetensors(self.folder, stack), self.wanted).variables(is_file=True)
            for name in found.keys() & unbound.keys():
                yield name, variables[name].layout.shard(name, found[name], 0)

    @torch.no_grad()
    def load(self, binding: Binding, empty: set[str], seed: int) -> None:
        """`empty` names the bound tensors for which rank 0 had no values. Each rank reads only its shards."""
        program = binding.program
        origins = {name: program.plan.origin(name) for name in program.plan.names("weight", "buffer")}
        unbound = {one.name: one for one in binding.unbound() if one.is_saved}
        lacking = empty | (self.empty & unbound.keys())
        if self.folder is not None:
            only = [name for name, origin in origins.items() if origin.name in self.wanted]
            program.unset.update(only)
            program.load_safetensors(self.folder, strict=False, rounds=False, only=only)
            absent = {origins[name].name for name in program.unset.intersection(only)}
            program.unset.difference_update(only)
            if missing := sorted(absent & self.needed):
                hint = "build the model on the meta device, but for the layers that start anew"
                raise PirError(f"{self.folder} lacks {listed(missing)}", hint=hint)
            lacking -= {origins[name].name for name in only} - absent
            for name, value in self._unbound_from_files({n: one for n, one in unbound.items() if n in self.wanted}):
                become(unbound[name].tensor, value.to(unbound[name].tensor.dtype))
                lacking.discard(name)

        parts: dict[str, list[str]] = {}
        for name, origin in origins.items():
            parts.setdefault(origin.name, []).append(name)
        for name, value in initial_values(self.model, set(lacking), seed):
            lacking.discard(name)
            if name in unbound:
                become(unbound[name].tensor, value)
            for part in parts.get(name, ()):
                own = origins[part].part_of(value, program.plan.variables[part].layout.shape)
                program.write(part, own)
                program.write(program.plan.masters.get(part, part), own)
        if unset := sorted(lacking - unbound.keys()):
            hint = "give weights=, or set them in a reset_parameters method"
            raise PirError(f"no initializer of the model sets {listed(unset)}", hint=hint)
