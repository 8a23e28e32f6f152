"""Cuts ops out of a program. What the rest has read of them becomes an input, and what nothing reads an output."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from ...dialects.dist.tensors import Kind
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, is_list, kind_of, ops_of, producer, replace_uses, set_ops, users_of, walk
from ...dialects.pir.module import (
    body_ops,
    clone_module,
    has_effect,
    main_blocks,
    name_of,
    programs_of,
    set_body,
    without_dead_ops,
)


def _is_step(op: Op) -> bool:
    """The other ops stay for as long as a step needs them."""
    definition = op.definition
    if definition.declares or definition.publishes or definition.is_plumbing:
        return False
    return bool(op.operand_values) or has_effect(op)


def _steps(module: ModuleOp) -> list[Op]:
    return [op for block in main_blocks(module) for op in body_ops(block) if _is_step(op)]


def count_of_steps(module: ModuleOp) -> int:
    return len(_steps(module))


def without_headers(module: ModuleOp) -> ModuleOp:
    """With no startup program and no schedule."""
    copy = clone_module(module)
    for block in main_blocks(copy):
        set_ops(block, body_ops(block))
    return copy


def _without_unused(block: Block) -> None:
    ops = without_dead_ops(body_ops(block), lambda op: not _is_step(op))
    set_body(block, [op for op in ops if not op.definition.declares or op.results[0].first_use])


def _is_read(value: SSAValue) -> bool:
    return any(not user.definition.unpacks or any(map(_is_read, user.results)) for user in users_of(value))


class _Cut:
    def __init__(self, block: Block) -> None:
        self.block = block
        self.b = Emitter()
        self.taken = {name_of(op) for op in walk(ops_of(block)) if op.definition.declares or op.definition.publishes}
        self.numbers = itertools.count()

    def _name(self, stem: str) -> str:
        return next(name for number in self.numbers if (name := f"{stem}{number}") not in self.taken)

    def _input(self, kind: Kind) -> SSAValue:
        if kind is None:
            return self.b.raw("pir.null", [], [None]).results[0]
        if isinstance(kind, tuple):
            return self.b.combine(list(map(self._input, kind)))
        return self.b.raw("pd_op.data", [], [kind], {"name": self._name("x")}).results[0]

    def _publish(self, op: Op) -> None:
        """One result keeps the op alive."""
        value = next((result for result in op.results if kind_of(result)), None)
        if value is None or has_effect(op) or any(map(_is_read, op.results)):
            return
        if is_list(value):
            value = self.b.raw("pir.split", [value], kind_of(value)).results[0]  # pyright: ignore[reportArgumentType]
        self.b.raw("pir.shadow_output", [value], [], {"output_name": self._name("y")})

    def remove(self, removed: Collection[Op]) -> None:
        ops = body_ops(self.block)
        gone = {op for op in ops if op in removed}
        for op in ops:
            if (op.definition.publishes or op.definition.unpacks) and producer(op.operand_values[0]) in gone:
                gone.add(op)
        for op in gone:
            op.discard()
        set_body(self.block, [op for op in ops if op not in gone])
        _without_unused(self.block)
        for op in ops:
            for result in op.results if op in gone else ():
                if result.first_use:
                    replace_uses(result, self._input(kind_of(result)))
        self.b.ops += body_ops(self.block)
        for op in list(filter(_is_step, self.b.ops)):
            self.b.like(op)
            self._publish(op)
        set_body(self.block, self.b.ops)


def with_steps(module: ModuleOp, kept: Collection[int]) -> ModuleOp:
    """A copy with only the steps at those positions."""
    copy = clone_module(module)
    removed = {op for index, op in enumerate(_steps(copy)) if index not in kept}
    for block in main_blocks(copy):
        _Cut(block).remove(removed)
    return copy


def _outputs(module: ModuleOp) -> list[Op]:
    return [op for block in main_blocks(module) for op in body_ops(block) if op.definition.publishes]


def smaller_edges(module: ModuleOp) -> Iterator[ModuleOp]:
    """Copies without a header, without one rank's program, without what is unused, or without one output."""
    yield without_headers(module)
    for index in range(len(programs_of(module))) if len(programs_of(module)) > 1 else ():
        copy = clone_module(module)
        programs_of(copy)[index].remove()
        yield copy
    for index in [None, *range(len(_outputs(module)))]:
        copy = clone_module(module)
        if index is not None:
            _outputs(copy)[index].remove()
        for block in main_blocks(copy):
            _without_unused(block)
        yield copy
