from op_inputs import Inputs, case

normal = Inputs(14).normal


def by_formula(x, y, approximate):
    import paddle

    return paddle.nn.functional.gelu(x, approximate) * y


CASES = [case("pir.geglu", "x y", by_formula, x=normal(4, 6), y=normal(4, 6), approximate=a) for a in (False, True)]
