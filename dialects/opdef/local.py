"""`Local`: what a definition sees and does when its op is made dense for a class of ranks."""

from __future__ import annotations

from typing import cast

from xdsl.ir import SSAValue

from ..dist.mesh import Group
from ..dist.placement import REDUCE_TYPES, splitting_axes
from ..dist.tensors import Spec
from ..dist.tiles import Offset, Shape
from .classes import Argument
from .emit import Emitter
from .operation import Op, kind_of, spec_of


def _port_value(op: Op, name: str) -> SSAValue:
    if name in op.definition.operand_index:
        return cast(SSAValue, op.operand(name))
    result = op.results[[port.name for port in op.definition.results].index(name)]
    return cast(SSAValue, kind_of(result) and result)


class Local(Emitter):
    """An emitter placed just before the op, whose operands are already dense.

    Its queries take the name of an operand or result. They do not apply to lists.
    """

    def __init__(self, ops: list[Op], op: Op, rank: int, distributed: Op) -> None:
        """`op` is the dense form of `distributed`."""
        super().__init__(ops)
        self.like(op)
        self.op, self._distributed = op, distributed
        # Any rank of the class. Local shapes are the same for all of them; offsets are not.
        self.rank = rank

    def value(self, name: str) -> SSAValue:
        """The op's dense operand or result. A null one is None."""
        return _port_value(self.op, name)

    def layout(self, name: str) -> Spec:
        """The distributed type that the tensor had."""
        return spec_of(_port_value(self._distributed, name))

    def local_spec(self, name: str) -> Spec:
        return spec_of(self.value(name))

    def local_shape(self, name: str) -> Shape:
        return self.local_spec(name).shape

    def group(self, name: str, *dims: int) -> Group:
        """The ranks over which the given dimensions are split. Its size is 1 if they are whole."""
        layout = self.layout(name)
        mesh, placements = layout.placed.mesh, layout.placed.placements
        axes = {axis for dim in dims for axis in splitting_axes(placements, dim % layout.ndim)}
        return Group(mesh, tuple(sorted(axis for axis in axes if mesh.shape[axis] > 1)))

    def is_split(self, name: str, *dims: int) -> bool:
        """Whether any of `dims` is split. With none given, whether any dimension is."""
        return self.group(name, *(dims or range(self.layout(name).ndim))).size > 1

    def offset(self, name: str, dim: int, plus: int = 0) -> Offset | int:
        """Where the rank's tile starts along `dim`. It can stand for an integer in any attribute or setting."""
        group = self.group(name, dim)
        return Offset(group, self.layout(name).shape[dim], plus) if group.size > 1 else plus

    def reduce_over(self, value: SSAValue, group: Group, reduce_type: str) -> SSAValue:
        """All-reduces a dense value."""
        cause = f"{self.op.name} reduces over a dimension that is split"
        return self.all_reduce(value, reduce_type=REDUCE_TYPES.index(reduce_type), group=group, cause=cause)

    def update(self, **changes: object) -> None:
        """Replaces settings or attributes of the op. A constant that other ops share is left alone."""
        definition = self.op.definition
        for name, value in changes.items():
            index = definition.operand_index.get(name)
            if index is None:
                self.op.set_attr(name, value)
            elif index < len(self.op.operand_values):
                self.op.operands[index] = self.operand(definition.operands[index], cast(Argument, value))
