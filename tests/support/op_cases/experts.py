from op_inputs import Inputs, case

make = Inputs(13)
normal = make.normal


def by_formula(x, ids, up, down=None, activation="silu"):
    """Paddle has no such op. Every expert takes every row."""
    import paddle

    f = paddle.nn.functional
    parts = paddle.einsum("tkh,epfh->ptkef", x, up)
    y = parts[0]
    if down is not None:
        y = f.gelu(y, True) if activation == "gelu_tanh" else getattr(f, activation)(y)
        y = paddle.einsum("tkef,ehf->tkeh", y * parts[1] if len(parts) > 1 else y, down)
    return (y * (ids[..., None] == paddle.arange(len(up))).astype(y.dtype)[..., None]).sum(2)


def routed(parts, experts=12, width=3, **rest):
    ids = make.whole(12, 2, low=-1, high=experts)
    tensors = {"x": normal(12, 2, width), "ids": ids, "up": normal(experts, parts, 4, width) / 2}
    return case("pir.expert_ffn", "x up" + " down" * ("down" in rest), by_formula, **tensors, **rest)


CASES = [
    routed(2, down=normal(12, 5, 4)),
    routed(2, 4, down=normal(4, 3, 4), activation="gelu_tanh"),
    *(routed(1, down=normal(12, 3, 4), activation=name) for name in ("relu", "gelu")),
    routed(1),
    # Rows of 16 bytes suit PyTorch's grouped product.
    routed(2, width=4, down=normal(12, 8, 4)),
]
