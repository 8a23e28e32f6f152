"""Finds a program's variables among the tensors of a checkpoint."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .plan import Piece, Plan, as_tensor

# What DistributedDataParallel, torch.compile, activation checkpointing and peft add to a name.
WRAPPERS = re.compile(
    r"^(module\.|_orig_mod\.|base_model\.model\.)+"
    r"|\.(_orig_mod|_checkpoint_wrapped_module|original_module|modules_to_save|default)(?=\.|$)"
    # The adapters of one module's weights are nested, and differ only in their depth.
    r"|\.base_layer(?=\.)(?!.*\.lora_)"
)


def unwrapped(name: str) -> str:
    return (
        WRAPPERS.sub("", name)
        .replace("LayerNorm.gamma", "LayerNorm.weight")
        .replace("LayerNorm.beta", "LayerNorm.bias")
    )


def shape_of(stored: Any) -> tuple[int, ...]:
    return tuple(stored.get_shape() if hasattr(stored, "get_shape") else getattr(stored, "shape", ()))


class Assembled:
    """A variable that a checkpoint holds in another form. A box of it reads only the pieces that lie in its rows."""

    def __init__(self, shape: tuple[int, ...], parts: Sequence[tuple[Piece, Any]]) -> None:
        self.shape, self.parts = shape, parts

    def __getitem__(self, box: Any) -> Tensor:
        box = box if isinstance(box, tuple) else tuple(slice(0, size) for size in self.shape)
        row = math.prod(self.shape[1:])
        low, high = (box[0].start * row, box[0].stop * row) if box else (0, 1)
        ends = (p.offset + 1 + sum((n - 1) * s for n, s in zip(p.shape, p.strides)) for p, _ in self.parts)
        needed = [(p, stored, end) for (p, stored), end in zip(self.parts, ends) if p.offset < high and end > low]
        start, end = min([low, *(p.offset for p, *_ in needed)]), max([high, *(end for *_, end in needed)])
        flat = None
        for p, stored, _ in needed:
            tensor = as_tensor(stored[...]).clone(memory_format=torch.contiguous_format)
            flat = tensor.new_empty(end - start) if flat is None else flat
            source = tensor.as_strided(p.shape, p.stored_strides, p.stored_offset)
            flat.as_strided(p.shape, p.strides, p.offset - start).copy_(source)
        rows = torch.empty(0) if flat is None else flat[low - start : high - start]
        return rows.view(box[0].stop - box[0].start, *self.shape[1:])[:, *box[1:]] if box else rows.view(())


class Lookup:
    """A checkpoint of a base model fits one with a head, whose names have one more part in front, and the reverse."""

    def __init__(self, plan: Plan, tensors: Mapping[str, Any]) -> None:
        self.plan, self.tensors, self.used = plan, tensors, set[str]()
        self.keys = {unwrapped(key): key for key in tensors}
        names = [unwrapped(v.name) for v in plan.variables.values() if v.kind == "weight"]
        names += [unwrapped(piece[0]) for ways in plan.stored.values() for way in ways for piece in way]
        names += [unwrapped(alias) for aliases in plan.aliases.values() for alias in aliases]
        prefixes = {name.partition(".")[0] + "." for name in (*names, *self.keys) if "." in name}
        shifts = [("", ""), *(pair for prefix in sorted(prefixes) for pair in ((prefix, ""), ("", prefix)))]
        counts = [sum(theirs + name.removeprefix(ours) in self.keys for name in names) for ours, theirs in shifts]
        self.ours, self.theirs = shifts[counts.index(max(counts))]

    def key(self, name: str) -> str | None:
        plain = unwrapped(name)
        shifted = self.theirs + plain.removeprefix(self.ours)
        return name if name in self.tensors else self.keys.get(shifted) or self.keys.get(plain)

    def _assembled(self, name: str, way: Sequence[Sequence[Any]]) -> Assembled | None:
        pieces = [
            piece._replace(key=self.key(piece.key.replace("*", str(i))) or "", offset=piece.offset + i * piece.step)
            for piece in (Piece(*row) for row in way)
            for i in range(piece.copies)
        ]
        if not all(piece.key and shape_of(self.tensors[piece.key]) == piece.stored_shape for piece in pieces):
            return None
        self.used.update(piece.key for piece in pieces)
        return Assembled(self.plan.variables[name].layout.shape, [(p, self.tensors[p.key]) for p in pieces])

    def variable(self, name: str, is_file: bool) -> Any:
        """A square weight may be stored transposed under its own name, so for a file the stored forms come first."""
        key = next(filter(None, map(self.key, (name, *self.plan.aliases.get(name, ())))), None)
        if is_file or key is None or shape_of(self.tensors[key]) != self.plan.variables[name].layout.shape:
            for way in self.plan.stored.get(name, ()):
                if not way:
                    raise ValueError(
                        f"files hold '{name}' in a form that only transformers reads, so load its state_dict"
                    )
                if found := self._assembled(name, way):
                    return found
        self.used.update(filter(None, [key]))
        return None if key is None else self.tensors[key]

    def variables(self, is_file: bool) -> dict[str, Any]:
        names = dict.fromkeys(variable.name for variable in self.plan.variables.values())
        return {name: found for name in names if (found := self.variable(name, is_file)) is not None}

    def refuse_quantized(self) -> None:
        stems = {key.removesuffix(".weight"): key for key in self.used if key.endswith(".weight")}
        for key in self.tensors.keys() - self.used:
            stem, _, last = key.rpartition(".")
            if (
                re.fullmatch(r"weight_(scale|zero_point).*|scales?|SCB|absmax", last)
                and stem.removesuffix(".weight") in stems
            ):
                raise ValueError(f"the checkpoint is quantized, as '{key}' shows, so dequantize it first")


def opened_safetensors(path: Path, stack: ExitStack) -> dict[str, Any]:
    """Of a file or a folder, whose index says which files count. Nothing is read until a part is asked for."""
    from safetensors import SafetensorError, safe_open

    index, paths = (
        path / "model.safetensors.index.json",
        sorted(path.glob("*.safetensors")) if path.is_dir() else [path],
    )
    if index.exists():
        paths = [path / name for name in sorted(set(json.loads(index.read_text("utf-8"))["weight_map"].values()))]
    if missing := [str(one) for one in paths if not one.exists()] if paths else [f"{path}/*.safetensors"]:
        raise FileNotFoundError(f"there is no {', '.join(missing)}")
    tensors: dict[str, Any] = {}
    for one in paths:
        try:
            file = stack.enter_context(safe_open(one, "pt"))
        except SafetensorError as error:
            raise ValueError(f"{one} is damaged: {error}") from None
        for key in list(file.keys()):
            if key in tensors:
                raise ValueError(f"two files of {path} hold '{key}', and no index says which counts")
            tensors[key] = file.get_slice(key)
    return tensors


def put_part(plan: Plan, name: str, part: Tensor, whole: Tensor) -> None:
    """For a weight `<name>:<start>`, which is a part of a packed one."""
    piece = Piece(*plan.stored[name][0][0])
    dim = next((dim for dim, size in enumerate(piece.shape) if size != whole.shape[dim]), 0)
    whole.narrow(dim, int(name.rpartition(":")[2]), piece.shape[dim]).copy_(part)


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (f", and {len(names) - 8} others" if names[8:] else "")
