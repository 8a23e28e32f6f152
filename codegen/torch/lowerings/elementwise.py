"""Elementwise ops and constants."""

from __future__ import annotations

from typing import Any

from ....analysis.execution.views import is_widened_by_reader, short_name
from ....dialects.dist.tensors import LOW
from ....dialects.opdef.buffers import is_overwritten
from ....dialects.opdef.operation import producer
from ....dialects.opdef.schema import NotConstant
from ....dialects.pd_op.elementwise import is_fractional
from ....dialects.pir.module import specs_in
from ..arguments import Arguments, as_element, number_in
from ..syntax import Code, call, code, text
from .table import Lowered, lowers, method

# One for each operand, before the sum that undoes broadcasting.
_BROADCAST_GRADIENTS = {
    "add_grad": ("{out_grad}", "{out_grad}"),
    "subtract_grad": ("{out_grad}", "-{out_grad}"),
    "multiply_grad": ("{out_grad} * {y}", "{out_grad} * {x}"),
    "divide_grad": ("{out_grad} / {y}", "-{out_grad} * {out} / {y}"),
    "where_grad": ("torch.where({condition}, {out_grad}, 0)", "torch.where({condition}, 0, {out_grad})"),
}
# Each op's sign, and its method that works in place.
_OPERATORS = {"add": ("+", "add_"), "subtract": ("-", "sub_"), "multiply": ("*", "mul_"), "divide": ("/", "div_")}
_METHODS = (
    *("square", "sqrt", "rsqrt", "reciprocal", "abs", "exp", "expm1", "log", "log1p", "sin", "cos", "erf", "tanh"),
    *("sigmoid", "floor", "ceil", "atan"),
)


@lowers("cast")
def _cast(a: Arguments) -> Code:
    if is_widened_by_reader(a.op):
        return a["x"]
    return a.code("{x}.to({dtype}, copy=True)")


@lowers(*_METHODS)
def _unary(a: Arguments) -> Code:
    if a.may_overwrite("x"):
        return method(a["x"], f"{short_name(a.op)}_")
    return method(a["x"], short_name(a.op))


@lowers(*_OPERATORS)
def _arithmetic(a: Arguments) -> Code:
    sign, in_place = _OPERATORS[short_name(a.op)]
    if sign == "/" and not is_fractional(a.out):
        return a.code("torch.div({x}, {y}, rounding_mode='trunc')")
    y = a.op.operand_values[1]
    is_number = a.out.is_float and a.c.x is a.out and not is_overwritten(y) and isinstance(number_in(y), int | float)
    if is_number:
        other = as_element(number_in(y), a.out)
    else:
        other = a["y"]
    if a.may_overwrite("x"):
        return method(a["x"], in_place, other)
    if sign in "+*" and a.may_overwrite("y"):
        return method(a["y"], in_place, a["x"])
    return a.code("{x} {sign} {other}", sign=text(sign), other=other)


@lowers(*_BROADCAST_GRADIENTS)
def _broadcast_gradient(a: Arguments) -> Lowered:
    gradients: Lowered = []
    for template, spec in zip(_BROADCAST_GRADIENTS[short_name(a.op)], specs_in(a.op.results)):
        if spec is None:
            gradients.append(None)
        elif spec.shape == a.c.out_grad.shape:
            gradients.append(a.code(template))
        else:
            gradients.append(code("({x}).sum_to_size({shape})", x=a.code(template), shape=spec.shape))
    return gradients


def _factor(a: Arguments) -> Any:
    if a.op.definition.reads_on_device(a.c, "scale") and a.c.arguments["scale"] is NotConstant:
        return code("{scale}.reshape(())", scale=a.context.code_for(a.op.operand_values[1]))
    if a.c.arguments["scale"] is NotConstant and not is_fractional(a.out):
        return call("int", a["scale"])
    if a.out.dtype in LOW:
        # It is not rounded to 16 bits.
        return a["scale"]
    return a.element("scale")


@lowers("scale")
def _scale(a: Arguments) -> Code:
    factor = _factor(a)
    if a.c.bias and a.c.bias_after_scale:
        return a.code("(wide({x}) * {factor} + {bias}).to({dtype})", factor=factor, bias=a.element("bias"))
    if a.c.bias:
        return a.code("((wide({x}) + {bias}) * {factor}).to({dtype})", factor=factor, bias=a.element("bias"))
    if a.may_overwrite("x"):
        return method(a["x"], "mul_", factor)
    return a.code("{x} * {factor}", factor=factor)


@lowers("add_n")
def _add_n(a: Arguments) -> Code:
    total, *rest = a["inputs"]
    if not rest:
        return method(total, "clone")
    if len(rest) > 3:
        return a.code("added({inputs})")
    packing = producer(a.op.operand_values[0])
    if not (packing.definition.packs and a.context.may_overwrite(a.op, packing.operand_values[0])):
        total = code("({first} + {second})", first=total, second=rest.pop(0))
    for addend in rest:
        total = method(total, "add_", addend)
    return total


@lowers("clip")
def _clip(a: Arguments) -> Code:
    return a.code("{x}.clamp({min}, {max}).to({dtype})", min=a.element("min"), max=a.element("max"))


@lowers("pow")
def _pow(a: Arguments) -> Code:
    return a.code("{x} ** {y}", y=a.element("y"))


@lowers("elementwise_pow")
def _elementwise_pow(a: Arguments) -> Code:
    if is_fractional(a.out):
        return a.code("{x} ** {y}")
    return a.code("integer_power({x}, {y})")


@lowers("full", "full_like")
def _full(a: Arguments) -> Code:
    return call("filled", a["shape"], a.element("value"), a["dtype"], a["device"])


@lowers("shape", "shape64")
def _shape(a: Arguments) -> Code:
    return a.constant(a.c.input.shape)


@lowers("full_int_array")
def _int_array(a: Arguments) -> Code:
    return a.constant(a.op.attr("value"))


@lowers("assign_value", "assign_value_")
def _table(a: Arguments) -> Code:
    return a.constant(a.c.values)


@lowers("seed")
def _seed(a: Arguments) -> Code:
    return call("rank.on_host", a.c.seed or a.key())


@lowers("gelu", "gelu_grad")
def _gelu(a: Arguments) -> Code:
    options = {}
    if a.c.approximate:
        options["approximate"] = "tanh"
    if a.op.definition.forward:
        return call("torch.ops.aten.gelu_backward", a["out_grad"], a["x"], **options)
    return call("F.gelu", a["x"], **options)


@lowers("arange")
def _arange(a: Arguments) -> Code:
    counting = call("torch.arange", a.out.size, device=a["device"])
    if (a.c.start, a.c.step) != (0, 1):
        counting = a.code("({counting}.double() * {step} + {start})", counting=counting)
    return method(counting, "to", a["dtype"])


@lowers("dropout")
def _dropout(a: Arguments) -> Code:
    """The mask is drawn before the region, so that the rest can be compiled."""
    probability = 0
    if not a.c.is_test:
        probability = a["p"]
    mask = call("drawn_mask", a["shape"], probability, a["random"])
    return a.call("dropout", mask=a.context.outers.of(mask, "mask", a.out))


@lowers("fused_dropout_add_grad")
def _fused_dropout_add_grad(a: Arguments) -> Code:
    return a.call("fused_dropout_add_grad", seed=a.code("int({seed_offset}[0])"))
