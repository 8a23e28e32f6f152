"""The clean-ups of reshards. They apply before pruning, while one program still speaks for all ranks."""

from __future__ import annotations

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from ...analysis.sharding.reshard_plan import reshard_bytes
from ...analysis.sharding.strategies import choices_behind, space_of
from ...analysis.slots import operand_slots, result_slots
from ...dialects.dist import ReshardOp
from ...dialects.dist.placement import OpDistAttr, Partial
from ...dialects.opdef.buffers import is_overwritten
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import ROLES, Op, spec_of, users_of
from ...dialects.opdef.schema import OpSchema
from ...dialects.opdef.traits import is_in_startup
from ...dialects.pir.module import dist_attr_of, program_of
from ..editing.strategy import run_as
from ..framework.hazards import comes_before, drops_stop_gradient, may_change, replace_by_operand
from ..framework.patterns import DefinitionPattern, typed_pattern


def _may_go(op: Op) -> bool:
    """An anchored reshard is made on purpose, and a repeatable one must round as its twin under recompute does."""
    return not op.flag("anchored") and not op.flag("repeatable") and not drops_stop_gradient(op)


class RaiseStep(DefinitionPattern):
    """Makes a step such as `dist.all_reduce` a `dist.reshard` again, for the other patterns to fold."""

    def matches(self, definition: OpSchema) -> object:
        return definition.is_step

    def rewrite(self, op: Op, rewriter: PatternRewriter) -> None:
        if program_of(op) is None:
            is_last = not any(user.definition.is_reshard for user in users_of(op.results[0]))
            attrs = {"cause": op.attr("cause"), "anchored": op.attr("anchored") if is_last else None}
            attrs["repeatable"] = op.attr("repeatable")
            rewriter.replace(
                op, Emitter().like(op).raw("dist.reshard", op.operand_values, [spec_of(op.results[0])], attrs)
            )


class RemoveUnusedReshard(RewritePattern):
    """Drops communication whose result nothing reads."""

    @typed_pattern
    def match_and_rewrite(self, op: ReshardOp, rewriter: PatternRewriter, /) -> None:
        if op.out.first_use is None:
            rewriter.erase(op)


class RemoveIdentityReshard(RewritePattern):
    """Drops a reshard to the placements that its operand has."""

    @typed_pattern
    def match_and_rewrite(self, op: ReshardOp, rewriter: PatternRewriter, /) -> None:
        replace_by_operand(op, rewriter)


class FoldReshardChain(RewritePattern):
    """Goes straight to the last placements, as when an all-reduce and a slice become a reduce-scatter."""

    @typed_pattern
    def match_and_rewrite(self, op: ReshardOp, rewriter: PatternRewriter, /) -> None:
        inner = op.x.owner
        if not isinstance(inner, ReshardOp) or not op.x.has_one_use() or not _may_go(inner) or op.flag("repeatable"):
            return
        spec, source, middle, target = (
            spec_of(op.x).plain,
            spec_of(inner.x).dist,
            spec_of(op.x).placed,
            spec_of(op.out).placed,
        )
        # A value that passes through a third stage is sent on by that stage's jobs.
        if (
            source is None
            or middle.mesh not in (source.mesh, target.mesh)
            or may_change(inner.x, inner, [op], rewriter)
        ):
            return
        if reshard_bytes(spec, source, target) <= reshard_bytes(spec, source, middle) + reshard_bytes(
            spec, middle, target
        ):
            op.set_operand(0, inner.x)
            rewriter.notify_op_modified(op)
            rewriter.erase(inner)


class ReuseEqualReshard(RewritePattern):
    """Reads an earlier reshard of the same value to the same placements."""

    @typed_pattern
    def match_and_rewrite(self, op: ReshardOp, rewriter: PatternRewriter, /) -> None:
        source = op.x.owner
        is_regathered = isinstance(source, Op) and source.flag("regather")
        for earlier in users_of(op.x) if _may_go(op) and not is_in_startup(op) else ():
            if not isinstance(earlier, ReshardOp) or earlier is op or spec_of(earlier.out) is not spec_of(op.out):
                continue
            if not _may_go(earlier) or not comes_before(earlier, op, rewriter):
                continue
            if earlier.role != op.role and (is_regathered or ROLES.index(earlier.role) > ROLES.index(op.role)):
                continue
            if not (may_change(op.x, earlier, [op], rewriter) or is_overwritten(earlier.out) or is_overwritten(op.out)):
                rewriter.replace(op, [], earlier.results)
                return


def _unreduced(value: SSAValue, user: Op) -> SSAValue:
    """The partial that is reduced to `value` for this user alone, or else `value`."""
    maker = value.owner
    if not isinstance(maker, ReshardOp) or not value.has_one_use() or not _may_go(maker) or maker.role != user.role:
        return value
    source = spec_of(maker.x).dist
    is_partial = source is not None and source.partial_status and source.mesh is spec_of(value).placed.mesh
    return maker.x if is_partial and not is_overwritten(maker.x) else value


def _cheaper(op: Op, annotation: OpDistAttr, sources: list[SSAValue]) -> OpDistAttr | None:
    space, mesh = space_of(op), annotation.mesh
    choices = choices_behind(space, annotation)
    if choices is None or len(space.results) != 1 or space.aliases:
        return None
    dists = [spec_of(source) and spec_of(source).dist for source in sources]
    passing = [
        next(
            (c for d in dists if d and isinstance(p := d.placements[axis], Partial) for c in space.passing(p)),
            choice,
        )
        for axis, choice in enumerate(choices)
    ]
    if not space.allows(passing, mesh):
        return None
    late, result = space.annotation(passing, mesh, annotation.chunk_id), spec_of(result_slots(op)[0])

    def cost(option: OpDistAttr) -> float:
        slots = zip(space.operands, dists, option.operands)
        before = sum(reshard_bytes(s.spec, d, need) for s, d, need in slots if s.spec and d and not s.port.shape_only)
        return before + reshard_bytes(result.plain, option.results[0], result.dist)

    return late if cost(late) < cost(annotation) else None


class ReduceAfterLinearOp(DefinitionPattern):
    """Moves reductions past a linear op where that saves bytes, as when partials are added."""

    def matches(self, definition: OpSchema) -> object:
        return not definition.is_reshard and not definition.is_plumbing

    def rewrite(self, op: Op, rewriter: PatternRewriter) -> None:
        annotation, values = dist_attr_of(op), list(operand_slots(op))
        sources = [_unreduced(value, op) for value in values]
        late = annotation and sources != values and _cheaper(op, annotation, sources)
        if late:
            op.set_attr("op_dist_attr", late)
            run_as(op, late, sources, rewriter)


FOLDS = (RemoveUnusedReshard(), FoldReshardChain(), RemoveIdentityReshard(), ReuseEqualReshard())
