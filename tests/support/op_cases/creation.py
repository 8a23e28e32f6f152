import numpy as np
from op_inputs import Inputs, case

make = Inputs(14)
normal, whole = make.normal, make.whole


def public(name):
    """Calls `paddle.<name>` with the case's arguments, in their order."""

    def call(**arguments):
        import paddle

        return getattr(paddle, name)(*arguments.values())

    return call


def listed(values, shape, dtype, output=None):
    return np.array(values, dtype).reshape(shape)


CASES = [
    *(case(op, input=normal(*shape)) for op in ("shape", "shape64") for shape in [(3, 5, 7), (0, 3), ()]),
    case("full_like", paddle=public("full_like"), x=normal(3, 5), value=1.5),
    case("full_like", paddle=public("full_like"), x=normal(5, 3), value=7, dtype="int64"),
    case("full_like", paddle=public("full_like"), x=whole(), value=2.0, dtype="float32"),
    case("full_like", paddle=public("full_like"), x=normal(0, 3), value=1.0),
    case("full_with_tensor", paddle=public("full"), shape=[3, 5], value=normal(1), dtype="float32"),
    case("full_with_tensor", paddle=public("full"), shape=[], value=whole(), dtype="int64"),
    case("full_with_tensor", paddle=public("full"), shape=[0, 3], value=normal(1), dtype="float32"),
    case("arange", paddle=public("arange"), start=0, end=7, step=1, dtype="int64"),
    case("arange", paddle=public("arange"), start=9, end=-2, step=-3, dtype="int32"),
    case("arange", paddle=public("arange"), start=0.5, end=2.125, step=0.25, dtype="float32"),
    case("arange", paddle=public("arange"), start=3, end=3, step=1, dtype="int64"),
    case("assign_value", paddle=listed, values=[1.5, 2, 3, 4, 5, -6], shape=[3, 2], dtype="float32"),
    case("assign_value", paddle=listed, values=[2**40 + 1], shape=[], dtype="int64"),
    case("assign_value", paddle=listed, values=[True, False, True], shape=[3], dtype="bool"),
    case("assign_value_", paddle=listed, output=normal(3), values=[1.0, 2.0, 3.0], shape=[3], dtype="float32"),
    case("one_hot", x=whole(3, 5, low=0, high=7), num_classes=7),
    case("one_hot", x=whole(dtype="int32", low=0, high=3), num_classes=3),
    case("one_hot", x=whole(0), num_classes=3),
]
