"""Parameter updates, and the two ops of loss scaling."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count, islice
from typing import Any, ClassVar

from ...core.diagnostics import require
from ..dist.tensors import Spec
from ..opdef.definition import OpDef
from ..opdef.rule import WHOLE, Rule, factors
from ..opdef.schema import Attr, Call, Inferred
from .shapes import same_shape

# The operands that have an element for each of the parameter's. The others are scalars.
_PER_ELEMENT = ("param", "grad", "velocity", "moment1", "moment2", "moment2_max", "master_param")
_MULTI_PRECISION = {"multi_precision": Attr("bool", False)}


def _updating(*names: str) -> dict[str, str]:
    return {f"{name}_out": name for name in names}


def _require_scalars(c: Call, *names: str) -> None:
    for name in names:
        spec = c.arguments[name]
        require(spec is None or spec.size == 1, f"{name} should have one element, but it is {spec}")


class _Optimizer(OpDef):
    is_optimizer = True
    flops_per_element: ClassVar[int] = 2

    def infer(self, c: Call) -> Inferred:
        for port in self.operands:
            spec = c.arguments[port.name]
            if port.name in _PER_ELEMENT and spec is not None:
                require(spec.is_float, f"{port.name} should hold floats, not {spec.dtype}")
                require(same_shape(spec.shape, c.param.shape), f"{port.name} is {spec}, but param is {c.param}")
            elif not port.is_setting:
                _require_scalars(c, port.name)
        require(not c.arguments.get("amsgrad") or c.moment2_max, "amsgrad needs moment2_max")
        return [c.arguments[self.inplace[port.name]] for port in self.results]

    def rule(self, c: Call) -> Rule:
        names = [port.name for port in (*self.operands, *self.results)]
        shared = [name for name in names if name.removesuffix("_out") in _PER_ELEMENT and getattr(c, name)]
        return Rule(dict.fromkeys(shared, factors(c.param.ndim)))

    def flops(self, c: Call) -> int:
        return self.flops_per_element * c.param.size


class Sgd(_Optimizer):
    """A step of gradient descent. With `multi_precision`, it updates `master_param` and rounds that to `param`."""

    name = "pd_op.sgd_"
    signature = "param, learning_rate, grad, master_param? -> param_out, master_param_out"
    attrs = _MULTI_PRECISION
    inplace = _updating("param", "master_param")


class Momentum(_Optimizer):
    """A step of gradient descent with momentum `mu`, optionally Nesterov's and with L2 decay."""

    name = "pd_op.momentum_"
    signature = "param, grad, velocity, learning_rate, master_param? -> param_out, velocity_out, master_param_out"
    attrs = {
        "mu": Attr("f32", 0.9),
        "use_nesterov": Attr("bool", False),
        "regularization_method": Attr("str", ""),
        "regularization_coeff": Attr("f32", 0.0),
        **_MULTI_PRECISION,
        "rescale_grad": Attr("f32", 1.0),
    }
    inplace = _updating("param", "velocity", "master_param")
    flops_per_element = 4

    def infer(self, c: Call) -> Inferred:
        require(c.regularization_method in ("", "l2_decay"), "regularization_method should be l2_decay or empty")
        return super().infer(c)


class Adam(_Optimizer):
    """A step of Adam. It changes nothing if `skip_update` holds."""

    name = "pd_op.adam_"
    inplace = _updating("param", "moment1", "moment2", "moment2_max", "beta1_pow", "beta2_pow", "master_param")
    signature = (
        "param, grad, learning_rate, moment1, moment2, moment2_max?, beta1_pow, beta2_pow, master_param?, "
        f"skip_update?, beta1:float, beta2:float, epsilon:float -> {', '.join(inplace)}"
    )
    attrs = {
        "lazy_mode": Attr("bool", False),
        "min_row_size_to_use_multithread": Attr("i64", 1000),
        **_MULTI_PRECISION,
        "use_global_beta_pow": Attr("bool", False),
        "amsgrad": Attr("bool", False),
    }
    flops_per_element = 12


class AdamW(Adam):
    """A step of Adam that, with `with_decay`, first shrinks the parameter by `coeff` times the learning rate."""

    name = "pd_op.adamw_"
    attrs = {
        "lr_ratio": Attr("f32", 1.0),
        "coeff": Attr("f32", 0.01),
        "with_decay": Attr("bool", False),
        **Adam.attrs,
    }


def _unrelated_dims(members: Sequence[Spec]) -> dict[str, Any]:
    """Factors for `x` and `out` that no two members share. There may be more than the alphabet has."""
    letters = map(chr, count(0x100))
    dims = ["".join(islice(letters, member.ndim)) for member in members]
    return {"x": dims, "out": dims}


class CheckFiniteAndUnscale(OpDef):
    """Divides each tensor by `scale`, in place, and tells whether any element is infinite or NaN."""

    name = "pd_op.check_finite_and_unscale_"
    signature = "x[], scale -> out[], found_infinite"
    inplace = {"out": "x"}
    spans_meshes = True

    def infer(self, c: Call) -> Inferred:
        _require_scalars(c, "scale")
        require(all(member.is_float for member in c.x), "the list should hold floats")
        return [c.x, Spec((1,), "bool")]

    def rule(self, c: Call) -> Rule:
        return Rule({**_unrelated_dims(c.x), "found_infinite": WHOLE}, reduce="max")

    def flops(self, c: Call) -> int:
        return sum(member.size for member in c.x)


class UpdateLossScaling(OpDef):
    """Zeroes each tensor if `found_infinite` holds and, unless `stop_update`, adapts the loss scale."""

    name = "pd_op.update_loss_scaling_"
    signature = (
        "x[], found_infinite, prev_loss_scaling, in_good_steps, in_bad_steps, stop_update:int"
        " -> out[], loss_scaling, out_good_steps, out_bad_steps"
    )
    attrs = {
        "incr_every_n_steps": Attr("i32", 1000),
        "decr_every_n_nan_or_inf": Attr("i32", 2),
        "incr_ratio": Attr("f32", 2.0),
        "decr_ratio": Attr("f32", 0.5),
    }
    inplace = {
        "out": "x",
        "loss_scaling": "prev_loss_scaling",
        "out_good_steps": "in_good_steps",
        "out_bad_steps": "in_bad_steps",
    }
    spans_meshes = True

    def infer(self, c: Call) -> Inferred:
        _require_scalars(c, "found_infinite", "prev_loss_scaling", "in_good_steps", "in_bad_steps")
        require(c.found_infinite.dtype == "bool", f"found_infinite should be bool, not {c.found_infinite.dtype}")
        return [c.arguments[name] for name in self.inplace.values()]

    def rule(self, c: Call) -> Rule:
        return Rule(_unrelated_dims(c.x))
