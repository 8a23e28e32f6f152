import numpy as np
from op_inputs import Inputs, case

make = Inputs(2)
SPECIAL = np.array([[0, np.inf, 1], [np.nan, -np.inf, -2]], np.float32)
CASES = []

for op in ("equal", "not_equal", "less_than", "less_equal", "greater_than", "greater_equal"):
    CASES += [
        case(op, x=make.whole(5, 7), y=make.whole(5, 7)),
        case(op, x=make.whole(5, 1, dtype="float32"), y=make.whole(3, 1, 7, dtype="float32")),
        case(op, x=make.normal(0, 3), y=make.normal()),
    ]
for op in ("logical_and", "logical_or", "logical_xor"):
    CASES += [case(op, x=make.flags(5, 7), y=make.flags(7)), case(op, x=make.whole(7), y=make.whole(7))]
CASES += [case("logical_not", x=x) for x in (make.flags(5, 3), make.flags(), make.whole(7))]
CASES += [case(op, x=x) for op in ("isfinite", "isnan", "isinf") for x in (SPECIAL, make.whole(5))]
CASES.append(case("logical_or_", x=make.flags(5, 3), y=make.flags(3)))
