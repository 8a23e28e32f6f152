from op_inputs import Inputs, case

normal = Inputs(15).normal


def erfc(x):
    return 1 - x.erf()


def hypot(x, y):
    return (x * x + y * y).sqrt()


CASES = [
    case("erfc", "x", erfc, x=normal(4, 6) * 2),
    case("hypot", "x y", hypot, x=normal(4, 6), y=normal(4, 6)),
    case("hypot", "x y", hypot, x=normal(4, 1), y=normal(3, 1, 6)),
]
