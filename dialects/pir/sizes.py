"""The symbols of a program: where it has them, and the program for other values of them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute

from ...core.diagnostics import PirError
from ...core.sizes import Size, Symbol, as_linear, sizes_in, substituted, symbols_in
from ..dist.tensors import DYNAMIC, Kind, Spec, specs_of
from ..dist.tiles import Offset
from ..opdef.calls import call_of, inferred_results
from ..opdef.operation import Op, kind_of, ops_of, retype, walk
from ..opdef.schema import NotConstant
from ..opdef.values import from_attribute, to_attribute
from .module import bodies_of, body_ops, clone_module, is_variable, layout_of, main_blocks, name_of

Values = Mapping[Symbol, Any]


def feeds_in(module: ModuleOp) -> list[Op]:
    ops = (op for block in main_blocks(module) for op in body_ops(block))
    return [op for op in ops if op.definition.declares and not is_variable(op)]


def symbols_of(module: ModuleOp) -> list[Symbol]:
    """Every symbol is read from some feed."""
    return symbols_in([layout_of(feed) for feed in feeds_in(module)])


def attribute_sizes(op: Op) -> list[Size]:
    return list(sizes_in([from_attribute(attribute) for attribute in op.attributes.values()]))


def _with_values(value: Any, values: Values) -> Any:
    if isinstance(value, Spec):
        return Spec(_with_values(value.shape, values), value.dtype, value.dist)
    if isinstance(value, Offset):
        return replace(value, size=substituted(value.size, values), plus=substituted(value.plus, values))
    if isinstance(value, tuple):
        return tuple(_with_values(item, values) for item in value)
    return substituted(value, values)


def substitute(module: ModuleOp, values: Values) -> None:
    """Puts numbers or other sizes in the place of some symbols."""
    kinds: dict[Kind, Kind] = {}
    # The attributes go by their ids, so each entry keeps its key alive.
    attributes: dict[int, tuple[Attribute, Attribute]] = {}
    for op in walk(ops_of(module.body.block)):
        for value in (*op.results, *(argument for body in bodies_of(op) for argument in body.args)):
            kind = kind_of(value)
            if kind not in kinds:
                kinds[kind] = _with_values(kind, values)
            retype(value, kinds[kind])
        for name, old in op.attributes.items():
            if id(old) not in attributes:
                new = old
                if symbols_in(from_attribute(old)):
                    new = to_attribute(_with_values(from_attribute(old), values))
                attributes[id(old)] = (old, new)
            op.attributes[name] = attributes[id(old)][1]


def with_values(module: ModuleOp, values: Values) -> ModuleOp:
    copy = clone_module(module)
    substitute(copy, values)
    return copy


def at_example(module: ModuleOp) -> ModuleOp:
    """The program that an estimate is of. One without symbols is returned as it is."""
    symbols = symbols_of(module)
    if not symbols:
        return module
    return with_values(module, {symbol: symbol.example for symbol in symbols})


def values_for(feeds: Iterable[Op], shapes: Mapping[str, Sequence[int]]) -> dict[Symbol, Any]:
    """Those at which the feeds have these global shapes."""
    given = [
        (feed, dim, declared, size)
        for feed in feeds
        for dim, (declared, size) in enumerate(zip(layout_of(feed).shape, shapes.get(name_of(feed), ())))
        if isinstance(declared, Size) and size != DYNAMIC
    ]
    values: dict[Symbol, Any] = {}
    for feed, dim, declared, size in given:
        if not (linear := as_linear(declared)) or linear[0] in values:
            continue
        symbol, factor, constant = linear
        value = values[symbol] = (size - constant) // factor
        if value * factor + constant != size:
            raise _wrong_size(feed, dim, size, f"{declared} for a whole number {symbol.name}")
        if not symbol.least <= value <= symbol.most:
            raise _wrong_size(feed, dim, size, " to ".join(map(str, declared.bounds)))
    for feed, dim, declared, size in given:
        needed = substituted(declared, values)
        if needed != size:
            raise _wrong_size(feed, dim, size, f"{needed}, to fit the other sizes")
    return values


def _wrong_size(feed: Op, dim: int, size: int, needed: str) -> PirError:
    message = f"dimension {dim} of '{name_of(feed)}' is {size}, but the program needs {needed}"
    return PirError(message, feed, "for other sizes, give them to --set-shapes before any other pass")


def refined(declared: Any, inferred: Any) -> Any:
    """The declared kind, with the inferred sizes where it has dynamic ones."""
    if isinstance(declared, tuple):
        return tuple(map(refined, declared, inferred))
    if not declared or not inferred or declared.is_known or declared.ndim != inferred.ndim:
        return declared
    sizes = list(declared.shape)
    for dim, size in enumerate(inferred.shape):
        if sizes[dim] == DYNAMIC:
            sizes[dim] = size
    return Spec(tuple(sizes), declared.dtype, declared.dist)


def inferred_kinds(op: Op) -> list[Kind] | None:
    """What the operands and attributes say of the results. A loop may change a value's size, so it says nothing."""
    if op.regions or not op.definition.is_known:
        return None
    try:
        return inferred_results(call_of(op))
    except NotConstant:
        return None


def has_dynamic_result(op: Op) -> bool:
    return not all(spec.is_known for result in op.results for spec in specs_of(kind_of(result)))
