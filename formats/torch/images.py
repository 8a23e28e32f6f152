"""`aten`'s convolutions, pooling and resizing."""

from __future__ import annotations

from collections.abc import Sequence

from ...core.diagnostics import require
from ...dialects.opdef.terms import Term
from .table import Out, converts

Ints = Sequence[int]


@converts("convolution")
def convolution(
    o: Out,
    x: Term,
    filter: Term,
    bias: Term | None,
    strides: Ints,
    paddings: Ints,
    dilations: Ints,
    is_transposed: bool,
    _: Ints,
    groups: int,
) -> Term:
    spatial = max(x.ndim - 2, 2)

    def at_least_planar(shape: Ints) -> list[int]:
        return [*shape[:2], *[1] * (4 - len(shape)), *shape[2:]]

    def for_each_axis(given: Ints, neutral: int) -> tuple[int, ...]:
        return (neutral, given[0]) if x.ndim == 3 else (tuple(given) * spatial)[:spatial]

    attrs = {
        "strides": for_each_axis(strides, 1),
        "paddings": for_each_axis(paddings, 0),
        "dilations": for_each_axis(dilations, 1),
        "groups": groups,
    }
    operands = [x.view(*at_least_planar(x.shape)), filter.view(*at_least_planar(filter.shape))]
    name = f"conv{spatial}d_transpose" if is_transposed else f"conv{spatial}d"
    y = x.raw(name, operands, [o.spec.with_shape(at_least_planar(o.spec.shape))], **attrs).view(*o.spec.shape)
    return y + bias.along(1, x.ndim) if bias else y


def _pool(o: Out, x: Term, axes: int, kind: str, window: Ints, strides: Ints, paddings: Ints, **attrs: bool) -> Term:
    """Over the last `axes` axes. There may be no batch."""
    lead = [1] * (axes + 2 - x.ndim)
    window, strides, paddings = ((tuple(given) * axes)[:axes] for given in (window, strides or window, paddings))
    settings = {"strides": strides, "paddings": paddings, "pooling_type": kind, "adaptive": False, "exclusive": True}
    settings |= {"data_format": "NCDHW" if axes == 3 else "NCHW", "global_pooling": False}
    settings |= {"padding_algorithm": "EXPLICIT", **attrs} | ({"kernel_size": window} if axes == 3 else {})
    operands = [x.view(*lead, *x.shape), *([x.table(window, [2], "int64")] if axes == 2 else [])]
    return x.raw(f"pool{axes}d", operands, [o.spec.with_shape([*lead, *o.spec.shape])], **settings).view(*o.spec.shape)


def _convert_pooling(axes: int) -> None:
    @converts(f"max_pool{axes}d_with_indices")
    def largest(o: Out, x: Term, window: Ints, strides: Ints, paddings: Ints, dilations: Ints) -> list[Term]:
        require(set(dilations) == {1}, "it is dilated")
        return [_pool(o, x, axes, "max", window, strides, paddings)]

    @converts(f"avg_pool{axes}d")
    def average(
        o: Out, x: Term, window: Ints, strides: Ints, paddings: Ints, _: bool, counts_padding: bool, divisor: int | None
    ) -> Term:
        require(divisor is None, "it overrides the divisor")
        return _pool(o, x, axes, "avg", window, strides, paddings, exclusive=not counts_padding)

    converts(f"_adaptive_avg_pool{axes}d")(lambda o, x, size: _pool(o, x, axes, "avg", size, [1], [0], adaptive=True))
    converts(f"adaptive_max_pool{axes}d")(lambda o, x, size: [_pool(o, x, axes, "max", size, [1], [0], adaptive=True)])


_convert_pooling(2)
_convert_pooling(3)


def _resized(o: Out, x: Term, method: str, is_aligned: bool, factors: Sequence[float] | None) -> Term:
    attrs = {"interp_method": method, "align_corners": is_aligned, "align_mode": 0, "data_format": "NCHW"}
    return x.raw(f"{method}_interp", [x], [o.spec], scale=tuple(map(float, factors or ())), **attrs)


converts("upsample_bilinear2d.vec")(lambda o, x, _, aligned, factors: _resized(o, x, "bilinear", aligned, factors))
converts("upsample_nearest2d.vec")(lambda o, x, _, factors: _resized(o, x, "nearest", False, factors))


@converts("adaptive_avg_pool1d")
def adaptive_pool(o: Out, x: Term, size: Ints) -> Term:
    planar = Out(o.b, o.spec.with_shape([*(1, *o.spec.shape)[-3:-1], 1, size[0]]))
    images = x.view(*planar.spec.shape[:3], -1)
    return _pool(planar, images, 2, "avg", [1, size[0]], [1], [0], adaptive=True).view(*o.spec.shape)
