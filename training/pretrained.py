"""Writes the trained weights as `transformers` or `peft` loads them."""

from __future__ import annotations

import copy
import itertools
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from ..codegen.torch.embedded.weights import put_part
from ..core.diagnostics import require
from ..formats.torch.holding import held_by
from ..formats.torch.stored import pretrained_parts
from .optimizers import owner_of
from .team import Team

# What `torch.compile` and activation checkpointing add to a layer's names.
_WRAPPER = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")


def _trained_part(model: Any, trained: Collection[str]) -> tuple[str, Any]:
    """Beside a frozen reference or teacher, only the model that has learnt is saved."""
    adapted = (
        (f"{name}." if name else "", part) for name, part in model.named_modules() if hasattr(part, "get_base_model")
    )
    parts = (*adapted, *pretrained_parts(model))
    return next((pair for pair in parts if all(name.startswith(pair[0]) for name in trained)), ("", model))


def _gathered(
    program: Any, model: Any, names: Collection[str] | None, prefix: str, keeps: bool
) -> Iterator[tuple[str, Tensor]]:
    """One at a time, in the module's order and dtypes. Only a rank that `keeps` them gets any."""
    parts, seen = dict[str, list[str]](), set[int]()
    for key, variable in program.plan.variables.items():
        if key == variable.name and variable.kind in ("weight", "buffer"):
            parts.setdefault(owner_of(key), []).append(key)
    for name, _, _, like, is_saved in held_by(model):
        if not is_saved or id(like) in seen or not name.startswith(prefix) or (names is not None and name not in names):
            continue
        seen.add(id(like))
        out = torch.empty(like.shape, dtype=like.dtype) if keeps else None
        for key in parts.get(name, ()):
            whole = program.whole(program.plan.masters.get(key, key))
            if out is not None and key != name:
                put_part(program.plan, key, whole, out)
            elif out is not None:
                out.copy_(whole)
        if out is not None and (name in parts or not like.is_meta):
            yield _WRAPPER.sub("", name.removeprefix(prefix)), out if name in parts else out.copy_(like.detach())


def _shards(tensors: Iterator[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    """A conversion may join the weights of neighbouring modules, so those stay together."""
    shard, size = dict[str, Tensor](), 0
    for _, group in itertools.groupby(tensors, lambda pair: re.sub(r"(\.\d+\.[^.]+)\..*", r"\1", pair[0])):
        own = dict(group)
        added = sum(tensor.nbytes for tensor in own.values())
        if shard and size + added > limit:
            yield shard
            shard.clear()
            size = 0
        shard |= own
        size += added
    yield shard


class _Folder:
    def __init__(self, folder: Path, model: Any) -> None:
        self.folder, self.model, self.files, self.size = folder, model, list[list[str]](), 0
        self.is_pretrained = any(part is model for _, part in pretrained_parts(model))

    def _unfinished(self, number: int) -> Path:
        return self.folder / f".unfinished-{number}"

    def write(self, shard: dict[str, Tensor]) -> None:
        if self.is_pretrained:
            from transformers.core_model_loading import revert_weight_conversion

            shard = revert_weight_conversion(self.model, shard)
        # Parts of one tensor may not share their memory in a file.
        own = {name: x if x.nbytes == x.untyped_storage().nbytes() else x.clone() for name, x in shard.items()}
        save_file(
            {name: x.contiguous() for name, x in own.items()}, self._unfinished(len(self.files)), {"format": "pt"}
        )
        self.files.append(list(shard))
        self.size += sum(x.nbytes for x in shard.values())

    def finish(self) -> None:
        count, index = len(self.files), self.folder / "model.safetensors.index.json"
        names = (
            [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
            if count > 1
            else ["model.safetensors"]
        )
        for old in (index, self.folder / "model.safetensors", *self.folder.glob("model-*-of-*.safetensors")):
            old.unlink(missing_ok=True)
        for number, name in enumerate(names):
            self._unfinished(number).replace(self.folder / name)
        if count > 1:
            homes = {key: name for name, keys in zip(names, self.files) for key in keys}
            index.write_text(
                json.dumps({"metadata": {"total_size": self.size}, "weight_map": homes}, indent=2), "utf-8"
            )
        if self.is_pretrained:
            config = copy.deepcopy(self.model.config)
            config.architectures, config.dtype = [type(self.model).__name__], self.model.dtype
            config.save_pretrained(self.folder)
            if self.model.can_generate():
                self.model.generation_config.save_pretrained(self.folder)


def save_pretrained(program: Any, model: Any, trained: Collection[str], folder: Path, limit: int, team: Team) -> None:
    """The first rank writes, and holds one file's worth."""
    (prefix, part), is_first = _trained_part(model, trained), team.rank == 0
    team.from_first(lambda: folder.mkdir(parents=True, exist_ok=True))
    if hasattr(part, "get_base_model"):
        others = [name for name in trained if not re.search(r"lora_|modules_to_save|\.bias$", name)]
        require(not others, f"an adapter cannot hold '{next(iter(others), '')}', which is trained too, so use copy_to")
        adapter = dict(_gathered(program, model, trained, prefix, is_first))
        team.from_first(lambda: part.save_pretrained(str(folder), state_dict=adapter, save_embedding_layers=False))
        return
    files = _Folder(folder, part)
    with team.sharing_errors():
        for shard in _shards(_gathered(program, model, None, prefix, is_first), limit):
            if is_first:
                files.write(shard)
    team.from_first(files.finish)
