"""Converts between xDSL's attributes and the plain values that passes work with.

Both directions are cached: building, hashing or comparing an xDSL attribute costs more than most passes
spend on an op.
"""

from __future__ import annotations

from typing import Any, cast

from xdsl.dialects import builtin
from xdsl.ir import Attribute

from ...core.caching import Memo
from ...core.diagnostics import PirError
from ..dist.attributes import WRAPPERS
from ..dist.syntax import Wrapper
from ..pir.types import Raw, RawAttr, dtype_of

_ATTRIBUTES = Memo[object, Attribute]()


def value_key(value: object) -> object:
    # 1, 1.0 and True are equal in Python, and so are 0.0 and -0.0.
    kind = type(value)
    if type(value) is tuple or type(value) is list:
        return tuple(map(value_key, value))
    return value if kind is str else (kind, repr(value) if kind is float else value)


def to_attribute(value: object) -> Attribute:
    if type(value) is not str and Attribute in type(value).__mro__:
        return cast(Attribute, value)
    key = value_key(value)
    found = _ATTRIBUTES.get(key)
    return _ATTRIBUTES.keep(key, _make_attribute(value)) if found is None else found


def from_attribute(attribute: Attribute) -> Any:
    """Arrays become tuples. An attribute with no plain value stays itself."""
    try:
        return attribute.plain_value  # pyright: ignore[reportAttributeAccessIssue]
    except AttributeError:
        object.__setattr__(attribute, "plain_value", _plain_value(attribute))
        return from_attribute(attribute)


def _make_attribute(value: Any) -> Attribute:
    if type(value) in WRAPPERS:
        return WRAPPERS[type(value)](value)
    if isinstance(value, Raw):
        return RawAttr(str(value))
    if isinstance(value, str):
        return builtin.StringAttr(value)
    if isinstance(value, bool):
        return builtin.IntegerAttr.from_bool(value)
    if isinstance(value, float):
        return builtin.FloatAttr(float(value), builtin.f64)
    if isinstance(value, tuple | list):
        return builtin.ArrayAttr(map(to_attribute, value))
    if hasattr(value, "item"):
        return to_attribute(value.item())
    if isinstance(value, int) and -(1 << 63) <= value < 1 << 63:
        return builtin.IntegerAttr(value, builtin.i64)
    raise PirError(f"{value!r} cannot be an attribute")


def _plain_value(attribute: Any) -> Any:
    if isinstance(attribute, RawAttr):
        return Raw(attribute.data)
    if isinstance(attribute, builtin.StringAttr | Wrapper):
        return attribute.data
    if isinstance(attribute, builtin.IntegerAttr):
        return bool(attribute.value.data) if attribute.type == builtin.i1 else attribute.value.data
    if isinstance(attribute, builtin.FloatAttr):
        return attribute.value.data
    if isinstance(attribute, builtin.ArrayAttr):
        return tuple(map(from_attribute, attribute.data))
    if isinstance(attribute, builtin.DenseArrayBase | builtin.DenseIntOrFPElementsAttr):
        return tuple(attribute.get_values())
    if isinstance(attribute, builtin.UnitAttr):
        return True
    return dtype_of(attribute) or attribute
