"""Activations and other elementwise functions."""

from __future__ import annotations

import math

from ...dialects.opdef.terms import Term
from .table import decomposition


def _softplus(x: Term) -> Term:
    # Each branch sees only values that it cannot overflow on.
    is_positive = x > 0
    return is_positive.choose(x, 0) + is_positive.choose(-x, x).exp().log1p()


@decomposition("softplus", widens=True)
def softplus(x: Term, *, beta: float = 1, threshold: float = 20) -> Term:
    return (x * beta > threshold).choose(x, _softplus(x * beta) / beta)


@decomposition("leaky_relu")
def leaky_relu(x: Term, *, negative_slope: float) -> Term:
    return (x > 0).choose(x, x * negative_slope)


@decomposition("prelu")
def prelu(x: Term, alpha: Term, *, data_format: str, mode: str) -> Term:
    slope = alpha.along(1 if data_format.startswith("NC") else -1, x.ndim) if mode == "channel" else alpha
    return (x > 0).choose(x, x * (slope.view() if mode == "all" else slope))


@decomposition("elu", widens=True)
def elu(x: Term, *, alpha: float) -> Term:
    return (x > 0).choose(x, (x > 0).choose(0, x).expm1() * alpha)


@decomposition("celu", widens=True)
def celu(x: Term, *, alpha: float) -> Term:
    return (x > 0).choose(x, ((x > 0).choose(0, x) / alpha).expm1() * alpha)


@decomposition("selu", widens=True)
def selu(x: Term, *, scale: float, alpha: float) -> Term:
    return elu(x, alpha=alpha) * scale


@decomposition("hardtanh")
def hardtanh(x: Term, *, t_min: float, t_max: float) -> Term:
    return x.clip(t_min, t_max)


@decomposition("hardsigmoid", widens=True)
def hardsigmoid(x: Term, *, slope: float, offset: float) -> Term:
    return (x * slope + offset).clip(0.0, 1.0)


@decomposition("softshrink")
def softshrink(x: Term, *, threshold: float) -> Term:
    return (x > threshold).choose(x - threshold, (x < -threshold).choose(x + threshold, 0))


@decomposition("hardshrink")
def hardshrink(x: Term, *, threshold: float) -> Term:
    return (x.abs() > threshold).choose(x, 0)


@decomposition("logit", widens=True)
def logit(x: Term, *, eps: float) -> Term:
    x = x.clip(eps, 1 - eps) if eps else x
    return (x / (1 - x)).log()


@decomposition("mish", widens=True)
def mish(x: Term, **attrs: float) -> Term:
    return x * softplus(x, threshold=attrs["lambda"]).tanh()


@decomposition("floor_divide")
def floor_divide(x: Term, y: Term) -> Term:
    if x.spec.is_float:
        return (x / y).floor()
    quotient = x / y
    rest = x - quotient * y
    return quotient - rest.not_equal(x.like(0)).logical_and((rest < 0).logical_xor(y < 0)).to(x.dtype)


decomposition("remainder")(lambda x, y: x - floor_divide(x, y) * y)
decomposition("sign")(lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype))
decomposition("relu6")(lambda x: x.clip(0.0, 6.0))
decomposition("stanh", widens=True)(lambda x, *, scale_a, scale_b: (x * scale_a).tanh() * scale_b)
decomposition("thresholded_relu")(lambda x, *, threshold, value: (x > threshold).choose(x, value))
decomposition("swish")(lambda x: x.silu())
# Paddle gives the weight no gradient.
decomposition("lerp", widens=True)(lambda x, y, weight: x + (y - x) * weight.detached())
decomposition("hardswish", widens=True)(lambda x: x * (x + 3).clip(0.0, 6.0) / 6)
decomposition("logsigmoid", widens=True)(lambda x: -_softplus(-x))
decomposition("softsign", widens=True)(lambda x: x / (x.abs() + 1))
decomposition("tanh_shrink", widens=True)(lambda x: x - x.tanh())
decomposition("sinh", widens=True)(lambda x: (x.expm1() - (-x).expm1()) / 2)
decomposition("cosh", widens=True)(lambda x: (x.exp() + (-x).exp()) / 2)
decomposition("tan", widens=True)(lambda x: x.sin() / x.cos())
decomposition("log2", widens=True)(lambda x: x.log() / math.log(2))
decomposition("log10", widens=True)(lambda x: x.log() / math.log(10))
