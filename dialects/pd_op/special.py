"""Functions that Paddle has no op for. Each is a formula, from which all but its gradient follows."""

from __future__ import annotations

import math
from collections.abc import Collection
from types import SimpleNamespace

from ...core.diagnostics import require
from ..dist.tensors import wide
from ..opdef.definition import Formula, Gradients
from ..opdef.emit import Emitter
from ..opdef.schema import Call, Inferred
from ..opdef.terms import Term
from .elementwise import Elementwise, summed_to
from .shapes import same_shape


class _Special(Elementwise):
    floats_only = may_be_redefined = True
    in_paddle = has_inplace_form = False
    precision = "high"


class Erfc(_Special):
    """`1 - erf(x)`, precise also where that is tiny."""

    name = "pd_op.erfc"
    grad = "x, out_grad -> x_grad"
    in_torch = "{x}.erfc()"

    def formula(self, c: Call, t: SimpleNamespace) -> Formula:
        # From 3 on, the difference cancels, and 16 terms of Laplace's continued fraction are exact.
        x = t.x.to("float64")
        far = fraction = x.maximum(x.like(3))
        for n in range(16, 0, -1):
            fraction = far + far.like(n / 2) / fraction
        return (x > 3).choose((-far.square()).exp() / fraction / math.sqrt(math.pi), 1 - x.erf())

    def grad_formula(self, g: Call, t: SimpleNamespace) -> Formula:
        return -t.x.erf_grad(t.out_grad)


class Hypot(_Special):
    """`sqrt(x * x + y * y)`, without overflow. Its gradient at the origin is 0."""

    name = "pd_op.hypot"
    signature = "x, y -> out"
    grad = "x, y, out, out_grad -> x_grad, y_grad"
    in_torch = "{x}.hypot({y})"

    def formula(self, c: Call, t: SimpleNamespace) -> Formula:
        x, y = t.x.abs(), t.y.abs()
        large = x.maximum(y)
        length = large * ((x.minimum(y) / large).square() + 1).sqrt()
        return x.isinf().logical_or(y.isinf()).choose(math.inf, large.equal(large.like(0)).choose(0, length))

    def grad_formula(self, g: Call, t: SimpleNamespace) -> Formula:
        length = t.out.equal(t.out.like(0)).choose(1, t.out)
        return [summed_to(t.out_grad * (side / length), side.shape) for side in (t.x, t.y)]


class Fmod(_Special):
    """The exact remainder of `x / y` rounded towards zero. Paddle gets it exact only for quotients below 2 ** 29."""

    name = "pd_op.fmod"
    signature = "x, y -> out"
    grad = "x, y, out_grad -> x_grad, y_grad"
    in_torch = "{x}.fmod({y})"

    def formula(self, c: Call, t: SimpleNamespace) -> Formula:
        x, y = t.x.to("float64"), t.y.to("float64")
        return (x.abs() < y.abs()).choose(x, x - _truncated(x / y) * y)

    def grad_formula(self, g: Call, t: SimpleNamespace) -> Formula:
        quotient = _truncated(t.x.to(wide(t.x.dtype)) / t.y.to(wide(t.y.dtype)))
        return [
            summed_to(t.out_grad.assign(), t.x.shape),
            summed_to(-quotient * t.out_grad.to(quotient.dtype), t.y.shape),
        ]


def _truncated(x: Term) -> Term:
    return (x < 0).choose(x.ceil(), x.floor())


class Rectify(_Special):
    """`max(x, 0)`. Unlike `relu`, it passes a NaN on."""

    name = "pd_op.rectify"
    grad = "out, out_grad -> x_grad"
    precision = None
    in_torch = "{x}.relu()"
    grad_in_torch = "torch.ops.aten.threshold_backward({out_grad}, {out}, 0)"

    def formula(self, c: Call, t: SimpleNamespace) -> Formula:
        return (t.x < 0).choose(0, t.x)

    def grad_formula(self, g: Call, t: SimpleNamespace) -> Formula:
        return t.out.less_equal(t.out.like(0)).choose(0, t.out_grad)


class StraightThrough(_Special):
    """A copy of `x`, whose gradient goes to `y`. Unlike `x + (y - y.detach())`, it is right where `y` is infinite."""

    name = "pd_op.straight_through"
    signature = "x, y -> out"
    precision = None

    def infer(self, c: Call) -> Inferred:
        require(same_shape(c.x.shape, c.y.shape), f"mismatched shapes {c.x} and {c.y}")
        return super().infer(c)

    def formula(self, c: Call, t: SimpleNamespace) -> Formula:
        return t.x.assign()

    def backward(self, c: Call, b: Emitter, v: SimpleNamespace, needed: Collection[str]) -> Gradients:
        return {"x": b.zeros_like(v.out_grad) if "x" in needed else None, "y": b.assign(v.out_grad)}
