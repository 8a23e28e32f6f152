"""Symbolic sizes in text. A type has only `?` for each, as in MLIR, so an op says those that cannot be inferred."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument

from ...core.diagnostics import PirError
from ...core.sizes import Size, Symbol, size_of, sizes_in
from ...dialects.dist.tensors import DYNAMIC, Kind, Spec, specs_of
from ...dialects.opdef.operation import Op, kind_of, kinds_of, ops_of, retype, walk
from ...dialects.pir.module import layout_of, programs_of
from ...dialects.pir.sizes import attribute_sizes, feeds_in, has_dynamic_result, inferred_kinds, refined

RESULT_SIZES = "result_sizes"


def has_sizes_to_say(module: ModuleOp) -> bool:
    """Whether the symbols mean more than what each `?` does by itself."""
    sizes = list(sizes_in([layout_of(feed) for feed in feeds_in(module)]))
    if not sizes:
        return False
    if programs_of(module) or any(size != size_of(Symbol(size.symbols[0].name)) for size in sizes):
        return True
    return any(map(attribute_sizes, walk(ops_of(module.body.block))))


def _question_marks(kinds: Sequence[Kind]) -> list[Any]:
    sizes = (size for kind in kinds for spec in specs_of(kind) for size in spec.shape)
    return [size for size in sizes if size == DYNAMIC or isinstance(size, Size)]


def _filled(kind: Any, sizes: Iterator[Any]) -> Any:
    """With the next of the sizes for each `?`."""
    if isinstance(kind, tuple):
        return tuple(_filled(member, sizes) for member in kind)
    if kind is None:
        return None
    shape = list(kind.shape)
    for dim, size in enumerate(shape):
        if size == DYNAMIC or isinstance(size, Size):
            shape[dim] = next(sizes)
    return Spec(tuple(shape), kind.dtype, kind.dist)


def _infer(op: Op) -> None:
    # The verifier reports an op whose operands do not fit.
    with suppress(PirError):
        for result, kind in zip(op.results, inferred_kinds(op) or ()):
            retype(result, refined(kind_of(result), kind))


def unsaid_sizes(op: Op) -> list[Any]:
    """What the `?` in the op's results stand for, unless the reader would infer just that."""
    kinds = kinds_of(op.results)
    sizes = _question_marks(kinds)
    if not any(isinstance(size, Size) for size in sizes):
        return []
    if any(isinstance(operand, BlockArgument) for operand in op.operand_values):
        return sizes
    as_read = [_filled(kind, iter([DYNAMIC] * len(sizes))) for kind in kinds]
    twin = op.make(op.operand_values, as_read, op.attributes, op.location)
    if not op.regions:
        _infer(twin)
    twin.discard()
    if kinds_of(twin.results) == kinds:
        return []
    return sizes


def restore_sizes(module: ModuleOp) -> None:
    for op in walk(ops_of(module.body.block)):
        sizes = op.attr(RESULT_SIZES)
        if sizes is None:
            if has_dynamic_result(op):
                _infer(op)
            continue
        is_list = isinstance(sizes, tuple) and all(isinstance(size, int | Size) for size in sizes)
        if not is_list or len(sizes) != len(_question_marks(kinds_of(op.results))):
            raise PirError(f"{RESULT_SIZES} should list a #dist.size for each ? in the results", op)
        op.set_attr(RESULT_SIZES, None)
        remaining = iter(sizes)
        for result in op.results:
            retype(result, _filled(kind_of(result), remaining))
