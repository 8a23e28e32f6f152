"""What can be told about a lowered program from its shapes alone, so at any size."""

from __future__ import annotations

from collections.abc import Iterator

from xdsl.dialects.builtin import ModuleOp

from ..core.diagnostics import PirError
from ..dialects.dist.mesh import describe_ranks
from ..dialects.opdef.calls import call_of
from ..dialects.opdef.operation import Op, producer
from ..dialects.pir.module import (
    body_ops,
    is_variable,
    is_weight,
    main_blocks,
    name_of,
    random_ids,
    ranks_of,
    startup_of,
    startup_setters,
)


def unset_variables(source: ModuleOp, lowered: ModuleOp) -> Iterator[PirError]:
    """A rank may rely on the user only for what the source program does."""
    blocks = main_blocks(source)
    declared = {name_of(op): op for block in blocks for op in body_ops(block) if op.definition.declares}
    set_by_source = {name for block in blocks for name in startup_setters(block)}
    has_startup = any(startup_of(block) is not None for block in blocks)
    set_somewhere = {name for block in main_blocks(lowered) for name in startup_setters(block)}
    # Without the source's startup, the lowered one shows which kinds of variable it is meant to set.
    kinds = {is_weight(op) for name, op in declared.items() if name in set_somewhere and not has_startup}
    for block in main_blocks(lowered):
        holder, is_set = block.parent_op(), startup_setters(block)
        who = f"rank {describe_ranks(ranks_of(holder))}" if isinstance(holder, Op) else "the program"
        for op in body_ops(block):
            if not op.definition.declares or (is_variable(op) and name_of(op) in is_set):
                continue
            name = name_of(op)
            if name not in declared or is_variable(op) != is_variable(declared[name]):
                yield PirError(f"{who} reads '{name}', which neither its startup nor the source's inputs give", op)
            elif is_variable(op) and (is_weight(declared[name]) in kinds or (name in set_by_source and set_somewhere)):
                yield PirError(f"{who} reads '{name}', which its startup does not set", op, "keep its initialiser")


def _randomness(op: Op, ids: dict[Op, int]) -> object:
    """What decides an op's random numbers."""
    call = call_of(op)
    seed = op.operand("seed_tensor") if "seed_tensor" in op.definition.operand_index else None
    if seed is not None:
        return ids.get(producer(seed), seed)
    is_fixed = call.arguments.get("fix_seed", bool(call.arguments.get("seed")))
    return ("fixed", call.seed) if is_fixed else ids[op]


def _outlives_original(clone: Op) -> bool:
    """Its seed is still made in forward, but the original's result turned out to be unused."""
    seed = clone.operand("seed_tensor") if "seed_tensor" in clone.definition.operand_index else None
    return seed is not None and producer(seed).role == "forward" and seed.has_one_use()


def unshared_randomness(module: ModuleOp) -> Iterator[PirError]:
    """A random op that recompute has cloned must draw what its original drew."""
    ids = random_ids(module)
    for block in main_blocks(module):
        ops = [op for op in body_ops(block) if op in ids]
        originals = {(op.name, _randomness(op, ids)) for op in ops if "bwd_recompute_id" not in op.attributes}
        for op in ops:
            if (
                "bwd_recompute_id" in op.attributes
                and (op.name, _randomness(op, ids)) not in originals
                and not _outlives_original(op)
            ):
                message = f"{op.name} is cloned for recompute but does not share its original's randomness"
                yield PirError(
                    f"{message}, so the gradient is wrong", op, "feed both from one pd_op.seed, as --recompute does"
                )
                return
