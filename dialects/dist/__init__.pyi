# `make reference` writes this file from the ops' definitions.
from collections.abc import Sequence

from xdsl.ir import OpResult, SSAValue

from ..opdef.classes import Attributes, DefinedOp, Operand, ResultTypes
from .attributes import DistTensorType as DistTensorType
from .mesh import Group as Group
from .mesh import Mesh as Mesh
from .placement import OpDistAttr as OpDistAttr
from .placement import Open as Open
from .placement import Partial as Partial
from .placement import Placement as Placement
from .placement import Replicate as Replicate
from .placement import Shard as Shard
from .placement import TensorDistAttr as TensorDistAttr
from .placement import to_dim_map as to_dim_map
from .placement import to_placements as to_placements
from .syntax import MeshAttr as MeshAttr

class AllGatherOp(DefinedOp):
    """Sharded axes become replicated."""

    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        to: TensorDistAttr | DistTensorType = ...,
        *,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class AllReduceOp(DefinedOp):
    """Partial axes become replicated."""

    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        to: TensorDistAttr | DistTensorType = ...,
        *,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class AllToAllOp(DefinedOp):
    """Sharded axes move to other dimensions."""

    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        to: TensorDistAttr | DistTensorType = ...,
        *,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class DistReshapeOp(DefinedOp):
    """Reshapes each rank's tile to its tile of the result type."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class DtensorFromLocalOp(DefinedOp):
    """The distributed tensor of which each rank gives its tile."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class DtensorToLocalOp(DefinedOp):
    """The rank's own tile of a distributed tensor."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class ExchangeOp(DefinedOp):
    """Each rank receives just the boxes that it lacks, within a mesh or between two."""

    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        to: TensorDistAttr | DistTensorType = ...,
        *,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class MoeGlobalMeshTensorOp(DefinedOp):
    """The tensor of which each sub-mesh gives a piece."""
    def __init__(
        self, *inputs: Operand | Sequence[Operand], results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class MoeSubMeshTensorsOp(DefinedOp):
    """The piece of a tensor that each sub-mesh holds."""
    def __init__(
        self, *inputs: Operand | Sequence[Operand], results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class PermuteOp(DefinedOp):
    """Each rank that lacks its new tile receives it whole from one other rank."""

    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        to: TensorDistAttr | DistTensorType = ...,
        *,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class ReduceScatterOp(DefinedOp):
    """Partial axes become sharded."""

    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        to: TensorDistAttr | DistTensorType = ...,
        *,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class RelabelOp(DefinedOp):
    """The type changes and every rank's tile stays as it is."""

    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        to: TensorDistAttr | DistTensorType = ...,
        *,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class ReshardOp(DefinedOp):
    """Moves a tensor to the mesh and placements of the result type."""

    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        to: TensorDistAttr | DistTensorType = ...,
        *,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class ShardTensorOp(DefinedOp):
    """Says how an input, parameter or initial value is placed."""

    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        to: TensorDistAttr | DistTensorType = ...,
        *,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class SliceOp(DefinedOp):
    """Replicated axes become sharded: each rank keeps its piece."""

    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        to: TensorDistAttr | DistTensorType = ...,
        *,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class ToPartialOp(DefinedOp):
    """Axes become partial: ranks fill what they do not contribute with the reduction's identity."""

    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        to: TensorDistAttr | DistTensorType = ...,
        *,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...
