"""Which tensors lie in the host's memory, and whether a program only ever reads current copies of them."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from ...core.diagnostics import PirError
from ...dialects.opdef.operation import Op, kind_of, producer
from ...dialects.pir import FetchOp, OffloadOp, WaitOp, WriteBackInplaceOp
from ...dialects.pir.module import is_variable, name_of
from .order import Execution, read_values
from .storage import Buffer


def host_buffers(ops: Sequence[Op]) -> list[SSAValue]:
    return [
        op.results[0] for op in ops if isinstance(op, OffloadOp) or ("on_host" in op.attributes and op.flag("on_host"))
    ]


class _Copies:
    """Follows the copies of the host's variables through one job. None outlives it, since others may run next."""

    def __init__(self, execution: Execution, on_host: set[Buffer], variable_of: dict[Buffer, Buffer]) -> None:
        self.storage = execution.storage
        self.on_host = on_host
        self.variable_of = variable_of
        # By variable: the copies that hold its value, the op that has changed one, and its write that is under way.
        self.current: dict[Buffer, set[Buffer]] = {}
        self.changed_by: dict[Buffer, Op] = {}
        self.writing: dict[Buffer, Op] = {}

    def _fetch(self, op: FetchOp) -> None:
        source = self.storage.of(op.x)
        if source not in self.on_host:
            raise PirError("pir.fetch needs a tensor that is on the host", op)
        if source in self.changed_by or source in self.writing:
            raise PirError(f"'{_name(source)}' is fetched before its new value has reached the host", op)
        self.current.setdefault(source, set()).add(op.out)

    def _write_back(self, op: WriteBackInplaceOp) -> None:
        variable = self.storage.of(op.variable)
        if self.variable_of.get(self.storage.of(op.x)) is not variable:
            raise PirError("pir.write_back_ needs a variable on the host, and a copy that was fetched from it", op)
        self._read(op, self.storage.of(op.x))
        self.writing[variable] = op

    def _read(self, op: Op, buffer: Buffer) -> None:
        if buffer in self.on_host:
            raise PirError(f"{op.name} reads a tensor that is on the host", op, "fetch it first")
        variable = self.variable_of.get(buffer)
        if variable is not None and buffer not in self.current.get(variable, ()):
            raise PirError(f"{op.name} reads a copy of '{_name(variable)}' that may be out of date", op)

    def visit(self, op: Op) -> None:
        if isinstance(op, FetchOp):
            self._fetch(op)
        elif isinstance(op, WriteBackInplaceOp):
            self._write_back(op)
        elif isinstance(op, WaitOp):
            for variable in [variable for variable, write in self.writing.items() if write is producer(op.x)]:
                del self.writing[variable]
                self.changed_by.pop(variable, None)
        else:
            for buffer in self.storage.flat([value for value in read_values(op) if kind_of(value)]):
                self._read(op, buffer)
            for copy in self.variable_of.keys() & self.storage.written_by(op):
                self.current[self.variable_of[copy]] = {copy}
                self.changed_by[self.variable_of[copy]] = op

    def finish(self) -> None:
        for variable, op in self.changed_by.items():
            raise PirError(f"what {op.name} writes to '{_name(variable)}' never reaches the host", op)


def _name(variable: Buffer) -> str:
    assert isinstance(variable, SSAValue)
    return name_of(producer(variable))


def check_residency(execution: Execution) -> None:
    """If it raises nothing, each copy of a variable could as well be the variable itself.

    The verifier has seen to it that a transfer is waited for, and that nothing writes to its source until then.
    """
    transfers = [op for op in execution.ops if op.definition.moves_to]
    on_host = set[Buffer](host_buffers(execution.ops))
    if not transfers and not on_host:
        return
    variable_of: dict[Buffer, Buffer] = {}
    for op in transfers:
        if isinstance(op, FetchOp) and is_variable(producer(execution.storage.of(op.x))):
            variable_of[op.out] = execution.storage.of(op.x)
    for parts in (execution.parts, execution.last_parts):
        for ops in parts.values():
            copies = _Copies(execution, on_host, variable_of)
            for op in ops:
                copies.visit(op)
            copies.finish()
