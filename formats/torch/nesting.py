"""A nested batch as a flat one, in which a tensor's name is its path, as `images.0`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_flatten_with_path, tree_unflatten

from ...core.diagnostics import PirError

# What ends the key under which a flat batch holds the structure of a nested value.
_STRUCTURE = ".<structure>"


def is_structure(key: str) -> bool:
    return key.endswith(_STRUCTURE)


def _step(entry: Any) -> Any:
    return next(getattr(entry, name) for name in ("idx", "key", "name") if hasattr(entry, name))


def flattened(batch: Mapping[str, Any]) -> dict[str, Any]:
    """A flat batch stays as it is."""
    flat: dict[str, Any] = {}
    for key, value in batch.items():
        if torch.is_tensor(value) or is_structure(key):
            flat[key] = value
            continue
        if isinstance(value, Mapping):
            value = dict(value)
        leaves, structure = tree_flatten(value)
        if any(isinstance(leaf, np.ndarray) for leaf in leaves):
            raise PirError(f"'{key}' holds an array, which would become a constant", hint="make it a tensor")
        if not any(map(torch.is_tensor, leaves)):
            flat[key] = batch[key]
            continue
        names = [
            ".".join([key, *(str(_step(entry)) for entry in path)]) for path, _ in tree_flatten_with_path(value)[0]
        ]
        flat |= dict(zip(names, leaves))
        flat[key + _STRUCTURE] = (names, structure)
    return flat


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    batch = dict(flat)
    for key in flat:
        if is_structure(key):
            names, structure = batch.pop(key)
            batch[key.removesuffix(_STRUCTURE)] = tree_unflatten([batch.pop(name) for name in names], structure)
    return batch
