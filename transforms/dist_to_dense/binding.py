"""Turns a program that several ranks share into one rank's, with concrete rings, peers and offsets."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from ...analysis.execution.communication import events_of, rings_of
from ...analysis.sharding.exchange import transfers_to
from ...core.diagnostics import PirError
from ...dialects import pir
from ...dialects.dist.attributes import Ranks
from ...dialects.dist.mesh import describe_ranks
from ...dialects.dist.tensors import Spec
from ...dialects.dist.tiles import Box, box_shape, relative, resolved, tile
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, replace_uses, set_ops, spec_of, walk
from ...dialects.opdef.values import from_attribute
from ...dialects.pir.module import (
    body_ops,
    clone_op,
    inside,
    is_dense,
    is_variable,
    layout_of,
    name_of,
    nested_blocks,
    programs_of,
    ranks_of,
    set_body,
    startup_of,
)
from .steps import sliced

# Paddle's own groups take the ids below this.
_FIRST_RING = 12


def _assemble(b: Emitter, parts: Sequence[tuple[Box, SSAValue]], dim: int = 0) -> SSAValue:
    """Joins boxes that form a grid."""
    if len(parts) == 1:
        return parts[0][1]
    rows = itertools.groupby(sorted(parts, key=lambda part: part[0]), lambda part: part[0][dim])
    joined = [_assemble(b, list(row), dim + 1) for _, row in rows]
    return joined[0] if len(joined) == 1 else b.concat(joined, dim)


def _refuse_two_layouts(block: Block, rank: int) -> None:
    layouts: dict[str, Spec] = {}
    for op in filter(is_variable, body_ops(block)):
        layout = layout_of(op)
        first = layouts.setdefault(name_of(op), layout)
        if layout.dist and first.dist and tile(first.shape, first.dist, rank) != tile(layout.shape, layout.dist, rank):
            message = f"rank {rank} holds '{name_of(op)}' both as {first} and as {layout}"
            raise PirError(message, op, "Paddle has one variable for a name, so declare it on one mesh")


def _has_ring(op: Op) -> bool:
    """Whether it talks to other ranks, which it still names by mesh axes or by layouts."""
    talks = op.definition.communicates or "ring_id" in op.definition.attrs
    return bool(talks) and ("group" in op.attributes or "src" in op.attributes)


def _rings(op: Op, rank: int) -> list[tuple[int, ...]]:
    if op.definition.communicates:
        return [event.members for event in events_of(op, rank, {})]
    return [op.attr("group").members(rank)]


class Binder:
    """Binds the ranks of one dense module. A ring has the same id on all its members."""

    def __init__(self, module: ModuleOp) -> None:
        if not is_dense(module):
            raise PirError("a single rank's program exists only after lowering", hint="add --dist-to-dense")
        self.programs = {rank: program for program in programs_of(module) for rank in ranks_of(program)}
        self.ids: dict[tuple[int, ...], int] = {}
        seen: set[object] = set()
        for program in programs_of(module):
            ops = [*body_ops(startup_of(inside(program))), *body_ops(inside(program))]
            for op in filter(_has_ring, walk(ops)):
                key = (program, op.attr("group"), op.attr("src"), op.attr("dst"))
                if key not in seen:
                    seen.add(key)
                    for members in (members for rank in ranks_of(program) for members in _rings(op, rank)):
                        self.ids.setdefault(members, _FIRST_RING + len(self.ids))

    def bind(self, rank: int) -> Op:
        if rank not in self.programs:
            hint = f"the program has ranks {describe_ranks(sorted(self.programs))}"
            raise PirError(f"rank {rank} is outside every mesh", next(iter(self.programs.values())), hint)
        program = clone_op(self.programs[rank], {})
        rings = dict(rings_of(program))
        _refuse_two_layouts(inside(program), rank)
        for block in filter(None, (startup_of(inside(program)), inside(program))):
            for own in (*nested_blocks(body_ops(block)), block):
                self._bind_block(own, rank, rings)
        program.set_attr("ranks", Ranks([rank]))
        program.set_attr("rings", [(ring_id, *members) for ring_id, members in sorted(rings.items())])
        return program

    def _bind_block(self, block: Block, rank: int, rings: dict[int, tuple[int, ...]]) -> None:
        b = Emitter()
        for op in body_ops(block):
            for name, attribute in op.attributes.items():
                value = from_attribute(attribute)
                if (concrete := resolved(value, rank)) is not value and concrete != value:
                    op.set_attr(name, concrete)
            if isinstance(op, pir.ExchangeOp):
                self._expand(b.like(op), op, rank, rings)
                continue
            if _has_ring(op):
                (members,) = _rings(op, rank)
                rings[self.ids[members]] = members
                op.set_attr("ring_id", self.ids[members])
                op.set_attr("peer", {"send": 1, "recv": 0}.get(op.definition.communicates or ""))
                for name in ("group", "src", "dst"):
                    op.set_attr(name, None)
            b.ops.append(op)
        set_body(block, b.ops)

    def _expand(self, b: Emitter, op: Op, rank: int, rings: dict[int, tuple[int, ...]]) -> None:
        src, dst, x = op.attr("src"), op.attr("dst"), op.operand_values[0]

        def own(box: Box) -> SSAValue:
            starts = [start for start, _ in relative(box, tile(src.shape, src.dist, rank))]
            return sliced(b, x, starts, box_shape(box))

        parts: list[tuple[Box, SSAValue]] = []
        for event in events_of(op, rank, {}):
            assert event.box is not None
            rings[self.ids[event.members]] = event.members
            attrs = {"ring_id": self.ids[event.members], "cause": op.attr("cause")}
            if event.kind == "send":
                b.send_v2(own(event.box), peer=1, **attrs)
            else:
                parts.append((event.box, b.recv_v2(peer=0, results=[event.spec], **attrs)))
        spec = spec_of(op.results[0])
        if spec is not None:
            parts += [(t.box, own(t.box)) for t in transfers_to(src, dst, rank) if t.sender == rank]
            result = _assemble(b, parts) if parts else b.constant(0, spec.dtype, spec.shape)
            replace_uses(op.results[0], b.assign(x) if result is x else result)
        op.discard()


def keep_rank(module: ModuleOp, rank: int) -> None:
    """Leaves only one rank's program. A dense one also gets its concrete rings and offsets."""
    programs = programs_of(module)
    if programs and not is_dense(module):
        program = next((program for program in programs if rank in ranks_of(program)), None)
        if program is None:
            raise PirError(f"rank {rank} is outside every mesh", programs[0])
        program.set_attr("ranks", Ranks([rank]))
    else:
        program = Binder(module).bind(rank)
    set_ops(module.body.block, [program])
