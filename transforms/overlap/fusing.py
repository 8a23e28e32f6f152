"""Which tensor-parallel collectives PyTorch can run as one op with their matmul, so that they need no chunks."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from ...analysis.execution.buckets import is_linear_layer
from ...analysis.execution.fused_collectives import multiplies
from ...analysis.training import readers_of
from ...dialects.dist import AllGatherOp, ReduceScatterOp
from ...dialects.dist.mesh import Group, Mesh
from ...dialects.dist.placement import Shard
from ...dialects.dist.tensors import Spec
from ...dialects.opdef.operation import Op, producer, sole_user, spec_of
from ...dialects.pd_op import MatmulOp
from ...dialects.pir.module import specs_in
from ..dist_to_dense.tiles import uneven_splits


class Fusing:
    def __init__(self, ops: Sequence[Op], node: int) -> None:
        self.ops = ops
        self.node = node

    @cached_property
    def _uneven_axes(self) -> set[tuple[Mesh, int]]:
        """The ranks along these get different programs, which might not fuse the same collectives."""
        specs = {spec for op in self.ops for spec in specs_in(op.results) if spec}
        return {(mesh, axis) for spec in specs for mesh, axes, _ in uneven_splits(spec) for axis in axes}

    def _moves_positions_among_peers(self, sharded: Spec, other: Spec) -> bool:
        """Whether only the positions of [rows, positions, width] are split differently, and within a node."""
        mesh = sharded.placed.mesh
        pairs = enumerate(zip(sharded.placed.placements, other.placed.placements))
        axes = tuple(axis for axis, (own, theirs) in pairs if own is not theirs and mesh.shape[axis] > 1)
        if sharded.ndim != 3 or len(axes) != 1 or sharded.placed.placements[axes[0]] is not Shard(1):
            return False
        if (mesh, axes[0]) in self._uneven_axes:
            return False
        return all(min(ring) // self.node == max(ring) // self.node for ring in Group(mesh, axes).rings)

    def suits(self, op: Op) -> bool:
        """PyTorch has such ops for a split sequence. The products in 8 bits keep their chunks."""
        if not self.node:
            return False
        operand = op.operand_values[0]
        result = op.results[0]
        if isinstance(op, AllGatherOp):
            is_multiplied = any(multiplies(reader, result) for reader in readers_of(result))
            return is_multiplied and self._moves_positions_among_peers(spec_of(operand), spec_of(result))
        product = producer(operand)
        is_product = isinstance(product, MatmulOp) and is_linear_layer(product) and sole_user(operand) is op
        if not isinstance(op, ReduceScatterOp) or not is_product:
            return False
        return self._moves_positions_among_peers(spec_of(result), spec_of(operand))
