import numpy as np
from op_inputs import Inputs, case

make = Inputs(24)
COUNTS = np.int32([0, 1, 5, 31, 32, 40, -1])

CASES = [
    *(case(f"bitwise_{op}", x=make.whole(3, 5, low=-99, high=99), y=make.whole(5)) for op in ("and", "or", "xor")),
    case("bitwise_or", x=make.flags(3, 5), y=make.flags(3, 1)),
    case("bitwise_not", x=make.whole(3, 5)),
    case("bitwise_not", x=make.flags(3, 5)),
    *(
        case(f"bitwise_{side}_shift", x=make.whole(3, 7, dtype="int32", low=-99, high=99), y=COUNTS, is_arithmetic=kind)
        for side in ("left", "right")
        for kind in (True, False)
    ),
]
