"""The ops that take more than an expression. A program gets those that it calls.

Parameters are named as the op's operands, settings and attributes are; `spellings.py` lists the other names. No
function changes an operand, unless its name ends in an underscore or it is given `reuse`.
"""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Shape = Sequence[int]
Wanted = Sequence[bool]


def wide(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def rows_of(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def matmul_grad(x: Tensor, y: Tensor, out_grad: Tensor, transpose_x: bool, transpose_y: bool, wanted: Wanted) -> Any:
    a = x[None] if x.ndim == 1 else x.mT if transpose_x else x
    b = y[:, None] if y.ndim == 1 else y.mT if transpose_y else y
    grad = out_grad.reshape(*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    x_grad = y_grad = None
    if wanted[0]:
        x_grad = (grad @ b.mT).sum_to_size(a.shape)
        x_grad = x_grad[0] if x.ndim == 1 else x_grad.mT if transpose_x else x_grad
    if wanted[1]:
        y_grad = (a.mT @ grad).sum_to_size(b.shape)
        y_grad = y_grad[:, 0] if y.ndim == 1 else y_grad.mT if transpose_y else y_grad
    return x_grad, y_grad


def integer_power(x: Tensor, y: Tensor) -> Tensor:
    return torch.where((y >= 0) | (x.abs() == 1), x ** y.abs(), 0)


def if_larger(a: Tensor, b: Tensor, grad: Tensor) -> Tensor:
    """A tie gives each side half."""
    return torch.where(a > b, grad, torch.where(a == b, grad / 2, 0))


def swiglu(x: Tensor, y: Tensor | None) -> Tensor:
    gate, value = x.tensor_split(2, -1) if y is None else (x, y)
    return F.silu(gate).mul_(value)


def swiglu_grad(x: Tensor, y: Tensor | None, out_grad: Tensor) -> Any:
    gate, value = x.tensor_split(2, -1) if y is None else (x, y)
    grads = torch.ops.aten.silu_backward(out_grad * value, gate), F.silu(gate).mul_(out_grad)
    return (torch.cat(grads, -1), None) if y is None else grads


def strided(x: Tensor, axes: Shape, starts: Shape, ends: Shape, strides: Shape) -> tuple[Tensor, list[int]]:
    """A view of the elements, and the axes along which their order is the reverse."""
    index, backwards = [slice(None)] * x.ndim, []
    for axis, *bounds in zip(axes, starts, ends, strides):
        places = range(x.shape[axis])[slice(*bounds)]
        index[axis] = slice(min(places), max(places) + 1, abs(places.step)) if places else slice(0)
        backwards += [axis] * (places.step < 0)
    return x[tuple(index)], backwards


def strided_slice(x: Tensor, starts: Shape, ends: Shape, strides: Shape, axes: Shape) -> Tensor:
    view, backwards = strided(x, axes, starts, ends, strides)
    return view.flip(backwards)


def strided_slice_grad(
    out_grad: Tensor, starts: Shape, ends: Shape, strides: Shape, axes: Shape, shape: Shape
) -> Tensor:
    grad = out_grad.new_zeros(shape)
    view, backwards = strided(grad, axes, starts, ends, strides)
    view.copy_(out_grad.flip(backwards))
    return grad


def embedded_in(part: Tensor, shape: Shape, index: tuple[slice, ...]) -> Tensor:
    whole = part.new_zeros(shape)
    whole[index] = part.reshape(whole[index].shape)
    return whole


def set_value_with_tensor(
    x: Tensor,
    values: Tensor,
    starts: Shape,
    ends: Shape,
    steps: Shape,
    axes: Shape,
    decrease_axes: Shape,
    none_axes: Shape,
) -> Tensor:
    out = x.clone(memory_format=torch.contiguous_format)
    view, backwards = strided(out, axes, starts, ends, steps)
    shape, dropped = list[int](), [axis % x.ndim for axis in decrease_axes]
    for axis, size in enumerate(view.shape):
        shape += [1] * none_axes.count(axis) + [size] * (axis not in dropped)
    shape += [1 for axis in none_axes if axis >= x.ndim]
    shape = [1] * (values.ndim - len(shape)) + shape
    view.copy_(values.expand(shape).reshape(view.shape).flip(backwards))
    return out


def bitwise_right_shift(x: Tensor, y: Tensor, is_arithmetic: bool) -> Tensor:
    if is_arithmetic or x.dtype == torch.uint8:
        return x >> y
    # The first step clears the sign.
    return torch.where(y == 0, x, (x >> 1 & torch.iinfo(x.dtype).max) >> (y - 1))


def pad(x: Tensor, pad_value: float, paddings: Shape) -> Tensor:
    counts = [count for dim in reversed(range(x.ndim)) for count in paddings[2 * dim : 2 * dim + 2]]
    return F.pad(x, counts, value=pad_value) if x.ndim else x.clone()


def pad_grad(out_grad: Tensor, paddings: Shape, shape: Shape) -> Tensor:
    return out_grad[tuple(slice(start, start + size) for start, size in zip(paddings[::2], shape))].clone()


def tile_grad(out_grad: Tensor, shape: Shape) -> Tensor:
    sizes = [1] * (out_grad.ndim - len(shape)) + list(shape)
    copies = out_grad.reshape([n for total, size in zip(out_grad.shape, sizes) for n in (total // max(size, 1), size)])
    return copies[None].sum([0, *range(1, copies.ndim, 2)]).reshape(shape)


def from_front(index: Tensor, size: int) -> Tensor:
    return torch.where(index < 0, index + size, index).long()


def gather(x: Tensor, index: Tensor, axis: int, shape: Shape) -> Tensor:
    return x.index_select(axis, from_front(index.flatten(), x.shape[axis])).reshape(shape)


def gather_grad(index: Tensor, out_grad: Tensor, axis: int, shape: Shape) -> Tensor:
    rows = out_grad if index.ndim else out_grad.unsqueeze(axis % len(shape))
    return (
        wide(rows)
        .new_zeros(shape)
        .index_add_(axis, from_front(index.flatten(), shape[axis]), wide(rows))
        .to(rows.dtype)
    )


def take_along_axis(arr: Tensor, indices: Tensor, axis: int) -> Tensor:
    return arr.gather(axis, from_front(indices, arr.shape[axis]))


def take_along_axis_grad(indices: Tensor, out_grad: Tensor, axis: int, shape: Shape) -> Tensor:
    places = from_front(indices, shape[axis]) if shape else indices
    return wide(out_grad).new_zeros(shape).scatter_add_(axis, places, wide(out_grad)).to(out_grad.dtype)


def put_along_axis(arr: Tensor, indices: Tensor, values: Tensor, axis: int, reduce: str, include_self: bool) -> Tensor:
    places = from_front(indices, arr.shape[axis])
    if reduce != "assign":
        reduce = {"add": "sum", "mul": "prod", "multiply": "prod"}.get(reduce, reduce)
        return wide(arr).scatter_reduce(axis, places, wide(values), reduce, include_self=include_self).to(arr.dtype)
    if not places.numel():
        return arr.clone()
    # Of two that are assigned to one place the later stays, which `scatter` does not promise.
    order = torch.arange(places.shape[axis], device=arr.device).view(-1, *[1] * (arr.ndim - axis % arr.ndim - 1))
    last = torch.zeros_like(arr, dtype=torch.long).scatter_reduce_(axis, places, order.expand_as(places), "amax")
    return arr.scatter(axis, places, values.gather(axis, last.gather(axis, places)))


def embedding(x: Tensor, weight: Tensor, padding_idx: int) -> Tensor:
    if padding_idx == -1:
        return F.embedding(x, weight)
    return F.embedding(x.masked_fill(x == padding_idx, 0), weight).masked_fill_((x == padding_idx)[..., None], 0)


def embedding_grad(x: Tensor, out_grad: Tensor, padding_idx: int, shape: Shape) -> Tensor:
    return torch.ops.aten.embedding_dense_backward(out_grad.contiguous(), x.contiguous(), shape[0], padding_idx, False)


def c_embedding(weight: Tensor, x: Tensor, start_index: int, vocab_size: int, shape: Shape) -> Tensor:
    if vocab_size >= 0:
        torch._assert_async(((x >= 0) & (x < vocab_size)).all(), f"an id is not an index into {vocab_size} entries")
    if not len(weight):
        return weight.new_zeros(shape)
    is_elsewhere = (x < start_index) | (x >= start_index + len(weight))
    return F.embedding((x - start_index).masked_fill_(is_elsewhere, 0), weight).masked_fill_(is_elsewhere[..., None], 0)


def c_embedding_grad(x: Tensor, out_grad: Tensor, start_index: int, shape: Shape) -> Tensor:
    rows = (x - start_index).masked_fill_((x < start_index) | (x >= start_index + shape[0]), shape[0])
    return embedding_grad(rows, out_grad, shape[0], (shape[0] + 1, shape[1]))[:-1]


def extreme(x: Tensor, axes: Shape, is_max: bool, shape: Shape) -> Tensor:
    if x.numel():
        return (x.amax(tuple(axes)) if is_max else x.amin(tuple(axes))).reshape(shape)
    if x.is_floating_point() or x.dtype == torch.bool:
        return x.new_full(shape, (-math.inf if is_max else math.inf) if x.is_floating_point() else not is_max)
    return x.new_full(shape, torch.iinfo(x.dtype).min if is_max else torch.iinfo(x.dtype).max)


def extreme_grad(x: Tensor, out: Tensor, out_grad: Tensor) -> Tensor:
    chosen = x == out
    return chosen * (out_grad / chosen.long().sum_to_size(out.shape))


def product(x: Tensor, axes: Shape) -> Tensor:
    """With the dimensions kept."""
    total = wide(x).clone()
    for axis in axes:
        total = total.prod(axis, keepdim=True)
    return total.to(x.dtype)


def product_grad(x: Tensor, out_grad: Tensor, axes: Shape) -> Tensor:
    is_zero = x == 0
    others = product(x.masked_fill(is_zero, 1), axes) / x.masked_fill(is_zero, 1)
    return others.masked_fill_(is_zero.long().sum_to_size(out_grad.shape) > is_zero, 0) * out_grad


def position_of(x: Tensor, axis: int | None, is_max: bool, shape: Shape, dtype: torch.dtype) -> Tensor:
    """A NaN never wins."""
    x = x.nan_to_num(-math.inf if is_max else math.inf, math.inf, -math.inf) if x.is_floating_point() else x.long()
    return (x.argmax(axis) if is_max else x.argmin(axis)).reshape(shape).to(dtype)


def cumsum(x: Tensor, axis: int, flatten: bool, exclusive: bool, reverse: bool, shape: Shape) -> Tensor:
    terms = torch.atleast_1d(x.flatten() if flatten else x)
    terms = terms.flip(axis) if reverse else terms
    if exclusive and terms.numel():
        terms = terms.roll(1, axis).index_fill_(axis, torch.zeros(1, dtype=torch.long, device=x.device), 0)
    sums = wide(terms).cumsum(axis).to(x.dtype)
    return (sums.flip(axis) if reverse else sums).reshape(shape)


def cumsum_grad(out_grad: Tensor, axis: int, flatten: bool, exclusive: bool, reverse: bool, shape: Shape) -> Tensor:
    return cumsum(out_grad, axis, flatten, exclusive, not reverse, shape)


def layer_norm(x: Tensor, scale: Tensor | None, bias: Tensor | None, epsilon: float, begin_norm_axis: int) -> Any:
    shape, rows = x.shape[begin_norm_axis:], x.shape[:begin_norm_axis]
    is_alike = all(part is None or part.dtype == x.dtype for part in (scale, bias))
    values = x if is_alike else wide(x)
    scale, bias = (part if part is None else part.reshape(shape).to(values.dtype) for part in (scale, bias))
    out, mean, inverse = torch.native_layer_norm(values, shape, scale, bias, epsilon)
    return out.to(x.dtype), wide(mean).reshape(rows), wide(inverse).pow(-2).sub_(epsilon).reshape(rows)


def layer_norm_grad(
    x: Tensor,
    scale: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    out_grad: Tensor,
    epsilon: float,
    begin_norm_axis: int,
    wanted: Wanted,
    dtypes: Sequence[Any],
) -> Any:
    shape = x.shape[begin_norm_axis:]
    # Only the GPU's kernel takes float32 statistics of 16-bit rows.
    values = x if x.is_cuda and all(dtype in (None, x.dtype) for dtype in dtypes) else wide(x)
    weight = values.new_ones(shape) if scale is None else scale.reshape(shape).to(values.dtype)
    statistics = mean.contiguous(), (variance + epsilon).rsqrt().contiguous()
    grads = torch.ops.aten.native_layer_norm_backward(
        out_grad.to(values.dtype).contiguous(), values.contiguous(), shape, *statistics, weight, weight, wanted
    )
    return [
        dtype and (grad.flatten() if index else grad).to(dtype)
        for index, (grad, dtype) in enumerate(zip(grads, dtypes))
    ]


def rms_norm(x: Tensor, scale: Tensor | None, normalized_shape: Shape, epsilon: float) -> Any:
    rows = x.shape[: -len(normalized_shape)]
    if x.is_cuda and (scale is None or scale.dtype == x.dtype):
        y, inverse = torch.ops.aten._fused_rms_norm(x, normalized_shape, scale, epsilon)
        return y, inverse.reshape(rows)
    inverse = wide(x).square().mean(tuple(range(len(rows), x.ndim)), keepdim=True).add_(epsilon).rsqrt_()
    y = x * inverse
    return (y if scale is None else y.mul_(scale)).to(x.dtype), inverse.reshape(rows)


def rms_norm_grad(
    x: Tensor, scale: Tensor | None, invvar: Tensor, y_grad: Tensor, normalized_shape: Shape, wanted: Wanted
) -> Any:
    inverse = invvar.reshape(*invvar.shape, *[1] * len(normalized_shape))
    if x.is_cuda and (scale is None or scale.dtype == x.dtype):
        return torch.ops.aten._fused_rms_norm_backward(y_grad, x, normalized_shape, inverse, scale, wanted)
    normalized, scaled = x * inverse, wide(y_grad) if scale is None else wide(y_grad) * scale
    along = (scaled * normalized).mean(tuple(range(invvar.ndim, x.ndim)), keepdim=True)
    x_grad = scaled.addcmul(normalized, along, value=-1).mul_(inverse).to(x.dtype)
    return x_grad, None if scale is None else normalized.mul_(y_grad).sum_to_size(scale.shape).to(scale.dtype)


def rotated(
    xs: Any, tables: Any, ids: Tensor | None, pairs_neighbours: bool, time_major: bool, base: float, back: bool
) -> Any:
    q, (sin, cos) = xs[0], tables
    if sin is None:
        speeds = base ** -(torch.arange(q.shape[3], device=q.device) // 2 * 2 / q.shape[3]).double()
        angles = torch.arange(q.shape[0 if time_major else 1], device=q.device)[:, None] * speeds
        sin, cos = angles.sin().to(wide(q).dtype), angles.cos().to(wide(q).dtype)
    sin, cos = (rows_of(table)[None] if ids is None else F.embedding(ids, rows_of(table)) for table in (sin, cos))
    sin, cos = ((table.transpose(0, 1) if time_major else table)[:, :, None] for table in (sin, cos))
    width = sin.shape[3]
    halves = (
        (slice(0, width, 2), slice(1, width, 2)) if pairs_neighbours else (slice(width // 2), slice(width // 2, width))
    )

    def one(x: Tensor) -> Tensor:
        out = x[..., :width] * cos
        for own, other, sign in ((*halves, -1), (*halves[::-1], 1)):
            out[..., own].addcmul_(x[..., other], sin[..., other if back else own], value=-sign if back else sign)
        return (out if width == x.shape[3] else torch.cat([out, x[..., width:]], 3)).to(x.dtype)

    return [None if x is None else one(x) for x in xs]


def cross_entropy_with_softmax(
    input: Tensor, label: Tensor, soft_label: bool, use_softmax: bool, ignore_index: int, axis: int
) -> Any:
    logs = input.log_softmax(axis) if use_softmax else input.log()
    if soft_label:
        loss = -torch.where(label == 0, 0, label * logs).sum(axis, keepdim=True).to(input.dtype)
    else:
        is_ignored = label == ignore_index
        loss = logs.gather(axis, label.masked_fill(is_ignored, 0).long()).neg_().masked_fill_(is_ignored, 0)
    return logs.exp_(), loss


def cross_entropy_with_softmax_grad(
    softmax: Tensor,
    label: Tensor,
    loss_grad: Tensor,
    soft_label: bool,
    use_softmax: bool,
    ignore_index: int,
    axis: int,
    reuse: bool,
) -> Tensor:
    if not soft_label:
        counts = label != ignore_index
        classes, loss_grad = (label * counts).long(), torch.where(counts, loss_grad, 0)
        if use_softmax:
            error = (softmax if reuse else softmax.clone()).scatter_add_(axis, classes, -counts.to(softmax.dtype))
            return error.mul_(loss_grad)
        label = torch.zeros_like(softmax).scatter_(axis, classes, counts.to(softmax.dtype))
    return (loss_grad * (softmax - label if use_softmax else torch.where(label == 0, 0, -label / softmax))).to(
        softmax.dtype
    )


def padded_images(x: Tensor, pads: Sequence[Shape], is_last: bool) -> tuple[Tensor, list[int]]:
    """With channels first, and the padding that is left for the convolution to add."""
    x = x.permute(0, 3, 1, 2) if is_last else x
    is_even = all(before == after for before, after in pads)
    return (x, [pads[0][0], pads[1][0]]) if is_even else (F.pad(x, (*pads[1], *pads[0])), [0, 0])


def convolve(
    x: Tensor, filter: Tensor, pads: Any, strides: Any, dilations: Any, groups: int, is_last: bool, shape: Shape
) -> Tensor:
    if not filter.numel():
        return x.new_zeros(shape)
    images, padding = padded_images(x, pads, is_last)
    out = F.conv2d(images, filter, None, strides, padding, dilations, groups)
    return out.permute(0, 2, 3, 1) if is_last else out


def convolve_grad(
    x: Tensor,
    filter: Tensor,
    grad: Tensor,
    pads: Any,
    strides: Any,
    dilations: Any,
    groups: int,
    is_last: bool,
    wanted: Wanted,
) -> Any:
    if not filter.numel():
        return torch.zeros_like(x), torch.zeros_like(filter)
    (images, padding), grad = padded_images(x, pads, is_last), grad.permute(0, 3, 1, 2) if is_last else grad
    x_grad, filter_grad, _ = torch.ops.aten.convolution_backward(
        grad, images, filter, None, strides, padding, dilations, False, [0, 0], groups, [*wanted, False]
    )
    if wanted[0]:
        x_grad = F.pad(x_grad, [left - count for left, pair in zip(padding[::-1], pads[::-1]) for count in pair])
        x_grad = x_grad.permute(0, 2, 3, 1) if is_last else x_grad
    return x_grad, filter_grad


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, band: Any, scale: float | None, dropout: float
) -> Tensor:
    """`band` is the first query's position, and how far before and after its own a query sees."""
    (first, left, right), queries, keys = band, q.shape[1], k.shape[1]
    if not q.numel() or not keys:
        return q.new_zeros(*q.shape[:3], v.shape[3]) + (q.sum() + k.sum() + v.sum()) * 0
    if mask is None and left == 0 <= first and right == math.inf and first + queries <= keys:
        # Read backwards, this is a causal mask, for which the kernels are fast.
        band = keys - first - queries, math.inf, 0
        return attend(q.flip(1), k[:, first:].flip(1), v[:, first:].flip(1), None, band, scale, dropout).flip(1)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    is_causal = mask is None and right == 0 <= first and left == math.inf and first + queries <= keys
    mask = mask if mask is None or mask.dtype == torch.bool else mask.to(q.dtype)
    if is_causal and first:
        from torch.nn.attention.bias import causal_lower_right

        k, v, mask = (
            k[:, :, : first + queries],
            v[:, :, : first + queries],
            causal_lower_right(queries, first + queries),
        )
    elif not is_causal and min(left, right) < math.inf:
        seen = torch.ones(queries, keys, dtype=torch.bool, device=q.device)
        seen = seen.tril_(int(min(first + right, keys))).triu_(int(max(first - left, -queries)))
        mask = seen if mask is None else mask & seen if mask.dtype == torch.bool else mask.masked_fill(~seen, -math.inf)
    if q.is_cuda and mask is not None:
        # The GPU's kernel for masks has no grouped heads.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    options = {"is_causal": is_causal and not first, "scale": scale, "enable_gqa": k.shape[1] != q.shape[1]}
    return F.scaled_dot_product_attention(q, k, v, mask, dropout, **options).transpose(1, 2)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    band: Any,
    scale: Any,
    dropout: float = 0.0,
    random: Any = None,
) -> Any:
    """Autograd records this one call, so that PyTorch picks the device's best kernel. The record goes to backward."""
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    if random is not None:
        default = torch.cuda.default_generators[q.device.index] if q.is_cuda else torch.default_generator
        state = default.get_state()
        default.manual_seed(random.initial_seed())
        try:
            return attention(q, k, v, mask, band, scale, dropout)
        finally:
            default.set_state(state)
    with torch.enable_grad():
        out = attend(inputs[0], inputs[1], inputs[2], mask, band, scale, dropout)
    return out.detach(), (out, inputs)


def attention_grad(record: Any, out_grad: Tensor) -> Any:
    # A schedule may ask twice, for the inputs and for the weights. The record goes when its last name does.
    return torch.autograd.grad(record[0], record[1], out_grad, retain_graph=True)


def by_expert(ids: Tensor, first: int, count: int) -> list[tuple[int, Tensor]]:
    """The rows of each expert that has any."""
    shifted = torch.where(ids < 0, 0, ids - first + 1).flatten()
    sizes = shifted.bincount(minlength=count + 1).tolist()
    if len(sizes) > count + 1:
        raise IndexError(f"there is no expert {first + len(sizes) - 2}")
    return [(expert, rows) for expert, rows in enumerate(shifted.argsort(stable=True).split(sizes)[1:]) if len(rows)]


def activated(parts: Tensor, activation: str, count: int) -> Tensor:
    first, *rest = parts.tensor_split(count, -1)
    gate = F.gelu(first, approximate="tanh") if activation == "gelu_tanh" else getattr(F, activation)(first)
    return gate * rest[0] if rest else gate


def expert_ffn(x: Tensor, ids: Tensor, up: Tensor, down: Tensor | None, activation: str, first_expert: int) -> Tensor:
    x, out = rows_of(x), x.new_zeros(ids.numel(), up.shape[2] if down is None else down.shape[1])
    for expert, rows in by_expert(ids, first_expert, len(up)):
        parts = x[rows] @ rows_of(up[expert]).T
        out[rows] = parts if down is None else activated(parts, activation, up.shape[1]) @ down[expert].T
    return out.reshape(*ids.shape, out.shape[1])


def expert_ffn_grad(
    x: Tensor, ids: Tensor, up: Tensor, down: Tensor | None, out_grad: Tensor, activation: str, first_expert: int
) -> Any:
    x_grad, up_grad = rows_of(x).new_zeros(rows_of(x).shape), up.new_zeros(up.shape)
    down_grad, inputs, grads = None if down is None else down.new_zeros(down.shape), rows_of(x), rows_of(out_grad)
    for expert, rows in by_expert(ids, first_expert, len(up)):
        own, grad, weight = inputs[rows], grads[rows], rows_of(up[expert])
        if down is not None and down_grad is not None:
            with torch.enable_grad():
                parts = (own @ weight.T).requires_grad_()
                inner = activated(parts, activation, up.shape[1])
            down_grad[expert] = grad.T @ inner.detach()
            (grad,) = torch.autograd.grad(inner, parts, grad @ down[expert])
        x_grad[rows], up_grad[expert] = grad @ weight, (grad.T @ own).reshape(up.shape[1:])
    return x_grad.reshape(x.shape), up_grad, down_grad


def uniform(shape: Shape, min: float, max: float, dtype: torch.dtype, random: torch.Generator) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=random.device).uniform_(min, max, generator=random)


def gaussian(shape: Shape, mean: float, std: float, dtype: torch.dtype, random: torch.Generator) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=random.device).normal_(mean, std, generator=random)


def truncated_gaussian_random(
    shape: Shape, mean: float, std: float, a: float, b: float, dtype: torch.dtype, random: torch.Generator
) -> Tensor:
    # Probabilities are precise only in the lower tail, so a range above the mean is drawn mirrored.
    scale = -std if a > mean else std
    low, high = sorted(math.erfc((mean - bound) / scale / math.sqrt(2)) / 2 for bound in (a, b))
    return (mean + scale * torch.special.ndtri(uniform(shape, low, high, torch.float64, random))).clamp_(a, b).to(dtype)


def dropout_grad(mask: Tensor | None, out_grad: Tensor, p: float, is_test: bool, mode: str) -> Tensor:
    upscales = mode == "upscale_in_train"
    if is_test or mask is None:
        return out_grad * (1 if upscales else 1 - p)
    return torch.where(mask.view(torch.bool), out_grad, 0).mul_(1 / (1 - p) if upscales and p < 1 else 1)


def dropout(x: Tensor, p: float, is_test: bool, mode: str, random: torch.Generator) -> Any:
    mask = torch.empty(x.shape, dtype=torch.uint8, device=x.device).bernoulli_(
        1 if is_test else 1 - p, generator=random
    )
    return dropout_grad(mask, x, p, is_test, mode), mask


def fused_dropout_add(x: Tensor, y: Tensor, p: float, is_test: bool, mode: str, random: torch.Generator) -> Any:
    return dropout(x, p, is_test, mode, random)[0].add_(y), torch.tensor([random.initial_seed(), 0])


def fused_dropout_add_grad(seed_offset: Tensor, out_grad: Tensor, p: float, is_test: bool, mode: str) -> Any:
    random = torch.Generator(out_grad.device).manual_seed(int(seed_offset[0]))
    return dropout(out_grad, p, is_test, mode, random)[0], out_grad.clone()


def sgd_(
    param: Tensor, learning_rate: Tensor, grad: Tensor, master_param: Tensor | None, multi_precision: bool
) -> None:
    exact = master_param if multi_precision and master_param is not None else param
    exact.sub_(wide(grad) * learning_rate.reshape(()))
    param.copy_(exact)


def momentum_(
    param: Tensor,
    grad: Tensor,
    velocity: Tensor,
    learning_rate: Tensor,
    master_param: Tensor | None,
    mu: float,
    use_nesterov: bool,
    regularization_method: str,
    regularization_coeff: float,
    multi_precision: bool,
    rescale_grad: float,
) -> None:
    exact = master_param if multi_precision and master_param is not None else param
    grad = wide(grad) if rescale_grad == 1 else wide(grad) * rescale_grad
    grad = grad.add(exact, alpha=regularization_coeff) if regularization_method else grad
    velocity.mul_(mu).add_(grad)
    sgd_(
        param, learning_rate, grad.add(velocity, alpha=mu) if use_nesterov else velocity, master_param, multi_precision
    )


def counts_steps(powers: Sequence[Tensor], betas: Sequence[float], known: dict[int, bool]) -> bool:
    """Whether both are the same whole power of their betas, which is all that the fused kernel can be told."""
    if id(powers[0]) not in known:
        first, second = map(float, powers)
        steps = round(math.log(second, betas[1])) if 0 < second < 1 and 0 < betas[1] < 1 else 0
        pairs = zip((first, second), betas)
        known[id(powers[0])] = steps > 0 and all(
            math.isclose(1 - x, 1 - beta**steps, rel_tol=1e-4) for x, beta in pairs
        )
    return known[id(powers[0])]


def adamw_(
    param: Tensor,
    grad: Tensor,
    learning_rate: Tensor,
    moment1: Tensor,
    moment2: Tensor,
    moment2_max: Tensor | None,
    beta1_pow: Tensor,
    beta2_pow: Tensor,
    master_param: Tensor | None,
    skip_update: Tensor | None,
    beta1: float,
    beta2: float,
    epsilon: float,
    known: dict[int, bool] | None,
    multi_precision: bool = False,
    use_global_beta_pow: bool = False,
    amsgrad: bool = False,
    lr_ratio: float = 1.0,
    coeff: float = 0.01,
    with_decay: bool = False,
) -> None:
    exact = master_param if multi_precision and master_param is not None else param
    rate, decay = (
        learning_rate.reshape(()) if lr_ratio == 1 else learning_rate.reshape(()) * lr_ratio,
        coeff * with_decay,
    )
    state = [exact, moment1, moment2, *([moment2_max] if amsgrad and moment2_max is not None else [])]
    is_alike = all(part.dtype == exact.dtype and part.is_contiguous() for part in state) and exact.numel()
    if is_alike and known is not None and counts_steps((beta1_pow, beta2_pow), (beta1, beta2), known):
        steps = beta2_pow.reshape(()).log().div_(math.log(beta2)).round_().float()
        skips = None if skip_update is None else skip_update.reshape(()).float()
        tensors = [exact], [grad.to(exact.dtype).contiguous()], [moment1], [moment2], state[3:], [steps]
        options: Any = {"beta1": beta1, "beta2": beta2, "eps": epsilon, "amsgrad": amsgrad, "maximize": False}
        torch._fused_adamw_(*tensors, lr=rate.float(), weight_decay=decay, found_inf=skips, **options)
    elif skip_update is None or not skip_update.item():
        moment1.copy_(wide(moment1) * beta1 + wide(grad) * (1 - beta1))
        moment2.copy_(wide(moment2) * beta2 + wide(grad).square() * (1 - beta2))
        second = wide(state[-1].copy_(torch.maximum(state[-1], moment2)) / (1 - beta2_pow.reshape(())))
        exact.copy_(
            wide(exact) * (1 - rate * decay) - rate / (1 - beta1_pow.reshape(())) * moment1 / (second.sqrt() + epsilon)
        )
    param.copy_(exact)
    for power, beta in () if use_global_beta_pow else ((beta1_pow, beta1), (beta2_pow, beta2)):
        power.mul_(beta) if skip_update is None else power.copy_(
            torch.where(skip_update.reshape(()), power, power * beta)
        )


def check_finite_and_unscale_(x: Sequence[Tensor], scale: Tensor) -> Any:
    is_finite = torch.stack([scale.new_ones((), dtype=torch.bool), *(member.isfinite().all() for member in x)])
    for member in x:
        member.mul_(1 / scale.reshape(()))
    return ~is_finite.all().reshape(1)


def update_loss_scaling_(
    x: Sequence[Tensor],
    found_infinite: Tensor,
    prev_loss_scaling: Tensor,
    in_good_steps: Tensor,
    in_bad_steps: Tensor,
    stop_update: int,
    incr_every_n_steps: int,
    decr_every_n_nan_or_inf: int,
    incr_ratio: float,
    decr_ratio: float,
) -> None:
    overflowed, scale = found_infinite.reshape(()), prev_loss_scaling
    for member in x:
        member.masked_fill_(overflowed, 0)
    if not stop_update:
        good, bad = in_good_steps.add_(1).mul_(~overflowed), in_bad_steps.add_(1).mul_(overflowed)
        shrinks, grows = overflowed & (bad == decr_every_n_nan_or_inf), ~overflowed & (good == incr_every_n_steps)
        larger = torch.where(grows & (scale * incr_ratio).isfinite(), scale * incr_ratio, scale)
        scale.copy_(torch.where(shrinks, (scale * decr_ratio).clamp(min=1), larger))
        good.mul_(~grows)
        bad.mul_(~shrinks)
