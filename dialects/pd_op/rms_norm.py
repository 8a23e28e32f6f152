"""Normalization by the root mean square."""

from __future__ import annotations

from ...core.diagnostics import require
from ..dist.tensors import Spec, wide
from ..opdef.definition import OpDef
from ..opdef.rule import WHOLE, Rule, factors
from ..opdef.schema import Attr, Call, Inferred
from ..opdef.work import normalizing_gradient
from .normalization import require_floats
from .shapes import same_shape


class RmsNorm(OpDef):
    """Divides the last dimensions, of `normalized_shape`, by their root mean square, then applies `scale`."""

    name = "pd_op.rms_norm"
    signature = "x, scale? -> y, invvar"
    attrs = {"normalized_shape": Attr("i64[]", ()), "epsilon": Attr("f64", 1e-5)}
    grad = "x, scale?, invvar, y_grad -> x_grad, scale_grad"
    precision = "high"
    may_be_redefined = True
    grad_kernels = normalizing_gradient

    def infer(self, c: Call) -> Inferred:
        require_floats("x", c.x)
        last = list(c.normalized_shape)
        fits = last and same_shape(c.x.shape[-len(last) :], last)
        require(fits, f"normalized_shape {last} should be the last sizes of {c.x}")
        if c.scale is not None:
            require_floats("scale", c.scale)
            require(same_shape(c.scale.shape, last), f"scale should have shape {last}, but is {c.scale}")
        return [c.x, Spec(c.x.shape[: -len(last)], wide(c.x.dtype))]

    def rule(self, c: Call) -> Rule:
        last = WHOLE * len(c.normalized_shape)
        rows = factors(c.x.ndim - len(last))
        return Rule({"x": rows + last, "scale": last, "y": rows + last, "invvar": rows})

    def flops(self, c: Call) -> int:
        return 4 * c.x.size
