"""The two sides of an op that cuts a mesh into sub-meshes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from ...core.diagnostics import require
from ..dist.pieces import over_pieces
from ..dist.placement import OpDistAttr, TensorDistAttr
from ..dist.tensors import Spec
from ..opdef.emit import Emitter
from ..opdef.operation import Op, spec_of


class Cut(NamedTuple):
    """The whole and the pieces, with the placements that the op's annotation gives them."""

    whole: Spec
    pieces: list[Spec]

    @property
    def layout(self) -> Spec:
        """The whole, on a mesh whose ranks are the pieces' indices."""
        return over_pieces(self.whole, [piece.placed for piece in self.pieces])


def cut_of(op: Op) -> Cut:
    """Raises an error if the pieces do not make up the whole."""
    annotation, is_split = op.attr("op_dist_attr"), op.definition.cuts_mesh == "split"
    require(annotation and annotation.is_complete, f"{op.name} needs an op_dist_attr that places all its tensors")

    def placed(values: Sequence[SSAValue], dists: Sequence[TensorDistAttr | None]) -> list[Spec]:
        specs = list(map(spec_of, values))
        fits = len(specs) == len(dists) and all(dists) and all(isinstance(spec, Spec) for spec in specs)
        require(fits, f"{op.name} needs an op_dist_attr that places all its tensors")
        return [spec.with_dist(dist) for spec, dist in zip(specs, dists)]

    operands, results = placed(op.operand_values, annotation.operands), placed(op.results, annotation.results)
    wholes, pieces = (operands, results) if is_split else (results, operands)
    require(len(wholes) == 1, f"{op.name} has one tensor on the whole mesh")
    cut = Cut(wholes[0], pieces)
    require(annotation.mesh is cut.whole.placed.mesh, f"{op.name} runs on the whole mesh")
    layout = cut.layout
    require(
        not (is_split and layout.placed.partial_status), "the terms of a partial tensor are not defined; reshard it"
    )
    for index, piece in enumerate(pieces):
        require(
            piece.plain is layout.local(index), f"a piece of {cut.whole} is {layout.local(index)}, not {piece.plain}"
        )
    return cut


def emit_cut(b: Emitter, values: Sequence[SSAValue], cut: Cut, is_split: bool) -> Sequence[SSAValue]:
    operands, results = ([cut.whole], cut.pieces) if is_split else (cut.pieces, [cut.whole])
    annotation = OpDistAttr(cut.whole.placed.mesh, tuple(s.dist for s in operands), tuple(s.dist for s in results))
    name = "dist.moe_sub_mesh_tensors" if is_split else "dist.moe_global_mesh_tensor"
    return b.raw(name, values, results, {"op_dist_attr": annotation}).results
