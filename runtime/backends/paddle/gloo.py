"""Fits programs to Paddle's CPU build, which has one working group, and only `all_reduce` and `all_gather` in it.

Where ranks need more, every collective becomes an all-gather over all ranks, of which each keeps its own group's part.
That is right and slow: it lets a program be tried in Paddle on a laptop.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from ....analysis.execution.communication import events_of, rings_of
from ....core.diagnostics import PirError
from ....dialects.dist.tensors import wide
from ....dialects.opdef.emit import Emitter
from ....dialects.opdef.operation import Op, replace_uses, spec_of, walk
from ....dialects.pir import ProgramOp, StartupOp
from ....dialects.pir.module import body_ops, inside, ranks_of, startup_of
from ....transforms.dist_to_dense.steps import sliced

_WORLD = 12
_COMBINE = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum", "any": "maximum", "all": "minimum"}
_HINT = "use --backend mpi, or --device cuda"


def _calls(program: Op) -> list[Op]:
    ops = [*body_ops(startup_of(inside(program))), *body_ops(inside(program))]
    return [op for op in walk(ops) if op.definition.communicates]


def _is_native(op: Op) -> bool:
    is_plain = op.definition.short_name in ("all_reduce", "all_reduce_", "all_gather")
    return is_plain and spec_of(op.operand_values[0]).dtype not in ("bfloat16", "bool", "int16")


def _through_world(op: Op, program: Op, ranks: Sequence[int], size: int) -> None:
    (rank,), b, x = ranks_of(program), Emitter().like(op), op.operand_values[0]
    (event,), spec, result = events_of(op, rank, rings_of(program)), spec_of(x), spec_of(op.results[0])
    dtype = wide(spec.dtype) if spec.is_float else "int64"
    flat = b.cast(b.reshape(x, [spec.size]), dtype=dtype)
    flat = b.concat([flat, b.constant(0, dtype, (size - spec.size,))], 0) if size > spec.size else flat
    gathered = b.all_gather(flat, ring_id=_WORLD, nranks=len(ranks))
    count = spec.size // len(event.members) if event.kind in ("reduce_scatter", "all_to_all") else spec.size
    start = count * event.members.index(rank) if count != spec.size else 0
    senders = [event.root] if event.kind == "broadcast" else event.members
    parts: list[SSAValue] = [sliced(b, gathered, [ranks.index(m or 0) * size + start], (count,)) for m in senders]
    if event.reduction:
        total = parts[0]
        for part in parts[1:]:
            total = b.emit(f"pd_op.{_COMBINE[event.reduction]}", total, part)
    else:
        total = b.concat(parts, 0)
    total = b.reshape(b.cast(total, dtype=spec.dtype), list(result.shape))
    total = b.assign_out_(total, x) if op.definition.inplace else total
    op.put_before(b.ops)
    replace_uses(op.results[0], total)
    op.remove()


def fit_to_gloo(programs: Sequence[Op]) -> None:
    """Takes each rank's own program, and changes them in place."""
    calls = list(map(_calls, programs))
    for op in (op for ops in calls for op in ops):
        if op.definition.communicates in ("send", "recv"):
            raise PirError("Paddle's CPU build cannot send from one rank to another, as this program does", op, _HINT)
    if all(len(rings_of(program)) <= 1 and all(map(_is_native, ops)) for program, ops in zip(programs, calls)):
        return
    steps = {
        (
            program.attr("jobs"),
            *((op.attr("job"), type(op.parent_op()), spec_of(op.operand_values[0]).dtype) for op in ops),
        )
        for program, ops in zip(programs, calls)
    }
    is_static = all(spec_of(op.operand_values[0]).is_static for ops in calls for op in ops)
    in_regions = any(not isinstance(op.parent_op(), ProgramOp | StartupOp) for ops in calls for op in ops)
    if len(steps) > 1 or in_regions or not is_static:
        message = (
            "Paddle's CPU build has one working group, so all ranks must make the same collectives, but these differ"
        )
        raise PirError(message, next(op for ops in calls for op in ops), _HINT)
    ranks = [ranks_of(program)[0] for program in programs]
    for together in zip(*calls):
        size = max(spec_of(op.operand_values[0]).size for op in together)
        for op, program in zip(together, programs):
            _through_world(op, program, ranks, max(size, 1))
    for program in programs:
        program.set_attr("rings", [(_WORLD, *ranks)])
