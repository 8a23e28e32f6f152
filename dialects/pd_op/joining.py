"""Ops that join a list of tensors, or cut a tensor into one."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from types import SimpleNamespace

from ...core.diagnostics import require
from ..dist.tensors import DYNAMIC, Spec
from ..dist.tiles import Shape
from ..opdef.definition import Gradients
from ..opdef.emit import Emitter
from ..opdef.rule import WHOLE, Rule, factors, whole_at
from ..opdef.schema import Attr, Call, Inferred
from .reshaping import Permutation, moved
from .shapes import axis_of, common_dtype, same_shape, same_size, shared_size


def _shared_shape(members: Sequence[Spec], shapes: Sequence[Shape]) -> list[int]:
    """The shape that all of `shapes` have, static wherever one of them is."""
    shared = [shared_size(sizes) for sizes in zip(*shapes)]
    require(all(same_shape(shape, shared) for shape in shapes), f"the shapes of {list(members)} do not match")
    return shared


def _concatenated(members: Sequence[Spec], axis: int) -> Spec:
    require(members, "the list is empty")
    require(all(member.ndim == members[0].ndim > 0 for member in members), f"{list(members)} need one rank, above 0")
    axis = axis_of(axis, members[0].ndim)
    shape = _shared_shape(members, [member.shape[:axis] + member.shape[axis + 1 :] for member in members])
    sizes = [member.shape[axis] for member in members]
    shape.insert(axis, DYNAMIC if DYNAMIC in sizes else sum(sizes))
    return Spec(tuple(shape), common_dtype(*members))


def _along(axis: int, ndim: int) -> Rule:
    dims = whole_at(factors(ndim), [axis])
    return moved(dims, dims)


class Concat(Permutation):
    """Joins tensors end to end along `axis`."""

    name = "pd_op.concat"
    signature = "x[], axis:int -> out"
    grad = "x[]:shape, out_grad, axis:int -> x_grad[]"
    grad_strides = "cut"

    def infer(self, c: Call) -> Inferred:
        return _concatenated(c.x, c.axis)

    def rule(self, c: Call) -> Rule:
        return _along(c.axis, c.out.ndim)


class Stack(Permutation):
    """Joins tensors of one shape along a new dimension."""

    name = "pd_op.stack"
    signature = "x[] -> out"
    attrs = {"axis": Attr("i32", 0)}
    grad = "x[]:shape, out_grad -> x_grad[]"
    grad_strides = "cut"

    def infer(self, c: Call) -> Inferred:
        require(c.x, "the list is empty")
        shape = _shared_shape(c.x, [member.shape for member in c.x])
        shape.insert(axis_of(c.axis, len(shape) + 1), len(c.x))
        return Spec(tuple(shape), common_dtype(*c.x))

    def rule(self, c: Call) -> Rule:
        dims, axis = factors(c.out.ndim - 1), axis_of(c.axis, c.out.ndim)
        return moved(dims, dims[:axis] + WHOLE + dims[axis:])


class _Splitting(Permutation):
    grad = "out_grad[], axis:int -> x_grad"
    grad_attrs = {}
    strides = "cut"

    def sizes(self, c: Call, size: int) -> Sequence[int]:
        """The pieces' sizes along the axis."""
        raise NotImplementedError

    def infer(self, c: Call) -> Inferred:
        require(c.x.ndim, "a tensor of rank 0 cannot be split")
        axis, shape = axis_of(c.axis, c.x.ndim), c.x.shape
        return tuple(c.x.with_shape((*shape[:axis], n, *shape[axis + 1 :])) for n in self.sizes(c, shape[axis]))

    def rule(self, c: Call) -> Rule:
        return _along(c.axis, c.x.ndim)

    def backward(self, c: Call, b: Emitter, v: SimpleNamespace, needed: Collection[str]) -> Gradients:
        pieces = [b.zeros_like(out) if grad is None else grad for out, grad in zip(v.out, v.out_grad)]
        return {"x": b.concat(pieces, v.axis)}

    def grad_infer(self, g: Call) -> Inferred:
        return _concatenated(g.out_grad, g.axis)


def section_sizes(sections: Shape, size: int) -> Shape:
    """`sections` with its -1, if any, replaced by what is left of `size`."""
    valid = sections and sections.count(-1) <= 1 and all(section >= -1 for section in sections)
    require(valid, f"sections {list(sections)} should be sizes, with at most one -1")
    if size == DYNAMIC:
        return sections
    left = size - sum(section for section in sections if section != -1)
    require(
        left >= 0 if -1 in sections else same_size(size - left, size),
        f"sections {list(sections)} do not add up to {size}",
    )
    return tuple(left if section == -1 else section for section in sections)


class Split(_Splitting):
    """Cuts along `axis` into pieces of the sizes in `sections`, where -1 takes what is left."""

    name = "pd_op.split"
    signature = "x, sections:ints, axis:int -> out[]"

    def sizes(self, c: Call, size: int) -> Sequence[int]:
        return section_sizes(c.sections, size)


class SplitWithNum(_Splitting):
    """Cuts along `axis` into `num` equal pieces."""

    name = "pd_op.split_with_num"
    signature = "x, axis:int -> out[]"
    attrs = {"num": Attr("i32")}

    def sizes(self, c: Call, size: int) -> Sequence[int]:
        even = c.num > 0 and (size == DYNAMIC or size % c.num == 0)
        require(even, f"a dimension of size {size} cannot be cut into {c.num} equal pieces")
        return [DYNAMIC if size == DYNAMIC else size // c.num] * c.num
