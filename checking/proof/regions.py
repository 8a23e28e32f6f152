"""What the proof knows of the source's `if` and `while`.

A lowered one states the layouts of its results. The proof takes those for an invariant: it shows that each value
which enters or is yielded has its layout, and may then assume it of the arguments and the results.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from xdsl.ir import Block, SSAValue

from ...analysis.execution.storage import Buffer, Storage
from ...core.diagnostics import PirError
from ...dialects.dist.tensors import Spec
from ...dialects.opdef.operation import Op, ops_of
from ...dialects.pir.module import bodies_of, inputs_of
from .relations import SourceTensor


@dataclass(eq=False)
class Region:
    """An outer tensor that a body overwrites counts as one more value that enters, is given, is yielded and leaves."""

    op: Op
    read: Sequence[SourceTensor]
    specs: Sequence[Spec]
    entering: Sequence[SourceTensor] = ()
    given: Sequence[SourceTensor] = ()
    yielded: list[Sequence[SourceTensor]] = field(default_factory=list)
    leaving: Sequence[SourceTensor] = ()


def body_and_yield(block: Block) -> tuple[list[Op], Sequence[SSAValue]]:
    ops = ops_of(block)
    return (ops[:-1], ops[-1].operand_values) if ops and ops[-1].definition.is_terminator else (ops, ())


def overwritten_by(op: Op, storage: Storage) -> list[Buffer]:
    outer = set(storage.flat(inputs_of(op)))
    return [buffer for buffer in dict.fromkeys(storage.written_by(op)) if buffer in outer]


def counterpart(op: Op, layouts: Sequence[Spec], read: Collection[SourceTensor], regions: Sequence[Region]) -> Region:
    """A wrong choice can only make the proof fail."""
    form = op.name, len(bodies_of(op)), [layout.shape for layout in layouts]
    alike = [r for r in regions if (r.op.name, len(r.yielded), [spec.shape for spec in r.specs]) == form]
    if not alike:
        raise PirError(f"the source has no such {op.name}", op)
    return max(alike, key=lambda region: sum(symbol in read for symbol in region.read))
