from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ..analysis.execution.order import read_values
from ..core.diagnostics import position_of
from ..dialects.dist.tensors import FLOATS, Spec
from ..dialects.opdef.emit import Emitter
from ..dialects.opdef.operation import Op, kind_of, producer
from ..dialects.pir.module import body_ops, inside, programs_of, set_body
from .dist_to_dense import dist_to_dense, is_lowered
from .framework.base import Pass


def _is_float(value: SSAValue) -> bool:
    kind = kind_of(value)
    return isinstance(kind, Spec) and kind.dtype in FLOATS


def _description(op: Op) -> str:
    words = [(op.definition.forward or op.definition).short_name]
    if op.role == "backward" and "bwd_recompute_id" not in op.attributes:
        words.insert(0, "the gradient of")
    if layer := op.attr("struct_name", "").strip("/").replace("/", "."):
        words.append(f"in {layer}")
    if at := position_of(op):
        words.append(f"at {at.file}:{at.line}")
    return " ".join(words)


def _sources(op: Op) -> list[SSAValue]:
    members: list[SSAValue] = []
    for value in read_values(op):
        maker = producer(value)
        members += maker.operand_values if maker.definition.packs else [value]
    return list(filter(_is_float, members))


def _computes(op: Op) -> bool:
    """What only moves numbers is never the first. The update comes after all that can be."""
    definition = op.definition
    is_move = (
        definition.is_plumbing
        or definition.communicates
        or definition.moves_to
        or definition.strides
        or op.name == "pir.wait"
    )
    return bool(op.operand_values) and not is_move and op.role != "optimize" and not definition.inplace


@dataclass(frozen=True)
class CheckFinite(Pass):
    """Puts a check after each op of forward and backward, so that a run can name the first that is not finite.

    `parallelize` and `distribute` run it under `torch.autograd.detect_anomaly()`. It lowers the program first.
    """

    name = "check-finite"
    accepts_pruned = True

    def run(self, module: ModuleOp) -> None:
        if not is_lowered(module):
            dist_to_dense(module)
        for program in programs_of(module):
            b = Emitter()
            for op in body_ops(inside(program)):
                b.ops.append(op)
                for result in filter(_is_float, op.results if _computes(op) else ()):
                    b.like(op).emit("pir.check_finite", result, _sources(op) or None, what=_description(op))
            set_body(inside(program), b.ops)
