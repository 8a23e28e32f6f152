"""Replaces the ops that have a formula by it, for whatever cannot take them whole."""

from __future__ import annotations

from collections.abc import Callable

from xdsl.ir import Block
from xdsl.pattern_rewriter import PatternRewriter

from ...dialects.opdef.definition import emit_formula, has_formula
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op
from ...dialects.opdef.schema import OpSchema
from ..framework.patterns import DefinitionPattern, LoweringRewriter, rewrite_block

Stays = Callable[[OpSchema], object]


def runs_in_torch(definition: OpSchema) -> bool:
    return bool(definition.is_fused or definition.in_torch)


def runs_in_paddle(definition: OpSchema) -> bool:
    return definition.dialect == "pd_op" and definition.in_paddle


class ExpandFormula(DefinitionPattern):
    """Writes an op as its formula, unless it `stays`."""

    def __init__(self, stays: Stays = lambda _: False) -> None:
        self.stays = stays

    def matches(self, definition: OpSchema) -> object:
        return has_formula(definition) and not self.stays(definition)

    def rewrite(self, op: Op, rewriter: PatternRewriter) -> None:
        b = Emitter().like(op)
        results = emit_formula(b, op)
        rewriter.replace(op, b.ops, results)


def expand_formulas(block: Block, stays: Stays) -> None:
    """A formula may use ops that have one too."""
    while rewrite_block(block, [ExpandFormula(stays)], LoweringRewriter):
        pass
