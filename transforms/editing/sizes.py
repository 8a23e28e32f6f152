"""Gives the dynamic sizes of a program's feeds numbers or symbols, and infers every other size from them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from ...core.diagnostics import PirError
from ...core.sizes import Size, Symbol, Undecided, as_linear, divides, size_of, substituted, symbols_in
from ...dialects import pd_op
from ...dialects.dist.placement import splitting_axes
from ...dialects.dist.tensors import DYNAMIC, Spec, specs_of
from ...dialects.opdef.calls import constant_of
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, kind_of, retype, spec_of
from ...dialects.pd_op.shapes import UnequalSizes, same_shape
from ...dialects.pir.module import body_ops, layout_of, main_blocks, name_of, programs_of, set_body, without_dead_ops
from ...dialects.pir.sizes import feeds_in, has_dynamic_result, inferred_kinds, refined, substitute, values_for

Shapes = Mapping[str, Sequence[int]]
_REARRANGING = ("stack", "concat", "reshape", "unsqueeze", "squeeze", "cast", "assign")
_ARITHMETIC = {
    "add": lambda x, y: x + y,
    "subtract": lambda x, y: x - y,
    "multiply": lambda x, y: x * y,
    "floor_divide": lambda x, y: x // y,
}


def _computed_sizes(op: Op, known: Mapping[SSAValue, tuple[int, ...]]) -> tuple[int, ...] | None:
    """Follows the small integer arithmetic by which a model builds a shape from another's."""
    operands = op.operand_values
    name = op.name.removeprefix("pd_op.")
    if name in ("shape", "shape64"):
        if not spec_of(operands[0]).is_known:
            return None
        return spec_of(operands[0]).shape
    if not any(value in known for value in operands):
        return None
    elements: Any = [known.get(value) or constant_of(value) for value in operands]
    if None in elements or any(spec.is_float for spec in specs_of(kind_of(op.results[0]))):
        return None
    if op.definition.packs:
        return tuple(number for member in elements for number in member)
    if name in _REARRANGING:
        return elements[0]
    if name == "slice" and spec_of(operands[0]).ndim == 1:
        return elements[0][elements[1][0] : elements[2][0]]
    if isinstance(op, pd_op.ScaleOp) and op.bias_after_scale and elements[1][0] % 1 == op.bias % 1 == 0:
        return tuple(number * int(elements[1][0]) + int(op.bias) for number in elements[0])
    if name in _ARITHMETIC and len(elements[0]) == len(elements[1]):
        return tuple(map(_ARITHMETIC[name], *elements))
    return None


def _infer_again(op: Op) -> None:
    try:
        for result, kind in zip(op.results, inferred_kinds(op) or ()):
            for declared, inferred in zip(specs_of(kind_of(result)), specs_of(kind)):
                # A symbol must be what the program declares in its place.
                same_shape(declared.shape, inferred.shape)
            retype(result, refined(kind_of(result), kind))
    except UnequalSizes as unequal:
        raise unequal.located(op) from None
    except Undecided:
        # The result keeps its dynamic size.
        return
    except PirError as error:
        raise PirError(f"{op.name}: with the given sizes, {error.message}", op) from None


def _declare(op: Op, shape: Sequence[int]) -> None:
    spec = spec_of(op.results[0])
    if len(shape) != spec.ndim or any(old not in (new, DYNAMIC) for old, new in zip(spec.shape, shape)):
        raise PirError(f"'{name_of(op)}' is declared as {spec.plain}, so it cannot have shape {list(shape)}", op)
    retype(op.results[0], Spec(tuple(shape), spec.dtype, spec.dist))
    if "shape" in op.attributes:
        op.set_attr("shape", tuple(shape))


def _infer_block(block: Block, shapes: Shapes) -> None:
    """A setting that is worked out from shapes becomes a constant."""
    known: dict[SSAValue, tuple[int, ...]] = {}
    for op in body_ops(block):
        if op.definition.declares and name_of(op) in shapes and "layout" not in op.attributes:
            _declare(op, shapes[name_of(op)])
        b = Emitter().like(op)
        for index, (port, value) in enumerate(zip(op.definition.operands, op.operand_values)):
            if port.mark == "ints" and value in known:
                op.set_operand(index, b.operand(port, known[value]))
            elif port.is_setting and value in known:
                op.set_operand(index, b.operand(port, known[value][0]))
        op.put_before(b.ops)
        if op.results and not op.regions:
            _infer_again(op)
            if (sizes := _computed_sizes(op, known)) is not None:
                known[op.results[0]] = sizes

    def was_a_setting(op: Op) -> bool:
        return not op.operand_values or any(result in known for result in op.results)

    set_body(block, without_dead_ops(body_ops(block), was_a_setting))


def set_shapes(module: ModuleOp, shapes: Shapes) -> None:
    """The shapes are global, and go by the names of the feeds."""
    if values := values_for(feeds_in(module), shapes):
        substitute(module, values)
    for block in main_blocks(module):
        _infer_block(block, shapes)


def _solved(unequal: UnequalSizes) -> dict[Symbol, Any]:
    """The value of one symbol at which the two sizes are equal. The symbol that was named first stays."""
    difference = unequal.first - unequal.second
    for symbol in sorted(symbols_in(difference), key=lambda symbol: (len(symbol.name), symbol.name), reverse=True):
        rest = substituted(difference, {symbol: 0})
        linear = as_linear(difference - rest)
        if linear and divides(linear[1], rest):
            return {symbol: -rest // linear[1]}
    raise unequal


def _name_dynamic_sizes(module: ModuleOp, feeds: Sequence[Op]) -> None:
    """Each `?` of a feed is a symbol of its own, until an op needs it to equal another size."""
    taken = {symbol.name for symbol in symbols_in([layout_of(feed) for feed in feeds])}
    names = (name for number in itertools.count() if (name := f"n{number}") not in taken)
    shapes: dict[str, list[int]] = {}
    for feed in feeds:
        if name_of(feed) not in shapes:
            shape = shapes[name_of(feed)] = list(layout_of(feed).shape)
            for dim, size in enumerate(shape):
                if size == DYNAMIC:
                    shape[dim] = size_of(Symbol(next(names)))
        _declare(feed, shapes[name_of(feed)])
    while True:
        try:
            return _infer_block(module.body.block, {})
        except UnequalSizes as unequal:
            substitute(module, _solved(unequal))


def _factor_for(spec: Spec) -> tuple[Symbol, int] | None:
    """A symbol, and what it must be a multiple of for the shards to be even."""
    for dim, size in enumerate(spec.shape):
        if spec.dist is None or not isinstance(size, Size):
            continue
        ways = math.prod(spec.dist.mesh.shape[axis] for axis in splitting_axes(spec.dist.placements, dim))
        if divides(ways, size):
            continue
        factor = ways // math.gcd(ways, size.terms[0][1])
        for symbol in size.symbols:
            if divides(ways, substituted(size, {symbol: factor * size_of(symbol)})):
                return symbol, factor
    return None


def as_multiple(symbol: Symbol, factor: int) -> Any:
    """The size that takes those of the symbol's values that are multiples of the factor."""
    least = -(-symbol.least // factor)
    most = symbol.most
    if most != Symbol(symbol.name).most:
        most //= factor
    if most < least:
        raise PirError(f"no value of {symbol.declaration()} is a multiple of {factor}")
    return factor * size_of(Symbol(symbol.name, least, most, -(-symbol.example // factor)))


def _split_evenly(module: ModuleOp) -> None:
    """A symbol that a placement splits becomes a multiple of the ranks that split it."""
    while True:
        ops = body_ops(module.body.block)
        specs = dict.fromkeys(spec for op in ops for result in op.results for spec in specs_of(kind_of(result)))
        found = next(filter(None, map(_factor_for, specs)), None)
        if found is None:
            return
        substitute(module, {found[0]: as_multiple(*found)})


def settle_sizes(module: ModuleOp) -> None:
    """Afterwards, a size is dynamic only if it depends on the data or on a loop."""
    if programs_of(module):
        return
    feeds = feeds_in(module)
    if all(spec.is_static for feed in feeds for spec in specs_of(kind_of(feed.results[0]))):
        return
    if any(map(has_dynamic_result, body_ops(module.body.block))):
        _name_dynamic_sizes(module, feeds)
    _split_evenly(module)
