"""Pairs each recomputed op with the forward op whose result it must repeat, bit for bit."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from ..dialects.opdef.calls import call_of
from ..dialects.opdef.operation import Op, kind_of, plain_of
from ..dialects.opdef.values import value_key
from ..dialects.pir.module import has_effect
from .slots import operand_slots, result_slots


def originals_of(ops: Sequence[Op]) -> dict[Op, Op]:
    """For each clone, and each forward op that has one, the first forward op that computes the same.

    It compares what the ops compute, so it also works for Paddle's clones. The program must be in normal form.
    """
    if not any("bwd_recompute_id" in op.attributes for op in ops):
        return {}
    # Equal values get the first of them. A reshard changes no element.
    first_values: dict[SSAValue, SSAValue] = {}
    groups: dict[tuple[object, ...], list[Op]] = {}
    for op in ops:
        definition = op.definition
        if definition.is_reshard:
            first_values[op.results[0]] = first_values.get(op.operand_values[0], op.operand_values[0])
        elif (op.role == "forward" or "bwd_recompute_id" in op.attributes) and not definition.is_plumbing:
            operands = [kind_of(value) and first_values.get(value, value) for value in operand_slots(op)]
            identity = op if definition.declares or has_effect(op) else op.attr("rng_id")
            settings = value_key(tuple(call_of(op).arguments[name] for name in definition.attrs))
            group = groups.setdefault((definition, identity, settings, *operands, *map(plain_of, op.results)), [])
            group.append(op)
            first_values.update(zip(result_slots(op), result_slots(group[0])))
    cloned = (group for group in groups.values() if "bwd_recompute_id" in group[-1].attributes)
    return {op: group[0] for group in cloned if group[0].operand_values for op in group}
