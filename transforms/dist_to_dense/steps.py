"""Spells the steps of a reshard in Paddle's dense ops, whose collectives work on equal parts of dimension 0."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property

from xdsl.ir import SSAValue

from ...dialects.dist.mesh import Group
from ...dialects.dist.placement import REDUCE_TYPES, Partial, Shard
from ...dialects.dist.tensors import Spec
from ...dialects.dist.tiles import Offset, Shape
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import spec_of

# On zeros and ones these are the same reductions, and NCCL has only the latter.
_NUMERIC = {"any": "max", "all": "min"}


def reshaped(b: Emitter, x: SSAValue, shape: Sequence[int]) -> SSAValue:
    return x if spec_of(x).shape == tuple(shape) else b.reshape(x, list(shape))


def sliced(b: Emitter, x: SSAValue, starts: Sequence[int | Offset], shape: Shape) -> SSAValue:
    """The box of the given shape that begins at `starts`."""
    spec = spec_of(x)
    if 0 in shape:
        return b.constant(0, spec.dtype, shape)
    axes = [dim for dim in range(spec.ndim) if shape[dim] != spec.shape[dim]]
    if not axes:
        return x
    ends = [Offset(s.group, s.size, s.plus + n) if isinstance(s, Offset) else s + n for s, n in zip(starts, shape)]
    picked = ([bounds[dim] for dim in axes] for bounds in (starts, ends))
    return b.slice(x, *picked, axes=axes, infer_flags=[1] * len(axes), results=[spec.with_shape(shape)])


def _padded(b: Emitter, x: SSAValue, shape: Sequence[int], starts: Sequence[int | Offset] | None = None) -> SSAValue:
    spec = spec_of(x)
    if spec.shape == tuple(shape):
        return x
    if spec.size == 0:
        return b.constant(0, spec.dtype, shape)
    paddings: list[int | Offset] = []
    for have, want, start in zip(spec.shape, shape, starts or [0] * spec.ndim):
        paddings += [
            start,
            Offset(start.group, start.size, want - have, -1) if isinstance(start, Offset) else want - have,
        ]
    return b.pad(x, 0.0, paddings=paddings, results=[spec.with_shape(list(shape))])


def _permuted(b: Emitter, x: SSAValue, view: Sequence[int], perm: Sequence[int], shape: Sequence[int]) -> SSAValue:
    """Views `x` as `view`, transposes it, and gives it `shape`. Dimensions of size 1 need no transpose."""
    kept = [dim for dim in range(len(view)) if view[dim] != 1]
    order = [kept.index(dim) for dim in perm if dim in kept]
    if order != sorted(order):
        x = b.transpose(reshaped(b, x, [view[dim] for dim in kept]), perm=order)
    return reshaped(b, x, shape)


class StepLowering:
    """One step, for the class of ranks that `rank` is in."""

    def __init__(self, b: Emitter, src: Spec, dst: Spec, rank: int, cause: str | None) -> None:
        self.b, self.src, self.dst, self.rank, self.cause = b, src, dst, rank, cause
        self.mesh = dst.placed.mesh
        self.before, self.after = src.placed.placements, dst.placed.placements
        changed = (a for a, ways in enumerate(self.mesh.shape) if ways > 1 and self.before[a] is not self.after[a])
        self.group = Group(self.mesh, tuple(changed) if src.placed.mesh is self.mesh else ())
        self.old, self.new = src.local(rank).shape, dst.local(rank).shape

    def _axes(self, placements: Sequence[object], dim: int) -> Group:
        return Group(self.mesh, tuple(axis for axis in self.group.axes if placements[axis] is Shard(dim)))

    def _starts(self, placements: Sequence[object], sizes: Shape) -> list[int | Offset]:
        groups = (self._axes(placements, dim) for dim in range(len(sizes)))
        return [Offset(group, size) if group.axes else 0 for group, size in zip(groups, sizes)]

    @property
    def reduction(self) -> str:
        kind = self.before[self.group.axes[0]]
        assert isinstance(kind, Partial)
        return _NUMERIC.get(kind.reduce_type, kind.reduce_type)

    def relabel(self, x: SSAValue) -> SSAValue:
        # A copy, in case either side is written later. It goes again where that is not so.
        return self.b.cast(x, dtype=self.src.dtype)

    def slice(self, x: SSAValue) -> SSAValue:
        part = sliced(self.b, x, self._starts(self.after, self.old), self.new)
        return self.relabel(x) if part is x else part

    def exchange(self, x: SSAValue) -> SSAValue:
        attrs = {"src": self.src, "dst": self.dst, "cause": self.cause}
        return self.b.raw("pir.exchange", [x], [self.dst.local(self.rank)], attrs).results[0]

    def all_reduce(self, x: SSAValue) -> SSAValue:
        if 0 in spec_of(x).shape:
            return self.relabel(x)
        return self.b.all_reduce(x, reduce_type=REDUCE_TYPES.index(self.reduction), group=self.group, cause=self.cause)

    def all_gather(self, x: SSAValue) -> SSAValue:
        return self._in_blocks(
            x, lambda y: self.b.all_gather(y, nranks=self.group.size, group=self.group, cause=self.cause)
        )

    def all_to_all(self, x: SSAValue) -> SSAValue:
        return self._in_blocks(x, lambda y: self.b.all_to_all(y, group=self.group, cause=self.cause))

    def reduce_scatter(self, x: SSAValue) -> SSAValue:
        return self._in_blocks(x, self.reduce_blocks)

    def reduce_blocks(self, x: SSAValue) -> SSAValue:
        b, count, (rows, *rest) = self.b, self.group.size, spec_of(x).shape
        if self.reduction in ("sum", "avg"):
            total = b.reduce_scatter(x, nranks=count, group=self.group, cause=self.cause)
            return total if self.reduction == "sum" else b.divide(total, b.constant(count, self.src.dtype))
        # Paddle's reduce_scatter only sums. An all-to-all moves the same bytes.
        blocks = b.reshape(b.all_to_all(x, group=self.group, cause=self.cause), [count, rows // count, *rest])
        if self.src.dtype == "bool":
            return b.any(blocks, axis=[0]) if self.reduction == "max" else b.all(blocks, axis=[0])
        return b.as_dtype(b.emit(f"pd_op.{self.reduction}", blocks, [0]), self.src.dtype)

    @cached_property
    def _joined(self) -> list[Group]:
        return [self._axes(self.before, dim) for dim in range(self.src.ndim)]

    @cached_property
    def _split(self) -> list[Group]:
        return [self._axes(self.after, dim) for dim in range(self.src.ndim)]

    @cached_property
    def block(self) -> list[int]:
        """What each member sends or receives. It is the same for the whole group."""
        sides = zip(self.old, self.new, self._joined, self._split)
        return [-(-new // joined.size) if joined.axes else -(-old // split.size) for old, new, joined, split in sides]

    def stacked(self, x: SSAValue) -> SSAValue:
        """One equal block for each member, along dimension 0."""
        x = _padded(self.b, x, [size * group.size for size, group in zip(self.block, self._split)])
        if not any(group.axes for group in self._split):
            return x
        view, perm = self._unstacked_view(self._split, self.block)
        return _permuted(self.b, x, view, perm, [self.group.size * self.block[0], *self.block[1:]])

    def unstacked(self, x: SSAValue) -> SSAValue:
        if any(group.axes for group in self._joined):
            view, perm = self._unstacked_view(self._joined, self.block)
            shape = [size * group.size for size, group in zip(self.block, self._joined)]
            x = _permuted(self.b, x, [view[i] for i in perm], sorted(range(len(perm)), key=perm.__getitem__), shape)
        return sliced(self.b, x, [0] * len(self.block), self.new)

    def _in_blocks(self, x: SSAValue, collective: Callable[[SSAValue], SSAValue]) -> SSAValue:
        # With an empty block, all members skip the collective.
        return (
            self.b.constant(0, self.src.dtype, self.new)
            if 0 in self.block
            else self.unstacked(collective(self.stacked(x)))
        )

    def _unstacked_view(self, groups: Sequence[Group], block: Sequence[int]) -> tuple[list[int], list[int]]:
        """A view with a dimension for each mesh axis, and the transpose that brings those to the front."""
        view: list[int] = []
        keys: list[tuple[int, int]] = []
        for dim, (group, size) in enumerate(zip(groups, block)):
            view += [*(self.mesh.shape[axis] for axis in group.axes), size]
            keys += [*((0, axis) for axis in group.axes), (1, dim)]
        return view, sorted(range(len(view)), key=keys.__getitem__)

    def to_partial(self, x: SSAValue) -> SSAValue:
        b, dtype = self.b, self.src.dtype
        result = _padded(b, x, self.new, self._starts(self.before, self.new))
        for axis in self.group.axes:
            kind = self.after[axis]
            if (
                isinstance(kind, Partial)
                and kind.reduce_type in ("sum", "prod")
                and not isinstance(self.before[axis], Shard)
            ):
                # The first rank keeps the value. A select, unlike a product with zero, is right for infinities.
                index = Offset(Group(self.mesh, (axis,)), self.mesh.shape[axis])
                identity = b.constant(int(kind.reduce_type == "prod"), dtype, self.new)
                result = b.where(b.constant(index, "bool", self.new), identity, result)
        return self.relabel(x) if result is x else result


def reduce_together(kind: str, steps: Sequence[StepLowering], values: Sequence[SSAValue]) -> list[SSAValue]:
    """Runs a bucket of all-reduces or reduce-scatters as one collective."""
    first, scatters = steps[0], kind == "reduce_scatter"
    b, shapes = first.b, [step.block if scatters else step.old for step in steps]
    filled = [index for index, shape in enumerate(shapes) if 0 not in shape]
    results: dict[int, SSAValue] = {}
    if len(filled) > 1:
        sizes = [math.prod(shapes[index]) for index in filled]
        if scatters:
            rows = [
                reshaped(b, steps[i].stacked(values[i]), [first.group.size, size]) for i, size in zip(filled, sizes)
            ]
            packed = reshaped(b, first.reduce_blocks(b.concat(rows, 1)), [sum(sizes)])
        else:
            packed = first.all_reduce(b.concat([reshaped(b, values[i], [size]) for i, size in zip(filled, sizes)], 0))
        for index, part in zip(filled, b.split(packed, sizes, 0)):
            part = reshaped(b, part, shapes[index])
            results[index] = steps[index].unstacked(part) if scatters else part
    return [results.get(index) or getattr(step, kind)(value) for index, (step, value) in enumerate(zip(steps, values))]


def gather_together(steps: Sequence[StepLowering], values: Sequence[SSAValue]) -> list[SSAValue]:
    """Runs a bucket of all-gathers as one, with a row for each member of the group."""
    first, filled = steps[0], [index for index, step in enumerate(steps) if 0 not in step.block]
    b, count, results = first.b, first.group.size, dict[int, SSAValue]()
    if len(filled) > 1:
        sizes = [math.prod(steps[index].block) for index in filled]
        row = b.concat([reshaped(b, steps[i].stacked(values[i]), [1, size]) for i, size in zip(filled, sizes)], 1)
        rows = b.all_gather(row, nranks=count, group=first.group, cause=first.cause)
        for index, part in zip(filled, b.split(rows, sizes, 1)):
            height, *rest = steps[index].block
            results[index] = steps[index].unstacked(reshaped(b, part, [count * height, *rest]))
    return [results.get(index) or step.all_gather(value) for index, (step, value) in enumerate(zip(steps, values))]
