"""Shows from shapes alone, so at any size, that every communication op meets its partners."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from xdsl.dialects.builtin import ModuleOp

from ...core.diagnostics import PirError
from ...dialects import pir
from ...dialects.dist.mesh import Mesh
from ...dialects.opdef.operation import Op, walk
from ...dialects.pir.module import body_ops, inside, programs_of, ranks_of, startup_of
from ..sharding.exchange import is_one_to_one
from .communication import Event, events_of, rings_of
from .order import Execution
from .rendezvous import Process, run_together


def _calls_of(program: Op) -> list[Op]:
    """The communication ops of startup and one step, in the order in which they run."""
    block, execution = inside(program), Execution(inside(program))
    for op in execution.ops:
        if op.regions and any(inner.definition.communicates for inner in walk([op])):
            raise PirError("communication inside a region cannot be checked or run", op)
    by_job = {name: [op for op in ops if op.definition.communicates] for name, ops in execution.parts.items()}
    startup = [op for op in body_ops(startup_of(block)) if op.definition.communicates]
    return startup + [op for job, _ in execution.step() for op in by_job[job.name]]


def _as_rank(program: Op, calls: Sequence[Op], rank: int) -> Process:
    rings = rings_of(program)
    for op in calls:
        for event in events_of(op, rank, rings):
            yield event, None


def _classes_agree(programs: Sequence[Op], calls: Sequence[Sequence[Op]]) -> bool:
    """A proof whose cost does not grow with the ranks: whole classes meet at each op, as their members then do."""
    owner = {rank: ranks_of(program)[0] for program in programs for rank in ranks_of(program)}
    sizes = {ranks_of(program)[0]: len(ranks_of(program)) for program in programs}

    @cache
    def classes_on(*meshes: Mesh) -> tuple[int, ...]:
        ranks = {rank for mesh in meshes for rank in mesh.ranks}
        classes = tuple(sorted({owner.get(rank, -1) for rank in ranks}))
        if sum(sizes.get(first, 0) for first in classes) != len(ranks) or -1 in classes:
            raise PirError("a class of ranks straddles a mesh")
        return classes

    def as_class(program: Op, ops: Sequence[Op]) -> Process:
        first, known = ranks_of(program)[0], {}
        for op in ops:
            if op not in known:
                src, dst, group = op.attr("src"), op.attr("dst"), op.attr("group")
                if group is None and src is None:
                    raise PirError("the program has concrete rings")
                events = events_of(op, first, {})
                if group is not None:
                    known[op] = events[0]._replace(kind=f"{events[0].kind} {id(group)}", members=classes_on(group.mesh))
                else:
                    if not isinstance(op, pir.ExchangeOp) and not (
                        is_one_to_one(src, dst) and events[0].spec is src.largest_tile
                    ):
                        raise PirError("the tiles differ from rank to rank")
                    classes_on(src.placed.mesh), classes_on(dst.placed.mesh)  # pyright: ignore[reportUnusedExpression]
                    kind = f"{isinstance(op, pir.ExchangeOp)} {id(dst)}"
                    known[op] = Event(op, kind, classes_on(src.placed.mesh, dst.placed.mesh), src)
            yield known[op], None

    try:
        run_together({ranks_of(program)[0]: as_class(program, ops) for program, ops in zip(programs, calls)})
    except PirError:
        return False
    return True


def check_communication(module: ModuleOp) -> None:
    """Raises an error unless every call meets its partners, with matching arguments and no deadlock."""
    programs = programs_of(module)
    calls = list(map(_calls_of, programs))
    if not _classes_agree(programs, calls):
        run_together({r: _as_rank(program, ops, r) for program, ops in zip(programs, calls) for r in ranks_of(program)})
