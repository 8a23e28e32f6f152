"""Has `transformers` or `peft` write the trained model, and puts their files in place so that a kill loses nothing."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import json
import re
import tempfile
import uuid
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..core.diagnostics import PirError
from ..formats.torch.holding import held_by, like, swapped
from ..formats.torch.stored import pretrained_parts
from ..torch_runtime.manifest import listed
from .binding import Binding
from .split_tensors import whole_of

# What `torch.compile` adds to a layer's names.
_COMPILED = re.compile(r"\b_orig_mod\.")
_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"


def _trained_part(model: nn.Module, trained: Collection[str]) -> tuple[str, Any]:
    """Beside a frozen reference or teacher, only the model that has learnt is saved."""
    adapted = [
        (f"{name}.".lstrip("."), part) for name, part in model.named_modules() if hasattr(type(part), "get_base_model")
    ]
    for prefix, part in (*adapted, *pretrained_parts(model)):
        if all(name.startswith(prefix) for name in trained):
            return prefix, part
    return "", model


def _state_dict(part: nn.Module) -> dict[str, Tensor]:
    return {_COMPILED.sub("", name): tensor for name, tensor in part.state_dict().items()}


def _kept_by_adapters(part: Any, blanks: Mapping[int, Tensor]) -> set[int]:
    """`peft` picks from tensors without memory. The result has the ids of the real ones."""
    from peft import get_peft_model_state_dict

    owners = {blank.untyped_storage()._cdata: key for key, blank in blanks.items()}
    with swapped(held_by(part), blanks):
        picked = [get_peft_model_state_dict(part, _state_dict(part), adapter) for adapter in part.peft_config]
    storages = {x.untyped_storage()._cdata for tensors in picked for x in tensors.values()}
    return {owners[storage] for storage in storages & owners.keys()}


def _spooled(tensor: Tensor, folder: Path) -> Tensor:
    """The same values in a mapped file, which the system can drop from memory."""
    path = folder / uuid.uuid4().hex
    path.write_bytes(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return torch.from_file(str(path), size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)


def _write(part: Any, folder: Path, limit: int) -> None:
    state = _state_dict(part)
    if hasattr(type(part), "get_base_model"):
        part.save_pretrained(str(folder), state_dict=state)
    elif any(found is part for _, found in pretrained_parts(part)):
        part.save_pretrained(str(folder), state_dict=state, max_shard_size=limit)
    else:
        from huggingface_hub import save_torch_state_dict

        save_torch_state_dict(state, folder, max_shard_size=limit)


def _shards_in(folder: Path) -> set[str]:
    if not (folder / _INDEX).exists():
        return set()
    return {Path(name).name for name in json.loads((folder / _INDEX).read_text("utf-8"))["weight_map"].values()}


def _publish(written: Path, folder: Path) -> None:
    """One rename switches from the old weights to the new. Before it and after it, the folder loads."""
    old = _shards_in(folder)
    new = _shards_in(written)
    if old & new:
        index = json.loads((written / _INDEX).read_text("utf-8"))
        suffix = uuid.uuid4().hex[:6]
        names = {name: name.replace(".safetensors", f"-{suffix}.safetensors") for name in new}
        index["weight_map"] = {key: names[name] for key, name in index["weight_map"].items()}
        (written / _INDEX).write_text(json.dumps(index, indent=2), "utf-8")
        for name, unused in names.items():
            (written / name).rename(written / unused)
    outdated: list[str] = []
    if new:
        outdated = [_SINGLE, *old]
    elif (written / _SINGLE).exists():
        outdated = [_INDEX, *old]
    files = [path for path in sorted(written.rglob("*")) if path.is_file()]
    for path in sorted(files, key=lambda path: path.name in (_INDEX, _SINGLE)):
        target = folder / path.relative_to(written)
        target.parent.mkdir(exist_ok=True)
        path.replace(target)
    for name in outdated:
        (folder / name).unlink(missing_ok=True)


@torch.no_grad()
def save_pretrained(binding: Binding, trained: Collection[str], folder: Path, limit: int) -> None:
    """All ranks call this. Rank 0 writes, and keeps no more than `limit` bytes of the weights in its memory."""
    world = binding.world
    if world.is_dry_run:
        raise PirError("a dry run has no values to save")
    if faulty := binding.program.not_finite(binding.program.plan.names("weight")):
        raise FloatingPointError(f"the model is not saved, since these are not finite: {listed(faulty)}")
    prefix, part = _trained_part(binding.model, trained)
    held = {id(one.tensor): one for one in reversed(held_by(part)) if one.is_saved}
    dtypes = {key: binding.dtypes.get(prefix + one.name, one.tensor.dtype) for key, one in held.items()}
    values = {
        key: like(one.tensor, torch.empty(one.tensor.shape, dtype=dtypes[key], device="meta"))
        for key, one in held.items()
    }

    def choose() -> list[str]:
        kept: Collection[int] = held
        if getattr(part, "peft_config", None):
            kept = _kept_by_adapters(part, values)
        names = {one.name for key, one in held.items() if key in kept}
        if lost := [name for name in trained if name.removeprefix(prefix) not in names]:
            hint = "name them in the adapter's config, or save the merged model inside trainer.gathered()"
            raise PirError(f"an adapter cannot hold {listed(lost)}, which are trained too", hint=hint)
        if empty := [one.name for one in held.values() if one.name in names and one.tensor.is_meta]:
            raise PirError(f"nothing has given values to {listed(empty)}")
        return sorted(names)

    names = set(world.from_rank_0(choose))
    with ExitStack() as stack:

        def temporary_folder() -> Path:
            folder.mkdir(parents=True, exist_ok=True)
            return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".unfinished-", dir=folder)))

        work = world.from_rank_0(temporary_folder)
        in_memory = 0
        with world.sharing_errors():
            for key, one in held.items():
                if one.name not in names:
                    continue
                whole = one.tensor.detach()
                if hasattr(one.tensor, "device_mesh"):
                    whole = whole_of(one.tensor, world)
                if not world.leads:
                    continue
                whole = whole.to("cpu", dtypes[key])
                if whole.numel() and not (
                    type(one.tensor) in (Tensor, nn.Parameter) and whole.is_set_to(one.tensor.cpu())
                ):
                    in_memory += whole.nbytes
                    if in_memory > limit:
                        whole = _spooled(whole, work)
                values[key] = like(one.tensor, whole)

        def write() -> None:
            with swapped(held_by(part), values):
                _write(part, work / "files", limit)
            _publish(work / "files", folder)

        world.from_rank_0(lambda: (work / "files").mkdir())
        world.from_rank_0(write)
