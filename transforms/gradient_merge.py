from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from ..analysis.sharding.meshes import tensor_inputs
from ..analysis.slots import members_of, result_slots, written_values
from ..analysis.training import (
    GRADIENT_SUFFIX,
    gradient_chain,
    maker_of,
    optimizer_ops,
    raw_gradients,
    users_of_op,
)
from ..core.diagnostics import PirError, nearest
from ..dialects import pd_op
from ..dialects.dist.tensors import Spec, wide
from ..dialects.opdef.emit import Emitter
from ..dialects.opdef.operation import Op, producer, retype, spec_of
from ..dialects.pd_op import AddNOp, AssignOp, CastOp, ShareDataInplaceOp
from ..dialects.pir import ScheduleOp
from ..dialects.pir.module import (
    body_ops,
    dist_attr_of,
    holder,
    is_variable,
    name_of,
    set_body,
    set_header,
)
from ..dialects.pir.verify import MAX_MICRO_BATCHES
from .editing.editor import Editor, redirect
from .framework.base import Pass, option
from .propagate import propagate

# Linear ops that only move, convert or add gradients, so they may as well be applied to the merged ones.
_MOVING = CastOp | pd_op.SliceOp | AssignOp | ShareDataInplaceOp | AddNOp


def _moves(op: Op) -> bool:
    return (op.definition.is_reshard or isinstance(op, _MOVING)) and spec_of(op.results[0]).is_float


def _addends(op: Op) -> Sequence[SSAValue]:
    return members_of(op.operand_values[0])


def _defer_to_update(block: Block, with_reshards: bool) -> None:
    editor = Editor(block)
    for op in reversed(editor.ops):
        if op.role != "backward" or not _moves(op) or op.flag("anchored") or not spec_of(_addends(op)[0]).is_float:
            continue
        if op.definition.is_reshard and not with_reshards:
            continue
        # A sum waits only where it joins stages, as for a tied weight. Elsewhere it would cost more buffers.
        if isinstance(op, AddNOp) and all(editor.mesh_of(value) is editor.meshes.get(op) for value in _addends(op)):
            continue
        users = users_of_op(op)
        if users and all(user.role == "optimize" for user in users):
            for moved in (op, producer(op.operand_values[0])) if isinstance(op, AddNOp) else (op,):
                moved.set_attr("op_role", "optimize")
    update_last = sorted(editor.ops, key=lambda op: op.role == "optimize")
    set_body(block, update_last)


def _accumulator_names(gradients: Sequence[SSAValue], updates: Sequence[Op]) -> dict[SSAValue, str]:
    owners = {gradient_chain(op)[-1]: producer(op.operand_values[0]) for op in updates}
    taken: Counter[str] = Counter()
    names: dict[SSAValue, str] = {}
    for gradient in gradients:
        owner = owners.get(gradient)
        stem = name_of(owner) if owner is not None and owner.definition.declares else "addend"
        names[gradient] = f"{stem}{GRADIENT_SUFFIX}@MERGE" + (f"_{taken[stem]}" if taken[stem] else "")
        taken[stem] += 1
    return names


class _Weighting:
    """Weighs each micro-batch's gradients by a scalar output, such as its count of tokens."""

    def __init__(self, editor: Editor, name: str) -> None:
        outputs = {name_of(op): op for op in editor.ops if op.definition.publishes}
        if name not in outputs:
            raise PirError(f"the program has no output '{name}' to weigh by", editor.ops[-1], nearest(name, outputs))
        value = outputs[name].operand_values[0]
        self.maker = maker_of(value)
        if spec_of(value).size != 1 or not spec_of(value).is_static or self.maker.role != "forward":
            raise PirError(f"'{name}' should be one number from the forward pass, to weigh by", outputs[name])
        dtype = "float64" if spec_of(value).dtype == "float64" else "float32"
        mesh, b = editor.meshes.get(self.maker), editor.after(self.maker, fwd_recompute_id=None)
        self.weight = b.reshape(b.cast(value, dtype=dtype), [])
        self.total = editor.scalar(f"{name}@MERGE", dtype, mesh, 0.0, self.maker)
        b.add_(self.total, self.weight)

    def weighed(self, b: Emitter, gradient: SSAValue) -> SSAValue:
        """A micro-batch of weight 0 adds nothing, even where its mean over no tokens is NaN."""
        weight = b.as_dtype(self.weight, spec_of(gradient).dtype)
        return b.where(b.cast(weight, dtype="bool"), b.multiply(gradient, weight), b.zeros_like(gradient))

    def inverse_total(self, b: Emitter) -> SSAValue:
        return b.where(b.cast(self.total, dtype="bool"), b.reciprocal(self.total), b.zeros_like(self.total))


def _accumulate(
    editor: Editor, gradient: SSAValue, name: str, weighting: _Weighting | None, options: "GradientMerge"
) -> SSAValue:
    """An unplaced buffer is partial wherever the gradient is."""
    maker, spec = maker_of(gradient), spec_of(gradient)
    annotation = dist_attr_of(maker)
    if annotation is not None and annotation.is_complete and not maker.definition.is_reshard:
        retype(gradient, spec.with_dist(annotation.results[list(result_slots(maker)).index(gradient)]))
    dtype = wide(spec.dtype) if options.wide else spec.dtype
    dist = None if options.sync_after_accumulate else spec_of(gradient).dist
    total = editor.variable(name, Spec(spec.shape, dtype, dist and dist.reduced), editor.meshes.get(maker), 0.0, maker)
    b = editor.after(maker, bwd_recompute_id=None)
    addend = b.as_dtype(gradient, dtype, master_grad_cast=True)
    b.add_(total, weighting.weighed(b, addend) if weighting else addend)
    return total


def _read_merged(editor: Editor, update: Sequence[Op], merged: dict[SSAValue, SSAValue]) -> None:
    """Keeps the merged gradients in float32 for as long as the update only moves them."""
    dtypes = {value: spec_of(value).dtype for value in merged}
    rounded: dict[SSAValue, SSAValue] = {}
    for op in update:
        inputs = [value for value in dict.fromkeys(tensor_inputs(op)) if value in merged]
        stays_wide = bool(inputs) and _moves(op) and all(value in merged for value in _addends(op))
        for value in inputs:
            if not stays_wide and value not in rounded:
                rounded[value] = editor.before(op).as_dtype(merged[value], dtypes[value])
            redirect(value, merged[value] if stays_wide else rounded[value], lambda user, op=op: user is op)
        if stays_wide:
            result, source = op.results[0], merged[inputs[0]]
            dtypes[result], merged[result] = spec_of(result).dtype, result
            if not isinstance(op, CastOp):
                retype(result, spec_of(result).with_dtype(spec_of(source).dtype))
            elif spec_of(result).itemsize <= spec_of(source).itemsize:
                merged[result] = source
                editor.remove(op)


def merge_gradients(block: Block, options: "GradientMerge", needed_by: str = "gradient-merge") -> None:
    steps, avg = options.steps, options.avg
    optimizer_ops(body_ops(block), needed_by)
    if not options.sync_after_accumulate:
        propagate(block)
    _defer_to_update(block, with_reshards=options.sync_after_accumulate)
    editor = Editor(block)
    update = [op for op in editor.ops if op.role == "optimize" and not op.definition.is_plumbing]
    names = _accumulator_names(list(raw_gradients(editor.ops)), optimizer_ops(update, needed_by))
    # Unscaling writes over its gradients, so it needs copies. Otherwise the buffers themselves serve.
    needs_copies = any(
        spec_of(value) and not is_variable(producer(value)) for op in update for value in written_values(op)
    )
    as_update = {"op_role": "optimize", "chunk_id": None, "bwd_recompute_id": None, "fwd_recompute_id": None}
    weighting, inverse = _Weighting(editor, options.weight) if options.weight else None, None
    if weighting:
        inverse = weighting.inverse_total(editor.before(update[0], weighting.maker, **as_update)) if avg else None
        editor.at_end(weighting.maker, **as_update).fill_(weighting.total, 0.0)
    merged: dict[SSAValue, SSAValue] = {}
    for gradient, name in names.items() if steps > 1 or weighting else ():
        total, maker = _accumulate(editor, gradient, name, weighting, options), maker_of(gradient)
        b, merged[gradient] = editor.before(update[0], maker, **as_update), total
        if needs_copies or avg:
            dtype = spec_of(total).dtype
            factor = (
                b.as_dtype(inverse, dtype)
                if inverse
                else b.constant(1 / steps if avg else 1.0, dtype, (1,), place="cpu")
            )
            scaled = (b.scale if needs_copies else b.scale_)(total, factor)
            merged[gradient] = scaled if needs_copies else total
        editor.at_end(maker, **as_update).fill_(total, 0.0)
    _read_merged(editor, update, merged)
    editor.finish()
    set_header(block, holder(ScheduleOp, micro_batches=steps, avg=avg, weight=options.weight))


@dataclass(frozen=True)
class GradientMerge(Pass):
    """Accumulates gradients in float32 buffers, and runs the update on every `steps`-th micro-batch.

    Reductions, gathers, casts and slices that only the update needs run once for each update. The average
    comes first, so unscaling and clipping act on the averaged gradient.
    """

    name = "gradient-merge"
    accepts_scheduled = False

    steps: int = option(2, "micro-batches for each update")
    avg: bool = option(True, "average the gradients instead of summing them")
    weight: str | None = option(None, "weigh each micro-batch by this scalar output, such as its count of tokens")
    sync_after_accumulate: bool = option(
        True, "reduce across ranks once for each update; false reduces after every micro-batch"
    )
    wide: bool = option(True, "accumulate in float32; false keeps 16-bit gradients so, which rounds at each addition")

    def __post_init__(self) -> None:
        self.check(0 < self.steps <= MAX_MICRO_BATCHES, f"steps lies from 1 to {MAX_MICRO_BATCHES}")

    def run(self, module: ModuleOp) -> None:
        merge_gradients(module.body.block, self)
