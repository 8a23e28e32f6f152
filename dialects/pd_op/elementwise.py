"""Ops that work on each element by itself, and the ops that copy or overwrite a tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, ClassVar

from ...core.diagnostics import PirError, require
from ..dist.tensors import DYNAMIC, Spec, wide
from ..opdef.definition import Formula, Gradients, OpDef, define
from ..opdef.emit import Emitter
from ..opdef.rule import ADDITIVE, ANY_REDUCTION, Rule, broadcast_dims, factors, whole_at
from ..opdef.schema import DEFINITIONS, Attr, Call, Inferred, NotConstant
from ..opdef.terms import Term
from ..opdef.work import Kernel, bytes_of, overwriting, summing
from .shapes import broadcast_shapes, common_dtype, same_shape


def is_fractional(spec: Spec) -> bool:
    return spec.is_float or spec.dtype.startswith("complex")


def additive_for(spec: Spec) -> Sequence[str]:
    """The reductions that commute with a linear map. An average of integers is rounded, so it does not."""
    return ADDITIVE if is_fractional(spec) else () if spec.dtype == "bool" else ("sum",)


def widens(source: Spec, target: Spec) -> bool:
    return source.is_float and target.is_float and target.itemsize > source.itemsize


class Elementwise(OpDef):
    """The tensor operands broadcast against each other."""

    has_inplace_form = True
    floats_only: ClassVar[bool] = False
    linear: ClassVar[Sequence[str]] = ()
    # The reductions that pass through `linear`, if not the additive ones.
    carries: ClassVar[Sequence[str] | None] = None

    def tensors(self, c: Call) -> dict[str, Spec]:
        return {port.name: c.arguments[port.name] for port in self.operands if not port.is_setting}

    def result_dtype(self, c: Call) -> str:
        require(not self.floats_only or is_fractional(c.x), f"takes floats, not {c.x.dtype}")
        return common_dtype(*self.tensors(c).values())

    def linear_in(self, c: Call) -> Sequence[str]:
        return self.linear

    def infer(self, c: Call) -> Inferred:
        tensors = self.tensors(c)
        out = Spec(broadcast_shapes(*(spec.shape for spec in tensors.values())), self.result_dtype(c))
        for name in self.inplace.values():
            require(same_shape(tensors[name].shape, out.shape), f"{out} cannot be written over {tensors[name]}")
        return out

    def rule(self, c: Call) -> Rule:
        out = factors(c.out.ndim)
        dims = {name: broadcast_dims(spec.shape, c.out.shape, out) for name, spec in self.tensors(c).items()}
        carries = additive_for(c.out) if self.carries is None else self.carries
        # A replicated buffer must not be left holding a partial.
        written = set(self.inplace.values())
        linear = [entry for entry in self.linear_in(c) if carries and written <= set(entry.split("+"))]
        return Rule({**dims, "out": out}, linear=linear, carries=carries)


class Binary(Elementwise):
    signature = "x, y -> out"


class _Arithmetic(Binary):
    grad = "x, y, out_grad -> x_grad, y_grad"
    grad_attrs = {"axis": Attr("i32", -1)}

    def grad_infer(self, g: Call) -> Inferred:
        require(g.arguments.get("axis", -1) == -1, "only axis = -1, which is NumPy's broadcasting, is supported")


class Add(_Arithmetic):
    """`x + y`."""

    name = "pd_op.add"
    grad = "x:shape, y:shape, out_grad -> x_grad, y_grad"
    linear = ["x+y"]
    grad_strides = "passed"
    grad_kernels = summing


class Subtract(Add):
    """`x - y`."""

    name = "pd_op.subtract"

    def grad_kernels(self, g: Call) -> list[Kernel]:
        return [*summing(self, g), Kernel(2 * g.y_grad.nbytes)] if g.y_grad else summing(self, g)


class _Scaling(_Arithmetic):
    def grad_kernels(self, g: Call) -> Iterator[Kernel]:
        """A gradient is worked out at the full size, and then summed to that of its operand."""
        full = g.out_grad
        for grad, other in ((g.x_grad, g.y), (g.y_grad, g.x)):
            if grad:
                yield Kernel(bytes_of([full, other, full]), full.size if 1 < other.size < full.size else 0)
            if grad and grad.size < full.size:
                yield Kernel(bytes_of([full, grad]))


class Divide(_Scaling):
    """`x / y`. Integers round towards zero."""

    name = "pd_op.divide"
    grad = "x, y, out, out_grad -> x_grad, y_grad"

    def linear_in(self, c: Call) -> Sequence[str]:
        return ["x"] if is_fractional(c.x) else []


define("pd_op.multiply", _Scaling, "`x * y`.", linear=["x", "y"])


def summed_to(gradient: Term, shape: Sequence[int]) -> Term:
    """Undoes broadcasting from `shape`."""
    added = gradient.ndim - len(shape)
    axes = [dim for dim, size in enumerate(gradient.shape) if dim < added or shape[dim - added] != size]
    return gradient.sum(axes).reshape(list(shape)) if axes else gradient


def _binary(name: str, doc: str, slopes: Callable[[Term, Term, Term], Sequence[Term]], **fields: Any) -> None:
    """`slopes` takes the incoming gradient, `x` and `y`, and gives their gradients at the result's shape."""

    def grad_formula(self: OpDef, g: Call, t: SimpleNamespace) -> Formula:
        return [summed_to(slope, side.shape) for slope, side in zip(slopes(t.out_grad, t.x, t.y), (t.x, t.y))]

    define(
        f"pd_op.{name}", _Arithmetic, doc, grad_attrs={}, has_inplace_form=False, grad_formula=grad_formula, **fields
    )


def _to_the_larger(g: Term, x: Term, y: Term) -> list[Term]:
    """A tie gives each side half."""
    tied = x.equal(y).choose(g / 2, 0)
    return [(x > y).choose(g, tied), (y > x).choose(g, tied)]


def _power_slopes(g: Term, x: Term, y: Term) -> list[Term]:
    zero = x.like(0)
    is_flat = x.equal(zero).logical_and(y.greater_equal(zero))
    by_base = g * y * x.elementwise_pow(y - 1)
    return [y.equal(zero).choose(0, by_base), is_flat.choose(0, g * x.log() * x.elementwise_pow(y))]


_binary("maximum", "The larger of `x` and `y`.", _to_the_larger, linear=["x+y"], carries=("max",))
_binary(
    "minimum", "The smaller of `x` and `y`.", lambda g, x, y: _to_the_larger(g, y, x), linear=["x+y"], carries=("min",)
)
_binary("elementwise_pow", "`x` to the power of the tensor `y`.", _power_slopes, precision="high")


def _unary(
    name: str, doc: str, saved: str, slope: Callable[..., Term] | None, base: type[OpDef] = Elementwise, **fields: Any
) -> None:
    """`slope` takes the incoming gradient and what is `saved` of the forward op, and gives the operand's gradient."""
    names = saved.replace(",", " ").split()
    fields = {"grad": f"{', '.join([*names, 'out_grad'])} -> x_grad", "floats_only": base is Elementwise} | fields
    if slope:
        fields["grad_formula"] = lambda self, g, t: slope(t.out_grad, *(getattr(t, one) for one in names))
    define(f"pd_op.{name}", base, doc, **fields)


def _zeros(like: Term) -> Term:
    return like.full_like(0.0, dtype=like.dtype)


def _erf_slope(g: Term, x: Term) -> Term:
    g, x = g.to(wide(g.dtype)), x.to(wide(x.dtype))
    return g * (2 / math.sqrt(math.pi)) * (-x.square()).exp()


def _silu_slope(g: Term, x: Term, _out: Term) -> Term:
    return g * x.sigmoid() * (x * (1 - x.sigmoid()) + 1)


def _by_kernel(name: str, *operands: str) -> dict[str, Any]:
    """PyTorch has one kernel for this gradient."""
    return {"grad_in_torch": f"torch.ops.aten.{name}_backward({{out_grad}}, {', '.join(operands)})"}


_HIGH: dict[str, Any] = {"precision": "high"}
_PURE: dict[str, Any] = {"may_be_redefined": True, "has_inplace_form": False}
_unary("square", "`x * x`.", "x", lambda g, x: g * x * 2, floats_only=False, **_HIGH)
_unary("sqrt", "The square root.", "out", lambda g, out: g * 0.5 / out, **_HIGH)
_unary("rsqrt", "`1 / sqrt(x)`.", "out", lambda g, out: g * -0.5 * out * out * out, **_HIGH)
_unary("reciprocal", "`1 / x`.", "out", lambda g, out: -g * out * out, **_HIGH)
_unary("abs", "The absolute value.", "x", lambda g, x: g * (x > 0).choose(1, (x < 0).choose(-1, x)), floats_only=False)
_unary("log1p", "`log(1 + x)`, precise near 0.", "x", lambda g, x: g / (x + 1), **_HIGH, **_PURE)
_unary("expm1", "`exp(x) - 1`, precise near 0.", "out", lambda g, out: g * (out + 1), **_HIGH, **_PURE)
_unary("floor", "Rounds down. Its gradient is 0.", "", _zeros, floats_only=False, **_PURE)
_unary("ceil", "Rounds up. Its gradient is 0.", "", _zeros, floats_only=False, **_PURE)
_unary("sin", "The sine.", "x", lambda g, x: g * x.cos())
_unary("cos", "The cosine.", "x", lambda g, x: -g * x.sin())
_unary("atan", "The inverse tangent.", "x", lambda g, x: g / (x * x + 1), **_PURE)
_unary("erf", "The error function.", "x", _erf_slope)
_unary("tanh", "The hyperbolic tangent.", "out", lambda g, out: g * (1 - out * out), **_by_kernel("tanh", "{out}"))
_unary("sigmoid", "`1 / (1 + exp(-x))`.", "out", lambda g, out: g * out * (1 - out), **_by_kernel("sigmoid", "{out}"))
_unary("relu", "`max(x, 0)`.", "out", lambda g, out: g * (out > 0).to(g.dtype), **_by_kernel("threshold", "{out}", "0"))
_unary("silu", "`x * sigmoid(x)`.", "x, out", _silu_slope, **_by_kernel("silu", "{x}"))
_unary(
    "gelu",
    "`x` times the normal distribution function of `x`, or with `approximate` its `tanh` form.",
    "x",
    None,
    attrs={"approximate": Attr("bool", False)},
    has_inplace_form=False,
)


class Pow(Elementwise):
    """`x` to the power of the number `y`. For integers, `y` is rounded towards zero."""

    name = "pd_op.pow"
    attrs = {"y": Attr("f32", 1.0)}
    grad = "x, out_grad -> x_grad"
    precision = "high"

    def result_dtype(self, c: Call) -> str:
        if not is_fractional(c.x) and c.y <= -1:
            raise PirError(f"integers have no power {c.y:g}", hint="cast them to floats first")
        return c.x.dtype

    def grad_formula(self, g: Call, t: SimpleNamespace) -> Formula:
        return t.out_grad * g.y * t.x.pow(y=g.y - 1) if g.y else _zeros(t.x)


class _Widening(Elementwise):
    """Integers give float32."""

    precision = "high"

    def result_dtype(self, c: Call) -> str:
        require(
            is_fractional(c.x) or (c.x.dtype in ("int32", "int64") and not self.inplace),
            f"takes floats, not {c.x.dtype}",
        )
        return c.x.dtype if is_fractional(c.x) else "float32"


_unary("exp", "`e` to the power of `x`. Integers give float32.", "out", lambda g, out: g * out, _Widening)
_unary("log", "The natural logarithm. Integers give float32.", "x", lambda g, x: g / x, _Widening)


class Swiglu(OpDef):
    """`silu(x) * y`. With a null `y`, the two are the halves of the last dimension of `x`."""

    name = "pd_op.swiglu"
    signature = "x, y? -> out"
    grad = "x, y?, out_grad -> x_grad, y_grad"

    def infer(self, c: Call) -> Inferred:
        require(c.x.is_float, f"takes floats, not {c.x.dtype}")
        if c.y is not None:
            require(same_shape(c.x.shape, c.y.shape), f"mismatched shapes {c.x} and {c.y}")
            return Spec(c.x.shape, common_dtype(c.x, c.y))
        last = c.x.shape[-1] if c.x.ndim else 1
        require(last == DYNAMIC or last % 2 == 0, f"the last dimension of {c.x} cannot be halved")
        return c.x.with_shape((*c.x.shape[:-1], DYNAMIC if last == DYNAMIC else last // 2))

    def rule(self, c: Call) -> Rule:
        dims = factors(c.x.ndim)
        if c.y is None:
            return Rule(dict.fromkeys(("x", "out"), whole_at(dims, [-1])))
        return Rule(dict.fromkeys(("x", "y", "out"), dims))

    def kernels(self, c: Call) -> list[Kernel]:
        half = c.x.nbytes if c.y else c.x.nbytes / 2
        return [Kernel(2 * half), Kernel(3 * half)]

    def grad_kernels(self, g: Call) -> list[Kernel]:
        activation, product = self.kernels(g)
        return [activation, product, product, product]


class Clip(Elementwise):
    """`x`, limited to the range from `min` to `max`."""

    name = "pd_op.clip"
    signature = "x, min:float, max:float -> out"
    grad = "x, out_grad, min:float, max:float -> x_grad"

    def grad_formula(self, g: Call, t: SimpleNamespace) -> Formula:
        x = t.x.to(wide(t.x.dtype))
        return x.clip(t.min, t.max).equal(x).choose(t.out_grad, 0)


class Where(Elementwise):
    """`x` where `condition` holds, and `y` elsewhere."""

    name = "pd_op.where"
    signature = "condition, x, y -> out"
    grad = "condition, x:shape, y:shape, out_grad -> x_grad, y_grad"
    linear = ["x+y"]
    # `where_` writes over its second operand, so it is defined below.
    has_inplace_form = False

    def result_dtype(self, c: Call) -> str:
        require(c.condition.dtype == "bool", f"the condition should be bool, not {c.condition.dtype}")
        return common_dtype(c.x, c.y)


define("pd_op.where_", Where, "`where`, written over `x`.", inplace={"out": "x"}, pure_form=DEFINITIONS[Where.name])


class Scale(Elementwise):
    """`x * scale + bias`, or `(x + bias) * scale` without `bias_after_scale`."""

    name = "pd_op.scale"
    signature = "x, scale:float -> out"
    attrs = {"bias": Attr("f32", 0.0), "bias_after_scale": Attr("bool", True)}

    def reads_on_device(self, c: Call, setting: str) -> bool:
        return c.x.is_float

    def linear_in(self, c: Call) -> Sequence[str]:
        scale = c.arguments["scale"]
        exact = is_fractional(c.x) or (scale is not NotConstant and scale % 1 == 0)
        return ["x"] if c.bias == 0 and exact else []

    def backward(self, c: Call, b: Emitter, v: SimpleNamespace, needed: Collection[str]) -> Gradients:
        return {"x": b.scale(v.out_grad, v.scale)}


class Cast(Elementwise):
    """`x` as `dtype`. With `master_grad_cast`, a partial gradient is widened before it is reduced."""

    name = "pd_op.cast"
    attrs = {"dtype": Attr("dtype"), "master_grad_cast": Attr("bool", False)}
    restated = ("dtype",)

    def result_dtype(self, c: Call) -> str:
        require(c.dtype != "Undefined", "needs a dtype to cast to")
        return c.dtype

    def rule(self, c: Call) -> Rule:
        rule = super().rule(c)
        if c.x.dtype == c.dtype:
            return replace(rule, linear=["x"], carries=ANY_REDUCTION, keeps_partial=c.master_grad_cast)
        return replace(rule, linear=["x"], keeps_partial=c.master_grad_cast) if widens(c.x, c.out) else rule

    def backward(self, c: Call, b: Emitter, v: SimpleNamespace, needed: Collection[str]) -> Gradients:
        return {"x": b.cast(v.out_grad, dtype=c.x.dtype)} if is_fractional(c.x) and is_fractional(c.out) else {}


class Copy(Elementwise):
    has_inplace_form = False
    linear = ["x"]
    carries = ANY_REDUCTION

    def flops(self, c: Call) -> int:
        return 0

    def backward(self, c: Call, b: Emitter, v: SimpleNamespace, needed: Collection[str]) -> Gradients:
        return {"x": b.assign(v.out_grad)}


_PASSED = {"strides": "passed", "grad_strides": "passed"}
define("pd_op.assign", Copy, "A copy of `x`.", grad="out_grad -> x_grad", has_inplace_form=True, **_PASSED)
define("pd_op.memcpy", Copy, "A copy of `x` on another device.", attrs={"dst_place_type": Attr("i32", 0)}, **_PASSED)
define("pd_op.share_data_", Copy, "Another name for the buffer of `x`.", views={"out": "x"})


class AssignOut(Copy):
    """Copies `x` into `output`."""

    name = "pd_op.assign_out_"
    signature = "x, output -> out"
    inplace = {"out": "output"}
    linear = ["x+output"]
    kernels = overwriting

    def infer(self, c: Call) -> Inferred:
        require(same_shape(c.x.shape, c.output.shape), f"{c.x} cannot be written over {c.output}")
        return super().infer(c)


class AddN(OpDef):
    """The sum of a list of tensors of one shape."""

    name = "pd_op.add_n"
    signature = "inputs[] -> out"
    precision = "high"

    def infer(self, c: Call) -> Inferred:
        require(c.inputs, "the list is empty")
        first = c.inputs[0]
        for member in c.inputs:
            require(same_shape(first.shape, member.shape), f"mismatched shapes {first} and {member}")
        return Spec(broadcast_shapes(*(member.shape for member in c.inputs)), common_dtype(*c.inputs))

    def rule(self, c: Call) -> Rule:
        dims = factors(c.out.ndim)
        return Rule({"inputs": dims, "out": dims}, linear=["inputs"], carries=additive_for(c.out))

    def flops(self, c: Call) -> int:
        return (len(c.inputs) - 1) * super().flops(c)

    def backward(self, c: Call, b: Emitter, v: SimpleNamespace, needed: Collection[str]) -> Gradients:
        # Copies, because clipping and unscaling later write over each gradient.
        return {"inputs": [b.assign(v.out_grad) for _ in c.inputs]}

    def kernels(self, c: Call) -> list[Kernel]:
        return [Kernel(3 * bytes_of([c.out]))] * (len(c.inputs) - 1)


define("pd_op.add_n_", AddN, "`add_n`. Its operands are left as they are.", pure_form=DEFINITIONS[AddN.name])


class _Update(Elementwise):
    has_inplace_form = False
    inplace = {"out": "x"}


define("pd_op.increment_", _Update, "Adds `value` to `x`, in place.", attrs={"value": Attr("f32", 1.0)})


class Fill(_Update):
    """Sets every element of `x` to `value`, in place."""

    name = "pd_op.fill_"
    signature = "x, value:float -> out"
    kernels = overwriting

    def linear_in(self, c: Call) -> Sequence[str]:
        return ["x"] if c.arguments["value"] == 0 else []

    def flops(self, c: Call) -> int:
        return 0
