"""Products of tensors."""

from __future__ import annotations

import math
import string
from collections.abc import Sequence
from functools import reduce

from ...core.diagnostics import require
from ...dialects.dist.tensors import Spec
from ...dialects.opdef.terms import Term
from .table import decomposition


def _arranged(x: Term, labels: str, *groups: str) -> Term:
    """The first group's labels keep their dimensions. Each other group becomes one."""
    x, sizes = x.permuted(*map(labels.index, "".join(groups))), dict(zip(labels, x.shape))
    return x.view(*map(sizes.__getitem__, groups[0]), *(math.prod(map(sizes.__getitem__, g)) for g in groups[1:]))


def _summed_out(x: Term, labels: str, needed: str) -> tuple[Term, str]:
    axes = [dim for dim, label in enumerate(labels) if label not in needed]
    return x.sum(axes) if axes else x, "".join(label for label in labels if label in needed)


def _labels(equation: str, operands: Sequence[Term]) -> tuple[list[str], str]:
    """Each operand's labels and the result's, with the dots spelt out."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    hidden = [x.ndim - len(part) + 3 if "..." in part else 0 for x, part in zip(operands, left.split(","))]
    dots = spare[: max(hidden)]
    parts = [part.replace("...", dots[len(dots) - count :]) for part, count in zip(left.split(","), hidden)]
    once = "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    require(all(len(set(part)) == len(part) for part in parts), "it takes a diagonal")
    return parts, right.replace("...", dots) if arrow else dots + once


@decomposition("einsum")
def einsum(operands: Sequence[Term], *, equation: str) -> Term:
    parts, result = _labels(equation, operands)
    sizes = {label: size for x, part in zip(operands, parts) for label, size in zip(part, x.shape) if size != 1}
    operands = [x.broadcast([sizes.get(label, 1) for label in part]) for x, part in zip(operands, parts)]
    x, ours = _summed_out(operands[0], parts[0], result + "".join(parts[1:]))
    for index in range(1, len(parts)):
        later = result + "".join(parts[index + 1 :])
        y, theirs = _summed_out(operands[index], parts[index], later + ours)
        batch, inner = ("".join(c for c in ours if c in theirs and (c in later) == kept) for kept in (True, False))
        rows, columns = ("".join(c for c in side if c not in batch + inner) for side in (ours, theirs))
        product = _arranged(x, ours, batch, rows, inner).matmul(_arranged(y, theirs, batch, inner, columns))
        ours = batch + rows + columns
        x = product.view(*(sizes.get(label, 1) for label in ours))
    return x.permuted(*map(ours.index, result))


@decomposition("addmm", "baddbmm")
def addmm(input: Term, x: Term, y: Term, *, beta: float, alpha: float) -> Term:
    return x.matmul(y) * alpha + input * beta if beta else x.matmul(y) * alpha


@decomposition("bilinear")
def bilinear(x: Term, y: Term, weight: Term, bias: Term | None) -> Term:
    out = einsum([x, weight, y], equation="bi,oij,bj->bo")
    return out + bias if bias else out


@decomposition("kron")
def kron(x: Term, y: Term, *, results: Sequence[Spec]) -> Term:
    xs, ys = ((1,) * (results[0].ndim - side.ndim) + side.shape for side in (x, y))
    outer, inner = x.view(*(n for size in xs for n in (size, 1))), y.view(*(n for size in ys for n in (1, size)))
    return (outer * inner).view(*results[0].shape)


@decomposition("cross")
def cross(x: Term, y: Term, *, axis: int) -> Term:
    # Paddle writes 9 for the first axis of size 3.
    axis = x.shape.index(3) if axis == 9 else axis
    return x.pick(axis, [1, 2, 0]) * y.pick(axis, [2, 0, 1]) - x.pick(axis, [2, 0, 1]) * y.pick(axis, [1, 2, 0])


decomposition("multi_dot")(lambda xs: reduce(lambda x, y: x.matmul(y), xs))
decomposition("bmm", "mv")(lambda x, y: x.matmul(y))
decomposition("dot", widens=True)(lambda x, y: (x * y).sum([-1]))


@decomposition("linear_v2")
def linear(x: Term, weight: Term, bias: Term | None, *, transpose_weight: bool) -> Term:
    out = x.matmul(weight, transpose_y=transpose_weight)
    if bias is None:
        return out
    return out + bias


@decomposition("fused_gemm_epilogue")
def gemm_epilogue(
    x: Term, y: Term, bias: Term, *, trans_x: bool = False, trans_y: bool = False, activation: str = "none"
) -> list[Term]:
    """The second result is what the activation's gradient needs. cuBLASLt's GELU is the one with a tanh."""
    require(activation in ("none", "relu", "gelu"), f"the activation '{activation}' is unknown")
    out = x.matmul(y, transpose_x=trans_x, transpose_y=trans_y) + bias
    if activation == "relu":
        return [out.relu(), out > 0]
    if activation == "gelu":
        return [out.gelu(approximate=True), out]
    return [out]


def _sum_over_rows(x: Term) -> Term:
    if x.ndim == 1:
        return x
    return x.sum(list(range(x.ndim - 1)))


@decomposition("fused_gemm_epilogue_grad")
def gemm_epilogue_grad(
    x: Term,
    y: Term,
    reserved: Term | None,
    out_grad: Term,
    *,
    trans_x: bool = False,
    trans_y: bool = False,
    activation_grad: str = "none",
) -> list[Term]:
    """This is not the backward of one op: its activation is the one that has given `x`."""
    x_grad, y_grad = x.matmul_grad(y, out_grad, transpose_x=trans_x, transpose_y=trans_y)
    if activation_grad != "none":
        require(activation_grad in ("relu_grad", "gelu_grad"), f"the activation '{activation_grad}' is unknown")
        require(reserved and reserved.shape == x.shape, "it lacks what its activation has kept")
        assert reserved is not None
        if activation_grad == "relu_grad":
            x_grad = reserved.choose(x_grad, 0)
        else:
            x_grad = reserved.gelu_grad(x_grad, approximate=True)
    return [x_grad, y_grad, _sum_over_rows(out_grad)]


@decomposition("fused_linear_param_grad_add")
def linear_gradients_added(
    x: Term,
    out_grad: Term,
    weight_grad: Term | None,
    bias_grad: Term | None,
    *,
    has_bias: bool,
    multi_precision: bool,
    results: Sequence[Spec],
) -> list[Term]:
    """With `multi_precision` the results are float32, which their types say too."""
    weight = Term(x.b, x.b.constant(0, x.dtype, results[0].shape))
    found = [x.matmul_grad(weight, out_grad, results=[None, weight.spec])[1].to(results[0].dtype)]
    if has_bias:
        found.append(_sum_over_rows(out_grad.to(results[0].dtype)))
    for index, earlier in enumerate([weight_grad, bias_grad][: len(found)]):
        if earlier is not None:
            found[index] = earlier + found[index].to(earlier.dtype)
    return found
