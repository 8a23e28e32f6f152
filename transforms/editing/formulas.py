"""Replaces the ops that have a formula by it, for whatever cannot take them whole."""

from __future__ import annotations

from xdsl.ir import Block
from xdsl.pattern_rewriter import PatternRewriter

from ...dialects.opdef.definition import emit_formula, has_formula
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op
from ...dialects.opdef.schema import OpSchema
from ..framework.patterns import DefinitionPattern, LoweringRewriter, rewrite_block


class ExpandFormula(DefinitionPattern):
    """Writes an op as its formula."""

    def __init__(self, keeps_fused: bool = False) -> None:
        self.keeps_fused = keeps_fused

    def matches(self, definition: OpSchema) -> object:
        return has_formula(definition) and not (self.keeps_fused and definition.is_fused)

    def rewrite(self, op: Op, rewriter: PatternRewriter) -> None:
        b = Emitter().like(op)
        results = emit_formula(b, op)
        rewriter.replace(op, b.ops, results)


def expand_formulas(block: Block, keeps_fused: bool = False) -> None:
    """A formula may use ops that have one too."""
    while rewrite_block(block, [ExpandFormula(keeps_fused)], LoweringRewriter):
        pass
