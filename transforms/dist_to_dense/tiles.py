"""The casts between a distributed tensor and a rank's tile, which let each pattern lower one op by itself."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from ...analysis.slots import members_of
from ...dialects.dist import DtensorFromLocalOp
from ...dialects.dist.tensors import Kind, specs_of
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, kind_of
from ...dialects.pir.module import program_of, ranks_of, specs_in


def rank_for(op: Op) -> int | None:
    """A rank that stands for all that run the op. There is none before pruning, or where their tiles differ."""
    program = program_of(op)
    if program is None:
        return None
    ranks = ranks_of(program)
    for value in (*op.operand_values, *op.results):
        for spec in specs_of(kind_of(value)):
            if not spec.is_even and any(spec.local(rank) is not spec.local(ranks[0]) for rank in ranks):
                return None
    return ranks[0]


def to_local(b: Emitter, value: SSAValue, rank: int) -> SSAValue:
    kind, maker = kind_of(value), value.owner
    if isinstance(kind, tuple):
        return b.combine([to_local(b, member, rank) for member in members_of(value)])
    if isinstance(maker, DtensorFromLocalOp):
        return maker.x
    if kind is None or kind.dist is None:
        return value
    return b.raw("dist.dtensor_to_local", [value], [kind.local(rank)]).results[0]


def from_local(b: Emitter, tile: SSAValue | Sequence[SSAValue], kind: Kind) -> SSAValue:
    """The value of the given kind. A list is given as one value, or as its members."""
    if isinstance(kind, tuple):
        members = b.raw("pir.split", [tile], specs_in([tile])).results if isinstance(tile, SSAValue) else tile
        return b.combine([from_local(b, *pair) for pair in zip(members, kind)])
    assert isinstance(tile, SSAValue)
    return b.raw("dist.dtensor_from_local", [tile], [kind]).results[0] if kind and kind.dist else tile
