"""Traces a collective of a dense program back to the annotations that led to it."""

from __future__ import annotations

from collections import deque

from ...core.diagnostics import position_of
from ...dialects.dist.placement import REPLICATE, describe
from ...dialects.opdef.operation import Op, producer, users_of
from ...dialects.pir.module import name_of

_MOST_VISITS = 400
_MOST_ORIGINS = 3
# Padding, transposes and reshapes may stand between a collective and the op that needs it.
_MOST_HOPS = 6


def axes_of(op: Op) -> tuple[str, ...]:
    """The mesh axes along which a communication op moves data. There are none between meshes, or on a concrete ring."""
    group, src, dst = op.attr("group"), op.attr("src"), op.attr("dst")
    if group is not None:
        return tuple(group.mesh.names[axis] for axis in group.axes)
    if src is None or src.placed.mesh is not dst.placed.mesh:
        return ()
    return tuple(
        name for name, a, b in zip(src.dist.mesh.names, src.dist.placements, dst.dist.placements) if a is not b
    )


def _needing_op(op: Op) -> Op | None:
    cause = op.attr("cause", "")
    for _ in range(_MOST_HOPS):
        users = [user for result in op.results for user in users_of(result)]
        found = next((user for user in users if f"{user.name} needs" in cause), None)
        if found is not None or not users:
            return found
        op = users[0]
    return None


def origins_of(op: Op) -> list[str]:
    """The nearest inputs and weights that are split along the op's axes, or placed at all if it has none."""
    axes, needing = axes_of(op), _needing_op(op)
    pending = deque([op, *filter(None, [needing])])
    seen, found = set(pending), []
    while pending and len(seen) < _MOST_VISITS and len(found) < _MOST_ORIGINS:
        current = pending.popleft()
        layout = current.attr("layout") if current.definition.declares else None
        if layout is not None and layout.dist is not None:
            placed = zip(layout.dist.mesh.names, layout.dist.placements)
            if not axes or any(name in axes and placement is not REPLICATE for name, placement in placed):
                at = position_of(current)
                found.append(
                    f"'{name_of(current)}' is {describe(layout.dist.placements)}" + (f" at {at}" if at else "")
                )
        # What came before an all-reduce or all-gather on the same axes has been settled by it.
        is_settled = (
            current is not op
            and current.definition.communicates in ("all_reduce", "all_gather")
            and axes_of(current) == axes
        )
        for maker in () if is_settled else map(producer, current.operand_values):
            if maker is not None and maker not in seen:
                seen.add(maker)
                pending.append(maker)
    return found
