"""Refuses an `if` or `while` with communication in it, if the ranks that meet there could disagree on its condition."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ...core.diagnostics import PirError
from ...dialects.dist.placement import REPLICATE
from ...dialects.dist.tensors import Spec
from ...dialects.dist.tiles import Offset
from ...dialects.opdef.operation import Op, ops_of, walk
from ...dialects.pd_op import WhileOp
from ...dialects.pir.module import bodies_of, ranks_of
from .communication import events_of, rings_of
from .storage import Buffer, Storage

# The mesh axes along which a value may differ between ranks.
Axes = frozenset[str]
_NONE, _UNKNOWN = Axes(), Axes("?")
_HINT = "reduce the condition over those ranks first"


def _split_along(layout: Spec) -> Axes:
    dist = layout.dist
    axes = zip(dist.mesh.names, dist.mesh.shape, dist.placements) if dist else ()
    return Axes(name for name, ways, placement in axes if ways > 1 and placement is not REPLICATE)


def _group_axes(op: Op) -> Axes:
    group = op.attr("group")
    return Axes(group.mesh.names[axis] for axis in group.axes) if group else _UNKNOWN


def _has_offset(value: object) -> bool:
    return isinstance(value, Offset) or (isinstance(value, tuple) and any(map(_has_offset, value)))


class _Variation:
    def __init__(self, program: Op, ops: Sequence[Op]) -> None:
        self.program, self.storage, self.axes = program, Storage(ops), dict[Buffer, Axes]()
        layouts = [op.attr("layout") for op in ops if op.attr("layout")]
        self.all_axes = Axes(name for layout in layouts if layout.dist for name in layout.dist.mesh.names) or _UNKNOWN
        self.follow(ops, _NONE)

    def _of(self, buffers: Iterable[Buffer]) -> Axes:
        return _NONE.union(*(self.axes.get(buffer, _NONE) for buffer in buffers))

    def _mark(self, buffers: Iterable[Buffer], axes: Axes) -> None:
        for buffer in buffers:
            self.axes[buffer] = self.axes.get(buffer, _NONE) | axes

    def _made_by(self, op: Op) -> Axes:
        read, kind = self._of(self.storage.flat(op.operand_values)), op.definition.communicates
        if op.definition.declares:
            return _split_along(op.attr("layout")) if op.attr("layout") else self.all_axes
        if kind in ("all_reduce", "all_gather", "broadcast"):
            rings = rings_of(self.program)
            members = set(events_of(op, ranks_of(self.program)[0], rings)[0].members)
            has_all = not op.attr("group") and all(members.issuperset(ring) for ring in rings.values())
            return _NONE if has_all else read - (_group_axes(op) - _UNKNOWN)
        if kind:
            return _split_along(op.attr("dst")) if op.attr("dst") else read | _group_axes(op)
        return read | self.all_axes if any(_has_offset(op.attr(name)) for name in op.attributes) else read

    def follow(self, ops: Sequence[Op], deciding: Axes) -> None:
        """`deciding` are the axes of the conditions that lead to the ops."""
        for op in ops:
            if op.regions:
                self._regions(op, deciding)
            elif not op.definition.is_plumbing:
                among = _group_axes(op) if op.definition.communicates else _NONE
                if deciding & among or (deciding and among and "?" in deciding | among):
                    message = f"the ranks that meet at {op.name} could disagree on the condition that leads to it"
                    raise PirError(message, op, _HINT)
                self._mark([*self.storage.flat(op.results), *self.storage.written_by(op)], self._made_by(op) | deciding)

    def _regions(self, op: Op, deciding: Axes) -> None:
        flat, is_loop = self.storage.flat, isinstance(op, WhileOp)
        condition, sources, before = self._of(flat(op.operand_values[:1])), [op.operand_values[1:]], None
        while before != (condition, self.axes):
            before = condition, dict(self.axes)
            for body in bodies_of(op):
                for values in sources:
                    for argument, source in zip(body.args, values):
                        self._mark([argument], self._of(flat([source])))
                self.follow(ops_of(body), deciding | condition)
                for end in (end for end in ops_of(body) if end.definition.is_terminator):
                    sources.append(end.operand_values[is_loop:])
                    condition |= self._of(flat(end.operand_values[:is_loop]))
            for values in sources:
                for result, source in zip(op.results, values):
                    self._mark([result], self._of(flat([source])) | condition | deciding)


def verify_conditions(program: Op, ops: Sequence[Op]) -> None:
    if any(inner.definition.communicates for inner in walk([op for op in ops if op.regions])):
        _Variation(program, ops)


def _path(op: Op) -> list[tuple[str, int]]:
    outer, block = op.parent_op(), op.parent
    if not isinstance(outer, Op) or block is None or not bodies_of(outer):
        return []
    return [*_path(outer), (outer.name, bodies_of(outer).index(block))]


def verify_same_region(ops: Sequence[Op]) -> None:
    """For the ops with which ranks meet."""
    distinct = list(dict.fromkeys(ops))
    if any(_path(op) != _path(distinct[0]) for op in distinct[1:]):
        raise PirError("ranks meet here from different branches or loops", distinct[0])
