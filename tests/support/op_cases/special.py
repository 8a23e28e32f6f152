from op_inputs import Inputs, case

normal = Inputs(15).normal


def erfc(x):
    return 1 - x.erf()


def hypot(x, y):
    return (x * x + y * y).sqrt()


def fmod(x, y):
    return x - (x / y).trunc().detach() * y


def straight_through(x, y):
    return x.detach() + x * 0 + (y - y.detach())


CASES = [
    case("fmod", "x y", fmod, x=normal(4, 6) * 4, y=normal(6)),
    case("rectify", "x", lambda x: x.clip(0), x=normal(4, 6)),
    case("straight_through", "x y", straight_through, x=normal(4, 6), y=normal(4, 6)),
    case("erfc", "x", erfc, x=normal(4, 6) * 2),
    case("hypot", "x y", hypot, x=normal(4, 6), y=normal(4, 6)),
    case("hypot", "x y", hypot, x=normal(4, 1), y=normal(3, 1, 6)),
]
