"""Which results are views in a framework with strided tensors, and so take neither time nor memory."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from xdsl.ir import SSAValue

from ...core.caching import bounded_cache
from ...dialects.dist.tensors import LOW
from ...dialects.dist.tiles import Shape
from ...dialects.opdef.operation import Op, is_list, kind_of, spec_of, users_of
from ...dialects.pd_op import (
    AdamInplaceOp,
    AdamwInplaceOp,
    AddInplaceOp,
    CastOp,
    MultiplyOp,
    ScaleOp,
    SquaredL2NormOp,
    SubtractGradOp,
)
from ...dialects.pd_op.elementwise import Elementwise
from .order import read_values
from .residency import host_buffers
from .storage import Buffer, Storage, buffer_spec


def short_name(op: Op) -> str:
    """That of its pure form. An op of a user's own dialect keeps its whole name."""
    definition = op.definition.pure_form or op.definition
    return definition.short_name if definition.dialect in ("pd_op", "pir") else definition.name


def is_view(op: Op) -> bool:
    """Whether its results may share an operand's memory."""
    is_shared = op.definition.strides is not None or is_widened_by_reader(op) or is_scaled_by_reader(op)
    return is_shared and not op.definition.inplace


def is_widened_by_reader(op: Op) -> bool:
    """An accumulator takes a 16-bit gradient as it is, so the cast between them need not run."""
    if not isinstance(op, CastOp) or spec_of(op.x).dtype not in LOW or spec_of(op.out).dtype != "float32":
        return False
    reader, *others = users_of(op.out) or [None]
    return (
        isinstance(reader, AddInplaceOp)
        and not others
        and spec_of(reader.x).dtype == "float32"
        and reader.x is not op.out
    )


def is_scaled_by_reader(op: Op) -> bool:
    """Adam and the norm for clipping take a gradient with its factors, so those need no pass of their own."""
    if not isinstance(op, ScaleOp | MultiplyOp) or op.role != "optimize" or op.attr("bias"):
        return False
    (x, factor), (reader, *others) = op.operand_values, users_of(op.out) or [None]
    is_one_factor = spec_of(x) is spec_of(op.out) and spec_of(x).dtype == "float32" and not is_list(factor)
    if reader is None or others or not is_one_factor or spec_of(factor).size != 1:
        return False
    if isinstance(reader, AdamInplaceOp | AdamwInplaceOp):
        takes_factor = reader.grad is op.out
    else:
        takes_factor = isinstance(reader, SquaredL2NormOp) or (
            is_scaled_by_reader(reader) and reader.operand_values[0] is op.out
        )
    following = op.next_op
    while takes_factor and isinstance(following, Op) and following is not reader and not following.definition.may_write:
        following = following.next_op
    return takes_factor and following is reader


def repeats_elements(op: Op) -> bool:
    return op.definition.strides == "repeated"


def is_elementwise(op: Op) -> bool:
    return isinstance(op.definition.forward or op.definition.pure_form or op.definition, Elementwise)


@bounded_cache
def _dense(shape: Shape, like: Shape | None = None) -> Shape:
    """Strides without gaps, in the order of `like`."""
    order = sorted(range(len(shape)), key=lambda dim: -like[dim] if like else dim)
    return tuple(math.prod(shape[inner] for inner in order[order.index(dim) + 1 :]) for dim in range(len(shape)))


@bounded_cache
def _regrouped(shape: Shape, strides: Shape, to: Shape) -> Shape | None:
    """None where a reshape has to copy."""
    runs: list[tuple[int, int]] = []
    for size, stride in (pair for pair in zip(shape, strides) if pair[0] > 1):
        runs.append((size * runs.pop()[0] if runs and runs[-1][1] == size * stride else size, stride))
    found: list[int] = []
    for size in reversed(to):
        left, stride = runs.pop() if runs else (1, 1)
        if size < 1 or left % size:
            return None
        found.append(stride)
        if left > size:
            runs.append((left // size, stride * size))
    return tuple(reversed(found))


def _shape(buffer: Buffer) -> Shape:
    spec = buffer_spec(buffer)
    return spec.shape if spec else ()


class Views:
    def __init__(
        self,
        ops: Sequence[Op],
        storage: Storage,
        in_buckets: Mapping[SSAValue, SSAValue],
        lasting: Collection[SSAValue],
        absorbed: Collection[Op],
    ) -> None:
        """`Buckets` gives the results that lie in another's place, those that last, and the ops that do nothing."""
        self.storage, self.lasting, self.absorbed = storage, set(lasting), absorbed
        # For each view, the buffer that owns its memory. A constant has none, nor has what is on the host.
        self.owners: dict[Buffer, Buffer | None] = {storage.of(v): owner for v, owner in in_buckets.items()}
        self._homes = {*self.owners, *map(storage.of, lasting)}
        # A lasting member is counted once, with the variables.
        self.owners |= {storage.of(member): member for member in lasting if storage.of(member) is not member}
        self.owners |= dict.fromkeys(host_buffers(ops))
        self._strides: dict[Buffer, Shape] = {}
        self.written = {buffer for op in ops for buffer in storage.written_by(op)}
        for op in ops:
            if is_view(op):
                self._note_views(op)
            elif self._strides and is_elementwise(op):
                self._keep_order(op)

    def read_by(self, op: Op) -> list[Buffer]:
        """Without settings, which stay on the host."""
        settings = [op.operand_values[index] for index, _ in op.definition.settings if index < len(op.operand_values)]
        tensors = [value for value in read_values(op) if kind_of(value) and value not in settings]
        return [buffer for buffer in self.storage.flat(tensors) if buffer_spec(buffer)]

    def made_by(self, op: Op) -> list[Buffer]:
        return [buffer for buffer in self.storage.flat(op.results) if buffer_spec(buffer)]

    def strides(self, buffer: Buffer) -> Shape:
        return self._strides.get(buffer) or _dense(_shape(buffer))

    def owner(self, buffer: Buffer) -> Buffer | None:
        return self.owners.get(buffer, buffer)

    def is_strided(self, op: Op) -> bool:
        """Whether the op's tensors lie differently in memory, so that a kernel cannot take them as flat arrays."""
        if not self._strides:
            return False
        tensors = (b for b in (*self.read_by(op), *self.made_by(op)) if math.prod(_shape(b)) > 1 and self.owner(b))
        return len({tuple(s for n, s in zip(_shape(b), self.strides(b)) if n > 1) for b in tensors}) > 1

    def _note_views(self, op: Op) -> None:
        source = next(iter(self.read_by(op)), None)
        for result in (
            result for result in self.made_by(op) if result not in self.written and result not in self._homes
        ):
            strides = self._strides_after(op, source, result)
            if strides is not None:
                self.owners[result] = source and self.owner(source)
                if strides != _dense(_shape(result)):
                    self._strides[result] = strides

    def _strides_after(self, op: Op, source: Any, result: Buffer) -> Shape | None:
        how, to = op.definition.strides, _shape(result)
        if source is None or how == "repeated":
            return (0,) * len(to)
        shape, strides = _shape(source), self.strides(source)
        if how == "transposed":
            perm = [axis % len(to) for axis in op.attr("perm")]
            return tuple(strides[perm.index(dim) if op.definition.forward else perm[dim]] for dim in range(len(to)))
        if how == "cut":
            return strides if len(shape) == len(to) else tuple(2 * stride for stride in _dense(to))
        # An incoming gradient passes as it is, unless it has to be summed or negated.
        is_negated = isinstance(op, SubtractGradOp) and result is op.y_grad
        return _regrouped(shape, strides, to) if how == "regrouped" or (shape == to and not is_negated) else None

    def _keep_order(self, op: Op) -> None:
        for result in (result for result in self.made_by(op) if result not in self.written):
            first = next((b for b in self.read_by(op) if _shape(b) == _shape(result) and all(self.strides(b))), None)
            if first is not None and first in self._strides:
                self._strides[result] = _dense(_shape(result), self._strides[first])
