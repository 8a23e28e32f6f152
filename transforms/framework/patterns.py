"""Applies `RewritePattern`s. xDSL's walker tries each on every op, which costs 40 times what a table by class does."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, get_type_hints

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.rewriter import InsertPoint

from ...core.diagnostics import PirError
from ...dialects.opdef.operation import Op, replace_uses, walk
from ...dialects.opdef.schema import OpSchema
from ...dialects.pir.adoption import adopt
from ...dialects.pir.module import all_blocks, body_ops

_Pattern = TypeVar("_Pattern", bound=RewritePattern)
_Root = TypeVar("_Root", bound=Operation)


class DefinitionPattern(RewritePattern):
    """A pattern for every op whose definition has some property, where `typed_pattern` would list classes."""

    @abstractmethod
    def matches(self, definition: OpSchema) -> object: ...

    @abstractmethod
    def rewrite(self, op: Op, rewriter: PatternRewriter) -> None: ...

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if isinstance(op, Op) and self.matches(op.definition):
            self.rewrite(op, rewriter)


def _may_match(pattern: RewritePattern, op: Operation) -> object:
    if isinstance(pattern, DefinitionPattern):
        return isinstance(op, Op) and pattern.matches(op.definition)
    return isinstance(op, getattr(pattern.match_and_rewrite, "root", Operation))


def typed_pattern(
    method: Callable[[_Pattern, _Root, PatternRewriter], None],
) -> Callable[[_Pattern, Operation, PatternRewriter], None]:
    """xDSL's `op_type_rewrite_pattern`, with a note of the class. A pattern without that note is offered every op."""
    checked: Any = op_type_rewrite_pattern(method)
    checked.root = get_type_hints(method)["op"]
    return checked


class LoweringRewriter(PatternRewriter):
    """Several times as quick, for patterns whose ops come from an `Emitter` and so have nothing to inherit."""

    def replace(
        self,
        op: Operation,
        new_ops: Operation | Sequence[Operation],
        new_results: Sequence[SSAValue | None] | None = None,
        safe_erase: bool = True,
    ) -> None:
        assert isinstance(op, Op) and isinstance(new_ops, list)
        op.put_before(new_ops)
        for old, new in zip(op.results, new_ops[-1].results if new_results is None else new_results):
            if new is not None:
                replace_uses(old, new)
        op.remove()
        self.has_done_action = True


def rewrite_block(
    block: Block,
    patterns: Sequence[RewritePattern],
    rewriting: type[PatternRewriter] = PatternRewriter,
    backwards: bool = False,
) -> bool:
    """Offers each op once to its patterns, in order, until one erases it. Returns whether anything changed."""
    rewriter = rewriting(InsertPoint.at_end(block))
    table: dict[type[Operation], list[RewritePattern]] = {}
    ops = body_ops(block)
    ops = list(walk(ops)) if any(op.regions for op in ops) else ops
    for op in reversed(ops) if backwards else ops:
        if type(op) not in table:
            table[type(op)] = [pattern for pattern in patterns if _may_match(pattern, op)]
        for pattern in table[type(op)]:
            if op.parent is None:
                break
            if rewriting is not LoweringRewriter:
                rewriter.insertion_point = InsertPoint.before(op)
            try:
                pattern.match_and_rewrite(op, rewriter)
            except PirError as error:
                raise error.located(op) from None
    return rewriter.has_done_action


def rewrite_until_stable(block: Block, patterns: Sequence[RewritePattern]) -> None:
    while rewrite_block(block, patterns):
        pass


def apply_patterns(module: ModuleOp, *patterns: RewritePattern) -> None:
    """Rewrites every startup and main program in place, until no pattern applies any more."""
    for block in all_blocks(module):
        rewrite_until_stable(block, patterns)
    adopt(module)
