"""Finds the masks of rows into which several sequences are packed."""

from __future__ import annotations

from xdsl.ir import SSAValue

from ...core.sizes import sliced_range
from ...dialects import pd_op
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, producer, spec_of
from ...dialects.pd_op import (
    AddOp,
    CastOp,
    ConcatOp,
    CumsumOp,
    EqualOp,
    GreaterEqualOp,
    GreaterThanOp,
    LessEqualOp,
    LessThanOp,
    NotEqualOp,
    SubtractOp,
)
from ..editing.matching import before_reshapes, either_way, number_of, plain_maker


def _is_spread(value: SSAValue, keys: int) -> bool:
    """Whether it has an integer for each query, or one for each key."""
    return spec_of(value).shape[1:] in ((1, keys, 1), (1, 1, keys)) and spec_of(value).dtype.startswith("int")


def segments_of(mask: SSAValue, keys: int) -> SSAValue | None:
    """The numbers by key, where the mask compares each query's number with each key's."""
    op = plain_maker(mask)
    for by_query, by_key in either_way(op) if isinstance(op, EqualOp) else ():
        is_crossed = _is_spread(by_query, keys) and _is_spread(by_key, keys) and spec_of(by_query).shape[2] == keys
        if is_crossed and spec_of(by_key).shape[3] == keys and before_reshapes(by_query) is before_reshapes(by_key):
            return by_key
    return None


def _columns(op: Op | None) -> tuple[SSAValue, tuple[int, int]] | None:
    """What a slice is cut from, with its first column and their count."""
    if not isinstance(op, pd_op.SliceOp) or op.axes not in ((1,), (-1,)) or op.decrease_axis:
        return None
    starts, ends = (call_of(op).arguments[name] for name in ("starts", "ends"))
    is_known = isinstance(starts, tuple) and isinstance(ends, tuple)
    return (op.input, sliced_range(spec_of(op.input).shape[1], slice(starts[0], ends[0]))) if is_known else None


def positions_behind(segments: SSAValue) -> SSAValue | None:
    """The positions, if a new segment begins wherever one is not its predecessor plus 1."""
    total = plain_maker(before_reshapes(segments))
    if not isinstance(total, CumsumOp) or spec_of(total.x).ndim != 2 or call_of(total).arguments["axis"] not in (1, -1):
        return None
    flags = plain_maker(total.x)
    differs = plain_maker(flags.x) if isinstance(flags, CastOp) and spec_of(flags.out).itemsize >= 4 else None
    step = plain_maker(differs.x) if isinstance(differs, NotEqualOp) and number_of(differs.y) == 1 else None
    if not isinstance(step, SubtractOp) or total.flatten or total.exclusive or total.reverse:
        return None
    later, earlier = (_columns(plain_maker(value)) for value in step.operand_values)
    joined, count = later and plain_maker(later[0]), spec_of(total.x).shape[1]
    if not isinstance(joined, ConcatOp) or (later, earlier) != (
        (joined.out, (1, count)),
        (joined.out, (0, count)),
    ):
        return None
    members = producer(joined.x).operand_values
    return members[1] if [spec_of(member).shape[1] for member in members] == [1, count] else None


def by_index(b: Emitter, mask: SSAValue, positions: SSAValue) -> SSAValue | None:
    """Where the mask compares two positions, the same for their indices. Inside a segment, that is no different."""
    keys = spec_of(positions).shape[1]

    def side(value: SSAValue) -> SSAValue | None:
        op = plain_maker(value)
        if isinstance(op, AddOp | SubtractOp) and number_of(op.y) is not None and (inner := side(op.x)):
            return b.emit(op.name, inner, b.constant(number_of(op.y) or 0, "int64"))
        if _is_spread(value, keys) and before_reshapes(value) is before_reshapes(positions):
            return b.reshape(b.arange(0, keys, 1, dtype="int64"), [1, *spec_of(value).shape[1:]])
        return None

    op = plain_maker(mask)
    sides = (
        list(map(side, op.operand_values))
        if isinstance(op, LessThanOp | LessEqualOp | GreaterThanOp | GreaterEqualOp)
        else []
    )
    return b.emit(op.name, *sides) if op and sides and all(sides) else None
