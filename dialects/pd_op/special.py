"""Functions that Paddle has no op for. Each is a formula, from which all but its gradient follows."""

from __future__ import annotations

import math
from types import SimpleNamespace

from ..opdef.definition import Formula
from ..opdef.schema import Call
from .elementwise import Elementwise, summed_to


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
