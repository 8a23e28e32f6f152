from op_inputs import Inputs, case

normal = Inputs(16).normal

CASES = []
for op in ("softmax", "log_softmax"):
    shapes = [((3, 5, 7), -1), ((3, 5, 7), 1), ((3, 2), 0), ((5,), 0), ((), -1), ((0, 3), 1)]
    CASES += [case(op, "x", x=normal(*shape), axis=axis) for shape, axis in shapes]
    CASES.append(case(op, "x", x=normal(3, 8, dtype="float64") * 5 + 1000))
    CASES.append(case(op, "x", None, x=normal(3, 8, dtype="bfloat16")))

CASES += [
    case("layer_norm", "x scale bias", x=normal(3, 5, 7), scale=normal(7), bias=normal(7), begin_norm_axis=2),
    case("layer_norm", "x scale bias", x=normal(5, 3, 2), scale=normal(6), bias=normal(6), epsilon=0.0005),
    case("layer_norm", "x scale", x=normal(5, 7), scale=normal(7)),
    case("layer_norm", "bias", x=normal(5, 7), bias=normal(7)),
    case("layer_norm", "x", x=normal(3, 8, dtype="float64")),
    case("layer_norm", "x", None, x=normal(3, 5), begin_norm_axis=0),
    case("layer_norm", "x scale bias", x=normal(0, 5), scale=normal(5), bias=normal(5)),
    case("layer_norm", "x scale bias", None, x=normal(3, 8, dtype="bfloat16"), scale=normal(8), bias=normal(8)),
]
