"""A weight that stages share is declared, and updated, once on each. Placing the program afresh must undo that."""

from __future__ import annotations

from xdsl.ir import Block, SSAValue

from ...analysis.slots import written_values
from ...core.diagnostics import PirError
from ...dialects.opdef.operation import Op, producer, replace_uses
from ...dialects.pir.module import is_variable, name_of, set_body, without_dead_ops
from .normal_form import normalize


def merge_tied_copies(block: Block) -> None:
    """Leaves one declaration of each variable, and one copy's updates."""
    ops = normalize(block)
    copies: dict[str, list[SSAValue]] = {}
    for op in filter(is_variable, ops):
        copies.setdefault(name_of(op), []).append(op.results[0])
    writers: dict[SSAValue, list[Op]] = {}
    for op in ops:
        for value in written_values(op):
            writers.setdefault(value, []).append(op)
    gone: set[Op] = set()
    for name, (first, *others) in copies.items():
        for value in [value for value in (first, *others) if value in writers][1:]:
            early = next((op for op in writers[value] if op.role != "optimize"), None)
            if early is not None:
                raise PirError(
                    f"several stages each overwrite their own '{name}', so they cannot be dealt out afresh", early
                )
            gone.update(writers[value])
        for value in others:
            replace_uses(value, first)
            gone.add(producer(value))
    for op in gone:
        op.discard()
    if gone:
        set_body(
            block,
            without_dead_ops(
                [op for op in ops if op not in gone], lambda op: op.role == "optimize" or op.definition.is_plumbing
            ),
        )
