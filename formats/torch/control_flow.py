"""`torch.cond` and `torch.while_loop`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from xdsl.ir import Block, Region

from ...core.diagnostics import require
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import set_ops
from ...dialects.opdef.terms import Term
from ...dialects.pir.module import without_dead_ops
from ...dialects.pir.types import type_for

# Converts a graph module's ops on these arguments, and returns its results.
Call = Callable[[Any, Sequence[Any]], list[Term]]


def _region(
    b: Emitter, like: Sequence[Term], fill: Callable[[list[Term]], Sequence[Term]]
) -> tuple[Region, list[Term]]:
    """With an argument for each of `like`. Also what it yields."""
    block, outer, place = Block(arg_types=[type_for(term.spec) for term in like]), b.ops, (b.common, b.location)
    b.ops = []
    try:
        yielded = list(fill([Term(b, argument) for argument in block.args]))
        b.raw("pir.yield", [term.value for term in yielded], [])
        set_ops(block, without_dead_ops(b.ops))
    finally:
        b.ops, (b.common, b.location) = outer, place
    return Region(block), yielded


def _holding(b: Emitter, name: str, operands: Sequence[Term], like: Sequence[Term], *regions: Region) -> list[Term]:
    op = b.raw(name, [term.value for term in operands], [term.spec for term in like])
    for region in regions:
        op.add_region(region)
    return [Term(b, result) for result in op.results]


def cond(b: Emitter, call: Call, holds: Any, yes: Any, no: Any, operands: Sequence[Any]) -> list[Term]:
    require(isinstance(holds, Term), "its condition is no tensor")
    flag = holds.to("bool")
    (first, results), (second, _) = (_region(b, [], lambda _, own=own: call(own, operands)) for own in (yes, no))
    return _holding(b, "pd_op.if", [flag], results, first, second)


def while_loop(b: Emitter, call: Call, test: Any, body: Any, carried: Sequence[Any], more: Sequence[Any]) -> list[Term]:
    require(all(isinstance(term, Term) for term in carried), "it carries what is no real tensor")

    def turn(arguments: list[Term]) -> list[Term]:
        values = call(body, [*arguments, *more])
        return [call(test, [*values, *more])[0], *values]

    first = call(test, [*carried, *more])[0]
    return _holding(b, "pd_op.while", [first, *carried], carried, _region(b, carried, turn)[0])


CONTROL_FLOW: dict[str, Callable[..., list[Term]]] = {"cond": cond, "while_loop": while_loop}
