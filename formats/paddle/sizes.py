"""Paddle has no symbols: a size is -1 in a type, and a program that needs its value reads it from a tensor."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from xdsl.ir import Block

from ...core.diagnostics import PirError
from ...core.sizes import Size, Symbol, as_linear, symbols_in
from ...core.sizes.polynomials import Atom, Quotient
from ...dialects import pd_op
from ...dialects.dist.tensors import DYNAMIC, Kind, Spec, is_fixed
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, kind_of, producer, replace_uses, retype, spec_of, walk
from ...dialects.opdef.terms import Term
from ...dialects.pir.module import body_ops, set_body, without_dead_ops

# Paddle's own program does not hold these.
_OURS = ("layout", "src", "dst")


def with_minus_ones(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size if is_fixed(size) else DYNAMIC for size in shape)


def _erased(kind: Any) -> Kind:
    if isinstance(kind, tuple):
        return tuple(map(_erased, kind))  # pyright: ignore[reportReturnType]
    return kind and Spec(with_minus_ones(kind.shape), kind.dtype, kind.dist)


class _SizeReader:
    def __init__(self) -> None:
        self.b = Emitter()
        # For each size, the latest tensor that has it, and in which dimension.
        self.holders: dict[Size, tuple[Term, int]] = {}

    def note(self, op: Op) -> None:
        for result in op.results:
            if isinstance(kind_of(result), Spec):
                for dim, size in enumerate(spec_of(result).shape):
                    if isinstance(size, Size):
                        self.holders[size] = (Term(self.b, result), dim)

    def _atom(self, atom: Atom) -> Term:
        if isinstance(atom, Quotient):
            return self.size(atom.top) / self.size(atom.bottom)
        if not isinstance(atom, Symbol):
            return self.size(atom.first).minimum(self.size(atom.second))
        for size in reversed(self.holders):
            linear = as_linear(size)
            if linear and linear[0] is atom:
                return (self.size(size) - linear[2]) / linear[1]
        raise PirError(f"no tensor here has the size {atom.name}", hint="fix it with --set-shapes")

    def size(self, size: Any) -> Term:
        """As a vector of one element."""
        if not isinstance(size, Size):
            return Term(self.b, self.b.constant(size, "int64", (1,)))
        if size in self.holders:
            x, dim = self.holders[size]
            return x.shape64().part(0, dim, 1)
        terms = [functools.reduce(Term.__mul__, map(self._atom, atoms), self.size(n)) for atoms, n in size.terms]
        return functools.reduce(Term.__add__, terms)

    def vector(self, sizes: Sequence[Any]) -> Term:
        parts = list(map(self.size, sizes))
        return parts[0].call("concat", parts, 0)

    def _constant(self, op: Op) -> Term | None:
        """In the place of one that has a size."""
        c = call_of(op)
        if isinstance(op, pd_op.FullIntArrayOp) and symbols_in(c.value):
            return self.vector(c.value).to(c.out.dtype)
        if isinstance(op, pd_op.AssignValueOp) and symbols_in(c.values):
            return self.vector(c.values).to(c.out.dtype).view(*c.out.shape)
        if not isinstance(op, pd_op.FullOp) or not symbols_in([c.value, c.out]):
            return None
        if isinstance(c.value, Size):
            value = self.size(c.value).to(c.out.dtype)
        else:
            value = Term(self.b, self.b.constant(c.value, c.out.dtype, (1,)))
        if c.out.size == 1:
            return value.view(*c.out.shape)
        shape = self.vector(c.out.shape).value
        return Term(self.b, self.b.full_with_tensor(value.value, shape, dtype=c.out.dtype, results=[c.out]))

    def rewrite(self, op: Op) -> None:
        self.b.like(op)
        if (
            op.definition.communicates in ("send", "recv")
            and not spec_of((*op.operand_values, *op.results)[0]).is_static
        ):
            op.set_attr("dynamic_shape", True)
        if constant := self._constant(op):
            retype(constant.value, kind_of(op.results[0]))
            replace_uses(op.results[0], constant.value)
            op.discard()
            return
        for name in op.attributes.keys() - {*_OURS}:
            if not symbols_in(op.attr(name)):
                continue
            if name not in ("shape", "out_shape"):
                raise PirError(f"Paddle needs a number for '{name}' of {op.name}", hint="fix it with --set-shapes")
            op.set_attr(name, with_minus_ones(op.attr(name)))
        self.b.ops.append(op)
        self.note(op)


def _leave_one_size_open(op: Op) -> None:
    """A reshape works out a single size by itself."""
    if not isinstance(op, pd_op.ReshapeOp | pd_op.ReshapeInplaceOp):
        return
    shape = spec_of(op.results[0]).shape
    is_constant = isinstance(producer(op.operand_values[1]), pd_op.FullIntArrayOp)
    if is_constant and symbols_in(call_of(op).shape) and with_minus_ones(shape).count(DYNAMIC) == 1:
        b = Emitter().like(op)
        op.set_operand(1, b.operand(op.definition.operands[1], with_minus_ones(shape)))
        op.put_before(b.ops)


def read_sizes_at_run_time(block: Block) -> None:
    if not any(symbols_in(kind_of(result)) for op in body_ops(block) for result in op.results):
        return
    for op in body_ops(block):
        _leave_one_size_open(op)
    reader = _SizeReader()
    for op in without_dead_ops(body_ops(block)):
        try:
            reader.rewrite(op)
        except PirError as error:
            raise error.located(op) from None
    set_body(block, reader.b.ops)
    for op in walk(reader.b.ops):
        for result in op.results:
            retype(result, _erased(kind_of(result)))
