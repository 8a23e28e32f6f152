"""What can be told about a lowered program from its shapes alone, so at any size."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache

from xdsl.dialects.builtin import ModuleOp

from ..analysis.execution.communication import Event, events_of, rings_of
from ..analysis.execution.order import Execution
from ..analysis.execution.rendezvous import Process, run_together
from ..analysis.sharding.exchange import is_one_to_one
from ..core.diagnostics import PirError
from ..dialects import pir
from ..dialects.dist.mesh import Mesh, describe_ranks
from ..dialects.opdef.calls import call_of
from ..dialects.opdef.operation import Op, producer, walk
from ..dialects.pir.module import (
    body_ops,
    inside,
    is_variable,
    is_weight,
    main_blocks,
    name_of,
    programs_of,
    random_ids,
    ranks_of,
    startup_of,
    startup_setters,
)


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


def unset_variables(source: ModuleOp, lowered: ModuleOp) -> Iterator[PirError]:
    """A rank may rely on the user only for what the source program does."""
    blocks = main_blocks(source)
    declared = {name_of(op): op for block in blocks for op in body_ops(block) if op.definition.declares}
    set_by_source = {name for block in blocks for name in startup_setters(block)}
    has_startup = any(startup_of(block) is not None for block in blocks)
    set_somewhere = {name for block in main_blocks(lowered) for name in startup_setters(block)}
    # Without the source's startup, the lowered one shows which kinds of variable it is meant to set.
    kinds = {is_weight(op) for name, op in declared.items() if name in set_somewhere and not has_startup}
    for block in main_blocks(lowered):
        holder, is_set = block.parent_op(), startup_setters(block)
        who = f"rank {describe_ranks(ranks_of(holder))}" if isinstance(holder, Op) else "the program"
        for op in body_ops(block):
            if not op.definition.declares or (is_variable(op) and name_of(op) in is_set):
                continue
            name = name_of(op)
            if name not in declared or is_variable(op) != is_variable(declared[name]):
                yield PirError(f"{who} reads '{name}', which neither its startup nor the source's inputs give", op)
            elif is_variable(op) and (is_weight(declared[name]) in kinds or (name in set_by_source and set_somewhere)):
                yield PirError(f"{who} reads '{name}', which its startup does not set", op, "keep its initialiser")


def _randomness(op: Op, ids: dict[Op, int]) -> object:
    """What decides an op's random numbers."""
    call = call_of(op)
    seed = op.operand("seed_tensor") if "seed_tensor" in op.definition.operand_index else None
    if seed is not None:
        return ids.get(producer(seed), seed)
    is_fixed = call.arguments.get("fix_seed", bool(call.arguments.get("seed")))
    return ("fixed", call.seed) if is_fixed else ids[op]


def _outlives_original(clone: Op) -> bool:
    """Its seed is still made in forward, but the original's result turned out to be unused."""
    seed = clone.operand("seed_tensor") if "seed_tensor" in clone.definition.operand_index else None
    return seed is not None and producer(seed).role == "forward" and seed.has_one_use()


def unshared_randomness(module: ModuleOp) -> Iterator[PirError]:
    """A random op that recompute has cloned must draw what its original drew."""
    ids = random_ids(module)
    for block in main_blocks(module):
        ops = [op for op in body_ops(block) if op in ids]
        originals = {(op.name, _randomness(op, ids)) for op in ops if "bwd_recompute_id" not in op.attributes}
        for op in ops:
            if (
                "bwd_recompute_id" in op.attributes
                and (op.name, _randomness(op, ids)) not in originals
                and not _outlives_original(op)
            ):
                message = f"{op.name} is cloned for recompute but does not share its original's randomness"
                yield PirError(
                    f"{message}, so the gradient is wrong", op, "feed both from one pd_op.seed, as --recompute does"
                )
                return
