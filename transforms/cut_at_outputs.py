from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from ..analysis.training import GRADIENT_SUFFIX
from ..core.diagnostics import PirError
from ..dialects.opdef.operation import Op, producer, users_of
from ..dialects.pir.module import body_ops, inputs_of, inside, is_variable, name_of, programs_of
from .dist_to_dense import dist_to_dense, is_lowered
from .framework.base import Pass


def _is_gradient(op: Op) -> bool:
    """Whether it is the input or the output for one."""
    is_named = op.definition.declares or op.definition.publishes
    return bool(is_named) and not is_variable(op) and name_of(op).endswith(GRADIENT_SUFFIX)


def _forward_job(ops: Sequence[Op]) -> set[Op]:
    """The forward ops that wait for no gradient, and all that those need."""
    waiting: set[Op] = set()
    for op in ops:
        if _is_gradient(op) or not waiting.isdisjoint(map(producer, inputs_of(op))):
            waiting.add(op)
    forward: set[Op] = set()
    for op in reversed(ops):
        is_output = op.definition.publishes and not _is_gradient(op)
        is_helper = op.definition.is_plumbing or not op.operand_values
        is_needed = any(user in forward for result in op.results for user in users_of(result))
        if is_output or is_needed or (op.role == "forward" and op not in waiting and not is_helper):
            if op in waiting:
                raise PirError("an output depends on the gradient of an output", op)
            forward.add(op)
    return forward


@dataclass(frozen=True)
class CutAtOutputs(Pass):
    """Gives each rank's program two jobs: `forward` up to the outputs, and `backward`, which takes their gradients.

    Other code can then run between the two, as the user's own loss does. It is for a program without a schedule, after
    `--backward="seeded=true"`, and lowers it first.
    """

    name = "cut-at-outputs"
    accepts_pruned = True
    accepts_scheduled = False

    def run(self, module: ModuleOp) -> None:
        if not is_lowered(module):
            dist_to_dense(module)
        for program in programs_of(module):
            if "jobs" in program.attributes:
                raise PirError("--cut-at-outputs needs a program that has no jobs yet", program)
            ops = body_ops(inside(program))
            forward = _forward_job(ops)
            for op in ops:
                if not is_variable(op) and not op.definition.is_plumbing:
                    op.set_attr("job", "forward" if op in forward else "backward")
            program.set_attr("jobs", ["forward:0", "backward:0"])
