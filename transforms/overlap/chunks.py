"""Cuts a collective and the product beside it into chunks, so that one chunk travels while another is computed."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.ir import Block, SSAValue

from ...analysis.execution.buckets import is_linear_layer
from ...analysis.execution.fused_collectives import rows_of
from ...analysis.execution.order import job_of
from ...analysis.training import readers_of
from ...core.sizes import divides
from ...dialects.dist import AllGatherOp, AllReduceOp, ReduceScatterOp
from ...dialects.dist.placement import Placement, Shard, TensorDistAttr, splitting_axes
from ...dialects.dist.tensors import Spec
from ...dialects.opdef.buffers import is_overwritten
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, producer, replace_uses, retype, sole_user, spec_of
from ...dialects.pd_op import MatmulGradOp, MatmulOp
from ...dialects.pir import ScaledMatmulOp
from ...dialects.pir.module import body_ops, dist_attr_of
from ..editing.editor import Editor
from ..editing.splitting import split_off
from .buckets import bytes_of
from .fusing import Fusing


def _is_plain_product(op: Op) -> bool:
    """Of rows with a matrix, and with at most one scale for each."""
    is_scaled = isinstance(op, ScaledMatmulOp) and not op.transpose_x
    fits = all(spec_of(scale).size == 1 for scale in op.operand_values[2:]) if is_scaled else is_linear_layer(op)
    tensors = (op.operand_values[0], *op.operand_values[2:], *op.results)
    return fits and dist_attr_of(op) is not None and not any(map(is_overwritten, tensors))


def _product(b: Emitter, op: Op, x: SSAValue, y: SSAValue, spec: Spec) -> SSAValue:
    """As `op`, or as the one for its input's gradient."""
    if isinstance(op, ScaledMatmulOp):
        out = b.emit(op.name, x, y, op.x_scale, op.y_scale, transpose_y=op.transpose_y, dtype=op.attr("dtype"))
    else:
        out = b.matmul(x, y, transpose_y=op.flag("transpose_y") != isinstance(op, MatmulGradOp))
    retype(out, spec)
    return out


def _resized(spec: Spec, dim: int, size: int) -> Spec:
    return Spec((*spec.shape[:dim], size, *spec.shape[dim + 1 :]), spec.dtype, spec.dist)


def _typed(value: SSAValue, spec: Spec) -> SSAValue:
    retype(value, spec)
    return value


def _by_ranks(spec: Spec, dim: int, ways: int) -> Spec:
    """The dimension as two: one of `ways` blocks, which is split as it was, and each block's own."""

    def moved(placement: Placement) -> Placement:
        return Shard(placement.dim + 1) if isinstance(placement, Shard) and placement.dim > dim else placement

    dist = TensorDistAttr(spec.placed.mesh, tuple(map(moved, spec.placed.placements)))
    return Spec((*spec.shape[:dim], ways, spec.shape[dim] // ways, *spec.shape[dim + 1 :]), spec.dtype, dist)


def _viewed(b: Emitter, value: SSAValue, spec: Spec) -> SSAValue:
    return _typed(b.reshape(value, list(spec.shape)), spec)


def _interleaved(b: Emitter, parts: Sequence[SSAValue], whole: Spec, dim: int, ways: int) -> SSAValue:
    blocks = [_viewed(b, part, _by_ranks(spec_of(part), dim, ways)) for part in parts]
    return _viewed(b, _typed(b.concat(blocks, dim + 1), _by_ranks(whole, dim, ways)), whole)


def _chunk_gather(editor: Editor, gather: Op, chunks: int) -> None:
    """Each chunk has some rows of every rank."""
    assert isinstance(gather, AllGatherOp)
    tile, whole = spec_of(gather.x), spec_of(gather.out)
    changes = zip(tile.placed.placements, whole.placed.placements, tile.placed.mesh.shape)
    dims = {old.dim for old, new, ways in changes if isinstance(old, Shard) and old is not new and ways > 1}
    if len(dims) != 1:
        return
    dim, readers = min(dims), sorted(set(readers_of(gather.out)), key=editor.position.__getitem__)
    ways = math.prod(tile.placed.mesh.shape[axis] for axis in splitting_axes(tile.placed.placements, dim))
    products = [
        op
        for op in readers
        if _is_plain_product(op)
        and rows_of(op) is gather.out
        and (op.role, job_of(op)) == (gather.role, job_of(gather))
        and spec_of(op.results[0])
    ]
    if not products or dim == whole.ndim - 1 or not divides(ways * chunks, whole.shape[dim]):
        return
    size, b = whole.shape[dim] // chunks, editor.before(gather)
    blocks, gathered = _viewed(b, gather.x, _by_ranks(tile, dim, ways)), list[SSAValue]()
    for part in b.split_with_num(blocks, dim + 1, num=chunks):
        part = _viewed(b, _typed(part, _by_ranks(_resized(tile, dim, size), dim, ways)), _resized(tile, dim, size))
        gathered += b.raw(gather.name, [part], [_resized(whole, dim, size)], {"cause": gather.attr("cause")}).results
    # All products take a chunk before any takes the next, if their weights are there by then.
    ready = max((producer(v) for op in products for v in op.operand_values[1:]), key=editor.position.__getitem__)
    others = [user for op in products for user in readers_of(op.results[0])] + [*set(readers) - set(products)]
    is_joint = all(editor.position[user] > editor.position[products[-1]] for user in others)
    is_joint |= editor.position[ready] < editor.position[products[0]]
    for group in [products] if is_joint else [[op] for op in products]:
        b = editor.before(next((op for op in group if editor.position[op] > editor.position[ready]), group[0]))
        specs = [spec_of(op.results[0]) for op in group]
        rows = [
            [_product(b, op, part, op.operand_values[1], _resized(spec, dim, size)) for op, spec in zip(group, specs)]
            for part in gathered
        ]
        for op, spec, parts in zip(group, specs, zip(*rows)):
            replace_uses(op.results[0], _interleaved(b, parts, spec, dim, ways))
    for op in products:
        if isinstance(op, MatmulGradOp) and spec_of(op.y_grad):
            editor.after(op).ops.append(split_off(op, (False, True)))
        editor.remove(op)
    if remaining := [op for op in readers if op not in products or isinstance(op, MatmulGradOp)]:
        b = editor.before(remaining[0], gather) if remaining[0].role == gather.role else editor.after(products[-1])
        replace_uses(gather.out, _interleaved(b, gathered, whole, dim, ways))
    editor.remove(gather)


def _chunk_reduction(editor: Editor, reduction: Op, chunks: int) -> None:
    """Each chunk has some columns, so only the reduced tensors have to be joined."""
    op, whole = producer(reduction.operand_values[0]), spec_of(reduction.results[0])
    if not isinstance(op, MatmulOp | ScaledMatmulOp) or not _is_plain_product(op) or sole_user(op.out) is not reduction:
        return
    last, size, axis = whole.ndim - 1, whole.shape[-1] // chunks, int(not op.transpose_y)
    is_split = Shard(last) in whole.placed.placements or Shard(axis) in spec_of(op.y).placed.placements
    if is_split or not divides(chunks, whole.shape[-1]) or (op.role, job_of(op)) != (reduction.role, job_of(reduction)):
        return
    b, parts = editor.before(op), list[SSAValue]()
    for columns in b.split_with_num(op.y, axis, num=chunks):
        columns = _typed(columns, _resized(spec_of(op.y), axis, size))
        part, attrs = _product(b, op, op.x, columns, _resized(spec_of(op.out), last, size)), ("cause", "repeatable")
        kept = {name: reduction.attr(name) for name in attrs}
        parts += b.raw(reduction.name, [part], [_resized(whole, last, size)], kept).results
    replace_uses(reduction.results[0], _typed(editor.before(reduction).concat(parts, last), whole))
    editor.remove(reduction)
    editor.remove(op)


def cut_into_chunks(block: Block, most: int, least_bytes: int, node: int) -> None:
    """A reduction of an input's gradient needs none, since it runs beside the product for the weight's."""
    fusing = Fusing(body_ops(block), node)
    for kinds, cut in ((AllGatherOp, _chunk_gather), (AllReduceOp | ReduceScatterOp, _chunk_reduction)):
        editor = Editor(block)
        for op in editor.ops:
            is_free = isinstance(op, kinds) and op.role != "optimize" and "bucket" not in op.attributes
            if (
                is_free
                and spec_of(op.results[0]).is_known
                and not any(map(is_overwritten, (*op.operand_values, *op.results)))
            ):
                if fusing.suits(op):
                    op.set_attr("with_matmul", True)
                    continue
                chunks = most
                while chunks > 3 and bytes_of([op]) < chunks * least_bytes:
                    chunks //= 2
                cut(editor, op, chunks)
        editor.finish()
