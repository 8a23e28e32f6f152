"""The parts of a training step: which op has which role, and where the gradients pass to the update."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from xdsl.ir import SSAValue

from ..core.diagnostics import PirError
from ..dialects import pir
from ..dialects.opdef.buffers import is_overwritten
from ..dialects.opdef.operation import Op, producer, spec_of, users_of
from ..dialects.pir import CombineOp
from ..dialects.pir.module import is_variable, is_weight, layout_of
from .execution.order import read_values
from .slots import members_of, result_slots, written_values

GRADIENT_SUFFIX = "@GRAD"
# The outputs for what a weighted loss divides by, and for the norm of the gradients.
LABEL_COUNT, GRADIENT_NORM = "label_count", "grad_norm"


def maker_of(value: SSAValue) -> Op:
    """The op that computes a value, also where it is a member of a list. The program must be in normal form."""
    op = producer(value)
    return producer(op.operand_values[0]) if isinstance(op, pir.SplitOp) else op


def readers_of(value: SSAValue) -> list[Op]:
    """The top-level ops that use a value, directly, in a list or from a region."""
    found: list[Op] = []
    block = producer(value).parent
    for user in users_of(value):
        while user.parent is not block and isinstance(outer := user.parent_op(), Op):
            user = outer
        found += users_of(user.results[0]) if isinstance(user, CombineOp) else [user]
    return found


def users_of_op(op: Op) -> list[Op]:
    return [user for result in result_slots(op) for user in readers_of(result)]


def content_inputs(op: Op) -> list[SSAValue]:
    """The tensors whose elements the op reads."""
    return [member for value in read_values(op) for member in members_of(value) if spec_of(member) is not None]


def tensors_read(op: Op) -> list[SSAValue]:
    """The `content_inputs` that are no settings."""
    settings = [op.operand_values[index] for index, _ in op.definition.settings if index < len(op.operand_values)]
    return [value for value in content_inputs(op) if value not in settings]


def optimizer_ops(ops: Sequence[Op], needed_by: str) -> list[Op]:
    found = [op for op in ops if op.definition.is_optimizer]
    if not found:
        message = f"--{needed_by} needs a training step, but the program has no optimizer"
        raise PirError(message, ops[-1] if ops else None, "run --backward and --optimizer first")
    return found


def raw_gradients(ops: Sequence[Op]) -> dict[SSAValue, Op]:
    """What backward leaves for the update, each with the first op of the update that reads it."""
    found: dict[SSAValue, Op] = {}
    for op in ops:
        if op.role == "optimize" and op.definition.dialect != "pir":
            for value in content_inputs(op):
                maker = maker_of(value)
                if maker.role == "backward" and maker.operand_values and spec_of(value).is_float:
                    found.setdefault(value, op)
    return found


def gradient_chain(update: Op) -> list[SSAValue]:
    """The forms that an optimizer op's gradient takes, from the one that the op reads back to the raw one."""
    value = update.operand("grad")
    assert value is not None
    chain = [value]
    while (maker := maker_of(chain[-1])).role == "optimize":
        alike = [v for v in content_inputs(maker) if spec_of(v).shape == spec_of(value).shape]
        alike = [v for v in alike if maker_of(v).operands or is_variable(maker_of(v))]
        if not alike:
            break
        chain.append(alike[0])
    return chain


def _wants_gradient(op: Op) -> bool:
    return (
        op.flag("trainable", True) and not op.flag("stop_gradient")
        if is_weight(op)
        else not op.flag("stop_gradient", True)
    )


def active_values(ops: Sequence[Op], wanted: Iterable[SSAValue] = ()) -> set[SSAValue]:
    """The floats that depend on a `wanted` value or a trained input, with no `stop_gradient` in between."""
    active = set(wanted)
    for op in ops:
        if op.definition.is_plumbing:
            continue
        if _wants_gradient(op) if op.definition.declares else not active.isdisjoint(content_inputs(op)):
            for index, result in enumerate(op.results):
                if not op.stops_gradient(index):
                    active.update(
                        member for member in members_of(result) if getattr(spec_of(member), "is_float", False)
                    )
            active.update(filter(spec_of, written_values(op)))
    return active


def takes_gradient(value: SSAValue) -> bool:
    """Whether it is among the `active_values`, for a value that depends on few ops."""
    ops: dict[Op, None] = {}
    pending = [(maker_of(value), False)]
    while pending:
        op, is_ready = pending.pop()
        if is_ready:
            ops[op] = None
        elif op not in ops:
            pending += [(op, True), *((maker_of(used), False) for used in content_inputs(op))]
    return value in active_values(list(ops)) or any(is_overwritten(used) for op in ops for used in content_inputs(op))


def batch_feeds(ops: Iterable[Op]) -> list[Op]:
    """The program's inputs that have a first dimension."""
    return [op for op in ops if op.definition.declares and not is_variable(op) and layout_of(op).ndim]
