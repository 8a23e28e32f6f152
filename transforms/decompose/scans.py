"""Running products, extremes and log-sums. Each step doubles the span that an element covers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ...dialects.dist.tensors import Spec
from ...dialects.opdef.terms import Term
from .indexing import flip
from .table import decomposition

# Takes the earlier and the later elements of each scanned tensor.
Combine = Callable[[Sequence[Term], Sequence[Term]], Sequence[Term]]


def _scan(xs: Sequence[Term], axis: int, combine: Combine) -> list[Term]:
    span, size = 1, xs[0].shape[axis] if xs[0].ndim else 1
    while span < size:
        tails = combine(*([x.part(axis, start, size - span) for x in xs] for start in (0, span)))
        xs = [x.call("concat", [x.part(axis, 0, span), tail], axis % x.ndim) for x, tail in zip(xs, tails)]
        span *= 2
    return list(xs)


def _running(
    x: Term, axis: int, exclusive: bool, reverse: bool, neutral: float, combine: Callable[[Term, Term], Term]
) -> Term:
    rows = x if x.ndim else x.view(1)
    rows = flip(rows, axis=[axis]) if reverse else rows
    (out,) = _scan([rows], axis, lambda earlier, later: [combine(earlier[0], later[0])])
    if exclusive:
        paddings = [int(index == 2 * (axis % out.ndim)) for index in range(2 * out.ndim)]
        out = out.pad(neutral, paddings=paddings).part(axis, 0, out.shape[axis])
    return (flip(out, axis=[axis]) if reverse else out).view(*x.shape)


@decomposition("cumprod", widens=True)
def cumprod(x: Term, *, dim: int, exclusive: bool, reverse: bool) -> Term:
    return _running(x, dim, exclusive, reverse, 1, Term.__mul__)


def _log_add_exp(x: Term, y: Term) -> Term:
    top = x.maximum(y).detached()
    is_finite = top.isfinite()
    x, y = (is_finite.choose(side - top, 0) for side in (x, y))
    return top + (x.exp() + y.exp()).log()


@decomposition("logcumsumexp", widens=True)
def logcumsumexp(x: Term, *, axis: int, flatten: bool, exclusive: bool, reverse: bool) -> Term:
    return _running(x.view(-1) if flatten else x, 0 if flatten else axis, exclusive, reverse, -math.inf, _log_add_exp)


def _running_extreme(comparison: str) -> Callable[..., list[Term]]:
    def combine(earlier: Sequence[Term], later: Sequence[Term]) -> list[Term]:
        # The later of two equal elements wins, and NaN always does.
        wins = later[0].call(comparison, later[0], earlier[0])
        wins = wins.logical_or(later[0].isnan()) if later[0].spec.is_float else wins
        return [wins.choose(new, old) for old, new in zip(earlier, later)]

    def extreme(x: Term, *, axis: int, results: Sequence[Spec]) -> list[Term]:
        rows = x if x.ndim else x.view(1)
        places = x.call("arange", 0, rows.shape[axis], 1, dtype=results[1].dtype).along(axis, rows.ndim)
        return [out.view(*x.shape) for out in _scan([rows, places.broadcast(rows.shape)], axis, combine)]

    return extreme


decomposition("cummax")(_running_extreme("greater_equal"))
decomposition("cummin")(_running_extreme("less_equal"))
