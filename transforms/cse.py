from bisect import bisect_left
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block
from xdsl.traits import Pure

from ..analysis.execution.storage import Accesses
from ..dialects.opdef.operation import Op, is_list, kind_of, replace_uses, users_of
from ..dialects.opdef.traits import is_awaited
from ..dialects.opdef.values import from_attribute, value_key
from ..dialects.pir import CombineOp
from ..dialects.pir.module import body_ops, main_blocks, set_body, without_dead_ops
from .framework.base import Pass

# They tell people where an op comes from, and change nothing.
_REMARKS = ("struct_name", "cause")


def _may_merge(op: Op, accesses: Accesses) -> bool:
    if op.regions or op.definition.is_plumbing or op.definition.views or op.flag("anchored") or is_awaited(op):
        return False
    is_pure = op.has_trait(Pure) or op.definition.is_reshard
    return is_pure and accesses.writes.keys().isdisjoint(accesses.flat(op.results))


def _signature(op: Op, position: int, accesses: Accesses) -> tuple[object, ...]:
    """Ops with one signature compute the same: each operand counts with the writes that it has had so far."""
    operands = [
        m
        for value in op.operand_values
        for m in (value.owner.operands if isinstance(value.owner, CombineOp) else [value])
    ]
    versions = [bisect_left(accesses.writes.get(buffer, ()), position) for buffer in accesses.flat(operands)]
    attributes = {
        (name, value_key(from_attribute(value)))
        for name, value in (op.properties | op.attributes).items()
        if name not in _REMARKS
    }
    present = tuple(value if kind_of(value) else None for value in operands)
    return (
        type(op),
        present,
        tuple(versions),
        tuple(map(kind_of, (*op.operand_values, *op.results))),
        frozenset(attributes),
    )


def _is_published(op: Op) -> bool:
    return any(user.definition.publishes for result in op.results for user in users_of(result))


def merge_equal_ops(block: Block) -> None:
    ops = body_ops(block)
    accesses, seen, kept = Accesses(ops), dict[tuple[object, ...], Op](), list[Op]()
    for position, op in enumerate(ops):
        first = seen.setdefault(_signature(op, position, accesses), op) if _may_merge(op, accesses) else op
        # Paddle gives a value one name.
        if first is op or (_is_published(first) and _is_published(op)) or any(map(is_list, op.results)):
            kept.append(op)
            continue
        for old, new in zip(op.results, first.results):
            replace_uses(old, new)
        op.discard()
    set_body(block, without_dead_ops(kept, lambda op: op.definition.is_plumbing))


@dataclass(frozen=True)
class CSE(Pass):
    """Computes equal ops of the main program once.

    Two ops differ if an in-place write to an operand lies between them, if a result is overwritten, if they are
    random or communicate, or if their roles, jobs or meshes differ. So what `--recompute` has cloned stays.
    """

    name = "cse"
    accepts_pruned = True

    def run(self, module: ModuleOp) -> None:
        for block in main_blocks(module):
            merge_equal_ops(block)
