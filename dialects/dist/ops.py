"""The ops of the `dist` dialect."""

from __future__ import annotations

from ...core.diagnostics import require
from ..opdef.definition import OpDef, define
from ..opdef.schema import Call, Inferred
from ..pir.ops import PassThrough

define("dist.shard_tensor", PassThrough, "Says how an input, parameter or initial value is placed.", views={"out": "x"})
define("dist.reshard", PassThrough, "Moves a tensor to the mesh and placements of the result type.")

# The steps that --lower-reshard breaks a reshard into. The two types say which axes take part.
STEPS = {
    "slice": "Replicated axes become sharded: each rank keeps its piece.",
    "all_gather": "Sharded axes become replicated.",
    "all_reduce": "Partial axes become replicated.",
    "reduce_scatter": "Partial axes become sharded.",
    "all_to_all": "Sharded axes move to other dimensions.",
    "permute": "Each rank that lacks its new tile receives it whole from one other rank.",
    "exchange": "Each rank receives just the boxes that it lacks, within a mesh or between two.",
    "to_partial": "Axes become partial: ranks fill what they do not contribute with the reduction's identity.",
    "relabel": "The type changes and every rank's tile stays as it is.",
}
_LOCAL_STEPS = ("slice", "to_partial", "relabel")
for _name, _doc in STEPS.items():
    define(f"dist.{_name}", PassThrough, _doc, is_step=True, moves_data=_name not in _LOCAL_STEPS)


class _TileCast(OpDef):
    """Joins the distributed part of a program to a part that works on each rank's own tiles."""

    views = {"out": "x"}
    is_tile_cast = True

    def infer(self, c: Call) -> Inferred:
        require(c.results, "needs a result type")
        require(
            c.x.dtype == c.out.dtype and c.x.ndim == c.out.ndim, f"{c.x} and {c.out} cannot be a tensor and its tile"
        )
        return c.out

    def flops(self, c: Call) -> int:
        return 0


define("dist.dtensor_to_local", _TileCast, "The rank's own tile of a distributed tensor.")
define("dist.dtensor_from_local", _TileCast, "The distributed tensor of which each rank gives its tile.")


class DistReshape(OpDef):
    """Reshapes each rank's tile to its tile of the result type."""

    name = "dist.dist_reshape"
    may_be_redefined = True

    def infer(self, c: Call) -> Inferred:
        require(c.results, "needs a result type")
        require(c.x.dtype == c.out.dtype, f"a tile of {c.x} cannot be reshaped to one of {c.out}")
        return c.out


class _Pieces(OpDef):
    """Its `op_dist_attr` is part of its meaning, since it says which piece is which. No data moves."""

    signature = "->"
    variadic = may_be_redefined = True

    def infer(self, c: Call) -> Inferred:
        require(c.results and c.inputs, "needs an operand and a result type")
        return list(c.results or ())

    def flops(self, c: Call) -> int:
        return 0


define("dist.moe_sub_mesh_tensors", _Pieces, "The piece of a tensor that each sub-mesh holds.", cuts_mesh="split")
define("dist.moe_global_mesh_tensor", _Pieces, "The tensor of which each sub-mesh gives a piece.", cuts_mesh="join")
