from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ..analysis.execution.order import read_values
from ..analysis.training import readers_of
from ..dialects.opdef.operation import Op, producer, spec_of
from ..dialects.pd_op import LayerNormOp, RmsNormOp, SwigluOp
from ..dialects.pd_op.elementwise import Elementwise
from ..dialects.pir import GegluOp
from ..dialects.pir.module import is_variable
from .editing.editor import Editor
from .framework.base import Pass
from .recompute.cloning import clone_segment, segments_of


def _is_read_in_backward(value: SSAValue) -> bool:
    return any(user.role == "backward" and value in read_values(user) for user in readers_of(value))


def _is_cheap(op: Op) -> bool:
    is_one_pass = isinstance(op.definition, Elementwise) or isinstance(op, LayerNormOp | RmsNormOp | SwigluOp | GegluOp)
    return is_one_pass and op.role == "forward" and not op.definition.may_be_random


@dataclass(frozen=True)
class RecomputeCheap(Pass):
    """Computes a norm or an activation again in backward, where that keeps its operands anyway.

    Its result then need not be kept. Run it after `--backward`.
    """

    name = "recompute-cheap"
    accepts_scheduled = False

    def run(self, module: ModuleOp) -> None:
        editor = Editor(module.body.block)
        chosen: list[Op] = []
        dropped: set[SSAValue] = set()
        for op in filter(_is_cheap, editor.ops):
            operands = [value for value in read_values(op) if spec_of(value) and not is_variable(producer(value))]
            are_kept = all(map(_is_read_in_backward, operands)) and dropped.isdisjoint(operands)
            if operands and are_kept and _is_read_in_backward(op.results[0]):
                chosen.append(op)
                dropped.update(op.results)
        for segment in segments_of(editor, [[op] for op in chosen]):
            clone_segment(editor, segment)
        editor.finish()
