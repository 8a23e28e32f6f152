from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from ..analysis.execution.buckets import is_linear_layer
from ..analysis.training import content_inputs, maker_of, users_of_op
from ..core.sizes import example
from ..dialects.opdef.operation import Op, spec_of
from .editing.editor import Editor
from .framework.base import Pass
from .recompute.cloning import clone_unmarked


def _widens(op: Op) -> bool:
    return is_linear_layer(op) and example(spec_of(op.results[0]).size) > example(spec_of(op.operand_values[0]).size)


def mlp_interiors(ops: Sequence[Op]) -> list[list[Op]]:
    """For each MLP, the matmuls that widen its input, and what leads from there to the next matmul."""
    forward = [op for op in ops if op.role == "forward" and not op.definition.is_plumbing]
    # For each op from which all ways end at a projection, the first of those.
    ends: dict[Op, Op] = {}
    for op in reversed(forward):
        users = [user for user in users_of_op(op) if user.role == "forward"]
        if users and (_widens(op) or not op.definition.is_product):
            reached = [user if is_linear_layer(user) else ends.get(user) for user in users]
            if all(reached):
                ends[op] = next(filter(None, reached))
    interiors: dict[Op, list[Op]] = {}
    inner: set[Op] = set()
    for op in forward:
        if op in ends and (_widens(op) or not inner.isdisjoint(map(maker_of, content_inputs(op)))):
            inner.add(op)
            interiors.setdefault(ends[op], []).append(op)
    return list(interiors.values())


@dataclass(frozen=True)
class RecomputeMlps(Pass):
    """Computes the wide inside of each MLP again in backward, where `--tile` then never holds it whole.

    `--tile` runs it by itself. Run it earlier if `--zero` is to gather the weights for it too.
    """

    name = "recompute-mlps"

    def run(self, module: ModuleOp) -> None:
        editor = Editor(module.body.block)
        clone_unmarked(editor, mlp_interiors(editor.ops))
        editor.finish()
