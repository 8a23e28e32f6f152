"""Shape arithmetic that the op families share."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest

from ...core.diagnostics import PirError, require
from ..dist.tensors import DYNAMIC, Spec
from ..dist.tiles import Shape


def axis_of(axis: int, ndim: int) -> int:
    """`axis` counted from the front. As in Paddle, a rank-0 tensor accepts 0 and -1."""
    limit = max(ndim, 1)
    require(-limit <= axis < limit, f"axis {axis} is out of range for a tensor of rank {ndim}")
    return axis % limit


def same_size(a: int, b: int) -> bool:
    return a == b or DYNAMIC in (a, b)


def same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    return len(a) == len(b) and all(map(same_size, a, b))


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[int] = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        fixed = set(sizes) - {1, DYNAMIC}
        if len(fixed) > 1:
            raise PirError(f"the shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast")
        result.append(fixed.pop() if fixed else min(sizes))
    return tuple(reversed(result))


def common_dtype(*specs: Spec) -> str:
    if len({spec.dtype for spec in specs}) > 1:
        raise PirError(f"the dtypes differ: {' and '.join(spec.dtype for spec in specs)}", hint="insert a cast")
    return specs[0].dtype
