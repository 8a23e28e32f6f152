"""The two ops of Muon. `sgd_` then takes the step."""

from __future__ import annotations

from types import SimpleNamespace

from ...core.diagnostics import require
from ..opdef.definition import Formula, OpDef
from ..opdef.rule import Rule, factors
from ..opdef.schema import Attr, Call, Inferred
from ..opdef.work import Kernel, product_kernel


class MomentumDirection(OpDef):
    """Moves `velocity` towards `grad` by `1 - mu`, unless `skip_update` holds, and yields a step's direction."""

    name = "pir.momentum_direction_"
    signature = "param:shape, grad, velocity, skip_update? -> velocity_out, direction"
    attrs = {"mu": Attr("f64", 0.95), "use_nesterov": Attr("bool", True)}
    inplace = {"velocity_out": "velocity"}
    is_optimizer = may_be_redefined = True

    def infer(self, c: Call) -> Inferred:
        require(
            c.grad is c.velocity and c.grad.shape == c.param.shape, f"grad is {c.grad}, but velocity is {c.velocity}"
        )
        return [c.velocity, c.velocity]

    def rule(self, c: Call) -> Rule:
        return Rule(dict.fromkeys(("param", "grad", "velocity", "velocity_out", "direction"), factors(c.grad.ndim)))


class Orthogonalize(OpDef):
    """Brings the singular values of each matrix of a stack near 1, by `steps` of Newton and Schulz's iteration."""

    name = "pir.orthogonalize"
    attrs = {
        "steps": Attr("i64", 5),
        "coefficients": Attr("f64[]", (3.4445, -4.775, 2.0315)),
        "epsilon": Attr("f64", 1e-7),
    }
    is_fused = may_be_redefined = True

    def infer(self, c: Call) -> Inferred:
        require(c.x.ndim == 3 and c.x.is_float, f"takes a stack of matrices, not {c.x}")
        require(len(c.coefficients) == 3 and 0 <= c.steps < 100, "takes three coefficients, and fewer than 100 steps")
        return c.x

    def rule(self, c: Call) -> Rule:
        return Rule({"x": "a..", "out": "a.."})

    def formula(self, c: Call, t: SimpleNamespace) -> Formula:
        is_tall, (linear, cubic, quintic) = c.x.shape[1] > c.x.shape[2], c.coefficients
        x = t.x.permuted(0, 2, 1) if is_tall else t.x
        x = x / x.square().sum([1, 2], keepdim=True).sqrt().maximum(x.like(c.epsilon))
        for _ in range(c.steps):
            gram = x.matmul(x, transpose_y=True)
            x = x.scale(linear) + (gram.scale(cubic) + gram.matmul(gram).scale(quintic)).matmul(x)
        return x.permuted(0, 2, 1) if is_tall else x

    def flops(self, c: Call) -> int:
        short, long = sorted(c.x.shape[1:])
        return c.steps * c.x.shape[0] * 2 * short * short * (2 * long + short)

    def workspace(self, c: Call) -> int:
        return 2 * c.x.nbytes

    def kernels(self, c: Call) -> list[Kernel]:
        return [product_kernel(self.flops(c) // max(3 * c.steps, 1), (c.x, c.x, c.x), c.x)] * (3 * c.steps)
