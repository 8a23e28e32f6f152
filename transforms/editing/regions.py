"""Writes `if` and `while` as straight code, which can be differentiated, split and proved like any other.

A loop is unrolled. Of an `if` both branches run, and a `where` picks. So all ranks run the same collectives.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from xdsl.ir import Block, SSAValue

from ...core.diagnostics import PirError
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, kind_of, ops_of, replace_uses, spec_of, walk, written_operands
from ...dialects.opdef.terms import Term
from ...dialects.pd_op import IfOp
from ...dialects.pir.module import body_ops, clone_op, inputs_of, set_body, specs_in
from ...kernels.dispatch import BoundKernel, can_run

_MOST_TURNS, _LARGEST = 4096, 4096
_HINT = "mark its results with stop_gradient = true"


class _Known:
    """The small tensors that depend on no input, as the ops so far leave them."""

    def __init__(self) -> None:
        self._arrays: dict[SSAValue, Any] = {}
        self._buffers: dict[SSAValue, SSAValue] = {}

    def _buffer(self, value: SSAValue) -> SSAValue:
        return self._buffers.get(value, value)

    def get(self, value: SSAValue) -> Any:
        return self._arrays.get(self._buffer(value))

    def follow(self, op: Op) -> None:
        definition, operands = op.definition, list(map(self.get, op.operand_values))
        is_known = all(array is not None or kind_of(v) is None for array, v in zip(operands, op.operand_values))
        is_small = all(spec is None or 0 <= spec.size <= _LARGEST for spec in specs_in(op.results))
        for inner in walk([op]):
            for index in written_operands(inner):
                self._arrays.pop(self._buffer(inner.operand_values[index]), None)
        for result, operand in definition.aliased_operands.items():
            if operand < len(operands):
                self._buffers[op.results[result]] = self._buffer(op.operand_values[operand])
        if is_known and is_small and can_run(definition) and not definition.may_be_random:
            with suppress(PirError):
                self._arrays.update(zip(map(self._buffer, op.results), BoundKernel(op)(operands)))


class _Flattener:
    def __init__(self) -> None:
        self.ops, self.known = list[Op](), _Known()

    def add(self, ops: Sequence[Op]) -> None:
        for op in ops:
            self.known.follow(op)
            self.ops.append(op)

    def _inlined(self, block: Block, values: dict[SSAValue, SSAValue]) -> list[SSAValue]:
        """Adds a copy of the block's ops, and returns what it yields."""
        *ops, end = ops_of(block)
        copies = [clone_op(op, values) for op in ops]
        for op in walk(copies):
            # Each turn draws numbers of its own.
            op.set_attr("rng_id", None)
        self.add(copies)
        return [values.get(value, value) for value in end.operand_values]

    def _loop(self, op: Op, b: Emitter) -> Sequence[SSAValue]:
        # The body may write over its arguments.
        going_on, *carried = op.operand_values[0], *(b.assign(value) for value in op.operand_values[1:])
        self.add(b.ops)
        for _ in range(_MOST_TURNS + 1):
            if (flag := self.known.get(going_on)) is None:
                raise PirError(f"{op.name} has no gradient, since its count depends on the data", op, _HINT)
            if not flag:
                return carried
            block = op.regions[0].block
            going_on, *carried = self._inlined(block, dict(zip(block.args, carried)))
        raise PirError(f"{op.name} has no gradient, since it takes more than {_MOST_TURNS} turns", op, _HINT)

    def _branch(self, op: Op, index: int, is_taken: Term, active: Collection[SSAValue]) -> list[SSAValue]:
        """Nothing flows back from it unless it is taken, not even a NaN."""
        block, b = op.regions[index].block, Emitter().like(op)
        read = {value for inner in walk(ops_of(block)) for value in inner.operand_values}
        outer = [Term(b, value) for value in inputs_of(op) if value in read and value in active]
        guarded = {x.value: Term(b, is_taken.value).choose(x, x.detached()).value for x in outer}
        self.add(b.ops)
        return self._inlined(block, guarded)

    def _choice(self, op: Op, b: Emitter, active: Collection[SSAValue]) -> Sequence[SSAValue]:
        if (flag := self.known.get(op.operand_values[0])) is not None:
            return self._inlined(op.regions[0 if flag else 1].block, {})
        outer = set(inputs_of(op))
        for inner in walk([op]):
            if any(inner.operand_values[index] in outer for index in written_operands(inner)):
                raise PirError(f"{op.name} has no gradient, since a branch writes over an outer tensor", inner, _HINT)
        holds = Term(b, op.operand_values[0]).view()
        fails = holds.logical_not()
        self.add(b.ops)
        branches, b = [self._branch(op, *pair, active) for pair in enumerate((holds, fails))], Emitter().like(op)
        if any(spec_of(yes).plain is not spec_of(no).plain for yes, no in zip(*branches)):
            raise PirError(f"{op.name} has no gradient, since its branches yield different types", op, _HINT)
        chosen = [b.where(holds.value, yes, no) for yes, no in zip(*branches)]
        self.add(b.ops)
        return chosen

    def flatten(self, op: Op, active: Collection[SSAValue]) -> None:
        b = Emitter().like(op)
        values, b = self._choice(op, b, active) if isinstance(op, IfOp) else self._loop(op, b), Emitter().like(op)
        for old, new in zip(op.results, values, strict=True):
            # A result has a buffer of its own, and keeps its marks.
            marks = {"stop_gradient": (True,) if op.stops_gradient(old.index) else None}
            replace_uses(old, b.raw("pd_op.assign", [new], [spec_of(old)], marks).results[0])
        self.add(b.ops)
        op.discard()


def flatten_regions(block: Block, chosen: Collection[Op], active: Collection[SSAValue]) -> None:
    """For some of the block's own ops. Regions inside those stay. `active` are the values that take a gradient."""
    flattener = _Flattener()
    for op in body_ops(block):
        if op in chosen:
            flattener.flatten(op, active)
        else:
            flattener.add([op])
    set_body(block, flattener.ops)
