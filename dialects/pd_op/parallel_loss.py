"""Paddle's cross entropy over classes that are split, whose kernel holds its own all-reduces."""

from __future__ import annotations

from collections.abc import Collection
from types import SimpleNamespace

from ...core.diagnostics import require
from ..dist.tiles import Offset
from ..opdef.catalog import definition_named
from ..opdef.definition import Emitted, Formula, Gradients, OpDef
from ..opdef.emit import Emitter
from ..opdef.local import Local
from ..opdef.rule import Rule
from ..opdef.schema import Attr, Call, Inferred
from .losses import CrossEntropyWithSoftmax


def plain_call(c: Call) -> tuple[OpDef, Call]:
    """`cross_entropy_with_softmax`, and its call on the same tensors."""
    plain = definition_named(CrossEntropyWithSoftmax.name)
    assert isinstance(plain, OpDef)
    arguments = {name: attr.default for name, attr in plain.attrs.items()}
    arguments |= {"input": c.input, "label": c.label, "ignore_index": c.ignore_index}
    return plain, Call(plain, arguments, c.results)


class ParallelCrossEntropy(OpDef):
    """`cross_entropy_with_softmax` over the last dimension. Lowering sets `rank`, `nranks` and the ring."""

    name = "pd_op.c_softmax_with_cross_entropy"
    signature = "input, label -> softmax, loss"
    attrs = {
        "ignore_index": Attr("i64", -100),
        "ring_id": Attr("i32", 0),
        "rank": Attr("i32", 0),
        "nranks": Attr("i32", 0),
    }
    precision = "high"
    logits = "input"

    def infer(self, c: Call) -> Inferred:
        require(c.input.ndim and c.label.ndim == c.input.ndim, f"label should have a last size of 1, but is {c.label}")
        plain, call = plain_call(c)
        return plain.infer(call)

    def rule(self, c: Call) -> Rule:
        return plain_call(c)[1].sharding_rule

    def formula(self, c: Call, t: SimpleNamespace) -> Formula:
        return t.input.cross_entropy_with_softmax(t.label, ignore_index=c.ignore_index)

    def localize(self, c: Call, local: Local) -> Emitted:
        if local.layout("input").dist is None or not local.is_split("input", -1):
            return local.cross_entropy_with_softmax(
                local.value("input"), local.value("label"), ignore_index=c.ignore_index
            )
        group = local.group("input", -1)
        classes = c.input.shape[-1]
        if not isinstance(classes, int) or classes % group.size:
            # Paddle's kernel takes all ranks to have equally many classes.
            plain, call = plain_call(c)
            return plain.localize(call, local)
        return local.update(group=group, rank=Offset(group, group.size), nranks=group.size, ring_id=None)

    def backward(self, c: Call, b: Emitter, v: SimpleNamespace, needed: Collection[str]) -> Gradients:
        plain, call = plain_call(c)
        return plain.backward(call, b, v, needed)

    def flops(self, c: Call) -> int:
        return 5 * c.input.size

    def index_limits(self, c: Call) -> dict[str, int]:
        return {"label": c.input.shape[-1]}

    def special_indices(self, c: Call) -> dict[str, int]:
        return {"label": c.ignore_index}
