"""Elementwise `aten` ops, and reductions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ...dialects.opdef.terms import Term
from .table import Out, converts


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
    *("sigmoid", "relu", "silu", "floor", "ceil", "atan", "erfc"),
):
    converts(_name)(_unary(_name))
for _name in (
    *("sign", "trunc", "log2", "log10", "hardswish"),
    *("sinh", "cosh", "tan", "asin", "acos", "asinh", "acosh", "atanh"),
):
    converts(_name)(_decomposed(_name))
for _name in ("and", "or", "xor", "not"):
    converts(f"logical_{_name}")(_nary(f"logical_{_name}"))
    converts(f"bitwise_{_name}")(_nary(f"bitwise_{_name}"))
converts("bitwise_left_shift", "__lshift__")(_binary("bitwise_left_shift"))
converts("bitwise_right_shift", "__rshift__")(_binary("bitwise_right_shift"))
for _name in ("remainder", "atan2", "fmax", "fmin", "copysign"):
    converts(_name)(_decomposed_binary(_name))
_COMPARISONS = {"eq": "equal", "ne": "not_equal", "lt": "less_than", "le": "less_equal", "gt": "greater_than"}
for _name, _ours in (_COMPARISONS | {"ge": "greater_equal"}).items():
    converts(_name)(_compared(_ours))
converts("maximum")(_binary("maximum"))
converts("minimum")(_binary("minimum"))
converts("hypot")(_binary("hypot"))
converts("leaky_relu")(_decomposed("leaky_relu", "negative_slope"))
converts("hardtanh")(_decomposed("hardtanh", "t_min", "t_max"))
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


@converts("mul")
def multiply(o: Out, x: Any, y: Any) -> Term:
    if o.spec.is_float and not isinstance(y, Term):
        # PyTorch does not round the number to 16 bits.
        return o.term(x).scale(float(y))
    return o.term(x).logical_and(o.term(y)) if o.spec.dtype == "bool" else o.term(x) * o.term(y)


@converts("div")
def divide(o: Out, x: Any, y: Any, rounding: str | None = None) -> Term:
    x, y = o.term(x), o.term(y)
    if rounding == "floor":
        return x.raw("floor_divide", [x, y], [o.spec])
    return x / y if rounding is None or not o.spec.is_float else (x / y).to("int64")


@converts("fmod")
def truncated_remainder(o: Out, x: Any, y: Any) -> Term:
    return o.term(x) - o.term(divide(o, x, y, "trunc")) * o.term(y)


@converts("pow")
def power(o: Out, x: Any, y: Any) -> Term:
    if isinstance(y, Term):
        return o.term(x).elementwise_pow(o.term(y))
    return o.term(x).square() if y == 2 else o.term(x).pow(y=float(y))


@converts("clamp")
def clamp(o: Out, x: Term, low: Any, high: Any) -> Term:
    """At a bound, the gradient goes to `x`."""
    x = o.term(x)
    x = x if low is None else (x < o.term(low)).choose(o.term(low), x)
    return x if high is None else (x > o.term(high)).choose(o.term(high), x)


@converts("elu")
def elu(o: Out, x: Term, alpha: float, scale: float, input_scale: float) -> Term:
    return (x > 0).choose(x, ((x > 0).choose(0, x) * input_scale).expm1() * alpha) * scale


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


@converts("var.correction")
def variance(o: Out, x: Term, dims: Sequence[int] | None, correction: float | None) -> Term:
    axes = axes_of(x, dims)
    count = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    return ((x - x.mean(axes, keepdim=True)).square().sum(axes) / count).view(*o.spec.shape)


@converts("var_mean.correction")
def variance_and_mean(o: Out, x: Term, dims: Sequence[int] | None, correction: float | None) -> list[Term]:
    return [variance(o, x, dims, correction), x.mean(axes_of(x, dims)).view(*o.spec.shape)]


@converts("linalg_vector_norm")
def vector_norm(o: Out, x: Term, order: float, dims: Sequence[int] | None) -> Term:
    axes = [axis % x.ndim for axis in axes_of(x, dims)]
    kept = [dim for dim in range(x.ndim) if dim not in axes]
    rows = o.term(x).permuted(*kept, *axes).view(*(x.shape[dim] for dim in kept), -1)
    return x.raw("p_norm", [rows], [o.spec], porder=float(order), axis=len(kept), asvector=False)


@converts("_cdist_forward")
def distances(o: Out, x: Term, y: Term, order: float) -> Term:
    differences = x.view(*x.shape[:-1], 1, -1) - y.view(*y.shape[:-2], 1, *y.shape[-2:])
    return vector_norm(o, differences, order, [-1])


def _position(o: Out, x: Term, dim: int | None, name: str) -> Term:
    return x.call(name, x, dim or 0, flatten=dim is None, dtype="int64").view(*o.spec.shape)


def _extreme(name: str) -> Any:
    def convert(o: Out, x: Term, dim: int) -> list[Term]:
        position = _position(o, x, dim, name)
        kept = [1 if axis == dim % x.ndim else size for axis, size in enumerate(x.shape)]
        return [x.take_along_axis(position.view(*kept), axis=dim).view(*o.spec.shape), position]

    return convert


converts("argmax")(lambda o, x, dim: _position(o, x, dim, "argmax"))
converts("argmin")(lambda o, x, dim: _position(o, x, dim, "argmin"))
converts("max.dim")(_extreme("argmax"))
converts("min.dim")(_extreme("argmin"))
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
converts("kthvalue")(lambda o, x, k, dim: _with_positions(o, x, "kthvalue", k=k, axis=dim))
