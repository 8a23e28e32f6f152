"""Matmuls, and the fused ops that are built around them."""

from __future__ import annotations

import math

from ....analysis.execution.buckets import is_linear_layer
from ....analysis.execution.views import short_name
from ....core.diagnostics import require
from ....dialects.dist.tensors import LOW, wide
from ....dialects.opdef.calls import call_of
from ....dialects.opdef.operation import producer, spec_of
from ....dialects.pd_op import FlashAttnGradOp, FlashAttnOp
from ....dialects.pd_op.attention import blocks_of, first_position, reach
from ....dialects.pd_op.convolution import paddings_of
from ....dialects.pir.experts import GATE
from ....dialects.pir.head_loss import chunk_rows, vocab_size_of
from ..arguments import Arguments
from ..syntax import Code, call, code, dtype_literal
from .table import InPlace, Lowered, lowers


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


@lowers("linear_cross_entropy", "linear_cross_entropy_grad", "softmax_parts")
def _head_loss(a: Arguments) -> Code:
    settings = [a[name] for name in ("logit_scale", "soft_cap", "ignore_index", "label_smoothing")]
    first_token = a.resolved(a.c.arguments.get("start_index", 0))
    head = call("Head", *settings, first_token, vocab_size_of(a.c))
    return a.call(short_name(a.op), head=head, chunk=chunk_rows(a.c))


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
        scale = (c.k.shape[3] or 1) ** -0.5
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


def _experts(a: Arguments, function: str) -> Code:
    """For any op of the family. Those that lack a bias or a kept product give None for it."""
    settings = {name: a[name] for name, attr in GATE.items() if a[name] != attr.default}
    parts = a.c.up.shape[1] * (1 + a.c.interleaved)
    gate = call("Gate", parts, **{"activation": a.c.activation} | settings)
    lacking = {name: None for name in ("up_bias", "kept") if name not in a.op.definition.operand_index}
    return a.call(function, gate=gate, **lacking)


@lowers("expert_ffn", "biased_expert_ffn")
def _experts_alone(a: Arguments) -> Code:
    return code("{both}[0]", both=_experts(a, "expert_ffn_keeping"))


@lowers("expert_ffn_keeping")
def _experts_keeping(a: Arguments) -> Code:
    return _experts(a, "expert_ffn_keeping")


@lowers("expert_ffn_grad")
def _unbiased_experts_grad(a: Arguments) -> Code:
    return code("{all}[:3]", all=_experts(a, "expert_ffn_grad_from_kept"))


@lowers("biased_expert_ffn_grad", "expert_ffn_grad_from_kept")
def _experts_grad(a: Arguments) -> Code:
    return _experts(a, "expert_ffn_grad_from_kept")
