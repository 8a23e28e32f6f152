"""How each op is written in PyTorch.

A lowering is a template, or a function of the op's `Arguments`. It gives one expression for all results, or a list with
one for each. An op that has none here is a call of the function of its name in the runtime's `operations`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar

from xdsl.ir import SSAValue

from ...analysis.execution.buckets import is_linear_layer
from ...analysis.execution.views import is_scaled_by_reader, is_widened_by_reader, short_name
from ...core.diagnostics import require
from ...dialects.dist.tensors import LOW, wide
from ...dialects.opdef.buffers import buffer_uses, is_overwritten
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.operation import Op, producer, spec_of
from ...dialects.opdef.schema import NotConstant
from ...dialects.pd_op import AdamInplaceOp, AdamwInplaceOp, FlashAttnGradOp, FlashAttnOp
from ...dialects.pd_op.attention import blocks_of, first_position, reach
from ...dialects.pd_op.convolution import paddings_of
from ...dialects.pd_op.elementwise import is_fractional
from ...dialects.pd_op.reduction import reduced_axes
from ...dialects.pir.head_loss import chunk_rows, vocab_size_of
from ...dialects.pir.module import is_variable, specs_in
from .arguments import Arguments, as_element, number_in
from .syntax import Code, call, code, dtype_literal, listed, text


class InPlace(list[Code]):
    """Statements that put a result straight into its persistent buffer."""


Lowered = Code | list[Code | InPlace | None]
Function = TypeVar("Function", bound=Callable[[Arguments], Lowered])

LOWERINGS: dict[str, str | Callable[[Arguments], Lowered]] = {
    **{name: f"{{x}}.{name}()" for name in ("isfinite", "isnan", "isinf", "logical_not")},
    **{name: f"{{x}}.{name}({{y}})" for name in ("maximum", "minimum", "logical_and", "logical_or", "logical_xor")},
    **dict.fromkeys(("assign", "memcpy"), "{x}"),
    **dict.fromkeys(("reshape", "flatten", "squeeze", "unsqueeze"), "{x}.reshape({shape})"),
    **{f"{name}_grad": "{out_grad}.reshape({shape})" for name in ("reshape", "flatten", "squeeze", "unsqueeze")},
    **dict.fromkeys(("split_grad", "split_with_num_grad"), "torch.cat({out_grad}, {axis})"),
    **{name: f"{{x}}.{name}({{diagonal}})" for name in ("tril", "triu")},
    **{f"{name}_grad": f"{{out_grad}}.{name}({{diagonal}})" for name in ("tril", "triu")},
    **{f"bitwise_{name}": f"{{x}}.bitwise_{name}({{y}})" for name in ("and", "or", "xor", "left_shift")},
    "bitwise_not": "~{x}",
    "equal": "{x} == {y}",
    "not_equal": "{x} != {y}",
    "less_than": "{x} < {y}",
    "less_equal": "{x} <= {y}",
    "greater_than": "{x} > {y}",
    "greater_equal": "{x} >= {y}",
    "where": "torch.where({condition}, {x}, {y})",
    "relu": "torch.where({x} > 0, {x}, 0)",
    "silu": "F.silu({x})",
    "softmax": "{x}.softmax({axis})",
    "log_softmax": "{x}.log_softmax({axis})",
    "argsort": "{x}.sort(dim={axis}, descending={descending}, stable=True)",
    "one_hot": "torch.zeros({shape}, device={device}).scatter_(-1, {x}[..., None].long(), 1.0)",
    "transpose": "{x}.permute({perm})",
    "expand": "{x}.expand({shape})",
    "tile": "torch.tile({x}, {repeat_times}).reshape({shape})",
    "concat": "torch.cat({x}, {axis})",
    "stack": "torch.stack({x}, {axis})",
    "full_with_tensor": "{value}.reshape(()).to({dtype}).expand({shape})",
    "assign_grad": "{out_grad}",
    "softmax_grad": "torch.ops.aten._softmax_backward_data({out_grad}, {out}, {axis}, {dtype})",
    "log_softmax_grad": "torch.ops.aten._log_softmax_backward_data({out_grad}, {out}, {axis}, {dtype})",
    "argsort_grad": "take_along_axis_grad({indices}, {out_grad}, {axis}, {shape})",
    "squared_l2_norm_grad": "{x} * (2 * {out_grad}.reshape(()))",
    "expand_grad": "{out_grad}.sum_to_size({shape})",
    "stack_grad": "{out_grad}.unbind({axis})",
    "fused_rotary_position_embedding": "rotated([{q}, {k}, {v}], ({sin}, {cos}), {position_ids}, "
    "{use_neox_rotary_style}, {time_major}, {rotary_emb_base}, back=False)",
    "fused_rotary_position_embedding_grad": "rotated([{out_q_grad}, {out_k_grad}, {out_v_grad}], ({sin}, {cos}), "
    "{position_ids}, {use_neox_rotary_style}, {time_major}, {rotary_emb_base}, back=True)",
}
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


def lowers(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        LOWERINGS.update(dict.fromkeys(names, function))
        return function

    return register


def _method(x: object, name: str, *arguments: object, **named: object) -> Code:
    return code("{x}.{call}", x=x, call=call(name, *arguments, **named))


@lowers("cast")
def _cast(a: Arguments) -> Code:
    if is_widened_by_reader(a.op):
        return a["x"]
    return a.code("{x}.to({dtype}, copy=True)")


@lowers(*_METHODS)
def _unary(a: Arguments) -> Code:
    if a.may_overwrite("x"):
        return _method(a["x"], f"{short_name(a.op)}_")
    return _method(a["x"], short_name(a.op))


@lowers(*_OPERATORS)
def _arithmetic(a: Arguments) -> Code:
    sign, method = _OPERATORS[short_name(a.op)]
    if sign == "/" and not is_fractional(a.out):
        return a.code("torch.div({x}, {y}, rounding_mode='trunc')")
    y = a.op.operand_values[1]
    is_number = a.out.is_float and a.c.x is a.out and not is_overwritten(y) and isinstance(number_in(y), int | float)
    if is_number:
        other = as_element(number_in(y), a.out)
    else:
        other = a["y"]
    if a.may_overwrite("x"):
        return _method(a["x"], method, other)
    if sign in "+*" and a.may_overwrite("y"):
        return _method(a["y"], method, a["x"])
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
        return _method(a["x"], "mul_", factor)
    return a.code("{x} * {factor}", factor=factor)


@lowers("add_n")
def _add_n(a: Arguments) -> Code:
    total, *rest = a["inputs"]
    if not rest:
        return _method(total, "clone")
    if len(rest) > 3:
        return a.code("added({inputs})")
    packing = producer(a.op.operand_values[0])
    if not (packing.definition.packs and a.context.may_overwrite(a.op, packing.operand_values[0])):
        total = code("({first} + {second})", first=total, second=rest.pop(0))
    for addend in rest:
        total = _method(total, "add_", addend)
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


@lowers("transpose_grad")
def _transpose_grad(a: Arguments) -> Code:
    return _method(a["out_grad"], "movedim", tuple(range(a.out.ndim)), a["perm"])


@lowers("split", "split_with_num")
def _split(a: Arguments) -> Code:
    return _method(a["x"], "split", [part.shape[a.c.axis] for part in a.c.out], a["axis"])


@lowers("concat_grad")
def _concat_grad(a: Arguments) -> Code:
    return _method(a["out_grad"], "split", [part.shape[a.c.axis] for part in a.c.x], a["axis"])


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
    return _method(counting, "to", a["dtype"])


@lowers("set_value")
def _set_value(a: Arguments) -> Code:
    bounds = [a[name] for name in ("starts", "ends", "steps", "axes", "decrease_axes", "none_axes")]
    return call("set_value_with_tensor", a["x"], a.constant(a.c.values, a.c.shape), *bounds)


@lowers("matmul")
def _matmul(a: Arguments) -> Code:
    x = a["x"]
    if a.c.transpose_x and a.c.x.ndim > 1:
        x = a.code("{x}.mT")
    y = a["y"]
    if a.c.transpose_y and a.c.y.ndim > 1:
        y = a.code("{y}.mT")
    if is_linear_layer(a.op):
        return call("linear", x, y)
    if a.c.x.dtype in LOW:
        return call("matmul", x, y)
    return code("{x} @ {y}", x=x, y=y)


@lowers("matmul_grad")
def _matmul_grad(a: Arguments) -> Lowered:
    if not is_linear_layer(a.op):
        return a.call("matmul_grad")
    # One matmul gives the weight's gradient, in the weight's own order.
    if a.c.transpose_y:
        x_grad = a.code("linear({out_grad}, {y})")
        left = a.code("rows_of({out_grad}).T")
        right = a.code("rows_of({x})")
    else:
        x_grad = a.code("linear({out_grad}, {y}.T)")
        left = a.code("rows_of({x}).T")
        right = a.code("rows_of({out_grad})")
    persistent = a.context.persistent
    sink = persistent.buckets.sinks.get(a.op)
    if sink is None:
        return [x_grad, call("linear", left, right)]
    columns = a.c.y.shape[1]
    if persistent.buckets.are_neighbours(sink.targets):
        total = persistent.span(sink.targets, (sum(spec_of(target).shape[0] for target in sink.targets), columns))
        return [x_grad, InPlace([call("matmul_into", total, left, right, adds=sink.adds)])]
    calls = InPlace()
    start = 0
    for target in sink.targets:
        end = start + spec_of(target).shape[0]
        rows = code("{left}[{start}:{end}]", left=left, start=start, end=end)
        calls.append(
            call("matmul_into", persistent.span([target], (end - start, columns)), rows, right, adds=sink.adds)
        )
        start = end
    return [x_grad, calls]


def _unscaled(a: Arguments, name: str) -> tuple[SSAValue, Any]:
    """A gradient before the factors that its reader applies, and their product or None."""
    value = a.op.operand(name)
    assert value is not None
    product = None
    while (op := producer(value)) and is_scaled_by_reader(op):
        value, scale = op.operand_values
        if not is_overwritten(scale) and isinstance(number_in(scale), int | float):
            factor = code("{number}", number=number_in(scale))
        else:
            factor = code("{scale}.reshape(())", scale=a.context.code_for(scale))
        if product is not None:
            factor = code("{product} * {factor}", product=product, factor=factor)
        product = factor
    return value, product


@lowers("squared_l2_norm")
def _squared_norm(a: Arguments) -> Code:
    x, factor = _unscaled(a, "x")
    norm = a.code("squared_norm({x}).to({dtype})", x=a.context.code_for(x))
    if factor is None:
        return norm
    return code("{norm} * ({factor}) ** 2", norm=norm, factor=factor)


@lowers("adam_", "adamw_")
def _adam(a: Arguments) -> Code:
    grad, factor = _unscaled(a, "grad")
    given: dict[str, object] = {"grad": a.context.code_for(grad), "factor": factor}
    given["spends_grad"] = factor is not None and a.context.is_spent(a.op, grad)
    if has_steady_betas(a.op):
        given["counts_steps"] = a.context.outers.of(text("rank.counts_steps"), "counts_steps")
    return a.call("adamw_", **given)


def has_steady_betas(op: Op) -> bool:
    """Whether it is an Adam that alone writes its powers of the betas, so that they count its steps."""
    if not isinstance(op, AdamInplaceOp | AdamwInplaceOp):
        return False
    c = call_of(op)
    if c.use_global_beta_pow or NotConstant in (c.arguments["beta1"], c.arguments["beta2"]):
        return False
    powers = (op.beta1_pow, op.beta2_pow)
    return all(is_variable(producer(power)) and buffer_uses(power).writers == [op] for power in powers)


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


@lowers("linear_cross_entropy", "linear_cross_entropy_grad", "softmax_parts")
def _head_loss(a: Arguments) -> Code:
    settings = [a[name] for name in ("logit_scale", "soft_cap", "ignore_index", "label_smoothing")]
    first_token = a.resolved(a.c.arguments.get("start_index", 0))
    head = call("Head", *settings, first_token, vocab_size_of(a.c))
    return a.call(short_name(a.op), head=head, chunk=chunk_rows(a.c))


@lowers("sum", "mean", "max", "min", "prod", "any", "all")
def _reduction(a: Arguments) -> Code:
    kind = short_name(a.op)
    axes = reduced_axes(a.c.x.ndim, a.c.axis, a.c.arguments.get("reduce_all", False))
    if kind in ("max", "min"):
        return call("extreme", a["x"], axes, kind == "max", a["shape"])
    if kind == "prod":
        return a.code("product({x}, {axes}).reshape({shape})", axes=axes)
    if kind in ("any", "all") and not axes:
        return a.code("{x}.bool().clone()")
    if kind in ("any", "all"):
        return _method(a.code("{x}.bool()"), kind, axes, a.c.keepdim)
    if kind == "mean" and not is_fractional(a.out):
        return a.code("{x}.double().mean({axes}, {keepdim}).to({dtype})", axes=axes)
    if a.c.x.dtype == a.out.dtype and a.out.is_float:
        return _method(a["x"], kind, axes, a.c.keepdim)
    return _method(a["x"], kind, axes, a.c.keepdim, dtype=a["dtype"])


@lowers("sum_grad", "mean_grad", "max_grad", "min_grad", "prod_grad")
def _reduction_grad(a: Arguments) -> Code:
    kind = short_name(a.op)
    axes = reduced_axes(a.out.ndim, a.c.axis, a.c.reduce_all)
    kept = list(a.out.shape)
    for dim in axes:
        kept[dim] = 1
    grad = _method(a["out_grad"], "reshape", tuple(kept))
    if a.c.out_grad.dtype != a.out.dtype:
        grad = _method(grad, "to", a["dtype"])
    if kind in ("max_grad", "min_grad"):
        return call("extreme_grad", a["x"], _method(a["out"], "reshape", tuple(kept)), grad)
    if kind == "prod_grad":
        return call("product_grad", a["x"], grad, axes)
    if kind == "mean_grad":
        grad = code("({grad} / {count})", grad=grad, count=math.prod(a.out.shape[dim] for dim in axes))
    return _method(grad, "expand", a["shape"])


@lowers("argmax", "argmin")
def _position(a: Arguments) -> Code:
    axis = None
    if not a.c.flatten:
        axis = a["axis"]
    return call("position_of", a["x"], axis, short_name(a.op) == "argmax", a["shape"], a["dtype"])


def _slice_bounds(a: Arguments) -> list[tuple[Any, Any]]:
    """The start and the end of each dimension, or None for one that is open."""

    def item(name: str, index: int) -> Any:
        if isinstance(a[name], Code):
            return code("{items}[{index}]", items=a[name], index=index)
        return a[name][index]

    bounds: list[tuple[Any, Any]] = [(None, None)] * a.c.input.ndim
    for index, axis in enumerate(a.c.axes):
        end = item("ends", index)
        # Paddle writes the index -1 as the range from -1 to 0.
        if axis in a.c.decrease_axis and isinstance(end, Code):
            end = code("{end} or None", end=end)
        elif axis in a.c.decrease_axis:
            end = end or None
        bounds[axis] = (item("starts", index), end)
    return bounds


@lowers("slice")
def _slice(a: Arguments) -> Code:
    def written(bound: Any) -> Any:
        if bound is None:
            return Code()
        return bound

    ranges = [code("{start}:{end}", start=written(start), end=written(end)) for start, end in _slice_bounds(a)]
    part = a.code("{input}[{ranges}]", ranges=listed(ranges) or text("..."))
    if a.c.decrease_axis:
        return _method(part, "reshape", a["shape"])
    return part


@lowers("slice_grad")
def _slice_grad(a: Arguments) -> Code:
    return call("embedded_in", a["out_grad"], a["shape"], tuple(call("slice", *pair) for pair in _slice_bounds(a)))


@lowers("conv2d", "conv2d_grad")
def _convolution(a: Arguments) -> Code:
    c = a.c
    has_channels_last = c.data_format == "NHWC"
    sizes = c.input.shape[2:]
    if has_channels_last:
        sizes = c.input.shape[1:3]
    dilations = c.dilations
    if c.padding_algorithm == "SAME":
        dilations = (1, 1)
    pads = paddings_of(sizes, c.filter.shape[2:], c.strides, c.paddings, c.padding_algorithm)
    settings = (pads, c.strides, dilations, c.groups, has_channels_last)
    if a.op.definition.forward:
        return call("convolve_grad", a["input"], a["filter"], a["out_grad"], *settings, a["wanted"])
    return call("convolve", a["input"], a["filter"], *settings, a["shape"])


def _scores(a: Arguments) -> Code:
    c = a.c
    require(blocks_of(c) == 1, "a rank can have only one of its blocks")
    first = a.resolved(first_position(c.query_offset, c.q.shape[1], c.k.shape[1]))
    window: list[float | None] = list(reach(c.causal, c.window_size_left, c.window_size_right))
    for side, distance in enumerate(window):
        if distance == math.inf:
            window[side] = None
    scale = c.softmax_scale
    if scale is None:
        scale = (c.q.shape[3] or 1) ** -0.5
    return call("Scores", first, *window, scale, c.soft_cap, c.mask_value)


@lowers("flash_attn", "flash_attn_grad")
def _attention(a: Arguments) -> Code:
    c = a.c
    op = a.op
    given: dict[str, object] = {"scores": _scores(a), "dropout": 0.0}
    if isinstance(op, FlashAttnGradOp):
        given["seed_offset"] = None
        if c.dropout:
            forward = producer(op.seed_offset)
            require(isinstance(forward, FlashAttnOp), "attention with dropout must be split as its gradient is")
            if forward.definition.is_random(call_of(forward)):
                given |= {"dropout": c.dropout, "seed_offset": a["seed_offset"]}
    else:
        require(not c.return_softmax, "it does not return the softmax here")
        if op.definition.is_random(c):
            given |= {"dropout": c.dropout, "random": a["random"]}
        lse = c.softmax_lse
        if lse and (lse.shape[2], lse.dtype) != (c.q.shape[1], wide(c.q.dtype)):
            given["stored_as"] = (lse.shape[2], dtype_literal(lse.dtype))
    if not op.definition.is_pure(c):
        given["compiled"] = a["compiled"]
    return a.call(short_name(op), **given)
