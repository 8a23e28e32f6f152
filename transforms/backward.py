from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from ..analysis.execution.storage import Accesses
from ..analysis.sharding.meshes import tensor_inputs
from ..analysis.slots import result_slots, written_values
from ..analysis.training import GRADIENT_SUFFIX, LABEL_COUNT, active_values, content_inputs, maker_of
from ..core.diagnostics import PirError, nearest, refuse_ops
from ..dialects.dist.mesh import Mesh
from ..dialects.dist.pieces import cut_axes
from ..dialects.dist.placement import Partial
from ..dialects.dist.tensors import wide
from ..dialects.opdef.calls import call_of
from ..dialects.opdef.emit import Emitter
from ..dialects.opdef.operation import Op, producer, retype, spec_of
from ..dialects.pd_op import AddOp, CastOp, FlashAttnOp, IfOp, WhileOp
from ..dialects.pir import LinearCrossEntropyOp
from ..dialects.pir.cuts import Cut, cut_of, emit_cut
from ..dialects.pir.head_loss import slope_types
from ..dialects.pir.module import body_ops, dist_attr_of, is_variable, is_weight, name_of, set_body
from .editing.attention import write_out
from .editing.editor import Editor
from .editing.gradients import has_gradient, operand_gradients
from .editing.label_count import yield_label_count
from .editing.meshes import split_like_forward
from .editing.normal_form import normalize, out_of_place
from .framework.base import Pass, option


def find_loss(ops: Sequence[Op], name: str | None) -> Op:
    outputs = {name_of(op): op for op in ops if op.definition.publishes}
    last = ops[-1] if ops else None
    if name is not None:
        if name not in outputs:
            raise PirError(f"the program has no output '{name}'", last, nearest(name, outputs))
        return outputs[name]
    specs = {name: spec_of(op.operand_values[0]) for name, op in outputs.items()}
    if "loss" in outputs and specs["loss"].size == 1:
        return outputs["loss"]
    scalars = [name for name, spec in specs.items() if spec.is_float and spec.is_static and spec.size == 1]
    if len(scalars) != 1:
        found = f"{len(scalars)} scalar outputs" + (f" ({', '.join(scalars)})" if scalars else "")
        raise PirError(f"cannot tell the loss: the program has {found}", last, 'name it: --backward="loss=NAME"')
    return outputs[scalars[0]]


class _Differentiator:
    def __init__(self, editor: Editor) -> None:
        self.editor, self.active = editor, active_values(editor.ops)
        self.accesses = Accesses(editor.ops)
        # For each value, the addends of its gradient, by the mesh on which they arise.
        self.addends: dict[SSAValue, dict[Mesh | None, list[tuple[SSAValue, Op]]]] = {}
        # For each name, the gradient of each of its declarations.
        self.found: dict[str, list[tuple[SSAValue, Op]]] = {}

    def emitter(self, like: Op) -> Emitter:
        return self.editor.at_end(like, op_role="backward", fwd_recompute_id=None)

    def seed_outputs(self) -> None:
        """Each output that takes a gradient gets it from an input."""
        for output in self.editor.ops:
            if output.definition.publishes and (value := output.operand_values[0]) in self.active:
                attrs = {"name": name_of(output) + GRADIENT_SUFFIX}
                seed = self.emitter(output).raw("pd_op.data", [], [spec_of(value).plain], attrs)
                self.add(value, seed.results[0], maker_of(value))

    def seed_loss(self, loss: Op, count: SSAValue | None) -> None:
        value = loss.operand_values[0]
        if value not in self.active:
            raise PirError(f"the loss '{name_of(loss)}' depends on nothing that is trainable", loss)
        b, dtype = self.emitter(maker_of(value)), spec_of(value).dtype
        seed = b.full_like(value, 1.0, dtype=dtype)
        if count is not None:
            # It is a multiple of the seed, so it is merged and scaled just as the gradients are.
            total = b.multiply(b.as_dtype(b.reshape(seed, []), wide(dtype)), b.as_dtype(count, wide(dtype)))
            b.raw("pir.shadow_output", [total], [], {"output_name": LABEL_COUNT + GRADIENT_SUFFIX})
            seed = b.reshape(b.as_dtype(total, dtype), spec_of(value).shape)
        self.add(value, seed, maker_of(value))

    def run(self, last: Op) -> None:
        """Goes back from that op."""
        ops = self.editor.ops
        first_users = {v: op for op in reversed(ops) if not op.definition.is_plumbing for v in tensor_inputs(op)}
        for position in reversed(range(ops.index(last) + 1)):
            op = ops[position]
            if op.definition.is_plumbing or op.definition.declares:
                continue
            if any(result in self.addends for result in (*result_slots(op), *written_values(op))):
                self.differentiate(op, position)
            # A weight's gradient is finished as early as it can be, so that its addends are freed.
            for used in tensor_inputs(op):
                if used in self.addends and first_users[used] is op and producer(used).definition.declares:
                    self.finish_input(used, op)
        for name, parts in self.found.items():
            b = self.emitter(parts[-1][1])
            total = b.add_n([part for part, _ in parts]) if len(parts) > 1 else parts[0][0]
            b.raw("pir.shadow_output", [total], [], {"output_name": name + GRADIENT_SUFFIX})

    def add(self, value: SSAValue, addend: SSAValue, at: Op) -> None:
        self.addends.setdefault(value, {}).setdefault(self.editor.meshes.get(at), []).append((addend, at))

    def total(self, value: SSAValue, like: Op) -> SSAValue | None:
        """Each mesh adds up its own part, so that only one tensor crosses."""
        groups = self.addends.pop(value, {})
        if not groups:
            return None
        own = [addend for addend, _ in groups.pop(self.editor.meshes.get(like), ())]
        for group in groups.values():
            own.append(self.emitter(group[-1][1]).add_n([a for a, _ in group]) if len(group) > 1 else group[0][0])
        return self.emitter(like).add_n(own) if len(own) > 1 else own[0]

    def finish_input(self, value: SSAValue, user: Op) -> None:
        declaration, meshes = producer(value), self.editor.meshes
        like = user if meshes.get(user) is meshes.get(declaration) else declaration
        gradient = self.total(value, like)
        assert gradient is not None
        if declaration.flag("regather") and spec_of(value).dist:
            b = self.emitter(like)
            gradient = b.as_dtype(gradient, wide(spec_of(value).dtype), master_grad_cast=True)
            shards = spec_of(gradient).with_dist(spec_of(value).dist)
            gradient = b.raw("dist.reshard", [gradient], [shards], {"anchored": True}).results[0]
        self.found.setdefault(name_of(declaration), []).append((gradient, like))

    def differentiate(self, op: Op, position: int) -> None:
        definition = op.definition
        if definition.cuts_mesh:
            self.cut_back(op)
            return
        if not has_gradient(op):
            hint = "mark its result with stop_gradient = true, or define its gradient"
            if not definition.is_known:
                unknown = [other for other in self.editor.ops if not other.definition.is_known]
                refuse_ops(unknown, "no definition, and so no gradient", hint)
            raise PirError(f"the loss depends on {op.name}, which has no gradient", op, hint)
        if definition.is_reshard:
            self.reshard_back(op)
            return
        incoming = {result: self.total(result, op) for result in result_slots(op)}
        if isinstance(op, AddOp) and self.only_shifts_a_weight(op) and (gradient := incoming[op.out]):
            self.add(op.x, gradient, op)
            return
        b = self.emitter(op)
        gradients = operand_gradients(op, b, incoming, self.active)
        self.refuse_overwritten(op, position, b.ops)
        for new in b.ops if op.flag("in_float32") else ():
            new.set_attr("in_float32", True)
        if definition.is_product and b.ops:
            split_like_forward(b.ops[-1], op)
        for operand, gradient in gradients:
            self.add(operand, gradient, op)

    def only_shifts_a_weight(self, op: AddOp) -> bool:
        """As `weight + 1` does in Gemma's norms. Without an op for it, the gradient can share a reduction."""
        source = producer(op.x)
        while isinstance(source, CastOp):
            source = producer(source.x)
        return is_weight(source) and op.y not in self.active and spec_of(op.x).plain is spec_of(op.out).plain

    def reshard_back(self, op: Op) -> None:
        source, gradient = op.operand_values[0], self.total(op.results[0], op)
        assert gradient is not None
        spec, at = spec_of(source).with_dtype(spec_of(gradient).dtype), op
        if spec.dist is not None and not is_variable(producer(source)):
            # The gradient of a partial is whole on every rank.
            at = maker_of(source)
            gradient = self.emitter(at).raw("dist.reshard", [gradient], [spec.with_dist(spec.dist.reduced)]).results[0]
        self.add(source, gradient, at)

    def cut_back(self, op: Op) -> None:
        """A split's gradient is a join, and a join's a split. Equal pieces count as their average."""
        cut = cut_of(op)
        whole, axes = cut.whole.placed, cut_axes(cut.whole.placed.mesh, cut.pieces[0].placed.mesh)
        pieces = [piece.with_dist(piece.placed.reduced) for piece in cut.pieces]
        placed, ways = whole.reduced, 1
        for axis in (axis for axis in axes if not whole.placements[axis].is_shard()):
            placed = placed.with_axis(axis, Partial()) if op.definition.cuts_mesh == "split" else placed
            ways *= 1 if whole.placements[axis] is Partial() else whole.mesh.shape[axis]
        back, factor = Cut(cut.whole.with_dist(placed), pieces), op.attr("gradient_scale", 1)
        if op.definition.cuts_mesh == "split":
            likes = [next(iter(self.addends.get(piece, {}).values()), [(piece, op)])[0][1] for piece in op.results]
            parts = [
                self.total(piece, like) or self.emitter(like).zeros_like(piece)
                for piece, like in zip(op.results, likes)
            ]
            b = self.emitter(op)
            joined = emit_cut(b, parts, back, is_split=False)[0]
            self.add(op.operand_values[0], joined if factor == 1 else b.scale(joined, factor), op)
            return
        gradient, b = self.total(op.results[0], op), self.emitter(op)
        assert gradient is not None
        parts = emit_cut(b, [b.scale(gradient, factor / ways) if factor != ways else gradient], back, is_split=True)
        for piece, part in zip(op.operand_values, parts):
            if piece in self.active:
                self.add(piece, part, maker_of(piece))

    def refuse_overwritten(self, op: Op, position: int, emitted: Sequence[Op]) -> None:
        for value in (
            (v for new in emitted if not new.definition.is_plumbing for v in content_inputs(new))
            if self.accesses.writes
            else ()
        ):
            if self.accesses.written_between(value, position, len(self.editor.ops)):
                hint = "write to a copy, made with assign"
                raise PirError(f"the gradient of {op.name} needs a value that a later op overwrites", op, hint)


def _without_regions(block: Block) -> list[Op]:
    """Those that take no gradient stay. One that is flattened may have held others."""
    ops = normalize(block)
    while regions := [op for op in ops if isinstance(op, IfOp | WhileOp)]:
        active = active_values(ops)
        chosen = {op for op in regions if any(r in active and r.first_use for r in op.results)}
        if not chosen:
            break
        # It evaluates constants, and only that needs NumPy.
        from .editing.regions import flatten_regions

        flatten_regions(block, chosen, active)
        ops = normalize(block)
    return ops


def _with_learnt_masks_written_out(block: Block) -> list[Op]:
    """Fused attention has no gradient for its mask, which a position bias needs."""
    ops = _without_regions(block)
    masked = [op for op in ops if isinstance(op, FlashAttnOp) and op.operand("attn_mask")]
    active = active_values(ops) if masked else set()
    learnt = [op for op in masked if op.operand("attn_mask") in active and op.role == "forward"]
    for op in learnt:
        write_out(op)
    return normalize(block) if learnt else ops


def _ask_for_slopes(ops: Sequence[Op]) -> None:
    """A fused loss that is summed works its gradients out beside it, unless its placements are decided already."""
    losses = [op for op in ops if isinstance(op, LinearCrossEntropyOp) and op.summed]
    active = active_values(ops) if losses else set()
    for op in losses:
        annotation = dist_attr_of(op)
        if op.loss in active and not (annotation and annotation.is_complete):
            for operand, slope, spec in zip(op.operand_values, op.results[2:], slope_types(call_of(op))):
                retype(slope, spec if operand in active else None)


def differentiate(block: Block, loss: str | None, weighted: bool = False, seeded: bool = False) -> None:
    ops = _with_learnt_masks_written_out(block)
    trained = next((op for op in ops if op.role != "forward" or op.definition.is_optimizer), None)
    if trained is not None:
        raise PirError("the program has a backward pass already", trained, "give the forward program alone")
    set_body(block, out_of_place(ops, lambda op: not any(is_variable(producer(v)) for v in written_values(op))))
    _ask_for_slopes(body_ops(block))
    if seeded:
        editor = Editor(block)
        differentiator = _Differentiator(editor)
        differentiator.seed_outputs()
        differentiator.run(editor.ops[-1])
    else:
        output = find_loss(body_ops(block), loss)
        count = yield_label_count(block, output) if weighted else None
        editor = Editor(block)
        differentiator = _Differentiator(editor)
        differentiator.seed_loss(output, count)
        differentiator.run(output)
    editor.finish()


@dataclass(frozen=True)
class Backward(Pass):
    """Adds the gradient of the loss for each trainable weight, as the output `<weight>@GRAD`.

    It honours `trainable` and `stop_gradient`; an input with `stop_gradient = false` gets a gradient too. The
    gradients of a weight that is used twice, or declared on several stages, are summed. A loss that is no
    scalar stands for its sum. A `while` that takes a gradient is unrolled, so its count must not depend on the data. Of
    such an `if` both branches run, and the results are picked.

    With `weighted`, the gradients are those of the loss times the count that it divides by, and the program also yields
    that `label_count`. `--optimizer` divides by the count of the whole step, so micro-batches do not change the update.
    """

    name = "backward"
    accepts_scheduled = False

    loss: str | None = option(None, "the output to differentiate (default: `loss`, or the only scalar one)")
    weighted: bool = option(
        False, "make each micro-batch count as much as it has valid labels, where the loss is a mean over those"
    )
    seeded: bool = option(False, "take no loss, but the gradient of each output, as the input `<output>@GRAD`")

    def __post_init__(self) -> None:
        self.check(not (self.seeded and (self.loss or self.weighted)), "with seeded there is no loss")

    def run(self, module: ModuleOp) -> None:
        differentiate(module.body.block, self.loss, self.weighted, self.seeded)
