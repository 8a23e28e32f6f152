"""Finds the symbols for which each data-parallel rank may have a value of its own."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ...core.sizes import Symbol, symbols_in
from ...dialects.dist.tensors import Spec
from ...dialects.dist.tiles import tile
from ...dialects.opdef.operation import Op, kinds_of, producer, walk, written_operands
from ...dialects.pir import WaitOp
from ...dialects.pir.module import body_ops, inputs_of, inside, is_variable, layout_of, programs_of, ranks_of
from ...dialects.pir.sizes import attribute_sizes, symbols_of
from .communication import events_of, rings_of


class _Flow:
    """Follows what depends on a symbol's value, until a collective makes it the same on all ranks again."""

    def __init__(self, symbols: set[Symbol], data_ranks: Sequence[int]) -> None:
        self.symbols = symbols
        self.data_ranks = data_ranks
        self.shared: set[Symbol] = set()
        self.behind: dict[SSAValue, set[Symbol]] = {}

    def _crosses(self, op: Op, program: Op) -> bool:
        """Whether ranks with different rows take part."""
        ranks = ranks_of(program)
        if "group" in op.attributes:
            ranks = ranks[:1]
        events = (event for rank in ranks for event in events_of(op, rank, rings_of(program)))
        return any(len({self.data_ranks[member] for member in event.members}) > 1 for event in events)

    def _is_common(self, layout: Spec) -> bool:
        """Whether ranks with different rows are said to hold the same."""
        dist = layout.dist
        if dist is None:
            return True
        holders: dict[object, int] = {}
        for rank, place in dist.mesh.coordinates.items():
            part = tile(layout.shape, dist, rank), *(place[axis] for axis in dist.partial_status)
            if holders.setdefault(part, self.data_ranks[rank]) != self.data_ranks[rank]:
                return True
        return False

    def _is_gathered(self, layout: Spec) -> bool:
        """Whether a rank lacks some of its own rows of an output. All ranks then put it together."""
        dist = layout.dist
        if dist is None or len(dist.mesh.ranks) < len(self.data_ranks) or dist.partial_status:
            return True
        tiles = {tile(layout.shape, dist, rank) for rank in dist.mesh.ranks}
        return len(tiles) != len(set(self.data_ranks))

    def _received(self, op: Op) -> set[Symbol]:
        """Another stage may have worked it out from anything, but for the update, which starts from common values."""
        if op.role == "optimize":
            return set()
        return self.symbols

    def visit(self, op: Op, program: Op) -> None:
        if isinstance(op, WaitOp):
            # Its other operand is only kept alive.
            self.behind[op.results[0]] = self.behind.get(op.x, set())
            return
        in_shapes = set(symbols_in([kinds_of((*op.operand_values, *op.results)), attribute_sizes(op)]))
        behind = in_shapes.union(*(self.behind.get(value, ()) for value in inputs_of(op)))
        if op.definition.communicates and self._crosses(op, program):
            self.shared |= in_shapes
            behind = set()
        elif op.definition.communicates in ("recv", "exchange"):
            behind |= self._received(op)
        if op.definition.publishes and behind:
            if self._is_common(layout_of(op)):
                self.shared |= behind
            if self._is_gathered(layout_of(op)):
                self.shared |= in_shapes
        for index in written_operands(op):
            value = op.operand_values[index]
            self.behind[value] = behind
            if behind and is_variable(producer(value)) and self._is_common(layout_of(producer(value))):
                self.shared |= behind
        self.behind.update(dict.fromkeys(op.results, behind))


def own_symbols(dense: ModuleOp, data_ranks: Sequence[int]) -> set[Symbol]:
    """`data_ranks` says for each rank which rows it has.

    A mean over such a size becomes the mean of the ranks' means.
    """
    symbols = set(symbols_of(dense))
    if not symbols or len(set(data_ranks)) == 1:
        return symbols
    flow = _Flow(symbols, data_ranks)
    for program in programs_of(dense):
        for op in walk(body_ops(inside(program))):
            flow.visit(op, program)
    return symbols - flow.shared
