"""Finds out how `transformers` saves each weight, by running its conversions on tensors without memory."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ..stored_forms import Piece, strides_of

_ATEN: Any = torch.ops.aten


def _memory(x: Tensor) -> int:
    return x.untyped_storage()._cdata


class _KeepingViews(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.contiguous, Tensor.clone, torch.clone):
            return args[0]
        return (Tensor.reshape if func is Tensor.view else func)(*args, **kwargs or {})


class _NotingCopies(TorchDispatchMode):
    """For each new tensor, its parts and what is copied into each."""

    def __init__(self) -> None:
        super().__init__()
        self.copies: dict[int, list[tuple[Tensor, Tensor]]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        dim = args[1] if args[1:] else 0
        if func is _ATEN.clone.default:
            self.copies[_memory(result)] = [(result, args[0])]
        elif func is _ATEN.cat.default:
            self.copies[_memory(result)] = list(zip(result.split([x.shape[dim] for x in args[0]], dim), args[0]))
        elif func is _ATEN.stack.default:
            self.copies[_memory(result)] = list(zip(result.unbind(dim), args[0]))
        return result


def _rolled(pieces: Sequence[Piece]) -> list[Piece]:
    """Those of numbered experts become one."""
    groups: dict[Piece, list[Piece]] = {}
    for piece in pieces:
        groups.setdefault(piece._replace(key=re.sub(r"(.*\.)\d+\.", r"\1*.", piece.key), offset=0), []).append(piece)
    found: list[Piece] = []
    for form, group in groups.items():
        group.sort(key=lambda piece: piece.offset)
        first, step = group[0].offset, group[1].offset - group[0].offset if group[1:] else 0
        regular = [(form.key.replace("*", str(i)), first + i * step) for i in range(len(group))]
        is_regular = step and regular == [(piece.key, piece.offset) for piece in group]
        found += [form._replace(offset=first, copies=len(group), step=step)] if is_regular else group
    return found


def without_adapter(name: str) -> str:
    """A weight's name before `peft` wrapped its module, once for each adapted weight."""
    return name if ".lora_" in name else re.sub(r"\.base_layer(?=\.)", "", name)


def pretrained_parts(model: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The outermost models of `transformers`, each with what its weights' names begin with."""
    if any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__):
        yield prefix, model
    else:
        for name, child in model.named_children():
            yield from pretrained_parts(child, f"{prefix}{name}.")


def _stored_forms(prefix: str, model: Any) -> dict[str, list[Piece]]:
    from transformers.core_model_loading import revert_weight_conversion

    blanks = {name: torch.empty(x.shape, device="meta") for name, x in model.state_dict().items()}
    names, found = {_memory(x): prefix + name for name, x in blanks.items()}, dict[str, list[Piece]]()
    with _KeepingViews(), _NotingCopies() as noted:
        stored = revert_weight_conversion(model, {without_adapter(name): x for name, x in blanks.items()})
    for key, tensor in stored.items():
        shape = tuple(tensor.shape)
        parts = [(strides_of(shape), 0, tensor)]
        is_all = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
        if _memory(tensor) in noted.copies and is_all:
            parts = [
                (part.stride(), int(part.storage_offset()), source) for part, source in noted.copies[_memory(tensor)]
            ]
        for strides, offset, x in (part for part in parts if _memory(part[2]) in names):
            piece = Piece(prefix + key, shape, tuple(x.shape), strides, offset, x.stride(), int(x.storage_offset()))
            found.setdefault(names[_memory(x)], []).append(piece)
    sizes = {prefix + name: x.numel() for name, x in blanks.items()}
    is_whole = {
        name: sum(math.prod(piece.shape) for piece in found.get(name, ())) == size for name, size in sizes.items()
    }
    return {name: _rolled(found.get(name, ())) if is_whole[name] else [] for name in sizes}


def stored_forms(model: Any) -> dict[str, list[Piece]]:
    """A weight whose conversion does more than move elements has no pieces."""
    return {name: pieces for part in pretrained_parts(model) for name, pieces in _stored_forms(*part).items()}
