"""Convolution. Its depthwise and transposed forms are decomposed into it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...core.diagnostics import require
from ...core.sizes import larger
from ..dist.tensors import DYNAMIC
from ..opdef.definition import OpDef
from ..opdef.rule import Rule
from ..opdef.schema import Attr, Call, Inferred
from ..opdef.work import Kernel, bytes_of, made_by, product_kernel
from .shapes import same_size


def paddings_of(
    sizes: Sequence[int], window: Sequence[int], strides: Sequence[int], paddings: Sequence[int], algorithm: str
) -> list[tuple[int, int]]:
    """The count before and after each spatial dimension."""
    if algorithm == "SAME":
        totals = (max((-(-n // stride) - 1) * stride + k - n, 0) for n, k, stride in zip(sizes, window, strides))
        return [(total // 2, total - total // 2) for total in totals]
    counts = len(sizes), 2 * len(sizes)
    require(len(paddings) in counts, f"paddings {list(paddings)} should have {counts[0]} or {counts[1]} counts")
    pairs = zip(paddings, paddings) if len(paddings) == len(sizes) else zip(paddings[::2], paddings[1::2])
    return [(0, 0) if algorithm == "VALID" else pair for pair in pairs]


class Conv2d(OpDef):
    """Slides `filter`, of shape [outputs, inputs / groups, height, width], over images."""

    name = "pd_op.conv2d"
    signature = "input, filter -> out"
    attrs = {
        "strides": Attr("i32[]", (1, 1)),
        "paddings": Attr("i32[]", (0, 0)),
        "padding_algorithm": Attr("str", "EXPLICIT"),
        "dilations": Attr("i32[]", (1, 1)),
        "groups": Attr("i32", 1),
        "data_format": Attr("str", "NCHW"),
    }
    grad = "input, filter, out_grad -> input_grad, filter_grad"
    is_product = True
    may_be_redefined = True

    def infer(self, c: Call) -> Inferred:
        require(c.input.ndim == c.filter.ndim == 4, f"input is {c.input} and filter {c.filter}; both need 4 dimensions")
        require(len(c.strides) == len(c.dilations) == 2, "it needs two strides and two dilations")
        require(min(*c.strides, *c.dilations, c.groups) > 0, "strides, dilations and groups must be positive")
        is_last, (batch, *rest), (outputs, inputs, *window) = c.data_format == "NHWC", c.input.shape, c.filter.shape
        channels, sizes = (rest[2], rest[:2]) if is_last else (rest[0], rest[1:])
        fits = same_size(channels, inputs * c.groups) and outputs % c.groups == 0
        require(fits, f"{c.filter} does not fit {channels} channels in {c.groups} groups")
        pads = paddings_of(sizes, window, c.strides, c.paddings, c.padding_algorithm)
        # Under SAME, Paddle ignores the dilations.
        reach = window if c.padding_algorithm == "SAME" else [d * (k - 1) + 1 for d, k in zip(c.dilations, window)]
        sides = zip(sizes, pads, reach, c.strides)
        out = [n if n == DYNAMIC else larger((n + sum(pad) - k) // stride + 1, 0) for n, pad, k, stride in sides]
        return c.input.with_shape([batch, *out, outputs] if is_last else [batch, outputs, *out])

    def rule(self, c: Call) -> Rule:
        inner, outer = "kn" if c.groups == 1 else ".."
        image = "b..{}" if c.data_format == "NHWC" else "b{}.."
        dims = {"input": image.format(inner), "filter": f"{outer}{inner}..", "out": image.format(outer)}
        return Rule(dims, linear=["input", "filter"])

    def flops(self, c: Call) -> int:
        return 2 * c.out.size * math.prod(c.filter.shape[1:])

    def kernels(self, c: Call) -> list[Kernel]:
        """A filter that is more than a product over the channels wants them last, so the images are transposed."""
        out, made = c.out_grad if c.definition.forward else c.out, made_by(c)
        tensors, flops = (c.input, c.filter, out), c.definition.flops(c) / max(len(made), 1)
        is_transposed = math.prod(c.filter.shape[2:]) > 1 and c.data_format != "NHWC"
        copies = [Kernel(2 * bytes_of(tensors))] if is_transposed else []
        products = (product_kernel(flops, tensors, result)._replace(rows=()) for result in made)
        return [kernel for product in products for kernel in (product, *copies)]

    grad_kernels = kernels
