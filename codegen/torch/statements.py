"""What the writer makes of each op, before its tensors have names and its functions are formed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...analysis.layers import Layer
from ...dialects.opdef.operation import Op
from ...dialects.opdef.traits import is_in_startup
from .syntax import Assign, Block, Code, Outer, Temporary, identifier, tensors_in


class Statement:
    def __init__(self, op: Op, nodes: Sequence[Any], makes: Sequence[Temporary] = (), is_pure: bool = False) -> None:
        """`nodes` are Python's statements. With `is_pure`, they may be part of a region that is compiled whole."""
        self.op = op
        self.nodes = tuple(nodes)
        self.makes = tuple(makes)
        self.is_pure = is_pure
        # For a loop over tiles, the statements inside it.
        self.body: Sequence[Statement] = ()
        made = set(makes)
        # A tensor that is read twice is listed twice.
        self.reads = [tensor for tensor in tensors_in(self.nodes) if tensor not in made]

    @staticmethod
    def assigning(op: Op, targets: Sequence[Temporary | None], value: Code, unpacks: bool, is_pure: bool) -> Statement:
        """None stands for a result that nothing keeps."""
        return Statement(op, [Assign(tuple(targets), value, unpacks)], list(filter(None, targets)), is_pure)

    @staticmethod
    def looping(op: Op, head: Code, body: Sequence[Statement]) -> Statement:
        loop = Statement(op, [Block(head, tuple(statement.nodes for statement in body))])
        loop.body = body
        return loop


class LayerPart(NamedTuple):
    """The statements that follow each other for one layer, or outside the layers."""

    layer: Layer
    statements: Sequence[Statement]
    # For what is done once for an update, the test for the micro-batch that does it.
    condition: str | None = None

    @property
    def stem(self) -> str:
        """What the names of its functions begin with."""
        op = self.statements[-1].op
        phase = op.role.replace("optimize", "update")
        if is_in_startup(op):
            phase = "startup"
        return identifier(f"{phase}_{self.layer.family.rpartition('.')[2]}")


class Outers:
    """Equal expressions share one `Outer`, so that a region takes each once."""

    def __init__(self) -> None:
        self._by_code: dict[Code, Outer] = {}

    def of(self, expression: Code, stem: str, kind: object = None) -> Code:
        if expression not in self._by_code:
            self._by_code[expression] = Outer(stem, kind, expression)
        return Code((self._by_code[expression],))
