"""What a step tells the loop around it: gradients for an optimizer outside, and results that are not finite."""

from __future__ import annotations

from ...core.diagnostics import require
from ..opdef.definition import OpDef
from ..opdef.rule import Rule, factors
from ..opdef.schema import Attr, Call, Inferred


class HandOver(OpDef):
    """Writes `grad * scale` to `kept`, which is placed like the weight. It stands where an update would."""

    name = "pir.hand_over_"
    signature = "param:shape, grad, kept -> kept_out"
    attrs = {"scale": Attr("f64", 1.0)}
    inplace = {"kept_out": "kept"}
    is_optimizer = True

    def infer(self, c: Call) -> Inferred:
        require(c.param.shape == c.grad.shape == c.kept.shape, f"grad is {c.grad}, but param is {c.param}")
        return c.kept

    def rule(self, c: Call) -> Rule:
        return Rule(dict.fromkeys(("param", "grad", "kept", "kept_out"), factors(c.grad.ndim)))


class CheckFinite(OpDef):
    """Has the PyTorch runtime note `what` if `x`, which is computed from `sources`, is the first that is not finite."""

    name = "pir.check_finite"
    signature = "x, sources[]? ->"
    attrs = {"what": Attr("str")}
    has_effect = True

    def needs_host(self, c: Call) -> bool:
        return True
