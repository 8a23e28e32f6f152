from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from ..dialects.opdef.calls import call_of
from ..dialects.opdef.operation import walk
from ..dialects.opdef.rule_text import RULE, describe_rule
from ..dialects.pir.module import body_ops, main_blocks
from .framework.base import Pass


@dataclass(frozen=True)
class PrintRules(Pass):
    """Gives each op its sharding rule as the attribute `sharding_rule`, for reading and for FileCheck.

    Letters are factors, as in einsum, and `.` is a dimension that stays whole. `reduce` says what a split
    factor that a result lacks leaves, and `linear` names the operands through which a partial may pass. On an
    unknown op you can write the attribute yourself, with operands named by their positions, as in `linear=0|1`.
    """

    name = "print-rules"
    accepts_pruned = True

    def run(self, module: ModuleOp) -> None:
        for op in (op for block in main_blocks(module) for op in walk(body_ops(block))):
            if not op.definition.is_plumbing and not op.definition.variadic:
                op.set_attr(RULE, describe_rule(call_of(op)))
