from op_inputs import Inputs, case

make = Inputs(11)
normal, whole = make.normal, make.whole

RESHAPES = [
    ((4, 8), [4, 2, 4]),
    ((4, 2, 4), [0, -1]),
    ((8, 4), [4, 8]),
    ((8, 3), [4, 6]),
    ((6, 4), [4, 6]),
    ((4, 8, 3), [-1, 3]),
    ((3, 5, 8), [0, 0, 4, 2]),
    ((3, 5, 7), [15, 7]),
    ((35, 3), [5, 7, 3]),
    ((1, 5, 1, 3), [5, 1, 1, 3, 1]),
    ((3, 5), [-1]),
    ((), [1, 1]),
    ((1,), []),
    ((0, 6), [0, 2, 3]),
    ((0, 6), [3, 0]),
    ((0, 6), [-1, 3]),
]
FLATTENS = [
    ((4, 2, 3), 0, 1),
    ((3, 4, 2, 5), 1, -2),
    ((3, 5, 7), 0, -1),
    ((5, 3), 1, 1),
    ((), 0, 0),
    ((3, 0, 5), 1, 2),
]
SQUEEZES = [((3, 1, 5), [1]), ((1, 3, 1, 2), []), ((2, 3, 1), [0, -1]), ((2, 3), [0]), ((1,), [0]), ((0, 1), [1])]
UNSQUEEZES = [((3, 5), [1]), ((3, 5), [0, -1]), ((1, 5), [2, 0]), ((), [0]), ((0, 3), [-2])]
TRANSPOSES = [((3, 5, 7), [2, 0, 1]), ((3, 5, 2), [0, -1, 1]), ((), []), ((0, 3), [1, 0])]
EXPANDS = [((3, 1), [3, 5]), ((1, 5), [7, 3, -1]), ((1, 3), [1, 3]), ((), [3, 5]), ((), []), ((0, 1), [-1, 3])]
TILES = [((3, 5), [2, 1]), ((3, 5), [2]), ((3, 5), [2, 1, 3]), ((1, 3), [5, 1]), ((), [3]), ((0, 3), [1, 2])]

CASES = [
    *(case("reshape", "x", x=normal(*old), shape=new) for old, new in RESHAPES),
    *(case("flatten", "x", x=normal(*shape), start_axis=start, stop_axis=stop) for shape, start, stop in FLATTENS),
    *(case("squeeze", "x", x=normal(*shape), axis=axis) for shape, axis in SQUEEZES),
    *(case("unsqueeze", "x", x=normal(*shape), axis=axis) for shape, axis in UNSQUEEZES),
    *(case("transpose", "x", x=normal(*shape), perm=perm) for shape, perm in TRANSPOSES),
    *(case("expand", "x", x=normal(*old), shape=new) for old, new in EXPANDS),
    case("pir.rotate", "x", lambda x, axis, shift: x.roll(shift, axis), x=normal(3, 4), axis=1, shift=-3),
    *(case("tile", "x", x=normal(*shape), repeat_times=times) for shape, times in TILES),
    case("reshape", x=whole(4, 6), shape=[8, 3]),
    case("reshape_", x=normal(3, 8), shape=[3, 4, 2]),
    case("flatten_", x=normal(4, 2, 3), start_axis=0, stop_axis=1),
    case("squeeze_", x=normal(3, 1, 5), axis=[1]),
    case("unsqueeze_", x=normal(3, 5), axis=[1]),
]
