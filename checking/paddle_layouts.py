"""Paddle's per-rank programs do not say how their tensors are placed. Their source program does."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp

from ..core.diagnostics import PirError, PirWarning
from ..dialects.dist.tensors import Spec
from ..dialects.opdef.operation import Op, spec_of
from ..dialects.pir.module import (
    body_ops,
    dist_attr_of,
    inside,
    layout_of,
    main_blocks,
    name_of,
    programs_of,
    ranks_of,
    startup_of,
)


def _named(ops: list[Op]) -> list[tuple[tuple[bool, str], Op]]:
    return [
        ((bool(op.definition.declares), name_of(op)), op)
        for op in ops
        if op.definition.declares or op.definition.publishes
    ]


def lacks_layouts(lowered: ModuleOp) -> bool:
    ops = (op for program in programs_of(lowered) for _, op in _named(body_ops(inside(program))))
    return len(programs_of(lowered)) > 1 and not any("layout" in op.attributes for op in ops)


def borrow_layouts(placed_source: ModuleOp, lowered: ModuleOp) -> list[PirWarning]:
    """Gives the lowered program's inputs and outputs their layouts. Returns warnings about stale startup types."""
    layouts: dict[tuple[bool, str], list[Spec]] = {}
    for key, op in (entry for block in main_blocks(placed_source) for entry in _named(body_ops(block))):
        annotation = dist_attr_of(op)
        is_needed_as = op.definition.publishes and annotation and annotation.is_complete
        layouts.setdefault(key, []).append(
            layout_of(op).with_dist(annotation.operands[0]) if annotation and is_needed_as else layout_of(op)
        )
    stale: dict[str, Op] = {}
    for program in programs_of(lowered):
        rank, own = ranks_of(program)[0], {}
        for key, op in _named(body_ops(inside(program))):
            fitting = [layout for layout in layouts.get(key, ()) if layout.dist is None or rank in layout.dist.mesh]
            if key not in layouts:
                # Such as a buffer of gradient merge, whose content differs from rank to rank.
                op.set_attr("private", True)
            elif not fitting or fitting[0].local(rank) is not layout_of(op):
                has = fitting[0].local(rank) if fitting else "none of it"
                raise PirError(f"rank {rank} holds '{key[1]}' as {layout_of(op)}, but the source gives it {has}", op)
            elif fitting[0].dist:
                op.set_attr("layout", own.setdefault(key, fitting[0]))
        for (_, name), op in _named(body_ops(startup_of(inside(program)))):
            initial, declared = op.definition.publishes and spec_of(op.operand_values[0]), own.get((True, name))
            if (
                initial
                and initial.dist
                and declared
                and initial.local(initial.dist.mesh.ranks[0]) is not declared.largest_tile
            ):
                stale.setdefault(name, op)
    message = f"startup places {len(stale)} variables otherwise than main does, first '{min(stale, default='')}'"
    return [PirWarning(message, stale[min(stale)], "main's placements are used")] if stale else []
