"""What a communication op asks of one rank, and how many bytes it brings."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from ...core.diagnostics import PirError, require
from ...dialects import pir
from ...dialects.dist.mesh import describe_ranks
from ...dialects.dist.tensors import Spec
from ...dialects.dist.tiles import Box, box_shape
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.operation import Op, spec_of
from ..sharding.exchange import are_disjoint, counterpart, messages, received_elements

Rings = Mapping[int, tuple[int, ...]]


class Event(NamedTuple):
    """One blocking call. For a send or receive, `members` is the sender and then the receiver."""

    op: Op
    kind: str
    members: tuple[int, ...]
    spec: Spec
    reduction: str | None = None
    root: int | None = None
    # For a message of an exchange, the box of the global tensor that it carries.
    box: Box | None = None

    @property
    def channel(self) -> Hashable:
        """Events on one channel meet in order."""
        return self.members if self.kind in ("send", "recv") else frozenset(self.members)

    def describe(self) -> str:
        if self.kind in ("send", "recv"):
            peer = f"to rank {self.members[1]}" if self.kind == "send" else f"from rank {self.members[0]}"
            return f"{self.kind} of {self.spec} {peer}"
        how = f" ({self.reduction})" if self.reduction else "" if self.root is None else f" from rank {self.root}"
        return f"{self.kind}{how} of {self.spec} among ranks {describe_ranks(self.members)}"


def rings_of(program: Op) -> Rings:
    """A program's concrete groups. Each is stored as its ring id followed by its members."""
    return {ring[0]: ring[1:] for ring in program.attr("rings", ()) if ring}


def payload(op: Op) -> Spec:
    is_result = op.definition.communicates == "recv" or op.flag("returns")
    return spec_of(op.results[0] if is_result else op.operand_values[0])


def _members(op: Op, rank: int, rings: Rings) -> tuple[int, ...]:
    group = op.attr("group")
    if group is not None:
        require(rank in group.mesh, f"rank {rank} is outside the mesh of the op's group")
        return group.members(rank)
    ring_id = call_of(op).ring_id
    require(ring_id in rings, f"rank {rank} has no ring {ring_id}")
    require(rank in rings[ring_id], f"rank {rank} is not a member of its ring {ring_id}, {list(rings[ring_id])}")
    require(len(set(rings[ring_id])) == len(rings[ring_id]), f"ring {ring_id} of rank {rank} repeats a rank")
    return rings[ring_id]


def _peer(op: Op, rank: int, rings: Rings) -> int:
    src, dst = op.attr("src"), op.attr("dst")
    if src is None and dst is None:
        members, peer = _members(op, rank, rings), call_of(op).peer
        require(0 <= peer < len(members), f"peer {peer} is outside the ring {list(members)}")
        return members[peer]
    if not isinstance(src, Spec) or not isinstance(dst, Spec):
        raise PirError("src and dst should both be layouts")
    own = src if op.definition.communicates == "send" else dst
    is_pair = src.placed.mesh.shape == dst.placed.mesh.shape and are_disjoint(src, dst)
    require(is_pair and rank in own.placed.mesh, f"rank {rank} has no counterpart between these meshes")
    return counterpart(src, dst, rank)


def _exchange_events(op: Op, rank: int) -> list[Event]:
    src, dst = op.attr("src"), op.attr("dst")
    for layout, value in ((src, op.operand_values[0]), (dst, op.results[0])):
        expected = layout.local(rank) if rank in layout.placed.mesh else None
        require(spec_of(value) is expected, f"rank {rank} holds {expected} of {layout}, not {spec_of(value)}")
    return [
        Event(
            op,
            "send" if t.sender == rank else "recv",
            (t.sender, t.receiver),
            src.with_shape(box_shape(t.box)),
            box=t.box,
        )
        for t in messages(src, dst).get(rank, ())
    ]


def events_of(op: Op, rank: int, rings: Rings) -> list[Event]:
    definition: Any = op.definition
    kind = definition.communicates
    try:
        if kind == "exchange":
            return _exchange_events(op, rank)
        if kind in ("send", "recv"):
            peer = _peer(op, rank, rings)
            return [Event(op, kind, (rank, peer) if kind == "send" else (peer, rank), payload(op))]
        call, members, spec = call_of(op), _members(op, rank, rings), payload(op)
        nranks, root = call.arguments.get("nranks", len(members)), call.arguments.get("root")
        require(nranks == len(members), f"nranks is {nranks}, but the group has {len(members)} ranks")
        require(root is None or 0 <= root < len(members), f"root {root} is outside the group")
        if isinstance(op, pir.AllToAllVOp):
            # As two calls of fixed size: the rows in their places, and before that which of them go to each member.
            flags = Spec((nranks, *call.ids.shape), "uint8")
            return [Event(op, kind, members, part) for part in (flags, spec.with_shape((nranks, *spec.shape)))][::-1]
        if kind == "all_to_all":
            require(spec.ndim and spec.shape[0] % nranks == 0, f"{spec} does not divide among {nranks} ranks")
        return [Event(op, kind, members, spec, definition.reduction(call), None if root is None else members[root])]
    except PirError as error:
        raise PirError(f"{op.name}: {error.message}", op) from None


def group_size(op: Op, rings: Rings) -> int | None:
    """How many ranks take part in a collective, where the program says."""
    group, call = op.attr("group"), call_of(op)
    if group is not None:
        return group.size
    return len(rings[call.ring_id]) if call.ring_id in rings else call.arguments.get("nranks")


def received_bytes(op: Op, rank: int, rings: Rings) -> float:
    """What the rank receives under the ring algorithms."""
    kind = op.definition.communicates
    if kind == "exchange":
        return received_elements(op.attr("src"), op.attr("dst"), rank) * op.attr("src").itemsize
    if kind in ("send", "recv", "broadcast"):
        return 0 if kind == "send" else payload(op).nbytes
    n = group_size(op, rings) or 1
    return payload(op).nbytes * {"all_gather": n - 1, "all_reduce": 2 * (n - 1) / n}.get(kind or "", (n - 1) / n)
