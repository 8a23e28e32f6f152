"""How collectives, sends and exchanges are written in PyTorch."""

from __future__ import annotations

from ...analysis.execution.communication import events_of, rings_of
from ...analysis.execution.fused_collectives import FusedCollective
from ...analysis.sharding.exchange import transfers_to
from ...dialects.dist.mesh import Group
from ...dialects.dist.tensors import Spec
from ...dialects.dist.tiles import Box, relative, tile
from ...dialects.opdef.operation import Op, kind_of, spec_of
from ...dialects.pd_op import MatmulGradOp
from ...dialects.pir import AllToAllVOp
from ...dialects.pir.module import ranks_of
from .arguments import Arguments
from .syntax import Code, call, code, dtype_literal


def _moves(op: Op, rank: int) -> list[tuple[int, Box | None, Box | None]]:
    """Each has a peer, the box that it takes of the rank's operand, and the box that it fills of its result."""
    source = op.attr("src")
    target = op.attr("dst")

    def within(box: Box | None, layout: Spec) -> Box | None:
        if box is None:
            return None
        return relative(box, tile(layout.shape, layout.placed, rank))

    moves: list[tuple[int, Box | None, Box | None]] = []
    for event in events_of(op, rank, {}):
        sender, receiver = event.members
        if event.kind == "send":
            moves.append((receiver, within(event.box, source), None))
        else:
            moves.append((sender, None, within(event.box, target)))
    if rank in target.placed.mesh:
        kept = [transfer.box for transfer in transfers_to(source, target, rank) if transfer.sender == rank]
        moves += [(rank, within(box, source), within(box, target)) for box in kept]
    return moves


def _exchange(a: Arguments, program: Op) -> Code:
    """A rank that only sends has no result, and one that only receives has no operand."""
    op = a.op
    x = None
    if kind_of(op.operand_values[0]):
        x = a.context.code_for(op.operand_values[0])
    result = spec_of(op.results[0])
    moves = a.context.tables.per_rank("MOVES", {rank: _moves(op, rank) for rank in ranks_of(program)})
    return call("rank.exchange", x, result and result.shape, dtype_literal(op.attr("src").dtype), moves)


def _peer(a: Arguments, program: Op, position: int) -> Code:
    rings = rings_of(program)
    peers = {rank: events_of(a.op, rank, rings)[0].members[position] for rank in ranks_of(program)}
    return a.context.tables.per_rank("PEERS", peers)


def _name_of(a: Arguments, group: Group) -> str:
    return a.context.tables.group(group, group.label, lambda: group.rings)


def lowered_with_matmul(a: Arguments, fused: FusedCollective) -> Code:
    """`a` has the matmul's arguments. After a gather, the result is the product and what was gathered."""
    weight = a["y"]
    if a.c.transpose_y != isinstance(a.op, MatmulGradOp):
        weight = a.code("{y}.mT")
    if fused.gathers:
        both = call("gather_matmul", a.context.code_for(fused.shard), weight)
    else:
        both = call("matmul_scatter", a["x"], weight)
    return code("rank.fused[{name}].{both}", name=_name_of(a, fused.collective.attr("group")), both=both)


def _collective(a: Arguments, program: Op) -> Code:
    op = a.op
    event = events_of(op, ranks_of(program)[0], rings_of(program))[0]
    if group := op.attr("group"):
        name = _name_of(a, group)
    else:
        name = a.context.tables.group(event.members, "ring", lambda: [event.members])
    kind = op.definition.communicates
    assert kind is not None
    if isinstance(op, AllToAllVOp):
        started = a.code("all_to_all_v({x}, {ids}, {experts_per_rank}, {returns})")
    elif kind == "all_reduce" and (a.may_overwrite("x") or op.results[0] in a.context.persistent.buckets.spans):
        started = call(kind, a["x"], event.reduction, reuse=True)
    elif kind == "all_reduce":
        started = call(kind, a["x"], event.reduction)
    elif kind == "all_gather" and op.flag("starts_with_next"):
        started = call(kind, a["x"], with_next=True)
    elif kind == "all_gather" and op.results[0] in a.context.persistent.spans:
        started = call(kind, a["x"], into=a.context.persistent.code_for(op.results[0]))
    elif kind == "broadcast":
        started = call(kind, a["x"], a["root"])
    else:
        started = call(kind, a["x"])
    return code("rank.groups[{name}].{started}", name=name, started=started)


def lowered_communication(a: Arguments, program: Op) -> Code:
    kind = a.op.definition.communicates
    if kind == "exchange":
        return _exchange(a, program)
    if kind == "send":
        x = a["x"]
        if a.context.buffers.is_written(a.op.operand_values[0]):
            # The send returns before the tensor has left.
            x = a.code("{x}.clone()")
        return call("rank.send", x, _peer(a, program, 1))
    if kind == "recv":
        started = call("rank.receive", a["shape"], a["dtype"], _peer(a, program, 0))
    else:
        started = _collective(a, program)
    if a.op.flag("async_op"):
        return started
    return code("{started}.wait()", started=started)
