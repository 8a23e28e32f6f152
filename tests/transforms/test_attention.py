"""Fused attention: its memory, its relatives, and finding it where it is written out."""

import numpy as np
import pytest

from pir_opt import api
from pir_opt.dialects.opdef.emit import Emitter
from pir_opt.dialects.pir.module import new_module

normal = np.random.default_rng(0).standard_normal


def reference(q, k, v, seen, scale=None):
    scores = np.einsum("bshd,bthd->bhst", q, k) * (scale or q.shape[-1] ** -0.5)
    weights = np.where(seen, np.exp(scores), 0)
    return np.einsum("bhst,bthd->bshd", weights / weights.sum(-1, keepdims=True), v)


def ran(op, operands, attrs, shape):
    """An op that may have no definition, on arrays or nulls."""
    b, feeds = Emitter(), {f"x{i}": x for i, x in enumerate(operands) if x is not None}
    values = [
        b.raw("pir.null", [], [None]).results[0]
        if x is None
        else b.data(name=f"x{i}", shape=x.shape, dtype=x.dtype.name)
        for i, x in enumerate(operands)
    ]
    out = b.raw(f"pd_op.{op}", values, [api.Spec(shape, "float64")], attrs).results[0]
    b.raw("pir.shadow_output", [out], [], {"output_name": "y"})
    return api.run(new_module(b.ops), feeds={name: x[None] for name, x in feeds.items()})["y"][0]


Q, K, V = normal((3, 2, 6, 2, 4))
ROWS, COLUMNS = np.indices((6, 6))
BOUNDS = np.int32([[3, 5, 0, 0], [2, 3, 0, 1], [4, 6, 1, 2], [6, 6, 0, 2], [5, 6, 2, 3], [6, 6, 1, 4]])
BELOW, ABOVE = ((BOUNDS[:, i] <= ROWS) & (BOUNDS[:, i + 1] > ROWS) for i in (0, 2))
V3 = {"softmax_scale": 0.3, "is_causal": True, "window_size_left": 2, "window_size_right": -1, "softcap": 0.0}
EFFICIENT = {"causal": True, "dropout_p": 0.0, "scale": -1.0, "is_test": False}


@pytest.mark.parametrize(
    ("op", "operands", "attrs", "seen"),
    [
        ("flash_attn_qkvpacked", [np.stack([Q, K, V], 2), None, None], {"causal": True}, ROWS >= COLUMNS),
        ("flash_attn_v3", [Q, K, V, *[None] * 4], V3, (ROWS >= COLUMNS) & (ROWS - COLUMNS <= 2)),
        ("memory_efficient_attention", [Q, K, V, *[None] * 5], EFFICIENT, ROWS >= COLUMNS),
        ("flashmask_attention", [Q, K, V, BOUNDS[None, None], None], {}, ~BELOW & ~ABOVE),
        (
            "flashmask_attention",
            [Q, K, V, BOUNDS[None, None, :, :2], None],
            {"causal": True},
            ~BELOW & (ROWS >= COLUMNS),
        ),
        (
            "flashmask_attention",
            [Q, K, V, BOUNDS[None, None, :, ::3], None],
            {},
            (BOUNDS[:, 0] > ROWS) & (BOUNDS[:, 3] <= ROWS),
        ),
    ],
)
def test_a_relative_attends_to_the_keys_that_paddle_documents(op, operands, attrs, seen):
    expected = reference(Q, K, V, seen, attrs.get("softmax_scale"))
    np.testing.assert_allclose(ran(op, operands, attrs, Q.shape), expected, 1e-6)


def test_sequences_that_lie_end_to_end_do_not_see_each_other():
    starts = np.int32([0, 2, 6])
    actual = ran(
        "flash_attn_unpadded",
        [Q[0], K[0], V[0], starts, starts, None, None],
        {"scale": 0.5, "causal": True},
        Q.shape[1:],
    )
    np.testing.assert_allclose(actual, reference(Q, K, V, (ROWS >= COLUMNS) & ((ROWS < 2) == (COLUMNS < 2)))[0], 1e-6)


def written_out(length, dropout=0.0):
    b = api.Builder({"dp": 2})
    x = b.input("x", [2, 2, length, 4], [api.Shard(0)])
    q = x @ b.parameter("w", [4, 4])
    hidden = b.op("triu", b.op("full", shape=[length, length], dtype="float32", value=-1e9), diagonal=1)
    weights = b.softmax(b.matmul(q, x, transpose_y=True) * 0.5 + hidden)
    weights = b.op("dropout", weights, None, dropout, mode="upscale_in_train")[0]
    b.output("loss", b.tanh(weights @ q).mean())
    return b.build()


def test_fusing_keeps_the_numbers_and_even_the_dropout():
    module, params, feeds = written_out(300, 0.3), {"w": normal((4, 4))}, {"x": normal((1, 2, 2, 300, 4))}
    fused = api.lower(api.transform(module, api.FuseAttention(), api.Backward()))
    assert "softmax(" not in api.to_text(fused) and "triu" not in api.to_text(fused)
    expected, actual = api.run(api.transform(module, api.Backward()), params, feeds), api.run(fused, params, feeds)
    for name in ("loss", "w@GRAD"):
        np.testing.assert_allclose(actual[name], expected[name], 1e-4, 1e-7)


def test_memory_is_linear_in_the_sequence_and_causal_attention_does_half_the_work():
    short, long = (api.transform(written_out(n), api.FuseAttention(), api.Backward()) for n in (1024, 4096))
    assert api.report(long).peak_bytes <= 4 * api.report(short).peak_bytes
    whole = api.transform(written_out(4096), api.Backward())
    fused, plain = (api.report(step).to_dict()["ranks"][0]["flops"] for step in (long, whole))
    assert fused < 0.6 * plain
