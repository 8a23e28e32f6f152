"""How collectives, sends and exchanges are written in an exported program."""

from __future__ import annotations

from ...analysis.execution.communication import events_of, rings_of
from ...analysis.sharding.exchange import transfers_to
from ...dialects.dist.tensors import Spec
from ...dialects.dist.tiles import Box, relative, tile
from ...dialects.opdef.operation import Op, kind_of, spec_of
from ...dialects.pir import AllToAllVOp
from ...dialects.pir.module import ranks_of
from .arguments import Arguments
from .literals import dtype_literal, literal
from .tables import Tables


def _moves(op: Op, rank: int) -> list[tuple[int, Box | None, Box | None]]:
    src, dst = op.attr("src"), op.attr("dst")

    def within(box: Box | None, layout: Spec) -> Box | None:
        return None if box is None else relative(box, tile(layout.shape, layout.placed, rank))

    moves = [
        (event.members[1], within(event.box, src), None)
        if event.kind == "send"
        else (event.members[0], None, within(event.box, dst))
        for event in events_of(op, rank, {})
    ]
    own = [t.box for t in transfers_to(src, dst, rank) if t.sender == rank] if rank in dst.placed.mesh else []
    return moves + [(rank, within(box, src), within(box, dst)) for box in own]


def spelt_communication(a: Arguments, program: Op, tables: Tables) -> str:
    op, ranks, rings = a.op, ranks_of(program), rings_of(program)
    kind, wait = op.definition.communicates, "" if op.flag("async_op") else ".wait()"
    if kind == "exchange":
        x, result = kind_of(op.operand_values[0]) and a.context.name(op.operand_values[0]), spec_of(op.results[0])
        moves = tables.per_rank("MOVES", {rank: _moves(op, rank) for rank in ranks})
        return f"rank.exchange({x}, {literal(result and result.shape)}, {dtype_literal(op.attr('src').dtype)}, {moves})"
    if kind in ("send", "recv"):
        peer = tables.per_rank("PEERS", {rank: events_of(op, rank, rings)[0].members[kind == "send"] for rank in ranks})
        if kind == "send":
            return (
                f"rank.send({a['x']}{'.clone()' if a.context.buffers.is_written(op.operand_values[0]) else ''}, {peer})"
            )
        return f"rank.receive({a['shape']}, {a['dtype']}, {peer}){wait}"
    event, group = events_of(op, ranks[0], rings)[0], op.attr("group")
    named = tables.group(
        group or event.members, group.label if group else "ring", lambda: group.rings if group else [event.members]
    )
    if isinstance(op, AllToAllVOp):
        call = "all_to_all_v({x}, {ids}, {experts_per_rank}, {returns})".format_map(a)
    elif kind == "all_reduce":
        is_in_place = a.may_overwrite("x") or op.results[0] in a.context.homes.buckets.spans
        call = f"all_reduce({a['x']}, {literal(event.reduction)}{', reuse=True' if is_in_place else ''})"
    else:
        call = f"{kind}({a['x']}{', ' + a['root'] if kind == 'broadcast' else ''})"
    return f"{named}.{call}{wait}"
