import numpy as np
from op_inputs import Inputs, case

make = Inputs(4)
normal, whole, flags = make.normal, make.whole, make.flags

AXES = [((3, 5, 7), [], False), ((3, 5, 7), [-1], True), ((3, 5, 7), [0, 2], False), ((3, 2), [0], False)]
AXES += [((5, 3), [], True), ((), [], False), ((), [-1], True)]
CASES = []

for shape, axis, keepdim in AXES:
    for op in ("sum", "mean", "max", "min"):
        CASES.append(case(op, "x", x=normal(*shape), axis=axis, keepdim=keepdim))
    CASES.append(case("prod", "x", x=make.positive(*shape), axis=axis, keepdim=keepdim))
    CASES += [case(op, x=flags(*shape), axis=axis, keepdim=keepdim) for op in ("any", "all")]


def position(op, **arguments):
    def reference(x, axis, flatten=False, keepdims=False, dtype="int64"):
        return getattr(x, op)(axis=None if flatten else axis, keepdim=keepdims, dtype=dtype)

    return case(op, paddle=reference, **arguments)


for op in ("argmax", "argmin"):
    CASES += [
        position(op, x=normal(3, 5, 7), axis=-2),
        position(op, x=whole(5, 7), axis=1, keepdims=True, dtype="int32"),
        position(op, x=normal(5, 3), axis=0, flatten=True),
        position(op, x=normal(5, 3), axis=0, flatten=True, keepdims=True),
        position(op, x=normal(), axis=0),
    ]


def product_of_columns(x, axis):
    """Paddle's `prod_grad` divides by `x`, which gives NaN at a zero."""
    return x[:, 0] * x[:, 1] * x[:, 2]


CASES += [
    *(case(op, "x", x=normal(0, 3), axis=[axis]) for op in ("sum", "mean") for axis in (0, 1)),
    case("sum", x=flags(5, 7), axis=[1]),
    case("sum", x=whole(5, 7, dtype="int32"), axis=[0]),
    case("sum", "x", x=normal(5, 7), axis=[0], dtype="float64"),
    case("sum", x=3 * normal(5, 7), axis=[0], dtype="int64"),
    case("mean", "x", x=normal(7, 5, dtype="float64"), axis=[0]),
    case("mean", x=whole(7, 5, low=0, high=9), axis=[0]),
    *(case(op, "x", x=whole(5, 7, dtype="float32"), axis=[1]) for op in ("max", "min")),
    *(case(op, x=whole(3, 5), axis=[0]) for op in ("max", "min", "prod", "any", "all")),
    case("max", paddle=None, x=normal(0, 3), axis=[0]),
    case("prod", "x", x=make.positive(3, 5), axis=[0], reduce_all=True),
    case("prod", "x", product_of_columns, x=np.array([[0, 2, 3], [0, 4, 0], [1, 2, 3]], np.float32), axis=[1]),
    *(
        case("cumsum", "x", x=normal(3, 5, 7), axis=-2, exclusive=exclusive, reverse=reverse)
        for exclusive in (False, True)
        for reverse in (False, True)
    ),
    case("cumsum", "x", x=normal(5, 3), axis=-1, flatten=True),
    case("cumsum", "x", x=normal(), axis=0),
    case("cumsum", x=normal(0, 3), axis=0),
    case("cumsum", x=whole(5, 3), axis=0),
    *(case("squared_l2_norm", "x", x=normal(*shape)) for shape in [(5, 7), (3,), ()]),
]
