"""Passes as an xDSL user writes them."""

from dataclasses import dataclass

from xdsl.dialects import arith, builtin
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, PatternRewriteWalker, RewritePattern, op_type_rewrite_pattern

from pir_opt.dialects.pd_op import ExpOp, MultiplyOp, ScaleOp, SquareOp


class Square(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: SquareOp, rewriter: PatternRewriter):
        doubled = ScaleOp(op.x, 2.0)
        product = MultiplyOp(doubled, op.x)
        rewriter.replace(op, [doubled, product, ScaleOp(product, 0.5)])


@dataclass(frozen=True)
class SpellSquares(ModulePass):
    name = "spell-squares"

    def apply(self, ctx, op):
        PatternRewriteWalker(Square()).rewrite_module(op)


@dataclass(frozen=True)
class ExpToConstant(ModulePass):
    name = "exp-to-constant"

    value: float = 1.0

    def apply(self, ctx, op):
        for old in [old for old in op.walk() if isinstance(old, ExpOp)]:
            constant = arith.ConstantOp(builtin.DenseIntOrFPElementsAttr.from_list(old.out.type, [self.value]))
            PatternRewriter(old).replace(old, [constant, arith.AddfOp(old.x, constant)])


@dataclass(frozen=True)
class DoubleConstants(ModulePass):
    name = "double-constants"

    def apply(self, ctx, op):
        for constant in [found for found in op.walk() if isinstance(found, arith.ConstantOp)]:
            doubled = [2 * value for value in constant.value.get_values()]
            constant.value = builtin.DenseIntOrFPElementsAttr.from_list(constant.result.type, doubled)
