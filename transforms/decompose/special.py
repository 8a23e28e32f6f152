"""Special functions, by series in float64, and the parts of a complex number where it is real."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...core.diagnostics import require
from ...dialects.opdef.terms import Term
from .table import decomposition

# The Bernoulli numbers B2, B4 and so on, and from where Stirling's series with them is exact in float64.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730)
_STIRLING_FROM = 12


def _polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    """The constant comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _angle_from_whole(x: Term) -> Term:
    """Pi times the distance from the nearest whole number, which keeps its digits for a large `x`."""
    return (x - (x + 0.5).floor().detached()) * math.pi


@decomposition("lgamma", "gammaln")
def log_gamma(x: Term) -> Term:
    x = x.to("float64")
    is_reflected = x < 0
    z = is_reflected.choose(1 - x, x)
    shifted = z + _STIRLING_FROM
    series = [number / (2 * n * (2 * n - 1)) for n, number in enumerate(_BERNOULLI, 1)]
    out = (shifted - 0.5) * shifted.log() - shifted + math.log(2 * math.pi) / 2
    out = out + _polynomial(shifted.square().reciprocal(), series) / shifted
    for step in range(_STIRLING_FROM):
        out = out - (z + step).log()
    sine = is_reflected.choose(_angle_from_whole(x).sin().abs(), 1)
    return x.isinf().choose(math.inf, is_reflected.choose(math.log(math.pi) - sine.log() - out, out))


@decomposition("digamma")
def digamma(x: Term) -> Term:
    x = x.to("float64")
    is_reflected = x < 0
    z = is_reflected.choose(1 - x, x)
    shifted = z + _STIRLING_FROM
    series = [0.0, *(number / (2 * n) for n, number in enumerate(_BERNOULLI, 1))]
    out = shifted.log() - 0.5 / shifted - _polynomial(shifted.square().reciprocal(), series)
    for step in range(_STIRLING_FROM):
        out = out - (z + step).reciprocal()
    angle = is_reflected.choose(_angle_from_whole(x), 1)
    return is_reflected.choose(
        angle.equal(angle.like(0)).choose(math.nan, out - angle.cos() / angle.sin() * math.pi), out
    )


@decomposition("erfinv")
def inverse_erf(x: Term) -> Term:
    """Newton's method, from Winitzki's estimate. Only its last step takes a gradient, which is then the exact one."""
    x = x.to("float64")
    is_inside = x.abs() < 1
    sign = (x < 0).choose(x.like(-1), 1)
    size = is_inside.choose(x * sign, 0)
    log = ((1 - size) * (size + 1)).log()
    middle = log / 2 + 2 / (math.pi * 0.147)
    y = ((middle.square() - log / 0.147).sqrt() - middle).abs().sqrt()
    for _ in range(5):
        y = y.detached()
        # Near 1, the difference keeps its digits only as one of small numbers.
        error = (size > 0.5).choose(1 - size - y.erfc(), y.erf() - size)
        y = y - error * y.square().exp() * (math.sqrt(math.pi) / 2)
    beyond = x.abs().equal(x.like(1)).choose(x.like(math.inf), math.nan)
    return is_inside.choose(y, beyond) * sign


@decomposition("nextafter")
def next_after(x: Term, y: Term) -> Term:
    """A step of just over half the spacing rounds to the neighbour."""
    require(x.dtype == "float32", "it is not in float32")
    start = x.to("float64")
    start = start.minimum(start.like(2.0**128)).maximum(start.like(-(2.0**128)))
    step = (start.abs() * (2.0**-24 + 2.0**-40)).maximum(start.like(2.0**-149))
    moved = (x < y).choose(start + step, start - step).to(x.dtype)
    return (x < y).logical_or(x > y).choose(moved, x.isnan().choose(x, y))


def _real(x: Term) -> Term:
    require(not x.dtype.startswith("complex"), "it is complex")
    return x


decomposition("conj")(lambda x: _real(x))
decomposition("angle")(lambda x: _real(x).isnan().choose(x, (x < 0).choose(x.like(math.pi), 0)))
