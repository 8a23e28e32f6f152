"""Finds each variable of a program among the tensors of a checkpoint, which may be of another layout or precision."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from .manifest import Manifest, Origin

if TYPE_CHECKING:
    from .checkpoints import Checkpoints

# In the name of a part of a packed weight, or of that part's state: where the part begins.
_START = re.compile(r":(\d+)(?=\w*$)")
_MASTER = "_fp32_master_0"


def _packed_name(name: str) -> str:
    return _START.sub("", name)


def _start(name: str) -> int | None:
    if found := _START.search(name):
        return int(found[1])
    return None


class Sources(NamedTuple):
    # For a variable that the checkpoint holds in the same shape, the tensor's name.
    alike: dict[str, str]
    # For one that is packed otherwise, the names of the packed tensor's parts in their order.
    repacked: dict[str, list[str]]
    faults: list[str]


def _preferred_names(plan: Manifest, name: str) -> list[str]:
    """A float32 weight and a master are the same thing."""
    if name.endswith(_MASTER):
        return [name, name.removesuffix(_MASTER)]
    if plan.variables[name].kind == "weight" and name not in plan.masters:
        return [name + _MASTER, name]
    return [name]


def other_name(name: str) -> str:
    """In a checkpoint, for a tensor that is no variable."""
    return f"@other/{name}"


def without(names: Iterable[str], left_out: Collection[str]) -> list[str]:
    """The parts of a packed tensor go with it."""
    return [name for name in names if _packed_name(name) not in left_out]


class Saved:
    """The tensors of one checkpoint."""

    def __init__(self, checkpoints: Checkpoints, path: Path) -> None:
        self.checkpoints = checkpoints
        self.path = path
        self.contents = checkpoints.contents(path)
        self.shapes = {name: tuple(entry.size) for name, entry in self.contents.tensors.items()}
        # For each packed tensor its parts in their order, and for any other itself.
        self.parts: dict[str, list[str]] = {}
        for name in sorted(self.shapes, key=lambda name: _start(name) or 0):
            self.parts.setdefault(_packed_name(name), []).append(name)

    def whole(self, name: str, shape: Sequence[int], parts: Sequence[str] = ()) -> Tensor | None:
        """A tensor's value, from all parts of the packed tensor that it is, or is a part of. All ranks call this."""
        entries = self.contents.tensors
        parts = parts or self.parts.get(name, ())
        tensors = {part: torch.empty(self.shapes[part], dtype=entries[part].properties.dtype) for part in parts}
        if not tensors:
            return None
        self.checkpoints.load(self.path, tensors)
        whole, *others = tensors.values()
        if others:
            dim = next(dim for dim, size in enumerate(shape) if size != whole.shape[dim])
            whole = torch.cat([whole, *others], dim)
        return Origin(name, tuple(whole.shape), _start(name)).part_of(whole, tuple(shape))


def find_sources(plan: Manifest, names: Collection[str], saved: Saved) -> Sources:
    shapes = saved.shapes
    parts = saved.parts
    elements: dict[str, int] = {}
    for name in names:
        packed = _packed_name(name)
        elements[packed] = elements.get(packed, 0) + math.prod(plan.variables[name].layout.shape)

    sources = Sources({}, {}, [])
    for name in names:
        shape = plan.variables[name].layout.shape
        source = next((one for one in _preferred_names(plan, name) if _packed_name(one) in parts), None)
        if source is None:
            sources.faults.append(f"it lacks '{name}'")
            continue
        own = parts[_packed_name(source)]
        has_same_elements = sum(math.prod(shapes[part]) for part in own) == elements[_packed_name(name)]
        # Experts get one more dimension, for their gate and their up matrix.
        is_repacked = source not in shapes or {len(shape), len(shapes[source])} == {3, 4}
        if shapes.get(source) == shape:
            sources.alike[name] = source
        elif shape == shapes[own[0]] == (1,):
            # Each part has the same power of a beta.
            sources.alike[name] = own[0]
        elif is_repacked and has_same_elements:
            sources.repacked[name] = own
        else:
            sources.faults.append(f"its '{name}' has another shape")
    return sources


def unused_tensors(sources: Sources, trained: Collection[str]) -> list[str]:
    """Those of the `trained` tensors of a checkpoint that the program has no place for."""

    def stem(name: str) -> str:
        return _packed_name(name).removesuffix(_MASTER)

    used = {stem(name) for name in (*sources.alike, *sources.repacked)}
    return [name for name in trained if stem(name) not in used]
