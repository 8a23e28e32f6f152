"""Shows from shapes alone, so at any size, that every communication op meets its partners."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from xdsl.dialects.builtin import ModuleOp

from ...core.diagnostics import PirError, require
from ...dialects import pir
from ...dialects.dist.tensors import Spec
from ...dialects.opdef.operation import Op, walk
from ...dialects.pir.module import body_ops, inside, programs_of, ranks_of, startup_of
from ..sharding.exchange import is_one_to_one
from .communication import Event, events_of, rings_of
from .conditions import verify_conditions, verify_same_region
from .order import Execution
from .rendezvous import Process, run_together


def _calls_of(program: Op) -> list[Op]:
    """The communication ops of startup and one step, in the order in which they run. Each region counts once."""
    block, execution = inside(program), Execution(inside(program))
    verify_conditions(program, [*body_ops(startup_of(block)), *execution.ops])
    by_job = {
        (name, is_last): [op for op in walk(ops) if op.definition.communicates]
        for is_last, parts in enumerate((execution.parts, execution.last_parts))
        for name, ops in parts.items()
    }
    startup = [op for op in walk(body_ops(startup_of(block))) if op.definition.communicates]
    last = execution.micro_batches - 1
    return startup + [op for job, _ in execution.step() for op in by_job[job.name, job.micro_batch == last]]


def _as_rank(program: Op, calls: Sequence[Op], rank: int) -> Process:
    rings = rings_of(program)
    for op in calls:
        for event in events_of(op, rank, rings):
            yield event, op


class Meetings:
    """Which programs meet at each communication op, so that the cost of playing them does not grow with the ranks.

    It follows from the same groups and layouts as the calls that each rank makes, in `events_of`.
    """

    def __init__(self, programs: Sequence[Op]) -> None:
        self.owner = {rank: index for index, program in enumerate(programs) for rank in ranks_of(program)}
        self.numbers = {program: index for index, program in enumerate(programs)}
        self._linked: dict[object, dict[int, tuple[int, ...]]] = {}

    def among(self, op: Op, program: Op) -> tuple[int, ...]:
        """The programs by their positions. -1 stands for a rank that has none."""
        group, src, dst = op.attr("group"), op.attr("src"), op.attr("dst")
        if group is None and src is None:
            members = events_of(op, ranks_of(program)[0], rings_of(program))[0].members
            return tuple(sorted({self.owner.get(rank, -1) for rank in members}))
        key = group or (src.placed.mesh, dst.placed.mesh)
        if key not in self._linked:
            # Ranks whose tiles are empty skip a collective, but only whole rings do.
            self._linked[key] = self._link(group.rings if group else [src.placed.mesh.ranks + dst.placed.mesh.ranks])
        return self._linked[key].get(self.numbers[program], (-1,))

    def _link(self, rings: Iterable[Sequence[int]]) -> dict[int, tuple[int, ...]]:
        """Programs that share a ring, directly or through others."""
        linked: dict[int, tuple[int, ...]] = {}
        for owners in {frozenset(self.owner.get(rank, -1) for rank in ring) for ring in rings}:
            joined = tuple(sorted(owners.union(*(linked.get(owner, ()) for owner in owners))))
            linked |= dict.fromkeys(joined, joined)
        return linked


def _as_class(program: Op, calls: Sequence[Op], meetings: Meetings) -> Process:
    """Where whole programs meet with equal arguments, so do their ranks. An error here proves nothing."""
    first, known = ranks_of(program)[0], dict[Op, Event]()
    for op in calls:
        if op not in known:
            src, dst, group = op.attr("src"), op.attr("dst"), op.attr("group")
            require(group or src, "the program has concrete rings")
            events, is_exchange = events_of(op, first, {}), isinstance(op, pir.ExchangeOp)
            if group is not None:
                known[op] = events[0]._replace(
                    kind=f"{events[0].kind} {id(group)}", members=meetings.among(op, program)
                )
            else:
                require(
                    is_exchange or (is_one_to_one(src, dst) and events[0].spec is src.largest_tile), "the tiles differ"
                )
                known[op] = Event(op, f"{is_exchange} {id(dst)}", meetings.among(op, program), src)
        yield known[op], op


def _meet(_: Event, ops: Sequence[Op]) -> list[None]:
    verify_same_region(ops)
    return [None] * len(ops)


def _classes_agree(programs: Sequence[Op], calls: Sequence[Sequence[Op]]) -> bool:
    meetings = Meetings(programs)
    for program, ops in zip(programs, calls):
        named = {op.attr("group").mesh for op in ops if op.attr("group")}
        named.update(
            op.attr(side).placed.mesh for op in ops for side in ("src", "dst") if isinstance(op.attr(side), Spec)
        )
        # One rank speaks for its program only if all of them are on the same meshes.
        if any(len({rank in mesh for rank in ranks_of(program)}) > 1 for mesh in named):
            return False
    try:
        run_together({index: _as_class(*pair, meetings) for index, pair in enumerate(zip(programs, calls))}, _meet)
    except PirError:
        return False
    return True


def check_communication(module: ModuleOp) -> None:
    """Raises an error unless every call meets its partners, with matching arguments and no deadlock."""
    programs = programs_of(module)
    calls = list(map(_calls_of, programs))
    if not _classes_agree(programs, calls):
        ranks = {r: _as_rank(program, ops, r) for program, ops in zip(programs, calls) for r in ranks_of(program)}
        run_together(ranks, _meet)
