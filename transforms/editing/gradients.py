"""The gradients of one op's operands, and those of the inputs of a short list of ops."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from xdsl.ir import SSAValue

from ...analysis.slots import members_of, result_slots
from ...analysis.training import active_values, content_inputs
from ...core.diagnostics import PirError, require
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.definition import OpDef
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, is_list, kind_of
from ...dialects.opdef.schema import NotConstant

# For each of an op's results, its gradient if it has one.
Incoming = Mapping[SSAValue, SSAValue | None]


def has_gradient(op: Op) -> bool:
    definition = op.definition
    return isinstance(definition, OpDef) and definition.is_differentiable and not definition.inplace


def _incoming(op: Op, name: str, result: SSAValue, incoming: Incoming) -> Any:
    gradients = [incoming[member] for member in members_of(result)]
    if not any(gradients):
        return None
    signature = op.definition.grad
    if signature is not None and f"{name}_grad" not in signature.partition("->")[0]:
        hint = "mark that result with stop_gradient"
        raise PirError(f"the loss depends on the result '{name}' of {op.name}, which has no gradient", op, hint)
    if is_list(result):
        return gradients
    return gradients[0]


def _named_values(op: Op, incoming: Incoming) -> SimpleNamespace:
    definition = op.definition
    values: dict[str, Any] = dict.fromkeys(definition.operand_index)
    for port, value in (*zip(definition.operands, op.operand_values), *zip(definition.results, op.results)):
        if kind_of(value) is None:
            values[port.name] = None
        elif is_list(value):
            values[port.name] = list(members_of(value))
        else:
            values[port.name] = value
    for port, result in zip(definition.results, op.results):
        values[f"{port.name}_grad"] = _incoming(op, port.name, result, incoming)
    return SimpleNamespace(**values)


def operand_gradients(
    op: Op, b: Emitter, incoming: Incoming, active: Collection[SSAValue]
) -> list[tuple[SSAValue, SSAValue]]:
    """Each active operand, with what the op adds to its gradient."""
    definition = op.definition
    assert isinstance(definition, OpDef)
    read = {value for value in content_inputs(op) if value in active}
    operands = {port.name: members_of(value) for port, value in zip(definition.operands, op.operand_values)}
    needed = {name: members for name, members in operands.items() if read.intersection(members)}
    try:
        gradients = definition.backward(call_of(op), b, _named_values(op, incoming), needed.keys())
    except NotConstant as setting:
        raise PirError(f"the gradient of {op.name} needs '{setting}' to be a constant", op) from None
    except PirError as error:
        raise error.located(op) from None
    found: list[tuple[SSAValue, SSAValue]] = []
    for name, members in needed.items():
        gradient = gradients.get(name)
        if gradient is None:
            raise PirError(f"{op.name} has no gradient for '{name}'", op, "mark that operand with stop_gradient = true")
        if not isinstance(gradient, list):
            gradient = [gradient]
        found += [(member, addend) for member, addend in zip(members, gradient) if member in active]
    return found


def pull_back(
    b: Emitter, ops: Sequence[Op], seeds: Sequence[tuple[SSAValue, SSAValue]], wanted: Collection[SSAValue]
) -> dict[SSAValue, SSAValue]:
    """The gradients of the `wanted` values, from those of the `seeds`. The ops are on one mesh, and have no regions."""
    active = active_values(ops, wanted)
    addends: dict[SSAValue, list[SSAValue]] = {}

    def add(gradients: Sequence[tuple[SSAValue, SSAValue]]) -> None:
        for value, gradient in gradients:
            if value in active:
                addends.setdefault(value, []).append(gradient)

    def total(value: SSAValue) -> SSAValue | None:
        parts = addends.pop(value, [])
        if len(parts) > 1:
            return b.add_n(parts)
        return next(iter(parts), None)

    add(seeds)
    for op in reversed(ops):
        if op.definition.is_plumbing:
            continue
        results = result_slots(op)
        if any(result in addends and result not in wanted for result in results):
            require(has_gradient(op), f"{op.name} has no gradient")
            add(operand_gradients(op, b, {result: total(result) for result in results}, active))
    return {value: total(value) or b.zeros_like(value) for value in wanted}
