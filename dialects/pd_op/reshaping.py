"""Ops that rearrange or repeat a tensor's elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ...core.diagnostics import require
from ...core.sizes import Size, divides, example
from ..dist.tensors import DYNAMIC, Spec
from ..dist.tiles import Shape
from ..opdef.definition import Emitted, OpDef
from ..opdef.local import Local
from ..opdef.rule import ANY_REDUCTION, WHOLE, Rule, broadcast_dims, factors
from ..opdef.schema import Attr, Call, Inferred
from ..opdef.work import summing
from .shapes import axis_of, same_size

# Stands for a dynamic size, which no product of static sizes should equal.
_UNKNOWN_SIZE = (1 << 89) - 1


class Movement(OpDef):
    """An op that copies elements and computes nothing."""

    def flops(self, c: Call) -> int:
        return 0


class Permutation(Movement):
    """A movement that copies each element once, so that its gradient is one too."""

    def grad_rule(self, g: Call, derived: Rule) -> Rule:
        return Rule(derived.dims, linear=derived.linear, carries=ANY_REDUCTION)


def moved(x_dims: str, out_dims: str, operand: str = "x") -> Rule:
    """The rule of a movement, through which any partial passes."""
    return Rule({operand: x_dims, "out": out_dims}, linear=[operand], carries=ANY_REDUCTION)


def product(sizes: Sequence[int]) -> int:
    return DYNAMIC if DYNAMIC in sizes and 0 not in sizes else math.prod(sizes)


def _same_count(before: int, after: int) -> bool:
    """Two counts with quotients may be equal although they are written differently. The kernel checks those."""
    difference = before - after
    if isinstance(difference, Size) and not difference.is_polynomial:
        return True
    return same_size(before, after)


def _comparable(before: Shape, after: Shape) -> tuple[list[int], list[int]] | None:
    """The shapes with stand-ins for dynamic sizes that make their products equal, if there are such."""
    if 0 in before or 0 in after or not before.count(DYNAMIC) == after.count(DYNAMIC) <= 1:
        return None
    old, new = (math.prod(size for size in shape if size != DYNAMIC) for shape in (before, after))
    return (
        [_UNKNOWN_SIZE * new if size == DYNAMIC else size for size in before],
        [_UNKNOWN_SIZE * old if size == DYNAMIC else size for size in after],
    )


def _regrouped(before: Shape, after: Shape) -> tuple[str, str]:
    """Factors for two shapes of the same elements. Dimensions with equally many elements ahead of them pair up."""
    old_dims, new_dims = [WHOLE] * len(before), [WHOLE] * len(after)
    old, new = _comparable(before, after) or ([], [])
    starts = {math.prod(new[:j]): j for j, size in enumerate(new) if size != 1}
    for i, factor in enumerate(factors(len(old))):
        j = starts.get(math.prod(old[:i]))
        # Nothing shows whether a split of unequal dynamic sizes is even.
        if j is not None and old[i] != 1 and (old[i] == new[j] or DYNAMIC not in (before[i], after[j])):
            old_dims[i] = new_dims[j] = factor
    return "".join(old_dims), "".join(new_dims)


class _Regrouping(Permutation):
    """Gives the same elements, in the same order, another shape."""

    has_inplace_form = True
    strides = grad_strides = "regrouped"

    def rule(self, c: Call) -> Rule:
        return replace(moved(*_regrouped(c.x.shape, c.out.shape)), regrouped=["out"])

    def grad_rule(self, g: Call, derived: Rule) -> Rule:
        rule = super().grad_rule(g, derived)
        if isinstance(self, Reshape | Flatten):
            return replace(rule, regrouped=["out_grad"])
        return rule

    def grad_infer(self, g: Call) -> Inferred:
        sizes = product(g.x.shape), product(g.out_grad.shape)
        require(_same_count(*sizes), f"out_grad is {g.out_grad}, which cannot be reshaped to {g.x}")
        return g.x


def reshaped(old: Shape, shape: Shape) -> Shape:
    """What `reshape` makes of a tensor of shape `old`."""
    require(
        shape.count(-1) <= 1 and all(example(size) >= -1 for size in shape),
        f"{list(shape)} may hold one -1 and nothing lower",
    )
    mismatch = f"cannot reshape {list(old)} to {list(shape)}"
    if 0 in old and 0 in shape and -1 not in shape:
        return shape  # Paddle reads 0 literally when the tensor is empty.
    copied = [i for i, size in enumerate(shape) if size == 0]
    require(all(i < len(old) for i in copied), f"{mismatch}: a 0 has no dimension to copy")
    new = [old[i] if size == 0 else size for i, size in enumerate(shape)]
    left = product([size for i, size in enumerate(old) if i not in copied])
    given = math.prod(size for size in shape if size not in (0, -1))
    if -1 not in shape:
        require(_same_count(left, given), mismatch)
    elif left != DYNAMIC:
        require(isinstance(left, Size) or divides(given, left), mismatch)
        new[shape.index(-1)] = left // given
    return tuple(new)


class Reshape(_Regrouping):
    """The same elements in another shape, in which 0 copies a size and -1 takes what is left."""

    name = "pd_op.reshape"
    signature = "x, shape:ints -> out"
    grad = "x:shape, out_grad -> x_grad"
    is_proved_split = True

    def infer(self, c: Call) -> Inferred:
        return c.x.with_shape(reshaped(c.x.shape, c.shape))

    def localize(self, c: Call, local: Local) -> Emitted:
        if not local.is_split("out"):
            return None
        shape = local.local_shape("out")
        if 0 in shape and DYNAMIC not in shape:
            return local.constant(0, c.out.dtype, shape)
        return local.update(shape=shape)


def flattened(shape: Shape, start_axis: int, stop_axis: int) -> Shape:
    start, stop = axis_of(start_axis, len(shape)), axis_of(stop_axis, len(shape))
    require(start <= stop, f"start_axis {start_axis} comes after stop_axis {stop_axis}")
    return (*shape[:start], product(shape[start : stop + 1]), *shape[stop + 1 :])


class Flatten(_Regrouping):
    """Merges the dimensions from `start_axis` to `stop_axis`, inclusive."""

    name = "pd_op.flatten"
    attrs = {"start_axis": Attr("i32", 1), "stop_axis": Attr("i32", 1)}
    grad = "x:shape, out_grad -> x_grad"
    grad_attrs = {}

    def infer(self, c: Call) -> Inferred:
        return c.x.with_shape(flattened(c.x.shape, c.start_axis, c.stop_axis))


def squeezed_axes(shape: Shape, axes: Sequence[int]) -> tuple[int, ...]:
    named = {axis_of(axis, len(shape)) for axis in axes}
    return tuple(i for i, size in enumerate(shape) if size == 1 and (i in named or not axes))


class Squeeze(_Regrouping):
    """Drops the dimensions in `axis` that have size 1, or all such dimensions if `axis` is empty."""

    name = "pd_op.squeeze"
    signature = "x, axis:ints -> out"
    grad = "x:shape, out_grad, axis:ints -> x_grad"

    def infer(self, c: Call) -> Inferred:
        dropped = squeezed_axes(c.x.shape, c.axis)
        return c.x.with_shape([size for i, size in enumerate(c.x.shape) if i not in dropped])

    def rule(self, c: Call) -> Rule:
        dropped, dims = squeezed_axes(c.x.shape, c.axis), list(enumerate(factors(c.x.ndim)))
        return moved(
            "".join(WHOLE if i in dropped else factor for i, factor in dims),
            "".join(factor for i, factor in dims if i not in dropped),
        )

    def localize(self, c: Call, local: Local) -> Emitted:
        if not local.is_split("out"):
            return None
        # A tile may have size 1 where the tensor does not, and that dimension must stay.
        dropped = squeezed_axes(c.x.shape, c.axis)
        return local.update(axis=dropped) if dropped else local.transpose(local.value("x"), perm=(*range(c.x.ndim),))


def unsqueezed(shape: Shape, axes: Sequence[int]) -> Shape:
    """Each axis counts the dimensions that those before it have added."""
    sizes = list(shape)
    for axis in axes:
        sizes.insert(axis_of(axis, len(sizes) + 1), 1)
    return tuple(sizes)


class Unsqueeze(_Regrouping):
    """Inserts a dimension of size 1 at each `axis` in turn."""

    name = "pd_op.unsqueeze"
    signature = "x, axis:ints -> out"
    grad = "x:shape, out_grad, axis:ints -> x_grad"

    def infer(self, c: Call) -> Inferred:
        return c.x.with_shape(unsqueezed(c.x.shape, c.axis))

    def rule(self, c: Call) -> Rule:
        dims = list(factors(c.x.ndim))
        for axis in c.axis:
            dims.insert(axis_of(axis, len(dims) + 1), WHOLE)
        return moved(factors(c.x.ndim), "".join(dims))


def _permutation(perm: Sequence[int], ndim: int) -> list[int]:
    order = [axis_of(axis, ndim) for axis in perm]
    require(sorted(order) == list(range(ndim)), f"perm {list(perm)} is not an order of {ndim} dimensions")
    return order


class Transpose(Permutation):
    """Reorders the dimensions: the result's dimension `i` is the operand's `perm[i]`."""

    name = "pd_op.transpose"
    attrs = {"perm": Attr("i32[]")}
    grad = "out_grad -> x_grad"
    strides = grad_strides = "transposed"

    def infer(self, c: Call) -> Inferred:
        return c.x.with_shape([c.x.shape[axis] for axis in _permutation(c.perm, c.x.ndim)])

    def rule(self, c: Call) -> Rule:
        dims = factors(c.x.ndim)
        return moved(dims, "".join(dims[axis] for axis in c.perm))

    def grad_infer(self, g: Call) -> Inferred:
        order = _permutation(g.perm, g.out_grad.ndim)
        return g.out_grad.with_shape([size for _, size in sorted(zip(order, g.out_grad.shape))])


def expanded(old: Shape, shape: Shape) -> Shape:
    added = len(shape) - len(old)
    mismatch = f"cannot expand {list(old)} to {list(shape)}"
    require(added >= 0 and all(size >= 0 for size in shape[:added]), mismatch)
    pairs = list(zip(old, shape[added:]))
    require(all(size == 1 or same_size(size, wanted) for size, wanted in pairs), mismatch)
    return (*shape[:added], *(size if wanted == -1 else wanted for size, wanted in pairs))


class Expand(Movement):
    """Broadcasts to `shape`, in which -1 keeps a size."""

    name = "pd_op.expand"
    signature = "x, shape:ints -> out"
    grad = "x:shape, out_grad, shape:ints -> x_grad"
    strides, grad_strides = "repeated", "passed"
    restated = ("shape",)
    is_proved_split = True
    grad_kernels = summing

    def infer(self, c: Call) -> Inferred:
        return c.x.with_shape(expanded(c.x.shape, c.shape))

    def rule(self, c: Call) -> Rule:
        shape = expanded(c.x.shape, c.shape)
        # A dynamic size that is expanded to a static one may or may not be 1.
        unsure = {i for i in range(-c.x.ndim, 0) if c.x.shape[i] == DYNAMIC != shape[i]}
        dims = "".join(WHOLE if i in unsure else factor for i, factor in enumerate(factors(len(shape)), -len(shape)))
        return moved(broadcast_dims(c.x.shape, shape, dims), dims)

    def localize(self, c: Call, local: Local) -> Emitted:
        if local.is_split("out"):
            local.update(shape=local.local_shape("out"))

    def grad_localize(self, g: Call, local: Local) -> Emitted:
        if local.is_split("out_grad"):
            local.update(shape=local.local_shape("out_grad"))


def tiling(shape: Shape, repeat_times: Shape) -> list[tuple[int, int]]:
    """For each dimension of `tile`'s result, the number of copies and the size of one."""
    require(all(count >= 0 for count in repeat_times), f"repeat_times {list(repeat_times)} holds a negative count")
    added = len(repeat_times) - len(shape)
    return list(zip((1,) * -added + repeat_times, (1,) * added + shape))


class Tile(Movement):
    """Repeats the tensor along each dimension. `repeat_times` lines up with the last dimensions."""

    name = "pd_op.tile"
    signature = "x, repeat_times:ints -> out"
    grad = "x:shape, out_grad, repeat_times:ints -> x_grad"

    def infer(self, c: Call) -> Inferred:
        return Spec(tuple(map(product, tiling(c.x.shape, c.repeat_times))), c.x.dtype)

    def rule(self, c: Call) -> Rule:
        pairs = tiling(c.x.shape, c.repeat_times)
        added = len(pairs) - c.x.ndim
        dims = "".join(factor if count == 1 else WHOLE for factor, (count, _) in zip(factors(c.x.ndim), pairs[added:]))
        return moved(dims, WHOLE * added + dims)
