from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from ..analysis.training import GRADIENT_SUFFIX
from ..dialects.dist.placement import Shard, TensorDistAttr
from ..dialects.opdef.operation import Op, retype, spec_of
from ..dialects.pir.module import is_variable, name_of
from .editing.editor import Editor
from .framework.base import Pass


def _is_seed(op: Op) -> bool:
    return bool(op.definition.declares) and not is_variable(op) and name_of(op).endswith(GRADIENT_SUFFIX)


@dataclass(frozen=True)
class OwnRows(Pass):
    """Splits the first dimension of each output over all axes of its mesh, and that of each output's gradient too.

    After `--stack-ranks` for all ranks, each rank then gets the outputs of the rows that it has brought, whatever
    tensor parallelism does in between. Run it after `--backward="seeded=true"`.
    """

    name = "own-rows"
    accepts_scheduled = False

    def run(self, module: ModuleOp) -> None:
        editor = Editor(module.body.block)
        of_weights = {name_of(op) + GRADIENT_SUFFIX for op in editor.ops if is_variable(op)}
        for op, mesh in editor.meshes.items():
            own = TensorDistAttr(mesh, (Shard(0),) * mesh.ndim)
            is_output = op.definition.publishes and name_of(op) not in of_weights
            if is_output and (spec := spec_of(op.operand_values[0])).ndim:
                reshard = editor.before(op).raw("dist.reshard", op.operand_values, [spec.with_dist(own)])
                op.set_operand(0, reshard.results[0])
            elif _is_seed(op) and (spec := spec_of(op.results[0])).ndim:
                retype(op.results[0], spec.with_dist(own))
        editor.finish()
