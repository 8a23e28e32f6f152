from op_inputs import Inputs, case

normal = Inputs(21).normal


def formula(x, normalized_shape, scale=1.0, epsilon=1e-5):
    """Paddle has no CPU kernel."""
    axes = list(range(-len(normalized_shape), 0))
    inverse = ((x * x).mean(axes, keepdim=True) + epsilon).rsqrt()
    return [x * inverse * scale, inverse.squeeze(axes)]


CASES = [
    case("rms_norm", "x scale", formula, x=normal(3, 5, 7), scale=normal(7), normalized_shape=[7]),
    case("rms_norm", "x scale", formula, x=normal(5, 3, 2), scale=normal(3, 2), normalized_shape=[3, 2], epsilon=0.1),
    case("rms_norm", "x", formula, x=normal(6, dtype="float64"), normalized_shape=[6]),
    case("rms_norm", "scale", None, x=normal(0, 5), scale=normal(5), normalized_shape=[5]),
    case("rms_norm", "x", None, x=normal(3, 8, dtype="bfloat16"), normalized_shape=[8]),
]
