"""The fused relatives of `rms_norm` and `layer_norm`."""

from __future__ import annotations

from ...core.diagnostics import require
from ...dialects.dist.tensors import wide
from ...dialects.opdef.terms import Term
from .table import decomposition


def _rms_norm(x: Term, scale: Term, axis: int, epsilon: float) -> list[Term]:
    """The kernel of `rms_norm` takes one dtype."""
    dtype, shape = x.dtype if x.dtype == scale.dtype else wide(x.dtype), x.shape[axis:]
    return x.to(dtype).rms_norm(scale.to(dtype).view(*shape), normalized_shape=shape, epsilon=epsilon)


def _with_residual(x: Term, bias: Term | None, residual: Term | None, quant_scale: float) -> Term:
    require(quant_scale <= 0, "it quantises its result")
    require(residual or not bias, "it has a bias without a residual, which Paddle's kernels treat in different ways")
    x = x + residual if residual else x
    return x + bias if bias else x


@decomposition("fused_rms_norm_ext", "fast_rms_norm")
def fast_rms_norm(x: Term, scale: Term, *, epsilon: float) -> list[Term]:
    return _rms_norm(x, scale, -1, epsilon)


@decomposition("fused_rms_norm_quant")
def fused_rms_norm(
    x: Term,
    bias: Term | None,
    residual: Term | None,
    scale: Term,
    shift: Term | None,
    *,
    epsilon: float,
    begin_norm_axis: int,
    quant_scale: float,
) -> list[Term]:
    last = x.shape[begin_norm_axis:]
    total = _with_residual(x, bias and bias.view(*last), residual, quant_scale)
    out, inverse = _rms_norm(total, scale, begin_norm_axis, epsilon)
    return [out + shift.to(out.dtype).view(*last) if shift else out, total, inverse]


@decomposition("fast_ln", widens=True)
def fast_ln(x: Term, scale: Term, bias: Term, *, epsilon: float) -> list[Term]:
    out, mean, variance = x.layer_norm(scale, bias, epsilon=epsilon, begin_norm_axis=x.ndim - 1)
    return [out, mean, (variance + epsilon).rsqrt()]


@decomposition("fused_bias_residual_layernorm", widens=True)
def fused_layer_norm(
    x: Term,
    bias: Term | None,
    residual: Term | None,
    scale: Term | None,
    shift: Term | None,
    *,
    epsilon: float,
    residual_alpha: float,
    begin_norm_axis: int,
    quant_scale: float,
) -> list[Term]:
    residual = residual * residual_alpha if residual and residual_alpha != 1 else residual
    total = _with_residual(x, bias and bias.view(*x.shape[begin_norm_axis:]), residual, quant_scale)
    # With a residual and no weights, Paddle only adds.
    if residual and not scale and not shift:
        return [total]
    weights = (weight and weight.view(-1) for weight in (scale, shift))
    return [total.layer_norm(*weights, epsilon=epsilon, begin_norm_axis=begin_norm_axis)[0], total]
