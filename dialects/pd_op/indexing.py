"""Ops that pick some of a tensor's elements, or surround them with a constant."""

from __future__ import annotations

from collections.abc import Sequence

from ...core.diagnostics import require
from ...core.sizes import sliced_range
from ..dist.tensors import DYNAMIC, Spec
from ..dist.tiles import Shape
from ..opdef.definition import define
from ..opdef.rule import ANY_REDUCTION, WHOLE, Rule, factors, whole_at
from ..opdef.schema import Attr, Call, Inferred
from ..opdef.work import picking, scattering
from .reshaping import Movement, moved
from .shapes import axis_of


def require_indices(name: str, spec: Spec) -> None:
    require(spec.dtype in ("int32", "int64"), f"{name} should hold int32 or int64 indices, not {spec.dtype}")


def slices_for(
    ndim: int, axes: Shape, starts: Shape, ends: Shape, strides: Shape | None = None, dropped: Shape = ()
) -> tuple[slice, ...]:
    """A Python slice for each dimension."""
    strides = (1,) * len(axes) if strides is None else strides
    require(len(axes) == len(starts) == len(ends) == len(strides), f"each of the axes {list(axes)} needs one range")
    require(0 not in strides, "a stride cannot be 0")
    require(ndim or not axes, "a tensor of rank 0 cannot be sliced")
    slices = [slice(None)] * ndim
    for axis, start, end, stride in zip(axes, starts, ends, strides):
        # Paddle writes the index -1 as the range from -1 to 0.
        is_last = axis in dropped and (start, end) == (-1, 0)
        slices[axis_of(axis, ndim)] = slice(start, None if is_last else end, stride)
    return tuple(slices)


def sliced_shape(shape: Shape, slices: Sequence[slice]) -> list[int]:
    return [size if size == DYNAMIC else sliced_range(size, part)[1] for size, part in zip(shape, slices)]


def _dropped_axes(c: Call) -> set[int]:
    return {axis_of(axis, c.input.ndim) for axis in c.decrease_axis}


class Slice(Movement):
    """The range from `starts` to `ends` on each of `axes`, as in Python. `decrease_axis` drops dimensions."""

    name = "pd_op.slice"
    signature = "input, starts:ints, ends:ints -> out"
    attrs = {"axes": Attr("i64[]"), "infer_flags": Attr("i64[]", ()), "decrease_axis": Attr("i64[]", ())}
    grad = "input:shape, out_grad, starts:ints, ends:ints -> input_grad"
    strides = "cut"
    restated = ("infer_flags",)
    kernels, grad_kernels = picking, scattering

    def infer(self, c: Call) -> Inferred:
        slices = slices_for(c.input.ndim, c.axes, c.starts, c.ends, dropped=c.decrease_axis)
        shape, dropped = sliced_shape(c.input.shape, slices), _dropped_axes(c)
        droppable = all(i < len(shape) and shape[i] in (1, DYNAMIC) for i in dropped)
        require(droppable, f"decrease_axis {list(c.decrease_axis)} needs sizes of 1, but the slice has shape {shape}")
        return c.input.with_shape([size for i, size in enumerate(shape) if i not in dropped])

    def rule(self, c: Call) -> Rule:
        dims, dropped = whole_at(factors(c.input.ndim), c.axes + c.decrease_axis), _dropped_axes(c)
        return moved(dims, "".join(factor for i, factor in enumerate(dims) if i not in dropped), "input")


class StridedSlice(Movement):
    """The range from `starts` to `ends`, in steps of `strides`, on each of `axes`, as in Python."""

    name = "pd_op.strided_slice"
    signature = "x, starts:ints, ends:ints, strides:ints -> out"
    attrs = {"axes": Attr("i32[]")}
    grad = "x:shape, out_grad, starts:ints, ends:ints, strides:ints -> x_grad"
    kernels = picking

    def infer(self, c: Call) -> Inferred:
        return c.x.with_shape(sliced_shape(c.x.shape, slices_for(c.x.ndim, c.axes, c.starts, c.ends, c.strides)))

    def rule(self, c: Call) -> Rule:
        dims = whole_at(factors(c.x.ndim), c.axes)
        return moved(dims, dims)


class Pad(Movement):
    """Surrounds the tensor with `pad_value`. `paddings` has a count before and one after for each dimension."""

    name = "pd_op.pad"
    signature = "x, pad_value:float -> out"
    attrs = {"paddings": Attr("i32[]")}
    grad = "x:shape, out_grad, pad_value:float -> x_grad"

    def infer(self, c: Call) -> Inferred:
        valid = len(c.paddings) == 2 * c.x.ndim and all(count >= 0 for count in c.paddings)
        require(valid, f"paddings {list(c.paddings)} should hold two counts for each dimension of {c.x}")
        sizes = zip(c.paddings[::2], c.x.shape, c.paddings[1::2])
        return c.x.with_shape([size if size == DYNAMIC else before + size + after for before, size, after in sizes])

    def rule(self, c: Call) -> Rule:
        dims = whole_at(factors(c.x.ndim), [i // 2 for i, count in enumerate(c.paddings) if count != 0])
        # Every rank writes the fill, so reducing copies of it must give it back.
        carries = ANY_REDUCTION if c.pad_value == 0 else ("max", "min", "avg")
        return Rule({"x": dims, "out": dims}, linear=["x"], carries=carries)


class Gather(Movement):
    """The entries at `index` along `axis`. An index of rank 0 drops that dimension."""

    name = "pd_op.gather"
    signature = "x, index, axis:int -> out"
    grad = "x:shape, index, out_grad, axis:int -> x_grad"
    kernels, grad_kernels = picking, scattering

    def infer(self, c: Call) -> Inferred:
        require_indices("index", c.index)
        require(c.index.shape[1:] in ((), (1,)), f"index should be a scalar, a vector or a column, not {c.index}")
        require(c.x.ndim, "x needs at least one dimension")
        axis = axis_of(c.axis, c.x.ndim)
        return c.x.with_shape((*c.x.shape[:axis], *c.index.shape[:1], *c.x.shape[axis + 1 :]))

    def rule(self, c: Call) -> Rule:
        axis, x, index = axis_of(c.axis, c.x.ndim), factors(c.x.ndim), f"n{WHOLE}"[: c.index.ndim]
        dims = {"x": whole_at(x, [axis]), "index": index, "out": x[:axis] + index[:1] + x[axis + 1 :]}
        return Rule(dims, linear=["x"], carries=ANY_REDUCTION)

    def index_limits(self, c: Call) -> dict[str, int]:
        return {"index": c.x.shape[c.axis]}


class _Triangle(Movement):
    attrs = {"diagonal": Attr("i32", 0)}
    grad = "out_grad -> x_grad"

    def infer(self, c: Call) -> Inferred:
        require(c.x.ndim >= 2, f"x needs at least two dimensions, but is {c.x}")
        return c.x

    def rule(self, c: Call) -> Rule:
        dims = whole_at(factors(c.x.ndim), [-2, -1])
        return moved(dims, dims)


define("pd_op.tril", _Triangle, "Zeroes what lies above `diagonal` in the last two dimensions.")
define("pd_op.triu", _Triangle, "Zeroes what lies below `diagonal` in the last two dimensions.")
