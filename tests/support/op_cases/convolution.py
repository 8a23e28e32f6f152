from op_inputs import Inputs, case

normal = Inputs(12).normal


def convolution(input, filter, **attrs):
    return case("conv2d", "input filter", input=normal(*input), filter=normal(*filter), **attrs)


CASES = [
    convolution((3, 4, 5, 6), (5, 4, 3, 2)),
    convolution((3, 4, 7, 6), (6, 2, 3, 2), strides=[2, 1], paddings=[1, 2, 0, 1], dilations=[1, 2], groups=2),
    convolution((3, 5, 6, 2), (3, 2, 2, 3), strides=[2, 2], padding_algorithm="SAME", data_format="NHWC"),
]
