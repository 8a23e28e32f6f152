"""What lets a rank read its neighbour's tile."""

from __future__ import annotations

from collections.abc import Collection
from types import SimpleNamespace

from xdsl.ir import SSAValue

from ...core.diagnostics import require
from ..dist.mesh import Mesh
from ..dist.placement import REPLICATE, Shard, TensorDistAttr
from ..dist.tensors import Spec
from ..opdef.definition import Emitted, Gradients, OpDef
from ..opdef.emit import Emitter
from ..opdef.local import Local
from ..opdef.rule import Rule, factors
from ..opdef.schema import Attr, Call, Inferred


class Rotate(OpDef):
    """Moves the entries of `axis` on by `shift`, in a circle. Where it is split, whole tiles go to other ranks."""

    name = "pir.rotate"
    signature = "x -> out"
    attrs = {"axis": Attr("i32"), "shift": Attr("i64")}
    in_torch = "{x}.roll({shift}, {axis})"
    is_proved_split = True

    def infer(self, c: Call) -> Inferred:
        require(0 <= c.axis < c.x.ndim and c.x.shape[c.axis] > 0, f"{c.x} has no axis {c.axis} of a known size")
        return c.x.plain

    def rule(self, c: Call) -> Rule:
        dims = factors(c.x.ndim)
        return Rule({"x": dims, "out": dims}, exchanged={dims[c.axis]: 1})

    def localize(self, c: Call, local: Local) -> Emitted:
        """Its result is the operand's tile on a mesh whose ranks have moved. Parts of tiles need the whole axis."""
        group, src = local.group("x", c.axis), local.layout("x")
        if group.size == 1:
            return None

        def exchanged(x: SSAValue, old: Spec, new: Spec) -> SSAValue:
            attrs = {"src": old, "dst": new, "cause": f"{self.name} reads the tiles of other ranks"}
            return local.raw("pir.exchange", [x], [new.local(local.rank)], attrs).results[0]

        (size, rest), mesh, placements = divmod(src.shape[c.axis], group.size), src.placed.mesh, src.placed.placements
        if rest or c.shift % size:
            whole = src.with_dist(
                TensorDistAttr(mesh, tuple(REPLICATE if p is Shard(c.axis) else p for p in placements))
            )
            rotated = local.emit(self.name, exchanged(local.value("x"), src, whole), axis=c.axis, shift=c.shift)
            return exchanged(rotated, whole, src)
        by = c.shift // size
        takers = {rank: ring[(index + by) % len(ring)] for ring in group.rings for index, rank in enumerate(ring)}
        moved = Mesh(mesh.names, mesh.shape, tuple(takers[rank] for rank in mesh.ranks))
        return exchanged(local.value("x"), src, src.with_dist(TensorDistAttr(moved, placements)))

    def backward(self, c: Call, b: Emitter, v: SimpleNamespace, needed: Collection[str]) -> Gradients:
        return {"x": b.emit(self.name, v.out_grad, axis=c.axis, shift=-c.shift)}
