"""The dialects as xDSL `Dialect`s, and a context that knows them."""

from __future__ import annotations

from functools import partial

from xdsl.context import Context
from xdsl.dialects import get_all_dialects
from xdsl.ir import Attribute, Dialect

from .dist import attributes as dist
from .opdef.catalog import known_definitions
from .opdef.classes import class_for
from .pir import types as pir

DIALECT_ATTRIBUTES: dict[str, list[type[Attribute]]] = {"dist": dist.ATTRIBUTES, "pir": pir.ATTRIBUTES, "pd_op": []}


def dialect(name: str) -> Dialect:
    ops = [class_for(found) for found in known_definitions() if found.dialect == name]
    return Dialect(name, list(ops), DIALECT_ATTRIBUTES[name])


def new_context(with_ops: bool = True) -> Context:
    """Our dialects and xDSL's own, each loaded on first use. Our reader finds our ops itself."""
    context = Context(allow_unregistered=with_ops)
    for name, load in get_all_dialects().items():
        context.register_dialect(name, load)
    for name, attributes in DIALECT_ATTRIBUTES.items():
        context.register_dialect(name, partial(dialect, name) if with_ops else partial(Dialect, name, [], attributes))
    context.load_registered_dialect("builtin")
    return context
