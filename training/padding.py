"""The sizes of a batch that a program lets vary: whether each may be padded, and with what.

That follows from the model's program, and from nothing else.
"""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ..analysis.training import content_inputs
from ..core.sizes import LARGEST, Symbol, Undecided, as_linear, size_of, symbols_in
from ..dialects.opdef.calls import call_of
from ..dialects.opdef.operation import Op, producer, spec_of
from ..dialects.pir.module import body_ops, is_variable, layout_of, name_of, set_body, without_dead_ops
from ..formats.torch.sizes import Dim
from ..transforms.editing.normal_form import normalize
from ..transforms.framework.driver import transform
from ..transforms.fuse import Fuse
from ..transforms.fuse_attention.stripes import Ramp
from ..transforms.unpad.flow import Inexact, PaddingFlow, fill_for
from .batches import Shapes


class VaryingSize(NamedTuple):
    """Some dimensions that are equal in each rank's batch, such as the length of its ids and of its labels."""

    dims: Sequence[Dim]
    # What each tensor is padded with. A row that is added has None for a copy of the first row's values.
    fills: Mapping[str, float | None]
    # The op that would notice padding, or an empty string if none would.
    why_not: str
    # Beyond this, a position would be looked up past the end of a table.
    limit: int = LARGEST
    # For each output, its dimensions that grow with this size.
    outputs: Mapping[str, Sequence[int]] = {}
    # The tensors that hide keys only by a finite number, as eager attention does, and how far back a query sees.
    finite_masks: Sequence[str] = ()
    reach: float = math.inf
    # The values that the program takes in one rank's micro-batch, and whether the ranks may differ in them.
    least: int = 1
    most: int = LARGEST
    multiple: int = 1
    may_differ: bool = False

    def shows_in(self, tensors: Mapping[str, Tensor]) -> bool:
        """Under a finite mask, a query that sees no key attends to all, and so to those that would be added."""
        for key in self.finite_masks:
            seen = (tensors[key].cpu() != self.fills[key]).cumsum(1)
            if self.reach < seen.shape[1]:
                seen = seen - F.pad(seen, (int(self.reach) + 1, 0))[:, : seen.shape[1]]
            if not seen.all():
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

    def next_taken(self, size: int) -> int:
        """The first value from that one on which the program takes, unless it is beyond `most`."""
        size = max(size, self.least)
        return size + -size % self.multiple


def padded(x: Tensor, shape: Sequence[int], fill: float | None) -> Tensor:
    """Along one dimension at most."""
    if x.shape == tuple(shape):
        return x
    if fill is None and len(x):
        return torch.cat([x, x[:1].expand(shape[0] - len(x), *x.shape[1:])])
    out = x.new_full(tuple(shape), fill or 0)
    out[tuple(map(slice, x.shape))] = x
    return out


def fused_program(module: ModuleOp) -> ModuleOp:
    try:
        fused = transform(module, Fuse())
    except Undecided:
        # The same ops say as much about the padding when they are apart.
        fused = transform(module)
    set_body(fused.body.block, without_dead_ops(normalize(fused.body.block)))
    return fused


def _lookup_limit(ops: Sequence[Op], flow: PaddingFlow) -> int:
    """The positions that a model counts itself must stay inside the tables that it looks them up in."""
    limit = LARGEST
    for op in ops:
        if not op.definition.is_known or op.definition.is_plumbing:
            continue
        for port, bound in op.definition.index_limits(call_of(op)).items():
            indices = op.operand(port)
            assert indices is not None
            if indices not in flow.constants.values or indices not in flow.padded or symbols_in(bound):
                continue
            form = flow.constants.formulas.of(indices)
            if not isinstance(form, Ramp):
                # It has been clamped or put into buckets, or else the look-up stops with an error.
                continue
            linear = as_linear(form.extremes(spec_of(indices).shape)[1])
            if linear and linear[0] is flow.symbol and linear[1] > 0:
                limit = min(limit, (bound - 1 - linear[2]) // linear[1])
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


def varying_size(fused: ModuleOp, symbol: Symbol, is_cut: bool = False) -> VaryingSize:
    """For a program as `fused_program` gives it. If it `is_cut`, padding is just cut off the end of its outputs."""
    ops = body_ops(fused.body.block)
    feeds = {name_of(op): op for op in ops if op.definition.declares and not is_variable(op)}
    sizes = {(key, dim): size for key, op in feeds.items() for dim, size in enumerate(layout_of(op).shape)}
    dims = [dim for dim, size in sizes.items() if size == size_of(symbol)]
    fills: dict[str, float | None] = {key: fill_for(feeds[key].results[0]) for key, _ in dims}
    if dims[0][1] == 0:
        # A row of zeros might give a NaN, which no ignored label hides from the gradient.
        fills = {key: fill if fill and fill < 0 else None for key, fill in fills.items()}
    unpadded = VaryingSize(dims, fills, "the model's Python code")
    if sum(symbol in symbols_in(size) for size in sizes.values()) > len(dims):
        return unpadded
    try:
        flow = PaddingFlow(ops, symbol, fills)
        limit = _lookup_limit(ops, flow)
    except Inexact as noticed:
        layer = noticed.op.attr("struct_name", "").strip("/").replace("/", ".")
        return unpadded._replace(why_not=f"{noticed.op.definition.short_name} in {layer or 'the model'}")
    except Undecided:
        return unpadded
    published = {name_of(op): op.operand_values[0] for op in ops if op.definition.publishes}
    outputs = {name: [one.dim for one in flow.padded.get(value, ())] for name, value in published.items()}
    for name, value in published.items() if is_cut else ():
        grown = {dim: size for dim, size in enumerate(spec_of(value).shape) if symbol in symbols_in(size)}
        if grown.keys() != set(outputs[name]) or any(symbols_in(size - size_of(symbol)) for size in grown.values()):
            return unpadded._replace(why_not=f"the output '{name}'")
    behind = _feeds_behind(flow.finite_masks)
    masks = [key for key, dim in dims if key in behind and dim == 1 and layout_of(feeds[key]).ndim == 2]
    return VaryingSize(dims, fills, "", limit, outputs, masks, flow.reach)
