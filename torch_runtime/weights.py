"""Finds a program's variables among the tensors of a model's files."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .manifest import Manifest, StoredPiece, as_tensor, shape_of

# What DistributedDataParallel, torch.compile, activation checkpointing and peft add to a name.
_WRAPPERS = re.compile(
    r"^(module\.|_orig_mod\.|base_model\.model\.)+"
    r"|\.(_orig_mod|_checkpoint_wrapped_module|original_module|modules_to_save|default)(?=\.|$)"
    # The adapters of one module's weights are nested, and differ only in their depth.
    r"|\.base_layer(?=\.)(?!.*\.lora_)"
)
# What the tensors beside a quantized weight are called.
_SCALES = re.compile(r"weight_(scale|zero_point).*|scales?|SCB|absmax")


def _unwrapped(name: str) -> str:
    name = _WRAPPERS.sub("", name)
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


def _end_of(piece: StoredPiece) -> int:
    """Where the piece's elements end in the variable."""
    return piece.offset + 1 + sum((size - 1) * stride for size, stride in zip(piece.shape, piece.strides))


class _Assembled:
    """A variable that the files hold in another form. A box of it reads only the pieces that lie in its rows."""

    def __init__(self, shape: tuple[int, ...], pieces: Sequence[tuple[StoredPiece, Any]]) -> None:
        self.shape = shape
        self.pieces = pieces

    def _elements(self, low: int, high: int) -> Tensor:
        needed = [(piece, stored) for piece, stored in self.pieces if piece.offset < high and _end_of(piece) > low]
        start = min([low, *(piece.offset for piece, _ in needed)])
        end = max([high, *(_end_of(piece) for piece, _ in needed)])
        flat = torch.empty(0)
        for piece, stored in needed:
            tensor = as_tensor(stored[...]).clone(memory_format=torch.contiguous_format)
            if not flat.numel():
                flat = tensor.new_empty(end - start)
            source = tensor.as_strided(piece.shape, piece.stored_strides, piece.stored_offset)
            flat.as_strided(piece.shape, piece.strides, piece.offset - start).copy_(source)
        return flat[low - start : high - start]

    def __getitem__(self, box: Any) -> Tensor:
        if box is ...:
            return self._elements(0, math.prod(self.shape)).view(self.shape)
        rows = box[0]
        row_size = math.prod(self.shape[1:])
        elements = self._elements(rows.start * row_size, rows.stop * row_size)
        return elements.view(rows.stop - rows.start, *self.shape[1:])[:, *box[1:]]


class Lookup:
    """The files of a base model fit one with a head, whose names have one more part in front, and the reverse."""

    def __init__(self, plan: Manifest, tensors: Mapping[str, Any], only: Collection[str] | None = None) -> None:
        """`only` limits the variables that are looked for."""
        self.plan = plan
        self.tensors = tensors
        self.names = list(dict.fromkeys(v.name for v in plan.variables.values() if only is None or v.name in only))
        self.used: set[str] = set()
        self.keys = {_unwrapped(key): key for key in tensors}
        self.our_prefix, self.their_prefix = self._best_prefixes()

    def _best_prefixes(self) -> tuple[str, str]:
        """What to take off the program's names, and what to put before them, so that most are found."""
        names = [name for name in self.names if self.plan.variables[name].kind == "weight"]
        for name in self.names:
            names += self.plan.aliases.get(name, ())
            names += [piece[0] for way in self.plan.stored.get(name, ()) for piece in way]
        names = list(map(_unwrapped, names))
        choices = [("", "")]
        for prefix in sorted({name.partition(".")[0] + "." for name in (*names, *self.keys) if "." in name}):
            choices += [(prefix, ""), ("", prefix)]
        return max(choices, key=lambda pair: sum(pair[1] + name.removeprefix(pair[0]) in self.keys for name in names))

    def _key(self, name: str) -> str | None:
        if name in self.tensors:
            return name
        plain = _unwrapped(name)
        return self.keys.get(self.their_prefix + plain.removeprefix(self.our_prefix)) or self.keys.get(plain)

    def _assembled(self, name: str, way: Sequence[Sequence[Any]]) -> _Assembled | None:
        pieces: list[StoredPiece] = []
        for piece in (StoredPiece(*row) for row in way):
            for copy in range(piece.copies):
                key = self._key(piece.key.replace("*", str(copy)))
                if key is None or shape_of(self.tensors[key]) != piece.stored_shape:
                    return None
                pieces.append(piece._replace(key=key, offset=piece.offset + copy * piece.step))
        self.used.update(piece.key for piece in pieces)
        shape = self.plan.variables[name].layout.shape
        return _Assembled(shape, [(piece, self.tensors[piece.key]) for piece in pieces])

    def _variable(self, name: str, is_file: bool) -> Any:
        key = next(filter(None, map(self._key, (name, *self.plan.aliases.get(name, ())))), None)
        fits = key is not None and shape_of(self.tensors[key]) == self.plan.variables[name].layout.shape
        # A square weight may be stored transposed under its own name, so for a file the stored forms come first.
        if is_file or not fits:
            for way in self.plan.stored.get(name, ()):
                if not way:
                    raise ValueError(f"files hold '{name}' in a form that only transformers reads; load its state_dict")
                if found := self._assembled(name, way):
                    return found
        if key is None:
            return None
        self.used.add(key)
        return self.tensors[key]

    def variables(self, is_file: bool) -> dict[str, Any]:
        return {name: found for name in self.names if (found := self._variable(name, is_file)) is not None}

    def refuse_quantized(self, found: Mapping[str, Any]) -> None:
        layers = {key.removesuffix(".weight") for key in self.used if key.endswith(".weight")}
        for key in self.tensors.keys() - self.used:
            layer, _, last = key.rpartition(".")
            if _SCALES.fullmatch(last) and layer.removesuffix(".weight") in layers:
                raise ValueError(f"the checkpoint is quantized, as '{key}' shows, so dequantize it first")
        for name, tensor in found.items():
            is_integral = hasattr(tensor, "get_dtype") and tensor.get_dtype()[0] in "IU"
            if is_integral and self.plan.variables[name].layout.dtype.is_floating_point:
                raise ValueError(f"'{name}' is stored as {tensor.get_dtype()}, so dequantize the checkpoint first")


def _safetensors_at(path: Path) -> list[Path]:
    """A folder's index says which of its files count."""
    index = path / "model.safetensors.index.json"
    if index.exists():
        return [path / name for name in sorted(set(json.loads(index.read_text("utf-8"))["weight_map"].values()))]
    if path.is_dir():
        return sorted(path.glob("*.safetensors")) or [path / "*.safetensors"]
    return [path]


def opened_safetensors(path: Path, stack: ExitStack) -> dict[str, Any]:
    """The tensors of a file or a folder. Nothing is read until a part is asked for."""
    from safetensors import SafetensorError, safe_open

    files = _safetensors_at(path)
    if missing := [str(file) for file in files if not file.exists()]:
        raise FileNotFoundError(f"there is no {', '.join(missing)}")
    tensors: dict[str, Any] = {}
    for file in files:
        try:
            opened = stack.enter_context(safe_open(file, "pt"))
        except SafetensorError as error:
            raise ValueError(f"{file} is damaged: {error}") from None
        for key in list(opened.keys()):
            if key in tensors:
                raise ValueError(f"two files of {path} hold '{key}', and no index says which counts")
            tensors[key] = opened.get_slice(key)
    return tensors
