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


def filters(x, *shape):
    return x.mean(0).flatten().tile([4])[: math.prod(shape)].reshape(shape)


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
    "conv1d": lambda x, y, ids: F.conv1d(x, filters(x, 6, 1, 3), padding=1, groups=6),
    "conv_transpose": lambda x, y, ids: F.conv2d_transpose(image(x), filters(x, 2, 3, 3, 2), None, 2, 1, 1, 1, 2),
    "instance_norm": lambda x, y, ids: F.instance_norm(image(x), weight=y[0, :2, 1], bias=y[0, :2, 0]),
    "bce": lambda x, y, ids: F.binary_cross_entropy(F.sigmoid(x), F.sigmoid(y)),
    "log_loss": lambda x, y, ids: F.log_loss(F.sigmoid(x[:, 0, :1]), F.sigmoid(y[:, 0, :1])),
    "attention": lambda x, y, ids: F.scaled_dot_product_attention(
        *(t.reshape([4, 6, 2, 4]) for t in (x, y, x)), is_causal=True
    ),
}
