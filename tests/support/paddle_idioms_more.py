"""More idioms, in the form of ../shared/paddle_idioms.py: x and y are [4, 6, 8], and ids is [4, 6], below 6."""

import math

import paddle
import paddle.nn.functional as F

ACTIVATIONS = (
    "elu celu selu relu6 hardsigmoid hardtanh mish log_sigmoid softsign tanhshrink softshrink hardshrink swish"
)
MATH = "expm1 sinh cosh tan floor ceil sign neg"


def image(x):
    return x.reshape([4, 2, 4, 6])


def volume(x):
    return x.reshape([4, 2, 3, 4, 2])


def filters(x, *shape):
    return x.mean(0).flatten().tile([4])[: math.prod(shape)].reshape(shape)


def assigned_slices(x, y, ids):
    z = paddle.zeros([4, 6, 8])
    z[:, 1:] = x[:, :-1]
    z[:, 0] = 1.0
    z[:, :, ::2] += y[:, :, 1::2] * x[:, :, :4]
    z[:, None, -1, 5:1:-2] = x[0, 0, :2]
    return z * z


def assigned_elements(x, y, ids):
    z = x.clone()
    z[paddle.arange(4), ids[:, 0] - 6] = x[:, 0] * 2
    z[:, some_rows(ids)] = x[:, :4].sin()
    z[y > 1] = 0.0
    z[ids == 1] = x[0, 1]
    return z


def some_rows(ids):
    return paddle.argsort(ids[0], stable=True)[:4]


def joined(*parts):
    return paddle.concat([part.astype("float32").flatten(1) for part in parts], 1)


IDIOMS = {
    **{name: lambda x, y, ids, name=name: getattr(F, name)(3 * x) for name in ACTIVATIONS.split()},
    **{name: lambda x, y, ids, name=name: getattr(paddle, name)(x / 4) * x for name in MATH.split()},
    **{name: lambda x, y, ids, name=name: getattr(paddle, name)(x * x + 0.1) for name in ("log1p", "log2", "log10")},
    "prelu": lambda x, y, ids: F.prelu(x, x.mean([0, 2])),
    "logit": lambda x, y, ids: paddle.logit(F.sigmoid(x), 0.2),
    "lerp": lambda x, y, ids: paddle.lerp(x, y, F.sigmoid(x)),
    "addmm": lambda x, y, ids: paddle.addmm(x[:, 0], x[:, 1, :6], y[0], 0.5, 2.0),
    "dot": lambda x, y, ids: paddle.dot(x[:, 0], y[:, 1]),
    "outer": lambda x, y, ids: paddle.outer(x[:, 0, 0], y[0, 0]),
    "einsum_three": lambda x, y, ids: paddle.einsum("bij,bik,bl->bkl", x, y, x[:, 0]),
    "einsum_dots": lambda x, y, ids: paddle.einsum("...d,...d->...", x, y),
    "amax": lambda x, y, ids: x.amax(1) + x.amin(1),
    "norms": lambda x, y, ids: sum(paddle.linalg.norm(x, p, -1) for p in (1, 3, float("inf"))),
    "frobenius": lambda x, y, ids: paddle.linalg.norm(x, "fro", [1, 2]),
    "var": lambda x, y, ids: x.var([0, 2]),
    "remainder": lambda x, y, ids: x * (ids % 4 - (ids - 3) // 2).astype("float32").unsqueeze(-1),
    "unstack": lambda x, y, ids: paddle.stack(paddle.unstack(x, axis=-1)[::-1], axis=1),
    "smallest": lambda x, y, ids: paddle.topk(x, 3, axis=1, largest=False)[0],
    "argsort": lambda x, y, ids: paddle.take_along_axis(x, paddle.argsort(y, axis=1), axis=1),
    "add_along_axis": lambda x, y, ids: paddle.put_along_axis(
        y, ids.unsqueeze(-1).tile([1, 1, 2]), x[..., :2], -1, "add"
    ),
    "index_add": lambda x, y, ids: paddle.index_add(y, ids[0], 1, x),
    "index_sample": lambda x, y, ids: paddle.index_sample(x[:, 0], ids),
    "scatter_nd_add": lambda x, y, ids: paddle.scatter_nd_add(y[0], ids.unsqueeze(-1), x),
    "invert": lambda x, y, ids: paddle.where(~(y > 0) & (x > y) ^ (x > 1), x, y),
    "circular": lambda x, y, ids: (
        F.pad(image(x), [1, 2, 2, 0], mode="circular")
        + F.pad(image(x), [1, 2, 2, 0], mode="replicate")
        + F.pad(image(x), [1, 2, 2, 0], value=2.0)
    ),
    "nearest": lambda x, y, ids: F.interpolate(image(x), size=[7, 9]),
    "aligned": lambda x, y, ids: F.interpolate(image(x), size=[7, 4], mode="bilinear", align_corners=True),
    "avg_pool": lambda x, y, ids: (
        F.avg_pool2d(image(x), 3, 2, 1, ceil_mode=True)
        + F.avg_pool2d(image(x), 3, 2, 1, ceil_mode=True, exclusive=False)
    ),
    "adaptive_max_pool": lambda x, y, ids: F.adaptive_max_pool2d(image(x), [3, 4]),
    "pixel_shuffle": lambda x, y, ids: F.pixel_shuffle(x.reshape([4, 8, 2, 3]), 2),
    "channel_shuffle": lambda x, y, ids: F.channel_shuffle(x.reshape([4, 6, 2, 4]), 2),
    "conv": lambda x, y, ids: F.conv2d(image(x), filters(x, 4, 1, 3, 2), None, 2, [1, 2], [1, 2], 2),
    "conv_same": lambda x, y, ids: F.conv2d(
        x.reshape([4, 4, 6, 2]), filters(x, 3, 2, 2, 3), None, 2, "SAME", data_format="NHWC"
    ),
    "conv3d": lambda x, y, ids: joined(
        F.conv3d(volume(x), filters(x, 4, 1, 2, 3, 2), None, [2, 1, 1], [1, 1, 0], [2, 1, 1], 2),
        F.conv3d(volume(x), filters(x, 3, 2, 2, 2, 2), None, 2, "SAME", data_format="NDHWC"),
        F.conv3d_transpose(volume(x), filters(x, 2, 3, 2, 2, 2), None, [2, 1, 2], [1, 0, 0]),
    ),
    "pool3d": lambda x, y, ids: joined(
        F.max_pool3d(volume(x), 2, 1),
        F.avg_pool3d(volume(x), [3, 2, 2], 2, [1, 0, 1], ceil_mode=True),
        F.avg_pool3d(volume(x), 2, 1, 1, exclusive=False, data_format="NDHWC"),
        F.adaptive_avg_pool3d(volume(x), [2, 3, 1]),
        F.adaptive_max_pool3d(volume(x), [2, 3, 1]),
    ),
    "conv1d": lambda x, y, ids: F.conv1d(x, filters(x, 6, 1, 3), padding=1, groups=6),
    "conv_transpose": lambda x, y, ids: F.conv2d_transpose(image(x), filters(x, 2, 3, 3, 2), None, 2, 1, 1, 1, 2),
    "instance_norm": lambda x, y, ids: F.instance_norm(image(x), weight=y[0, :2, 1], bias=y[0, :2, 0]),
    "bce": lambda x, y, ids: F.binary_cross_entropy(F.sigmoid(x), F.sigmoid(y)),
    "log_loss": lambda x, y, ids: F.log_loss(F.sigmoid(x[:, 0, :1]), F.sigmoid(y[:, 0, :1])),
    "attention": lambda x, y, ids: F.scaled_dot_product_attention(
        *(t.reshape([4, 6, 2, 4]) for t in (x, y, x)), is_causal=True
    ),
    "assigned_slices": assigned_slices,
    "assigned_elements": assigned_elements,
    "scatter": lambda x, y, ids: (
        paddle.scatter(x[0], some_rows(ids), x[1, :4]) * paddle.scatter(x[2], ids[0], x[3], overwrite=False)
    ),
    "index_put": lambda x, y, ids: (
        paddle.index_put(x, (paddle.arange(4), ids[:, 0]), x[:, 0], True)
        * paddle.index_put(x, ((paddle.arange(6) < 3).tile([4, 1]),), x[:2].flatten(0, 1), True)
        + paddle.index_fill(x, some_rows(ids), 1, 2.0)
    ),
    "picks": lambda x, y, ids: joined(
        paddle.repeat_interleave(x, paddle.to_tensor([1, 0, 2, 3, 1, 1]), 1, output_size=8),
        *paddle.kthvalue(x, 2),
        *paddle.median(x, 1, mode="min"),
        paddle.median(x, -1, keepdim=True),
        paddle.median(x) * x,
        paddle.crop(x, [4, 2, 2], [0, 1, 1]),
        paddle.searchsorted(paddle.sort(y.round()), y.flip(1).round()),
        paddle.bucketize(y.round(), paddle.to_tensor([-1.0, 0, 1]), right=True),
        F.sequence_mask(ids, 8),
    ),
    "diagonals": lambda x, y, ids: joined(
        paddle.diagonal(x, -2, 2, 1),
        paddle.diag_embed(x, -1, 3, 1),
        paddle.trace(x, 1, 1, 2)[:, None],
        paddle.diagonal_scatter(y, x[..., 0], 0, 1, 2),
        x @ (paddle.diag(x[0, 0, 1:], -1, 2.0) + paddle.eye(8)),
    ),
    "scans": lambda x, y, ids: joined(
        paddle.cumprod(x, 1),
        paddle._C_ops.cumprod(x, 2, True, True),
        paddle.logcumsumexp(x, 1),
        paddle.cummax(x, 1)[0],
        paddle.cummin(y.round(), -1)[1],
    ),
    "rounding": lambda x, y, ids: x * (y.round(1) + y.trunc() + (ids.astype("float32") / 2 - 1).round()[..., None]),
    "inverse_functions": lambda x, y, ids: joined(
        paddle.atan2(x, y), x.asinh(), (x / 9).asin(), (x / 9).acos(), (x / 9).atanh(), (x * x + 1.1).acosh()
    ),
    "signs": lambda x, y, ids: joined(
        x.fmax(y), x.fmin(y), x.copysign(y), y.round().heaviside(y), x.isclose(y, 0.5), x.stanh(), F.thresholded_relu(x)
    ),
    "products": lambda x, y, ids: joined(
        paddle.kron(x[:, 0], y[0, :1, :2]),
        paddle.cross(x[..., :3], x[..., 3:6]),
        paddle.baddbmm(x, x[..., :6], y),
        paddle.linalg.multi_dot([x[:, 0], x[0].T, x[1]]),
        F.bilinear(x[:, 0], x[:, 1], x[0, :1, None] * y[0, 0, :, None]),
        x * paddle.dist(x, y) / 20 + paddle.add(*paddle.meshgrid(x[0, :, 0], x[0, 0])),
    ),
    "patches": lambda x, y, ids: joined(
        F.unfold(image(x), [2, 3], [1, 2], [1, 2, 0, 1], [2, 1]),
        F.pixel_unshuffle(image(x), 2),
        F.pixel_unshuffle(x.reshape([4, 4, 6, 2]), 2, "NHWC"),
        F.maxout(image(x), 3, -1),
        F.interpolate(image(x), size=[7, 4], mode="bicubic"),
    ),
}
