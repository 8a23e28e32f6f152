"""Finds each variable of a program among the tensors of a checkpoint, which may be of another layout or precision."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from .manifest import Manifest, Origin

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


def find_sources(plan: Manifest, names: Collection[str], shapes: Mapping[str, tuple[int, ...]]) -> Sources:
    """`shapes` are those of the checkpoint's tensors."""
    parts: dict[str, list[str]] = {}
    for saved in sorted(shapes, key=lambda saved: _start(saved) or 0):
        parts.setdefault(_packed_name(saved), []).append(saved)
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


def repacked(name: str, shape: tuple[int, ...], parts: list[Tensor]) -> Tensor:
    """The variable's value, from all parts of the packed tensor that it is, or is a part of."""
    whole = parts[0]
    if len(parts) > 1:
        dim = next(dim for dim, size in enumerate(shape) if size != whole.shape[dim])
        whole = torch.cat(parts, dim)
    return Origin(name, tuple(whole.shape), _start(name)).part_of(whole, shape)
