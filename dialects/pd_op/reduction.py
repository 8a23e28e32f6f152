"""Ops that combine the elements along some dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from xdsl.ir import SSAValue

from ...core.diagnostics import require
from ..dist.tensors import DYNAMIC, Spec, wide
from ..dist.tiles import Shape
from ..opdef.definition import Emitted, OpDef, define
from ..opdef.local import Local
from ..opdef.rule import WHOLE, Rule, factors, whole_at
from ..opdef.schema import Attr, Call, Inferred, NotConstant
from ..opdef.terms import Term
from .elementwise import additive_for, is_fractional, widens
from .shapes import axis_of, same_shape

_KEEPDIM = {"keepdim": Attr("bool", False)}
_REDUCE_ALL = {**_KEEPDIM, "reduce_all": Attr("bool", False)}


def reduced_axes(ndim: int, axis: Sequence[int], reduce_all: bool = False) -> tuple[int, ...]:
    """The dimensions that `axis` names, counted from the front. An empty `axis` names them all."""
    axes = {axis_of(one, ndim) for one in axis}
    require(len(axes) == len(axis), f"axis {list(axis)} names a dimension twice")
    return tuple(i for i in range(ndim) if reduce_all or not axes or i in axes)


def _axes(c: Call) -> tuple[int, ...]:
    return reduced_axes(c.x.ndim, c.axis, c.arguments.get("reduce_all", False))


def _reduced_shape(shape: Shape, axes: Sequence[int], keepdim: bool) -> Shape:
    return tuple(1 if i in axes else size for i, size in enumerate(shape) if keepdim or i not in axes)


def _reduced_dims(dims: str, axes: Sequence[int], keepdim: bool) -> str:
    return "".join(WHOLE if i in axes else factor for i, factor in enumerate(dims) if keepdim or i not in axes)


class _Reduction(OpDef):
    signature = "x, axis:ints -> out"
    attrs = _KEEPDIM
    grad_attrs = _REDUCE_ALL
    reduce: ClassVar[str] = "sum"

    def result_dtype(self, c: Call) -> str:
        return c.x.dtype

    def carries(self, c: Call) -> Sequence[str]:
        return (self.reduce,) if c.x.dtype == c.out.dtype else ()

    def kept_whole(self, c: Call) -> Sequence[int]:
        """The reduced dimensions that cannot be split. `c` may be a call of the gradient op."""
        return ()

    def infer(self, c: Call) -> Inferred:
        return Spec(_reduced_shape(c.x.shape, _axes(c), c.keepdim), self.result_dtype(c))

    def _dims(self, c: Call) -> tuple[str, str]:
        dims = whole_at(factors(c.x.ndim), self.kept_whole(c))
        return dims, _reduced_dims(dims, _axes(c), c.keepdim)

    def rule(self, c: Call) -> Rule:
        x, out = self._dims(c)
        carries = self.carries(c)
        return Rule({"x": x, "out": out}, self.reduce, ["x"] if carries else [], carries)

    def flops(self, c: Call) -> int:
        return c.x.size if c.x.is_float else 0

    # The forward call that a gradient op rebuilds lacks its `reduce_all`, so these two read the gradient's own.
    def grad_infer(self, g: Call) -> Inferred:
        if g.arguments["axis"] is not NotConstant:
            shape = _reduced_shape(g.x.shape, _axes(g), g.keepdim)
            require(same_shape(g.out_grad.shape, shape), f"out_grad is {g.out_grad}, not of shape {list(shape)}")
        return g.x

    def grad_rule(self, g: Call, derived: Rule) -> Rule:
        x, out = self._dims(g)
        dims = {"x": x, "out": out, "out_grad": out, "x_grad": x}
        return Rule({name: dims[name] for name in derived.dims}, linear=["out_grad"])


class Sum(_Reduction):
    """The sum over `axis`, or over everything if it is empty. `x` is first cast to `dtype`."""

    name = "pd_op.sum"
    attrs = {"dtype": Attr("dtype", "Undefined"), **_KEEPDIM}
    grad = "x:shape, out_grad, axis:ints -> x_grad"
    precision = "high"
    grad_strides = "repeated"
    restated = ("dtype",)

    def result_dtype(self, c: Call) -> str:
        if c.dtype != "Undefined":
            return c.dtype
        return "int64" if c.x.dtype in ("bool", "int32") else c.x.dtype

    def carries(self, c: Call) -> Sequence[str]:
        same = c.x.dtype == c.out.dtype or widens(c.x, c.out) or (c.x.dtype, c.out.dtype) == ("int32", "int64")
        return additive_for(c.x) if same else ()

    def rule(self, c: Call) -> Rule:
        return replace(super().rule(c), reduce="any" if c.out.dtype == "bool" else "sum")


def _share(c: Call, local: Local, name: str) -> tuple[int, int]:
    """Of the elements that each mean is over, how many the rank holds and how many there are."""
    axes = _axes(c)
    held, total = local.local_shape(name), local.layout(name).shape
    # A dynamic dimension is whole, so it cancels.
    return abs(math.prod(held[i] for i in axes)), abs(math.prod(total[i] for i in axes))


def _scaled(local: Local, value: SSAValue, factor: float, dtype: str) -> SSAValue:
    precise = "float64" if dtype in ("float64", "complex128") else "float32"
    return local.scale(value, local.constant(factor, precise, (1,), place="cpu"))


class Mean(_Reduction):
    """The mean over `axis`, or over everything if it is empty."""

    name = "pd_op.mean"
    grad = "x:shape, out_grad, axis:ints -> x_grad"
    precision = "high"
    reduce = "avg"
    grad_strides = "repeated"
    is_proved_split = True

    def carries(self, c: Call) -> Sequence[str]:
        return additive_for(c.x) if is_fractional(c.x) else ()

    def kept_whole(self, c: Call) -> Sequence[int]:
        # A mean of integers is rounded, and the shards of a dynamic dimension have unknown weights.
        return [i for i in _axes(c) if not is_fractional(c.x) or c.x.shape[i] == DYNAMIC]

    def localize(self, c: Call, local: Local) -> Emitted:
        if not local.is_split("x"):
            return None
        held, total = _share(c, local, "x")
        ways = local.group("x", *_axes(c)).size
        if held * ways == total:
            return None
        if held == 0:
            return local.sum(local.value("x"), local.value("axis"), keepdim=c.keepdim)
        # The ranks' results are averaged with equal weights, so each carries its own weight.
        mean = local.mean(local.value("x"), local.value("axis"), keepdim=c.keepdim)
        return _scaled(local, mean, held * ways / total, c.x.dtype)

    def grad_localize(self, g: Call, local: Local) -> Emitted:
        if not local.is_split("x_grad"):
            return None
        held, total = _share(g, local, "x_grad")
        if held in (0, total):
            return None
        # The dense op divides by the rank's own count.
        out_grad = _scaled(local, local.value("out_grad"), held / total, g.x.dtype)
        attrs = {name: g.arguments[name] for name in _REDUCE_ALL}
        results = [local.local_spec("x_grad")]
        return local.mean_grad(local.value("x"), out_grad, local.value("axis"), results=results, **attrs)


_READS_OUT = "x, out, out_grad, axis:ints -> x_grad"


class _Extreme(_Reduction):
    """Elements that tie share the gradient equally, so ranks that split them must count them together."""

    grad = _READS_OUT
    is_proved_split = True

    def grad_rule(self, g: Call, derived: Rule) -> Rule:
        counted = {factors(g.x.ndim)[i]: 1 for i in _axes(g)}
        return replace(super().grad_rule(g, derived), exchanged=counted)

    def grad_localize(self, g: Call, local: Local) -> Emitted:
        if not local.is_split("x") or not local.is_split("x", *_axes(g)):
            return None
        x, axes = local.value("x"), _axes(g)

        def spread(reduced: SSAValue) -> SSAValue:
            return local.sum_grad(x, reduced, axes, keepdim=g.keepdim)

        chosen = local.cast(local.equal(x, spread(local.value("out"))), dtype=g.x.dtype)
        ties = local.reduce_over(local.sum(chosen, axes, keepdim=g.keepdim), local.group("x", *axes), "sum")
        return local.multiply(chosen, spread(local.divide(local.value("out_grad"), ties)))


define("pd_op.max", _Extreme, "The largest element over `axis`.", reduce="max")
define("pd_op.min", _Extreme, "The smallest element over `axis`.", reduce="min")


class Prod(_Reduction):
    """The product over `axis`, or over everything if it is empty or with `reduce_all`."""

    name = "pd_op.prod"
    attrs = _REDUCE_ALL
    grad = _READS_OUT
    precision = "high"
    reduce = "prod"

    def kept_whole(self, c: Call) -> Sequence[int]:
        # The gradient needs the product of the other elements, which `out` does not give where one is zero.
        return _axes(c) if c.definition.forward else ()


class _Quantifier(_Reduction):
    signature = "x -> out"
    attrs = {"axis": Attr("i64[]", ()), **_KEEPDIM}

    def result_dtype(self, c: Call) -> str:
        return "bool"


define("pd_op.any", _Quantifier, "Whether any element over `axis` is nonzero.", reduce="any")
define("pd_op.all", _Quantifier, "Whether every element over `axis` is nonzero.", reduce="all")


class _Position(OpDef):
    signature = "x, axis:int64 -> out"
    attrs = {"keepdims": Attr("bool", False), "flatten": Attr("bool", False), "dtype": Attr("dtype", "int64")}
    restated = ("dtype",)

    @staticmethod
    def _searched(c: Call) -> tuple[int, ...]:
        return reduced_axes(c.x.ndim, () if c.flatten else (c.axis,))

    def infer(self, c: Call) -> Inferred:
        dtype = "int64" if c.dtype == "Undefined" else c.dtype
        require(dtype in ("int32", "int64"), f"dtype should be int32 or int64, not {dtype}")
        axes = self._searched(c)
        require(all(c.x.shape[i] for i in axes), f"{c.x} has no elements to choose from")
        return Spec(_reduced_shape(c.x.shape, axes, c.keepdims), dtype)

    def rule(self, c: Call) -> Rule:
        axes = self._searched(c)
        dims = whole_at(factors(c.x.ndim), axes)
        return Rule({"x": dims, "out": _reduced_dims(dims, axes, c.keepdims)})


define("pd_op.argmax", _Position, "The index of the first largest element along `axis`, or of all with `flatten`.")
define("pd_op.argmin", _Position, "The index of the first smallest element along `axis`, or of all with `flatten`.")


class Cumsum(OpDef):
    """The running sum along `axis`, or along the flattened tensor with `flatten`."""

    name = "pd_op.cumsum"
    signature = "x, axis:int -> out"
    attrs = {name: Attr("bool", False) for name in ("flatten", "exclusive", "reverse")}
    grad = "x:shape, out_grad, axis:int -> x_grad"
    has_inplace_form = True
    precision = "high"

    def infer(self, c: Call) -> Inferred:
        axis_of(c.axis, 1 if c.flatten else c.x.ndim)
        return c.x.with_shape([c.x.size if c.x.is_known else DYNAMIC]) if c.flatten else c.x

    def rule(self, c: Call) -> Rule:
        x = WHOLE * c.x.ndim if c.flatten else whole_at(factors(c.x.ndim), [c.axis])
        return Rule({"x": x, "out": WHOLE if c.flatten else x}, linear=["x"], carries=additive_for(c.x))


class SquaredL2Norm(OpDef):
    """The sum of the squares of all elements, with shape [1]."""

    name = "pd_op.squared_l2_norm"
    grad = "x, out_grad -> x_grad"
    precision = "high"

    def infer(self, c: Call) -> Inferred:
        require(c.x.is_float, f"takes floats, not {c.x.dtype}")
        return c.x.with_shape([1])

    def rule(self, c: Call) -> Rule:
        return Rule({"x": factors(c.x.ndim), "out": WHOLE})

    def flops(self, c: Call) -> int:
        return 2 * c.x.size


def masked_total(kept: Term, mask: Term, is_mean: bool) -> Term:
    """The sum or mean of what `mask` selects, in 32 bits or more. `kept` has zeros where it is false."""
    total = kept.to(wide(kept.dtype) if kept.spec.is_float else kept.dtype).sum([])
    return total / mask.to(total.dtype).sum([]) if is_mean else total
