"""Rewrites of dense ops for which Paddle has no kernel at their dtype or rank."""

from __future__ import annotations

import math

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from ...analysis.execution.communication import rings_of
from ...core.diagnostics import PirError
from ...dialects import pd_op
from ...dialects.dist.placement import REDUCE_TYPES
from ...dialects.dist.tensors import Spec
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, producer, spec_of
from ...dialects.opdef.schema import NotConstant, OpSchema
from ...dialects.opdef.terms import Term
from ...dialects.pir import RotateOp, WaitOp
from ...dialects.pir.module import program_of, specs_in
from ..framework.patterns import DefinitionPattern, typed_pattern

# Paddle's kernels that are built on Eigen stop here.
_MOST_DIMENSIONS = 6
_PADDED_DTYPES = ("float32", "float64", "int32", "int64")
_SENT_AS = {"bool": "int8", "uint8": "int32", "int16": "int32"}


class AverageBySum(DefinitionPattern):
    """Gloo has no average. Scaling first, as NCCL does, keeps a 16-bit sum from overflowing."""

    def matches(self, definition: OpSchema) -> object:
        return definition.communicates == "all_reduce"

    def rewrite(self, op: Op, rewriter: PatternRewriter) -> None:
        program, x = program_of(op), op.operand_values[0]
        reduction = op.definition.reduction(call_of(op))  # pyright: ignore[reportAttributeAccessIssue]
        if reduction != "avg" or program is None:
            return
        group, b = op.attr("group"), Emitter().like(op)
        size = group.size if group else len(rings_of(program)[op.attr("ring_id", 0)])
        attrs = {name: op.attr(name) for name in ("group", "ring_id", "cause") if name in op.attributes}
        total = b.all_reduce(b.scale(x, 1 / size), reduce_type=REDUCE_TYPES.index("sum"), **attrs)
        rewriter.replace(op, b.ops, [b.assign_out_(total, x) if op.definition.inplace else total])


class SendAsIntegers(DefinitionPattern):
    """Paddle cannot send booleans, or some small integers."""

    def matches(self, definition: OpSchema) -> object:
        return definition.communicates in ("send", "recv")

    def rewrite(self, op: Op, rewriter: PatternRewriter) -> None:
        spec, b = spec_of((*op.operand_values, *op.results)[0]), Emitter().like(op)
        if spec.dtype not in _SENT_AS:
            return
        attrs = {name: op.attr(name) for name in op.attributes if name != "dtype"}
        if op.results:
            received = b.raw(op.name, [], [spec.with_dtype(_SENT_AS[spec.dtype])], attrs).results[0]
            b.cast(received, dtype=spec.dtype)
        else:
            b.raw(op.name, [b.cast(op.operand_values[0], dtype=_SENT_AS[spec.dtype])], [], attrs)
        rewriter.replace(op, b.ops)


class PadByConcat(RewritePattern):
    """Paddle pads only wide numbers, in at most six dimensions."""

    @typed_pattern
    def match_and_rewrite(self, op: pd_op.PadOp, rewriter: PatternRewriter, /) -> None:
        spec, call = spec_of(op.x), call_of(op)
        if (spec.dtype in _PADDED_DTYPES and spec.ndim <= _MOST_DIMENSIONS) or not spec.is_static:
            return
        if call.arguments["pad_value"] is NotConstant:
            return
        b = Emitter().like(op)
        x = b.assign(op.x)
        for dim in range(spec.ndim):
            shape = spec_of(x).shape
            before, after = (
                [b.constant(call.pad_value, spec.dtype, (*shape[:dim], size, *shape[dim + 1 :]))] if size else []
                for size in call.paddings[2 * dim : 2 * dim + 2]
            )
            x = b.concat([*before, x, *after], dim) if before or after else x
        rewriter.replace(op, b.ops, [x])


class SliceInThreeDimensions(RewritePattern):
    """Paddle slices at most six dimensions, so those around each axis are merged."""

    @typed_pattern
    def match_and_rewrite(self, op: pd_op.SliceOp, rewriter: PatternRewriter, /) -> None:
        x, call = op.operand_values[0], call_of(op)
        is_known = spec_of(x).is_static and NotConstant not in (call.arguments["starts"], call.arguments["ends"])
        if spec_of(x).ndim <= _MOST_DIMENSIONS or not is_known:
            return
        b = Emitter().like(op)
        for axis, start, end in zip(call.axes, call.starts, call.ends):
            shape, dim = spec_of(x).shape, axis % spec_of(x).ndim
            merged = b.reshape(x, [math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])])
            part = b.slice(merged, [start], [end], axes=[1], infer_flags=[1])
            x = b.reshape(part, [*shape[:dim], spec_of(part).shape[1], *shape[dim + 1 :]])
        rewriter.replace(op, b.ops, [b.reshape(x, list(spec_of(op.results[0]).shape))])


class UpdateTheMaster(DefinitionPattern):
    """Most of Paddle's kernels ignore a master weight or refuse its gradient, so the master is the parameter."""

    def matches(self, definition: OpSchema) -> object:
        return definition.is_optimizer and "master_param" in definition.operand_index

    def rewrite(self, op: Op, rewriter: PatternRewriter) -> None:
        master, param, index = op.operand("master_param"), op.operand_values[0], op.definition.operand_index
        if master is None or not op.flag("multi_precision"):
            return
        b, operands = Emitter().like(op), list(op.operand_values)
        operands[index["grad"]] = b.as_dtype(operands[index["grad"]], spec_of(master).dtype)
        operands[0], operands[index["master_param"]] = master, b.raw("pir.null", [], [None]).results[0]
        written = [op.definition.inplace.get(port.name) for port in op.definition.results]
        kinds = [(name and index[name] < len(operands) and spec_of(operands[index[name]])) or None for name in written]
        attrs = {name: op.attr(name) for name in op.attributes} | {"multi_precision": False}
        update = b.raw(op.name, operands, kinds, attrs)
        rounded = b.assign_out_(b.cast(update.results[0], dtype=spec_of(param).dtype), param)
        moved: dict[str | None, SSAValue] = {"param": rounded, "master_param": update.results[0]}
        rewriter.replace(op, b.ops, [moved.get(name, new) for name, new in zip(written, update.results)])


class ScaleBeforeUpdate(DefinitionPattern):
    """Paddle's CPU kernels ignore `rescale_grad` and `lr_ratio`."""

    def matches(self, definition: OpSchema) -> object:
        return definition.is_optimizer

    def rewrite(self, op: Op, rewriter: PatternRewriter) -> None:
        for name, port in (("rescale_grad", "grad"), ("lr_ratio", "learning_rate")):
            if op.attr(name, 1) != 1:
                b, index = Emitter().like(op), op.definition.operand_index[port]
                op.set_operand(index, b.scale(op.operand_values[index], op.attr(name)))
                op.put_before(b.ops)
                op.set_attr(name, 1.0)


class SpellWithKernels(DefinitionPattern):
    """Some gradient ops have no kernel of their own in Paddle, and `split` takes no negative axis there."""

    def matches(self, definition: OpSchema) -> object:
        return (definition.forward or definition).name in ("pd_op.assign", "pd_op.split", "pd_op.split_with_num")

    def rewrite(self, op: Op, rewriter: PatternRewriter) -> None:
        b, index = Emitter().like(op), op.definition.operand_index.get("axis")
        if op.definition.forward:
            b.raw("pd_op.concat" if index else "pd_op.assign", op.operand_values, [spec_of(op.results[0])])
            rewriter.replace(op, b.ops)
        elif index and (axis := call_of(op).arguments["axis"]) is not NotConstant and axis < 0:
            op.set_operand(index, b.operand(op.definition.operands[index], axis + spec_of(op.operand_values[0]).ndim))
            op.put_before(b.ops)


class ReadEmptyTiles(DefinitionPattern):
    """Paddle refuses the maximum of no elements, and a lookup in a table without rows."""

    def matches(self, definition: OpSchema) -> object:
        return definition.name in ("pd_op.max", "pd_op.min", "pd_op.c_embedding")

    def rewrite(self, op: Op, rewriter: PatternRewriter) -> None:
        spec, b = spec_of(op.results[0]), Emitter().like(op)
        if 0 in spec_of(op.operand_values[0]).shape and spec.is_static:
            high = math.inf if spec.is_float else (1 << 8 * spec.itemsize - spec.dtype.startswith("int")) - 1
            low = -high - 1 if spec.is_float or spec.dtype.startswith("int") else 0
            b.constant({"max": low, "min": high}.get(op.definition.short_name, 0), spec.dtype, spec.shape)
            rewriter.replace(op, b.ops)


class MakeEmptyResults(DefinitionPattern):
    """Many of Paddle's kernels refuse an empty tile. An empty result, and the gradient through one, are all zeros."""

    def matches(self, definition: OpSchema) -> object:
        return (
            definition.is_known and definition.dialect == "pd_op" and not (definition.has_effect or definition.inplace)
        )

    def rewrite(self, op: Op, rewriter: PatternRewriter) -> None:
        specs = list(map(spec_of, op.results))
        if not op.operand_values or not all(
            spec is None or (isinstance(spec, Spec) and spec.is_static) for spec in specs
        ):
            return
        incoming = [v for port, v in zip(op.definition.operands, op.operand_values) if port.name.endswith("_grad")]
        sides = (list(filter(None, specs_in(values))) for values in (op.results, incoming))
        if any(side and all(0 in spec.shape for spec in side) for side in sides):
            b = Emitter().like(op)
            made = [b.constant(0, s.dtype, s.shape) if s else b.raw("pir.null", [], [None]).results[0] for s in specs]
            rewriter.replace(op, b.ops, made)


_OURS_ALONE = ("pir.expert_ffn", "pir.biased_expert_ffn", "pir.all_to_all_v", "pir.momentum_direction_")
_OURS_ALONE += ("pir.float8_scale", "pir.quantize", "pir.scaled_matmul", "pir.hand_over_", "pir.check_finite")


class RefuseExperts(DefinitionPattern):
    """Paddle has no op for a whole routed layer, and none for our products in 8 bits or for Muon."""

    def matches(self, definition: OpSchema) -> object:
        return (definition.forward or definition).name in _OURS_ALONE

    def rewrite(self, op: Op, rewriter: PatternRewriter) -> None:
        raise PirError(f"Paddle has no op like {op.name}", op, "use the back end torch, mpi or sim")


class SpellRotation(RewritePattern):
    @typed_pattern
    def match_and_rewrite(self, op: RotateOp, rewriter: PatternRewriter, /) -> None:
        b, size = Emitter().like(op), spec_of(op.x).shape[op.axis]
        out = Term(b, op.x).pick(op.axis, [(place - op.shift) % size for place in range(size)])
        rewriter.replace(op, b.ops, [out.value])


class WaitAtOnce(RewritePattern):
    """Paddle's executor places its own waits."""

    @typed_pattern
    def match_and_rewrite(self, op: WaitOp, rewriter: PatternRewriter, /) -> None:
        for mark in ("async_op", "starts_early", "starts_with_next"):
            producer(op.x).set_attr(mark, None)
        rewriter.replace(op, [], [op.x])
