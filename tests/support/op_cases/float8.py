import ml_dtypes
from op_inputs import Inputs, case

make = Inputs(15)
normal, positive = make.normal, make.positive


def product(x, y, x_scale, y_scale, **attrs):
    operands = {"x": normal(*x).astype(ml_dtypes.float8_e5m2), "y": normal(*y).astype(ml_dtypes.float8_e4m3fn)}
    operands |= {"x_scale": positive(*x_scale), "y_scale": positive(*y_scale)}
    return case("pir.scaled_matmul", paddle=None, dtype="float32", **operands, **attrs)


CASES = [
    *(case("pir.float8_scale", paddle=None, x=normal(5, 6), axes=axes) for axes in ([1], [0, 1])),
    case("pir.quantize", paddle=None, x=normal(5, 6), scale=positive(5, 1)),
    product((2, 5, 6), (6, 4), (1, 1, 1), (1, 1)),
    product((2, 5, 6), (4, 6), (2, 5, 1), (4, 1), transpose_y=True),
    product((2, 5, 6), (2, 5, 4), (1, 1, 6), (1, 1, 4), transpose_x=True),
]
