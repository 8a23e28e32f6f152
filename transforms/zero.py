from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from ..analysis.execution.runs import is_models_own
from ..analysis.layers import repeated_layers
from ..analysis.slots import members_of, written_values
from ..analysis.training import content_inputs, gradient_chain, maker_of, optimizer_ops, readers_of, users_of_op
from ..core.diagnostics import PirError
from ..dialects.dist.placement import REPLICATE, Partial, Shard, TensorDistAttr
from ..dialects.dist.tensors import Spec, wide
from ..dialects.opdef.operation import Op, producer, retype, spec_of
from ..dialects.pd_op import AddInplaceOp, AddNOp, CastOp
from ..dialects.pir import Float8ScaleOp, QuantizeOp
from ..dialects.pir.module import body_ops, is_variable, is_weight, set_body
from .editing.editor import Editor, redirect
from .editing.meshes import forget, split_axis
from .framework.base import Pass, option
from .propagate import propagate
from .recompute.cloning import clone_unmarked


def _data_axis(ops: list[Op], name: str | None) -> str:
    weights = [op for op in ops if is_weight(op)]
    meshes = dict.fromkeys(spec_of(op.results[0]).placed.mesh for op in weights)
    names = [axis for axis in next(iter(meshes)).names if all(axis in mesh.names for mesh in meshes)] if meshes else []
    if name is None:
        feeds = (spec_of(op.results[0]).placed for op in ops if op.definition.declares and not is_variable(op))
        batched = {axis for dist in feeds for axis, p in zip(dist.mesh.names, dist.placements) if p is Shard(0)}
        name = "dp" if "dp" in names or len(batched) != 1 else batched.pop()
    if name is None or name not in names:
        hint = f"give axis= one of {', '.join(names)}" if names else "name the same axis on every stage"
        raise PirError(f"the weights' mesh has no axis '{name}'", weights[0] if weights else ops[0], hint)
    return name


def _split_further(spec: Spec, axis_names: Sequence[str]) -> TensorDistAttr:
    """A dimension that no other axis splits is preferred, then the smallest tile, then the first dimension."""
    dist = spec.placed
    axes = [axis for axis in map(dist.mesh.names.index, axis_names) if dist.placements[axis] is REPLICATE]
    axes = [axis for axis in axes if dist.mesh.shape[axis] > 1]
    if not axes or spec.size == 1:
        return dist

    def split(dim: int) -> TensorDistAttr:
        return TensorDistAttr(dist.mesh, tuple(Shard(dim) if a in axes else p for a, p in enumerate(dist.placements)))

    def merit(dim: int) -> tuple[bool, int]:
        is_awkward = Shard(dim) in dist.placements or spec.shape[dim] == 1
        return is_awkward, spec.with_dist(split(dim)).largest_tile.size

    return split(min(range(spec.ndim), key=merit))


def _within_groups(block: Block, axes: Sequence[str], group: int) -> tuple[list[str], list[str]]:
    """The innermost of the axes, with `group` ranks together, and the others. One may have to be split for that."""
    mesh = next(spec_of(op.results[0]).placed.mesh for op in body_ops(block) if is_weight(op))
    sizes = {name: size for name, size in zip(mesh.names, mesh.shape) if name in axes}
    inside, across, left = list[str](), list[str](), group
    for name, size in reversed(sizes.items()):
        if left > 1 and left % size and size % left == 0:
            across.append(f"{name}_groups")
            split_axis(block, name, left, across[-1])
            size = left
        is_inside = left > 1 and left % size == 0 and (not across or across[-1] == f"{name}_groups")
        (inside if is_inside else across).append(name)
        left //= size if is_inside else 1
    if left > 1:
        raise PirError(f"{mesh} has no groups of {group} along {' and '.join(sizes)}", body_ops(block)[0])
    return inside, across


def _accumulate_shards(editor: Editor, total: SSAValue, dist: TensorDistAttr) -> None:
    """Each micro-batch's gradient is reduced to shards before it is added."""
    retype(total, spec_of(total).with_dist(dist))
    for op in readers_of(total):
        if isinstance(op, AddInplaceOp) and op.x is total and spec_of(op.y).shape == spec_of(total).shape:
            spec = spec_of(op.y).with_dist(dist)
            op.operands[1] = editor.before(op).raw("dist.reshard", [op.y], [spec], {"anchored": True}).results[0]
            forget(op, editor.meshes[op])


def _joins_stages(editor: Editor, op: Op, dist: TensorDistAttr) -> bool:
    """Whether it sums the gradients of a tied weight's copies, on meshes of one shape."""
    meshes = set(map(editor.mesh_of, members_of(op.inputs))) if isinstance(op, AddNOp) else set()
    is_last = op.role == "backward" and all(user.role == "optimize" for user in users_of_op(op))
    return is_last and len(meshes) > 1 and all(mesh and mesh.shape == dist.mesh.shape for mesh in meshes)


def _scatter_addends(editor: Editor, total: Op, dist: TensorDistAttr) -> None:
    """Each stage reduces its own to shards. Only those are sent, and under gradient merge only for the update."""
    listed, result = producer(total.operand_values[0]), total.results[0]
    widens = all(user.flag("master_grad_cast") for user in readers_of(result))
    spec = spec_of(result).plain.with_dtype(wide(spec_of(result).dtype) if widens else spec_of(result).dtype)
    for index, addend in enumerate(listed.operand_values):
        b, own = editor.after(maker_of(addend)), TensorDistAttr(editor.meshes[maker_of(addend)], dist.placements)
        addend = b.as_dtype(addend, spec.dtype, master_grad_cast=True)
        listed.set_operand(index, b.raw("dist.reshard", [addend], [spec.with_dist(own)], {"anchored": True}).results[0])
    forget(total, editor.meshes[total])
    retype(result, spec.with_dist(TensorDistAttr(editor.meshes[total], dist.reduced.placements)))


def scatter_gradient(
    editor: Editor, update: Op, dist: TensorDistAttr, at_once: bool, across: Sequence[str] = ()
) -> None:
    """Reduces the update's gradient straight to shards: `at_once` in backward, or else when the update needs it.

    Along the axes `across`, only the shards are reduced, and only for the update.
    """
    chain = gradient_chain(update)
    raw, maker = chain[-1], maker_of(chain[-1])
    for value in chain[:-1]:
        if producer(value).definition.is_reshard and spec_of(value).placed.mesh is dist.mesh:
            retype(value, spec_of(value).with_dist(dist))
    pending = dist
    for axis in (axis for axis in map(dist.mesh.names.index, across) if dist.placements[axis] is REPLICATE):
        pending = pending.with_axis(axis, Partial())
    if at_once and _joins_stages(editor, maker, dist):
        _scatter_addends(editor, maker, pending)
        return
    if editor.meshes.get(maker) is not dist.mesh or (maker.flag("anchored") and spec_of(raw).dist is dist):
        return
    if is_variable(maker) and at_once:
        _accumulate_shards(editor, raw, dist)
        return
    # Gradient merge averages its buffer in place before the update, and clears it afterwards.
    readers = [
        op for op in readers_of(raw) if op.role == "optimize" and not (is_variable(maker) and raw in written_values(op))
    ]
    widening = readers[0] if len(readers) == 1 and readers[0].flag("master_grad_cast") else None
    first = min(readers, key=editor.position.__getitem__, default=update)
    b = editor.after(maker) if at_once else editor.before(first, maker, op_role="optimize")
    value, read = raw, raw
    if widening is not None:
        read = widening.results[0]
        value = b.cast(raw, dtype=spec_of(read).dtype, master_grad_cast=True)
        editor.remove(widening)
    shards = b.raw("dist.reshard", [value], [spec_of(value).with_dist(pending)], {"anchored": True}).results[0]
    if pending is not dist:
        late = editor.before(first, maker, op_role="optimize") if at_once else b
        shards = late.raw("dist.reshard", [shards], [spec_of(value).with_dist(dist)]).results[0]
    redirect(
        read,
        shards,
        lambda user: (
            user.role == "optimize" and user not in b.ops and not (is_variable(maker) and raw in written_values(user))
        ),
    )


def _narrows(op: Op) -> bool:
    """Whether it gives its operand a smaller type."""
    if isinstance(op, CastOp):
        return op.role != "optimize" and spec_of(op.out).itemsize < spec_of(op.x).itemsize
    return isinstance(op, QuantizeOp)


def _modules_at_the_end(ops: Sequence[Op]) -> set[str]:
    """The `struct_name`s that forward meets only from its last layer on."""
    layer_of = repeated_layers(ops)
    names = list(dict.fromkeys(op.attr("struct_name", "") for op in ops if op.role == "forward" and is_models_own(op)))
    layers = list(map(layer_of, names))
    last = next(filter(None, reversed(layers)), None)
    if last is None:
        return set()
    return set(names[layers.index(last) :])


def _gather_at_use(
    editor: Editor, weight: SSAValue, whole: Spec, shards: TensorDistAttr, served: Callable[[Op], object]
) -> None:
    """Users with the same `served` share a gather. A weight gets a smaller type in its shards, and travels in that."""
    gathered: dict[object, SSAValue] = {}
    for user in sorted(set(readers_of(weight)), key=editor.position.__getitem__):
        if _narrows(user):
            narrow = user.results[0]
            _gather_at_use(editor, narrow, whole.with_dtype(spec_of(narrow).dtype), shards, served)
            forget(user, editor.meshes.get(user))
            retype(narrow, spec_of(narrow).with_dist(shards))
        elif (
            not isinstance(user, Float8ScaleOp)
            and user.role != "optimize"
            and weight in content_inputs(user)
            and not user.regions
        ):
            key = served(user), editor.meshes.get(user)
            if key not in gathered:
                b = editor.before(user, bwd_recompute_id=None)
                gathered[key] = b.raw("dist.reshard", [weight], [whole], {"anchored": True}).results[0]
            redirect(weight, gathered[key], lambda other, user=user: other is user)


def _served_together(ops: Sequence[Op], options: Zero) -> Callable[[Op], object]:
    """One gather serves one module in one direction, or in both if its weights are kept."""
    if options.keep:
        return lambda user: None
    kept: set[str] = set()
    if options.keep_last:
        kept = _modules_at_the_end(ops)

    def served(user: Op) -> object:
        module = user.attr("struct_name")
        if module in kept:
            return module
        return user.role, module

    return served


def _views_of(value: SSAValue) -> Iterator[Op]:
    for op in readers_of(value):
        if op.role == "forward" and op.definition.strides in ("regrouped", "transposed"):
            yield op
            yield from _views_of(op.results[0])


def _view_weights_again(block: Block) -> None:
    """A view that forward kept for backward, as that of the experts' weights, would keep the whole gathered weight."""
    editor = Editor(block)
    views = [set(_views_of(op.results[0])) for op in editor.ops if is_weight(op)]
    groups = [sorted(own, key=editor.position.__getitem__) for own in views if own]
    if not groups:
        return
    clone_unmarked(editor, groups)
    editor.finish()


def _shard_state(update: Op, axis_names: Sequence[str]) -> TensorDistAttr:
    """Returns the placements in which the update now works."""
    param = update.operand_values[0]
    if not is_variable(producer(param)):
        raise PirError("the optimizer updates a copy of its weight", update, "run --zero before --partition")
    spec = spec_of(param)
    others = (value for value in written_values(update) if value is not param and spec_of(value))
    states = [value for value in others if spec_of(value).shape == spec.shape]
    axes = [spec.placed.mesh.names.index(name) for name in axis_names]
    given = (spec_of(value).dist for value in states)
    split = (dist for dist in given if dist and all(dist.placements[axis] is not REPLICATE for axis in axes))
    dist = next(split, None) or _split_further(spec, axis_names)
    for value in states:
        retype(value, spec_of(value).with_dist(dist))
    return dist


def _with_placed_inputs(block: Block) -> Editor:
    editor = Editor(block)
    if not editor.meshes:
        raise PirError("--zero needs a mesh, but the program is for one device", editor.ops[0], "run --shard first")
    inputs = (op for op in editor.ops if op.definition.declares and (is_weight(op) or not is_variable(op)))
    if all(spec_of(op.results[0]).dist for op in inputs):
        return editor
    propagate(block)
    return Editor(block)


def _weights_first(block: Block) -> None:
    """Their gathers can then run ahead, and their scales for 8 bits are reduced in one bucket."""
    ops = body_ops(block)
    copies = [op for op in ops if _narrows(op) and op.role == "forward" and is_weight(producer(op.operand_values[0]))]
    early = dict.fromkeys([*(producer(op.scale) for op in copies if isinstance(op, QuantizeOp)), *copies])
    for op in early:
        op.set_attr("fwd_recompute_id", None)
    set_body(block, list(dict.fromkeys([*filter(is_variable, ops), *early, *ops])))


def shard_training_state(block: Block, options: Zero) -> None:
    stage = options.stage
    if stage < 3:
        optimizer_ops(body_ops(block), "zero")
    if stage == 3 and not options.keep:
        _view_weights_again(block)
    editor = _with_placed_inputs(block)
    axes = [_data_axis(editor.ops, name) for name in (options.axis.split(",") if options.axis else [None])]
    across: list[str] = []
    if options.group:
        axes, across = _within_groups(block, axes, options.group)
        editor = Editor(block)
    for op in (op for op in editor.ops if op.role == "optimize" and not op.definition.is_plumbing):
        if op.definition.is_known and not op.definition.is_reshard:
            forget(op, editor.meshes[op])
    shards: dict[SSAValue, TensorDistAttr] = {}
    scattered: set[SSAValue] = set()
    for update in (op for op in editor.ops if op.definition.is_optimizer):
        dist = shards[update.operand_values[0]] = _shard_state(update, axes)
        # The copies of a tied weight share one gradient.
        if (raw := gradient_chain(update)[-1]) not in scattered:
            scattered.add(raw)
            scatter_gradient(editor, update, dist, stage > 1, across)
    served = _served_together(editor.ops, options)
    for weight in (op.results[0] for op in editor.ops if is_weight(op) and stage == 3):
        spec = spec_of(weight)
        dist = shards.get(weight) or _split_further(spec, axes)
        if dist is not spec.dist and not any(
            user.definition.inplace and user.role != "optimize" for user in readers_of(weight)
        ):
            _gather_at_use(editor, weight, spec, dist, served)
            retype(weight, spec.with_dist(dist))
    editor.finish()
    if stage == 3:
        _weights_first(block)


@dataclass(frozen=True)
class Zero(Pass):
    """Shards the optimizer's state over the data-parallel axis; at stage 2 the gradients too, and at 3 the weights.

    Stage 3 gathers a weight where it is used, and again in backward. A tensor that the axis splits already
    stays as it is. Only that stage also takes a program without an optimizer.
    """

    name = "zero"

    stage: int = option(1, "1, 2 or 3")
    axis: str | None = option(
        None, "the mesh axis, or several as in dp,cp (default: dp, or else the one that splits the batch)"
    )

    group: int | None = option(None, "shard within groups of so many neighbouring ranks, and replicate across them")
    keep: bool = option(False, "at stage 3, keep each gathered weight for backward")
    keep_last: bool = option(
        False, "at stage 3, keep only those from the last layer on, which backward would have to wait for"
    )

    def __post_init__(self) -> None:
        self.check(self.group is None or self.group > 1, "a group has at least 2 ranks")
        self.check(self.stage in (1, 2, 3), "stage is 1, 2 or 3")

    def run(self, module: ModuleOp) -> None:
        shard_training_state(module.body.block, self)
