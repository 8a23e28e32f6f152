"""Seeded inputs for op cases, and Paddle's own op to compare a case with."""

import numpy as np
from op_case import OpCase

from pir_opt.dialects.opdef.catalog import definition_named
from pir_opt.kernels.dtypes import numpy_dtype


class Inputs:
    def __init__(self, seed):
        self.generator = np.random.default_rng(seed)

    def normal(self, *shape, dtype="float32"):
        return np.asarray(self.generator.standard_normal(shape)).astype(numpy_dtype(dtype))

    def positive(self, *shape, dtype="float32"):
        return np.asarray(self.generator.uniform(0.5, 2, shape)).astype(numpy_dtype(dtype))

    def whole(self, *shape, dtype="int64", low=-3, high=4):
        return np.asarray(self.generator.integers(low, high, shape)).astype(numpy_dtype(dtype))

    def flags(self, *shape):
        return self.whole(*shape, dtype="bool", low=0, high=2)


def native(op):
    """Calls `paddle._C_ops.<op>`, with the definition's defaults."""

    def call(**arguments):
        import paddle

        definition = definition_named(f"pd_op.{op}")
        values = [arguments.get(port.name) for port in definition.operands]
        for name, attr in definition.attrs.items():
            value = arguments.get(name, attr.default)
            if attr.kind == "dtype":
                value = None if value == "Undefined" else getattr(paddle, value)
            if name != "master_grad_cast":
                values.append(list(value) if isinstance(value, tuple) else value)
        return getattr(paddle._C_ops, op)(*values)

    return call


def case(op, differentiate="", paddle=native, **arguments):
    """`differentiate` holds operand names, separated by spaces."""
    return OpCase(op, arguments, native(op) if paddle is native else paddle, tuple(differentiate.split()))
