"""How placements cross the edges of `if` and `while`.

Each result of such an op has one placement, which all its sources are brought to: what the branches yield for it,
and for a loop what enters. A loop's argument has that placement too.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from xdsl.ir import SSAValue

from ...core.diagnostics import PirError
from ...dialects.dist.placement import REPLICATE, Shard, TensorDistAttr
from ...dialects.opdef.operation import Op, ops_of, walk
from ...dialects.pd_op import WhileOp
from ...dialects.pir.module import bodies_of


def refuse_foreign_regions(ops: Sequence[Op]) -> None:
    for op in walk([op for op in ops if op.regions]):
        if op.regions and not op.definition.is_known:
            message = f"{op.name} is unknown, so nothing says how placements enter and leave its regions"
            raise PirError(message, op, "write it with scf.if, scf.for, pd_op.if or pd_op.while")


def in_flow_order(ops: Sequence[Op]) -> list[Op]:
    """With the ops of the regions, so that a value's first source comes before its users."""
    found: list[Op] = []
    for op in ops:
        if op.regions:
            inner = [one for body in bodies_of(op) for one in in_flow_order(ops_of(body))]
            found += [op, *inner] if isinstance(op, WhileOp) else [*inner, op]
        else:
            found.append(op)
    return found


def is_edge(op: Op) -> bool:
    return bool(op.regions or op.definition.is_terminator)


def targets_of(op: Op) -> list[SSAValue | None]:
    """For each operand of an edge, the result that it is a source of. A condition has None."""
    owner = op if op.regions else cast(Op, op.parent_op())
    if isinstance(owner, WhileOp):
        return [None, *owner.results]
    return [None] if op is owner else list(owner.results)


def carried_by(op: Op) -> list[tuple[SSAValue, SSAValue]]:
    """A loop's arguments, each with its result."""
    return [pair for body in bodies_of(op) for pair in zip(body.args, op.results)]


def most_split(sources: Sequence[TensorDistAttr]) -> TensorDistAttr:
    """A source that is whole, such as the zeros that a loop starts from, is sliced for nothing."""
    first = sources[0]
    for other in sources[1:]:
        for axis, placement in enumerate(other.placements if other.mesh is first.mesh else ()):
            if first.placements[axis] is REPLICATE and isinstance(placement, Shard):
                first = first.with_axis(axis, placement)
    return first
