"""Loss functions."""

from __future__ import annotations

from collections.abc import Collection
from types import SimpleNamespace

from xdsl.ir import SSAValue

from ...core.diagnostics import require
from ..dist.tensors import DYNAMIC, Spec
from ..opdef.definition import Emitted, Gradients, OpDef
from ..opdef.emit import Emitter
from ..opdef.local import Local
from ..opdef.operation import spec_of
from ..opdef.rule import Rule, factors, whole_at
from ..opdef.schema import Attr, Call, Inferred
from ..opdef.work import Kernel
from .indexing import require_indices
from .normalization import less_maximum, require_floats, wide_operand
from .shapes import axis_of, same_shape


def _loss_type(c: Call, scores: Spec) -> Spec:
    """Checks the label against `scores`, which has an entry for each class."""
    require_floats("the input", scores)
    require(scores.ndim, "the input needs at least one dimension")
    axis = axis_of(c.axis, scores.ndim)
    loss = scores.with_shape((*scores.shape[:axis], 1, *scores.shape[axis + 1 :]))
    (require_floats if c.soft_label else require_indices)("label", c.label)
    shape = scores.shape if c.soft_label else loss.shape
    require(same_shape(c.label.shape, shape), f"label should have shape {list(shape)}, but is {c.label}")
    return loss


def _dims(c: Call, scores: Spec) -> tuple[str, str]:
    """The factors of a tensor with an entry for each class, and those of the loss."""
    dims = factors(scores.ndim)
    loss = whole_at(dims, [c.axis])
    return dims if c.use_softmax and scores.shape[c.axis] != DYNAMIC else loss, loss


def _is_labelled(c: Call, local: Local, name: str) -> SSAValue:
    """Whether each entry in the rank's tile of the operand `name` is the class that the label names."""
    shape = local.local_shape(name)
    axis = axis_of(c.axis, len(shape))
    classes = local.arange(0, shape[axis], 1, dtype="int64")
    classes = local.add(classes, local.constant(local.offset(name, axis), "int64"))
    if axis < len(shape) - 1:
        classes = local.unsqueeze(classes, range(1, len(shape) - axis))
    return local.equal(local.as_dtype(local.value("label"), "int64"), classes)


def _unless_ignored(c: Call, local: Local, value: SSAValue, scores: str) -> SSAValue:
    """Also stops the run at a label that is no class, which each rank would take for another's."""
    label, dtype = local.value("label"), spec_of(value).dtype
    counts = local.not_equal(label, local.constant(c.ignore_index, c.label.dtype))
    # Of Paddle's ops, a look-up checks its ids on every device. This one finds zeros.
    table = local.constant(0.0, dtype, (local.layout(scores).shape[c.axis], 1))
    checked = local.where(counts, label, local.zeros_like(label))
    zeros = local.squeeze(local.embedding(checked, table, cause="the check of a split cross entropy's labels"), [-1])
    return local.where(counts, local.add(value, zeros), local.zeros_like(value))


class CrossEntropyWithSoftmax(OpDef):
    """The softmax along `axis` and its cross entropy with `label`: a class or, if `soft_label`, a distribution."""

    name = "pd_op.cross_entropy_with_softmax"
    signature = "input, label -> softmax, loss"
    attrs = {
        "soft_label": Attr("bool", False),
        "use_softmax": Attr("bool", True),
        "numeric_stable_mode": Attr("bool", True),
        "ignore_index": Attr("i32", -100),
        "axis": Attr("i32", -1),
    }
    grad = "label, softmax, loss_grad -> input_grad"
    precision = "high"
    logits = "input"
    is_proved_split = True

    def infer(self, c: Call) -> Inferred:
        return [c.input, _loss_type(c, c.input)]

    def rule(self, c: Call) -> Rule:
        scores, loss = _dims(c, c.input)
        dims = {"input": scores, "label": scores if c.soft_label else loss, "softmax": scores, "loss": loss}
        return Rule(dims, exchanged={} if scores == loss else {scores[c.axis]: 4 if c.soft_label else 3})

    def localize(self, c: Call, local: Local) -> Emitted:
        if not local.is_split("input", c.axis):
            return None
        axis = axis_of(c.axis, c.input.ndim)
        shifted = less_maximum(local, "input", axis)
        exponentials = local.exp(shifted)
        if c.soft_label:
            label = local.as_dtype(local.value("label"), spec_of(shifted).dtype)
            terms = [exponentials, local.multiply(label, shifted), label]
        else:
            terms = [exponentials, local.where(_is_labelled(c, local, "input"), shifted, local.zeros_like(shifted))]
        # The sums travel together, in one all-reduce.
        packed = local.concat([local.sum(term, [axis], keepdim=True) for term in terms], axis)
        packed = local.reduce_over(packed, local.group("input", axis), "sum")
        total, picked, *label_sum = local.split_with_num(packed, axis, num=len(terms))
        if c.soft_label:
            loss = local.subtract(local.multiply(local.log(total), label_sum[0]), picked)
        else:
            loss = _unless_ignored(c, local, local.subtract(local.log(total), picked), "input")
        return [local.as_dtype(result, c.input.dtype) for result in (local.divide(exponentials, total), loss)]

    def flops(self, c: Call) -> int:
        return 5 * c.input.size

    def index_limits(self, c: Call) -> dict[str, int]:
        return {} if c.soft_label else {"label": c.input.shape[c.axis]}

    def special_indices(self, c: Call) -> dict[str, int]:
        return {} if c.soft_label else {"label": c.ignore_index}

    def backward(self, c: Call, b: Emitter, v: SimpleNamespace, needed: Collection[str]) -> Gradients:
        # As in Paddle, no gradient flows back through the result `softmax`.
        return {} if v.loss_grad is None else super().backward(c, b, v, needed)

    def grad_infer(self, g: Call) -> Inferred:
        loss = _loss_type(g, g.softmax)
        require(same_shape(loss.shape, g.loss_grad.shape), f"loss_grad is {g.loss_grad}, but the loss is {loss}")
        return g.softmax

    def grad_rule(self, g: Call, derived: Rule) -> Rule:
        scores, loss = _dims(g, g.softmax)
        dims = {
            "label": scores if g.soft_label else loss,
            "softmax": scores,
            "loss_grad": loss,
            "input_grad": scores,
        }
        return Rule(dims, linear=["loss_grad"])

    def grad_localize(self, g: Call, local: Local) -> Emitted:
        if g.soft_label or not local.is_split("softmax", g.axis):
            return None
        softmax = wide_operand(local, "softmax")
        error = local.subtract(softmax, local.as_dtype(_is_labelled(g, local, "softmax"), spec_of(softmax).dtype))
        input_grad = local.multiply(error, _unless_ignored(g, local, wide_operand(local, "loss_grad"), "softmax"))
        return local.as_dtype(input_grad, g.input_grad.dtype)

    def counts_along(self, c: Call) -> tuple[str, int] | None:
        return ("softmax", c.axis) if c.definition.forward and not c.soft_label else None

    def kernels(self, c: Call) -> list[Kernel]:
        """A row of logits does not stay in the cache, so the softmax reads it three times. It is then exponentiated."""
        return [Kernel(4 * c.input.nbytes), Kernel(2 * c.input.nbytes)]
