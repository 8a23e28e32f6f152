"""Evaluates the ops that an `OpCase` builds, straight from their kernels."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np

from pir_opt.dialects.opdef.calls import call_of, verify_op
from pir_opt.dialects.opdef.operation import spec_of
from pir_opt.dialects.pir.module import new_module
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


TOLERANCES = {"float64": 1e-6, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}


def paddle_arguments(paddle, case, differentiate=()):
    def convert(value, tracked):
        if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
            return [convert(member, tracked) for member in value]
        if not isinstance(value, np.ndarray):
            return value
        if value.dtype == ml_dtypes.bfloat16:
            tensor = paddle.to_tensor(value.astype(np.float32)).astype("bfloat16")
        else:
            tensor = paddle.to_tensor(value.copy())
        tensor.stop_gradient = not tracked
        return tensor

    return {name: convert(value, name in differentiate) for name, value in case.arguments.items()}


def by_result(returned, results):
    """What `case.paddle` returned, with an entry for each result. A lone list result may come bare."""
    if not isinstance(returned, list | tuple):
        return [returned]
    bare = len(results) == 1 and isinstance(results[0], list) and not isinstance(returned[0], list | tuple)
    return [returned] if bare else list(returned)


def program_for(case):
    b, feeds, operands, results = case.build()
    values = [member for result in results for member in members(result)]
    if case.differentiate:
        gradients = build_backward(case, b, feeds, operands, results)[2]
        values += [member for gradient in gradients.values() for member in members(gradient)]
    for index, value in enumerate(filter(None, values)):
        b.raw("pir.shadow_output", [value], [], {"output_name": f"out{index}"})
    return new_module(b.ops), {name: array[None] for name, array in feeds.items()}
