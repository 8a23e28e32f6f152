"""Gated activations that Paddle has no op for."""

from __future__ import annotations

from types import SimpleNamespace

from ...core.diagnostics import require
from ..opdef.definition import Formula, OpDef
from ..opdef.rule import Rule, factors
from ..opdef.schema import Attr, Call, Inferred
from ..pd_op.normalization import require_floats


class Geglu(OpDef):
    """`gelu(x) * y`. Its gradient works the activation out again, so that is not kept."""

    name = "pir.geglu"
    signature = "x, y -> out"
    attrs = {"approximate": Attr("bool", False)}
    grad = "x, y, out_grad -> x_grad, y_grad"
    may_be_redefined = True

    def infer(self, c: Call) -> Inferred:
        require_floats("x", c.x)
        require(c.x is c.y, f"x is {c.x}, but y is {c.y}")
        return c.x

    def rule(self, c: Call) -> Rule:
        return Rule(dict.fromkeys(("x", "y", "out"), factors(c.x.ndim)))

    def formula(self, c: Call, t: SimpleNamespace) -> Formula:
        return t.x.gelu(approximate=c.approximate) * t.y

    def grad_formula(self, g: Call, t: SimpleNamespace) -> Formula:
        gate_grad = t.x.gelu_grad(t.out_grad * t.y, approximate=g.approximate)
        return [gate_grad, t.out_grad * t.x.gelu(approximate=g.approximate)]
