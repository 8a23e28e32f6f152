from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from ...dialects.dist.tensors import Spec
from ...dialects.dist.tiles import Shape
from ...dialects.pd_op.joining import section_sizes
from ..dispatch import kernel
from ..dtypes import Array
from .reshaping import shape_like


def _cut(x: Array, sizes: Sequence[int], axis: int) -> list[Array]:
    return np.split(x, list(accumulate(sizes[:-1])), axis)


@kernel("concat")
def concat(x: list[Array], axis: int) -> Array:
    return np.concatenate(x, axis)


@kernel("concat_grad")
def concat_grad(x: list[Array], out_grad: Array, axis: int, results: list[tuple[Spec | None, ...]]) -> list[Array]:
    shapes = [member.shape if spec is None else shape_like(spec, member) for member, spec in zip(x, results[0])]
    return _cut(out_grad, [shape[axis] for shape in shapes], axis)


@kernel("stack")
def stack(x: list[Array], axis: int) -> Array:
    return np.stack(x, axis)


@kernel("stack_grad")
def stack_grad(out_grad: Array, axis: int) -> list[Array]:
    return list(np.moveaxis(out_grad, axis, 0))


@kernel("split")
def split(x: Array, sections: Shape, axis: int) -> list[Array]:
    return _cut(x, section_sizes(sections, x.shape[axis]), axis)


@kernel("split_with_num")
def split_with_num(x: Array, num: int, axis: int) -> list[Array]:
    return np.split(x, num, axis)


@kernel("split_grad", "split_with_num_grad")
def split_grad(out_grad: list[Array], axis: int) -> Array:
    return np.concatenate(out_grad, axis)
