"""Running passes from Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ..dialects.opdef.emit import Emitter
from ..dialects.opdef.operation import Op
from ..dialects.pir.module import body_ops, main_blocks, set_body, without_dead_ops


def ops(module: ModuleOp) -> list[Op]:
    """The ops of the main program or, once pruned, of every rank's."""
    return [op for block in main_blocks(module) for op in body_ops(block)]


def rewrite(module: ModuleOp, pattern: Callable[[Op, Emitter], SSAValue | Sequence[SSAValue] | None]) -> None:
    """Calls `pattern(op, b)` on each op, for use in a pass. What it returns, unless None, replaces the op's results."""
    for block in main_blocks(module):
        b = Emitter()
        for op in body_ops(block):
            values = pattern(op, b.like(op))
            if values is None:
                b.ops.append(op)
                continue
            for old, new in zip(op.results, values if isinstance(values, Sequence) else [values], strict=True):
                old.replace_all_uses_with(new)
            op.discard()
        set_body(block, without_dead_ops(b.ops))
