import numpy as np
from op_inputs import Inputs, case, native

make = Inputs(1)
normal, positive, whole, flags = make.normal, make.positive, make.whole, make.flags

BROADCASTS = [((5, 3), (5, 3)), ((3, 5, 7), (7,)), ((5, 1), (3, 1, 7)), ((), (5, 3)), ((), ()), ((0, 3), (3,))]
CASES = []

for op in ("add", "subtract", "multiply", "divide", "maximum", "minimum", "elementwise_pow"):
    left = positive if op == "elementwise_pow" else normal
    CASES += [case(op, "x y", x=left(*x), y=positive(*y)) for x, y in BROADCASTS]
    CASES.append(case(op, "y", x=left(3, 5, dtype="float64"), y=positive(1, 5, dtype="float64")))
    # Paddle's API casts integers to floats before they reach `divide`.
    reference = (lambda x, y: (x / y).astype(x.dtype)) if op == "divide" else native
    CASES.append(case(op, paddle=reference, x=whole(5, 3, low=-7, high=8), y=whole(3, low=1)))
for op in ("maximum", "minimum"):  # With ties.
    CASES.append(case(op, "x y", x=whole(5, 7, dtype="float32"), y=whole(5, 7, dtype="float32")))
CASES += [case(f"{op}_", x=normal(5, 3), y=positive(3)) for op in ("add", "subtract", "multiply", "divide")]

for ops, values in [
    (("square", "abs", "exp", "sin", "cos", "erf", "tanh", "sigmoid", "relu", "silu", "gelu", "assign"), normal),
    (("sqrt", "rsqrt", "reciprocal", "log"), positive),
]:
    for op in ops:
        CASES += [case(op, "x", x=values(*shape)) for shape in [(3, 5, 7), (), (0, 3)]]
        CASES.append(case(op, "x", x=values(7, dtype="float64")))


def assign_out(x, output):
    import paddle

    return paddle.assign(x, output)


def set_value(x, values, starts=(), ends=(), steps=(), **attrs):
    arguments = {"starts": list(starts), "ends": list(ends), "steps": list(steps)}
    return case("set_value_with_tensor_", x=x, values=values, **arguments, **attrs)


CASES += [
    case("relu_", x=normal(5, 3)),
    case("abs", x=whole(5, 3)),
    case("erf", x=np.array([-np.inf, -30, -5.9, -0.0, 1e-20, 3, 7, np.inf], np.float32)),
    case("sigmoid", "x", x=np.array([-200, -20, 0, 20, 200], np.float32)),
    case("gelu", "x", x=3 * normal(5, 7), approximate=True),
    *(case("pow", "x", x=normal(5, 3), y=y) for y in (0.0, 1.0, 2.0, 3.0)),
    case("pow", "x", x=positive(5, 3), y=-0.5),
    case("pow", x=whole(7), y=3.0),
    case("swiglu", "x y", x=normal(3, 5, 7), y=normal(3, 5, 7)),
    case("swiglu", "x", x=normal(3, 5, 6)),
    case("clip", "x", x=normal(5, 7), min=-0.5, max=0.25),
    case("clip", "x", x=whole(5, 7, dtype="float32"), min=-1.0, max=2.0),
    case("clip", x=whole(5, 7), min=-1.0, max=2.0),
    case("where", "x y", condition=flags(5, 3), x=normal(5, 3), y=normal(5, 3)),
    case(
        "where",
        "x y",
        lambda condition, x, y: condition.where(x, y),
        condition=flags(5, 1),
        x=normal(3, 5, 7),
        y=normal(7),
    ),
    case("where", condition=flags(7), x=whole(7), y=whole(7)),
    case("where_", condition=flags(5, 3), x=normal(5, 3), y=normal(5, 3)),
    case("scale", "x", x=normal(5, 3), scale=0.25),
    case("scale", "x", x=normal(5, 3), scale=-3.0, bias=0.5),
    case("scale", "x", x=normal(), scale=3.0, bias=0.5, bias_after_scale=False),
    case("scale", x=normal(5, 3), scale=positive(1)),
    case("scale", x=whole(5, 3), scale=3.0),
    case("scale", x=whole(5, 3), scale=2.5, bias=1.5),
    case("scale_", x=normal(5, 3), scale=0.25),
    *(case("cast", "x", x=normal(5, 3), dtype=dtype) for dtype in ("float64", "float16", "bfloat16")),
    case("cast", "x", x=normal(5, 3, dtype="bfloat16"), dtype="float32", master_grad_cast=True),
    case("cast", x=normal(7), dtype="float32"),
    case("cast", x=3 * normal(5, 3), dtype="int32"),
    case("cast", x=whole(5, 3), dtype="bool"),
    case("cast", x=flags(5, 3), dtype="float32"),
    case("add_n", "inputs", inputs=[normal(5, 3) for _ in range(3)]),
    case("add_n", "inputs", inputs=[normal()]),
    case("add_n", inputs=[whole(7), whole(7)]),
    case("add_n_", paddle=native("add_n"), inputs=[normal(7), normal(7)]),
    case("memcpy", "x", lambda x, dst_place_type: x.clone(), x=normal(5, 3), dst_place_type=0),
    case("share_data_", "x", lambda x: x.clone(), x=normal(5, 3)),
    case("assign_grad", paddle=None, out_grad=normal(5, 3)),
    case("assign_out_", paddle=assign_out, x=normal(5, 3), output=normal(5, 3)),
    case("fill_", x=normal(5, 3), value=0.0),
    case("fill_", x=whole(5, 3), value=2.0),
    case("increment_", x=whole(1), value=2.0),
    case("increment_", x=normal(1), value=0.5),
    set_value(normal(5, 3), normal(1)),
    set_value(normal(5, 3), normal(5, 3)),
    set_value(normal(5, 7), normal(5, 3), [1], [7], [2], axes=[1]),
    set_value(normal(5, 7, 3), normal(3, 1), [-2], [0], [-2], axes=[1]),
    set_value(normal(3, 5, 7), normal(3, 7), [2], [3], [1], axes=[1], decrease_axes=[1]),
    set_value(normal(5, 7), normal(2, 1, 7), [1], [3], [1], axes=[0], none_axes=[1]),
]
