"""Plays a dense program's step through time. A collective runs beside the computing from its start to its wait."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ...dialects.dist.mesh import Group
from ...dialects.dist.tensors import Spec
from ...dialects.opdef.operation import Op, producer, spec_of
from ...dialects.pir import WaitOp
from ...dialects.pir.module import inside, ranks_of
from ..execution.communication import Event, events_of, received_bytes, rings_of
from ..execution.matching import Meetings
from ..execution.order import Execution
from ..execution.rendezvous import Process, run_together
from ..execution.timeline import Job, Span
from ..sharding.reshard_plan import reshard_bytes
from .cluster import Cluster
from .computing import Computing
from .peer_memory import added_seconds, has_peer_memory

_NOTHING = Spec((), "bool")
_FEW_RANKS = 64


class Action(NamedTuple):
    """Seconds of computing, and then a blocking `call`, a `start`, a `wait`, a `send`, a started `recv` or nothing.

    A transfer starts with `to host` or `to device`.
    """

    computing: float
    kind: str = ""
    # For a wait, the op that it waits for.
    op: Any = None
    seconds: float = 0.0
    # Collectives queue for the links inside a node, or for the network.
    leaves_node: bool = False
    # The programs that take part.
    members: tuple[int, ...] = ()
    # The one micro-batch that does it, or None if all do.
    only_in: int | None = None


class TimedTrace(NamedTuple):
    jobs: Sequence[Job]
    parts: Mapping[str, Sequence[Action]]
    # The share of its computing in which the device only waits for the host.
    starved: float = 0.0


class Timing(NamedTuple):
    spans: list[Span]
    compute: float
    # What computing does not hide.
    communication: float
    # Both together for each job's name, over all its runs, without what it waits for from other stages.
    busy: defaultdict[str, float]
    # For each job's name, the part of its communication in which it waits for the link to the host.
    offloading: defaultdict[str, float]

    @property
    def end(self) -> float:
        return self.spans[-1].end if self.spans else 0.0


def _exchanging_group(op: Op) -> Group | None:
    """On a large mesh, an exchange counts as an all-to-all, since its messages grow with the square of the ranks."""
    src, dst = op.attr("src"), op.attr("dst")
    if src is None or src.placed.mesh is not dst.placed.mesh or len(src.placed.mesh.ranks) <= _FEW_RANKS:
        return None
    pairs = enumerate(zip(src.placed.placements, dst.placed.placements))
    return Group(src.placed.mesh, tuple(axis for axis, (old, new) in pairs if old is not new))


def communication_seconds(op: Op, program: Op, cluster: Cluster) -> float:
    kind, rank, rings = op.definition.communicates or "", ranks_of(program)[0], rings_of(program)
    if op.attr("group") is not None:
        return cluster.seconds(kind, received_bytes(op, rank, rings), op.attr("group"))
    if group := _exchanging_group(op):
        return cluster.seconds(
            kind, reshard_bytes(op.attr("src").plain, op.attr("src").placed, op.attr("dst").placed), group
        )
    events = events_of(op, rank, rings)
    if kind not in ("send", "recv", "exchange"):
        return cluster.seconds(kind, received_bytes(op, rank, rings), events[0].members)
    directions = ([e for e in events if e.kind == direction] for direction in ("send", "recv"))
    return max(sum(cluster.seconds(kind, e.spec.nbytes, e.members) for e in one_way) for one_way in directions)


def _communication(op: Op, program: Op, cluster: Cluster, meetings: Meetings) -> Action:
    kind = op.definition.communicates
    if kind != "send":
        kind = "call" if not op.flag("async_op") else "recv" if kind == "recv" else "start"
    rank, rings = ranks_of(program)[0], rings_of(program)
    ranks = (
        op.attr("group")
        or _exchanging_group(op)
        or sorted({member for event in events_of(op, rank, rings) for member in event.members})
    )
    members = tuple(index for index in meetings.among(op, program) if index >= 0)
    return Action(0.0, kind, op, communication_seconds(op, program, cluster), cluster.nodes_of(ranks) > 1, members)


def computing_of(program: Op) -> Computing:
    return Computing(Execution(inside(program)), program.flag("compiled"))


def _cut(execution: Execution, segments: Mapping[Op, str]) -> dict[str, dict[str, list[Op]]]:
    """Each segment is priced by itself. So nothing runs early, and what is done once for an update counts with that."""
    pieces: dict[str, dict[str, list[Op]]] = {}
    for job, ops in execution.parts.items():
        runs = itertools.groupby((op for op in ops if op not in execution.per_update), segments.__getitem__)
        pieces[job] = {f"{job}/{name}": list(run) for name, run in runs}
    if once := [op for ops in execution.parts.values() for op in ops if op in execution.per_update]:
        update = execution.jobs[-1].name
        pieces[update].setdefault(f"{update}/update", []).extend(once)
    return pieces


def trace_of(
    program: Op, computing: Computing, cluster: Cluster, meetings: Meetings, segments: Mapping[Op, str] | None = None
) -> TimedTrace:
    """For whichever of the program's first and last rank computes more. `segments` cuts jobs into `job/segment`."""
    ends = dict.fromkeys((ranks_of(program)[0], ranks_of(program)[-1]))
    seconds = max((computing.seconds(cluster, rank) for rank in ends), key=lambda found: sum(found.values()))
    parts, on_device = dict[str, list[Action]](), sum(seconds.values())
    seconds = computing.with_host(seconds, cluster)
    execution = computing.execution
    pieces = {job: {job: ops} for job, ops in execution.last_parts.items()}
    only_in = dict.fromkeys(execution.per_update, 0) | dict.fromkeys(execution.early, execution.micro_batches - 1)
    if segments:
        pieces = _cut(execution, segments)
        only_in = {}

    def communication(op: Op) -> Action:
        action = _communication(op, program, cluster, meetings)
        fused = computing.fused.get(op)
        if fused and has_peer_memory(fused, cluster):
            return action._replace(seconds=added_seconds(fused, cluster))
        return action

    def actions(ops: Iterable[Op]) -> Iterator[Action]:
        pending = 0.0
        for op in ops:
            pending += seconds.get(op, 0.0)
            # The head's gather starts amid the layers, but a segment that stands for many must not pay for it.
            if segments and op.flag("starts_with_next"):
                continue
            if segments and isinstance(op, WaitOp) and producer(op.x).flag("starts_with_next"):
                yield communication(producer(op.x))._replace(computing=pending, kind="call")
            elif op.definition.communicates:
                yield communication(op)._replace(computing=pending)
            elif op.definition.moves_to:
                size = spec_of(op.operand_values[0]).nbytes
                yield Action(pending, f"to {op.definition.moves_to}", op, size / cluster.host.bandwidth)
            elif isinstance(op, WaitOp):
                yield Action(pending, "wait", producer(op.operand_values[0]))
            else:
                continue
            pending = 0.0
        yield Action(pending)

    for name, ops in (pair for own in pieces.values() for pair in own.items()):
        runs = itertools.groupby(ops, only_in.get)
        parts[name] = [action._replace(only_in=micro_batch) for micro_batch, run in runs for action in actions(run)]
    return TimedTrace(
        [Job(name, job.micro_batch) for job in execution.jobs for name in pieces[job.name]],
        parts,
        1 - on_device / (sum(seconds.values()) or 1),
    )


def _play(trace: TimedTrace, contention: float) -> Process:
    clock = compute = communication = 0.0
    spans, busy, free = list[Span](), defaultdict[str, float](float), [0.0, 0.0]
    # When what is under way will be done, and when a peer sends what a receive is open for.
    ends, sent = dict[object, float](), dict[object, float]()
    # When each direction of the link to the host is free, and when each transfer is done.
    link = {"to host": 0.0, "to device": 0.0}
    transfers: dict[object, float] = {}
    offloading = defaultdict[str, float](float)
    for job in trace.jobs:
        start, before = None, compute + communication
        for computing, kind, op, seconds, leaves_node, members, only_in in trace.parts[job.name]:
            if only_in not in (None, job.micro_batch):
                continue
            start = clock if start is None and computing else start
            clock, compute = clock + computing, compute + computing
            if kind == "send":
                # It returns at once, unless the peer has yet to take the tensor before.
                clock = max(clock, ends.get(members, 0.0))
            met = clock
            if len(members) > 1:
                met, seconds = yield Event(op, "all_reduce", members, _NOTHING), (clock, seconds)
            if kind == "send":
                ends[members] = met + seconds
            elif kind == "recv":
                ends[op, job.micro_batch], sent[op, job.micro_batch] = met + seconds, met
            elif kind == "start":
                ends[op] = free[leaves_node] = max(met, free[leaves_node]) + seconds
                clock, communication = clock + contention * seconds, communication + contention * seconds
            elif kind in link:
                transfers[op] = link[kind] = max(clock, link[kind]) + seconds
            elif kind == "wait" and op in transfers:
                exposed = max(transfers.pop(op) - clock, 0.0)
                clock += exposed
                communication += exposed
                offloading[job.name] += exposed
            elif kind == "wait":
                is_receive = (op, job.micro_batch) in sent
                # Until the peer sends, the rank is idle.
                clock = max(clock, sent.pop((op, job.micro_batch), 0.0))
                exposed = max(ends.pop((op, job.micro_batch) if is_receive else op, 0.0) - clock, 0.0)
                clock, communication = clock + exposed, communication + exposed
                before += exposed * is_receive
            elif kind == "call":
                start, clock = met if start is None else start, max(met, free[leaves_node]) + seconds
                communication += clock - met
        spans.append(Span(job, clock if start is None else start, clock))
        busy[job.name] += compute + communication - before
    return Timing(spans, compute, communication, busy, offloading)


def play_traces(traces: Sequence[TimedTrace], cluster: Cluster) -> list[Timing]:
    def meet(_: Event, data: Sequence[tuple[float, float]]) -> list[tuple[float, ...]]:
        return [tuple(map(max, zip(*data)))] * len(data)

    timings = run_together({index: _play(trace, cluster.rates.contention) for index, trace in enumerate(traces)}, meet)
    return [timings[index] for index in range(len(traces))]


def time_step(programs: Sequence[Op], cluster: Cluster, computings: Sequence[Computing] = ()) -> list[Timing]:
    """Each class of ranks is played as one, so the cost does not grow with the ranks."""
    meetings, pairs = Meetings(programs), zip(programs, computings or map(computing_of, programs))
    return play_traces([trace_of(*pair, cluster, meetings) for pair in pairs], cluster)
