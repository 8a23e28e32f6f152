"""Chooses the tensors that move. Each layer moves the same share, so all hide alike and keep one emitted function."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from xdsl.ir import SSAValue

from ...analysis.slots import result_slots
from ...analysis.training import maker_of, readers_of
from ...dialects.opdef.buffers import buffer_uses, is_overwritten
from ...dialects.opdef.operation import Op, spec_of
from ...dialects.pd_op import FillInplaceOp
from ...dialects.pir import HandOverInplaceOp
from ...dialects.pir.module import MASTER_SUFFIX, is_weight, name_of
from .timetable import LEAST_GAP, Tensor, Timetable, bytes_in

KINDS = ("activations", "optimizer", "weights")
# Beside much larger ones, a tensor of fewer bytes is not worth a call.
_SMALL = 64 << 10
_MUCH_LARGER = 64
# What a byte costs to keep on the host, in order. A master is read once more before each step, since the user may have
# written to it, and an accumulator travels for each micro-batch.
_PLAIN, _GRADIENT, _MASTER, _ACCUMULATOR = range(4)


class _Candidate(NamedTuple):
    kind: str
    cost: int
    tensor: Tensor


def _variable(op: Op) -> tuple[str, int] | None:
    """Its kind and its cost, unless it has to stay on the device."""
    value = op.results[0]
    readers = readers_of(value)
    writers = [writer for writer in buffer_uses(value).writers if isinstance(writer, Op)]
    if any(writer.parent is not op.parent or isinstance(writer, HandOverInplaceOp) for writer in writers):
        return None
    if is_weight(op):
        if all(writer.role == "optimize" for writer in writers):
            return "weights", _PLAIN
        return None
    if any(reader.role == "forward" for reader in readers) or not writers:
        return None
    if any(isinstance(writer, FillInplaceOp) for writer in writers):
        return "optimizer", _ACCUMULATOR
    if name_of(op).endswith(MASTER_SUFFIX):
        return "optimizer", _MASTER
    return "optimizer", _PLAIN


def _variables(timetable: Timetable) -> Iterator[_Candidate]:
    declared = Counter(map(name_of, timetable.execution.variables.values()))
    for value, op in timetable.execution.variables.items():
        if declared[name_of(op)] == 1 and spec_of(value).size > 1 and (found := _variable(op)):
            yield _Candidate(*found, timetable.tensor(value))


def _may_move(op: Op, value: SSAValue) -> bool:
    spec = spec_of(value)
    if not spec or not spec.is_known or spec.size in (0, 1) or not op.operand_values or op.flag("async_op"):
        return False
    return not (op.definition.inplace or is_overwritten(value) or Timetable.is_view(op, value))


def _results(timetable: Timetable) -> Iterator[_Candidate]:
    for op in timetable.section_of:
        if op.role == "optimize":
            continue
        for value in (value for value in result_slots(op) if _may_move(op, value)):
            tensor = timetable.tensor(value)
            first, *later = tensor.stays
            # What all layers read, such as a mask, is away for too short a time.
            if not later or first.last - first.first > LEAST_GAP:
                continue
            if op.role == "forward":
                yield _Candidate("activations", _PLAIN, tensor)
            elif later[0].readers[0].role == "optimize":
                yield _Candidate("optimizer", _GRADIENT, tensor)


def _within_share(candidates: list[_Candidate], share: int) -> Iterator[Tensor]:
    """The cheapest and then the largest come first, and the last is the smallest that is enough."""
    sizes = {one.tensor.value: bytes_in(one.tensor.value) for one in candidates}
    least = min(_SMALL, max(sizes.values()) / _MUCH_LARGER)
    left = [one for one in candidates if sizes[one.tensor.value] >= least]
    left.sort(key=lambda one: (one.cost, -sizes[one.tensor.value]))
    lacking = sum(sizes[one.tensor.value] for one in left) * share / 100
    while left and lacking > 0:
        enough = [one for one in left if one.cost == left[0].cost and sizes[one.tensor.value] >= lacking]
        taken = min(enough, key=lambda one: sizes[one.tensor.value], default=left[0])
        left.remove(taken)
        lacking -= sizes[taken.tensor.value]
        yield taken.tensor


def chosen(timetable: Timetable, shares: Mapping[str, int], gradients: bool) -> list[Tensor]:
    """`shares` has the percentage of each kind."""
    groups: dict[tuple[str, object], list[_Candidate]] = {}
    for one in (*_variables(timetable), *_results(timetable)):
        if not gradients and one.cost in (_GRADIENT, _ACCUMULATOR):
            continue
        if one.kind in shares and one.tensor.stays:
            layer = timetable.layers.of(maker_of(one.tensor.value))
            groups.setdefault((one.kind, layer), []).append(one)
    return [tensor for (kind, _), group in groups.items() for tensor in _within_share(group, shares[kind])]
