"""Random ops. An element's value depends on its global index, so they may be split in any way."""

from __future__ import annotations

from collections.abc import Collection
from types import SimpleNamespace

from ...core.diagnostics import require
from ..dist.tensors import Spec
from ..opdef.definition import Gradients, OpDef
from ..opdef.emit import Emitter
from ..opdef.rule import Rule, factors
from ..opdef.schema import Attr, Call, Inferred, NotConstant
from .constants import declared_type
from .creation import PLACE, Shaped
from .shapes import same_shape

_DRAW_ATTRS = {"seed": Attr("i32", 0), "dtype": Attr("dtype", None), "place": PLACE}
_NORMAL_ATTRS = {"mean": Attr("f32", 0.0), "std": Attr("f32", 1.0), **_DRAW_ATTRS}
_DROPOUT_ATTRS = {"is_test": Attr("bool", False), "mode": Attr("str", "downgrade_in_infer")}
_DROPOUT_MODES = ("upscale_in_train", "downgrade_in_infer")


class _Draw(Shaped):
    def is_random(self, c: Call) -> bool:
        return True


class Uniform(_Draw):
    """Numbers drawn evenly from `min` to `max`. A nonzero `seed` gives the same ones in every step."""

    name = "pd_op.uniform"
    signature = "shape:ints, min:float, max:float -> out"
    attrs = _DRAW_ATTRS


class Gaussian(_Draw):
    """Normally distributed numbers. A nonzero `seed` gives the same ones in every step."""

    name = "pd_op.gaussian"
    signature = "shape:ints -> out"
    attrs = _NORMAL_ATTRS


class TruncatedGaussianRandom(_Draw):
    """Normally distributed numbers, restricted to the range from `a` to `b`."""

    name = "pd_op.truncated_gaussian_random"
    signature = "-> out"
    attrs = {"shape": Attr("i32[]", None), "a": Attr("f32", -2.0), "b": Attr("f32", 2.0), **_NORMAL_ATTRS}

    def infer(self, c: Call) -> Inferred:
        require(c.a < c.b and c.std > 0, f"it needs a < b and std > 0, but has a={c.a}, b={c.b} and std={c.std}")
        return declared_type(c)

    def rule(self, c: Call) -> Rule:
        return Rule({"out": factors(c.out.ndim)})


class Seed(OpDef):
    """A seed for `dropout`: the attribute `seed` or, if that is 0, a new one in each step."""

    name = "pd_op.seed"
    signature = "-> out"
    attrs = {
        "seed": Attr("i32", 0),
        "deterministic": Attr("bool", False),
        "rng_name": Attr("str", ""),
        "force_cpu": Attr("bool", False),
    }

    def infer(self, c: Call) -> Inferred:
        return Spec((1,), "int32")

    def is_random(self, c: Call) -> bool:
        return c.seed == 0

    def is_pure(self, c: Call) -> bool:
        """Its result lies on the host."""
        return False


def _check_dropout(c: Call) -> None:
    require(c.x.is_float, f"x should hold floats, not {c.x.dtype}")
    require(c.mode in _DROPOUT_MODES, f"mode should be {' or '.join(_DROPOUT_MODES)}, not '{c.mode}'")
    require(c.seed_tensor is None or c.seed_tensor.size == 1, f"seed_tensor is {c.seed_tensor}, not one number")
    p = c.arguments["p"]
    require(p is NotConstant or 0 <= p <= 1, f"p is {p}, which is not a probability")


class Dropout(OpDef):
    """Zeroes each element with probability `p`. `mode` says whether training or inference makes up for it."""

    name = "pd_op.dropout"
    signature = "x, seed_tensor?, p:float -> out, mask"
    attrs = {**_DROPOUT_ATTRS, "seed": Attr("i32", 0), "fix_seed": Attr("bool", False)}
    grad = "mask?, out_grad, p:float -> x_grad"
    grad_attrs = _DROPOUT_ATTRS

    def infer(self, c: Call) -> Inferred:
        _check_dropout(c)
        return [c.x, c.x.with_dtype("uint8")]

    def rule(self, c: Call) -> Rule:
        # `out` is linear in `x`, but a partial would pass to the mask too.
        return Rule(dict.fromkeys(("x", "out", "mask"), factors(c.x.ndim)))

    def is_random(self, c: Call) -> bool:
        return not c.is_test and c.arguments["p"] != 0

    def needs_host(self, c: Call) -> bool:
        return True

    def is_pure(self, c: Call) -> bool:
        """The mask is drawn apart, and applying it is pure."""
        return True

    def grad_infer(self, g: Call) -> Inferred:
        if not g.is_test:
            fits = g.mask is not None and same_shape(g.mask.shape, g.out_grad.shape)
            require(fits, f"the mask is {g.mask or 'null'}, but out_grad is {g.out_grad}")
        return g.out_grad


class FusedDropoutAdd(OpDef):
    """`dropout(x) + y`. It keeps no mask: the gradient draws it again from `seed_offset`."""

    name = "pd_op.fused_dropout_add"
    signature = "x, y, seed_tensor? -> out, seed_offset"
    attrs = {"p": Attr("f32"), **Dropout.attrs}
    grad = "seed_offset, out_grad -> x_grad, y_grad"
    grad_attrs = {"p": attrs["p"], **_DROPOUT_ATTRS, "fix_seed": attrs["fix_seed"]}
    grad_redraws = may_be_redefined = True

    def infer(self, c: Call) -> Inferred:
        _check_dropout(c)
        require(c.x.dtype == c.y.dtype and same_shape(c.x.shape, c.y.shape), f"x is {c.x}, but y is {c.y}")
        return [c.x, Spec((2,), "int64")]

    def rule(self, c: Call) -> Rule:
        return Rule(dict.fromkeys(("x", "y", "out"), factors(c.x.ndim)))

    def is_random(self, c: Call) -> bool:
        return not c.is_test and c.p != 0

    def needs_host(self, c: Call) -> bool:
        return True

    def grad_needs_host(self, g: Call) -> bool:
        return True

    def grad_infer(self, g: Call) -> Inferred:
        return [g.out_grad, g.out_grad]

    def grad_rule(self, g: Call, derived: Rule) -> Rule:
        return Rule(dict.fromkeys(("out_grad", "x_grad", "y_grad"), factors(g.out_grad.ndim)), linear=["out_grad"])

    def backward(self, c: Call, b: Emitter, v: SimpleNamespace, needed: Collection[str]) -> Gradients:
        # Paddle's kernel writes both gradients.
        return super().backward(c, b, v, ("x", "y"))
