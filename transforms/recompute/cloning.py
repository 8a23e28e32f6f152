"""Clones a segment of the forward pass for its backward users."""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from ...analysis.sharding.meshes import tensor_inputs
from ...analysis.sharding.stages import chunk_of
from ...analysis.slots import result_slots, written_values
from ...analysis.training import users_of_op
from ...core.diagnostics import warn
from ...dialects.dist.mesh import Mesh
from ...dialects.dist.placement import OpDistAttr, TensorDistAttr
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, is_list, producer, replace_uses, spec_of, users_of
from ...dialects.pd_op import SeedOp
from ...dialects.pir.module import (
    clone_op,
    dist_attr_of,
    has_effect,
)
from ..editing.editor import Editor, redirect
from .segments import Pattern, Spans, refine, selectively_kept

# Paddle's `seed` op draws from a generator of this name, which every rank must seed alike.
GENERATOR = "recompute"


class Segment(NamedTuple):
    number: int
    # The positions of the ops to clone, so that the segment also applies to a copy of the program.
    positions: tuple[int, ...]
    mesh: Mesh | None
    chunk: int = -1


def _can_clone(op: Op, editor: Editor, written: set[SSAValue]) -> bool:
    definition = op.definition
    if op.role != "forward" or op.definition.is_plumbing or has_effect(op) or definition.declares or op.regions:
        return False
    if definition.is_reshard and editor.mesh_of(op.operand_values[0]) is not editor.meshes.get(op):
        return False
    draws_afresh = "rng_id" in op.attributes and "seed_tensor" not in definition.operand_index
    is_seed = isinstance(op, SeedOp)
    return not draws_afresh and not is_seed and written.isdisjoint((*tensor_inputs(op), *result_slots(op)))


def _inner_ops(span: Sequence[Op], in_spans: set[Op]) -> list[Op]:
    """Those whose results the span reads, and no other span.

    What a later span reads too is kept for that one anyway, and its clone would bring all others forward to there.
    """
    members = set(span)
    inner: list[Op] = []
    for op in (op for op in span if not op.definition.is_plumbing):
        users = in_spans.intersection(users_of_op(op))
        if users and users <= members:
            inner.append(op)
    return inner


def segments_in(editor: Editor, spans: Spans, patterns: Sequence[Pattern], selective: bool = False) -> list[Segment]:
    """A span over several stages gives a segment on each."""
    written = {value for op in editor.ops if op.role != "optimize" for value in written_values(op)}
    found: list[Segment] = []
    unknown: dict[str, Op] = {}
    in_spans = {op for first, last in spans.values() for op in editor.ops[first : last + 1]}
    for number, (first, last) in spans.items():
        inner = _inner_ops(editor.ops[first : last + 1], in_spans)
        groups: dict[tuple[Mesh | None, int], list[int]] = {}
        chunk, kept = -1, selectively_kept(editor.ops[first : last + 1]) if selective else ()
        for op in refine(inner, patterns):
            chunk = chunk_of(op) if chunk_of(op) >= 0 else chunk
            if not op.definition.is_known and op.role == "forward":
                unknown.setdefault(op.name, op)
            if _can_clone(op, editor, written) and op not in kept:
                groups.setdefault((editor.meshes.get(op), chunk), []).append(editor.position[op])
        found += [Segment(number, tuple(positions), *place) for place, positions in groups.items()]
    for name, op in unknown.items():
        warn(f"{name} is unknown and may be random or have effects, so it is not recomputed", op, "define it")
    return found


def segments_of(editor: Editor, groups: Sequence[Sequence[Op]]) -> list[Segment]:
    """One for each group, with those of its ops that can be cloned."""
    written = {value for op in editor.ops if op.role != "optimize" for value in written_values(op)}
    first = 1 + max((op.attr("fwd_recompute_id", -1) for op in editor.ops), default=-1)
    found: list[Segment] = []
    for group in groups:
        ops = [op for op in group if _can_clone(op, editor, written)]
        if len(meshes := {editor.meshes.get(op) for op in ops}) == 1:
            found.append(Segment(first + len(found), tuple(editor.position[op] for op in ops), meshes.pop()))
    return found


def _share_seed(editor: Editor, dropout: Op) -> None:
    """Both draws get one seed. It takes over the dropout's identity, so the mask is what it was without recompute."""
    call, mesh = call_of(dropout), editor.meshes.get(dropout)
    if "rng_id" not in dropout.attributes or call.seed_tensor is not None or call.fix_seed:
        return
    is_shared = mesh is not None and len(mesh.ranks) > 1
    attrs = {"deterministic": True, "rng_name": GENERATOR} if is_shared else {}
    seed = editor.before(dropout).seed(rng_id=dropout.attr("rng_id"), **attrs)
    index, annotation = dropout.definition.operand_index["seed_tensor"], dist_attr_of(dropout)
    dropout.operands = [*dropout.operand_values[:index], seed, *dropout.operand_values[index + 1 :]]
    if annotation is not None and annotation.is_complete:
        needs = (
            *annotation.operands[:index],
            TensorDistAttr.replicated(annotation.mesh),
            *annotation.operands[index + 1 :],
        )
        dropout.set_attr("op_dist_attr", OpDistAttr(annotation.mesh, needs, annotation.results, annotation.chunk_id))


def _clone(b: Emitter, op: Op, values: dict[SSAValue, SSAValue], marks: dict[str, object]) -> None:
    lists = [producer(value) for value in op.operand_values if is_list(value)]
    splits = [users_of(result)[0] for result in op.results if is_list(result)]
    for original in (*lists, op, *splits):
        copy = clone_op(original, values)
        for name, value in marks.items():
            copy.set_attr(name, value)
        b.ops.append(copy)
    if op.definition.is_reshard:
        # A gather is made again, so that its first result can be freed. A reduction is not worth repeating.
        source, result = spec_of(op.operand_values[0]), spec_of(op.results[0])
        b.ops[-1].set_attr(
            "anchored",
            op.flag("anchored") or (source.dist and result.largest_tile.size > source.largest_tile.size) or None,
        )


def _gather_for_backward(op: Op, editor: Editor, values: dict[SSAValue, SSAValue]) -> Op | None:
    """Where ZeRO gathers a layer's weight again for backward, that one gather serves the clones too."""
    if not op.flag("anchored") or op.operand_values[0] in values:
        return None
    for other in users_of(op.operand_values[0]):
        is_alike = type(other) is type(op) and spec_of(other.results[0]) is spec_of(op.results[0])
        is_for_backward = other.role == "backward" and other in editor.position and chunk_of(other) == chunk_of(op)
        if is_alike and is_for_backward and other.attr("struct_name") == op.attr("struct_name"):
            return other
    return None


def clone_segment(editor: Editor, segment: Segment) -> None:
    ops, position = [editor.ops[index] for index in segment.positions], editor.position
    needed: set[Op] = set()
    users: set[Op] = set()
    for op in reversed(ops):
        readers = [user for user in users_of_op(op) if user in position]
        # Another stage keeps the copy that it received in forward.
        later = [user for user in readers if user.role == "backward" and editor.meshes.get(user) is segment.mesh]
        users.update(later)
        if later or not needed.isdisjoint(readers):
            needed.add(op)
    if not users:
        return
    first = min(users, key=position.__getitem__)
    chunk = chunk_of(first)
    marks = {"op_role": first.role, "fwd_recompute_id": None, "bwd_recompute_id": segment.number}
    marks["job"] = first.attr("job")
    marks["chunk_id"] = chunk if chunk >= 0 or "chunk_id" in first.attributes else None
    b, values = editor.before(first, ops[0]), {}
    for op in filter(needed.__contains__, ops):
        if "seed_tensor" in op.definition.operand_index:
            _share_seed(editor, op)
        op.set_attr("fwd_recompute_id", segment.number)
        gather = _gather_for_backward(op, editor, values)
        if gather is not None and position[gather] < position[first]:
            values[op.results[0]] = gather.results[0]
            continue
        _clone(b, op, values, marks)
        if gather is not None:
            replace_uses(gather.results[0], values[op.results[0]])
            editor.remove(gather)
    for value, copy in values.items():
        if not is_list(value):
            redirect(value, copy, users.__contains__)


def clone_unmarked(editor: Editor, groups: Sequence[Sequence[Op]]) -> None:
    """Clones each group for backward, and leaves no marks that a later `--recompute` would take for the user's."""
    marks = {op: op.attr("fwd_recompute_id") for op in editor.ops}
    for segment in segments_of(editor, groups):
        clone_segment(editor, segment)
    for op, mark in marks.items():
        op.set_attr("fwd_recompute_id", mark)
