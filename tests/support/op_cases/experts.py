from op_inputs import Inputs, case

make = Inputs(13)
normal = make.normal


def by_formula(
    x, ids, up, down=None, up_bias=None, activation="silu", slope=1.0, limit=1e9, shift=0.0, interleaved=False
):
    """Paddle has no such op. Every expert takes every row."""
    import paddle

    f = paddle.nn.functional
    parts = paddle.einsum("tkh,epfh->ptkef", x, up)
    if up_bias is not None:
        parts = parts + up_bias.transpose([1, 0, 2])[:, None, None]
    if interleaved:
        parts = paddle.concat([parts[..., ::2], parts[..., 1::2]])
    y = parts[0].clip(max=limit)
    if down is not None:
        y = f.gelu(y, True) if activation == "gelu_tanh" else getattr(f, activation)(slope * y) / slope
        y = paddle.einsum("tkef,ehf->tkeh", y * (parts[1].clip(-limit, limit) + shift) if len(parts) > 1 else y, down)
    return (y * (ids[..., None] == paddle.arange(len(up))).astype(y.dtype)[..., None]).sum(2)


def routed(parts, experts=12, width=3, inner=4, **rest):
    ids = make.whole(12, 2, low=-1, high=experts)
    tensors = {"x": normal(12, 2, width), "ids": ids, "up": normal(experts, parts, inner, width) / 2}
    name = "pir.biased_expert_ffn" if "up_bias" in rest else "pir.expert_ffn"
    weights = [name for name in ("down", "up_bias") if name in rest]
    return case(name, " ".join(["x", "up", *weights]), by_formula, **tensors, **rest)


CASES = [
    routed(2, down=normal(12, 5, 4)),
    routed(2, 4, down=normal(4, 3, 4), activation="gelu_tanh"),
    *(routed(1, down=normal(12, 3, 4), activation=name) for name in ("relu", "gelu")),
    routed(1),
    # Rows of 16 bytes suit PyTorch's grouped product.
    routed(2, width=4, down=normal(12, 8, 4)),
    routed(2, down=normal(12, 5, 4), limit=0.5),
    routed(1, down=normal(12, 3, 4), up_bias=normal(12, 1, 4), slope=1.7),
    routed(2, down=normal(12, 3, 4), up_bias=normal(12, 2, 4), activation="gelu", shift=1.0),
    routed(
        1, 4, 4, 8, down=normal(4, 4, 4), up_bias=normal(4, 1, 8), interleaved=True, limit=0.7, slope=1.7, shift=1.0
    ),
]
