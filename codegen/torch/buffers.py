"""Which of PyTorch's results share memory, and so when a view must be copied or a tensor may be overwritten."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from xdsl.ir import SSAValue

from ...analysis.execution.order import read_values
from ...analysis.execution.storage import Accesses, Buffer
from ...analysis.execution.timeline import UPDATE_JOBS
from ...analysis.execution.views import is_view, repeats_elements
from ...dialects.opdef.operation import Op, kind_of


class Buffers(Accesses):
    """In the IR each result has a buffer of its own. In PyTorch a view has not, which is fine until one is written."""

    def __init__(self, ops: Sequence[Op], jobs: Mapping[Op, str]) -> None:
        super().__init__(ops)
        self.jobs, self.position = jobs, {op: index for index, op in enumerate(ops)}
        self.written_in = {buffer: {jobs.get(ops[at]) for at in places} for buffer, places in self.writes.items()}
        # The last position at which a buffer, or a view of it, is read. An output or a send is read later.
        self.reach: dict[Buffer, float] = {}
        self.read_in: dict[Buffer, set[str | None]] = {}
        for position in reversed(range(len(ops))):
            op = ops[position]
            if op.definition.is_plumbing:
                continue
            leaves = op.definition.publishes or op.definition.communicates == "send"
            views = self.flat(op.results) if is_view(op) else []
            reach = max([math.inf if leaves else position, *(self.reach.get(view, 0) for view in views)])
            for buffer in self.read(op):
                self.reach[buffer] = max(self.reach.get(buffer, 0), reach)
                self.read_in.setdefault(buffer, set()).update(
                    [jobs.get(op)], *(self.read_in.get(view, ()) for view in views)
                )
        # For each tensor that may be overwritten, the one that owns its memory, and for that the job that made it.
        self.owners: dict[Buffer, Buffer] = {}
        self.made_in: dict[Buffer, str | None] = {}
        self.bases: dict[Buffer, set[Buffer]] = {}

    def read(self, op: Op) -> list[Buffer]:
        return self.flat([value for value in read_values(op) if kind_of(value)])

    def needs_copy(self, op: Op, result: Buffer) -> bool:
        """For a view. A variable that another job writes may change before this micro-batch goes on."""
        if (position := self.position.get(op)) is None:
            return True
        reach = self.reach.get(result, position)
        for source in self.read(op):
            writes = self.writes.get(source, ())
            others = self.written_in.get(source, set()) - {self.jobs.get(op), *UPDATE_JOBS}
            is_elsewhere = bool(others) and self.jobs.get(op) not in UPDATE_JOBS
            is_kept = self.read_in.get(result, set()) - {self.jobs.get(op)}
            if writes and (reach == math.inf or is_elsewhere or any(position < at <= reach for at in writes)):
                return True
            if is_kept and self.jobs.get(op) in self.written_in.get(source, ()):
                return True
        return result in self.writes

    def note(self, op: Op, result: Buffer, is_shared: bool) -> None:
        sources = self.read(op) if is_shared else []
        self.bases[result] = {base for source in sources for base in self.bases.get(source, {source})} or {result}
        if not is_shared:
            self.owners[result], self.made_in[result] = result, self.jobs.get(op)
        elif not repeats_elements(op) and len(owners := {self.owners.get(s) for s in sources} - {None}) == 1:
            (owner,) = owners
            if owner is not None and self.bases[result] == {owner}:
                self.owners[result] = owner

    def may_overwrite(self, op: Op, value: SSAValue) -> bool:
        """Whether nothing reads the operand's memory after this op, nor as another of its operands."""
        owner = self.owners.get(self.of(value))
        if owner is None or self.reach.get(owner, 0) > self.position.get(op, -1) or owner in self.writes:
            return False
        is_alone = sum(owner in self.bases.get(other, ()) for other in self.read(op)) == 1
        return is_alone and self.read_in[owner] <= {self.jobs.get(op), self.made_in[owner]}
