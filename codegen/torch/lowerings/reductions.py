"""Reductions."""

from __future__ import annotations

import math

from ....analysis.execution.views import short_name
from ....dialects.pd_op.elementwise import is_fractional
from ....dialects.pd_op.reduction import reduced_axes
from ..arguments import Arguments
from ..syntax import Code, call, code
from .table import lowers, method


@lowers("sum", "mean", "max", "min", "prod", "any", "all")
def _reduction(a: Arguments) -> Code:
    kind = short_name(a.op)
    axes = reduced_axes(a.c.x.ndim, a.c.axis, a.c.arguments.get("reduce_all", False))
    if kind in ("max", "min"):
        return call("extreme", a["x"], axes, kind == "max", a["shape"])
    if kind == "prod":
        return a.code("product({x}, {axes}).reshape({shape})", axes=axes)
    if kind in ("any", "all") and not axes:
        return a.code("{x}.bool().clone()")
    if kind in ("any", "all"):
        return method(a.code("{x}.bool()"), kind, axes, a.c.keepdim)
    if kind == "mean" and not is_fractional(a.out):
        return a.code("{x}.double().mean({axes}, {keepdim}).to({dtype})", axes=axes)
    if a.c.x.dtype == a.out.dtype and a.out.is_float:
        return method(a["x"], kind, axes, a.c.keepdim)
    return method(a["x"], kind, axes, a.c.keepdim, dtype=a["dtype"])


@lowers("sum_grad", "mean_grad", "max_grad", "min_grad", "prod_grad")
def _reduction_grad(a: Arguments) -> Code:
    kind = short_name(a.op)
    axes = reduced_axes(a.out.ndim, a.c.axis, a.c.reduce_all)
    kept = list(a.out.shape)
    for dim in axes:
        kept[dim] = 1
    grad = method(a["out_grad"], "reshape", tuple(kept))
    if a.c.out_grad.dtype != a.out.dtype:
        grad = method(grad, "to", a["dtype"])
    if kind in ("max_grad", "min_grad"):
        return call("extreme_grad", a["x"], method(a["out"], "reshape", tuple(kept)), grad)
    if kind == "prod_grad":
        return call("product_grad", a["x"], grad, axes)
    if kind == "mean_grad":
        grad = code("({grad} / {count})", grad=grad, count=math.prod(a.out.shape[dim] for dim in axes))
    return method(grad, "expand", a["shape"])


@lowers("argmax", "argmin")
def _position(a: Arguments) -> Code:
    axis = None
    if not a.c.flatten:
        axis = a["axis"]
    return call("position_of", a["x"], axis, short_name(a.op) == "argmax", a["shape"], a["dtype"])
