"""Evaluates the ops that an `OpCase` builds, straight from their kernels."""

from types import SimpleNamespace

import numpy as np

from pir_opt.dialects.opdef.calls import call_of, verify_op
from pir_opt.dialects.opdef.operation import spec_of
from pir_opt.kernels.dispatch import BoundKernel
from pir_opt.kernels.dtypes import numpy_dtype


def evaluate(ops, feeds):
    """Verifies and runs `ops`. Returns a function from a value, a list of values or None to its content."""
    contents = {}
    for index, op in enumerate(ops):
        verify_op(op)
        operands = [contents[value] for value in op.operands]
        if op.name == "pd_op.data":
            # Read-only, because a kernel must never write to an operand.
            outputs = [feeds[op.attr("name")].copy()]
            outputs[0].flags.writeable = False
        elif op.name == "pir.null":
            outputs = [None]
        elif op.name == "pir.combine":
            outputs = [operands]
        elif op.name == "pir.split":
            outputs = operands[0]
        else:
            outputs = BoundKernel(op, index)(operands)
        contents.update(zip(op.results, outputs, strict=True))

    def content(value):
        if isinstance(value, list):
            return list(map(content, value))
        return None if value is None else contents[value]

    return content


def members(value):
    return list(value) if isinstance(value, list | tuple) else [value]


def build_backward(case, b, feeds, operands, results):
    """Follows `case.build` with the gradient ops, and adds a seeded gradient of one result to `feeds`.

    Returns that result's index, its gradient's arrays (one for each member), and the operands' gradients by name.
    """
    op = next(op for op in reversed(b.ops) if op.name in (case.op, f"pd_op.{case.op}"))
    definition, generator = op.definition, np.random.default_rng(0)
    # The last result is the loss in an op such as `cross_entropy_with_softmax`, so the signature decides.
    signature = (definition.grad or "").partition("->")[0]
    names = [port.name for port in definition.results]
    seeded = next((i for i, name in enumerate(names) if f"{name}_grad" in signature), 0)
    arrays, values = [], []
    for i, spec in enumerate(map(spec_of, members(results[seeded]))):
        arrays.append(np.asarray(generator.standard_normal(spec.shape)).astype(numpy_dtype(spec.dtype)))
        feeds[f"out_grad{i}"] = arrays[-1]
        values.append(b.data(name=f"out_grad{i}", shape=spec.shape, dtype=spec.dtype))
    v = {name: op.operand(name) for name in definition.operand_index} | operands | dict(zip(names, results))
    v |= {f"{name}_grad": None for name in names}
    v[f"{names[seeded]}_grad"] = values if isinstance(results[seeded], list) else values[0]
    return seeded, arrays, definition.backward(call_of(op), b, SimpleNamespace(**v), set(case.differentiate))
