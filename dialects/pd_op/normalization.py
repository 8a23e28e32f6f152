"""Softmax and layer normalization."""

from __future__ import annotations

from collections.abc import Collection
from types import SimpleNamespace

from xdsl.ir import SSAValue

from ...core.diagnostics import require
from ..dist.tensors import Spec, wide
from ..opdef.definition import Emitted, Gradients, OpDef
from ..opdef.emit import Emitter
from ..opdef.local import Local
from ..opdef.rule import WHOLE, Rule, factors
from ..opdef.schema import Attr, Call, Inferred
from ..opdef.terms import Term
from ..opdef.work import Kernel, made_by, normalizing_gradient, traffic_of
from .reshaping import product
from .shapes import axis_of, same_shape


def require_floats(name: str, spec: Spec) -> None:
    require(spec.is_float, f"{name} should hold floats, not {spec.dtype}")


def wide_operand(local: Local, name: str) -> SSAValue:
    """The operand, in float32 if it has 16 bits."""
    return local.as_dtype(local.value(name), wide(local.local_spec(name).dtype))


def less_maximum(local: Local, name: str, axis: int) -> SSAValue:
    """The operand less its maximum along a split axis, which keeps `exp` from overflowing."""
    x = wide_operand(local, name)
    return local.subtract(x, local.reduce_over(local.max(x, [axis], keepdim=True), local.group(name, axis), "max"))


def _total(local: Local, value: SSAValue, name: str, axis: int) -> SSAValue:
    """The sum of `value` along `axis`, on which it is split as the operand `name` is."""
    return local.reduce_over(local.sum(value, [axis], keepdim=True), local.group(name, axis), "sum")


class _Softmax(OpDef):
    attrs = {"axis": Attr("i32", -1)}
    grad = "out, out_grad -> x_grad"
    logits = "x"
    precision = "high"
    is_proved_split = True

    def emit_split(self, local: Local, shifted: SSAValue, axis: int) -> SSAValue:
        """The result for a split axis, from the operand less its maximum."""
        raise NotImplementedError

    def emit_split_grad(self, local: Local, out: SSAValue, out_grad: SSAValue, axis: int) -> SSAValue:
        raise NotImplementedError

    def infer(self, c: Call) -> Inferred:
        require_floats("x", c.x)
        axis_of(c.axis, c.x.ndim)
        return c.x

    def rule(self, c: Call) -> Rule:
        dims = factors(c.x.ndim)
        return Rule({"x": dims, "out": dims}, exchanged={dims[c.axis]: 2} if dims else {})

    def localize(self, c: Call, local: Local) -> Emitted:
        if not c.x.ndim or not local.is_split("x", c.axis):
            return None
        return local.as_dtype(self.emit_split(local, less_maximum(local, "x", c.axis), c.axis), c.out.dtype)

    def flops(self, c: Call) -> int:
        return 5 * c.out.size

    def grad_rule(self, g: Call, derived: Rule) -> Rule:
        dims = factors(g.out.ndim)
        exchanged = {dims[g.axis]: 1} if dims else {}
        return Rule(dict.fromkeys(("out", "out_grad", "x_grad"), dims), linear=["out_grad"], exchanged=exchanged)

    def grad_localize(self, g: Call, local: Local) -> Emitted:
        if not g.out.ndim or not local.is_split("out", g.axis):
            return None
        x_grad = self.emit_split_grad(local, wide_operand(local, "out"), wide_operand(local, "out_grad"), g.axis)
        return local.as_dtype(x_grad, g.x_grad.dtype)

    def kernels(self, c: Call) -> list[Kernel]:
        return [Kernel(traffic_of(c), sum(spec.size for spec in made_by(c)))]

    grad_kernels = kernels


class Softmax(_Softmax):
    """Exponentials that are scaled to sum to 1 along `axis`."""

    name = "pd_op.softmax"

    def emit_split(self, local: Local, shifted: SSAValue, axis: int) -> SSAValue:
        exponentials = local.exp(shifted)
        return local.divide(exponentials, _total(local, exponentials, "x", axis))

    def emit_split_grad(self, local: Local, out: SSAValue, out_grad: SSAValue, axis: int) -> SSAValue:
        expected = _total(local, local.multiply(out, out_grad), "out", axis)
        return local.multiply(out, local.subtract(out_grad, expected))


class LogSoftmax(_Softmax):
    """The logarithm of `softmax`."""

    name = "pd_op.log_softmax"

    def emit_split(self, local: Local, shifted: SSAValue, axis: int) -> SSAValue:
        return local.subtract(shifted, local.log(_total(local, local.exp(shifted), "x", axis)))

    def emit_split_grad(self, local: Local, out: SSAValue, out_grad: SSAValue, axis: int) -> SSAValue:
        return local.subtract(out_grad, local.multiply(local.exp(out), _total(local, out_grad, "out", axis)))


class LayerNorm(OpDef):
    """Gives the dimensions from `begin_norm_axis` on mean 0 and variance 1, then applies `scale` and `bias`."""

    name = "pd_op.layer_norm"
    signature = "x, scale?, bias? -> out, mean, variance"
    attrs = {"epsilon": Attr("f32", 1e-5), "begin_norm_axis": Attr("i32", 1)}
    grad = "x, scale?, bias?:shape, mean, variance, out_grad -> x_grad, scale_grad, bias_grad"
    precision = "high"
    grad_kernels = normalizing_gradient

    def infer(self, c: Call) -> Inferred:
        require_floats("x", c.x)
        require(c.x.ndim, "x needs at least one dimension")
        axis = axis_of(c.begin_norm_axis, c.x.ndim)
        width = product(c.x.shape[axis:])
        for name, spec in (("scale", c.scale), ("bias", c.bias)):
            if spec is not None:
                require_floats(name, spec)
                require(same_shape(spec.shape, [width]), f"{name} should have shape [{width}], but is {spec}")
        statistic = Spec(c.x.shape[:axis], wide(c.x.dtype))
        return [c.x, statistic, statistic]

    def rule(self, c: Call) -> Rule:
        rows = factors(axis_of(c.begin_norm_axis, c.x.ndim))
        x = rows.ljust(c.x.ndim, WHOLE)
        return Rule({"x": x, "scale": WHOLE, "bias": WHOLE, "out": x, "mean": rows, "variance": rows})

    def flops(self, c: Call) -> int:
        return 8 * c.x.size

    def backward(self, c: Call, b: Emitter, v: SimpleNamespace, needed: Collection[str]) -> Gradients:
        # As in Paddle, no gradient flows back through the statistics.
        return {} if v.out_grad is None else super().backward(c, b, v, needed)


def batch_normalized(
    x: Term, scale: Term | None, bias: Term | None, axis: int, epsilon: float, given: tuple[Term, Term] | None = None
) -> tuple[Term, Term, Term]:
    """Batch norm, and the mean and variance of each channel: those `given`, or else the batch's own.

    As in a fused kernel, backward keeps just one tensor of the input's size and type. The statistics are wide.
    """
    # The squares could overflow in float16.
    x = x.to("float32") if x.dtype == "float16" else x
    axes, dtype = [dim for dim in range(x.ndim) if dim != axis], wide(x.dtype)

    def average(term: Term) -> Term:
        return term.mean(axes) if x.dtype == dtype else term.sum(axes, dtype=dtype) / (x.spec.size // x.shape[axis])

    mean = given[0].to(dtype) if given else average(x)
    centre = mean.to(x.dtype)
    centred = x - centre.along(axis, x.ndim)
    variance = given[1].to(dtype) if given else average(centred.square())
    # What rounding has left of the mean.
    rest = None if x.dtype == dtype else (mean - centre.to(dtype)).detached()
    variance = variance - rest.square() if rest and not given else variance
    factor = (variance + epsilon).rsqrt()
    factor = factor * scale.to(dtype) if scale else factor
    shift = bias and bias.to(dtype)
    if rest:
        shift = shift - rest * factor if shift else -(rest * factor)
    y = centred * factor.to(x.dtype).along(axis, x.ndim)
    return y + shift.to(x.dtype).along(axis, x.ndim) if shift else y, mean, variance
