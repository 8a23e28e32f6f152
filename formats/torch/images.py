"""`aten`'s convolutions, pooling and resizing."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ...core.diagnostics import require
from ...dialects.dist.tensors import wide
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


def _for_each(axes: int, *settings: Ints) -> list[tuple[int, ...]]:
    """One number may stand for all axes."""
    return [(tuple(given) * axes)[:axes] for given in settings]


def _average(o: Out, x: Term, axes: int, window: Ints, strides: Ints, paddings: Ints, **attrs: bool) -> Term:
    """Over the last `axes` axes. There may be no batch."""
    lead = [1] * (axes + 2 - x.ndim)
    window, strides, paddings = _for_each(axes, window, strides or window, paddings)
    settings = {"strides": strides, "paddings": paddings, "pooling_type": "avg", "adaptive": False, "exclusive": True}
    settings |= {"data_format": "NCDHW" if axes == 3 else "NCHW", "global_pooling": False}
    settings |= {"padding_algorithm": "EXPLICIT", **attrs} | ({"kernel_size": window} if axes == 3 else {})
    operands = [x.view(*lead, *x.shape), *([x.table(window, [2], "int64")] if axes == 2 else [])]
    return x.raw(f"pool{axes}d", operands, [o.spec.with_shape([*lead, *o.spec.shape])], **settings).view(*o.spec.shape)


def _largest(o: Out, x: Term, axes: int, members: Callable[[Term, int], list[Term]]) -> list[Term]:
    """The maxima and their places. The first of equal elements wins, and unlike in Paddle a NaN does.

    For an axis that counts from the end, `members` gives the first elements of all windows, then the second, and so on.
    """
    places = o.counted(math.prod(x.shape[-axes:])).view(*x.shape[-axes:]).broadcast(x.shape)
    for axis in range(-1, -axes - 1, -1):
        (x, places), *others = zip(members(x, axis), members(places, axis))
        for other, place in others:
            wins = (other > x).logical_or(other.isnan()) if x.spec.is_float else other > x
            x, places = wins.choose(other, x), wins.choose(place, places)
    return [x, places]


def _members(x: Term, axis: int, windows: Sequence[Ints]) -> list[Term]:
    """A short window repeats its last element."""
    require(all(windows), "one of its windows holds only padding")
    return [x.pick(axis, [w[min(i, len(w) - 1)] for w in windows]) for i in range(max(map(len, windows)))]


def _convert_pooling(axes: int) -> None:
    @converts(f"max_pool{axes}d_with_indices")
    def largest(o: Out, x: Term, window: Ints, strides: Ints, paddings: Ints, dilations: Ints) -> list[Term]:
        def members(x: Term, axis: int) -> list[Term]:
            size, stride, before, step = (
                s[axis] for s in _for_each(axes, window, strides or window, paddings, dilations)
            )
            full = (range(i * stride - before, x.shape[axis], step)[:size] for i in range(o.spec.shape[axis]))
            return _members(x, axis, [[place for place in places if place >= 0] for places in full])

        return _largest(o, x, axes, members)

    @converts(f"adaptive_max_pool{axes}d")
    def adaptive_largest(o: Out, x: Term) -> list[Term]:
        def members(x: Term, axis: int) -> list[Term]:
            length, count = x.shape[axis], o.spec.shape[axis]
            return _members(x, axis, [range(i * length // count, -(-(i + 1) * length // count)) for i in range(count)])

        return _largest(o, x, axes, members)

    @converts(f"fractional_max_pool{axes}d")
    def fractional(o: Out, x: Term, window: Ints, _: Ints, draws: Term) -> list[Term]:
        """Each channel has a draw for each axis, which shifts its windows. Those of a plane are in reverse."""
        lead, draws = x.shape[:-axes], draws.detached().to(wide(x.dtype)).view(-1, axes)

        def members(x: Term, axis: int) -> list[Term]:
            count, last = o.spec.shape[axis], x.shape[axis] - window[axis]
            draw = draws.part(0, 0, math.prod(lead)).part(1, axis + 3 if axes == 3 else -1 - axis, 1)
            draw, steps = draw.view(*lead, *[1] * axes), o.counted(count, draw.dtype).along(axis, x.ndim)
            stride = last / max(count - 1, 1)
            starts = (steps < count - 1).choose(((steps + draw) * stride).floor() - (draw * stride).floor(), last)
            shape = [count if dim == axis % x.ndim else size for dim, size in enumerate(x.shape)]
            return [
                x.take_along_axis((starts.to("int64") + i).broadcast(shape), axis=axis) for i in range(window[axis])
            ]

        return _largest(o, x, axes, members)

    @converts(f"avg_pool{axes}d")
    def average(
        o: Out, x: Term, window: Ints, strides: Ints, paddings: Ints, _: bool, counts_padding: bool, divisor: int | None
    ) -> Term:
        require(divisor is None, "it overrides the divisor")
        return _average(o, x, axes, window, strides, paddings, exclusive=not counts_padding)

    @converts(f"max_unpool{axes}d")
    def unpool(o: Out, x: Term, places: Term) -> Term:
        """Windows that overlap may name one place, and each of them gets its gradient."""
        rows, places = (side.view(math.prod(x.shape[:-axes]), -1) for side in (x, places))
        zeros = o.filled(0).view(rows.shape[0], -1)
        last, total = (zeros.put_along_axis(places, rows, axis=1, reduce=how) for how in ("assign", "add"))
        return last.detached().straight_through(total).view(*o.spec.shape)

    converts(f"_adaptive_avg_pool{axes}d")(lambda o, x, size: _average(o, x, axes, size, [1], [0], adaptive=True))


_convert_pooling(2)
_convert_pooling(3)


def _resized(o: Out, x: Term, method: str, is_aligned: bool, factors: Sequence[float] | None) -> Term:
    scales = list(map(float, factors or (0, 0)))
    for axis in (2, 3):
        length, count = x.shape[axis], o.spec.shape[axis]
        if count == 1 and method == "bilinear" and not is_aligned:
            # A single element comes from the middle, where Paddle takes the first.
            place = min(max((1 / scales[axis - 2] if factors else length) - 1, 0) / 2, length - 1)
            x = x.part(axis, int(place), 1) * (1 - place % 1) + x.part(axis, math.ceil(place), 1) * (place % 1)
        elif count == length or (count == 2 * length and method == "nearest"):
            # For these sizes, PyTorch ignores the factor.
            scales[axis - 2] = count / length
    attrs = {"interp_method": method, "align_corners": is_aligned, "align_mode": 0, "data_format": "NCHW"}
    return x.raw(f"{method}_interp", [x], [o.spec], scale=tuple(scales), **attrs)


converts("upsample_bilinear2d.vec")(lambda o, x, _, aligned, factors: _resized(o, x, "bilinear", aligned, factors))
converts("upsample_nearest2d.vec")(lambda o, x, _, factors: _resized(o, x, "nearest", False, factors))


@converts("adaptive_avg_pool1d")
def adaptive_pool(o: Out, x: Term, size: Ints) -> Term:
    planar = Out(o.b, o.spec.with_shape([*(1, *o.spec.shape)[-3:-1], 1, size[0]]))
    images = x.view(*planar.spec.shape[:3], -1)
    return _average(planar, images, 2, [1, size[0]], [1], [0], adaptive=True).view(*o.spec.shape)
