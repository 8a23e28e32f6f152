from op_inputs import Inputs, case, native

make = Inputs(3)


def with_equal_ranks(x, y, **flags):
    """Paddle's `matmul_grad` fails on these batches of different ranks, so they are broadcast first."""
    batch = [*x.shape[:-3], y.shape[0]]
    return native("matmul")(x=x.expand([*batch, *x.shape[-2:]]), y=y.expand([*batch, *y.shape[-2:]]), **flags)


def product(x, y, transpose_x=False, transpose_y=False, differentiate="x y"):
    flags = {"transpose_x": transpose_x, "transpose_y": transpose_y}
    reference = with_equal_ranks if len(x) > len(y) > 2 else native
    return case("matmul", differentiate, reference, x=make.normal(*x), y=make.normal(*y), **flags)


def flipped(shape, flip):
    return (*shape[:-2], shape[-1], shape[-2]) if flip else shape


MATRICES = [((3, 5), (5, 7)), ((2, 3, 5), (5, 7)), ((3, 5), (2, 5, 7)), ((2, 1, 3, 5), (3, 5, 7))]
CASES = [
    *(product(flipped(x, a), flipped(y, b), a, b) for x, y in MATRICES for a in (False, True) for b in (False, True)),
    product((2, 3, 3, 5), (2, 3, 5, 7)),
    product((5,), (5,)),
    product((5,), (5, 7)),
    product((5,), (3, 7, 5), transpose_y=True),
    product((3, 5), (5,)),
    product((2, 5, 3), (5,), transpose_x=True),
    product((2, 3, 5), (5, 7), differentiate="x"),
    product((2, 3, 5), (5, 7), differentiate="y"),
    product((2, 0, 5), (5, 7)),
    product((3, 0), (0, 7)),
]
