import numpy as np
from op_inputs import Inputs, case

make = Inputs(13)
normal, whole = make.normal, make.whole


def paddle_slice(input, axes, starts, ends, infer_flags=(), decrease_axis=()):
    import paddle

    return paddle._C_ops.slice(input, axes, starts, ends, list(infer_flags), list(decrease_axis))


def paddle_strided_slice(x, axes, starts, ends, strides):
    import paddle

    return paddle._C_ops.strided_slice(x, axes, starts, ends, strides)


def paddle_pad(x, paddings, pad_value):
    import paddle

    return paddle._C_ops.pad(x, paddings, pad_value)


def sliced(shape, axes, starts, ends, paddle=paddle_slice, **attrs):
    return case("slice", "input", paddle, input=normal(*shape), axes=axes, starts=starts, ends=ends, **attrs)


def strided(shape, axes, starts, ends, strides):
    ranges = {"axes": axes, "starts": starts, "ends": ends, "strides": strides}
    return case("strided_slice", "x", paddle_strided_slice, x=normal(*shape), **ranges)


CASES = [
    sliced((3, 5, 7), [1], [1], [4]),
    sliced((3, 5, 7), [0, 2], [-2, -100], [2**31 - 1, -3]),
    sliced((3, 5, 7), [1], [2], [3], decrease_axis=[1]),
    # How a run-time index of -1 arrives. Paddle's eager `slice` reads column 0 for it.
    sliced((3, 5), [1], [-1], [0], lambda input, **_: input[:, -1], infer_flags=[-1], decrease_axis=[1]),
    sliced((5,), [0], [3], [4], decrease_axis=[0]),
    sliced((3, 5), [1], [4], [2]),
    sliced((0, 5), [1], [1], [3]),
    strided((3, 7), [1], [1], [100], [2]),
    strided((5, 3, 7), [0, 2], [-1, 5], [-100, 1], [-1, -3]),
    strided((7, 3), [0], [-6], [-1], [3]),
    strided((0, 5), [1], [0], [5], [2]),
    case("pad", "x", paddle_pad, x=normal(3, 5), paddings=[0, 0, 1, 2], pad_value=0.0),
    case("pad", "x", paddle_pad, x=normal(3, 5, 2), paddings=[2, 0, 0, 0, 0, 1], pad_value=1.5),
    case("pad", "x", paddle_pad, x=normal(0, 3), paddings=[0, 0, 1, 1], pad_value=0.0),
    case("gather", "x", x=normal(5, 3), index=whole(7, low=0, high=5), axis=0),
    case("gather", "x", x=normal(3, 5, 2), index=whole(7, dtype="int32", low=0, high=5), axis=1),
    case("gather", "x", x=normal(3, 5), index=whole(3, low=0, high=5), axis=-1),
    case("gather", "x", x=normal(3, 5), index=np.array([-1, 0, -5]), axis=1),
    # Paddle's own gradient lands in the wrong places for a scalar index on an inner axis.
    case("gather", "x", lambda x, **_: x[:, 3], x=normal(3, 5, 2), index=np.array(3), axis=1),
    case("gather", "x", x=normal(5), index=np.array(2), axis=0),
    case("gather", "x", x=normal(5, 3), index=whole(4, 1, low=0, high=5), axis=0),
    case("gather", "x", x=normal(5, 3), index=whole(0), axis=0),
]
for op in ("tril", "triu"):
    shapes = [((5, 5), 0), ((3, 5, 7), 1), ((3, 7, 5), -2), ((0, 3, 3), 0)]
    CASES += [case(op, "x", x=normal(*shape), diagonal=diagonal) for shape, diagonal in shapes]
