from op_inputs import Inputs, case

normal = Inputs(23).normal


def bounds(starts, ends, steps, axes):
    return {"starts": starts, "ends": ends, "steps": steps, "axes": axes}


def assigned(values, **arguments):
    return case("set_value_with_tensor", "x values", x=normal(3, 5, 7), values=values, **arguments)


CASES = [
    assigned(normal(3, 5, 3), **bounds([1], [7], [2], [2])),
    assigned(normal(2, 1), **bounds([-2], [0], [-2], [1])),
    assigned(normal(3, 7), **bounds([2], [3], [1], [1]), decrease_axes=[1]),
    case("set_value", "x", x=normal(3, 5, 7), **bounds([1], [4], [2], [1]), shape=[1], values=[2.5]),
    case("set_value_", x=normal(3, 5, 2), **bounds([1], [4], [1], [1]), shape=[2], values=[2.5, -1.0]),
]
