"""Which sizes of a batch may be padded, and with what. That follows from the model's program, and from nothing else."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ..analysis.training import content_inputs
from ..core.diagnostics import PirError
from ..dialects.opdef.calls import call_of
from ..dialects.opdef.operation import Op, producer
from ..dialects.pir.module import body_ops, is_variable, layout_of, name_of, set_body, without_dead_ops
from ..formats.torch.guards import Guards
from ..formats.torch.numbers import Dependence
from ..transforms.editing.normal_form import normalize
from ..transforms.framework.driver import transform
from ..transforms.fuse import Fuse
from ..transforms.fuse_attention.masks import Constants
from ..transforms.unpad.flow import Inexact, PaddingFlow, fill_for
from .batches import Shapes, with_rows

# A tensor's key, and one of its dimensions.
Dim = tuple[str, int]
_SHORTEST = 16
_UNLIMITED = 1 << 40


class Size(NamedTuple):
    """Some dimensions that are equal in each rank's batch, such as the length of its ids and of its labels."""

    dims: tuple[Dim, ...]
    # What each tensor is padded with. A row that is added has None for a copy of the first row's values.
    fills: Mapping[str, float | None]
    # The op that would notice padding, or an empty string if none would.
    why_not: str
    # Beyond this, a position would be looked up past the end of a table.
    limit: int = _UNLIMITED
    # For each output, its dimensions that grow with this size.
    outputs: Mapping[str, Sequence[int]] = {}
    # The tensors that hide keys only by a finite number, as eager attention does, and how far back a query sees.
    finite_masks: Sequence[str] = ()
    reach: float = math.inf

    def shows_in(self, tensors: Mapping[str, Tensor]) -> bool:
        """Under a finite mask, a query that sees no key attends to all, and so to those that would be added."""
        labels = [tensors[key].cpu() != fill for key, fill in self.fills.items() if fill is not None and fill < 0]
        for key in self.finite_masks:
            seen = (tensors[key].cpu() != self.fills[key]).cumsum(1)
            if self.reach < seen.shape[1]:
                seen = seen - F.pad(seen, (int(self.reach) + 1, 0))[:, : seen.shape[1]]
            is_blind = seen == 0
            # A position's label may stand at the next one.
            is_blind |= F.pad(is_blind, (1, 0))[:, :-1]
            own = [counts for counts in labels if counts.shape == is_blind.shape] or [is_blind]
            if any((is_blind & counts).any() for counts in own):
                return True
        return False

    def of(self, shapes: Shapes) -> int:
        key, dim = self.dims[0]
        return shapes[key][dim]

    def set(self, shapes: Shapes, size: int) -> Shapes:
        changed = dict(shapes)
        for key, dim in self.dims:
            changed[key] = (*changed[key][:dim], size, *changed[key][dim + 1 :])
        return changed


def _buckets() -> Iterator[int]:
    """16, 24, 32, 48, ..."""
    return (size for power in itertools.count() for size in (_SHORTEST << power, 3 * _SHORTEST << power >> 1))


def _roomy_buckets(longest: int) -> Iterator[int]:
    """Where padding costs next to nothing."""
    return (max(longest, 2048) << 2 * power for power in itertools.count())


class Regime(NamedTuple):
    """The batches for which the model computes by one formula: its trace is the same but for the sizes."""

    # One such batch.
    shapes: Shapes
    sizes: Sequence[Size]
    guards: Guards
    dependence: Dependence
    # Whether `--unpad` finds anything to do, and whether it leaves nothing of weight padded.
    can_unpad: bool = False
    is_padding_free: bool = False

    def as_given(self) -> Regime:
        """For a batch in which padding would show."""
        why_not = "the attention of a padded position that has a label"
        sizes = [size._replace(why_not=why_not) if size.finite_masks else size for size in self.sizes]
        return self._replace(sizes=sizes, is_padding_free=False)

    def admits(self, shapes: Shapes) -> bool:
        alike = with_rows(self.shapes, 0)
        for size in self.sizes:
            alike = size.set(alike, size.of(shapes))
        return alike == with_rows(shapes, 0) and self.guards.hold(shapes)

    def _largest(self, size: Size, shapes: Shapes, wanted: int, multiple: int) -> int:
        """The largest that is admitted, from the batch's own up to the wanted one."""
        least = size.of(shapes)
        candidates = range(min(wanted, size.limit) // multiple * multiple, least - 1, -multiple)
        return next((number for number in candidates if self.guards.hold(size.set(shapes, number))), least)

    def padded(self, everyones: Sequence[Shapes], multiple: int, longest: int | None) -> Shapes:
        """What the ranks' batches are padded to, but for their rows. With `longest`, padding is free."""
        target = everyones[0]
        for size in self.sizes:
            lengths = set(map(size.of, everyones))
            if size.why_not and len(lengths) > 1:
                hint = "pad it to one size yourself, or mask the padding out of the loss"
                message = (
                    f"'{size.dims[0][0]}' has other sizes on other ranks, and padding it would change {size.why_not}"
                )
                raise PirError(message, hint=hint)
            target = size.set(target, max(lengths))
        for size in (size for size in self.sizes if not size.why_not):
            buckets = _buckets()
            if longest is not None:
                buckets = _roomy_buckets(longest)
            bucket = next(number for number in buckets if number >= size.of(target))
            target = size.set(target, self._largest(size, target, bucket + -bucket % multiple, multiple))
        return target


def padded(x: Tensor, shape: Sequence[int], fill: float | None) -> Tensor:
    """Along one dimension at most."""
    if x.shape == shape:
        return x
    if fill is None and len(x):
        return torch.cat([x, x[:1].expand(shape[0] - len(x), *x.shape[1:])])
    out = x.new_full(tuple(shape), fill or 0)
    out[tuple(map(slice, x.shape))] = x
    return out


def varying_dims(
    everyones: Sequence[Shapes], example: Mapping[str, Tensor], earlier: Sequence[Regime]
) -> list[list[Dim]]:
    """The dimensions that have differed so far, and those that usually do: the second of a tensor of integers."""
    known = {dim for regime in earlier for size in regime.sizes for dim in size.dims}
    alike: dict[tuple[int, ...], list[Dim]] = {}
    seeds: set[tuple[int, ...]] = set()
    for key, x in example.items():
        for dim in range(1, x.ndim):
            sizes = (x.shape[dim], *(shapes[key][dim] for shapes in everyones))
            if len(set(sizes)) > 1 or (key, dim) in known or (dim == 1 and not x.is_floating_point()):
                seeds.add(sizes)
            elif dim > 1:
                continue
            alike.setdefault(sizes, []).append((key, dim))
    return [dims for sizes, dims in alike.items() if sizes in seeds and min(sizes[1:]) > 1]


def fused_program(module: ModuleOp) -> ModuleOp:
    fused = transform(module, Fuse())
    set_body(fused.body.block, without_dead_ops(normalize(fused.body.block)))
    return fused


def _lookup_limit(ops: Sequence[Op], longer: Sequence[Op], length: int) -> int:
    """The positions that a model counts itself must stay inside the tables that it looks them up in."""
    limit = _UNLIMITED
    constants = (Constants(ops), Constants(longer))
    for pair in zip(ops, longer):
        if not pair[0].definition.is_known or pair[0].definition.is_plumbing:
            continue
        for port, bound in pair[0].definition.index_limits(call_of(pair[0])).items():
            indices: list[Any] = [op.operand(port) for op in pair]
            if indices[0] in constants[0].values and bound == pair[1].definition.index_limits(call_of(pair[1]))[port]:
                largest, next_largest = (known.whole(x).max() for known, x in zip(constants, indices))
                if largest != next_largest:
                    limit = min(limit, length + bound - 1 - int(largest))
    return limit


def _feeds_behind(values: Sequence[SSAValue]) -> set[str]:
    """Those that reach the values through no matmul and no look-up."""
    pending = list(map(producer, values))
    seen: set[Op] = set()
    while pending:
        op = pending.pop()
        if op not in seen and not op.definition.is_product:
            seen.add(op)
            pending += map(producer, content_inputs(op))
    return {name_of(op) for op in seen if op.definition.declares}


def analyzed(dims: Sequence[Dim], ops: Sequence[Op], longer: Sequence[Op]) -> Size:
    """`longer` is the program for a size that is greater by one."""
    feeds = {name_of(op): op for op in ops if op.definition.declares and not is_variable(op)}
    fills: dict[str, float | None] = {key: fill_for(feeds[key].results[0]) for key, _ in dims}
    if dims[0][1] == 0:
        # A row of zeros might give a NaN, which no ignored label hides from the gradient.
        fills = {key: fill if fill and fill < 0 else None for key, fill in fills.items()}
    try:
        flow = PaddingFlow(ops, longer, fills)
    except Inexact as noticed:
        layer = noticed.op.attr("struct_name", "").strip("/").replace("/", ".")
        return Size(tuple(dims), fills, f"{noticed.op.definition.short_name} in {layer or 'the model'}")
    published = {name_of(op): op.operand_values[0] for op in ops if op.definition.publishes}
    outputs = {name: [one.dim for one in flow.padded.get(value, ())] for name, value in published.items()}
    key, dim = dims[0]
    limit = _lookup_limit(ops, longer, layout_of(feeds[key]).shape[dim])
    behind = _feeds_behind(flow.finite_masks)
    masks = [key for key, dim in dims if key in behind and dim == 1 and layout_of(feeds[key]).ndim == 2]
    return Size(tuple(dims), fills, "", limit, outputs, masks, flow.reach)


def sizes_of(
    groups: Sequence[Sequence[Dim]], shapes: Shapes, guards: Guards, program_for: Callable[[Shapes], ModuleOp]
) -> list[Size]:
    """Analyzes each group of dimensions, on the programs for these shapes and for a neighbour that the guards admit."""
    sizes: list[Size] = []
    for dims in groups:
        size = Size(tuple(dims), {}, "the model's Python code")
        pairs = [[size.set(shapes, size.of(shapes) + step) for step in steps] for steps in ((0, 1), (-1, 0))]
        pair = next((pair for pair in pairs if all(map(guards.hold, pair))), None)
        if pair is not None:
            with suppress(PirError):
                size = analyzed(dims, *(body_ops(program_for(one).body.block) for one in pair))
        sizes.append(size)
    return sizes
