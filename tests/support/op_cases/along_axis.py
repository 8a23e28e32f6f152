import numpy as np
from op_inputs import Inputs, case

make = Inputs(11)
normal = make.normal
ORDER = np.array([[[2, 0], [1, 3], [0, 4]]] * 4)
REPEATED = np.array([[0, 2, 0, 0], [1, 1, 2, 2]] * 2)

CASES = [
    case("take_along_axis", "arr", arr=normal(4, 3, 5), indices=make.whole(4, 3, 7, low=0, high=5), axis=2),
    case("take_along_axis", "arr", arr=normal(4, 3, 5), indices=make.whole(4, 2, 5, low=0, high=3), axis=1),
    *(
        case(
            "put_along_axis",
            "arr values",
            arr=normal(4, 3, 5),
            indices=ORDER,
            values=normal(4, 3, 2),
            axis=2,
            reduce=kind,
        )
        for kind in ("assign", "add")
    ),
    *(
        case(
            "put_along_axis",
            "arr values",
            arr=normal(4, 3),
            indices=REPEATED,
            values=normal(4, 4),
            axis=1,
            reduce=kind,
            include_self=include_self,
        )
        for kind in ("add", "mul", "mean", "amax", "amin")
        for include_self in (True, False)
    ),
    case("take_along_axis", arr=make.whole(2, 3), indices=make.whole(4, 3, low=-2, high=2), axis=0),
    case("argsort", "x", x=normal(4, 3, 5), axis=1),
    case("argsort", "x", x=normal(3, 5), descending=True),
    case("argsort", x=make.whole(3, 9), descending=True, stable=True),
    *(case(op, "x", x=make.positive(3, 5)) for op in ("log1p", "expm1", "floor", "ceil", "atan")),
]
