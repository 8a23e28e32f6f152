"""`aten`'s reductions and scans."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ...core.sizes import larger
from ...dialects.opdef.terms import Term
from .table import Out, along_a_dimension, converts, widened


def axes_of(x: Term, dims: int | Sequence[int] | None) -> list[int]:
    return (
        [dims]
        if isinstance(dims, int) and x.ndim
        else list(range(x.ndim) if isinstance(dims, int) else dims or range(x.ndim))
    )


def _reduction(ours: str) -> Any:
    def convert(o: Out, x: Term, dims: Any = None) -> Term:
        axes = axes_of(x, dims if isinstance(dims, int | Sequence) else None)
        reduced = o.term(x).call(ours, o.term(x), axis=axes)
        return reduced.view(*o.spec.shape)

    return convert


for _name, _ours in {"sum": "sum", "mean": "mean", "prod": "prod", "amax": "max", "amin": "min"}.items():
    converts(_name)(_reduction(_ours))
for _name in ("any", "all", "max.default", "min.default"):
    converts(_name)(_reduction(_name.partition(".")[0]))


def _spread(is_root: bool, with_mean: bool) -> Any:
    @widened
    def convert(o: Out, x: Term, dims: Sequence[int] | None, correction: float | None) -> Term | list[Term]:
        axes = axes_of(x, dims)
        count = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
        mean = x.mean(axes, keepdim=True)
        centred = x - mean
        if is_root:
            # Equal elements must give exactly 0, or the root would magnify the mean's rounding in the gradient.
            centred = centred - centred.detached().mean(axes, keepdim=True)
        spread = (centred.square().sum(axes) / larger(count, 0)).view(*o.spec.shape)
        if is_root:
            spread = spread.equal(x.like(0)).choose(0, spread).sqrt()
        return [spread, mean.view(*o.spec.shape)] if with_mean else spread

    return convert


for _name in ("var", "std", "var_mean", "std_mean"):
    converts(f"{_name}.correction")(_spread(_name.startswith("std"), _name.endswith("mean")))


@converts("linalg_vector_norm")
@along_a_dimension
def vector_norm(o: Out, x: Term, order: float, dims: Sequence[int] | None) -> Term:
    axes = [axis % x.ndim for axis in axes_of(x, dims)]
    kept = [dim for dim in range(x.ndim) if dim not in axes]
    # A zero gets no gradient, although its power's slope is infinite.
    x = x.equal(x.like(0)).choose(0, x) if order < 1 else x
    size = math.prod(x.shape[axis] for axis in axes)
    rows = o.term(x).permuted(*kept, *axes).view(*(x.shape[dim] for dim in kept), size)
    return x.raw("p_norm", [rows], [o.spec], porder=float(order), axis=len(kept), asvector=False)


@converts("_cdist_forward")
def distances(o: Out, x: Term, y: Term, order: float) -> Term:
    differences = x.view(*x.shape[:-1], 1, x.shape[-1]) - y.view(*y.shape[:-2], 1, *y.shape[-2:])
    # Unlike the norm of order 0, this count passes a NaN on.
    return vector_norm(o, differences, order, [-1]) if order else differences.abs().ceil().minimum(x.like(1)).sum([-1])


def _position(o: Out, x: Term, dim: int | None, name: str) -> Term:
    """Unlike in Paddle, the first NaN wins."""

    def first(kind: str, among: Term) -> Term:
        return x.call(kind, among, dim or 0, flatten=dim is None, dtype="int64")

    position = first(name, x)
    if x.spec.is_float:
        is_nan = x.isnan()
        position = is_nan.any(axis=axes_of(x, dim)).choose(first("argmax", is_nan.to("uint8")), position)
    return position.view(*o.spec.shape)


def _extreme(o: Out, x: Term, dim: int, name: str) -> list[Term]:
    position = _position(o, x, dim, name)
    kept = [1 if axis == dim % x.ndim else size for axis, size in enumerate(x.shape)]
    return [x.take_along_axis(position.view(*kept), axis=dim).view(*o.spec.shape), position]


converts("argmax")(lambda o, x, dim: _position(o, x, dim, "argmax"))
converts("argmin")(lambda o, x, dim: _position(o, x, dim, "argmin"))
converts("max.dim")(along_a_dimension(lambda o, x, dim: _extreme(o, x, dim, "argmax")))
converts("min.dim")(along_a_dimension(lambda o, x, dim: _extreme(o, x, dim, "argmin")))
converts("cumsum")(lambda o, x, dim: o.term(x).cumsum(dim))


def _with_positions(o: Out, x: Term, ours: str, **attrs: object) -> list[Term]:
    op = o.b.raw(f"pd_op.{ours}", [x.value], [o.spec, o.spec.with_dtype("int64")], attrs)
    return [Term(o.b, result) for result in op.results]


_FORWARDS = {"exclusive": False, "reverse": False}
converts("cumprod")(lambda o, x, dim: x.raw("cumprod", [o.term(x)], [o.spec], dim=dim, **_FORWARDS))
converts("logcumsumexp")(lambda o, x, dim: x.raw("logcumsumexp", [x], [o.spec], axis=dim, flatten=False, **_FORWARDS))
converts("cummax")(lambda o, x, dim: _with_positions(o, x, "cummax", axis=dim))
converts("cummin")(lambda o, x, dim: _with_positions(o, x, "cummin", axis=dim))
converts("median.dim")(lambda o, x, dim: _with_positions(o, x, "median", axis=(dim,), mode="min"))
converts("median.default")(lambda o, x: _with_positions(o, x, "median", axis=(), mode="min")[0])
converts("kthvalue")(along_a_dimension(lambda o, x, k, dim: _with_positions(o, x, "kthvalue", k=k, axis=dim)))
