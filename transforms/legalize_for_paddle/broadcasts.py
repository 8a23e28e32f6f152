"""Rewrites of ops whose kernels in Paddle do not broadcast, or do not take a rank that their definition allows."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from ...dialects import pd_op
from ...dialects.dist.tensors import Spec
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, spec_of
from ...dialects.opdef.schema import OpSchema
from ...dialects.opdef.terms import Term
from ..framework.patterns import DefinitionPattern, typed_pattern


def _summed(b: Emitter, gradient: SSAValue, like: Spec | None) -> SSAValue:
    """The gradient of an operand of the type `like`, from that of its expansion."""
    spec = spec_of(gradient)
    if like is None or like is spec:
        return gradient
    padded = (1,) * (spec.ndim - like.ndim) + like.shape
    axes = [dim for dim in range(spec.ndim) if padded[dim] != spec.shape[dim]]
    return b.reshape(b.sum(gradient, axes) if axes else gradient, list(like.shape))


def _gradient_of_expanded(op: Op, operands: Sequence[SSAValue], b: Emitter, rewriter: PatternRewriter) -> None:
    """`operands` end with the two that are differentiated, and the result's gradient."""
    wanted = list(map(spec_of, op.results))
    kinds = [like and spec_of(operand) for like, operand in zip(wanted, operands[-3:])]
    gradients = b.raw(op.name, operands, kinds, op.attributes).results
    rewriter.replace(op, b.ops, [_summed(b, *pair) for pair in zip(gradients, wanted)])


class ExpandForWhere(DefinitionPattern):
    """Paddle's `where` and its gradient need operands of one shape."""

    def matches(self, definition: OpSchema) -> object:
        return (definition.forward or definition.pure_form or definition).name == "pd_op.where"

    def rewrite(self, op: Op, rewriter: PatternRewriter) -> None:
        shape = spec_of(op.operand_values[3] if op.definition.forward else op.results[0]).shape
        b = Emitter().like(op)
        operands = [Term(b, value).broadcast(shape).value for value in op.operand_values]
        if b.ops and op.definition.forward:
            _gradient_of_expanded(op, operands, b, rewriter)
        elif b.ops:
            b.raw(op.name, operands, [spec_of(op.results[0])], op.attributes)
            rewriter.replace(op, b.ops)


class ExpandForMatmulGrad(RewritePattern):
    """Paddle's executor fails on the gradient of a batched product whose batch dimensions broadcast."""

    @typed_pattern
    def match_and_rewrite(self, op: pd_op.MatmulGradOp, rewriter: PatternRewriter, /) -> None:
        x, y, out = map(spec_of, op.operand_values)
        if min(x.ndim, y.ndim) > 2 and x.shape[:-2] != y.shape[:-2] and out.is_static:
            b = Emitter().like(op)
            factors = [
                Term(b, v).broadcast(out.shape[:-2] + spec_of(v).shape[-2:]).value for v in op.operand_values[:2]
            ]
            _gradient_of_expanded(op, [*factors, op.operand_values[2]], b, rewriter)


class GatherGradByVector(RewritePattern):
    """With a scalar index, Paddle puts the gradient in the wrong place."""

    @typed_pattern
    def match_and_rewrite(self, op: pd_op.GatherGradOp, rewriter: PatternRewriter, /) -> None:
        x, index, gradient, axis = op.operand_values
        if not spec_of(index).ndim:
            b = Emitter().like(op)
            gradient = b.unsqueeze(gradient, [call_of(op).axis % spec_of(x).ndim])
            b.raw(op.name, [x, b.reshape(index, [1]), gradient, axis], [spec_of(op.results[0])], op.attributes)
            rewriter.replace(op, b.ops)


class NormalizeOneRow(DefinitionPattern):
    """Paddle's layer norm needs a dimension before those that it normalises."""

    def matches(self, definition: OpSchema) -> object:
        return (definition.forward or definition).name == "pd_op.layer_norm"

    def rewrite(self, op: Op, rewriter: PatternRewriter) -> None:
        if call_of(op).begin_norm_axis % spec_of(op.operand_values[0]).ndim:
            return
        b, ports = Emitter().like(op), op.definition.operands
        operands = [
            value if port.name in ("scale", "bias") else b.reshape(value, [1, *spec_of(value).shape])
            for port, value in zip(ports, op.operand_values)
        ]
        wanted = list(map(spec_of, op.results))
        kinds = [
            spec if spec is None or port.name in ("scale_grad", "bias_grad") else spec.with_shape([1, *spec.shape])
            for port, spec in zip(op.definition.results, wanted)
        ]
        results = b.raw(op.name, operands, kinds, {**op.attributes, "begin_norm_axis": 1}).results
        rewriter.replace(op, b.ops, [b.reshape(r, list(s.shape)) if s else r for r, s in zip(results, wanted)])
