"""Elementwise `aten` ops."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ...dialects.dist.tensors import LOW
from ...dialects.opdef.terms import Term
from .table import Out, converts, widened, with_slopes


def _unary(ours: str) -> Any:
    return lambda o, x: o.term(x).call(ours, o.term(x))


def _binary(ours: str) -> Any:
    return lambda o, x, y: o.term(x).call(ours, o.term(x), o.term(y))


def _decomposed(ours: str, *attrs: str) -> Any:
    def convert(o: Out, x: Term, *settings: float) -> Term:
        return x.raw(ours, [o.term(x)], [o.spec], **dict(zip(attrs, map(float, settings))))

    return convert


def _nary(ours: str) -> Any:
    return lambda o, *xs: o.term(xs[0]).call(ours, *map(o.term, xs))


def _decomposed_binary(ours: str) -> Any:
    return lambda o, x, y: o.term(x).raw(ours, [o.term(x), o.term(y)], [o.spec])


def _compared(ours: str) -> Any:
    def convert(o: Out, x: Term, y: Any) -> Term:
        sides = [side for side in (x, y) if isinstance(side, Term)]
        # As in PyTorch: a float wins, then a tensor with dimensions, then the wider type.
        widest = max(
            sides, key=lambda side: (side.spec.is_float, side.dtype != "bool", side.ndim > 0, side.spec.itemsize)
        )
        is_promoted = isinstance(y, float) and not widest.spec.is_float
        dtype = "float32" if is_promoted else "int64" if widest.dtype == "bool" else widest.dtype
        return x.call(ours, o.term(x, dtype), o.term(y, dtype))

    return convert


for _name in (
    *("abs", "sqrt", "rsqrt", "reciprocal", "exp", "expm1", "log", "log1p", "sin", "cos", "erf", "tanh"),
    *("sigmoid", "silu", "floor", "ceil", "atan", "erfc"),
):
    converts(_name)(_unary(_name))
for _name in ("sign", "trunc", "log2", "log10", "sinh", "cosh", "tan", "atanh"):
    converts(_name)(_decomposed(_name))
for _name in ("and", "or", "xor", "not"):
    converts(f"logical_{_name}")(_nary(f"logical_{_name}"))
    converts(f"bitwise_{_name}")(_nary(f"bitwise_{_name}"))
converts("bitwise_left_shift", "__lshift__")(_binary("bitwise_left_shift"))
converts("bitwise_right_shift", "__rshift__")(_binary("bitwise_right_shift"))
for _name in ("fmax", "fmin"):
    converts(_name)(_decomposed_binary(_name))
_COMPARISONS = {"eq": "equal", "ne": "not_equal", "lt": "less_than", "le": "less_equal", "gt": "greater_than"}
for _name, _ours in (_COMPARISONS | {"ge": "greater_equal"}).items():
    converts(_name)(_compared(_ours))
converts("maximum")(_binary("maximum"))
converts("minimum")(_binary("minimum"))
converts("hypot")(_binary("hypot"))
converts("leaky_relu")(_decomposed("leaky_relu", "negative_slope"))
converts("relu")(lambda o, x: x.rectify() if x.spec.is_float else x.maximum(x.like(0)))
converts("_prelu_kernel")(lambda o, x, slope: x * (x > 0).choose(1, slope))
converts("copysign")(lambda o, x, y: _decomposed_binary("copysign")(o, o.term(x).abs(), y))
converts("softplus")(_decomposed("softplus", "beta", "threshold"))
converts("isnan")(lambda o, x: x.isnan())
converts("isinf")(lambda o, x: x.isinf())
converts("round")(lambda o, x, decimals=0: x.raw("round", [x], [o.spec], decimals=decimals))
converts("exp2")(lambda o, x: o.term(2).elementwise_pow(o.term(x)))
converts("neg")(lambda o, x: -x)
converts("gelu")(lambda o, x, approximate: x.gelu(approximate=approximate == "tanh"))
converts("where.self")(lambda o, condition, x, y: condition.choose(o.term(x), o.term(y)))


@converts("add")
def add(o: Out, x: Any, y: Any, alpha: float) -> Term:
    if o.spec.dtype == "bool":
        return o.term(x).logical_or(o.term(y))
    return o.term(x) + (o.term(y) if alpha == 1 else o.term(y) * alpha)


@converts("sub")
def subtract(o: Out, x: Any, y: Any, alpha: float) -> Term:
    return o.term(x) - (o.term(y) if alpha == 1 else o.term(y) * alpha)


def _is_finer(o: Out, y: Any) -> bool:
    """PyTorch does not round a scalar factor or divisor to 16 bits."""
    return o.spec.dtype in LOW and (not isinstance(y, Term) or (not y.ndim and y.dtype != o.spec.dtype))


@converts("mul")
def multiply(o: Out, x: Any, y: Any) -> Term:
    if o.spec.is_float and not isinstance(y, Term):
        return o.term(x).scale(float(y))
    if _is_finer(o, y):
        return widened(multiply)(o, x, y)
    return o.term(x).logical_and(o.term(y)) if o.spec.dtype == "bool" else o.term(x) * o.term(y)


@converts("div")
def divide(o: Out, x: Any, y: Any, rounding: str | None = None) -> Term:
    if rounding and o.spec.is_float:
        return _rounded_quotient(o, x, y, rounding)
    if _is_finer(o, y):
        return widened(divide)(o, x, y) if isinstance(y, Term) or not y else o.term(x).scale(1 / y)
    return _decomposed_binary("floor_divide")(o, x, y) if rounding == "floor" else o.term(x) / o.term(y)


def _crosses_zero(rest: Term, y: Term) -> Term:
    return rest.not_equal(y.like(0)).logical_and((rest < 0).logical_xor(y < 0))


@widened
def _rounded_quotient(o: Out, x: Any, y: Any, rounding: str) -> Term:
    x, y = o.term(x).detached(), o.term(y).detached()
    if rounding == "trunc":
        return _decomposed("trunc")(o, x / y)
    # By the remainder, since `x / y` may be rounded up to a whole number.
    rest = x.fmod(y)
    quotient = _decomposed("round")(o, (x - rest) / y)
    overflows = y.equal(y.like(0)).logical_or((x / y).isinf().logical_and(x.isfinite()))
    return overflows.choose(x / y, quotient - _crosses_zero(rest, y).to(x.dtype))


@converts("fmod")
def truncated_remainder(o: Out, x: Any, y: Any) -> Term:
    x, y = o.term(x), o.term(y)
    return x.fmod(y) if o.spec.is_float else x - x / y * y


@converts("remainder")
def remainder(o: Out, x: Any, y: Any) -> Term:
    rest, y = truncated_remainder(o, x, y), o.term(y)
    return _crosses_zero(rest, y).choose(rest + y, rest)


@converts("pow")
def power(o: Out, x: Any, y: Any) -> Term:
    if isinstance(y, Term):
        return o.term(x).elementwise_pow(o.term(y))
    return o.term(x).square() if y == 2 else o.term(x).pow(y=float(y))


@converts("clamp")
def clamp(o: Out, x: Term, low: Any, high: Any) -> Term:
    """At a bound, the gradient goes to `x`. Where the bounds meet, `low` gets none."""
    x = o.term(x)
    if isinstance(low, Term) and isinstance(high, Term):
        low = o.term(low).equal(o.term(high)).choose(low.detached(), low)
    for bound, is_beyond in ((low, Term.__lt__), (high, Term.__gt__)):
        if bound is not None:
            wins = is_beyond(x, o.term(bound))
            may_be_nan = bound.spec.is_float if isinstance(bound, Term) else math.isnan(bound)
            x = (wins.logical_or(o.term(bound).isnan()) if may_be_nan else wins).choose(o.term(bound), x)
    return x


@converts("hardtanh")
def hardtanh(o: Out, x: Term, low: float, high: float) -> Term:
    """At a bound, there is no gradient."""
    return x.less_equal(o.term(low)).choose(o.term(low), x.greater_equal(o.term(high)).choose(o.term(high), x))


@converts("hardsigmoid")
@widened
def hardsigmoid(o: Out, x: Term) -> Term:
    return (hardtanh(o, x, -3, 3) + 3) / 6


@converts("elu")
@widened
def elu(o: Out, x: Term, alpha: float, scale: float, input_scale: float) -> Term:
    return (x > 0).choose(x, ((x > 0).choose(0, x) * input_scale).expm1() * alpha) * scale


converts("hardswish")(widened(lambda o, x: x * hardsigmoid(o, x)))
converts("celu")(lambda o, x, alpha: elu(o, x, alpha, 1, 1 / alpha))


@converts("sinc")
@widened
def sinc(o: Out, x: Term) -> Term:
    """Near 0 the quotient's gradient cancels, so the series takes over."""
    angle = o.term(x) * math.pi
    is_small = angle.abs() < 0.01
    square, large = is_small.choose(angle, 0).square(), is_small.choose(1, angle)
    return is_small.choose(1 - square / 6 * (1 - square / 20), large.sin() / large)


def _inverse(name: str, slope: Callable[[Term], Term]) -> None:
    def convert(o: Out, x: Term) -> Term:
        return with_slopes(_decomposed(name)(o, x), (o.term(x), slope(o.term(x))))

    converts(name)(widened(convert))


_inverse("asin", lambda x: (1 - x * x).rsqrt())
_inverse("acos", lambda x: -(1 - x * x).rsqrt())
_inverse("asinh", lambda x: (x * x + 1).rsqrt())
_inverse("acosh", lambda x: (x * x - 1).rsqrt())


@converts("atan2")
@widened
def atan2(o: Out, y: Term, x: Term) -> Term:
    y, x = o.term(y), o.term(x)
    length = x * x + y * y
    length = length.equal(x.like(0)).choose(math.inf, length)
    return with_slopes(_decomposed_binary("atan2")(o, y, x), (y, x / length), (x, -y / length))


def _times_logarithm(name: str, pole: float) -> Any:
    """0 times the logarithm is 0, and so is the slope by `x` where the logarithm is not finite."""

    def convert(o: Out, x: Any, y: Any) -> Term:
        x, y = o.term(x), o.term(y)
        is_void = x.equal(x.like(0)).logical_and(y.less_equal(y.like(pole)).logical_or(y.isinf()))
        return x * y.call(name, is_void.choose(pole + 1, y))

    return widened(convert)


converts("xlogy")(_times_logarithm("log", 0))
converts("special_xlog1py")(_times_logarithm("log1p", -1))


@converts("special_entr")
@widened
def entropy(o: Out, x: Term) -> Term:
    x = o.term(x)
    value = (x < 0).choose(-math.inf, x.equal(x.like(0)).choose(0, -x * x.log()))
    return with_slopes(value, (x, -1 - x.log()))
