"""Which values share a buffer, and when each buffer is read and written."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any, cast

from xdsl.ir import SSAValue

from ...dialects import pir
from ...dialects.dist.tensors import Spec
from ...dialects.opdef.operation import Op, kind_of, spec_of, walk, written_operands
from ...dialects.pir import CombineOp
from ...dialects.pir.module import inputs_of

# A buffer is named by the value that made it, or by a list result and a position in it.
Buffer = SSAValue | tuple[SSAValue, int]


class Storage:
    def __init__(self, ops: Sequence[Op]) -> None:
        # Only values that are not simply their own buffer. A list has a Python list.
        self._shared: dict[SSAValue, Any] = {}
        self.extend(ops)

    def extend(self, ops: Sequence[Op]) -> None:
        for op in walk(ops):
            self._note(op)

    def _note(self, op: Op) -> None:
        operands, shared = op.operand_values, self._shared
        if isinstance(op, CombineOp):
            shared[op.results[0]] = [self.of(member) for member in operands]
        elif isinstance(op, pir.SplitOp):
            shared.update(zip(op.results, self.of(operands[0])))
        elif isinstance(op, pir.SliceOp):
            shared[op.results[0]] = self.of(operands[0])[op.attr("index")]
        else:
            aliased = op.definition.aliased_operands
            for index, result in enumerate(op.results):
                kind = kind_of(result)
                if (
                    index in aliased
                    and aliased[index] < len(operands)
                    and spec_of(operands[aliased[index]]) is not None
                ):
                    shared[result] = self.of(operands[aliased[index]])
                elif type(kind) is tuple:
                    shared[result] = [(result, position) for position in range(len(kind))]

    def of(self, value: SSAValue) -> Any:
        """The value's buffer, or a list of them."""
        return self._shared.get(value, value)

    def flat(self, values: Sequence[SSAValue]) -> list[Buffer]:
        found: list[Buffer] = []
        for value in values:
            buffer = self._shared.get(value, value)
            if type(buffer) is list:
                found += buffer
            else:
                found.append(buffer)
        return found

    def written_by(self, op: Op) -> list[Buffer]:
        if not op.regions and not op.definition.may_write:
            return []
        return self.flat([inner.operand_values[index] for inner in walk([op]) for index in written_operands(inner)])


def buffer_spec(buffer: Buffer) -> Spec | None:
    return cast("tuple[Spec, ...]", kind_of(buffer[0]))[buffer[1]] if isinstance(buffer, tuple) else spec_of(buffer)


class Accesses(Storage):
    """Positions count the ops given."""

    def __init__(self, ops: Sequence[Op]) -> None:
        super().__init__(ops)
        self.writes: dict[Buffer, list[int]] = {}
        self.last_use: dict[Buffer, int] = {}
        for position, op in enumerate(ops):
            for buffer in self.flat(inputs_of(op)):
                self.last_use[buffer] = position
            for buffer in self.written_by(op):
                self.writes.setdefault(buffer, []).append(position)

    def is_written(self, value: SSAValue) -> bool:
        return self.of(value) in self.writes

    def written_between(self, value: SSAValue, after: int, up_to: int) -> bool:
        writes = self.writes.get(self.of(value), ())
        return bisect_right(writes, after) != bisect_right(writes, up_to)

    def may_share(self, source: SSAValue, copy: SSAValue, position: int) -> bool:
        """Whether the copy made at `position` could be its source's own buffer with no reader the wiser."""
        last = self.last_use.get(self.of(copy), position)
        return not self.is_written(copy) and not self.written_between(source, position, last)
