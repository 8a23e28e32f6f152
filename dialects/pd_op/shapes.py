"""Shape arithmetic that the op families share."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest

from ...core.diagnostics import PirError, require
from ...core.sizes import Size, Undecided, may_equal
from ..dist.tensors import DYNAMIC, Spec
from ..dist.tiles import Shape


def axis_of(axis: int, ndim: int) -> int:
    """`axis` counted from the front. As in Paddle, a rank-0 tensor accepts 0 and -1."""
    limit = max(ndim, 1)
    require(-limit <= axis < limit, f"axis {axis} is out of range for a tensor of rank {ndim}")
    return axis % limit


class UnequalSizes(Undecided):
    """An op needs two sizes to be equal, which they are only for some values of their symbols."""

    def __init__(self, first: int, second: int) -> None:
        super().__init__(f"whether {first} equals {second}")
        self.first = first
        self.second = second


def same_size(a: int, b: int) -> bool:
    """For sizes that an op needs to be equal."""
    if a == b or DYNAMIC in (a, b):
        return True
    if isinstance(a - b, Size) and may_equal(a, b):
        raise UnequalSizes(a, b)
    return False


def shared_size(sizes: Sequence[int]) -> int:
    """Of sizes that should be equal, one that is known if any is."""
    return next((size for size in sizes if size != DYNAMIC), DYNAMIC)


def same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    return len(a) == len(b) and all(map(same_size, a, b))


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[int] = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        # A symbol is never broadcast, even where its value is 1.
        others = [size for size in sizes if size != 1] or [1]
        size = shared_size(others)
        if not all(same_size(size, other) for other in others):
            raise PirError(f"the shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast")
        result.append(size)
    return tuple(reversed(result))


def common_dtype(*specs: Spec) -> str:
    if len({spec.dtype for spec in specs}) > 1:
        raise PirError(f"the dtypes differ: {' and '.join(spec.dtype for spec in specs)}", hint="insert a cast")
    return specs[0].dtype
