"""Runs ranks against each other, with collectives and sends that block as they do under NCCL."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

from ...core.diagnostics import PirError, position_of
from ...dialects.dist.mesh import name_ranks
from .communication import Event

# A rank yields each call that it blocks in, with its data, and is sent back the outcome.
Process = Generator[tuple[Event, Any], Any, Any]
Completion = Callable[[Event, Sequence[Any]], Sequence[Any]]
_MOST_LINES = 12


def _at(event: Event) -> str:
    position = position_of(event.op)
    return f"{event.op.name}, a {event.describe()}" + (f" ({position})" if position else "")


def _signature(event: Event) -> tuple[Any, ...]:
    if event.kind in ("send", "recv"):
        return (event.spec,)
    order = None if event.kind in ("all_reduce", "broadcast") else event.members
    return event.kind, event.spec, event.reduction, event.root, order


def _deadlock(waiting: Mapping[int, tuple[Event, Any]], finished: set[int]) -> PirError:
    lines: list[str] = []
    for rank, (event, _) in sorted(waiting.items())[:_MOST_LINES]:
        absent = [m for m in event.members if m not in waiting or waiting[m][0].channel != event.channel] or [rank]
        gone = all(member in finished for member in absent)
        whom = f"{name_ranks(absent)}, finished already" if gone else name_ranks(absent)
        lines.append(f"\n  rank {rank} waits at {_at(event)}, for {whom}")
    more = f"\n  and {len(waiting) - _MOST_LINES} more ranks" if len(waiting) > _MOST_LINES else ""
    first = waiting[min(waiting)][0].op
    return PirError(f"deadlock:{''.join(lines)}{more}", first, "all members must issue a group's calls in one order")


def run_together(processes: Mapping[int, Process], complete: Completion | None = None) -> dict[int, Any]:
    """Returns what each process returns. `complete` maps the members' data to their outcomes."""
    ready: deque[tuple[int, Any]] = deque((rank, None) for rank in processes)
    waiting: dict[int, tuple[Event, Any]] = {}
    arrived: dict[Any, int] = {}
    results: dict[int, Any] = {}
    while ready:
        rank, outcome = ready.popleft()
        try:
            event, _ = waiting[rank] = processes[rank].send(outcome)
        except StopIteration as stop:
            results[rank] = stop.value
            continue
        absent = next((member for member in event.members if member not in processes), None)
        if absent is not None:
            raise PirError(f"rank {rank} needs rank {absent}, which has no program", event.op, "lower all ranks")
        channel = event.channel
        arrived[channel] = arrived.get(channel, 0) + 1
        if arrived[channel] == len(event.members):
            del arrived[channel]
            calls = [waiting.pop(member) for member in event.members]
            for member, (other, _) in zip(event.members, calls):
                if _signature(other) != _signature(event):
                    message = f"ranks disagree:\n  rank {rank} is at {_at(event)}\n  rank {member} is at {_at(other)}"
                    raise PirError(message, event.op, "kinds, shapes, dtypes and reduce types must match")
            outcomes = complete(event, [data for _, data in calls]) if complete else [None] * len(calls)
            ready.extend(zip(event.members, outcomes))
    if waiting:
        raise _deadlock(waiting, set(results))
    return results
