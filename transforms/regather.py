from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from ..analysis.training import readers_of
from ..dialects.pd_op import CastOp
from .editing.editor import Editor
from .framework.base import Pass
from .recompute.cloning import Segment, clone_segment


@dataclass(frozen=True)
class Regather(Pass):
    """Repeats in backward each `dist.reshard` that is marked `regather`, so that only its smaller operand is kept.

    `--shard-layers` marks the gathers of a split sequence. Run it after `--backward`.
    """

    name = "regather"
    accepts_scheduled = False

    def run(self, module: ModuleOp) -> None:
        editor = Editor(module.body.block)
        gathers = [op for op in editor.ops if op.role == "forward" and op.definition.is_reshard and op.flag("regather")]
        first_number = 1 + max((op.attr("fwd_recompute_id", -1) for op in editor.ops), default=-1)
        for number, gather in enumerate(gathers, first_number):
            gather.set_attr("regather", None)
            # Under mixed precision, it is the cast of the gathered tensor that backward reads.
            casts = [op for op in readers_of(gather.results[0]) if isinstance(op, CastOp) and op.role == "forward"]
            positions = sorted(editor.position[op] for op in (gather, *casts))
            clone_segment(editor, Segment(number, tuple(positions), editor.meshes.get(gather)))
        editor.finish()
