import numpy as np
from op_inputs import Inputs, case

make = Inputs(12)
normal = make.normal


def by_formula(q, k, v, attn_mask=None, causal=False, softmax_scale=None, query_offset=None, **more):
    """Paddle has no CPU kernel."""
    import paddle

    sink = None
    if more.get("has_sink"):
        q, sink = q[..., :-1], q[..., -1:].transpose([0, 2, 1, 3])
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = paddle.einsum("bshd,bthd->bhst", q, k) * (softmax_scale or q.shape[3] ** -0.5)
    scores = more["soft_cap"] * paddle.tanh(scores / more["soft_cap"]) if "soft_cap" in more else scores
    first = k.shape[1] - q.shape[1] if query_offset is None else query_offset
    ones = np.ones(scores.shape[2:], bool)
    seen = np.tril(ones, first + (0 if causal else more.get("window_size_right", 999)))
    seen = paddle.to_tensor(seen & np.triu(ones, first - more.get("window_size_left", 999)))
    if attn_mask is not None and attn_mask.dtype == paddle.bool:
        seen = seen & attn_mask
    elif attn_mask is not None and attn_mask.dtype == paddle.int64:
        seen = seen & (attn_mask == attn_mask[..., first : first + q.shape[1]].transpose([0, 1, 3, 2]))
    elif attn_mask is not None:
        scores = scores + attn_mask
    seen = seen.astype(q.dtype)
    if sink is not None:
        weights = paddle.nn.functional.softmax(paddle.concat([scores + (seen - 1) * 1e9, sink], -1))
        return paddle.einsum("bhst,bthd->bshd", weights[..., :-1], v)
    if "mask_value" in more:
        return paddle.einsum(
            "bhst,bthd->bshd", paddle.nn.functional.softmax(scores + (1 - seen) * more["mask_value"]), v
        )
    return paddle.einsum("bhst,bthd->bshd", paddle.nn.functional.softmax(scores + (seen - 1) * 1e9) * seen, v)


def attention(queries=6, keys=6, groups=4, reference=by_formula, width=2, **rest):
    q = normal(3, queries, 4, 5 + rest.get("has_sink", False))
    tensors = {"q": q, "k": normal(3, keys, groups, 5), "v": normal(3, keys, groups, width)}
    return case("flash_attn", "q k v", reference, **tensors, **rest)


CASES = [
    attention(),
    attention(causal=True, groups=2),
    attention(causal=True, groups=1, window_size_left=2, softmax_scale=0.3),
    attention(4, 7, causal=True),
    attention(7, 4, causal=True),
    attention(4, 7, causal=True, query_offset=0, attn_mask=make.flags(3, 1, 1, 7)),
    attention(window_size_left=1, window_size_right=2, attn_mask=normal(1, 4, 6, 6), groups=2),
    attention(reference=None, dropout=0.4, causal=True, groups=2),
    attention(causal=True, groups=2, soft_cap=0.7, window_size_left=3),
    attention(causal=True, attn_mask=make.flags(3, 1, 1, 6), mask_value=-8.0),
    attention(4, 6, causal=True, attn_mask=make.whole(3, 1, 1, 6, low=0, high=3)),
    # With heads of one width, PyTorch has a kernel on the CPU.
    attention(width=5, causal=True, groups=2, attn_mask=make.flags(3, 1, 1, 6)),
    attention(4, 7, width=5, causal=True, window_size_left=2),
    attention(4, 7, width=5, window_size_left=0, query_offset=1, attn_mask=normal(3, 1, 4, 7)),
    attention(width=5, attn_mask=make.whole(3, 1, 1, 6, low=0, high=2)),
    attention(causal=True, groups=2, has_sink=True, window_size_left=2),
    attention(causal=True, has_sink=True, soft_cap=3.0, attn_mask=(np.arange(6) > 1).reshape(1, 1, 1, 6)),
]
