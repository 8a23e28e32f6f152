"""How each op is written in PyTorch.

A spelling is a template or a function of the op's `Arguments`. It gives one expression for all results, or a tuple with
one for each. An op that has none here is a call of the function of its name in `embedded/operations/`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeVar, cast

from xdsl.ir import SSAValue

from ...analysis.execution.buckets import is_linear_layer
from ...analysis.execution.views import is_scaled_by_reader, is_widened_by_reader, short_name
from ...core.diagnostics import require
from ...dialects.dist.tensors import LOW, wide
from ...dialects.opdef.buffers import buffer_uses, is_overwritten
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.operation import Op, is_list, producer, spec_of
from ...dialects.opdef.schema import NotConstant
from ...dialects.pd_op import AdamInplaceOp, AdamwInplaceOp, FlashAttnGradOp, FlashAttnOp, SeedOp
from ...dialects.pd_op.attention import blocks_of, first_position, has_segments, reach
from ...dialects.pd_op.convolution import paddings_of
from ...dialects.pd_op.elementwise import is_fractional
from ...dialects.pd_op.reduction import reduced_axes
from ...dialects.pir.head_loss import chunk_rows, vocab_size_of
from ...dialects.pir.module import is_variable, specs_in
from .arguments import Arguments, as_element, number_in
from .literals import Code, dtype_literal, literal

Spelt = str | tuple[str | None, ...]
Function = TypeVar("Function", bound=Callable[[Arguments], Spelt])

SPELLINGS: dict[str, Spelt | Callable[[Arguments], Spelt]] = {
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
_OPERATORS = {"add": ("+", "add"), "subtract": ("-", "sub"), "multiply": ("*", "mul"), "divide": ("/", "div")}
_METHODS = (
    *("square", "sqrt", "rsqrt", "reciprocal", "abs", "exp", "expm1", "log", "log1p", "sin", "cos", "erf", "tanh"),
    *("sigmoid", "floor", "ceil", "atan"),
)


def spells(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        SPELLINGS.update(dict.fromkeys(names, function))
        return function

    return register


@spells("cast")
def _cast(a: Arguments) -> Spelt:
    return a["x"] if is_widened_by_reader(a.op) else f"{a['x']}.to({a['dtype']}, copy=True)"


@spells(*_METHODS)
def _method(a: Arguments) -> str:
    return f"{a['x']}.{short_name(a.op)}{'_' if a.may_overwrite('x') else ''}()"


@spells(*_OPERATORS)
def _arithmetic(a: Arguments) -> str:
    (sign, method), y = _OPERATORS[short_name(a.op)], a.op.operand_values[1]
    if method == "div" and not is_fractional(a.out):
        return f"torch.div({a['x']}, {a['y']}, rounding_mode='trunc')"
    number = number_in(y) if a.out.is_float and a.c.x is a.out and not is_overwritten(y) else None
    other = literal(as_element(number, a.out)) if isinstance(number, int | float) else a["y"]
    if a.may_overwrite("x"):
        return f"{a['x']}.{method}_({other})"
    if method in ("add", "mul") and a.may_overwrite("y"):
        return f"{a['y']}.{method}_({a['x']})"
    return f"{a['x']} {sign} {other}"


@spells(*_BROADCAST_GRADIENTS)
def _broadcast_gradient(a: Arguments) -> Spelt:
    texts: list[str | None] = []
    for template, spec in zip(_BROADCAST_GRADIENTS[short_name(a.op)], specs_in(a.op.results)):
        text = spec and template.format_map(a)
        is_summed = spec and text and spec.shape != a.c.out_grad.shape
        texts.append(f"({text}).sum_to_size({literal(spec.shape)})" if spec and is_summed else text)
    return tuple(texts)


@spells("scale")
def _scale(a: Arguments) -> str:
    is_tensor = a.c.arguments["scale"] is NotConstant and a.out.is_float and not is_list(a.op.operand_values[1])
    if is_tensor:
        factor = f"{a.context.name(a.op.operand_values[1])}.reshape(())"
    else:
        # It is not rounded to 16 bits.
        factor = a["scale"] if a.out.dtype in LOW else a.element("scale")
    factor = f"int({factor})" if a.c.arguments["scale"] is NotConstant and not is_fractional(a.out) else factor
    if a.c.bias:
        x = f"wide({a['x']})"
        text = (
            f"{x} * {factor} + {a.element('bias')}"
            if a.c.bias_after_scale
            else f"({x} + {a.element('bias')}) * {factor}"
        )
        return f"({text}).to({a['dtype']})"
    return f"{a['x']}.mul_({factor})" if a.may_overwrite("x") else f"{a['x']} * {factor}"


@spells("add_n")
def _add_n(a: Arguments) -> str:
    first, *rest = a.value("inputs")
    members = producer(a.op.operand_values[0]).operand_values
    if len(rest) > 3:
        return f"added({a['inputs']})"
    if rest and producer(a.op.operand_values[0]).definition.packs and a.context.may_overwrite(a.op, members[0]):
        return first + "".join(f".add_({other})" for other in rest)
    return f"({first} + {rest[0]})" + "".join(f".add_({other})" for other in rest[1:]) if rest else f"{first}.clone()"


spells("clip")(lambda a: f"{a['x']}.clamp({a.element('min')}, {a.element('max')}).to({a['dtype']})")
spells("pow")(lambda a: f"{a['x']} ** {a.element('y')}")
spells("elementwise_pow")(lambda a: ("{x} ** {y}" if is_fractional(a.out) else "integer_power({x}, {y})").format_map(a))
spells("full", "full_like")(lambda a: f"filled({a['shape']}, {a.element('value')}, {a['dtype']}, {a['device']})")
spells("shape", "shape64")(lambda a: a.constant(a.c.input.shape))
spells("full_int_array")(lambda a: a.constant(a.op.attr("value")))
spells("assign_value", "assign_value_")(lambda a: a.constant(a.c.values))
spells("seed")(lambda a: f"rank.on_host({a.c.seed or f'rank.key({a.context.random_id(a.op)})'})")
spells("transpose_grad")(lambda a: f"{a['out_grad']}.movedim({literal(tuple(range(a.out.ndim)))}, {a['perm']})")
spells("split", "split_with_num")(
    lambda a: f"{a['x']}.split({literal([part.shape[a.c.axis] for part in a.c.out])}, {a['axis']})"
)
spells("concat_grad")(lambda a: f"{a['out_grad']}.split({[part.shape[a.c.axis] for part in a.c.x]}, {a['axis']})")


@spells("gelu", "gelu_grad")
def _gelu(a: Arguments) -> str:
    call = "torch.ops.aten.gelu_backward({out_grad}, {x}" if a.op.definition.forward else "F.gelu({x}"
    return call.format_map(a) + (', approximate="tanh")' if a.c.approximate else ")")


@spells("arange")
def _arange(a: Arguments) -> str:
    if (a.c.start, a.c.step) == (0, 1):
        return f"torch.arange({a.out.size}, device={a['device']}).to({a['dtype']})"
    return f"(torch.arange({a.out.size}, device={a['device']}).double() * {a['step']} + {a['start']}).to({a['dtype']})"


@spells("set_value")
def _set_value(a: Arguments) -> str:
    values = a.constant(a.c.values, a.c.shape)
    bounds = "{starts}, {ends}, {steps}, {axes}, {decrease_axes}, {none_axes}".format_map(a)
    return f"set_value_with_tensor({a['x']}, {values}, {bounds})"


@spells("matmul")
def _matmul(a: Arguments) -> str:
    operands = [
        f"{a[name]}.mT" if a.c.arguments[f"transpose_{name}"] and a.c.arguments[name].ndim > 1 else a[name]
        for name in "xy"
    ]
    return f"linear({', '.join(operands)})" if is_linear_layer(a.op) else " @ ".join(operands)


@spells("matmul_grad")
def _matmul_grad(a: Arguments) -> Spelt:
    if not is_linear_layer(a.op):
        return a.call("matmul_grad")
    # One product gives the weight's gradient, in the weight's own order.
    c, x, grad, homes = a.c, f"rows_of({a['x']})", f"rows_of({a['out_grad']})", a.context.homes
    x_grad = c.x_grad and f"linear({a['out_grad']}, {a['y']}{'' if c.transpose_y else '.T'})"
    (left, right), sink = (grad, x) if c.transpose_y else (x, grad), homes.buckets.sinks.get(a.op)
    if sink is None:
        return x_grad, f"linear({left}.T, {right})"
    is_joined, start, calls = homes.buckets.are_neighbours(sink.targets), 0, list[str]()
    for targets in [sink.targets] if is_joined else [(target,) for target in sink.targets]:
        end = start + sum(spec_of(target).shape[0] for target in targets)
        total, rows = homes.span(targets, (end - start, c.y.shape[1])), "" if is_joined else f"[{start}:{end}]"
        calls.append(f"product_into({total},¶{left}.T{rows}, {right}, adds={sink.adds})")
        start = end
    return x_grad, "\n".join(calls)


def _unscaled(a: Arguments, name: str) -> tuple[SSAValue, Code | None]:
    """A gradient before the factors that its reader applies, and their product."""
    value, factors = cast(SSAValue, a.op.operand(name)), list[str]()
    while (op := producer(value)) and is_scaled_by_reader(op):
        value, factor = op.operand_values
        number = None if is_overwritten(factor) else number_in(factor)
        factors.append(literal(number) if isinstance(number, int | float) else f"{a.context.name(factor)}.reshape(())")
    return value, Code(" * ".join(factors)) if factors else None


@spells("squared_l2_norm")
def _squared_norm(a: Arguments) -> str:
    x, factor = _unscaled(a, "x")
    return f"squared_norm({a.context.name(x)}).to({a['dtype']})" + (f" * ({factor}) ** 2" if factor else "")


@spells("adam_", "adamw_")
def _adam(a: Arguments) -> str:
    grad, factor = _unscaled(a, "grad")
    given: dict[str, object] = {"grad": a.context.name(grad), "factor": factor}
    given["spends_grad"] = bool(factor) and a.context.is_spent(a.op, grad)
    if has_steady_betas(a.op):
        given["counts_steps"] = a.context.values.outer("rank.counts_steps", "counts_steps")
    return a.call("adamw_", **given)


def has_steady_betas(op: Op) -> bool:
    """Whether it is an Adam that alone writes its powers of the betas, so that they count its steps."""
    if not isinstance(op, AdamInplaceOp | AdamwInplaceOp):
        return False
    c, powers = call_of(op), (op.beta1_pow, op.beta2_pow)
    is_own = all(is_variable(producer(power)) and buffer_uses(power).writers == [op] for power in powers)
    return is_own and not c.use_global_beta_pow and NotConstant not in (c.arguments["beta1"], c.arguments["beta2"])


@spells("dropout")
def _dropout(a: Arguments) -> Spelt:
    """The mask is drawn before the stretch, unless that makes the seed."""
    kept = f"drawn_mask({a['shape']}, {0 if a.c.is_test else a['p']}, {a['random']})"
    seed = a.op.operand("seed_tensor")
    is_ready = (seed is None or isinstance(producer(seed), SeedOp)) and a.c.arguments["p"] is not NotConstant
    mask = a.context.values.outer(kept, "mask", a.out) if is_ready else kept
    return a.call("dropout", mask=Code(mask))


# It reads its seed on the host.
spells("fused_dropout_add_grad")(lambda a: a.call("fused_dropout_add_grad", seed=Code(f"int({a['seed_offset']}[0])")))


@spells("linear_cross_entropy", "linear_cross_entropy_grad", "softmax_parts")
def _head_loss(a: Arguments) -> str:
    names = ("logit_scale", "soft_cap", "ignore_index", "label_smoothing")
    tile = a.resolved(a.c.arguments.get("start_index", 0)), vocab_size_of(a.c)
    head = Code(f"Head{literal((*map(a.value, names), *tile))}")
    return a.call(short_name(a.op), head=head, chunk=chunk_rows(a.c))


@spells("sum", "mean", "max", "min", "prod", "any", "all")
def _reduction(a: Arguments) -> str:
    kind, x = short_name(a.op), a["x"]
    axes = reduced_axes(a.c.x.ndim, a.c.axis, a.c.arguments.get("reduce_all", False))
    if kind in ("max", "min"):
        return f"extreme({x}, {axes}, {kind == 'max'}, {a['shape']})"
    if kind == "prod":
        return f"product({x}, {axes}).reshape({a['shape']})"
    if kind in ("any", "all"):
        return f"{x}.bool().{kind}({axes}, {a.c.keepdim})" if axes else f"{x}.bool().clone()"
    if kind == "mean" and not is_fractional(a.out):
        return f"{x}.double().mean({axes}, {a.c.keepdim}).to({a['dtype']})"
    return f"{x}.{kind}({axes}, {a.c.keepdim}" + (
        f", dtype={a['dtype']})" if a.c.x.dtype != a.out.dtype or not a.out.is_float else ")"
    )


@spells("sum_grad", "mean_grad", "max_grad", "min_grad", "prod_grad")
def _reduction_grad(a: Arguments) -> str:
    kind, axes = short_name(a.op), reduced_axes(a.out.ndim, a.c.axis, a.c.reduce_all)
    kept = literal(tuple(1 if dim in axes else size for dim, size in enumerate(a.out.shape)))
    grad = f"{a['out_grad']}.reshape({kept})" + ("" if a.c.out_grad.dtype == a.out.dtype else f".to({a['dtype']})")
    if kind in ("max_grad", "min_grad"):
        return f"extreme_grad({a['x']}, {a['out']}.reshape({kept}), {grad})"
    if kind == "prod_grad":
        return f"product_grad({a['x']}, {grad}, {axes})"
    count = math.prod(a.out.shape[dim] for dim in axes)
    return (f"({grad} / {count})" if kind == "mean_grad" else grad) + f".expand({a['shape']})"


@spells("argmax", "argmin")
def _position(a: Arguments) -> str:
    axis = None if a.c.flatten else a["axis"]
    return f"position_of({a['x']}, {axis}, {short_name(a.op) == 'argmax'}, {a['shape']}, {a['dtype']})"


@spells("slice", "slice_grad")
def _slice(a: Arguments) -> str:
    bounds, parts = [a.value(name) for name in ("starts", "ends")], [("None", "None")] * a.c.input.ndim
    for index, axis in enumerate(a.c.axes):
        start, end = (f"{side}[{index}]" if isinstance(side, Code) else literal(side[index]) for side in bounds)
        # Paddle writes the index -1 as the range from -1 to 0.
        parts[axis] = (start, f"{end} or None" if axis in a.c.decrease_axis and not end.isdecimal() else end)
        parts[axis] = (start, "None") if axis in a.c.decrease_axis and end == "0" else parts[axis]
    if a.op.definition.forward:
        index = "".join(f"slice({start}, {end}), " for start, end in parts)
        return f"embedded_in({a['out_grad']}, {a['shape']}, ({index}))"
    index = ", ".join(":".join("" if bound == "None" else bound for bound in pair) for pair in parts)
    return f"{a['input']}[{index or '...'}]" + (f".reshape({a['shape']})" if a.c.decrease_axis else "")


@spells("conv2d", "conv2d_grad")
def _convolution(a: Arguments) -> str:
    c, is_last = a.c, a.c.data_format == "NHWC"
    sizes = c.input.shape[1:3] if is_last else c.input.shape[2:]
    pads = paddings_of(sizes, c.filter.shape[2:], c.strides, c.paddings, c.padding_algorithm)
    settings = literal((pads, c.strides, (1, 1) if c.padding_algorithm == "SAME" else c.dilations, c.groups, is_last))[
        1:-1
    ]
    if a.op.definition.forward:
        return f"convolve_grad({a['input']}, {a['filter']}, {a['out_grad']}, {settings}, {a['wanted']})"
    return f"convolve({a['input']}, {a['filter']}, {settings}, {a['shape']})"


@spells("flash_attn", "flash_attn_grad")
def _attention(a: Arguments) -> Spelt:
    """Dropout, packing and a soft cap keep attention out of a compiled stretch: they seed or compile by themselves."""
    c, op = a.c, a.op
    require(blocks_of(c) == 1, "a rank can have only one of its blocks")
    first = a.resolved(first_position(c.query_offset, c.q.shape[1], c.k.shape[1]))
    left, right = (None if n == math.inf else n for n in reach(c.causal, c.window_size_left, c.window_size_right))
    scale = (c.q.shape[3] or 1) ** -0.5 if c.softmax_scale is None else c.softmax_scale
    given: dict[str, object] = {
        "scores": Code(f"Scores{literal((first, left, right, scale, c.soft_cap, c.mask_value))}")
    }
    if isinstance(op, FlashAttnGradOp):
        maker = producer(op.seed_offset)
        require(
            not c.dropout or isinstance(maker, FlashAttnOp), "attention with dropout must be split as its gradient is"
        )
        given["dropout"] = c.dropout if c.dropout and maker.definition.is_random(call_of(maker)) else 0.0
        given["seed_offset"] = a.value("seed_offset") if given["dropout"] else None
    else:
        require(not c.return_softmax, "it does not return the softmax here")
        given |= {"dropout": c.dropout, "random": a.value("random")} if op.definition.is_random(c) else {"dropout": 0.0}
        is_usual = not c.softmax_lse or (c.softmax_lse.shape[2], c.softmax_lse.dtype) == (c.q.shape[1], wide(c.q.dtype))
        given["stored_as"] = None if is_usual else (c.softmax_lse.shape[2], dtype_literal(c.softmax_lse.dtype))
    given["compiled"] = a.value("compiled") if given["dropout"] or c.soft_cap or has_segments(c) else None
    return a.call(short_name(op), **given)
