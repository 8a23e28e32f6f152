"""Finds the runs of forward ops that recompute may clone, and the ops of them that it keeps."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache
from typing import NamedTuple

from xdsl.ir import SSAValue

from ...analysis.layers import repeated_layers, scopes_of
from ...core.diagnostics import PirError, Position, nearest
from ...core.reading import read_text
from ...dialects.opdef.operation import Op, producer, users_of
from ...dialects.pd_op import CastOp, FlashAttnOp, MatmulOp, ReshapeOp, TransposeOp
from ...dialects.pir.module import is_weight

# The first and last position of each segment, by its id.
Spans = dict[int, tuple[int, int]]
_PARTS = ("pre_ops", "main_ops", "suf_ops")


def marked_spans(ops: Sequence[Op]) -> Spans:
    spans: Spans = {}
    for position, op in enumerate(ops):
        if "fwd_recompute_id" in op.attributes and op.role == "forward" and not op.definition.declares:
            number = op.attr("fwd_recompute_id")
            spans[number] = spans.get(number, (position,))[0], position
    return spans


def _spans_by(ops: Sequence[Op], scope_of: Callable[[str], object]) -> Spans:
    spans: Spans = {}
    current = None
    for position, op in enumerate(ops):
        scope = scope_of(op.attr("struct_name", "")) if op.role == "forward" and not op.definition.declares else None
        if scope is not None:
            number = len(spans) - (scope == current)
            spans[number], current = (spans.get(number, (position,))[0], position), scope
    return spans


def named_spans(ops: Sequence[Op], globs: str) -> Spans:
    """Each outermost layer whose name or path matches is a segment."""

    def matches(scope: list[str]) -> bool:
        path = "/".join(scope)
        spellings = (scope[-1], path, f"/{path}", f"/{path}/", f"{path}/")
        return any(fnmatchcase(spelling, glob) for glob in globs.split(",") for spelling in spellings)

    spans = _spans_by(ops, cache(lambda layer: next(filter(matches, scopes_of(layer)), None)))
    if not spans:
        layers = {scope[-1] for op in ops for scope in scopes_of(op.attr("struct_name", ""))}
        raise PirError(f"no layer matches '{globs}'", ops[0], nearest(globs, layers))
    return spans


def layer_spans(ops: Sequence[Op]) -> Spans:
    return _spans_by(ops, repeated_layers(ops))


class Pattern(NamedTuple):
    chain: list[str]
    main: slice
    limit: int


def read_patterns(path: str) -> list[Pattern]:
    hint = 'write [{"pre_ops": [], "main_ops": ["matmul"], "suf_ops": [], "num": -1}]'
    try:
        entries = json.loads(read_text(path)[1])
    except json.JSONDecodeError as error:
        raise PirError(f"malformed JSON: {error.msg}", Position(path, error.lineno, error.colno), hint) from None
    except (ValueError, RecursionError):
        entries = None
    patterns: list[Pattern] = []
    for entry in entries if isinstance(entries, list) else [None]:
        is_entry = isinstance(entry, dict) and entry.keys() <= {*_PARTS, "num"} and entry.get("main_ops")
        parts = [entry.get(part, []) for part in _PARTS] if entry and is_entry else [None]
        names = [name for part in parts for name in (part if isinstance(part, list) else [None])]
        if not entry or not all(isinstance(name, str) for name in names) or type(entry.get("num", -1)) is not int:
            raise PirError("this is not a list of recompute patterns", Position(path, 1, 1), hint)
        start = len(entry.get("pre_ops", []))
        main = slice(start, start + len(entry["main_ops"]))
        patterns.append(Pattern([str(name).rpartition(".")[2] for name in names], main, entry.get("num", -1)))
    return patterns


def _chains(op: Op, names: Sequence[str]) -> Iterator[list[Op]]:
    if op.definition.short_name != names[0]:
        return
    if len(names) == 1:
        yield [op]
        return
    for user in (user for result in op.results for user in users_of(result)):
        through = user.definition.is_plumbing and user.definition.short_name != names[1]
        for following in [u for result in user.results for u in users_of(result)] if through else [user]:
            yield from ([op, *rest] for rest in _chains(following, names[1:]))


def is_costly(op: Op) -> bool:
    """A product with a weight, fused attention, or the reshard that reduces one's result."""
    if op.definition.is_reshard:
        return is_costly(producer(op.operand_values[0]))

    def is_of_weight(value: SSAValue) -> bool:
        maker = producer(value)
        is_copy = maker.definition.is_reshard or isinstance(maker, CastOp | ReshapeOp | TransposeOp)
        return is_of_weight(maker.operand_values[0]) if is_copy else is_weight(maker)

    return op.definition.is_product and (not isinstance(op, MatmulOp) or any(map(is_of_weight, (op.x, op.y))))


def selectively_kept(segment: Sequence[Op]) -> set[Op]:
    """Fused attention leaves no scores to drop. Beside it, the second product of one input is redone instead."""
    kept = {op for op in segment if is_costly(op)}
    if any(isinstance(op, FlashAttnOp) for op in segment):
        readers: dict[SSAValue, list[Op]] = {}
        for op in (op for op in segment if op in kept and isinstance(op, MatmulOp)):
            readers.setdefault(op.operand_values[0], []).append(op)
        kept -= {op for products in readers.values() for op in products[1::2]}
    return kept


def refine(segment: list[Op], patterns: Sequence[Pattern]) -> list[Op]:
    """Leaves out the main ops of each pattern's first matches."""
    for pattern in patterns:
        matches = [chain for op in segment for chain in _chains(op, pattern.chain)]
        kept = {op for chain in matches[: pattern.limit if pattern.limit >= 0 else None] for op in chain[pattern.main]}
        segment = [op for op in segment if op not in kept]
    return segment
