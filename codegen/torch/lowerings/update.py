"""The gradient's norm, and Adam."""

from __future__ import annotations

from typing import Any

from xdsl.ir import SSAValue

from ....analysis.execution.views import is_scaled_by_reader
from ....dialects.opdef.buffers import buffer_uses, is_overwritten
from ....dialects.opdef.calls import call_of
from ....dialects.opdef.operation import Op, producer
from ....dialects.opdef.schema import NotConstant
from ....dialects.pd_op import AdamInplaceOp, AdamwInplaceOp
from ....dialects.pir.module import is_variable
from ..arguments import Arguments, number_in
from ..syntax import Code, code, text
from .table import lowers


def _unscaled(a: Arguments, name: str) -> tuple[SSAValue, Any]:
    """A gradient before the factors that its reader applies, and their product or None."""
    value = a.op.operand(name)
    assert value is not None
    product = None
    while (op := producer(value)) and is_scaled_by_reader(op):
        value, scale = op.operand_values
        if not is_overwritten(scale) and isinstance(number_in(scale), int | float):
            factor = code("{number}", number=number_in(scale))
        else:
            factor = code("{scale}.reshape(())", scale=a.context.code_for(scale))
        if product is not None:
            factor = code("{product} * {factor}", product=product, factor=factor)
        product = factor
    return value, product


@lowers("squared_l2_norm")
def _squared_norm(a: Arguments) -> Code:
    x, factor = _unscaled(a, "x")
    norm = a.code("squared_norm({x}).to({dtype})", x=a.context.code_for(x))
    if factor is None:
        return norm
    return code("{norm} * ({factor}) ** 2", norm=norm, factor=factor)


@lowers("adam_", "adamw_")
def _adam(a: Arguments) -> Code:
    grad, factor = _unscaled(a, "grad")
    given: dict[str, object] = {"grad": a.context.code_for(grad), "factor": factor}
    given["spends_grad"] = factor is not None and a.context.is_spent(a.op, grad)
    if has_steady_betas(a.op):
        given["counts_steps"] = a.context.outers.of(text("rank.counts_steps"), "counts_steps")
    return a.call("adamw_", **given)


def has_steady_betas(op: Op) -> bool:
    """Whether it is an Adam that alone writes its powers of the betas, so that they count its steps."""
    if not isinstance(op, AdamInplaceOp | AdamwInplaceOp):
        return False
    c = call_of(op)
    if c.use_global_beta_pow or NotConstant in (c.arguments["beta1"], c.arguments["beta2"]):
        return False
    powers = (op.beta1_pow, op.beta2_pow)
    return all(is_variable(producer(power)) and buffer_uses(power).writers == [op] for power in powers)


@lowers("check_finite")
def _check_finite(a: Arguments) -> Code:
    return a.code("rank.check_finite({x}, {sources}, {what})")
