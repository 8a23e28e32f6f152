"""Gives code that works on each rank's own tiles a meaning for the whole program.

Ranks whose tiles are equal form a sub-mesh. The code is copied for each, between ops that cut the mesh and join it.
Every later pass then sees ordinary ops.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from xdsl.ir import Block, SSAValue

from ...analysis.slots import written_values
from ...core.diagnostics import PirError
from ...dialects.dist import DistReshapeOp, DtensorFromLocalOp, DtensorToLocalOp
from ...dialects.dist.mesh import Mesh
from ...dialects.dist.pieces import cut_axes, sub_meshes
from ...dialects.dist.placement import REPLICATE, OpDistAttr, Partial, TensorDistAttr
from ...dialects.dist.tensors import Spec
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, replace_uses, spec_of
from ...dialects.pir.cuts import Cut, emit_cut
from ...dialects.pir.module import body_ops, clone_op, inputs_of, program_of, set_body, specs_in


def has_local_code(ops: Sequence[Op]) -> bool:
    return any(op.definition.is_tile_cast or isinstance(op, DistReshapeOp) for op in ops)


def _as_casts(op: Op) -> list[Op]:
    b, result = Emitter().like(op), spec_of(op.results[0])
    source = spec_of(op.operand_values[0])
    if not (source.dist and result.dist) or source.largest_tile.size != result.largest_tile.size:
        raise PirError(f"a tile of {source} cannot be reshaped to one of {result}", op)
    tile = b.raw("dist.dtensor_to_local", op.operand_values, [source.largest_tile]).results[0]
    reshaped = b.reshape(tile, result.largest_tile.shape)
    cast = b.raw("dist.dtensor_from_local", [reshaped], [result], {"stop_gradient": op.attr("stop_gradient")})
    replace_uses(op.results[0], cast.results[0])
    op.discard()
    return b.ops


def _distributed_side(cast: Op) -> Spec:
    outer, tile = (cast.operand_values[0], cast.results[0])[:: 1 if isinstance(cast, DtensorToLocalOp) else -1]
    spec = spec_of(outer)
    if spec.dist is None:
        raise PirError(f"{cast.name} needs a tensor whose type says how it is placed", cast)
    if not spec.is_even or spec.largest_tile is not spec_of(tile).plain:
        raise PirError(f"{spec_of(tile)} is not every rank's tile of {spec}", cast, "local code needs even shards")
    if spec.dist.partial_status and isinstance(cast, DtensorToLocalOp):
        raise PirError("the terms of a partial tensor are not defined", cast, "reshard it first")
    return spec


def _pieces_of(mesh: Mesh, sides: Sequence[Spec]) -> list[Mesh]:
    """The largest sub-meshes within which no tile differs."""
    overlapping = [side.placed for side in sides if any(rank in mesh for rank in side.placed.mesh.ranks)]
    axes = [
        axis
        for axis in range(mesh.ndim)
        if any(dist.mesh is not mesh or dist.placements[axis] is not REPLICATE for dist in overlapping)
    ]
    return sub_meshes(mesh, axes)


def _summed_axes(cast: Op) -> Collection[int]:
    """Those along which Paddle adds up the ranks' gradients of a tile. Along the others it averages them."""
    given = cast.attr("grad_dist_attr")
    if isinstance(given, TensorDistAttr):
        return [axis for axis, kind in given.partial_status.items() if kind == "sum"]
    return [int(axis) for axis in re.findall(r"partial\((\d+),SUM\)", str(given))]


class _Expansion:
    def __init__(self, ops: Sequence[Op]) -> None:
        # In Paddle, each rank takes the whole gradient of a result, and `grad_dist_attr` says how theirs combine.
        self.is_paddles = any("grad_dist_attr" in op.attributes for op in ops)
        self.sides = {op: _distributed_side(op) for op in ops if op.definition.is_tile_cast}
        # One sub-mesh for each set of ranks, whichever mesh it was cut from.
        self.meshes: dict[tuple[int, ...], Mesh] = {}
        # For each local value, its copy on each sub-mesh.
        self.copies: dict[SSAValue, dict[Mesh, SSAValue]] = {}
        self.b = Emitter()
        replaced: list[Op] = []
        for op in ops:
            self.b.like(op)
            if isinstance(op, DtensorToLocalOp):
                self.split(op)
            elif isinstance(op, DtensorFromLocalOp):
                self.join(op)
            elif any(value in self.copies for value in inputs_of(op)):
                self.copy(op)
            else:
                self.b.ops.append(op)
                continue
            replaced.append(op)
        for op in reversed(replaced):
            op.discard()

    def cut(self, cast: Op) -> Cut:
        whole = self.sides[cast]
        parts = _pieces_of(whole.placed.mesh, list(self.sides.values()))
        meshes = [self.meshes.setdefault(part.ranks, part) for part in parts]
        return Cut(whole, [whole.largest_tile.with_dist(TensorDistAttr.replicated(mesh)) for mesh in meshes])

    def scale_gradient(self, cast: Op, cut: Cut) -> None:
        """From the true derivative to Paddle's."""
        whole, factor = cut.whole.placed, 1.0
        apart = cut_axes(whole.mesh, cut.pieces[0].placed.mesh)
        for axis, (ways, placement) in enumerate(zip(whole.mesh.shape, whole.placements)):
            if placement.is_shard():
                continue
            if isinstance(cast, DtensorToLocalOp):
                factor *= (1 if axis in apart else ways) / (1 if axis in _summed_axes(cast) else ways)
            elif axis in apart and placement is not Partial():
                factor *= ways
        self.b.ops[-1].set_attr("gradient_scale", factor if self.is_paddles and factor != 1 else None)

    def split(self, op: Op) -> None:
        cut = self.cut(op)
        pieces = emit_cut(self.b, op.operand_values, cut, is_split=True)
        self.b.ops[-1].set_attr("stop_gradient", (True,) * len(pieces) if op.stops_gradient(0) else None)
        self.scale_gradient(op, cut)
        self.copies[op.results[0]] = {spec_of(piece).placed.mesh: piece for piece in pieces}

    def join(self, op: Op) -> None:
        cut, tile = self.cut(op), op.operand_values[0]
        meshes = [piece.placed.mesh for piece in cut.pieces]
        copies = self.copies.get(tile, dict.fromkeys(meshes, tile))
        if set(copies) != set(meshes):
            raise PirError("this tile was made on other ranks than those of the result's mesh", op)
        (whole,) = emit_cut(self.b, [copies[mesh] for mesh in meshes], cut, is_split=False)
        self.b.ops[-1].set_attr("stop_gradient", op.attr("stop_gradient"))
        self.scale_gradient(op, cut)
        replace_uses(op.results[0], whole)

    def copy(self, op: Op) -> None:
        local = [value for value in inputs_of(op) if value in self.copies]
        others = specs_in([value for value in op.operand_values if value not in self.copies])
        if op.definition.publishes or op.definition.is_reshard or op.definition.communicates:
            raise PirError(f"{op.name} cannot take a rank's own tile", op, "use dist.dtensor_from_local first")
        if any(spec and spec.dist and spec.dist is not TensorDistAttr.replicated(spec.dist.mesh) for spec in others):
            raise PirError(f"{op.name} mixes a rank's own tile with a distributed tensor", op)
        if any(value not in self.copies for value in written_values(op) if spec_of(value)):
            raise PirError(f"{op.name} writes a rank's own values into a tensor that all ranks share", op)
        if len({frozenset(self.copies[value]) for value in local}) > 1:
            raise PirError(f"{op.name} mixes tiles that are on different ranks", op)
        for mesh in self.copies[local[0]]:
            copy = clone_op(op, {value: self.copies[value][mesh] for value in local})
            if not op.definition.is_plumbing:
                copy.set_attr("op_dist_attr", OpDistAttr(mesh))
            self.b.ops.append(copy)
            for old, new in zip(op.results, copy.results):
                self.copies.setdefault(old, {})[mesh] = new


def expand_local_code(block: Block) -> None:
    ops = body_ops(block)
    if has_local_code(ops) and program_of(ops[0]) is None:
        ops = [new for op in ops for new in (_as_casts(op) if isinstance(op, DistReshapeOp) else [op])]
        set_body(block, _Expansion(ops).b.ops)
