"""The patterns of `--dist-to-dense`, for pruned programs.

Each but the last lowers one op between `dist.dtensor_to_local` and `dist.dtensor_from_local`, so the program
stays valid whichever of them have run. `EraseDistributedTypes` then finishes the conversion.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern
from xdsl.rewriter import InsertPoint

from ...core.diagnostics import PirError
from ...dialects import dist
from ...dialects.dist.tensors import local_kind
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.definition import localizer_of
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.local import Local
from ...dialects.opdef.operation import Op, kind_of, retype, spec_of
from ...dialects.opdef.schema import Call, NotConstant, OpSchema
from ...dialects.pir.module import bodies_of, layout_of, program_of, ranks_of, specs_in
from ..framework.patterns import DefinitionPattern, typed_pattern
from .steps import StepLowering, gather_together, reduce_together
from .tiles import from_local, rank_for, to_local


def _step(b: Emitter, op: Op, rank: int) -> StepLowering:
    return StepLowering(b, spec_of(op.operand_values[0]), spec_of(op.results[0]), rank, op.attr("cause"))


def _keep_start(op: Op, spelt: Sequence[Op]) -> None:
    for collective in (one for one in spelt if one.definition.communicates):
        for mark in ("starts_early", "starts_with_next", "with_matmul"):
            collective.set_attr(mark, op.attr(mark))


def _lower(op: Op, rewriter: PatternRewriter, spell: Callable[[StepLowering, SSAValue], SSAValue]) -> None:
    b, rank = Emitter().like(op), rank_for(op)
    if rank is not None:
        step = _step(b, op, rank)
        # Over axes of one rank, a collective is a copy.
        is_copy = not step.group.axes and spell is not StepLowering.exchange
        tile = (StepLowering.relabel if is_copy else spell)(step, to_local(b, op.operand_values[0], rank))
        result = from_local(b, tile, kind_of(op.results[0]))
        _keep_start(op, b.ops)
        rewriter.replace(op, b.ops, [result])


class LowerSlice(RewritePattern):
    """Each rank slices its piece out, at an offset that depends on the rank."""

    @typed_pattern
    def match_and_rewrite(self, op: dist.SliceOp, rewriter: PatternRewriter, /) -> None:
        _lower(op, rewriter, StepLowering.slice)


class LowerAllGather(RewritePattern):
    """Paddle's `all_gather` joins equal blocks on dimension 0, so uneven tiles are padded, and others transposed."""

    @typed_pattern
    def match_and_rewrite(self, op: dist.AllGatherOp, rewriter: PatternRewriter, /) -> None:
        _lower(op, rewriter, StepLowering.all_gather)


class LowerAllReduce(RewritePattern):
    """One `all_reduce` over all the axes that stop being partial."""

    @typed_pattern
    def match_and_rewrite(self, op: dist.AllReduceOp, rewriter: PatternRewriter, /) -> None:
        _lower(op, rewriter, StepLowering.all_reduce)


class LowerReduceScatter(RewritePattern):
    """A `reduce_scatter` for sums and averages, and an `all_to_all` with a local reduction for the others."""

    @typed_pattern
    def match_and_rewrite(self, op: dist.ReduceScatterOp, rewriter: PatternRewriter, /) -> None:
        _lower(op, rewriter, StepLowering.reduce_scatter)


class LowerAllToAll(RewritePattern):
    """An `all_to_all` of equal blocks on dimension 0."""

    @typed_pattern
    def match_and_rewrite(self, op: dist.AllToAllOp, rewriter: PatternRewriter, /) -> None:
        _lower(op, rewriter, StepLowering.all_to_all)


class LowerExchange(RewritePattern):
    """A `pir.exchange`, in which each rank receives just the boxes that it lacks."""

    @typed_pattern
    def match_and_rewrite(self, op: dist.ExchangeOp | dist.PermuteOp, rewriter: PatternRewriter, /) -> None:
        _lower(op, rewriter, StepLowering.exchange)


class LowerToPartial(RewritePattern):
    """Ranks fill what they do not contribute with the reduction's identity."""

    @typed_pattern
    def match_and_rewrite(self, op: dist.ToPartialOp, rewriter: PatternRewriter, /) -> None:
        _lower(op, rewriter, StepLowering.to_partial)


class LowerRelabel(RewritePattern):
    """A copy, which `RemoveIdentityCast` drops unless one side is overwritten."""

    @typed_pattern
    def match_and_rewrite(self, op: dist.RelabelOp, rewriter: PatternRewriter, /) -> None:
        _lower(op, rewriter, StepLowering.relabel)


class LowerBucket(RewritePattern):
    """Runs the neighbouring collectives that have one `bucket` number as one collective."""

    @typed_pattern
    def match_and_rewrite(
        self, op: dist.AllReduceOp | dist.ReduceScatterOp | dist.AllGatherOp, rewriter: PatternRewriter, /
    ) -> None:
        members: list[Op] = [op]
        while isinstance(following := members[-1].next_op, type(op)) and "bucket" in op.attributes:
            if following.attr("bucket") != op.attr("bucket"):
                break
            members.append(following)
        rank = rank_for(op) if len(members) > 1 else None
        if rank is None or any(rank_for(member) is None for member in members):
            return
        b = Emitter().like(op)
        steps = [_step(b, member, rank) for member in members]
        steps[0].cause = f"a bucket of {len(members)}, first for {steps[0].cause}"
        values = [to_local(b, member.operand_values[0], rank) for member in members]
        if isinstance(op, dist.AllGatherOp):
            tiles = gather_together(steps, values)
        else:
            tiles = reduce_together(op.definition.short_name, steps, values)
        results = [from_local(b, tile, step.dst) for tile, step in zip(tiles, steps)]
        _keep_start(op, b.ops)
        rewriter.insert(b.ops, InsertPoint.before(op))
        for member, result in zip(members, results):
            rewriter.replace(member, [], [result])


def _record_layout(op: Op) -> bool:
    if not (op.definition.declares or op.definition.publishes) or "layout" in op.attributes or not layout_of(op).dist:
        return False
    op.set_attr("layout", layout_of(op))
    return True


class RecordLayout(DefinitionPattern):
    """Notes the global type of an input, variable or output, so that the dense program still runs on global arrays."""

    def matches(self, definition: OpSchema) -> object:
        return definition.declares or definition.publishes

    def rewrite(self, op: Op, rewriter: PatternRewriter) -> None:
        if _record_layout(op):
            rewriter.notify_op_modified(op)


def _is_split(op: Op) -> bool:
    specs = specs_in([*op.results, *op.operand_values])
    return any(spec and spec.dist and spec.dist.is_split for spec in specs)


def _localized(local: Local, call: Call) -> Sequence[Any]:
    """What stands for the results of the dense op, which is emitted unless its definition emits others."""
    op, definition = local.op, local.op.definition
    name = next(port.name for port, result in zip(definition.results, op.results) if kind_of(result))
    adapt = localizer_of(definition)
    if definition.may_be_random and local.is_split(name):
        shape = local.layout(name).shape
        local.update(rng_shape=shape, rng_offset=[local.offset(name, dim) for dim in range(len(shape))])
    emitted = adapt and adapt(call, local)
    if emitted is None:
        local.ops.append(op)
        return op.results
    values: list[Any] = list(emitted) if isinstance(emitted, Sequence) else [emitted]
    for index, port in enumerate(definition.results):
        if port.name in definition.inplace:
            values[index] = local.assign_out_(values[index], op.operand(definition.inplace[port.name]))
    op.discard()
    return values


class LocalizeOp(DefinitionPattern):
    """Adapts an op that would be wrong on tiles as it stands, by its definition's `localize`.

    Shapes and offsets become local, a split softmax gets its all-reduces, and a random op learns where its tile lies.
    """

    def matches(self, definition: OpSchema) -> object:
        return definition.may_be_random or localizer_of(definition)

    def rewrite(self, op: Op, rewriter: PatternRewriter) -> None:
        # An op that names a ring must get its own even where nothing is split.
        rank = rank_for(op) if _is_split(op) or "ring_id" in op.definition.attrs else None
        if rank is None:
            return
        _record_layout(op)
        b, kinds = Emitter().like(op), list(map(kind_of, op.results))
        ports = op.definition.operands
        operands = [v if port.is_setting else to_local(b, v, rank) for port, v in zip(ports, op.operand_values)]
        dense = op.make(operands, [local_kind(kind, rank) for kind in kinds], op.attributes.copy(), op.location)
        try:
            tiles = _localized(Local(b.ops, dense, rank, op), call_of(op))
        except NotConstant as setting:
            raise PirError(
                f"{op.name} is split, but '{setting}' is computed at run time", op, "make it a constant"
            ) from None
        results = [None if tile is None else from_local(b, tile, kind) for tile, kind in zip(tiles, kinds)]
        rewriter.replace(op, b.ops, results)


class EraseDistributedTypes(RewritePattern):
    """Gives each value its tile's type, and drops the casts. It must see all ops, once the other patterns are done."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if not isinstance(op, Op) or (program := program_of(op)) is None:
            return
        if op.definition.is_reshard:
            raise PirError(f"{op.name} is left in a pruned program", op, "run --lower-reshard before --prune-ranks")
        if op.definition.is_tile_cast:
            rewriter.replace(op, [], op.operand_values)
            return
        rank = ranks_of(program)[0]
        for result in (*op.results, *(a for body in bodies_of(op) for a in body.args)) if op.regions else op.results:
            if (local := local_kind(kind_of(result), rank)) != kind_of(result):
                retype(result, local)
                rewriter.has_done_action = True


PATTERNS = (
    RecordLayout(),
    LowerBucket(),
    LowerSlice(),
    LowerAllGather(),
    LowerAllReduce(),
    LowerReduceScatter(),
    LowerAllToAll(),
    LowerExchange(),
    LowerToPartial(),
    LowerRelabel(),
    LocalizeOp(),
)
