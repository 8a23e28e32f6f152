import numpy as np
from op_inputs import Inputs, case

make = Inputs(22)
normal = make.normal


def formula(q, k=None, v=None, sin=None, cos=None, position_ids=None, **attrs):
    """Paddle has no CPU kernel. This one multiplies by a matrix that turns each pair."""
    import paddle

    order = [1, 0, 2, 3] if attrs.get("time_major") else [0, 1, 2, 3]
    length, width = q.shape[order[1]], (q if sin is None else sin).shape[-1]
    if sin is None:
        angles = np.arange(length)[:, None] / attrs["rotary_emb_base"] ** (np.arange(0, width, 2) / width).repeat(2)
        sin, cos = (paddle.to_tensor(f(angles), q.dtype) for f in (np.sin, np.cos))
    ids = paddle.arange(length)[None] if position_ids is None else position_ids
    sin, cos = (table.reshape([-1, width])[ids].unsqueeze(2).transpose(order) for table in (sin, cos))
    blocks = np.eye(width // 2), np.array([[0, 1], [-1, 0]])
    turn = paddle.to_tensor(np.kron(*blocks[:: 1 if attrs.get("use_neox_rotary_style", True) else -1]), q.dtype)

    def rotated(x):
        out = x[..., :width] * cos + (x[..., :width] @ turn) * sin
        return out if width == x.shape[3] else paddle.concat([out, x[..., width:]], 3)

    return [None if x is None else rotated(x) for x in (q, k, v)]


def rotary(differentiate="q", paddle=formula, table=None, **arguments):
    tables = {"sin": normal(*table), "cos": normal(*table)} if table else {}
    return case("fused_rotary_position_embedding", differentiate, paddle, **tables, **arguments)


IDS = make.whole(3, 5, low=0, high=7)
CASES = [
    rotary(q=normal(3, 5, 4, 6), k=normal(3, 5, 2, 6), v=normal(3, 5, 2, 6), rotary_emb_base=50.0),
    rotary(q=normal(5, 3, 4, 6), rotary_emb_base=9.0, time_major=True),
    rotary(q=normal(3, 5, 4, 6), k=normal(3, 5, 1, 6), table=(5, 6), use_neox_rotary_style=False),
    rotary(q=normal(5, 3, 3, 6), v=normal(5, 3, 3, 6), table=(1, 5, 1, 4), time_major=True),
    rotary(q=normal(3, 5, 2, 8), table=(1, 7, 1, 6), position_ids=IDS, use_neox_rotary_style=False),
    rotary(q=normal(5, 3, 4, 6), k=normal(5, 3, 2, 6), table=(7, 6), position_ids=IDS, time_major=True),
    rotary("q k", None, q=normal(3, 5, 4, 6, dtype="bfloat16"), k=normal(3, 5, 1, 6, dtype="bfloat16")),
]
