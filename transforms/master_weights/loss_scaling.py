"""Dynamic loss scaling."""

from __future__ import annotations

import math

from xdsl.ir import Block, SSAValue

from ...analysis.sharding.stages import chunk_of
from ...analysis.training import GRADIENT_NORM, maker_of, raw_gradients
from ...core.diagnostics import PirError
from ...dialects.dist.mesh import Mesh
from ...dialects.dist.placement import OpDistAttr
from ...dialects.dist.tensors import wide
from ...dialects.opdef.calls import constant_of
from ...dialects.opdef.operation import Op, producer, retype, spec_of
from ...dialects.opdef.terms import Term
from ...dialects.pd_op import FullLikeOp, ScaleInplaceOp
from ...dialects.pir.module import dist_attr_of, inputs_of, is_variable, name_of
from ..editing.editor import Editor, redirect
from ..editing.meshes import put_on


def give_operand(editor: Editor, op: Op, name: str, value: SSAValue) -> None:
    """Fills an optional operand of an optimizer op, and the result that stands for it."""
    definition, b = op.definition, editor.before(op)
    missing = definition.operands[len(op.operand_values) :]
    op.operands = [*op.operand_values, *(b.operand(port, None) for port in missing)]
    op.operands[definition.operand_index[name]] = value
    for port, result in zip(definition.results, op.results):
        if definition.inplace.get(port.name) == name:
            retype(result, spec_of(value))
    if dist_attr_of(op) is not None:
        op.set_attr("op_dist_attr", OpDistAttr(editor.meshes[op], (), (), chunk_of(op)))


def _seed_of(ops: list[Op]) -> Op:
    """The op that fills the loss's gradient with ones."""
    for op in ops:
        if op.role == "backward" and isinstance(op, FullLikeOp) and constant_of(op.operand_values[1]) != (0,):
            return op
    raise PirError(
        "cannot find where the backward pass starts, so its loss cannot be scaled", ops[-1], "use dtype=bf16"
    )


class _Skipping:
    """Keeps an update from changing any weight or state after an overflow.

    The gradients are zero by then, but weight decay and momentum would act without them.
    """

    def __init__(self, editor: Editor, overflowed: SSAValue) -> None:
        self.editor = editor
        self.overflowed = overflowed
        self.replacements: dict[tuple[SSAValue, float, Mesh | None], SSAValue] = {}

    def _replace_on_overflow(self, op: Op, index: int, number: float) -> None:
        """Makes the operand at `index` read as `number` after an overflow, and as before in any other step."""
        value = op.operand_values[index]
        # All weights usually have one learning rate, so one replacement on each mesh serves them all.
        key = value, number, self.editor.meshes.get(op)
        if key not in self.replacements:
            b = self.editor.before(op)
            overflowed = Term(b, self.overflowed).view()
            replacement = overflowed.choose(number, Term(b, value))
            self.replacements[key] = replacement.value
        op.set_operand(index, self.replacements[key])

    def _skip_optimizer(self, update: Op) -> None:
        ports = update.definition.operand_index
        if "skip_update" in ports:
            if update.operand("skip_update") is None:
                give_operand(self.editor, update, "skip_update", self.overflowed)
            else:
                self._replace_on_overflow(update, ports["skip_update"], True)
            return
        # SGD and momentum have no flag to skip by. They get a rate of zero, and the velocity is put back afterwards.
        if "learning_rate" in ports:
            self._replace_on_overflow(update, ports["learning_rate"], 0)
        if "velocity" in ports:
            velocity = update.operand_values[ports["velocity"]]
            saved = self.editor.before(update).assign(velocity)
            b = self.editor.after(update)
            overflowed = b.reshape(self.overflowed, [])
            kept = b.where(overflowed, saved, velocity)
            b.assign_out_(kept, velocity)

    def visit(self, op: Op) -> None:
        if op.role != "optimize":
            return
        if op.definition.is_optimizer:
            self._skip_optimizer(op)
        elif isinstance(op, ScaleInplaceOp) and is_variable(producer(op.x)):
            # A decay or a momentum that follows a schedule is applied ahead of the optimizer's op.
            self._replace_on_overflow(op, op.definition.operand_index["scale"], 1)
        elif op.definition.publishes and name_of(op) == GRADIENT_NORM:
            # It is the norm of the zeroed gradients, which would hide the overflow.
            self._replace_on_overflow(op, 0, math.inf)


def _unscale_outputs(editor: Editor, seed: Op, scale: SSAValue) -> None:
    """A gradient that the program yields, such as an input's, keeps its meaning."""
    scaled = set[SSAValue](seed.results)
    for op in editor.ops:
        if scaled.isdisjoint(inputs_of(op)):
            continue
        if op.definition.publishes:
            gradient = op.operand_values[0]
            dtype, b = spec_of(gradient).dtype, editor.after(producer(gradient), op_role="backward")
            divisor = b.as_dtype(b.reshape(scale, []), wide(dtype))
            op.operands[0] = b.as_dtype(b.divide(b.as_dtype(gradient, wide(dtype)), divisor), dtype)
        elif op.role != "optimize":
            scaled.update(op.results)


def add_loss_scaling(block: Block, initial_scale: float) -> None:
    """One flag and one scale serve all stages, so every rank skips the same updates."""
    editor = Editor(block)
    gradients, seed = raw_gradients(editor.ops), _seed_of(editor.ops)
    everywhere = Mesh.union(list(dict.fromkeys(editor.meshes.values()))) if editor.meshes else None
    scale = editor.scalar("loss_scaling_0", "float32", everywhere, initial_scale, seed)
    _unscale_outputs(editor, seed, scale)
    b = editor.after(seed)
    scaled = b.multiply(seed.results[0], b.as_dtype(b.reshape(scale, []), spec_of(seed.results[0]).dtype))
    redirect(seed.results[0], scaled, lambda user: user not in b.ops)

    first = next(iter(gradients.values()))
    widened: list[SSAValue] = []
    for gradient in gradients:
        b = editor.before(first, maker_of(gradient), op_role="optimize")
        copy = b.cast(gradient, dtype=wide(spec_of(gradient).dtype), master_grad_cast=True)
        redirect(gradient, copy, lambda user: user.role == "optimize")
        widened.append(copy)
    copies = set(widened)
    for op in editor.ops:
        if op.flag("master_grad_cast") and op.operand_values[0] in copies:
            op.results[0].replace_all_uses_with(op.operand_values[0])
            editor.remove(op)
    b = editor.before(first)
    _, overflowed = b.check_finite_and_unscale_(widened, scale)
    counters = [editor.scalar(f"num_{kind}_steps_0", "int32", everywhere, 0, seed) for kind in ("good", "bad")]
    b.update_loss_scaling_(widened, overflowed, scale, *counters, b.constant(0, "bool", (1,), place="cpu"))
    put_on(b.ops, everywhere)
    skipping = _Skipping(editor, overflowed)
    for op in editor.ops:
        skipping.visit(op)
    editor.finish()
