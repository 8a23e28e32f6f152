"""Rounding, signs, closeness, and the inverse trigonometric and hyperbolic functions."""

from __future__ import annotations

import math

from ...dialects.opdef.terms import Term
from .table import decomposition


def _to_even(x: Term) -> Term:
    low = x.floor()
    is_odd = (low / 2).floor() * 2 < low
    return (x - low > 0.5).logical_or((x - low).equal(x.like(0.5)).logical_and(is_odd)).choose(low + 1, low)


@decomposition("round", "rint", widens=True)
def round_(x: Term, *, decimals: int = 0) -> Term:
    factor = 10 ** abs(decimals)
    if not x.spec.is_float:
        return x if decimals >= 0 else round_(x.to("float64"), decimals=decimals).to(x.dtype)
    if not decimals:
        return _to_even(x)
    return _to_even(x * factor) / factor if decimals > 0 else _to_even(x / factor) * factor


def _is_negative(x: Term) -> Term:
    """Also for -0."""
    return (x < 0).logical_or(x.reciprocal() < 0) if x.spec.is_float else x < 0


@decomposition("atan2", widens=True)
def atan2(y: Term, x: Term) -> Term:
    """The smaller of the two is divided by the larger, which keeps the gradient finite on the axes."""
    y, x = (side if side.spec.is_float else side.to("float64") for side in (y, x))
    is_steep, half_turn = y.abs() > x.abs(), _is_negative(y).choose(y.like(-math.pi), math.pi)
    small, large = is_steep.choose(x, y), is_steep.choose(y, x)
    # Two infinities lie on a diagonal.
    small, large = [small.isinf().choose(side.clip(-1.0, 1.0), side) for side in (small, large)]
    angle = (small / large.equal(large.like(0)).choose(1, large)).atan()
    return is_steep.choose(half_turn / 2 - angle, _is_negative(x).choose(angle + half_turn, angle))


def _hypotenuse(x: Term) -> Term:
    """`sqrt(1 + x * x)` for x >= 0, without overflow."""
    unit = x.maximum(x.like(1)).detached()
    return (unit.reciprocal().square() + (x / unit).square()).sqrt() * unit


@decomposition("asinh", widens=True)
def asinh(x: Term) -> Term:
    sign = (x < 0).choose(x.like(-1), 1)
    size = x * sign
    return x.isinf().choose(x, (size + size * (size / (_hypotenuse(size) + 1))).log1p() * sign)


@decomposition("isclose")
def isclose(x: Term, y: Term, relative: Term, absolute: Term, *, equal_nan: bool) -> Term:
    x, y = x.to("float64"), y.to("float64")
    limit = y.abs() * relative.to("float64").view() + absolute.to("float64").view()
    is_close = x.equal(y).logical_or((x - y).abs().less_equal(limit).logical_and((x - y).isfinite()))
    return is_close.logical_or(x.isnan().logical_and(y.isnan())) if equal_nan else is_close


def _or_nan(wins: Term, other: Term) -> Term:
    return wins.logical_or(other.isnan()) if other.spec.is_float else wins


decomposition("trunc")(lambda x: (x < 0).choose(x.ceil(), x.floor()) if x.spec.is_float else x)
decomposition("fmax")(lambda x, y: _or_nan(x.greater_equal(y), y).choose(x, y))
decomposition("fmin")(lambda x, y: _or_nan(x.less_equal(y), y).choose(x, y))
decomposition("heaviside")(lambda x, y: x.equal(x.like(0)).choose(y, (x > 0).to(x.dtype)))
decomposition("copysign")(lambda x, y: _is_negative(x).logical_xor(_is_negative(y)).choose(-x, x))
decomposition("asin", widens=True)(lambda x: (x / (((1 - x) * (x + 1)).sqrt() + 1)).atan() * 2)
decomposition("acos", widens=True)(lambda x: ((1 - x) / (x + 1)).sqrt().atan() * 2)
decomposition("acosh", widens=True)(lambda x: (x - 1 + (x - 1).sqrt() * (x + 1).sqrt()).log1p())
decomposition("atanh", widens=True)(lambda x: (x.log1p() - (-x).log1p()) / 2)
