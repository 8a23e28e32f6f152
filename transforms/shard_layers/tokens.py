"""Keeps rows and positions apart where a model flattens them into tokens, as routed layers and GPT-2's matmuls do.

A mesh can split the rows along one axis and the positions along another. One dimension of tokens cannot say that, so
the sequence would have to be gathered.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from xdsl.pattern_rewriter import PatternRewriter

from ...analysis.execution.views import is_elementwise
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, spec_of
from ...dialects.opdef.schema import NotConstant, OpSchema
from ...dialects.opdef.terms import Term
from ...dialects.pd_op import ArgsortOp, CastOp, ExpandOp, MatmulOp, ScaleOp, SliceOp, SoftmaxOp, SumOp
from ...dialects.pir import BiasedExpertFfnOp, ExpertFfnOp
from ..editing.matching import before_reshapes, is_plain
from ..framework.patterns import DefinitionPattern

# For each op that names dimensions, the argument that does.
_AXES = {SoftmaxOp: "axis", ArgsortOp: "axis", SumOp: "axis", SliceOp: "axes"}
_KINDS = (*_AXES, CastOp, ScaleOp, ExpandOp, MatmulOp, ExpertFfnOp, BiasedExpertFfnOp)


class UnflattenTokens(DefinitionPattern):
    """Moves the flattening past an op that treats all tokens alike, until it meets the reshape that undoes it."""

    def __init__(self, leading_sizes: Collection[tuple[int, ...]]) -> None:
        """`leading_sizes` are the rows and positions of the program's inputs."""
        self.leading_sizes = leading_sizes

    def matches(self, definition: OpSchema) -> object:
        return not definition.declares and not definition.is_plumbing

    def _rows_and_positions(self, op: Op) -> tuple[int, ...] | None:
        """If one of the op's operands is flattened, the two sizes that it had."""
        for value in op.operand_values[:2]:
            source = before_reshapes(value)
            if source is value:
                continue
            sizes = spec_of(source).shape[:2]
            if sizes in self.leading_sizes and sizes[1] != 1 and spec_of(value).shape[:1] == (sizes[0] * sizes[1],):
                return sizes
        return None

    def rewrite(self, op: Op, rewriter: PatternRewriter) -> None:
        if not (isinstance(op, _KINDS) or is_elementwise(op)) or op.definition.may_be_random:
            return
        sizes = self._rows_and_positions(op)
        if sizes is None or not _treats_tokens_alike(op, sizes[0] * sizes[1]):
            return
        b = Emitter().like(op, in_float32=op.attr("in_float32"))
        results = b.emit(op.name, **_unflattened_arguments(op, sizes, b))
        if not isinstance(results, tuple):
            results = (results,)
        flattened = [Term(b, new).view(*spec_of(old).shape).value for old, new in zip(op.results, results)]
        rewriter.replace(op, b.ops, flattened)


def _token_operands(op: Op) -> list[str]:
    """The names of the operands whose first dimension is that of the result."""
    dims = call_of(op).sharding_rule.dims
    factor = dims.get(op.definition.results[0].name, "")[:1]
    return [port.name for port in op.definition.operands if factor and dims.get(port.name, "")[:1] == factor]


def _treats_tokens_alike(op: Op, tokens: int) -> bool:
    call = call_of(op)
    if not is_plain(op) or NotConstant in call.arguments.values() or spec_of(op.results[0]).shape[:1] != (tokens,):
        return False
    names = _token_operands(op)
    if not names or any(call.arguments[name].shape[0] != tokens for name in names):
        return False
    if isinstance(op, MatmulOp):
        return names == ["x"] and call.y.ndim == 2 and not call.transpose_x
    if type(op) in _AXES:
        axes = call.arguments[_AXES[type(op)]]
        if isinstance(axes, int):
            axes = (axes,)
        ndim = spec_of(op.operand_values[0]).ndim
        return bool(axes) and all(axis % ndim for axis in axes) and not call.arguments.get("decrease_axis")
    return True


def _unflattened_arguments(op: Op, sizes: tuple[int, ...], b: Emitter) -> dict[str, Any]:
    call = call_of(op)
    arguments: dict[str, Any] = {name: op.attr(name) for name in op.definition.attrs if name in op.attributes}
    for port in op.definition.operands:
        if port.is_setting:
            arguments[port.name] = call.arguments[port.name]
        else:
            arguments[port.name] = op.operand(port.name)
    for name in _token_operands(op):
        shape = (*sizes, *call.arguments[name].shape[1:])
        arguments[name] = Term(b, before_reshapes(arguments[name])).view(*shape).value
    if isinstance(op, ExpandOp):
        arguments["shape"] = [*sizes, *call.out.shape[1:]]
    if type(op) in _AXES:
        name = _AXES[type(op)]
        ndim = spec_of(op.operand_values[0]).ndim
        if isinstance(call.arguments[name], int):
            arguments[name] = call.arguments[name] % ndim + 1
        else:
            arguments[name] = [axis % ndim + 1 for axis in call.arguments[name]]
    return arguments
