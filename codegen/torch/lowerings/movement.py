"""Ops that cut, join and rearrange tensors."""

from __future__ import annotations

from typing import Any

from ..arguments import Arguments
from ..syntax import Code, call, code, listed, text
from .table import lowers, method


@lowers("transpose_grad")
def _transpose_grad(a: Arguments) -> Code:
    return method(a["out_grad"], "movedim", tuple(range(a.out.ndim)), a["perm"])


@lowers("split", "split_with_num")
def _split(a: Arguments) -> Code:
    return method(a["x"], "split", [part.shape[a.c.axis] for part in a.c.out], a["axis"])


@lowers("concat_grad")
def _concat_grad(a: Arguments) -> Code:
    return method(a["out_grad"], "split", [part.shape[a.c.axis] for part in a.c.x], a["axis"])


@lowers("set_value")
def _set_value(a: Arguments) -> Code:
    bounds = [a[name] for name in ("starts", "ends", "steps", "axes", "decrease_axes", "none_axes")]
    return call("set_value_with_tensor", a["x"], a.constant(a.c.values, a.c.shape), *bounds)


def _slice_bounds(a: Arguments) -> list[tuple[Any, Any]]:
    """The start and the end of each dimension, or None for one that is open."""

    def item(name: str, index: int) -> Any:
        if isinstance(a[name], Code):
            return code("{items}[{index}]", items=a[name], index=index)
        return a[name][index]

    bounds: list[tuple[Any, Any]] = [(None, None)] * a.c.input.ndim
    for index, axis in enumerate(a.c.axes):
        end = item("ends", index)
        # Paddle writes the index -1 as the range from -1 to 0.
        if axis in a.c.decrease_axis and isinstance(end, Code):
            end = code("{end} or None", end=end)
        elif axis in a.c.decrease_axis:
            end = end or None
        bounds[axis] = (item("starts", index), end)
    return bounds


@lowers("slice")
def _slice(a: Arguments) -> Code:
    def written(bound: Any) -> Any:
        if bound is None:
            return Code()
        return bound

    ranges = [code("{start}:{end}", start=written(start), end=written(end)) for start, end in _slice_bounds(a)]
    part = a.code("{input}[{ranges}]", ranges=listed(ranges) or text("..."))
    if a.c.decrease_axis:
        return method(part, "reshape", a["shape"])
    return part


@lowers("slice_grad")
def _slice_grad(a: Arguments) -> Code:
    return call("embedded_in", a["out_grad"], a["shape"], tuple(call("slice", *pair) for pair in _slice_bounds(a)))
