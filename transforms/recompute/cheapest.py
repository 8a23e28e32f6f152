"""Chooses, op by op, what a segment computes again: the least time for so many bytes that are still kept."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ...analysis.cost.cluster import Cluster
from ...analysis.cost.kernels import op_seconds
from ...analysis.slots import result_slots
from ...analysis.training import content_inputs, readers_of
from ...core.caching import bounded_cache
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.operation import Op, spec_of
from ...dialects.pir.sizes import at_example
from ..editing.editor import Editor
from .cloning import Segment

# Only the ratios of the ops' times count here, and those differ little between GPUs.
_DEVICE = "h100"
# Of two choices that take equally long, the one with fewer ops wins. This is a share of the segment's time.
_TIE_BREAK = 1e-5
# The solver refuses a smaller share of the bytes.
_NEGLIGIBLE = 1e-8


class _Saved(NamedTuple):
    """A result of the segment. Ops go by their place in it."""

    maker: int
    size: int
    readers: tuple[int, ...]
    is_read_in_backward: bool
    # Whether it is a view of another one, and so comes back for nothing.
    is_view: bool


class _Problem(NamedTuple):
    """Equal layers have equal problems, and so share their solutions."""

    seconds: tuple[float, ...]
    saved: tuple[_Saved, ...]

    @property
    def all_bytes(self) -> int:
        """What backward keeps if nothing is computed again."""
        needed: set[int] = set()
        size = 0
        for one in reversed(self.saved):
            if one.is_read_in_backward or not needed.isdisjoint(one.readers):
                if one.is_view:
                    needed.add(one.maker)
                else:
                    size += one.size
        return size


def _is_view(op: Op) -> bool:
    return bool(op.definition.strides or op.definition.is_reshard or not op.operand_values)


def _problem(ops: Sequence[Op]) -> _Problem:
    place = {op: index for index, op in enumerate(ops)}
    cluster = Cluster.load(_DEVICE)

    def saved(op: Op, value: SSAValue) -> _Saved:
        readers = [reader for reader in readers_of(value) if value in content_inputs(reader)]
        inside = tuple(sorted(place[reader] for reader in readers if reader in place))
        is_needed = any(reader.role == "backward" for reader in readers)
        return _Saved(place[op], abs(spec_of(value).nbytes), inside, is_needed, _is_view(op))

    seconds = tuple(0.0 if _is_view(op) else op_seconds(call_of(op), cluster) for op in ops)
    return _Problem(seconds, tuple(saved(op, value) for op in ops for value in result_slots(op) if spec_of(value)))


@bounded_cache
def _solved(problem: _Problem, keep: int) -> tuple[bool, ...]:
    """A result that backward or a repeated op reads is either kept, or its op is repeated too."""
    import highspy

    solver = highspy.Highs()
    solver.silent()
    total_seconds = sum(problem.seconds) or 1.0
    repeats = [solver.addBinary(seconds / total_seconds + _TIE_BREAK) for seconds in problem.seconds]
    kept = [solver.addBinary() for _ in problem.saved]
    for one, is_kept in zip(problem.saved, kept):
        if one.is_read_in_backward:
            solver.addConstr(is_kept + repeats[one.maker] >= 1)
        for reader in one.readers:
            solver.addConstr(is_kept + repeats[one.maker] >= repeats[reader])
    shares = [one.size / problem.all_bytes for one in problem.saved]
    solver.addConstr(solver.qsum(x * share for x, share in zip(kept, shares) if share > _NEGLIGIBLE) <= keep / 100)
    solver.run()
    # A process that is forked later would wait for the solver's threads, which it does not have.
    highspy.Highs.resetGlobalScheduler(True)
    return tuple(bool(round(value)) for value in solver.vals(repeats))


class Cheapest:
    def __init__(self, module: ModuleOp, editor: Editor) -> None:
        """Times and bytes are those of the whole tensors, at the example's sizes."""
        self.ops = editor.ops
        example = at_example(module)
        if example is not module:
            self.ops = Editor(example.body.block).ops

    def part_of(self, segment: Segment, keep: int) -> Segment:
        """The ops to repeat, so that at most `keep` percent of what backward needs of the segment is kept."""
        problem = _problem([self.ops[position] for position in segment.positions])
        if keep == 100 or not problem.all_bytes:
            return segment._replace(positions=())
        repeats = _solved(problem, keep)
        return segment._replace(
            positions=tuple(at for at, is_repeated in zip(segment.positions, repeats) if is_repeated)
        )
