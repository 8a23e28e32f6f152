"""The model's layers, from the ops' `struct_name`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from ..dialects.opdef.operation import Op


def scopes_of(layer: str) -> list[list[str]]:
    names = [name for name in layer.split("/") if name]
    return [names[:depth] for depth in range(1, len(names) + 1)]


def repeated_layers(ops: Sequence[Op]) -> Callable[[str], tuple[str, ...] | None]:
    """From a `struct_name` to the outermost layer that differs from others only in its number, as Block_1 does."""
    scopes = {tuple(scope) for layer in {op.attr("struct_name", "") for op in ops} for scope in scopes_of(layer)}
    families: dict[tuple[str, ...], set[tuple[str, ...]]] = {}
    for scope in scopes:
        families.setdefault((*scope[:-1], scope[-1].rstrip("0123456789").rstrip("_.")), set()).add(scope)
    repeated = {scope for family in families.values() if len(family) > 1 for scope in family}
    return cache(lambda layer: next((tuple(s) for s in scopes_of(layer) if tuple(s) in repeated), None))


class Layer(NamedTuple):
    """`/model/layers_3/` is number 3 of the family `model.layers`."""

    family: str
    number: int


OUTSIDE = Layer("", 0)
LayerNamed = Callable[[str], Layer]


def layer_names(ops: Sequence[Op]) -> LayerNamed:
    """From a `struct_name` to its repeated layer, or `OUTSIDE`."""
    scope_of = repeated_layers(ops)

    @cache
    def named(struct_name: str) -> Layer:
        path = ".".join(scope_of(struct_name) or ())
        family = path.rstrip("0123456789")
        return Layer(family.rstrip("_.") or "layer", int(path[len(family) :][-9:] or 0)) if path else OUTSIDE

    return named
