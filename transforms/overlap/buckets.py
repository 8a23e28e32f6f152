"""Groups ZeRO's small collectives by layer, since each call has a fixed cost."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ...analysis.execution.order import job_of
from ...analysis.layers import repeated_layers
from ...dialects.dist import AllGatherOp, ReduceScatterOp
from ...dialects.dist.placement import Partial
from ...dialects.opdef.operation import Op, producer, spec_of
from ...dialects.pd_op import AddInplaceOp
from ...dialects.pir.module import is_variable

LayerPath = tuple[str, ...]


def bytes_of(ops: Iterable[Op]) -> int:
    """What collectives hold while they run."""
    return sum(max(spec_of(value).largest_tile.nbytes for value in (op.operand_values[0], op.results[0])) for op in ops)


def accumulates(op: Op) -> bool:
    """Whether it adds a micro-batch's gradient to the others'."""
    return isinstance(op, AddInplaceOp) and op.role == "backward" and is_variable(producer(op.x))


def call_kind(op: Op) -> object:
    """Collectives of one kind can share a call: they do the same, among the same ranks, in one job."""
    source = spec_of(op.operand_values[0]).placed
    target = spec_of(op.results[0]).placed
    pairs = zip(source.placements, target.placements)
    changes = tuple(old is not new and (old if isinstance(old, Partial) else True) for old, new in pairs)
    return type(op), target.mesh, changes, op.role, job_of(op)


def _nearest_layers(ops: Sequence[Op]) -> dict[Op, LayerPath]:
    """For each op, its own repeated layer, or else that of the nearest op with its role that has one."""
    layer_of = repeated_layers(ops)
    nearest: dict[Op, tuple[int, LayerPath]] = {}
    for order in (ops, ops[::-1]):
        latest: dict[str, tuple[int, LayerPath]] = {}
        for position, op in enumerate(order):
            layer = layer_of(op.attr("struct_name", ""))
            if layer and not is_variable(op):
                latest[op.role] = position, layer
            if op.role in latest:
                at, layer = latest[op.role]
                nearest[op] = min(nearest.get(op, (position + 1, layer)), (position - at, layer))
    return {op: layer for op, (_, layer) in nearest.items()}


class UpdateBuckets:
    def __init__(self, ops: Sequence[Op], limit: int, small: int = 0) -> None:
        """Outside the layers, a collective of at most `small` bytes goes with the nearest layer."""
        self._layer_named = repeated_layers(ops)
        self.limit = limit
        self.small = small
        self._nearest: dict[Op, LayerPath] = {}
        if small:
            self._nearest = _nearest_layers(ops)
        self.last_number = max((op.attr("bucket", -1) for op in ops), default=-1)

    def layer_of(self, op: Op) -> LayerPath | None:
        if self.small and bytes_of([op]) <= self.small:
            return self._nearest.get(op)
        return self._layer_named(op.attr("struct_name", ""))

    def nearest_layer(self, op: Op) -> LayerPath | None:
        """There is none without `small`."""
        return self._nearest.get(op)

    def _kind(self, op: Op) -> object:
        """Collectives of one kind can share a bucket."""
        layer = self.layer_of(op)
        if layer is None or not isinstance(op, AllGatherOp | ReduceScatterOp) or "bucket" in op.attributes:
            return op
        return call_kind(op), spec_of(op.operand_values[0]).dtype, layer

    def grouped(self, ops: Iterable[Op]) -> list[list[Op]]:
        """In the order of their first members."""
        groups, filling = list[list[Op]](), dict[object, list[Op]]()
        for op in ops:
            kind = self._kind(op) if bytes_of([op]) < self.limit else op
            if kind not in filling or bytes_of([*filling[kind], op]) > self.limit:
                groups.append([])
                filling[kind] = groups[-1]
            filling[kind].append(op)
        return groups

    def mark(self, members: Sequence[Op]) -> None:
        if len(members) > 1:
            self.last_number += 1
            for op in members:
                op.set_attr("bucket", self.last_number)
