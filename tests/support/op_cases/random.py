"""Paddle draws other numbers, so it is compared only where nothing is drawn. `test_random.py` covers the rest."""

import numpy as np
from op_inputs import Inputs, case

normal = Inputs(15).normal


def paddle_dropout(x, p, mode, is_test=False):
    import paddle

    return paddle._C_ops.dropout(x, None, p, is_test, mode, 0, False)


CASES = [
    case("uniform", paddle=None, shape=[3, 5, 7], min=-1.0, max=2.0),
    case("uniform", paddle=None, shape=[], min=0.0, max=1.0, seed=3, dtype="float64"),
    case("uniform", paddle=None, shape=[0, 3], min=0.0, max=1.0),
    case("gaussian", paddle=None, shape=[5, 7], mean=1.0, std=0.5),
    case("gaussian", paddle=None, shape=[7, 3], seed=5, dtype="bfloat16"),
    case("truncated_gaussian_random", paddle=None, shape=[5, 3], std=0.5, a=-0.25, b=1.0),
    case("truncated_gaussian_random", paddle=None, shape=[0, 3]),
    case("seed", paddle=None),
    case("seed", paddle=None, seed=7),
    case("dropout", "x", None, x=normal(3, 5, 7), p=0.25, mode="upscale_in_train"),
    case("dropout", "x", None, x=normal(5, 7), p=0.5, fix_seed=True, seed=3),
    case("dropout", "x", None, x=normal(5, 7), seed_tensor=np.array([11], np.int32), p=0.5),
    case("dropout", "x", None, x=normal(), p=0.5),
    case("dropout", "x", None, x=normal(0, 3), p=0.5),
    case("fused_dropout_add", "x y", None, x=normal(3, 5, 7), y=normal(3, 5, 7), p=0.25, mode="upscale_in_train"),
]
for mode in ("upscale_in_train", "downgrade_in_infer"):
    CASES.append(case("dropout", "x", paddle_dropout, x=normal(5, 3), p=0.25, mode=mode, is_test=True))
    CASES += [case("dropout", "x", paddle_dropout, x=normal(5, 3), p=p, mode=mode) for p in (0.0, 1.0)]
