import numpy as np
from op_inputs import Inputs, case, native

make = Inputs(17)
normal, whole = make.normal, make.whole


def distribution(*shape, axis=-1):
    weights = make.positive(*shape)
    return weights / weights.sum(axis, keepdims=True)


def cross_entropy(input, label, paddle=native, **attrs):
    return case("cross_entropy_with_softmax", "input", paddle, input=input, label=label, **attrs)


CASES = [
    cross_entropy(normal(3, 5, 7), whole(3, 5, 1, low=0, high=7)),
    case("c_softmax_with_cross_entropy", paddle=None, input=normal(4, 5, 12), label=whole(4, 5, 1, low=0, high=12)),
    cross_entropy(normal(5, 3), whole(5, 1, dtype="int32", low=0, high=3)),
    cross_entropy(normal(3, 7, 5), whole(3, 1, 5, low=0, high=7), axis=1),
    cross_entropy(normal(5, 3, 2), whole(1, 3, 2, low=0, high=5), axis=-3),
    cross_entropy(normal(5, 8), np.array([[7], [-100], [0], [-100], [4]])),
    cross_entropy(normal(5, 8), np.array([[7], [2], [0], [2], [4]]), ignore_index=2),
    cross_entropy(normal(7), np.array([4])),
    cross_entropy(normal(3, 8, dtype="float64") * 5 + 1000, whole(3, 1, low=0, high=8)),
    cross_entropy(normal(0, 5), whole(0, 1)),
    cross_entropy(normal(3, 8, dtype="bfloat16"), whole(3, 1, low=0, high=8), None),
    cross_entropy(normal(5, 7), distribution(5, 7), soft_label=True),
    cross_entropy(normal(3, 5, 2), distribution(3, 5, 2, axis=1), soft_label=True, axis=1),
    cross_entropy(distribution(5, 7), whole(5, 1, low=0, high=7), use_softmax=False),
    cross_entropy(distribution(5, 7), distribution(5, 7), soft_label=True, use_softmax=False),
]
