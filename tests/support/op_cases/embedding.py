import numpy as np
from op_inputs import Inputs, case

make = Inputs(18)
normal, whole = make.normal, make.whole

CASES = [
    case("embedding", "weight", x=whole(3, 5, low=0, high=7), weight=normal(7, 3)),
    case("embedding", "weight", x=whole(7, dtype="int32", low=0, high=3), weight=normal(3, 5)),
    case("embedding", "weight", x=np.array([[5, 0, 7], [2, 5, 5]]), weight=normal(8, 4), padding_idx=5),
    case("embedding", "weight", x=np.array(3), weight=normal(5, 3)),
    case("embedding", "weight", x=whole(0, 3), weight=normal(5, 3)),
    case("c_embedding", "weight", weight=normal(4, 5), x=whole(3, 7, low=0, high=12), start_index=4, vocab_size=12),
    case("c_embedding", "weight", weight=normal(3, 5), x=whole(7, dtype="int32", low=0, high=6)),
    case("c_embedding", "weight", None, weight=normal(0, 5), x=whole(7, low=0, high=6), start_index=6),
]
