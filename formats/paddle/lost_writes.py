"""Finds the writes that a layer makes when it runs, but that Paddle's trace of it lacks."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue, Use

from ...core.diagnostics import PirError, warn
from ...dialects.opdef.buffers import share_buffer
from ...dialects.opdef.operation import Op, producer, written_operands
from ...dialects.pir.module import is_variable

NOT_IN_PLACE = re.compile(r"is the same as (\w+)\(\) and does not perform inplace")
# Views when the layer runs, and copies in its trace.
_VIEWS = {"slice", "strided_slice", "transpose", "diagonal", "reshape", "squeeze", "unsqueeze", "flatten"}


def refuse_pure_statements(ops: Sequence[Op], caught: Sequence[warnings.WarningMessage]) -> None:
    """Paddle traces `x.add_(y)` as `x.add(y)`, so the statement is lost unless its result is used."""
    messages = {str(warning.message): warning for warning in caught}
    made_pure = {found[1] for message in messages if (found := NOT_IN_PLACE.search(message))}
    for op in ops:
        name = op.definition.short_name
        if name in made_pure and not any(result.first_use for result in op.results):
            hint = f"write x = x.{name}(...)"
            raise PirError(f"Paddle traces {name}_() without its write, and nothing uses the result", op, hint)
    for warning in messages.values():
        warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)


def _reads_values(use: Use) -> bool:
    user = use.operation
    ports = user.definition.operands[use.index :] if isinstance(user, Op) else ()
    # `numel` is only decomposed, so it has no signature to say so.
    return not (ports and ports[0].shape_only) and user.name != "pd_op.numel"


def check_written_views(ops: Sequence[Op]) -> None:
    """In `x[0][1] = y`, the trace writes to a copy of `x[0]`."""
    place: dict[Operation, int] = {op: index for index, op in enumerate(ops)}
    bases: dict[SSAValue, SSAValue] = {}
    aliases: dict[SSAValue, list[SSAValue]] = {}

    def is_read_after(value: SSAValue, write: Op) -> bool:
        users = (use.operation for use in value.uses if _reads_values(use))
        return is_variable(producer(value)) or any(place.get(user, len(ops)) > place[write] for user in users)

    for op in ops:
        for target in (op.operand_values[index] for index in written_operands(op)):
            base = bases.get(target, target)
            stale = [x for x in (base, *aliases.get(base, ())) if not share_buffer(x, target) and is_read_after(x, op)]
            if any(share_buffer(x, base) for x in stale):
                message = "Paddle traces this write to a view as one to a copy, but the whole tensor is read later"
                raise PirError(message, op, "index the whole tensor at once, as in x[i, j] = y")
            if stale:
                warn("a view that was taken before this write keeps its old values, unlike in dynamic mode", op)
        definition = op.definition
        for result, operand in ({0: 0} if definition.short_name in _VIEWS else definition.aliased_operands).items():
            source = op.operand_values[operand]
            bases[op.results[result]] = bases.get(source, source)
            aliases.setdefault(bases[op.results[result]], []).append(op.results[result])
