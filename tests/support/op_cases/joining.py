from op_inputs import Inputs, case

make = Inputs(12)
normal, whole = make.normal, make.whole


def paddle_split(x, axis, sections=None, num=None):
    import paddle

    return paddle.split(x, num or sections, axis)


CASES = [
    case("concat", "x", x=[normal(3, 5), normal(2, 5), normal(1, 5)], axis=0),
    case("concat", "x", x=[normal(3, 5, 2), normal(3, 5, 4)], axis=-1),
    case("concat", "x", x=[normal(3, 0), normal(3, 5)], axis=1),
    case("concat", "x", x=[normal(0, 2), normal(0, 5)], axis=1),
    case("concat", "x", x=[normal(7)], axis=0),
    case("concat", x=[whole(3, 5), whole(3, 2)], axis=1),
    case("stack", "x", x=[normal(3, 5), normal(3, 5)]),
    case("stack", "x", x=[normal(3, 5) for _ in range(3)], axis=-1),
    case("stack", "x", x=[normal(5, 7), normal(5, 7)], axis=1),
    case("stack", "x", x=[normal(), normal()]),
    case("stack", "x", x=[normal(0, 3), normal(0, 3)], axis=1),
    case("split", "x", paddle_split, x=normal(3, 7), sections=[2, 5], axis=1),
    case("split", "x", paddle_split, x=normal(3, 7, 5), sections=[1, -1, 2], axis=-2),
    case("split", "x", paddle_split, x=normal(0, 5), sections=[2, 3], axis=1),
    case("split_with_num", "x", paddle_split, x=normal(5, 3, 6), num=3, axis=-1),
    case("split_with_num", "x", paddle_split, x=normal(8, 3), num=2, axis=0),
    case("split_with_num", "x", paddle_split, x=normal(0, 4), num=2, axis=1),
    case("split_grad", paddle=None, out_grad=[normal(3, 2), normal(3, 5)], axis=1),
    case("split_with_num_grad", paddle=None, out_grad=[normal(2, 5), normal(2, 5)], axis=0),
]
