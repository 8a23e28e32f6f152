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
        self.jobs = jobs
        self.position = {op: index for index, op in enumerate(ops)}
        self.written_in = {buffer: {jobs.get(ops[at]) for at in places} for buffer, places in self.writes.items()}
        # The last position at which a buffer, or a view of it, is read, and the jobs that read it.
        self.reach: dict[Buffer, float] = {}
        self.read_in: dict[Buffer, set[str | None]] = {}
        for op in reversed(ops):
            if not op.definition.is_plumbing:
                self._note_reads(op)
        # For each tensor that may be overwritten, the one that owns its memory, and for that the job that made it.
        self.owners: dict[Buffer, Buffer] = {}
        self.made_in: dict[Buffer, str | None] = {}
        # For each tensor, all whose memory it may share.
        self.bases: dict[Buffer, set[Buffer]] = {}

    def _note_reads(self, op: Op) -> None:
        """The later ops have been noted. What reads a view reads its operand too."""
        reach: float = self.position[op]
        if op.definition.publishes or op.definition.communicates == "send":
            # It is read after the job has gone on.
            reach = math.inf
        jobs = {self.jobs.get(op)}
        if is_view(op):
            for view in self.flat(op.results):
                reach = max(reach, self.reach.get(view, 0))
                jobs |= self.read_in.get(view, set())
        for buffer in self.read(op):
            self.reach[buffer] = max(self.reach.get(buffer, 0), reach)
            self.read_in.setdefault(buffer, set()).update(jobs)

    def read(self, op: Op) -> list[Buffer]:
        return self.flat([value for value in read_values(op) if kind_of(value)])

    def _may_change_under(self, op: Op, view: Buffer, source: Buffer) -> bool:
        """Whether the source may be written while the view is still needed."""
        if source not in self.writes:
            return False
        position = self.position[op]
        reach = self.reach.get(view, position)
        if reach == math.inf or any(position < at <= reach for at in self.writes[source]):
            return True
        # Between two jobs of this micro-batch, the jobs of others run.
        job = self.jobs.get(op)
        writers = self.written_in[source]
        if job not in UPDATE_JOBS and writers - {job, *UPDATE_JOBS}:
            return True
        return job in writers and bool(self.read_in.get(view, set()) - {job})

    def needs_copy(self, op: Op, result: Buffer) -> bool:
        """For a view."""
        if op not in self.position or result in self.writes:
            return True
        return any(self._may_change_under(op, result, source) for source in self.read(op))

    def note(self, op: Op, result: Buffer, is_shared: bool) -> None:
        """Says whether the result has memory of its own, or shares that of the operands."""
        if not is_shared:
            self.bases[result] = {result}
            self.owners[result] = result
            self.made_in[result] = self.jobs.get(op)
            return
        sources = self.read(op)
        self.bases[result] = {base for source in sources for base in self.bases.get(source, {source})} or {result}
        owners = {self.owners[source] for source in sources if source in self.owners}
        if len(owners) == 1 and self.bases[result] == owners and not repeats_elements(op):
            self.owners[result] = owners.pop()

    def may_overwrite(self, op: Op, value: SSAValue) -> bool:
        """Whether nothing reads the operand's memory after this op, nor as another of its operands."""
        owner = self.owners.get(self.of(value))
        if owner is None or self.reach.get(owner, 0) > self.position.get(op, -1) or owner in self.writes:
            return False
        # The count is 0 for an update that reads the operand only through a scaling that is folded into it.
        is_alone = sum(owner in self.bases.get(other, ()) for other in self.read(op)) <= 1
        return is_alone and self.read_in[owner] <= {self.jobs.get(op), self.made_in[owner]}
